"""Hands a workload's batches to its steps, and counts the time for which a step waited."""

import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

Batch = tuple[Any, ...]
_BATCHES_AHEAD = 4


class Feeder:
    def __init__(self, batches: Callable[[], Iterable[Batch]], prepare: Callable[[Batch], Batch]) -> None:
        first = batches()
        self._held: Iterator[Batch] | None = None
        self._waited_seconds = 0.0
        self._blocked = threading.Event()
        """An event that is set while the reading thread waits for room in the queue, and after it has failed."""
        self.longest_read_seconds = 0.0
        if isinstance(first, Sequence):
            if not first:
                raise ValueError("the workload's `batches` did not give any batch")
            self._held = itertools.cycle(list(map(prepare, first)))
            return
        self._ready: queue.Queue[Batch | BaseException] = queue.Queue(_BATCHES_AHEAD)
        self._thread = threading.Thread(target=self._read, args=(first, batches, prepare), daemon=True)
        self._thread.start()

    def _read(
        self, epoch: Iterable[Batch], again: Callable[[], Iterable[Batch]], prepare: Callable[[Batch], Batch]
    ) -> None:
        try:
            while True:
                empty, begun = True, time.perf_counter()
                for batch in epoch:
                    empty = False
                    self.longest_read_seconds = max(self.longest_read_seconds, time.perf_counter() - begun)
                    self._put(prepare(batch))
                    begun = time.perf_counter()
                if empty:
                    raise ValueError("the workload's `batches` did not give any batch")
                epoch = again()
        except BaseException as error:
            self._blocked.set()
            self._ready.put(error)

    def _put(self, batch: Batch) -> None:
        if self._ready.full():
            self._blocked.set()
        self._ready.put(batch)
        self._blocked.clear()

    @property
    def reads_ahead(self) -> bool:
        return self._held is None

    def wait_until_full(self) -> None:
        """Wait until the thread has read as far ahead as it may."""
        while self.reads_ahead and self._thread.is_alive() and not (self._ready.full() and self._blocked.is_set()):
            time.sleep(0.0002)

    def __next__(self) -> Batch:
        if self._held is not None:
            return next(self._held)
        begun = time.perf_counter()
        batch = self._ready.get()
        self._waited_seconds += time.perf_counter() - begun
        if isinstance(batch, BaseException):
            raise batch
        return batch

    def take_wait_seconds(self) -> float:
        """Return the time spent waiting for batches since the last call."""
        taken, self._waited_seconds = self._waited_seconds, 0.0
        return taken
