"""Converts a run into the plain tables that the roofline, space, scaling and mechanism modules take."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd

from factorbench.analysis.estimating import intervals
from factorbench.errors import BadInput
from factorbench.links.curve import ring_share
from factorbench.store.reader import Run, counted_trials, details, in_words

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


def mechanism_cells(run: Run) -> pd.DataFrame:
    """Return the run's `mechanism` table, from which step times are predicted."""
    cells = communication(run, counted_trials(run))
    if cells.empty:
        raise BadInput(
            f"{run.path}: a prediction needs a run with `profile: on`, of a torch workload on several devices"
        )
    return cells


def communication(run: Run, trials: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each cell whose all-reduce was profiled. The table is empty if none was."""
    # Cells are alike if only the link or, at the same batch for a device, the device count tells them apart.
    like = in_words(
        trials, ["device_batch", *(name for name in run.factors if name not in ("interconnect", "devices"))]
    )
    carried = ["workload", "cell", "like", "devices", "step_seconds", "gradient_bytes"]
    rows = details(run, "communication", trials.assign(like=like), carried)
    return pd.DataFrame(list(_mechanism_rows(rows)))


def _mechanism_rows(rows: pd.DataFrame) -> Iterator[dict[str, object]]:
    for (workload, cell, like), trials in rows.groupby(["workload", "cell", "like"], sort=False):
        first = trials.iloc[0]
        step_seconds, latency_seconds = trials.step_seconds.mean(), trials.latency_seconds.median()
        share = ring_share(first.devices)
        largest_seconds = trials.largest_bucket_seconds.median()
        bytes_per_second = (
            share * max(first.bucket_bytes) / max(largest_seconds - latency_seconds, largest_seconds / 10)
        )
        waits = intervals.over_blocks(dict(enumerate(trials.synced_step_seconds - trials.unsynced_step_seconds)))
        exposed_seconds, exposed_low, exposed_high = waits.within(0, step_seconds)
        slack_seconds = np.median(
            [slacks for slacks in trials.bucket_slack_seconds if len(slacks) == len(first.bucket_bytes)], axis=0
        )
        mean_bytes_per_second = share * first.gradient_bytes / step_seconds
        yield {
            "workload": workload,
            "cell": cell,
            "like": like,
            "devices": first.devices,
            "n": len(trials),
            "step_seconds": step_seconds,
            "gradient_bytes": first.gradient_bytes,
            "bucket_bytes": first.bucket_bytes,
            "bucket_slack_seconds": slack_seconds.tolist(),
            "latency_seconds": latency_seconds,
            "bytes_per_second": bytes_per_second,
            "mean_bytes_per_second": mean_bytes_per_second,
            "link_use": mean_bytes_per_second / bytes_per_second,
            "exposed_seconds": exposed_seconds,
            "exposed_share": exposed_seconds / step_seconds,
            "exposed_low": exposed_low,
            "exposed_high": exposed_high,
        }
