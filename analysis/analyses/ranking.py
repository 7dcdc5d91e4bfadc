"""For a design with several factors: the effects in order of size, and each workload's fastest cell."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from factorbench.analysis.analyses.effects import bars_caption
from factorbench.analysis.estimating.intervals import exponential
from factorbench.analysis.findings import Analysis, Findings, Picture, Table
from factorbench.analysis.presenting import figures
from factorbench.analysis.presenting.columns import WORKLOAD, field
from factorbench.analysis.presenting.words import ratio

_MAX_RANKED = 30
_CAUTION = "It was picked after the fact, so its lead is probably overstated; confirm it in a run of its own."


def _has_several_factors(findings: Findings) -> bool:
    return len(findings.run.factors) > 1 and not findings.study.linear


def _fastest_cells(findings: Findings) -> pd.DataFrame | None:
    if not _has_several_factors(findings):
        return None
    rows = []
    for cells in findings.study.parts:
        if len(cells.codes) < 2 or cells.block is None:
            continue
        logs = pd.Series(cells.y, [cells.block, cells.cell]).unstack()
        # Each block's own mean is taken out, so that a cell does not gain from missing a slow block.
        fastest = int(logs.columns.to_numpy()[logs.sub(logs.mean(axis=1), axis=0).mean().argmin()])
        # The cells are sorted, so the first is the baseline wherever that ran.
        paired = (logs[fastest] - logs[0]).dropna()
        names = (cells.in_words(enumerate(codes)) for codes in cells.codes[[fastest, 0]])
        rows.append((cells.workload, *names, exponential(paired.mean()), len(paired), len(cells.codes)))
    return pd.DataFrame(rows, columns=["workload", "cell", "against", "ratio", "n", "cells"])


def _sentences(findings: Findings) -> Iterator[str]:
    for row in findings.tables.rows("fastest_cells"):
        emulated = " (with emulated links)" if findings.run.design.links else ""
        cells = f"the {row['cells']} cells that ran{emulated}"
        yield f"{row['workload']}: the fastest of {cells} is {row['cell']}. {_CAUTION}"


def _figures(findings: Findings) -> Iterator[Picture]:
    if _has_several_factors(findings) and findings.tables.has_rows("effects"):
        table = findings.tables["effects"]
        ranked = table.iloc[np.argsort(-np.abs(np.log(table.ratio.to_numpy())), kind="stable")][:_MAX_RANKED]
        shown = f"The {_MAX_RANKED} largest main effects" if len(table) > _MAX_RANKED else "The main effects"
        figure = figures.forest_plot(ranked.reset_index(drop=True), findings.study.margin, findings.source)
        yield Picture("fastest_cells", figure, f"{shown}, ranked by size. {bars_caption(findings)}", above_table=True)


ANALYSIS = Analysis(
    tables=(
        Table(
            key="fastest_cells",
            compute=_fastest_cells,
            title="The fastest cell",
            explanation=f"Each workload's fastest cell, with its time over the first cell's. {_CAUTION}",
            columns={
                **WORKLOAD,
                "Fastest cell": field("cell"),
                "Against": field("against"),
                "Ratio": lambda row: ratio(row["ratio"]),
                "n": field("n"),
            },
        ),
    ),
    sentences=_sentences,
    figures=_figures,
)
