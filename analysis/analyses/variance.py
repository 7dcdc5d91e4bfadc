"""How much times vary between launches and within one, and whether they settle during a trial."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from factorbench.analysis.estimating import diagnostics, variance
from factorbench.analysis.findings import Analysis, Findings, Picture, Table, once
from factorbench.analysis.presenting import style
from factorbench.analysis.presenting.columns import WORKLOAD, Columns, percent, scaled
from factorbench.store.reader import counts_of, in_words, main_trials

_MAX_DRAWN_CELLS = 7


@once
def _turn_logs(findings: Findings) -> pd.DataFrame:
    """Return a row for each turn, with its `workload`, `cell`, `launch`, `turn`, and log time for a unit as `y`."""
    run, trials = findings.run, main_trials(findings.run)
    # An unchanged script's turns hold different parts of its training, so they are not repeats of each other.
    trials = trials[~trials.workload.isin(list(counts_of(run)))]
    known = trials[["trial", "workload"]].assign(cell=in_words(trials, run.factors) or "")
    turns = known.merge(run.turns[["trial", "turn", "seconds", "units"]]).rename(columns={"trial": "launch"})
    return turns.assign(y=np.log((turns.seconds / turns.units).to_numpy(float)))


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
    """Draw each turn's time over its trial's median, as a median over blocks. A slope means unsettled steps."""
    if not findings.tables.has_rows("variance"):
        return
    logs = _turn_logs(findings)
    relative = logs.assign(y=logs.y - logs.groupby("launch").y.transform("median"))
    workloads = sorted(relative.workload.unique())[:12]
    with style.panels(len(workloads), 2.2, findings.source) as (figure, grid):
        for axes, workload in zip(grid, workloads, strict=True):
            workload_turns = relative[relative.workload == workload]
            if workload_turns.cell.nunique() > _MAX_DRAWN_CELLS:
                workload_turns = workload_turns.assign(cell="all cells")
            for index, (cell, turns) in enumerate(workload_turns.groupby("cell")):
                grouped = turns.groupby("turn").y
                median = grouped.median()[grouped.size() >= grouped.size().max() / 2]
                look = style.series(index, linewidth=0.9, markersize=2, label=cell or "its one cell")
                axes.plot(median.index, np.exp(median), **look)
            axes.axhline(1, color=style.GREY, linewidth=0.6, zorder=0)
            low, high = axes.get_ylim()
            axes.set(title=workload, xlabel="Turn", ylim=(min(low, 0.9), max(high, 1.15)))
            axes.locator_params(axis="x", integer=True)
            axes.legend(fontsize=6.5)
        figure.supylabel("Time over the trial's median", fontsize=9)
    blocks = main_trials(findings.run).block.nunique()
    caption = f"Each turn's time, as a median over {blocks} blocks. Flat lines have settled. {findings.source}."
    yield Picture("variance", figure, caption)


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
