"""How much times vary between launches and within one, and whether they settle during a trial."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from factorbench.analysis.analyses.base import Analysis, Table, once
from factorbench.analysis.estimating import diagnostics, variance
from factorbench.analysis.findings import Findings
from factorbench.analysis.presenting import figures
from factorbench.analysis.presenting.columns import WORKLOAD, Columns, percent, scaled
from factorbench.analysis.report.document import Picture
from factorbench.store.reader import main_trials


@once
def _turn_logs(findings: Findings) -> pd.DataFrame:
    run = findings.run
    return diagnostics.turn_logs(main_trials(run), run.turns, run.factors)


def _variance(findings: Findings) -> pd.DataFrame:
    if findings.source_run is not None:
        return variance.between_and_within(_turn_logs(findings))
    # A table has no turns, so its blocks stand for the launches and the rows of a block for the turns.
    parts = findings.study.parts
    y, cell, launch = (np.concatenate([vars(cells.rows)[name] for cells in parts]) for name in ("y", "cell", "block"))
    workload = pd.Index([cells.workload for cells in parts]).repeat([len(cells.rows.y) for cells in parts])
    return variance.between_and_within(pd.DataFrame({"workload": workload, "cell": cell, "launch": launch, "y": y}))


def _columns(findings: Findings) -> Columns:
    return {
        **WORKLOAD,
        "Between": scaled("between_sd") if findings.study.linear else percent("between_sd"),
        "Within": scaled("within_sd") if findings.study.linear else percent("within_sd"),
        "Share between": percent("between_share"),
    }


def _warnings(findings: Findings) -> Iterator[str]:
    if findings.source_run is not None:
        yield from diagnostics.unsettled(_turn_logs(findings))


def _figures(findings: Findings) -> Iterator[Picture]:
    if findings.tables.has_rows("variance"):
        blocks = main_trials(findings.run).block.nunique()
        caption = f"Each turn's time, as a median over {blocks} blocks. Flat lines have settled. {findings.source}."
        yield Picture("variance", figures.turns_plot(_turn_logs(findings), findings.source), caption)


ANALYSIS = Analysis(
    tables=(
        Table(
            key="variance",
            compute=_variance,
            title="Variance between launches and within",
            explanation="Standard deviations between one cell's launches (in a table, its blocks), the machine's drift "
            "included, and within one. Longer trials shrink only the second.",
            columns=_columns,
        ),
    ),
    warnings=_warnings,
    figures=_figures,
    needs_run=False,
)
