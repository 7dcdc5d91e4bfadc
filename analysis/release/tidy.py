"""The tables that a release derives from its runs. `verify` derives them again."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import pandas as pd

from factorbench.analysis.estimating import contrasts, effects, experiment
from factorbench.analysis.estimating.cells import Codes
from factorbench.analysis.estimating.intervals import Estimator
from factorbench.errors import BadInput
from factorbench.hardware import topology
from factorbench.store.evidence import nccl_log_in
from factorbench.store.reader import Run, attempts_of, column_of, record_of

_ADDED_IN_VERSION_2 = ("inconclusive_because", "resolution", "per", "least", "least_at", "most", "most_at")


def tables(runs: Mapping[str, Run], method: int) -> dict[str, pd.DataFrame]:
    """Return each table over all of the runs, with the effects as that version of the estimators gives them."""
    # A release names the run in `in_run`, so a factor that is called `run` needs no prefix there.
    parts: dict[str, Callable[[Run], pd.DataFrame]] = {
        "counts": lambda run: pd.DataFrame([{"platform": run.design.platform, **counts(run)}]),
        "trials": lambda run: run.trials.drop(columns="run").rename(columns={column_of("run"): "run"}),
        "turns": lambda run: run.turns.drop(columns=["run", "host"]),
        "effects": lambda run: main_effects_of_version(run, method),
    }
    combined = {}
    for name, make in parts.items():
        per_run = [make(run).reset_index(drop=True) for run in runs.values()]
        combined[name] = (
            pd.concat(per_run, keys=list(runs), names=["in_run", None]).reset_index(0).reset_index(drop=True)
        )
    return combined


def counts(run: Run) -> dict[str, int]:
    """Count a run's trials by what became of them."""
    record, trials = record_of(run), run.trials[~run.trials.check]
    return {
        "planned": sum(
            min(record.design.blocks, record.stopped.get(name, record.design.blocks)) * size
            for name, size in record.groups.items()
        ),
        "recorded": len(trials),
        "finished": int((trials.status == "finished").sum()),
        "included": int(trials.included.sum()),
        "excluded": int((~trials.included).sum()),
        "solo_checks": int(run.trials.check.sum()),
    }


def nvlink_trials(run: Run) -> int:
    """Count the included trials whose NCCL log shows peer-to-peer channels between GPUs that NVLink joins."""
    included = set(run.trials.trial[run.trials.included])
    return sum(
        trial.trial in included
        and any(map(topology.nvlinks, trial.cell.links))
        and (evidence := trial.evidence.get("interconnect")) is not None
        and evidence.status == "verified"
        and (log := nccl_log_in(attempt.folder / trial.trial.rpartition("/")[2])) is not None
        and "p2p" in log.transports
        for attempt in attempts_of(run)
        for trial in attempt.trials
    )


class _PoolingEstimator(Estimator):
    """Lets a cell that was seen only once share the error of the others."""

    def _may_pool(self, used: Codes) -> bool:
        return True


def main_effects_of_version(run: Run, version: int) -> pd.DataFrame:
    """Return a run's main effects as that version of the method gave them, so that an old release still verifies."""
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
