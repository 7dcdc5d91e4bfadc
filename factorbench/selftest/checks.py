"""Lists the checks, and runs one in a process of its own: `python -m factorbench.selftest.checks PARENT NAME ...`."""

import json
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

import yaml

from factorbench.errors import BadInput, unknown
from factorbench.selftest import of_factors, of_scripts, of_times  # noqa: F401
from factorbench.selftest.base import CHECKS, Check, Failed, Skipped, Tester
from factorbench.worker import system

PASSED_ON_A_GPU = Path(__file__).with_name("passed_on_a_gpu.yaml")
OUTCOME_FILE = "outcome.json"


def in_order(only: Sequence[str] = ()) -> list[Check]:
    """Return the checks whose names begin as one of `only` does, or all, in the order in which they run."""
    for start in only:
        if not any(check.name.startswith(start) for check in CHECKS):
            raise BadInput(f"--only: {unknown('check', start, [check.name for check in CHECKS])}")
    passed = yaml.safe_load(PASSED_ON_A_GPU.read_text("utf-8"))
    chosen = [check for check in CHECKS if check.name.startswith(tuple(only) or "")]
    # The many checks of single workloads would otherwise use up a short allocation.
    return sorted(
        chosen, key=lambda check: (check.runs_alone, check.name in passed, check.name.startswith(("busy", "fits")))
    )


def outcome_of(check: Check, tester: Tester) -> tuple[str, str]:
    """Run a check, and return `passed`, `failed` or `skipped`, with what it saw, the cause or the reason."""
    try:
        check.function(tester)
    except Skipped as reason:
        return "skipped", str(reason)
    except Exception as error:
        traceback.print_exc()
        return "failed", str(error) if isinstance(error, Failed) else f"{type(error).__name__}: {error}"
    return "passed", "; ".join(dict.fromkeys(tester.notes))


def main() -> None:
    parent, name, platform, folder = sys.argv[1:]
    system.die_with(int(parent))
    (check,) = (check for check in CHECKS if check.name == name)
    Path(folder, OUTCOME_FILE).write_text(json.dumps(outcome_of(check, Tester(platform, Path(folder)))))


if __name__ == "__main__":
    main()
