"""`factorbench.steps`: lets anyone's own loop take turns. It needs the standard library alone."""

import os
import socket
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from factorbench.protocol import CONTROL_VARIABLE, Channel, Hello, Observed, Ready, Turn, TurnDone
from factorbench.worker import system

T = TypeVar("T")
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def steps(
    iterable: Iterable[T], sync: Callable[[], object] | None = None, units: int | Callable[[T], int] = 1
) -> Iterable[T]:
    """Wrap a loop's batches, so that it takes turns and its steps are timed. Outside a run, returns `iterable`.

    `sync` waits for queued work, and is called at the ends of a turn only; torch's CUDA work is waited for without it.
    `units` is this process's work in a step, or a function of the batch that gives it. Call it in every rank, and
    again for each epoch: the time between two loops is not counted. When the run has its turns, the loop ends the
    program by `SystemExit`.

    >>> for batch in factorbench.steps(loader, sync=torch.cuda.synchronize, units=len):   # doctest: +SKIP
    ...     train(batch)
    """
    return _timed(iterable, sync or _torch_sync, units) if CONTROL_VARIABLE in os.environ else iterable


def _torch_sync() -> None:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()


class _Session:
    """One for the process, since a turn may span the end of an epoch."""

    def __init__(self) -> None:
        names = next((pair for pair in _LAUNCHERS if all(name in os.environ for name in pair)), None)
        rank, self._ranks = (int(os.environ[name]) for name in names) if names else (0, 1)
        self._channel = Channel(socket.socket(socket.AF_UNIX))
        self._channel.connection.connect(os.environ[CONTROL_VARIABLE])
        self._channel.send(Hello(rank, self._ranks))
        self._channel.send(Ready(time.time()))
        self._turn: Turn | None = None
        self._lead_in_left = self._units = 0
        self._lead_in_seconds = self._waited_seconds = 0.0
        self._step_seconds: list[float] = []
        self._mark = time.perf_counter()

    def _lap(self) -> float:
        last, self._mark = self._mark, time.perf_counter()
        return self._mark - last

    def resume(self, sync: Callable[[], object]) -> None:
        """Before a loop's first step. What the program queued outside the loop is no part of a step."""
        sync()
        self._lap()

    def wait_for_turn(self) -> None:
        if self._turn is not None:
            return
        try:
            request = self._channel.receive()
        except EOFError:
            raise SystemExit("factorbench has stopped") from None
        if not isinstance(request, Turn):
            self._channel.send(Observed(self._ranks, 0, 0, cores=system.pinned_cores(), host=socket.gethostname()))
            raise SystemExit(0)
        self._turn, self._lead_in_left = request, request.lead_in_steps
        self._step_seconds, self._units, self._lead_in_seconds, self._waited_seconds = [], 0, 0.0, 0.0
        self._lap()

    def end_step(self, units: int, waited_seconds: float, sync: Callable[[], object]) -> None:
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
        self._units += units
        self._waited_seconds += waited_seconds
        if last:
            self._turn = None
            timed = (sum(self._step_seconds), self._lead_in_seconds, self._units, self._step_seconds)
            self._channel.send(TurnDone(*timed, [], 0, 0, None, 0, self._waited_seconds))

    def pause(self, sync: Callable[[], object]) -> None:
        """After a loop's last step, whose queued work still belongs to the turn."""
        if self._turn is not None and self._step_seconds:
            sync()
            self._step_seconds[-1] += self._lap()


_session: list[_Session] = []


def _timed(iterable: Iterable[T], sync: Callable[[], object], units: int | Callable[[T], int]) -> Iterator[T]:
    items = iter(iterable)
    if not _session:
        sync()
        _session.append(_Session())
    session = _session[0]
    session.resume(sync)
    while True:
        session.wait_for_turn()
        begun = time.perf_counter()
        try:
            item = next(items)
        except StopIteration:
            session.pause(sync)
            return
        waited_seconds, work = time.perf_counter() - begun, int(units(item) if callable(units) else units)
        try:
            yield item
        except GeneratorExit:
            # A `break` may come before the step or after it, so that step is left out.
            return
        session.end_step(work, waited_seconds, sync)
