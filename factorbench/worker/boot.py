"""The script that starts every worker process: `python -P boot.py PARENT_PID MODULE[:FUNCTION] ARGUMENT`.

The interpreter may be TensorFlow's own, in which factorbench is not installed. Adding the conductor's site-packages to
its path would also add the other framework's CUDA libraries, so only this package is loaded, by its file path.
"""

import importlib.util
import sys
from pathlib import Path


def main() -> None:
    package = Path(__file__).parent.parent
    spec = importlib.util.spec_from_file_location("factorbench", package / "__init__.py")
    assert spec is not None
    assert spec.loader is not None
    sys.modules["factorbench"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["factorbench"])

    parent, job, argument = sys.argv[1:]
    module, _, function = job.partition(":")
    importlib.import_module("factorbench.worker.system").die_with(int(parent))
    getattr(importlib.import_module(f"factorbench.worker.{module}"), function or "main")(argument)


if __name__ == "__main__":
    main()
