"""The script that the conductor starts: `python -P boot.py PARENT_PID rank|forking|probe ARGUMENT`.

The interpreter may be TensorFlow's own, where factorbench is not installed. Putting the conductor's site-packages on
its path would bring the other framework's CUDA libraries along, so this one package is loaded from where it lies.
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

    parent, module, argument = sys.argv[1:]
    importlib.import_module("factorbench.worker.system").die_with(int(parent))
    importlib.import_module(f"factorbench.worker.{module}").main(argument)


if __name__ == "__main__":
    main()
