"""Signs that an interval should be read with care. Nothing here removes a value."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from scipy import special

from factorbench.analysis.estimating import intervals
from factorbench.analysis.estimating.cells import Experiment, Floats
from factorbench.analysis.estimating.effects import MAIN_LABELS, Effect, shown

_FEWEST_BLOCKS = 5
_DRIFT = 0.03
"""The change of the log time over a trial that is worth a warning, if the launches agree on it."""
_LONE_DRIFT = 0.25
"""The same threshold where there are too few launches to test whether they agree."""


def outliers(values: Floats) -> list[int]:
    """Return the positions that Rosner's generalized ESD test rejects at 5%, even if they mask each other."""
    left = list(range(len(values)))
    removed: list[int] = []
    count = 0
    for _ in range(min(max(1, len(values) // 4), 50) if len(values) >= _FEWEST_BLOCKS else 0):
        rest, n = values[left], len(left)
        if (spread := rest.std(ddof=1)) < 1e-12:
            break
        distances = np.abs(rest - rest.mean()) / spread
        removed.append(left.pop(int(distances.argmax())))
        t = special.stdtrit(n - 2, 1 - intervals.ALPHA / (2 * n))
        if distances.max() > (n - 1) * t / math.sqrt((n - 2 + t**2) * n):
            count = len(removed)
    return sorted(removed[:count])


def outlying_blocks(study: Experiment, effects: Sequence[Effect]) -> pd.DataFrame:
    """Return a row for each block in which an effect lies far from its value in the other blocks."""
    rows = []
    for effect in effects:
        by_block = effect.estimate.by_block if effect.estimate else {}
        blocks, values = list(by_block), np.array(list(by_block.values()))
        for position in (positions := outliers(values)):
            value, others = shown(study, values[position]), shown(study, np.delete(values, positions).mean())
            rows.append({**effect.labels, "block": blocks[position], "value": value, "other_blocks": others})
    return pd.DataFrame(rows, columns=[*MAIN_LABELS, "block", "value", "other_blocks"])


def unsettled(logs: pd.DataFrame) -> Iterator[str]:
    """Yield a warning for each cell whose last third of turns differs from its first third."""
    last = logs.groupby("launch").turn.transform("max")
    third = last // 3
    early = logs[logs.turn <= third].groupby(["workload", "cell", "launch"]).y.median()
    late = logs[logs.turn > last - third].groupby(["workload", "cell", "launch"]).y.median()
    for (workload, cell), changes in (late - early).reset_index().groupby(["workload", "cell"]):
        drift = intervals.mean_of(changes.y)
        if drift.n < 3:
            moved = bool((changes.y.abs() > _LONE_DRIFT).all())
        else:
            moved = abs(drift.value) > max(_DRIFT, special.stdtrit(drift.degrees_of_freedom, 0.995) * drift.error)
        if moved:
            subject = f"{workload} ({cell})" if cell else workload
            yield (
                f"{subject} never settles: its last turns take {math.exp(drift.value):.2f}× as long as its "
                "first. Look for another job on the machine, overheating or a memory leak. If it only needs a longer "
                "warm-up, raise `timing: {warm_up_seconds: ...}` in the design."
            )
