"""Checks of the experiment itself: the controls, and taking turns against running one arm at a time."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd

from factorbench.analysis.analyses.effects import bars_caption
from factorbench.analysis.estimating import contrasts, effects, experiment, intervals, measures, verdicts
from factorbench.analysis.estimating.intervals import Estimate, exponential
from factorbench.analysis.findings import Analysis, Findings, Picture, Table
from factorbench.analysis.presenting import figures, words
from factorbench.analysis.presenting.columns import CHANGE, ESTIMATE, field
from factorbench.analysis.presenting.words import ratio
from factorbench.design.factors import emulation
from factorbench.store.reader import Run, worst

_SCHEDULE_MARGIN = 0.03


def controls(run: Run, main_effects: pd.DataFrame, margin: float) -> pd.DataFrame:
    """Judge each control against the run's `main_effects`, which are ratios.

    `passed` is null where the `outcome` is `uninformative`. The p values are not corrected for multiple tests,
    because that would make a control less likely to fail.
    """
    rows = []
    for control, factor, level, baseline, pair in _pairs(run):
        kept = pair[pair.included]
        logs = kept.assign(y=np.log(kept.seconds_per_unit)).pivot(index="block", columns="is_level", values="y")
        if len(logs.columns) < 2 or logs.dropna().empty:
            continue
        estimate = intervals.mean_of(logs.diff(axis=1).iloc[:, 1].dropna(), run.design.first_stage)
        rounding = measures.rounding(run, kept, kept.is_level.to_numpy(np.intp), linear=False)
        estimate = intervals.with_rounding(estimate, rounding, np.arange(2), np.array([-1.0, 1.0]))
        (verdict,) = verdicts.decide([estimate], [math.log1p(margin)])
        # The twin and the free link vouch for every effect, and the other controls for those of the interconnect.
        vouched = main_effects if control in ("twin", "free_link") else main_effects[main_effects.factor == factor]
        # The bare all-reduce passes by showing an effect, and the others by showing none.
        claimed, expected = smallest_claim(vouched, margin), control == "all_reduce"
        outcome = judge(estimate, verdict.word, claimed, expected)
        rows.append(
            {
                "control": control,
                "workload": pair.workload.iloc[0],
                "factor": factor,
                "level": level,
                "baseline": baseline,
                "measure": pair.measure.iloc[0],
                **estimate.as_ratio(),
                "n": estimate.n,
                "p": verdict.p,
                "verdict": verdict.word,
                "evidence": worst(set(kept.evidence)),
                "expected": "an effect" if expected else "no effect",
                "passed": {"passed": True, "failed": False}.get(outcome),
                "outcome": outcome,
                "claimed": claimed,
            }
        )
    return pd.DataFrame(rows)


def smallest_claim(main_effects: pd.DataFrame, margin: float) -> float:
    """Return the smallest effect with a verdict, as a ratio above 1. `equivalent`, or no verdict, gives the margin."""
    ratios = main_effects.ratio[main_effects.verdict.isin(["slower", "faster"])]
    if ratios.empty or (main_effects.verdict == "equivalent").any():
        return 1 + margin
    return max(1 + margin, float(np.maximum(ratios, 1 / ratios).min()))


def judge(estimate: Estimate, verdict: str, claimed: float, effect_expected: bool) -> str:
    """Return `passed`, `failed` or `uninformative`. To show no effect, a control must rule out the `claimed` one."""
    low, high = estimate.interval
    if verdict in ("slower", "faster"):
        return "passed" if effect_expected else "failed"
    if verdict == "equivalent" or -math.log(claimed) < low <= high < math.log(claimed):
        return "failed" if effect_expected else "passed"
    return "uninformative"


def _pairs(run: Run) -> Iterator[tuple[str, str, str, str, pd.DataFrame]]:
    """Yield each control's name, factor, level and baseline, with its trials marked by `is_level`."""
    trials = run.trials[~run.trials.superseded & ~run.trials.check]
    if len(twins := trials[trials.role == "twin"]):
        same = ["group", *run.factors]
        pair = trials[(trials[same] == twins[same].iloc[0]).all(axis=1)]
        yield "twin", "launch", "twin", "baseline", pair.assign(is_level=pair.role == "twin")
    for control in ("one_device", "all_reduce", "free_link"):
        if len(pair := trials[trials.role == control]):
            levels = (name for name in run.design.levels("interconnect") if name in set(pair.interconnect))
            baseline, level = emulation.CONTROL_LEVELS if control == "free_link" else levels
            yield control, "interconnect", level, baseline, pair.assign(is_level=pair.interconnect == level)


