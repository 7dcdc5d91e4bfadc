"""Decides how long an arm warms up, how many steps make a turn, and how many turns make a trial."""

import math
import statistics
from collections.abc import Sequence

from factorbench.design.model import Timing
from factorbench.protocol import Turn

MIN_ROUNDS, _MAX_ROUNDS = 4, 500
_SIMILAR_SPEED_RATIO = 2
_MAX_STEPS = 5000
"""The maximum number of steps in a turn, since each step is a row in the run folder."""
_MAX_IRREGULAR_STEPS = 30
"""The longest wait for the loss scale to settle. It starts at 2¹⁶ and halves with each skipped step."""
_SETTLED_RATIOS = 0.95, 1.25
"""The range in which a stretch's step time, divided by that of the previous stretch, counts as settled.

A lower ratio shows that caches and autotuners are still filling, and a higher one that an autotuner has just run.
"""
_STRETCHES = 3
"""The approximate number of stretches of steps into which the shortest warm-up is split."""


def turns(step_seconds: Sequence[float], timing: Timing) -> list[Turn]:
    """Return a turn for each arm.

    Arms within twice each other's speed take the same number of steps, so the overhead of a turn affects them equally.
    """
    pace: dict[int, float] = {}
    slowest = math.inf
    for arm in sorted(range(len(step_seconds)), key=lambda arm: -step_seconds[arm]):
        if step_seconds[arm] * _SIMILAR_SPEED_RATIO < slowest:
            slowest = step_seconds[arm]
        pace[arm] = slowest
    return [
        Turn(
            timing.steps or min(_MAX_STEPS, max(1, round(timing.turn_seconds / pace[arm]))),
            math.ceil(timing.lead_in_seconds / arm_step_seconds),
        )
        for arm, arm_step_seconds in enumerate(step_seconds)
    ]


def rounds(step_seconds: Sequence[float], arm_turns: Sequence[Turn], timing: Timing) -> int:
    """Return the number of turns that every arm takes, so that arms are timed for `timing.seconds` on average."""
    turn_seconds = statistics.fmean(seconds * turn.steps for seconds, turn in zip(step_seconds, arm_turns, strict=True))
    return timing.rounds or min(_MAX_ROUNDS, max(MIN_ROUNDS, round(timing.seconds / turn_seconds)))


class WarmUp:
    """Hands out stretches of steps until two in a row take about the same time for a step, or the limit is reached."""

    def __init__(self, timing: Timing) -> None:
        self._timing = timing
        self._stretch_step_seconds: list[float] = []
        self._last_steps = self._irregular_steps = 0
        self._irregular = False
        self.spent_seconds = 0.0

    def add(self, steps: int, seconds: float, irregular: bool) -> None:
        """Record a stretch. It is `irregular` if the loss scaler skipped a step in it, or a graph was compiled."""
        self._stretch_step_seconds.append(seconds / steps)
        self._last_steps, self._irregular = steps, irregular
        self._irregular_steps += steps if irregular else 0
        self.spent_seconds += seconds

    @property
    def step_seconds(self) -> float:
        return self._stretch_step_seconds[-1]

    @property
    def settled(self) -> bool | None:
        """Whether the step time has settled. It is None if there is no warm-up, or if only one stretch has run."""
        if not self._timing.warm_up_seconds or len(self._stretch_step_seconds) < 2:
            return None
        lowest, highest = _SETTLED_RATIOS
        return lowest <= self.step_seconds / self._stretch_step_seconds[-2] <= highest

    def next_steps(self) -> int:
        """Return the number of steps in the next stretch, or 0 if the warm-up is over."""
        if not self._stretch_step_seconds:
            return 1
        timing = self._timing
        finding_loss_scale = self._irregular and self._irregular_steps < _MAX_IRREGULAR_STEPS
        settling = timing.warm_up_seconds and not self.settled and self.spent_seconds < timing.warm_up_limit_seconds
        if self.spent_seconds >= timing.warm_up_seconds and not finding_loss_scale and not settling:
            return 0
        return max(1, min(4 * self._last_steps, round(timing.warm_up_seconds / _STRETCHES / self.step_seconds)))
