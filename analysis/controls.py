"""Comparisons whose answer is known beforehand, and which so test the experiment itself."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd

from factorbench.analysis import contrasts, effects, experiment, intervals, verdicts
from factorbench.analysis.effects import Effect, exponential
from factorbench.store.reader import Run, worst

_SCHEDULE_MARGIN = 0.03


def controls(run: Run) -> pd.DataFrame:
    """`passed` is null where there is no interval to judge by. Controls take no correction, which would excuse them."""
    rows = []
    for control, factor, level, baseline, pair in _pairs(run):
        kept = pair[pair.included]
        logs = kept.assign(y=np.log(kept.seconds_per_unit)).pivot(index="block", columns="is_level", values="y")
        if len(logs.columns) < 2 or logs.dropna().empty:
            continue
        estimate = intervals.over_blocks(dict(logs.diff(axis=1).iloc[:, 1].dropna().items()))
        (verdict,) = verdicts.decide([estimate], [math.log1p(run._record.design.margin)])
        expected = control == "all_reduce"
        passed = None if math.isnan(estimate.error) else (verdict.word in ("slower", "faster")) == expected
        rows.append(
            [
                *(control, pair.workload.iloc[0], factor, level, baseline, pair.measure.iloc[0]),
                *(*map(exponential, (estimate.value, *estimate.interval)), estimate.n, verdict.p, verdict.word),
                *(worst(set(kept.evidence)), "an effect" if expected else "no effect", passed),
            ]
        )
    columns = ["control", "workload", "factor", "level", "baseline", "measure", "ratio", "low", "high", "n", "p"]
    return pd.DataFrame(rows, columns=[*columns, "verdict", "evidence", "expected", "passed"])


def _pairs(run: Run) -> Iterator[tuple[str, str, str, str, pd.DataFrame]]:
    design = run._record.design
    trials = run.trials[~run.trials.superseded & ~run.trials.check]
    twins = trials[trials.role == "twin"]
    if len(twins):
        same = ["group", *run._factors]
        pair = trials[(trials[same] == twins[same].iloc[0]).all(axis=1)]
        yield "twin", "launch", "twin", "baseline", pair.assign(is_level=pair.role == "twin")
    for control in ("one_device", "all_reduce"):
        pair = trials[trials.role == control]
        if len(pair):
            baseline, level = (each for each in design.factors["interconnect"] if each in set(pair.interconnect))
            yield control, "interconnect", level, baseline, pair.assign(is_level=pair.interconnect == level)


def schedule_check(run: Run, in_turns: list[Effect]) -> pd.DataFrame:
    """Each main effect as the turns gave it, over the same as the solo blocks gave it."""
    alone = {tuple(each.names): each for each in effects.estimated(experiment.of_run(run, check=True), contrasts.main)}
    pairs = [
        (effect.names, effect.estimate, other.estimate)
        for effect in in_turns
        if effect.estimate and (other := alone.get(tuple(effect.names))) and other.estimate
        if effect.contrast.over == other.contrast.over
    ]
    gaps = [intervals.difference(turns, solo) for _, turns, solo in pairs]
    words = {"equivalent": "agree", "inconclusive": "inconclusive"}
    rows = [
        [
            *(*names, *map(exponential, (turns.value, solo.value, gap.value, *gap.interval))),
            *(solo.n, words.get(verdict.word, "differ")),
        ]
        for (names, turns, solo), gap, verdict in zip(
            pairs, gaps, verdicts.decide(gaps, [math.log1p(_SCHEDULE_MARGIN)] * len(gaps)), strict=True
        )
    ]
    columns = ["workload", "factor", "level", "baseline", "turns_ratio", "solo_ratio", "ratio", "low", "high"]
    return pd.DataFrame(rows, columns=[*columns, "n", "verdict"])
