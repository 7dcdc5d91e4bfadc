"""Implements `factorbench.steps`, which lets a user's own loop take turns. It needs only the standard library."""

import contextlib
import dataclasses
import math
import os
import socket
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NoReturn, TypeVar

from factorbench.protocol import (
    ARM_VARIABLE,
    CONTROL_VARIABLE,
    Channel,
    Hello,
    Message,
    Observed,
    Ready,
    Rest,
    Turn,
    TurnDone,
)
from factorbench.worker import system
from factorbench.worker.background import Background

T = TypeVar("T")
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
CUT_SHORT_STATUS = 143
"""The exit status of a program whose training was cut short. A shell gives the same to one that was terminated."""
_MIN_STEPS, _GAIN_SHARE = 3, 0.05


def steps(
    iterable: Iterable[T], sync: Callable[[], object] | None = None, units: float | Callable[[T], float] | None = None
) -> Iterable[T]:
    """Wrap a loop's batches, so that it takes turns and its steps are timed. Outside a run, returns `iterable`.

    `sync` waits for queued work, and is called at the ends of a turn only; torch's CUDA work is waited for without it.
    `units` is this process's work in a step, or a function of the batch that gives it. Without it, steps are compared.
    Call it in every rank, and again for each epoch: the time between two loops is not counted. A loop that reads ahead
    is timed alone, in one unbroken stretch. When the run has its turns, the loop ends the program by `SystemExit`,
    with status 143.

    >>> for batch in factorbench.steps(loader, sync=torch.cuda.synchronize, units=len):   # doctest: +SKIP
    ...     train(batch)
    """
    is_in_a_run = CONTROL_VARIABLE in os.environ or _session
    return _timed(iterable, sync or _torch_sync, units) if is_in_a_run else iterable


def _torch_sync() -> None:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()


class _InputWaits:
    """Detects a reader that cannot be watched, such as the kernel's, by the shorter wait for input after a pause."""

    def __init__(self) -> None:
        self._warm_up_wait_seconds = self._wait_seconds = self._seconds = 0.0
        self._steps = 0

    def fell(self, turn: Turn, wait_seconds: float, seconds: float) -> bool:
        """Count a turn, and return whether a step now waits clearly less than it did at the end of the warm-up."""
        if not turn.watch_pause:
            self._warm_up_wait_seconds = wait_seconds / turn.steps if turn.steps >= _MIN_STEPS else 0
            return False
        self._wait_seconds += wait_seconds
        self._seconds += seconds
        self._steps += turn.steps
        saved_seconds = self._steps * self._warm_up_wait_seconds - self._wait_seconds
        return self._steps >= _MIN_STEPS and saved_seconds > max(self._wait_seconds, _GAIN_SHARE * self._seconds)


