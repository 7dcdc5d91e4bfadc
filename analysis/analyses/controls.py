"""Checks of the experiment itself: the controls, and taking turns against running one arm at a time."""

from collections.abc import Iterator

import pandas as pd

from factorbench.analysis.analyses.base import Analysis, Table
from factorbench.analysis.analyses.effects import bars_caption
from factorbench.analysis.estimating import controls, effects
from factorbench.analysis.findings import Findings, records
from factorbench.analysis.presenting import figures, words
from factorbench.analysis.presenting.columns import CHANGE, ESTIMATE, field
from factorbench.analysis.presenting.words import ratio
from factorbench.analysis.report.document import Picture

_CONTROL_NAMES = {"twin": "twin", "one_device": "one-device", "all_reduce": "all-reduce", "free_link": "free-link"}


def _controls(findings: Findings) -> pd.DataFrame:
    ratios = findings.tables["effects"]
    if findings.study.linear:
        # A control is judged against ratios, even where the user asked for differences.
        options = findings.options.copy()
        options["linear"] = False
        ratios = effects.main_effects(findings.run, **options)
    return controls.controls(findings.run, ratios, findings.study.margin)


def _sentences(findings: Findings) -> Iterator[str]:
    if outcomes := findings.tables["controls"].outcome.tolist():
        yield words.controls_sentence(outcomes)


def _warnings(findings: Findings) -> Iterator[str]:
    table = findings.tables["controls"]
    for row in records(table):
        name = _CONTROL_NAMES[row["control"]]
        if row["passed"] is False:
            expected = controls.expects_effect(row["control"])
            what = "showed no effect where one belongs" if expected else "showed an effect"
            yield f"The {name} control failed: it {what} ({row['ratio']:.3f}×)."
        elif row["passed"] is None and row["low"] is not None:
            yield (
                f"The {name} control is uninformative: its interval, "
                f"{row['low']:.3f} to {row['high']:.3f}, rules out neither no effect nor a change by a factor of "
                f"{row['claimed']:.3f}. More blocks would narrow it."
            )
    for control in sorted(set(findings.run.trials.role) - {"main"} - set(table.control)):
        yield f"The {_CONTROL_NAMES[control]} control has no usable pair of trials, so it checks nothing."
    for row in findings.tables.rows("schedule_check"):
        if row["verdict"] == "differ":
            yield (
                f"{row['workload']} {row['factor']}={row['level']}: turns give {row['turns_ratio']:.3f}× and solo "
                f"{row['solo_ratio']:.3f}×. Trust solo, and run with --schedule solo."
            )


def _figures(findings: Findings) -> Iterator[Picture]:
    if findings.tables.has_rows("effects") and findings.tables.has_rows("controls"):
        forest = figures.forest_plot(findings.tables["controls"], findings.study.margin, findings.source)
        yield Picture(
            "controls",
            forest,
            f"The controls. Only the bare all-reduce should lie away from 1. {bars_caption(findings)}",
        )


ANALYSIS = Analysis(
    tables=(
        Table(
            key="controls",
            compute=_controls,
            title="Controls",
            explanation="A twin of the baseline, a single device and an emulated link that takes no time should show "
            "no effect, and a bare all-reduce a large one. To show no effect, a control must rule out one as large as "
            "the smallest that the run claims.",
            columns={
                "Control": field("control"),
                **CHANGE,
                **ESTIMATE,
                "Expected": field("expected"),
                "Smallest claim": lambda row: ratio(row["claimed"]),
                "Outcome": lambda row: "FAILED" if row["passed"] is False else row["outcome"],
            },
        ),
        Table(
            key="schedule_check",
            compute=lambda findings: controls.schedule_check(findings.run, findings.main),
            title="Turns against solo",
            explanation="Each main effect as the turns gave it, over the same from blocks that ran one arm at a time.",
            columns={
                **CHANGE,
                "Turns": lambda row: ratio(row["turns_ratio"]),
                "Solo": lambda row: ratio(row["solo_ratio"]),
                **ESTIMATE,
                "Within 3%": field("verdict"),
            },
        ),
    ),
    sentences=_sentences,
    warnings=_warnings,
    figures=_figures,
    warns_first=True,
)
