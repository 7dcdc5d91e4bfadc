"""What a run's trials show about their measure: the work that it counts, its rounding, and the time to quality."""

from dataclasses import replace

import numpy as np
import pandas as pd

from factorbench.analysis.estimating import resolution
from factorbench.analysis.estimating.cells import Cells, Codes, Experiment, Floats, Rounding
from factorbench.store.reader import Run, details
from factorbench.store.readings import OPTIMIZER_STEPS

TIME_TO_QUALITY = "restricted_mean_time_to_quality"
STEPS_TO_QUALITY = "restricted_mean_steps_to_quality"
STEP_TIME = "step_time"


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


def _log_of_mean(rows: pd.DataFrame, column: str) -> Floats:
    """Return values whose mean in each cell is the log of that cell's mean, and whose spread is the delta method's."""
    mean = rows.groupby("cell")[column].transform("mean")
    return np.asarray(np.log(mean) + rows[column] / mean - 1)


def _evaluation_slack(rows: pd.DataFrame) -> Floats:
    """Return how much lower the log of each cell's mean could be, since a target is crossed between evaluations."""
    earliest = (rows.quality_steps - rows.every_steps * rows.reached).clip(lower=1)
    means = rows.assign(earliest=earliest).groupby("cell")[["quality_steps", "earliest"]].mean()
    return np.asarray(np.log(means.quality_steps / means.earliest))


def _with_measure(cells: Cells, measure: str) -> Cells:
    rows = cells.trials.assign(cell=cells.rows.cell, block=cells.rows.block)
    time, steps = _log_of_mean(rows, "quality_seconds"), _log_of_mean(rows, "quality_steps")
    rows = rows.assign(y=time if measure == TIME_TO_QUALITY else steps if measure == STEPS_TO_QUALITY else time - steps)
    y = rows.groupby(["block", "cell"]).y.mean().to_numpy()
    return replace(cells, y=y, measure=measure, resolution=None if measure == STEP_TIME else _evaluation_slack(rows))


def to_quality(study: Experiment, measure: str) -> Experiment:
    """Return the same study with `TIME_TO_QUALITY`, `STEPS_TO_QUALITY` or `STEP_TIME` as its response.

    The time to quality is a mean restricted to the cap. It splits into steps to the target and time for a step.
    """
    return replace(study, parts=tuple(_with_measure(cells, measure) for cells in study.parts))
