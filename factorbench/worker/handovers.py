"""Finds out whether another Python thread has handed input over, from the objects that its code refers to.

A reader leaves something for the loop: an item in a queue, a released semaphore, a finished future or a new array. A
progress bar or a watchdog wakes up too, but leaves nothing. This module needs only the standard library.
"""

import contextlib
import queue
import sys
import threading
import types
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import Any

_MAX_DEPTH, _MAX_OBJECTS = 4, 2000
_NEWEST_ITEMS = 4
_NOT_ENTERED = (type, types.ModuleType, types.FunctionType, threading.Condition, str, bytes, int, float, type(None))

Survey = dict[int, tuple[object, int]]
"""Each place for input by its id, with how full it is. It holds the object, so that a new one cannot take its id."""


class Handovers:
    """Watches one thread. It remembers which lists are emptied, since a list that only grows is a log."""

    def __init__(self, thread: threading.Thread) -> None:
        self._thread = thread
        self._marked: Survey = {}
        self._lengths: dict[int, int] = {}
        self._emptied: set[int] = set()

    def mark(self) -> None:
        self._marked = self._survey()

    def happened(self) -> bool:
        """Return whether the thread has left more input than there was at the last `mark`."""
        if not self._thread.is_alive():
            # A thread that is started for each batch hands it over by ending.
            return not isinstance(self._thread, threading.Timer)
        if any(_is_array(place) for key, (place, _) in self._survey().items() if key not in self._marked):
            return True
        # These are asked directly, since the thread no longer refers to a future that it has finished.
        return any(
            (_level(place) or 0) > level and (key in self._emptied or not _may_be_a_log(place))
            for key, (place, level) in self._marked.items()
        )

    def forget(self) -> None:
        """Let go of the marked objects, which may be batches."""
        self._marked = {}

    def _survey(self) -> Survey:
        found: Survey = {}
        seen: dict[int, object] = {}
        waiting = deque((value, 1) for value in _named_by_frames(self._thread))
        while waiting and len(seen) < _MAX_OBJECTS:
            value, depth = waiting.popleft()
            if id(value) in seen or issubclass(type(value), _NOT_ENTERED):
                continue
            seen[id(value)] = value
            if (level := _level(value)) is not None:
                found[id(value)] = value, level
            if depth < _MAX_DEPTH and not _is_array(value):
                # The thread may change a container while it is being read.
                with contextlib.suppress(RuntimeError):
                    waiting.extend((part, depth + 1) for part in _parts(value))
        lengths = {key: level for key, (place, level) in found.items() if _may_be_a_log(place)}
        self._emptied |= {key for key, length in lengths.items() if length < self._lengths.get(key, 0)}
        self._emptied &= lengths.keys()
        self._lengths = lengths
        return found


def _named_by_frames(thread: threading.Thread) -> Iterator[object]:
    """Yield the local and global variables of each function that the thread is in, from the innermost out."""
    frame = sys._current_frames().get(thread.ident or 0)
    while frame is not None:
        yield from list(frame.f_locals.values())
        # The globals of `threading` lead to every other thread's objects.
        if frame.f_globals is not vars(threading):
            yield from (frame.f_globals.get(name) for name in frame.f_code.co_names)
        frame = frame.f_back


def _is_array(value: object) -> bool:
    return hasattr(type(value), "__dlpack__")


def _may_be_a_log(value: Any) -> bool:
    return type(value) in (list, dict) or (type(value) is deque and value.maxlen is not None)


def _level(value: Any) -> int | None:
    """Return how much an object holds for another thread, or None if it is no means of handing anything over."""
    # The type is asked and not the object, which may be a proxy that runs code of its own.
    kind = type(value)
    if kind in (list, dict, deque):
        return len(value)
    if kind is queue.SimpleQueue:
        return int(value.qsize())
    if issubclass(kind, queue.Queue):
        return int(getattr(value, "unfinished_tasks", 0))
    if issubclass(kind, threading.Semaphore):
        return int(getattr(value, "_value", 0))
    if issubclass(kind, threading.Event):
        return int(value.is_set())
    if issubclass(kind, Future):
        return int(value.done())
    return 1 if _is_array(value) else None


def _parts(value: Any) -> Iterable[object]:
    kind = type(value)
    if issubclass(kind, dict):
        return [item for item, _ in zip(reversed(dict.values(value)), range(_NEWEST_ITEMS), strict=False)]
    if kind in (list, deque) or issubclass(kind, tuple):
        return [item for item, _ in zip(reversed(value), range(_NEWEST_ITEMS), strict=False)]
    if kind in (types.MethodType, types.BuiltinMethodType):
        return [value.__self__]
    try:
        return list(object.__getattribute__(value, "__dict__").values())
    except AttributeError:
        return []
