"""Check that turns give the same answer as solo, and that identical arms are called different one time in twenty."""

import dataclasses
import math
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from scipy import stats

import factorbench
from benchmarks import in_process
from benchmarks.measuring import Interval, Row, verdict
from benchmarks.two_arms import DESIGN, LEVELS
from factorbench.analysis import main_effects
from factorbench.cli.output import tell
from factorbench.conductor.blocks import BlockLoop
from factorbench.conductor.preparing import resume

_SOLO_BLOCKS_PER_TURNS_BLOCK = 4
_BLOCKS_PER_FORKING_PARENT = 10
# One device has no interconnect, so these arms run the same code.
_IDENTICAL = f"{DESIGN}fixed: {{devices: 1, size: tiny}}\nblocks: 4\n"
_IDENTICAL += "timing: {seconds: 0.3, turn_seconds: 0.02, warm_up_seconds: 0.05}\n"


def agreement(scale: float) -> Iterator[Row]:
    """Compare the two schedules' estimates of one effect.

    Solo is by far the noisier, so it gets most of the launches. They are short, since drift grows with time.
    """
    plan = in_process.planned(f"{DESIGN}blocks: {round(100 * scale)}\ntiming: {{seconds: 1}}\n")
    log_ratios: dict[str, list[float]] = {"turns": [], "solo": []}
    with in_process.open_pool(plan) as pool:
        for number, (group,) in enumerate(plan.blocks()):
            if number % _BLOCKS_PER_FORKING_PARENT == 0:
                pool.begin_block(math.ceil((plan.design.blocks - number) / _BLOCKS_PER_FORKING_PARENT))
            schedule = "solo" if number % (_SOLO_BLOCKS_PER_TURNS_BLOCK + 1) else "turns"
            trials = in_process.measure(plan, dataclasses.replace(group, schedule=schedule), pool)
            log_ratios[schedule].append(in_process.log_ratio(trials, "interconnect", LEVELS[1], LEVELS[0]))
    welch = stats.ttest_ind(log_ratios["turns"], log_ratios["solo"], equal_var=False).confidence_interval()
    means = {name: statistics.fmean(sample) for name, sample in log_ratios.items()}
    ratio = Interval(*map(math.exp, (means["turns"] - means["solo"], welch.low, welch.high)))
    detail = " and ".join(
        f"{math.exp(means[name]):.3f} in {len(sample)} (SD {statistics.stdev(sample):.3f})"
        for name, sample in log_ratios.items()
    )
    yield Row(
        "The ratio under `turns` over that under `solo`",
        f"{ratio:.3f}, from {detail} comparisons",
        "within 3%",
        verdict(ratio, 1 / 1.03, 1.03),
    )


def false_alarms(scale: float) -> Iterator[Row]:
    runs, wrong, significant = round(40 * scale), 0, 0
    for seed in range(runs):
        design = f"{_IDENTICAL}seed: {seed}\n"
        plan = in_process.planned(design)
        with tempfile.TemporaryDirectory() as folder:
            BlockLoop(plan, Path(folder)).run(resume.new_record(plan, in_process.NO_SOFTWARE, []), design)
            (effect,) = main_effects(factorbench.load(folder)).to_dict("records")
        wrong += effect["verdict"] in ("slower", "faster")
        significant += effect["p"] < 0.05
        tell(f"identical arms, run {seed + 1}: {effect['ratio']:.3f}, p {effect['p']:.3f}, {effect['verdict']}")
    # `equivalent` comes first and can hide a significant difference, so those are counted too.
    for count, what in ((wrong, "False `slower` or `faster` verdicts"), (significant, "Intervals that exclude 1")):
        share = stats.binomtest(count, runs).proportion_ci()
        yield Row(
            f"{what}, on identical arms",
            f"{count} of {runs} runs: {Interval(count / runs, share.low, share.high):.1%}",
            "consistent with 5%",
            "met" if share.low <= 0.05 <= share.high else "missed",
        )
