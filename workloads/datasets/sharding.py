"""Endless shuffled batches, of which no two ranks get the same example in an epoch."""

import gzip
import itertools
import random
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from factorbench.errors import BadInput
from factorbench.workloads.contract import Setting

T = TypeVar("T")
_BUFFERED = 100_000


def indices(count: int, setting: Setting, rank: int) -> Iterator[NDArray[np.int64]]:
    """For data that is held in memory. A global batch is the same however many ranks share it."""
    if count < setting.global_batch:
        raise BadInput(f"{setting.data}: {count} examples do not fill one global batch of {setting.global_batch}")
    for epoch in itertools.count():
        order = np.random.default_rng([setting.seed, epoch]).permutation(count)
        whole = order[: count - count % setting.global_batch]
        yield from whole.reshape(-1, setting.devices, setting.batch)[:, rank]


def shuffled(records: Callable[[], Iterable[T]], setting: Setting, rank: int) -> Iterator[T]:
    """For files too large to hold: a rank takes every nth record, and mixes them in a buffer."""
    shuffler = random.Random(f"{setting.seed} {rank}")
    while True:
        buffer: list[T] = []
        for record in itertools.islice(records(), rank, None, setting.devices):
            if len(buffer) < _BUFFERED:
                buffer.append(record)
            else:
                at = shuffler.randrange(_BUFFERED)
                yield buffer[at]
                buffer[at] = record
        if not buffer:
            raise BadInput(f"{setting.data}: too few records to give rank {rank} any")
        shuffler.shuffle(buffer)
        yield from buffer


def grouped(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while group := list(itertools.islice(remaining, size)):
        yield group


def lines(path: Path) -> Iterator[tuple[str, str]]:
    """Each line with its place. Only a line feed ends one: WMT's sentences hold stray carriage returns."""
    number = 0
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            for number, line in enumerate(file, 1):
                yield f"{path}:{number}", line.decode("utf-8-sig" if number == 1 else "utf-8").rstrip("\r\n")
    except UnicodeDecodeError as error:
        raise BadInput(f"{path}:{number}: not UTF-8 text ({error.reason})") from None
    except (OSError, EOFError, zlib.error) as error:
        raise BadInput(f"{path}:{number + 1}: cut or unreadable ({error})") from None
