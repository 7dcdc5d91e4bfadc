"""Loops that read ahead gain nothing from a pause. A sleep gives each bound, so a busy machine cannot break one."""

import itertools
import math
import threading
import time
from types import SimpleNamespace

import pytest

from factorbench.conductor.measuring import stretch
from factorbench.conductor.measuring.meter import TurnReadings
from factorbench.conductor.measuring.turns import FinishedTurn
from factorbench.design.model import DEFAULT_TIMING
from factorbench.protocol import Rested, Turn, TurnDone
from factorbench.worker.loop import _InputWaits
from factorbench.worker.stepper import Feeder, Stepper
from tests import support
from tests.support import DOUBLES, ROOT, run
from tests.worker.turns import take_turn

LOADER = DOUBLES / "loader.py"


def loop(kind, levels):
    return (
        f"workloads: [{{name: mine, command: ['{{python}}', -S, {LOADER}, {kind}, '{{read}}']}}]\n"
        f"factors: {{read: {levels}}}\nplatform: cpu\nblocks: 1\n"
        "timing: {seconds: 0.3, turn_seconds: 0.04, warm_up_seconds: 0.05}\n"
    )


@pytest.fixture(autouse=True)
def scripts_find_the_package(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


@pytest.mark.parametrize(
    ("kind", "sign"), [("process", "(?:a child process|a pipe)"), ("pipe", "a pipe"), ("body", "another thread")]
)
@pytest.mark.slow
def test_a_loop_that_reads_ahead_runs_solo_and_no_faster_than_its_input(tmp_path, kind, sign):
    done = run(loop(kind, [0.02, 0.025]), tmp_path)
    trials = done.trials
    assert (trials.schedule.tolist(), trials.included.all()) == (["solo", "solo"], True)
    assert trials.schedule_reason.str.contains(f"may read its input ahead.*{sign}").all()
    # One batch may have been on its way when the timing began.
    assert (trials.seconds >= 0.95 * (trials.steps - 1) * trials["read"].astype(float)).all()
    assert done.turns.groupby("trial").size().min() >= 4
    assert set(zip(done.telemetry.trial, done.telemetry.turn, strict=True)) == set(
        zip(done.turns.trial, done.turns.turn, strict=True)
    )


def test_a_loop_over_batches_in_memory_takes_turns_and_counts_steps(tmp_path):
    trials = run(loop("memory", [1, 2]), tmp_path).trials
    assert (trials.schedule.tolist(), trials.unit.tolist()) == (["turns"] * 2, ["steps"] * 2)
    assert trials.units.tolist() == trials.steps.tolist()


class Simulated:
    """Stands in for a live trial. Workers fill a bounded queue on a made-up clock, which also runs during a pause."""

    def __init__(self, compute, read, workers, depth, in_body, head_start):
        self.compute, self.read, self.workers, self.depth, self.in_body = compute, read, workers, depth, in_body
        self.now, self.ready_at, self.used = head_start, [], 0
        self.sent, self.kept, self.paused_at = [], [], []
        self.step_seconds, self.record = compute, SimpleNamespace(warm_up_seconds=0)
        for _ in range(depth):
            self.order(0)

    def order(self, at):
        free_at = self.ready_at[-self.workers] if len(self.ready_at) >= self.workers else 0
        self.ready_at.append(max(at, free_at) + self.read * self.workers)

    @property
    def turns_sent(self):
        return len(self.sent)

    def send(self, turn):
        self.sent.append(turn)

    def keep(self, taken):
        self.kept.append(taken)

    def receive(self):
        turn, started, waits = self.sent.pop(0), self.now, []
        for _ in range(turn.steps):
            waits.append(max(0, self.ready_at[self.used] - self.now))
            self.used += 1
            self.order(self.now + waits[-1])
            self.now += waits[-1] + self.compute
        steps = [wait + self.compute for wait in waits]
        done = TurnDone(sum(steps), 0, turn.steps, steps, [], 0, 0, None, 0, 0 if self.in_body else sum(waits))
        return FinishedTurn(turn, started, done, TurnReadings([], None))

    def rest(self, seconds, after_seconds):
        self.paused_at.append(self.now)
        self.now += after_seconds
        arrival = next((at for at in self.ready_at[self.used :] if self.now < at <= self.now + seconds), None)
        self.now = arrival or self.now + seconds
        return Rested(True, arrival and "a worker")


@pytest.mark.parametrize("in_body", [False, True])
@pytest.mark.parametrize(("workers", "depth"), [(1, 1), (2, 4), (8, 16), (8, 64), (1, 200)])
@pytest.mark.parametrize("read", [0.002, 0.009, 0.0105, 0.011, 0.013, 0.02, 0.04, 0.3])
def test_a_stretch_finds_the_slower_of_reading_and_computing_after_a_long_start_up(read, workers, depth, in_body):
    trial = Simulated(0.01, read, workers, depth, in_body, head_start=60)
    stretch.time_with_queue(trial, DEFAULT_TIMING["cpu"], keep_trying=True)
    measured = sum(taken.done.seconds for taken in trial.kept) / sum(taken.turn.steps for taken in trial.kept)
    assert measured == pytest.approx(max(0.01, read), rel=0.05)
    for earlier, later in itertools.pairwise(trial.kept):
        assert later.started == pytest.approx(earlier.started + earlier.done.seconds)


def test_slow_turns_now_and_then_neither_prolong_a_stretch_nor_are_picked_out():
    trial, receive, speeds = (
        Simulated(0.01, 0.002, 1, 4, True, head_start=1),
        Simulated.receive,
        itertools.cycle([1, 1, 1.3]),
    )

    def noisy():
        trial.compute = 0.01 * next(speeds)
        return receive(trial)

    trial.receive = noisy
    assert stretch.time_with_queue(trial, DEFAULT_TIMING["cpu"], keep_trying=True) == "full"
    assert trial.now < 6
    assert sum(taken.mean_step_seconds for taken in trial.kept) / len(trial.kept) == pytest.approx(0.011, rel=0.03)


def test_a_queue_that_outlasts_the_limit_is_reported_as_unknown():
    trial = Simulated(0.01, 0.02, 1, 100_000, False, head_start=3000)
    assert stretch.time_with_queue(trial, DEFAULT_TIMING["cpu"], keep_trying=True) == "unknown"
    assert trial.now < 3000 + 40


@pytest.mark.parametrize(("wait_in_turns", "gains"), [(0.0, True), (0.029, False)])
def test_a_wait_that_a_pause_removes_shows_a_reader_that_cannot_be_watched(wait_in_turns, gains):
    waits = _InputWaits()
    waits.fell(Turn(5), 5 * 0.03, 5 * 0.04)
    assert waits.fell(Turn(4, watch_pause=True), 4 * wait_in_turns, 4 * (wait_in_turns + 0.01)) is gains


class Fed(Stepper):
    """A stepper that does nothing but take its batches."""

    def step(self):
        return len(next(self._feeders[0]))

    def take_counts(self):
        return TurnDone(losses=[math.nan])

    barrier = close = staticmethod(lambda: None)


@pytest.mark.parametrize("own_depth", [0, 6])
def test_training_between_evaluations_pays_for_every_batch_that_it_uses(own_depth):
    room, ready, stopped = threading.Semaphore(own_depth), threading.Semaphore(0), threading.Event()

    def read():
        while room.acquire() and not stopped.wait(0.01):
            ready.release()

    def batches():
        while not stopped.is_set():
            if own_depth:
                ready.acquire()
                room.release()
            else:
                time.sleep(0.01)
            yield (1,)

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    stepper = Fed(support.job("mine.py" if own_depth else "ncf"), [Feeder(batches, tuple)])
    take_turn(stepper, Turn(2, to_target=True))
    time.sleep(0.15)
    seconds = take_turn(stepper, Turn(12, to_target=True)).seconds
    stopped.set()
    room.release()
    reader.join()
    assert seconds >= 0.95 * 12 * 0.01


@pytest.mark.parametrize("depth", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("compute", [0.03, 0.06, 0.09, 0.12])
def test_no_batch_that_was_read_before_the_timing_began_makes_a_slow_loader_look_faster(compute, depth):
    trial = Simulated(compute, 0.2, 1, depth, False, head_start=5)
    assert stretch.time_with_queue(trial, DEFAULT_TIMING["cpu"], keep_trying=True) == "empty"
    assert [taken.mean_step_seconds for taken in trial.kept] == pytest.approx([0.2] * len(trial.kept))
