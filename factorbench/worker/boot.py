"""The script that the conductor starts: `python -P boot.py PARENT_PID rank|parent|probe ARGUMENT`.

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

    from factorbench.worker import forking, probe, rank, system

    parent, role, argument = sys.argv[1:]
    system.die_with(int(parent))
    {"rank": rank.main, "parent": forking.serve, "probe": probe.main}[role](argument)


if __name__ == "__main__":
    main()
