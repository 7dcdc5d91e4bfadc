"""Run groups of real trials, without the checks and the report that a whole run pays for once."""

import contextlib
import math
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from factorbench.conductor.launching.node_slot import LocalPool, NodePool
from factorbench.conductor.launching.processes import Launcher
from factorbench.conductor.measuring import group as measuring
from factorbench.design import parse
from factorbench.design import plan as planning
from factorbench.design.plan import Group, Plan
from factorbench.hardware.host import this_host
from factorbench.store.records import Software, Trial

NO_SOFTWARE = Software(factorbench="", source_sha256="")


def planned(design: str) -> Plan:
    """Return the plan of a design's text, for this host's CPU."""
    return planning.for_host(parse.parse(design, "benchmark.yaml"), "cpu", this_host())


@contextlib.contextmanager
def open_pool(plan: Plan) -> Iterator[NodePool]:
    names = {"torch": [workload.name for workload in plan.design.workloads]}
    with contextlib.closing(LocalPool(Launcher(plan.host.interpreters, names, 900), os.environ)) as pool:
        yield pool


def measure(plan: Plan, group: Group, pool: NodePool) -> list[Trial]:
    with tempfile.TemporaryDirectory() as logs:
        trials = measuring.measure(group, 1, Path(logs), measuring.Context(plan, NO_SOFTWARE, os.environ), pool).trials
    for trial in trials:
        if trial.fault:
            raise SystemExit(f"{trial.fault}\n{trial.log_tail}")
    return trials


def log_ratio(trials: list[Trial], factor: str, level: str, baseline: str) -> float:
    """Return the log of the level's time for a unit of work over the baseline's."""
    times = {trial.cell.levels[factor]: trial.seconds / trial.units for trial in trials}
    return math.log(times[level] / times[baseline])
