"""Streams the lines of a log, also one that is compressed or was saved from a terminal."""

import heapq
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from factorbench import files

_ESCAPES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|\x08")
_MAX_LINE_CHARACTERS = 1 << 20


def without_escapes(text: str) -> str:
    """Remove a terminal's colour and cursor codes."""
    return _ESCAPES.sub("", text) if "\x1b" in text or "\x08" in text else text


def lines(path: Path) -> Iterator[str]:
    """Yield each line without a terminal's codes. A very long line comes in several pieces."""
    with files.open_text(path) as file:
        while line := file.readline(_MAX_LINE_CHARACTERS):
            yield without_escapes(line)


def blocks(path: Path) -> Iterator[str]:
    """Yield about a megabyte of whole lines at a time. Searching a block is many times faster than each line."""
    with files.open_text(path) as file:
        while block := file.read(_MAX_LINE_CHARACTERS):
            # Text that was copied from a web page has no-break spaces.
            yield (block + file.readline(_MAX_LINE_CHARACTERS)).replace("\xa0", " ")


def lines_with(pieces: Iterable[str], wanted: Collection[str | re.Pattern[str]]) -> Iterator[str]:
    """Yield only the lines of these blocks that hold one of the `wanted` words or patterns.

    The caller may remove some of those while it iterates. A word is the fastest to search for. A pattern that starts
    with a literal is many times faster than an alternation, so give several.
    """

    def line_spans(block: str, sought: str | re.Pattern[str]) -> Iterator[tuple[int, int]]:
        end = 0
        while sought in wanted:
            if isinstance(sought, str):
                position = block.find(sought, end)
            else:
                position = match.start() if (match := sought.search(block, end)) else -1
            if position < 0:
                return
            end = block.find("\n", position) + 1 or len(block)
            yield block.rfind("\n", 0, position) + 1, end

    for block in pieces:
        spans = heapq.merge(*(line_spans(block, sought) for sought in wanted))
        yield from (without_escapes(block[start:end]) for (start, end), _ in itertools.groupby(spans))
