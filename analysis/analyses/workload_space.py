"""How the profiled workloads differ: their principal components, their clusters and the best subset."""

from collections.abc import Iterator

import pandas as pd

from factorbench.analysis.analyses.base import Analysis, Table, once
from factorbench.analysis.analyses.telemetry import at_baseline, blocks_caption, counted_work, trials_with_metrics
from factorbench.analysis.characterizing import space
from factorbench.analysis.findings import Findings
from factorbench.analysis.presenting import workload_figures
from factorbench.analysis.presenting.columns import WORKLOAD, Columns, field, percent, scaled
from factorbench.analysis.report.document import Picture
from factorbench.errors import BadInput

_STUDY_METRICS = {
    "pcie_sent_bytes_per_second": "PCIe use",
    "gpu_utilization_percent": "GPU use",
    "cpu_cores": "CPU use",
    "host_memory_bytes": "host memory",
    "device_memory_bytes": "device memory",
    "flops_per_second": "FLOP throughput",
    "operand_bytes_per_second": "memory throughput",
    "epochs": "epochs",
}
_COMPONENTS: Columns = {f"PC{component}": scaled(f"PC{component}") for component in range(1, 5)}


@once
def _space(findings: Findings) -> dict[str, pd.DataFrame]:
    """Return the tables of the workload space, or none if too few workloads were profiled."""
    run, trials = findings.run, trials_with_metrics(findings)
    if trials is None or (work := counted_work(findings)) is None:
        return {}
    # Communication shows best on the most devices.
    trials = trials[trials.devices == trials.groupby("workload").devices.transform("max")]
    rows = at_baseline(trials, run.factors).merge(work)
    rows = rows.assign(
        flops_per_second=(rows.flops + rows.other_flops) / rows.step_seconds,
        operand_bytes_per_second=rows.operand_bytes / rows.step_seconds,
        suite=rows.workload.map({workload.label: workload.spec.suite for workload in run.design.workloads}),
    )
    measured = [metric for metric in _STUDY_METRICS if metric in rows and rows[metric].notna().all()]
    try:
        tables = space.workload_space(rows, measured)
    except BadInput:
        return {}
    missing = [label for metric, label in _STUDY_METRICS.items() if metric not in measured]
    tables["subset"]["missing_metrics"] = ", ".join(missing)
    return tables


def _figures(findings: Findings) -> Iterator[Picture]:
    if tables := _space(findings):
        metrics = ", ".join(_STUDY_METRICS[metric] for metric in tables["loadings"].metric)
        caption = f"Workloads that lie close together are alike in {metrics}; {blocks_caption(findings)}"
        yield Picture("space_subset", workload_figures.space_plot(tables, findings.source), caption)


def _table(name: str, title: str, columns: Columns, explanation: str = "", in_terminal: bool = True) -> Table:
    return Table(f"space_{name}", lambda findings: _space(findings).get(name), title, columns, explanation, in_terminal)


ANALYSIS = Analysis(
    tables=(
        _table(
            "scores",
            title="Scores",
            explanation="Each workload's position along the principal components.",
            columns={**WORKLOAD, "Suite": field("suite"), **_COMPONENTS},
            in_terminal=False,
        ),
        _table("loadings", "Loadings", {"Metric": field("metric"), **_COMPONENTS}),
        _table("variance", "Variance explained", {"Component": field("component"), "Share": percent("share")}),
        _table(
            "suites",
            title="Distances between suites",
            explanation="Between their centres, in standard deviations.",
            columns={"Suite": field("suite"), "Other": field("other"), "Distance": scaled("distance")},
        ),
        _table(
            "members",
            title="Clusters",
            explanation="Shares are of 200 resamples of each workload's trials.",
            columns={
                **WORKLOAD,
                "Cluster": field("cluster"),
                "Keeps its companions": percent("same_cluster"),
                "Stood for by": field("representative"),
                "Is in the subset": percent("chosen"),
            },
        ),
        _table(
            "subset",
            title="The best subset",
            explanation="Coverage is 1 less the squared distances to the nearest in the subset, over those to the "
            "centre.",
            columns={
                "Workloads": field("workloads"),
                "Coverage": percent("coverage"),
                "The same in resamples": percent("same_subset"),
                "The study's metrics that are missing here": field("missing_metrics"),
            },
        ),
    ),
    figures=_figures,
)
