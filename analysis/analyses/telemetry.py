"""What the sensors read in each cell. The analyses that characterize workloads build on these readings."""

from collections.abc import Iterator

import pandas as pd

from factorbench.analysis.analyses.base import Analysis, Table, once
from factorbench.analysis.characterizing import telemetry
from factorbench.analysis.findings import Findings
from factorbench.analysis.presenting.columns import (
    WORKLOAD,
    Column,
    field,
    scaled,
)
from factorbench.analysis.presenting.words import number
from factorbench.store.reader import counted_trials, main_trials


@once
def _readings(findings: Findings) -> pd.DataFrame:
    """Return the readings of the trials that count, each with its workload and cell."""
    trials = counted_trials(findings.run)
    if trials.empty:
        return pd.DataFrame()
    return findings.run.telemetry.merge(trials[["trial", "workload", "cell"]])


@once
def trial_metrics(findings: Findings) -> pd.DataFrame:
    """Return a row for each trial and a column for each metric. The run must have readings."""
    return telemetry.by_trial(_readings(findings))


@once
def trials_with_metrics(findings: Findings) -> pd.DataFrame | None:
    """Return the trials that count with a column for each metric, or None if the sensors read nothing."""
    if _readings(findings).empty:
        return None
    trials = counted_trials(findings.run)
    return trials.join(trial_metrics(findings).drop(columns=list(trials.columns), errors="ignore"), on="trial")


def blocks_caption(findings: Findings) -> str:
    """Return the end of a caption, which gives the number of blocks and where the numbers came from."""
    return f"n = {main_trials(findings.run).block.nunique()} blocks. {findings.source}."


def _summary(findings: Findings) -> pd.DataFrame | None:
    readings = _readings(findings)
    return None if readings.empty else telemetry.summarize_telemetry(readings, ["workload", "cell"])


def _statistic(name: str) -> Column:
    return lambda row: number(row[name] / 1e6 if "bytes" in row["metric"] else row[name])


def _warnings(findings: Findings) -> Iterator[str]:
    readings = findings.run.telemetry
    return telemetry.warnings(readings[readings.trial.isin(main_trials(findings.run).trial)])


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
