"""Where each workload of a run with `until` stopped, and whether it reached that precision."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from factorbench.analysis.analyses.base import Analysis, Table
from factorbench.analysis.estimating import precision
from factorbench.analysis.estimating.intervals import Estimate, Method
from factorbench.analysis.findings import Findings
from factorbench.analysis.presenting.columns import WORKLOAD, field, percent


def _stopping(findings: Findings) -> pd.DataFrame | None:
    until, first_stage = findings.run.design.until, findings.run.design.first_stage
    if until is None or first_stage is None or findings.study.linear:
        return None
    estimates: dict[str | None, list[Estimate]] = {}
    for effect in findings.main:
        if effect.estimate:
            estimates.setdefault(effect.cells.workload, []).append(effect.estimate)
    rows = [
        {
            "workload": workload,
            "n": min(estimate.n for estimate in of_workload),
            "until": until,
            "half_width": np.max([precision.half_width(estimate) for estimate in of_workload]),
            "reached": all(precision.half_width(estimate) <= until for estimate in of_workload),
            "turned_noisier": any(
                estimate.method is Method.OVER_BLOCKS and estimate.n > first_stage for estimate in of_workload
            ),
        }
        for workload, of_workload in estimates.items()
    ]
    return pd.DataFrame(rows)


def _explanation(findings: Findings) -> str:
    return (
        f"Each workload ran until its widest interval was this narrow. The spread comes from the first "
        f"{findings.run.design.first_stage} blocks (Stein's two stages), so stopping does not lower the coverage."
    )


def _warnings(findings: Findings) -> Iterator[str]:
    for row in findings.tables.rows("stopping"):
        how = "it" if row["n"] < findings.record.blocks else "with more --blocks"
        if not row["reached"] and row["half_width"] is not None:
            yield (
                f"{row['workload']} did not reach ±{100 * row['until']:g}%: after {row['n']} blocks its widest "
                f"interval is ±{100 * row['half_width']:.3g}%. Resume {how} to go on."
            )
        if row["turned_noisier"]:
            yield (
                f"{row['workload']}'s later blocks are much noisier than its first ones, so its intervals take their "
                "spread from all blocks. Check whether something else began to use the machine."
            )


ANALYSIS = Analysis(
    tables=(
        Table(
            key="stopping",
            compute=_stopping,
            title="Precision",
            explanation=_explanation,
            columns={
                **WORKLOAD,
                "Blocks": field("n"),
                "Asked for, ±": percent("until"),
                "Widest interval, ±": percent("half_width"),
                "Reached": lambda row: "yes" if row["reached"] else "no",
            },
        ),
    ),
    warnings=_warnings,
)
