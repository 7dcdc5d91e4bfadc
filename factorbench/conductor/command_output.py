"""The measure of a command that has run to its end."""

import math
import re
from pathlib import Path

from factorbench.conductor.failure import ArmFailed
from factorbench.design.model import Command
from factorbench.readers import mllog, text


def measured(command: Command, wall_seconds: float, output: Path) -> tuple[str, float]:
    """The measure's name, and a value of which less is better."""
    if command.measure == "mllog":
        return "mllog_time", _between_events(output)
    if command.pattern is None:
        return "wall_time", wall_seconds
    pattern, last = re.compile(command.pattern), None
    for line in text.lines(output):
        last = next(reversed(pattern.findall(line)), last)
    if last is None:
        raise ArmFailed(f"no line of its output matches {command.pattern!r}")
    try:
        value = float(last.replace(",", "") if re.fullmatch(r"\d{1,3}(,\d{3})+(\.\d+)?", last) else last)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise ArmFailed(f"its pattern found {last!r}, which is no number above zero")
    return "pattern", 1 / value if command.higher_is_better else value


def _between_events(output: Path) -> float:
    found = list(mllog.events(text.lines(output), ("run_start", "run_stop")))
    starts, stops = ([event for event in found if event.key == key] for key in ("run_start", "run_stop"))
    if not starts or not stops:
        raise ArmFailed(f"its output has no MLLOG {'run_stop' if starts else 'run_start'} event")
    if not all(stop.succeeded for stop in stops):
        raise ArmFailed("its run_stop event says that it missed its target")
    if starts[-1].seconds > stops[0].seconds or stops[-1].seconds <= starts[0].seconds:
        raise ArmFailed("its output holds several runs, or one that stops before it starts")
    return stops[-1].seconds - starts[0].seconds
