"""Simulate whole runs of `compare` on made-up step times, through the code that follows scripts and judges them.

`python -m benchmarks.simulated_scripts` prints how often identical arms fail the gate, and how often the interval
holds the truth. Nothing here is a measurement of any hardware.
"""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any
from unittest import mock

from scipy import stats

from benchmarks.measuring import Interval, Row, verdict
from factorbench.analysis.estimating import intervals, precision, verdicts
from factorbench.analysis.estimating.intervals import Estimate
from factorbench.conductor import waiting
from factorbench.conductor.measuring import following
from factorbench.design import comparison, parse
from factorbench.design.model import Design
from factorbench.protocol import Turn, TurnDone
from factorbench.store.readings import Observed
from factorbench.store.records import Training

UNTIMED_STEPS = 4
_LAUNCH_SECONDS = 4


@dataclass(frozen=True)
class Script:
    seconds: Callable[[int], float]
    """The time of each step. The first has the number 0."""
    examples: Callable[[int], float] = lambda _: 8
    steps: float = math.inf
    epoch_steps: int | None = None
    exit_seconds: float = 0


@dataclass(frozen=True)
class Noise:
    """Standard deviations of logs. The drift is shared by the arms, and forgets itself in about five seconds."""

    drift: float = 0
    turn: float = 0
    launch: float = 0
    stalls_per_second: float = 0


class _Host:
    def __init__(self, noise: Noise, seed: int) -> None:
        self.now, self.noise, self.random, self._drift = 0.0, noise, random.Random(seed), 0.0

    def monotonic(self) -> float:
        return self.now

    def run(self, seconds: list[float], launch: float) -> list[float]:
        kept = math.exp(-sum(seconds) / 5)
        self._drift = kept * self._drift + self.random.gauss(0, self.noise.drift * math.sqrt(1 - kept**2))
        factor = math.exp(self._drift + launch + self.random.gauss(0, self.noise.turn))
        seconds = [step * factor for step in seconds]
        if self.random.random() < self.noise.stalls_per_second * sum(seconds):
            seconds[0] += self.random.expovariate(1 / 0.1)
        self.now += sum(seconds)
        return seconds


class _Launch:
    """Stands in for a `LiveTrial`."""

    untimed_steps, steps_sent, has_ended = UNTIMED_STEPS, 0, False

    def __init__(self, number: int, script: Script, host: _Host) -> None:
        cell = SimpleNamespace(levels={"arm": number})
        self.record = SimpleNamespace(role="main", cell=cell, status="finished", training=None)
        self.arm, self.early_evidence = SimpleNamespace(exit_seconds=script.exit_seconds), (Observed(),)
        self._script, self._host, self._taken = script, host, UNTIMED_STEPS
        self._offset, self.step_seconds = host.random.gauss(0, host.noise.launch), script.seconds(2)

    def first_steps(self) -> None:
        self._host.now += _LAUNCH_SECONDS

    def take(self, turn: Turn) -> TurnDone:
        script = self._script
        steps = range(self._taken, int(min(self._taken + turn.steps, script.steps)))
        self._taken, self.has_ended = steps.stop, steps.stop >= script.steps
        seconds = self._host.run(list(map(script.seconds, steps)), self._offset)
        done = TurnDone(
            sum(seconds), step_seconds=seconds, counts={"loaded_examples": list(map(script.examples, steps))}
        )
        if length := script.epoch_steps:
            done.counts["epochs"] = [1 / length] * len(steps)
            done.counts["epoch_starts"] = [float(step % length == 0) for step in steps]
        return done


@dataclass(frozen=True)
class Result:
    estimate: Estimate
    verdict: str
    blocks: list[list[Training]]
    seconds: float


