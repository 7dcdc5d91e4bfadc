"""Times an arm that has the machine to itself, in one unbroken stretch of steps.

The next turns are always sent before the current one ends, so the arm never waits for the conductor. That is not enough
for a loop that reads ahead, whose queue may have filled during start-up: until that queue is empty again, the loop
runs faster than it can keep up. Its turns count only once one of two things shows that the queue is not shrinking:

- The loop is clearly slower than it was just after a pause, so it waits for its input and the queue is empty.
- The readers fall silent as soon as the loop stops, so they had kept the queue full.
"""

import math
import statistics
from collections.abc import Sequence
from typing import Literal

from factorbench.conductor.measuring import pacing
from factorbench.conductor.measuring.trial import LiveTrial
from factorbench.conductor.measuring.turns import FinishedTurn
from factorbench.design.model import Timing
from factorbench.protocol import Turn

Queue = Literal["empty", "full", "shrinking", "unknown"]
"""The state of a loop's input queue while it was timed.

`shrinking` and `unknown` mean that the time limit came first. With `shrinking`, the steps had slowed down by then.
"""
_TURNS, _MIN_TURN_SECONDS = 8, 0.25
_AHEAD_SECONDS, _MAX_TURNS_AHEAD = 0.2, 64
"""The seconds of work, and the maximum number of turns, that an arm is sent beyond its current turn."""
_TOLERATED_SHARE = 0.03
"""The share of the timed seconds that a queue, or a burst of batches at either end, may account for."""
_EXTRA_WAIT_SHARE, _SLOWER_STEP_RATIO = 0.05, 1.15
_LIMIT_MULTIPLE, _MIN_LIMIT_SECONDS = 10, 30
_WATCHED_SECONDS = 0.5


def turn_seconds(timing: Timing) -> float:
    """Return the length of a solo turn. It may be longer than usual, since there are no arms to share drift with."""
    if timing.rounds:
        return timing.turn_seconds
    return max(timing.turn_seconds, min(_MIN_TURN_SECONDS, timing.seconds / _TURNS))


def time_plainly(trial: LiveTrial, timing: Timing) -> None:
    """Time a loop that has nothing that could read ahead."""
    timing = timing.model_copy(update={"turn_seconds": turn_seconds(timing)})
    speeds = [trial.step_seconds]
    (turn,) = pacing.turns(speeds, timing)
    unsent = pacing.rounds(speeds, [turn], timing) - 1
    lead_in_seconds = min(timing.warm_up_seconds, max(timing.lead_in_seconds, timing.turn_seconds / 2))
    trial.send(Turn(turn.steps, math.ceil(lead_in_seconds / trial.step_seconds)))
    while trial.turns_sent:
        while unsent and trial.turns_sent <= _turns_ahead(turn.steps * trial.step_seconds):
            trial.send(Turn(turn.steps))
            unsent -= 1
        trial.keep(trial.receive())


def time_with_queue(trial: LiveTrial, timing: Timing, keep_trying: bool) -> Queue:
    """Time a loop that may read ahead and has just been paused, and return the state in which its queue stayed."""
    stretch = _Stretch(trial, timing)
    try:
        return stretch.run(keep_trying)
    finally:
        # A program that runs out of batches keeps the whole turns that it took.
        stretch.keep_window()


def _turns_ahead(seconds_of_a_turn: float) -> int:
    return min(_MAX_TURNS_AHEAD, math.ceil(_AHEAD_SECONDS / seconds_of_a_turn))


def _seconds(turns: Sequence[FinishedTurn]) -> float:
    return sum(taken.done.seconds for taken in turns)


def _stall_seconds(taken: FinishedTurn) -> float:
    """Return how much longer the turn's longest step took than its mean step."""
    # The last step includes the wait for all the work that a GPU still had queued.
    return max(0, max(taken.done.step_seconds[:-1] or taken.done.step_seconds) - taken.mean_step_seconds)


