"""Makes each long wait of a run show progress, and end at the run's deadline."""

import contextlib
import contextvars
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

_SHORT_SECONDS = 6


class DeadlinePassed(Exception):
    """The message says what the run was waiting for."""


@dataclass(frozen=True)
class _Watch:
    deadline: float = math.inf
    show: Callable[[str], None] = lambda _: None


_watch = contextvars.ContextVar("watch", default=_Watch())  # noqa: B039


@contextlib.contextmanager
def _set(watch: _Watch) -> Iterator[None]:
    token = _watch.set(watch)
    try:
        yield
    finally:
        _watch.reset(token)


def until(deadline: float | None) -> contextlib.AbstractContextManager[None]:
    """Bound the waits in a block of code by a time on the monotonic clock."""
    return _set(replace(_watch.get(), deadline=math.inf if deadline is None else deadline))


def shown_by(show: Callable[[str], None]) -> contextlib.AbstractContextManager[None]:
    return _set(replace(_watch.get(), show=show))


def is_past_deadline() -> bool:
    return time.monotonic() > _watch.get().deadline


def waiting_for(awaited: str, since: float) -> None:
    """Call this several times a second during a wait that began at `since`, on the monotonic clock."""
    watch, now = _watch.get(), time.monotonic()
    if now > watch.deadline:
        raise DeadlinePassed(awaited)
    # A short wait may be a timed turn, beside which nothing is drawn.
    if now > since + _SHORT_SECONDS:
        watch.show(f"waited {now - since:.0f} s for {awaited}")
