"""Splits an effect on the time to a quality target into the steps needed and the time for a step."""

from collections.abc import Iterator

import pandas as pd

from factorbench.analysis.estimating import contrasts, effects, measures
from factorbench.analysis.findings import Analysis, Findings, Picture, Table
from factorbench.analysis.presenting import style
from factorbench.analysis.presenting.columns import CHANGE, ESTIMATE_AND_VERDICT
from factorbench.store.reader import in_words, main_trials

_PARTS = {measures.STEPS_TO_QUALITY: "steps to the target", measures.STEP_TIME: "time for a step"}


def _split(findings: Findings) -> pd.DataFrame | None:
    if not any(cells.measure == measures.TIME_TO_QUALITY for cells in findings.study.parts):
        return None
    parts = [effects.tabulate(measures.to_quality(findings.study, measure), contrasts.main) for measure in _PARTS]
    return pd.concat(parts).sort_index(kind="stable").reset_index(drop=True)


def _figures(findings: Findings) -> Iterator[Picture]:
    """Draw each trial's held-out quality against its training time."""
    if "split" not in findings.tables:
        return
    run = findings.run
    trials = run.trials[run.trials.included & (run.trials.role == "main")]
    turns = run.turns.merge(trials[["trial", "workload"]].assign(cell=in_words(trials, run.factors)))
    measured = [workload for workload in run.design.workloads if workload.label in set(turns.workload)]
    goals = {workload.label: workload.goal for workload in measured if workload.goal}
    with style.panels(len(goals), 2.5, findings.source) as (figure, grid):
        for axes, (workload, goal) in zip(grid, goals.items(), strict=True):
            for index, (cell, cell_turns) in enumerate(turns[turns.workload == workload].groupby("cell")):
                for number, (_, curve) in enumerate(cell_turns.groupby("trial")):
                    look = style.series(index, linewidth=0.8, markersize=2, label=None if number else cell or "a trial")
                    axes.plot(curve.seconds.cumsum(), curve.quality, **look)
            axes.axhline(goal.target, color=style.GREY, linewidth=0.8, linestyle="--", label="target")
            axes.set(title=workload, xlabel="Training time (s)", ylabel=goal.metric)
            axes.legend(fontsize=7)
    caption = f"Held-out quality, a line for each of {len(main_trials(run))} trials. {findings.source}."
    yield Picture("split", figure, caption)


ANALYSIS = Analysis(
    tables=(
        Table(
            key="split",
            compute=_split,
            title="Steps to the target × time for a step",
            explanation="The two ratios multiply to the main effect. No interval on steps is finer than the evaluation "
            "period.",
            columns={
                **CHANGE,
                "Part": lambda row: _PARTS[row["measure"]],
                **ESTIMATE_AND_VERDICT,
            },
        ),
    ),
    figures=_figures,
)