class LoopSession:
    """The connection to the conductor. A process has only one, since a turn may span the end of an epoch."""

    def __init__(
        self, place: tuple[int, int] | None = None, complete_turn: Callable[[TurnDone], TurnDone] | None = None
    ) -> None:
        """Connect. The hook gives its rank and the number of ranks, and a function that adds to each turn's result."""
        names = next((pair for pair in _LAUNCHERS if all(name in os.environ for name in pair)), ())
        self._rank, self._ranks = place or [int(os.environ[name]) for name in names] or (0, 1)
        self._complete_turn = complete_turn
        self._channel = Channel(socket.socket(socket.AF_UNIX))
        # Without the variable, neither a child process nor a second way of finding steps connects too.
        self._channel.connection.connect(os.environ.pop(CONTROL_VARIABLE))
        self._background = Background(self._channel, has_peers=self._ranks > 1)
        self._channel.send(Hello(self._rank, self._ranks, is_hook=complete_turn is not None))
        self._channel.send(Ready(time.time()))
        self._turn: Turn | None = None
        self._waits = _InputWaits()
        self._at_work: str | None = None
        self._lead_in_left = 0
        self._units: list[float | None] = []
        self._lead_in_seconds = self._waited_seconds = self._carried_seconds = 0.0
        self._step_seconds: list[float] = []
        self._mark = time.perf_counter()

    def _lap(self) -> float:
        last, self._mark = self._mark, time.perf_counter()
        carried, self._carried_seconds = self._carried_seconds, 0.0
        return self._mark - last + carried

    def resume(self, sync: Callable[[], object]) -> None:
        """Restart the clock before a loop's first step, so that work queued outside the loop is not timed."""
        sync()
        self._mark = time.perf_counter()

    @property
    def has_turn(self) -> bool:
        return self._turn is not None

    def wait_for_turn(self) -> Message | None:
        """Return None once this process may take steps, or else the conductor's other request."""
        if self._turn is not None:
            return None
        try:
            while isinstance(request := self._channel.receive(), Rest):
                self._channel.send(self._background.rest(request))
        except EOFError:
            raise SystemExit("factorbench has stopped") from None
        if not isinstance(request, Turn):
            return request
        self._turn, self._lead_in_left = request, request.lead_in_steps
        self._step_seconds, self._units, self._lead_in_seconds, self._waited_seconds = [], [], 0.0, 0.0
        self._at_work = self._background.end_pause()
        if self._rank < len(request.cores) and (core := request.cores[self._rank]) is not None:
            # Each arm would otherwise keep to a core of its own, and a shared host's cores can differ by half.
            system.move_to(core)
        if not request.follows:
            self._lap()
        return None

    def send(self, message: Message) -> None:
        try:
            self._channel.send(message)
        except OSError:
            raise SystemExit("factorbench has stopped") from None

    def with_host(self, observed: Observed) -> Observed:
        cores, host = system.pinned_cores(), socket.gethostname()
        return dataclasses.replace(observed, replicas=self._ranks, cores=cores, host=host)

    def finish(self, observed: Observed) -> NoReturn:
        # The output may be evidence, and a program that is slow to exit is killed.
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        system.stop_shells_above(ARM_VARIABLE)
        self.send(self.with_host(observed))
        raise SystemExit(CUT_SHORT_STATUS)

    def end_step(self, units: float | None, waited_seconds: float, sync: Callable[[], object]) -> None:
        assert self._turn is not None
        if self._lead_in_left:
            self._lead_in_left -= 1
            if not self._lead_in_left:
                sync()
            self._lead_in_seconds += self._lap()
            return
        if last := len(self._step_seconds) + 1 == self._turn.steps:
            sync()
        self._step_seconds.append(self._lap())
        self._units.append(units)
        self._waited_seconds += waited_seconds
        if last:
            self._end_turn(self._turn)

    def _end_turn(self, turn: Turn) -> None:
        self._turn, seconds = None, sum(self._step_seconds)
        if self._waits.fell(turn, self._waited_seconds, seconds):
            self._at_work = self._at_work or "its next batches became ready"
        done = TurnDone(
            seconds=seconds,
            lead_in_seconds=self._lead_in_seconds,
            units=math.fsum(1 if units is None else units for units in self._units),
            step_seconds=self._step_seconds,
            losses=[],
            skipped_steps=0,
            compiled_graphs=0,
            socket_bytes=None,
            shm_bytes=0,
            input_wait_seconds=self._waited_seconds,
            at_work=self._at_work,
            units_are_steps=all(units is None for units in self._units),
            core=system.current_core(),
        )
        done = self._complete_turn(done) if self._complete_turn else done
        if turn.watch_pause:
            self._background.begin_pause(seconds)
        self.send(done)

    def pause(self, sync: Callable[[], object]) -> None:
        """Stop the clock after a loop's last step. Its queued work and the stopping of its loader still count."""
        sync()
        if self._step_seconds:
            self._step_seconds[-1] += self._lap()
        else:
            self._carried_seconds = self._lap()


_session: list[LoopSession] = []


def _units_of(item: T, units: float | Callable[[T], float] | None) -> float | None:
    if units is None:
        return None
    work = float(units(item) if callable(units) else units)
    if not 0 <= work < math.inf:
        raise ValueError(f"factorbench.steps: `units` must be a finite number that is not negative, and it is {work}")
    return work


def _timed(
    iterable: Iterable[T], sync: Callable[[], object], units: float | Callable[[T], float] | None
) -> Iterator[T]:
    if _session:
        # Starting a loader's workers for another epoch is part of the loop's time.
        _session[0].resume(sync)
        items = iter(iterable)
    else:
        items = iter(iterable)
        sync()
        _session.append(LoopSession())
    session = _session[0]
    while True:
        if session.wait_for_turn() is not None:
            session.finish(Observed(1, 0, 0, gpu_uuids=system.torchs_gpu_uuids()))
        begun = time.perf_counter()
        try:
            item = next(items)
        except StopIteration:
            session.pause(sync)
            return
        waited_seconds, work = time.perf_counter() - begun, _units_of(item, units)
        try:
            yield item
        except GeneratorExit:
            # A `break` may come before the step or after it, so that step is left out.
            return
        session.end_step(work, waited_seconds, sync)
