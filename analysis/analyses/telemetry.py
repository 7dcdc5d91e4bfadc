"""What the sensors read in each cell. The analyses that characterize workloads build on these readings."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from factorbench.analysis.findings import Analysis, Findings, Table, once
from factorbench.analysis.presenting.columns import WORKLOAD, Column, field, scaled
from factorbench.analysis.presenting.words import number
from factorbench.store.reader import counted_trials, details, main_trials

_DISTURBANCES = {"throttled": "a GPU was throttled by power or heat", "other_processes": "another program used a GPU"}
_SHORTEST_SECONDS = 0.02
"""The shortest interval whose rate counts as a peak. A shorter one shows mostly the error of its two readings."""


def summarize_telemetry(readings: pd.DataFrame, by: Sequence[str] = ("trial",)) -> pd.DataFrame:
    """Return each metric's time-weighted `mean`, `p95` and `peak` for one device, and its median `period_seconds`.

    `readings` has the columns `metric`, `value` and `interval_seconds`, as `run.telemetry` does, and those in `by`.
    A burst shorter than the period is averaged away.
    """
    keys = [*by, "metric"]
    rows = readings[readings.metric != "clock_event_reasons"].astype({"value": float, "interval_seconds": float})
    long_enough = rows.interval_seconds >= np.minimum(
        _SHORTEST_SECONDS, rows.groupby(keys).interval_seconds.transform("median")
    )
    grouped = rows.assign(area=rows.value * rows.interval_seconds, value=rows.value.where(long_enough)).groupby(keys)
    columns = {
        "mean": grouped.area.sum() / grouped.interval_seconds.sum(),
        "p95": grouped.value.quantile(0.95),
        "peak": grouped.value.max(),
        "period_seconds": grouped.interval_seconds.median(),
        "readings": grouped.size(),
    }
    return pd.DataFrame(columns).reset_index()


@once
def _readings(findings: Findings) -> pd.DataFrame:
    """Return the readings of the trials that count, each with its workload and cell."""
    return findings.run.telemetry.merge(counted_trials(findings.run)[["trial", "workload", "cell"]])


@once
def trial_metrics(findings: Findings) -> pd.DataFrame:
    """Return a row for each trial and a column for each metric, with the peak for memory and otherwise the mean."""
    summary = summarize_telemetry(_readings(findings))
    values = summary.peak.where(summary.metric.str.endswith("memory_bytes"), summary["mean"])
    return summary.assign(value=values).pivot(index="trial", columns="metric", values="value")


@once
def trials_with_metrics(findings: Findings) -> pd.DataFrame | None:
    """Return the trials that count with a column for each metric, or None if the sensors read nothing."""
    if _readings(findings).empty:
        return None
    trials = counted_trials(findings.run)
    return trials.join(trial_metrics(findings).drop(columns=list(trials.columns), errors="ignore"), on="trial")


def at_baseline(trials: pd.DataFrame, factors: list[str]) -> pd.DataFrame:
    """Return each workload's trials at the first level that it has of each of `factors`."""
    for name in factors:
        trials = trials[trials[name] == trials.groupby("workload")[name].transform("first")]
    return trials


@once
def counted_work(findings: Findings) -> pd.DataFrame | None:
    """Return a row for each cell whose operations and bytes were counted, or None if there is none."""
    if (trials := trials_with_metrics(findings)) is None:
        return None
    work = details(findings.run, "work", trials, ["workload", "cell"]).drop_duplicates(["workload", "cell"])
    return None if work.empty else work.drop(columns=["run", "host", "trial"])


def blocks_caption(findings: Findings) -> str:
    """Return the end of a caption, which gives the number of blocks and where the numbers came from."""
    return f"n = {main_trials(findings.run).block.nunique()} blocks. {findings.source}."


def _summary(findings: Findings) -> pd.DataFrame | None:
    readings = _readings(findings)
    return None if readings.empty else summarize_telemetry(readings, ["workload", "cell"])


def _statistic(name: str) -> Column:
    return lambda row: number(row[name] / 1e6 if "bytes" in row["metric"] else row[name])


def _warnings(findings: Findings) -> Iterator[str]:
    """Warn of the trials in which a GPU was throttled, or was shared with another program."""
    readings = _readings(findings)
    for metric, what in _DISTURBANCES.items():
        shares = (readings[readings.metric == metric].value > 0).groupby(readings.trial).mean()
        if len(flagged := shares[shares > 0]):
            worst = f"at worst for {flagged.max():.0%} of the readings, in {flagged.idxmax()}"
            yield f"In {len(flagged)} trials {what}; {worst}."


ANALYSIS = Analysis(
    tables=(
        Table(
            key="telemetry",
            compute=_summary,
            title="Telemetry",
            explanation="Read from outside the ranks during timed turns; a GPU's metrics are for one GPU. Bytes are "
            "shown as MB. Host memory is the sum of the ranks' resident sets. Memory and energy are an arm's own only "
            "if it ran solo.",
            columns={
                **WORKLOAD,
                "Cell": field("cell"),
                "Metric": field("metric"),
                "Mean": _statistic("mean"),
                "p95": _statistic("p95"),
                "Peak": _statistic("peak"),
                "Period, ms": scaled("period_seconds", 1000),
            },
            in_terminal=False,
        ),
    ),
    warnings=_warnings,
)
