"""The tables that a release derives from its runs. `verify` derives them again."""

from collections.abc import Callable, Mapping

import pandas as pd

from factorbench import analysis
from factorbench.hardware import topology
from factorbench.store.reader import Run

DESCRIPTIONS = {
    "counts": "For each run, the trials that were planned, finished, included and excluded",
    "trials": "Every trial, with its levels, its totals, its evidence and whether it counts",
    "turns": "Every timed turn: the raw times",
    "effects": "Main effects. A ratio above 1 is slower; low and high are the 95% interval over blocks",
}


def tables(runs: Mapping[str, Run]) -> dict[str, pd.DataFrame]:
    parts: dict[str, Callable[[Run], pd.DataFrame]] = {
        "counts": _counts,
        "trials": lambda run: run.trials,
        "turns": lambda run: run.turns,
        "effects": analysis.main_effects,
    }
    found = {}
    for name, make in parts.items():
        each = [make(run).reset_index(drop=True) for run in runs.values()]
        found[name] = pd.concat(each, keys=list(runs), names=["in_run", None]).reset_index(0).reset_index(drop=True)
    return found


def _counts(run: Run) -> pd.DataFrame:
    record, trials = run._record, run.trials[~run.trials.check]
    counts = {"planned": record.design.blocks * sum(record.groups.values()), "recorded": len(trials)}
    counts |= {"finished": int((trials.status == "finished").sum()), "included": int(trials.included.sum())}
    counts |= {"excluded": int((~trials.included).sum()), "solo_checks": int(run.trials.check.sum())}
    return pd.DataFrame([{"platform": record.design.platform, **counts}])


def nvlink_trials(run: Run) -> int:
    """Included trials whose NCCL log shows peer-to-peer channels between GPUs that NVLink joins."""
    included = set(run.trials.trial[run.trials.included])
    return sum(
        trial.trial in included
        and any(map(topology.nvlinks, trial.cell.links))
        and (found := trial.evidence.get("interconnect")) is not None
        and found.status == "verified"
        and "P2P" in found.detail
        for attempt in run._attempts
        for trial in attempt.trials
    )