class _Stretch:
    def __init__(self, trial: LiveTrial, timing: Timing) -> None:
        self._trial, self._timing = trial, timing
        self._spent_seconds = 0.0
        self._after_pause: FinishedTurn | None = None
        """The first step after a pause, which found a batch ready if anything reads ahead."""
        self._latest: FinishedTurn | None = None
        self._window: list[FinishedTurn] = []
        """The turns that would count if the stretch ended now."""
        self._before_window: list[FinishedTurn] = []
        """The turns before the loop began to wait. They count again if the waiting turns out to be noise."""
        self._window_seconds = self._stall_seconds = 0.0
        self._starved = False
        """Whether every turn of the window waited for its input."""

    def run(self, keep_trying: bool) -> Queue:
        min_seconds, fastest_step_seconds = 0.0, math.inf
        while True:
            seconds = self._step(min_seconds)
            if self._starved:
                return "empty"
            step_seconds = statistics.median(taken.mean_step_seconds for taken in self._window[-_TURNS:])
            fastest_step_seconds = min(fastest_step_seconds, step_seconds)
            # Readers that keep up still need a moment to replace the last batches that the loop took.
            allowed_seconds = _TOLERATED_SHARE * seconds + step_seconds
            if not self._trial.rest(max(_WATCHED_SECONDS, 4 * step_seconds), allowed_seconds).at_work:
                return "full"
            left_seconds = self._limit_seconds - self._spent_seconds
            if not keep_trying or left_seconds < seconds:
                return "shrinking" if step_seconds > (1 + _TOLERATED_SHARE) * fastest_step_seconds else "unknown"
            # A last stretch that is shorter than the one before it would show nothing new.
            min_seconds = 2 * seconds if left_seconds > 6 * seconds else left_seconds

    def keep_window(self) -> None:
        """Record the last turns of the window, which are the furthest from any pause."""
        self._window = self._window or self._before_window
        first = len(self._window) - 1
        seconds = _seconds(self._window[first:])
        while first > 0 and not self._is_enough(len(self._window) - first, seconds):
            first -= 1
            seconds += self._window[first].done.seconds
        for taken in self._window[first:]:
            self._trial.keep(taken)
        record = self._trial.record
        record.warm_up_seconds = (record.warm_up_seconds or 0) + self._spent_seconds - seconds

    def _step(self, min_seconds: float) -> float:
        """Step without a break until the window is long enough, and return the seconds that this took."""
        trial, seconds = self._trial, 0.0
        trial.send(Turn(1))
        trial.send(self._next_turn())
        self._after_pause = trial.receive()
        self._spent_seconds += self._after_pause.done.seconds
        self._before_window, self._starved = [], False
        self._set_window([])
        while trial.turns_sent:
            is_done = self._is_enough(len(self._window), self._window_seconds)
            is_done = is_done and (self._starved or seconds >= min_seconds)
            turn = self._next_turn()
            while not is_done and trial.turns_sent <= _turns_ahead(turn.steps * self._step_seconds):
                trial.send(turn)
            self._latest = trial.receive()
            if seconds and seconds >= self._timing.warm_up_seconds:
                self._add(self._latest, may_restart=not is_done and self._spent_seconds < self._limit_seconds)
            seconds += self._latest.done.seconds
            self._spent_seconds += self._latest.done.seconds
        return seconds

    def _add(self, taken: FinishedTurn, may_restart: bool) -> None:
        starved = self._waited_for_input(taken)
        if self._starved and not starved:
            self._set_window([*self._before_window, *self._window, taken])
            self._before_window, self._starved = [], False
        elif starved and not self._starved and may_restart:
            # The queue may have run empty inside this turn, even if it is the first, so the window begins after it.
            self._before_window, self._starved = [*self._window, taken], True
            self._set_window([])
        else:
            self._starved = self._starved or (starved and not self._window)
            self._window.append(taken)
            self._window_seconds += taken.done.seconds
            self._stall_seconds = max(self._stall_seconds, _stall_seconds(taken))

    def _set_window(self, turns: list[FinishedTurn]) -> None:
        self._window, self._window_seconds = turns, _seconds(turns)
        self._stall_seconds = max(map(_stall_seconds, turns), default=0)

    def _waited_for_input(self, taken: FinishedTurn) -> bool:
        after_pause = self._after_pause
        assert after_pause is not None
        more_waiting = (taken.done.input_wait_seconds or 0) / taken.turn.steps - (
            after_pause.done.input_wait_seconds or 0
        )
        if more_waiting > _EXTRA_WAIT_SHARE * taken.mean_step_seconds:
            return True
        # A loader that is read inside the loop's body shows only in the time of the whole step.
        return taken.mean_step_seconds > _SLOWER_STEP_RATIO * after_pause.done.seconds

    def _is_enough(self, turns: int, seconds: float) -> bool:
        if self._timing.rounds:
            return turns >= self._timing.rounds
        # Batches from several workers come in bursts, and each epoch starts with a stall.
        for_stalls = min(self._stall_seconds / _TOLERATED_SHARE, self._limit_seconds)
        return turns >= pacing.MIN_ROUNDS and seconds >= max(self._timing.seconds, for_stalls)

    @property
    def _step_seconds(self) -> float:
        return self._latest.mean_step_seconds if self._latest else self._trial.step_seconds

    def _next_turn(self) -> Turn:
        """Make each turn long enough to hold a burst of batches and the wait for the next burst."""
        stall_seconds = statistics.median(map(_stall_seconds, self._window[-3:])) if self._window else 0
        seconds = max(turn_seconds(self._timing), 2 * stall_seconds)
        (turn,) = pacing.turns([self._step_seconds], self._timing.model_copy(update={"turn_seconds": seconds}))
        return Turn(turn.steps, follows=True)

    @property
    def _limit_seconds(self) -> float:
        if self._timing.rounds:
            return _LIMIT_MULTIPLE * self._timing.rounds * (self._window[-1].done.seconds if self._window else math.inf)
        return max(_MIN_LIMIT_SECONDS, _LIMIT_MULTIPLE * self._timing.seconds)