def compare(
    scripts: Sequence[Script],
    noise: Noise = Noise(),
    seed: int = 0,
    deadline_seconds: float = 300,
    in_turns: bool = True,
    horizon: str | None = None,
) -> Result:
    """Run blocks as `compare` does at its defaults, and judge the second script against the first."""
    values = comparison.design(["a", "b"], [], [], "steps") | {"blocks": 1000, "until": "2%"}
    design = parse.from_values(values | ({"horizon": horizon} if horizon else {})).forms["cpu"]
    assert design.until and design.first_stage  # noqa: PT018
    host, lesson, blocks, block_seconds = _Host(noise, seed), None, list[list[Training]](), 0.0
    with (
        mock.patch.object(following, "time", host),
        mock.patch.object(waiting, "time", host),
        waiting.until(deadline_seconds),
    ):
        while host.now + block_seconds <= deadline_seconds:
            begun, launches = host.now, [_Launch(number, script, host) for number, script in enumerate(scripts)]
            learned = _follow(design, host.random.sample(launches, len(launches)), in_turns, lesson)
            block_seconds = max(block_seconds, host.now - begun - (learned.spared_seconds if learned else 0))
            lesson = learned or lesson
            blocks.append([launch.record.training for launch in launches])
            if precision.is_narrow(_estimate(blocks, design.first_stage), design.until, design.first_stage):
                break
    estimate = _estimate(blocks, design.first_stage)
    return Result(estimate, verdicts.decide([estimate], [math.log1p(design.margin)])[0].word, blocks, host.now)


def _follow(
    design: Design, launches: list[Any], in_turns: bool, lesson: following.Lesson | None
) -> following.Lesson | None:
    follower = following.Follower(design, launches, in_turns, lesson, share=1)
    for together in [launches] if in_turns else [[launch] for launch in launches]:
        for launch in together:
            follower.begin(launch)
        while chosen := follower.next_turn([launch for launch in together if not launch.has_ended]):
            behind: Any = chosen[0]
            follower.add(behind, behind.take(chosen[1]))
    return follower.conclude()


def _estimate(blocks: list[list[Training]], first_stage: int) -> Estimate:
    paces = [[math.log(arm.seconds / arm.counts["loaded_examples"]) for arm in block] for block in blocks]
    shift = sum(math.log(other.otherwise_ratio / base.otherwise_ratio) for base, other in blocks) / len(blocks)
    by_block: dict[object, float] = {number: other - base for number, (base, other) in enumerate(paces)}
    return replace(intervals.over_blocks(by_block, first_stage, long_blocks=1), slack=abs(shift))


def _share(hits: int, runs: int) -> Interval:
    ends = stats.binomtest(hits, runs).proportion_ci()
    return Interval(hits / runs, ends.low, ends.high)


def rows(scale: float) -> Iterator[Row]:
    quiet, noisy = Noise(0.01, 0.01, 0.003), Noise(0.12, 0.08, 0.01, stalls_per_second=0.05)
    steady = Script(lambda _: 0.04)
    validating = Script(lambda step: 0.04 + 2 * (step % 200 == 0), epoch_steps=200)
    cases = {
        "a steady loop on a quiet host": (steady, quiet, True, 300),
        "a steady loop on a noisy host": (steady, noisy, True, 300),
        "the same with a deadline of 90 s": (steady, noisy, True, 90),
        "the same with one arm at a time": (steady, noisy, False, 300),
        "a loop that validates, on a noisy host": (validating, noisy, True, 300),
    }
    runs = round(400 * scale)
    for name, (script, noise, in_turns, seconds) in cases.items():
        results = [compare([script] * 2, noise, seed, seconds, in_turns) for seed in range(runs)]
        failed = _share(sum(result.verdict == "slower" or result.estimate.n < 2 for result in results), runs)
        covered = _share(sum(low <= 0 <= high for low, high in (result.estimate.interval for result in results)), runs)
        detail = f"{failed:.1%} of {runs}; the interval held 1 in {covered:.1%}"
        yield Row(
            f"Simulated identical arms that fail the gate: {name}", detail, "at most 5%", verdict(failed, most=0.05)
        )


if __name__ == "__main__":
    for row in rows(1):
        print(f"{row.measure}: {row.result}")
