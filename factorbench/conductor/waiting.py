"""Makes each long wait of a run show progress, and end at the run's deadline."""

import contextlib
import contextvars
import math
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")
_SHORT_SECONDS = 6
_deadline = contextvars.ContextVar("deadline", default=math.inf)
_show = contextvars.ContextVar[Callable[[str], None]]("show", default=lambda _: None)


class DeadlinePassed(Exception):
    """The message says what the run was waiting for."""


@contextlib.contextmanager
def _set(variable: contextvars.ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def until(deadline: float | None) -> contextlib.AbstractContextManager[None]:
    """Bound the waits in a block of code by a time on the monotonic clock."""
    return _set(_deadline, math.inf if deadline is None else deadline)


def shown_by(show: Callable[[str], None]) -> contextlib.AbstractContextManager[None]:
    return _set(_show, show)


def seconds_left() -> float:
    return _deadline.get() - time.monotonic()


def is_past_deadline() -> bool:
    return time.monotonic() > _deadline.get()


def waiting_for(awaited: str, since: float) -> None:
    """Call this several times a second during a wait that began at `since`, on the monotonic clock."""
    if is_past_deadline():
        raise DeadlinePassed(awaited)
    # A short wait may be a timed turn, beside which nothing is drawn.
    if (waited_seconds := time.monotonic() - since) > _SHORT_SECONDS:
        _show.get()(f"waited {waited_seconds:.0f} s for {awaited}")
