"""Comparisons whose answer is known beforehand, so that they test the experiment itself."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd

from factorbench.analysis.estimating import contrasts, effects, experiment, intervals, measures, verdicts
from factorbench.analysis.estimating.effects import Effect
from factorbench.analysis.estimating.intervals import Estimate, exponential
from factorbench.design.factors import emulation
from factorbench.store.reader import Run, worst

_SCHEDULE_MARGIN = 0.03
_COLUMNS = (
    "control",
    "workload",
    "factor",
    "level",
    "baseline",
    "measure",
    "ratio",
    "low",
    "high",
    "n",
    "p",
    "verdict",
    "evidence",
    "expected",
    "passed",
    "outcome",
    "claimed",
)


def expects_effect(control: str) -> bool:
    """Return whether a control passes by showing an effect. The others pass by showing none."""
    return control == "all_reduce"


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
        estimate = intervals.over_blocks(dict(logs.diff(axis=1).iloc[:, 1].dropna().items()), run.design.first_stage)
        rounding = measures.rounding(run, kept, kept.is_level.to_numpy(np.intp), linear=False)
        estimate = intervals.with_rounding(estimate, rounding, np.arange(2), np.array([-1.0, 1.0]))
        (verdict,) = verdicts.decide([estimate], [math.log1p(margin)])
        # The twin and the free link vouch for every effect, and the other controls for those of the interconnect.
        vouched = main_effects if control in ("twin", "free_link") else main_effects[main_effects.factor == factor]
        claimed, expected = smallest_claim(vouched, margin), expects_effect(control)
        outcome = judge(estimate, verdict.word, claimed, expected)
        low, high = estimate.interval
        rows.append(
            {
                "control": control,
                "workload": pair.workload.iloc[0],
                "factor": factor,
                "level": level,
                "baseline": baseline,
                "measure": pair.measure.iloc[0],
                "ratio": exponential(estimate.value),
                "low": exponential(low),
                "high": exponential(high),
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
    return pd.DataFrame(rows, columns=list(_COLUMNS))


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
    design = run.design
    trials = run.trials[~run.trials.superseded & ~run.trials.check]
    twins = trials[trials.role == "twin"]
    if len(twins):
        same = ["group", *run.factors]
        pair = trials[(trials[same] == twins[same].iloc[0]).all(axis=1)]
        yield "twin", "launch", "twin", "baseline", pair.assign(is_level=pair.role == "twin")
    for control in ("one_device", "all_reduce"):
        pair = trials[trials.role == control]
        if len(pair):
            baseline, level = (name for name in design.factors["interconnect"] if name in set(pair.interconnect))
            yield control, "interconnect", level, baseline, pair.assign(is_level=pair.interconnect == level)
    if len(pair := trials[trials.role == "free_link"]):
        baseline, level = emulation.CONTROL_LEVELS
        yield "free_link", "interconnect", level, baseline, pair.assign(is_level=pair.interconnect == level)


def schedule_check(run: Run, in_turns: list[Effect]) -> pd.DataFrame:
    """Compare each main effect from the blocks that took turns with the same effect from the solo blocks."""
    solo_effects = effects.estimated(experiment.of_run(run, check=True), contrasts.main)
    solo_by_labels = {tuple(effect.labels.values()): effect for effect in solo_effects}
    pairs = [
        (effect.labels, effect.estimate, other.estimate)
        for effect in in_turns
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
            "ratio": exponential(gap.value),
            "low": exponential(gap.interval[0]),
            "high": exponential(gap.interval[1]),
            "n": solo.n,
            "verdict": agreement[verdict.word],
        }
        for (labels, turns, solo), gap, verdict in zip(pairs, gaps, decided, strict=True)
    ]
    columns = [*effects.MAIN_LABELS, "turns_ratio", "solo_ratio", "ratio", "low", "high", "n", "verdict"]
    return pd.DataFrame(rows, columns=columns)
