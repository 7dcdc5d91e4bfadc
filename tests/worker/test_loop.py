"""The one request loop, which answers every request for every kind of program."""

import itertools
import socket

import pytest

from factorbench.protocol import Channel, Finish, Observe, Profile, Profiled, Ready, TraceGpus, Turn, TurnDone
from factorbench.store.readings import GpusTraced, Observed
from factorbench.worker import loop
from factorbench.worker.background import Background


def test_a_program_that_can_only_be_timed_says_so_and_goes_on_after_any_request():
    ours, theirs = map(Channel, socket.socketpair())
    with ours.connection, theirs.connection:
        for request in (Profile(with_work=True), TraceGpus(4), Observe(), Turn(3, lead_in_steps=2), Finish()):
            ours.send(request)
        program = loop.Adapter()
        steps = sum(1 for _ in loop.serve(theirs, program, loop.Clock(program, Background(theirs))))
        ready, *answers = (ours.receive() for _ in range(6))
    assert (type(ready), ready.can_trace, steps) == (Ready, False, 5)
    assert list(map(type, answers)) == [Profiled, GpusTraced, Observed, TurnDone, Observed]


class Gpu(loop.Adapter):
    """A step takes the host 1 s to queue, and the device 10 s to run."""

    now = device_done = 0.0

    def __init__(self):
        self.marks = []

    def step(self):
        self.now += 1
        self.device_done = max(self.device_done, self.now - 1) + 10

    def synchronize(self):
        self.now = max(self.now, self.device_done)

    def mark(self):
        self.marks.append(max(self.now, self.device_done))

    def tally(self, turn):
        marks, self.marks = self.marks, []
        return TurnDone(step_seconds=[end - start for start, end in itertools.pairwise(marks)])


@pytest.mark.parametrize(
    ("turn", "seconds"), [(Turn(3), 30), (Turn(3, lead_in_steps=2), 30), (Turn(3, follows=True), 130)]
)
def test_a_turn_holds_its_own_queued_work_and_the_pause_before_it_only_if_it_follows(monkeypatch, turn, seconds):
    gpu = Gpu()
    monkeypatch.setattr(loop.time, "perf_counter", lambda: gpu.now)
    work = loop.Clock(gpu, Background()).take(turn)
    gpu.now += 100
    for _ in range(turn.steps + turn.lead_in_steps):
        next(work)
        gpu.step()
    with pytest.raises(StopIteration) as ended:
        next(work)
    done = ended.value.value
    assert (done.seconds, done.lead_in_seconds, done.step_seconds) == (seconds, 10 * turn.lead_in_steps, [10] * 3)
