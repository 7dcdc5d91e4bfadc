"""The main effects as earlier versions of the method gave them, so that an old release still verifies."""

from dataclasses import replace

import pandas as pd

from factorbench.analysis.estimating import contrasts, effects, experiment
from factorbench.analysis.estimating.cells import Codes
from factorbench.analysis.estimating.intervals import Estimator
from factorbench.errors import BadInput
from factorbench.store.reader import Run

_ADDED_IN_VERSION_2 = ("inconclusive_because", "resolution", "per", "least", "least_at", "most", "most_at")


class _PoolingEstimator(Estimator):
    """Lets a cell that was seen only once share the error of the others."""

    def _may_pool(self, used: Codes) -> bool:
        return True


def main_effects_of_version(run: Run, version: int) -> pd.DataFrame:
    """Return a run's main effects as that version of the method gave them."""
    if version == effects.METHOD_VERSION:
        return effects.main_effects(run)
    if version != 1:
        raise BadInput(f"version {version} of the method is not one that this factorbench knows; upgrade it")
    # Version 1 allowed for neither rounding nor crossovers, and gave a run of one block no interval.
    study = experiment.of(run)
    study = replace(study, parts=tuple(replace(cells, rounding=None) for cells in study.parts), order=None)
    rows = effects.judged(study, effects.estimated(study, contrasts.main, _PoolingEstimator))
    table = effects.as_table(study, contrasts.main, rows)
    return table.drop(columns=[*_ADDED_IN_VERSION_2, "limited_by", "gpu_busy_share"])
