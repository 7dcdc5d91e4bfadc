"""What a run's trials show about their own measure: the work that it counts, and how finely it was printed."""

from dataclasses import replace

import numpy as np
import pandas as pd

from factorbench.analysis.estimating import resolution
from factorbench.analysis.estimating.cells import Codes, Rounding
from factorbench.store.reader import Run, details
from factorbench.store.readings import OPTIMIZER_STEPS


def built_in(run: Run, trials: pd.DataFrame) -> pd.DataFrame:
    """Leave out the commands' rows. A command's `compiler` or `interconnect` need not mean what the built-in does."""
    return trials[~trials.workload.isin(list(run.design.commands))]


def per(run: Run, trials: pd.DataFrame) -> str:
    """Say what the step times of one workload's `trials` are the time of. `Cells.per` lists the answers."""
    if trials.empty or trials.workload.iloc[0] not in run.design.commands:
        return "unit"
    if (trials.unit == OPTIMIZER_STEPS).all():
        return "optimizer_step"
    of_ranks = details(run, "ranks", trials).reindex(columns=["trial", "replicas"])
    ranks = trials.trial.map(of_ranks.groupby("trial").replicas.first())
    # A loop that gives no units counts one for each step of each rank.
    if not ((trials.unit == "steps") | (trials.units == trials.steps * ranks)).all():
        return "unit"
    return "step" if (trials.units / trials.steps).nunique() == 1 else "rank_step"


def rounding(run: Run, trials: pd.DataFrame, cell: Codes, linear: bool, step: float | None = None) -> Rounding | None:
    """Find the rounding of one workload's `trials`, if their measure is a number that a command printed."""
    if trials.empty or not trials.measure.isin(["pattern", "mllog_time"]).all():
        return None
    seconds = trials.seconds.to_numpy(float)
    is_rate = run.design.commands[trials.workload.iloc[0]].higher_is_better
    printed = 1 / seconds if is_rate else seconds
    if trials.measure.iloc[0] == "mllog_time":
        # The difference of two Unix times is off by a fraction of a microsecond.
        printed = printed.round(6)
    cell_rounding = resolution.of(printed, cell, None, linear and not is_rate, step)
    if cell_rounding is None or not (linear and is_rate):
        return cell_rounding
    # A rate and its inverse are rounded by the same share of themselves.
    means = np.bincount(cell, seconds) / np.bincount(cell)
    return replace(cell_rounding, slack=cell_rounding.slack * means, variance=cell_rounding.variance * means**2)
