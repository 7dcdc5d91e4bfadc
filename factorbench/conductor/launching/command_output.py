"""Reads the measure of a command that has run to its end."""

import math
import re
from pathlib import Path

from factorbench.conductor.launching.failure import ArmFailed
from factorbench.design.model import Command
from factorbench.protocol import TRUNCATION_MARK
from factorbench.readers import mllog
from factorbench.store.evidence import output_lines

LIMIT_BYTES = 32 << 20
"""The maximum size of a command's log. A longer output is truncated in the middle."""
LOST_EVENTS_NOTICE = "[factorbench could not keep all of the MLLOG run events from the part that it dropped]"


def measured(command: Command, wall_seconds: float, output: Path) -> tuple[str, float]:
    """Return the measure's name and its value, for which lower is better."""
    if command.measure == "mllog":
        return "mllog_time", _between_events(output)
    if command.pattern is None:
        return "wall_time", wall_seconds
    pattern, last, is_truncated = re.compile(command.pattern), None, False
    for line in output_lines(output):
        if line.startswith((TRUNCATION_MARK, LOST_EVENTS_NOTICE)):
            # Only the last match counts, and the part that was dropped may have held a later one.
            last, is_truncated = None, True
        else:
            last = next(reversed(pattern.findall(line)), last)
    if last is None and is_truncated:
        raise ArmFailed(
            f"it printed more than {LIMIT_BYTES >> 20} MiB, so the middle of its log was dropped, and no line after "
            f"that part matches {command.pattern!r}; make it print less, or print its result last"
        )
    if last is None:
        raise ArmFailed(f"no line of its output matches {command.pattern!r}")
    try:
        value = float(last.replace(",", "") if re.fullmatch(r"\d{1,3}(,\d{3})+(\.\d+)?", last) else last)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise ArmFailed(f"its pattern found {last!r}, which is not a number above zero")
    return "pattern", 1 / value if command.higher_is_better else value


def _between_events(output: Path) -> float:
    if any(line.rstrip() == LOST_EVENTS_NOTICE for line in output_lines(output)):
        raise ArmFailed("its log was truncated, and held too many MLLOG run_start and run_stop events to keep them all")
    events = list(mllog.events(output_lines(output), ("run_start", "run_stop")))
    starts, stops = ([event for event in events if event.key == key] for key in ("run_start", "run_stop"))
    if not starts or not stops:
        raise ArmFailed(f"its output has no MLLOG {'run_stop' if starts else 'run_start'} event")
    if not all(stop.succeeded for stop in stops):
        raise ArmFailed("its run_stop event says that it missed its target")
    if starts[-1].seconds > stops[0].seconds or stops[-1].seconds <= starts[0].seconds:
        raise ArmFailed("its output holds several runs, or one that stops before it starts")
    return stops[-1].seconds - starts[0].seconds
