"""The tables that a release derives from its runs. `verify` derives them again."""

import itertools
from collections.abc import Callable, Mapping
from pathlib import Path

import pandas as pd

from factorbench.analysis.release import earlier_estimates
from factorbench.hardware import topology
from factorbench.readers import nccl_log, text
from factorbench.store.reader import Run, attempts_of, column_of, record_of


def tables(runs: Mapping[str, Run], method: int) -> dict[str, pd.DataFrame]:
    """Return each table over all of the runs, with the effects as that version of the estimators gives them."""
    # A release names the run in `in_run`, so a factor that is called `run` needs no prefix there.
    parts: dict[str, Callable[[Run], pd.DataFrame]] = {
        "counts": lambda run: pd.DataFrame([{"platform": run.design.platform, **counts(run)}]),
        "trials": lambda run: run.trials.drop(columns="run").rename(columns={column_of("run"): "run"}),
        "turns": lambda run: run.turns.drop(columns=["run", "host"]),
        "effects": lambda run: earlier_estimates.main_effects_of_version(run, method),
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
        and "p2p" in _transports(attempt.folder / trial.trial.rpartition("/")[2])
        for attempt in attempts_of(run)
        for trial in attempt.trials
    )


def _transports(logs: Path) -> list[str]:
    return nccl_log.parse(itertools.chain.from_iterable(map(text.lines, logs.glob("nccl.*.log")))).transports
