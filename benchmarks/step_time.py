"""Compare a step under the harness, with its telemetry, with that step in a plain loop. They take turns on one core."""

import contextlib
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks import in_process
from benchmarks.measuring import Row, paired_ratio, verdict
from factorbench.cli.output import tell
from factorbench.conductor.launching import environment
from factorbench.conductor.launching.node_slot import NodePool
from factorbench.conductor.measuring import group, pacing
from factorbench.conductor.measuring.trial import LiveTrial
from factorbench.design.factors.base import Cell
from factorbench.design.plan import Group, Plan
from factorbench.store.records import GroupMeasurements


@dataclass(frozen=True)
class _Case:
    title: str
    workload: str
    fixed: str
    loop: str
    """The kind of plain loop that the harness is compared with: "bare" or "library"."""
    launches: int
    rounds: int


_CASES = (
    _Case("NCF's step under the harness over a bare loop's", "ncf", "size: small", "bare", launches=14, rounds=80),
    _Case("ResNet-50's step over torchvision's", "resnet50", "size: full, batch: 2", "library", launches=4, rounds=4),
    _Case("Transformer's step over `nn.Transformer`'s", "transformer", "size: small", "library", launches=4, rounds=12),
)


@contextlib.contextmanager
def _plain_loop(kind: str, cell: Cell) -> Iterator[Callable[[int], float]]:
    """Start a plain loop with a rank's variables and cores, and yield a function that times some of its steps."""
    line = [sys.executable, "-m", "benchmarks.plain_loops", kind, cell.workload, cell.levels["size"], str(cell.batch)]
    with subprocess.Popen(
        line, env=environment.for_rank(cell, os.environ), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as loop:

        def take(steps: int) -> float:
            assert loop.stdin is not None
            assert loop.stdout is not None
            os.sched_setaffinity(loop.pid, cell.cores[0])
            print(steps, file=loop.stdin, flush=True)
            return float(loop.stdout.readline())

        yield take
        loop.kill()


def _launch(plan: Plan, planned_group: Group, pool: NodePool, kind: str, rounds: int) -> Sequence[float]:
    """Return the seconds that the same steps take under the harness and in the plain loop."""
    record = group.new_trial(
        planned_group, 1, 1, planned_group.entries[0], group.Context(plan, in_process.NO_SOFTWARE, os.environ)
    )
    with (
        tempfile.TemporaryDirectory() as logs,
        _plain_loop(kind, record.cell) as plain,
        contextlib.ExitStack() as stack,
    ):
        trial = LiveTrial(record, Path(logs, "1"), 900, GroupMeasurements([], [], [], []))
        stack.callback(trial.arm.stop)
        trial.start(pool, os.environ)
        trial.wait_ready()
        plain(3)
        trial.warm_up(plan.design.timing)
        (turn,) = pacing.turns([trial.step_seconds], plan.design.timing)
        seconds, order = 0.0, random.Random(planned_group.seed)
        for _ in range(rounds):
            for is_ours in order.sample([True, False], 2):
                if is_ours:
                    trial.take(turn)
                else:
                    seconds += plain(turn.steps)
    return record.seconds, seconds


def rows(scale: float) -> Iterator[Row]:
    for case in _CASES:
        launches = max(2, round(case.launches * scale))
        design = f"workloads: {case.workload}\nfixed: {{{case.fixed}}}\nthreads: 1\nblocks: {launches}\n"
        plan = in_process.planned(design)
        pairs = []
        with in_process.open_pool(plan) as pool:
            for (planned_group,) in plan.blocks():
                pool.begin_block(1)
                pairs.append(_launch(plan, planned_group, pool, case.loop, case.rounds))
                tell(f"{case.workload} over its {case.loop} loop: {pairs[-1][0] / pairs[-1][1]:.3f}")
        ratio = paired_ratio(*zip(*pairs, strict=True))
        result = f"{ratio:.3f}, in {launches} launches"
        if case.loop == "bare":
            yield Row(case.title, result, "within 1%", verdict(ratio, 0.99, 1.01))
        else:
            yield Row(case.title, result, "1 or less", verdict(ratio, most=1))
