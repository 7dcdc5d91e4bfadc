"""Time to quality: a ratio of means restricted to the cap, split into steps to the target and time for a step."""

import dataclasses

import numpy as np
import pandas as pd

from factorbench.analysis.estimating.cells import Cells, Experiment, Floats

TIME, STEPS, STEP_TIME = "restricted_mean_time_to_quality", "restricted_mean_steps_to_quality", "step_time"


def _log_of_mean(rows: pd.DataFrame, column: str) -> Floats:
    """Return values whose mean in each cell is the log of that cell's mean, and whose spread is the delta method's."""
    mean = rows.groupby("cell")[column].transform("mean")
    return np.asarray(np.log(mean) + rows[column] / mean - 1)


def _resolution(rows: pd.DataFrame) -> Floats:
    """Return how much lower the log of each cell's mean could be, since a target is crossed between evaluations."""
    earliest = (rows.quality_steps - rows.every_steps * rows.reached).clip(lower=1)
    means = rows.assign(earliest=earliest).groupby("cell")[["quality_steps", "earliest"]].mean()
    return np.asarray(np.log(means.quality_steps / means.earliest))


def _with_measure(cells: Cells, measure: str) -> Cells:
    rows = cells.trials.assign(cell=cells.rows.cell, block=cells.rows.block)
    time, steps = _log_of_mean(rows, "quality_seconds"), _log_of_mean(rows, "quality_steps")
    rows = rows.assign(y=time if measure == TIME else steps if measure == STEPS else time - steps)
    y = rows.groupby(["block", "cell"]).y.mean().to_numpy()
    resolution = None if measure == STEP_TIME else _resolution(rows)
    return dataclasses.replace(cells, y=y, measure=measure, resolution=resolution)


def measuring(study: Experiment, measure: str) -> Experiment:
    """Return the same study with `TIME`, `STEPS` or `STEP_TIME` as its response."""
    return dataclasses.replace(study, parts=tuple(_with_measure(cells, measure) for cells in study.parts))
