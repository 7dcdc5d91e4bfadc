"""Converts a run into the plain tables that the roofline, space, scaling and mechanism modules take."""

import math

import pandas as pd

from factorbench.errors import BadInput
from factorbench.store.reader import Run, counted_trials, details

_JOB_SECONDS = 3600
_STUDY_JOBS = 7
"""The number of jobs that the original study scheduled."""


def at_baseline(trials: pd.DataFrame, factors: list[str]) -> pd.DataFrame:
    """Return each workload's trials at the first level that it has of each of `factors`."""
    for name in factors:
        trials = trials[trials[name] == trials.groupby("workload")[name].transform("first")]
    return trials


def scaling_trials(run: Run, trials: pd.DataFrame) -> pd.DataFrame:
    """Return the trials that differ only in their devices, with the columns that `scaling` takes."""
    # A bare kernel's ranks share no job, so it has no speed-up.
    kernels = [workload.label for workload in run.design.workloads if not workload.spec.trains]
    trials = at_baseline(trials[~trials.workload.isin(kernels)], [name for name in run.factors if name != "devices"])
    on_gpus = run.design.platform == "cuda"
    missing = pd.Series(math.nan, trials.index)
    # A counter is for one GPU. An arm that takes turns inherits its neighbours' heat, so only solo power counts.
    watts = (trials.get("energy_watts", missing) * trials.devices).where(trials.schedule == "solo")
    link_rate = trials.filter(regex="^(nvlink|pcie)_sent_bytes_per_second").sum(axis=1, min_count=1) * trials.devices
    bus_rate = link_rate if on_gpus else (trials.socket_bytes + trials.shm_bytes) / trials.seconds
    seconds = trials.get("quality_seconds", trials.seconds_per_unit)
    return trials.assign(seconds=seconds, watts=watts, bus_bytes_per_second=bus_rate)


def jobs(run: Run) -> pd.DataFrame:
    """Return the table that `schedule` takes.

    Step times give no job's length, so each job is then taken to last an hour on its fewest devices.
    """
    if "devices" not in run.factors or counted_trials(run).empty:
        raise BadInput(f"{run.path}: a schedule needs a run that varies `devices`, with finished trials")
    trials = scaling_trials(run, counted_trials(run))
    seconds_on_fewest = (
        trials[trials.devices == trials.groupby("workload").devices.transform("min")].groupby("workload").seconds.mean()
    )
    scale = (_JOB_SECONDS / trials.workload.map(seconds_on_fewest)).where(trials.measure == "step_time", 1)
    return trials[["block", "devices"]].assign(job=trials.workload, seconds=trials.seconds * scale)


def first_jobs(run: Run) -> pd.DataFrame:
    """Return as many jobs as the study scheduled, which are few enough for a quick proof of the shortest schedule."""
    all_jobs = jobs(run)
    return all_jobs[all_jobs.job.isin(all_jobs.job.unique()[:_STUDY_JOBS])]


def counted_work(run: Run, trials: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each cell whose operations and bytes were counted."""
    work = details(run, "work", trials, ["workload", "cell"])
    return work.drop_duplicates(["workload", "cell"]).drop(columns=["run", "host", "trial"])