def _schedule_check(findings: Findings) -> pd.DataFrame:
    """Compare each main effect from the blocks that took turns with the same effect from the solo blocks."""
    solo_effects = effects.estimated(experiment.of_run(findings.run, check=True), contrasts.main)
    solo_by_labels = {tuple(effect.labels.values()): effect for effect in solo_effects}
    pairs = [
        (effect.labels, effect.estimate, other.estimate)
        for effect in findings.main
        if effect.estimate and (other := solo_by_labels.get(tuple(effect.labels.values()))) and other.estimate
        if effect.contrast.over == other.contrast.over
    ]
    gaps = [intervals.difference(turns, solo) for _, turns, solo in pairs]
    decided = verdicts.decide(gaps, [math.log1p(_SCHEDULE_MARGIN)] * len(gaps))
    agreement = {"equivalent": "agree", "inconclusive": "inconclusive", "slower": "differ", "faster": "differ"}
    rows = [
        {
            **labels,
            "turns_ratio": exponential(turns.value),
            "solo_ratio": exponential(solo.value),
            **gap.as_ratio(),
            "n": solo.n,
            "verdict": agreement[verdict.word],
        }
        for (labels, turns, solo), gap, verdict in zip(pairs, gaps, decided, strict=True)
    ]
    return pd.DataFrame(rows)


def _controls(findings: Findings) -> pd.DataFrame:
    ratios = findings.tables["effects"]
    if findings.study.linear:
        # A control is judged against ratios, even where the user asked for differences.
        ratios = effects.main_effects(findings.run, **findings.options | {"linear": False})
    return controls(findings.run, ratios, findings.study.margin)


def controls_sentence(outcomes: list[str]) -> str:
    """Say how many controls passed, and what that means for the results."""
    count, passed = len(outcomes), outcomes.count("passed")
    if failed := outcomes.count("failed"):
        return f"{failed} of {count} controls failed, so these results are in doubt."
    if passed == count:
        return {1: "The control passed.", 2: "Both controls passed."}.get(count, f"All {count} controls passed.")
    if count == 1:
        return "The control is uninformative: it is too imprecise to check these results."
    rest = "The other is" if count - passed == 1 else "The others are" if passed else "They are"
    return f"{passed} of {count} controls passed. {rest} uninformative: too imprecise to check these results."


def _sentences(findings: Findings) -> Iterator[str]:
    if outcomes := [row["outcome"] for row in findings.tables.rows("controls")]:
        yield controls_sentence(outcomes)


def _warnings(findings: Findings) -> Iterator[str]:
    rows = findings.tables.rows("controls")
    for row in rows:
        name = row["control"].replace("_", "-")
        if row["passed"] is False:
            what = "showed no effect where one belongs" if row["expected"] == "an effect" else "showed an effect"
            yield f"The {name} control failed: it {what} ({row['ratio']:.3f}×)."
        elif row["passed"] is None and row["low"] is not None:
            yield (
                f"The {name} control is uninformative: its interval, "
                f"{row['low']:.3f} to {row['high']:.3f}, rules out neither no effect nor a change by a factor of "
                f"{row['claimed']:.3f}. More blocks would narrow it."
            )
    for control in sorted(set(findings.run.trials.role) - {"main"} - {row["control"] for row in rows}):
        yield f"The {control.replace('_', '-')} control has no usable pair of trials, so it checks nothing."
    for row in findings.tables.rows("schedule_check"):
        if row["verdict"] == "differ":
            yield (
                f"{words.change_name(row)}: turns give {row['turns_ratio']:.3f}× and solo "
                f"{row['solo_ratio']:.3f}×. Trust solo, and run with --schedule solo."
            )


def _figures(findings: Findings) -> Iterator[Picture]:
    if findings.tables.has_rows("effects") and findings.tables.has_rows("controls"):
        forest = figures.forest_plot(findings.tables["controls"], findings.study.margin, findings.source)
        caption = f"The controls. Only the bare all-reduce should lie away from 1. {bars_caption(findings)}"
        yield Picture("controls", forest, caption)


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
            compute=_schedule_check,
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
