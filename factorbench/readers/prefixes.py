"""Finds a tool's output behind the text that a launcher, a container or Markdown put before each line.

No launcher is known by name. A reader says what its table's header looks like, and whatever stands before the header
is the prefix. Later lines lose any text of the same form: the same punctuation, with other words and numbers.
"""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from factorbench.readers import text

_WORD = r"\w+(?:[-.:,/+]\w+)*"
_PARTS = re.compile(rf"({_WORD})|(\s+)|(.)")
_TIMES = re.compile(
    r"\d{4}[-/]\d\d[-/]\d\d|T?\d\d?:\d\d:\d\d(?:[.,]\d+)?(?:Z|[-+]\d\d:?\d\d)?|(?<![\d.])\d+\.\d+(?![\d.])|\d{10,}"
)
_MAX_PREFIX_CHARACTERS = 300
_MAX_FORMS = 16


class Line(NamedTuple):
    text: str
    """The line without its prefix."""
    prefix: str
    source: str
    """Tells apart the ranks or hosts that printed a header each. It is their prefix without its time."""


@functools.lru_cache(maxsize=1024)
def _form(prefix: str) -> re.Pattern[str]:
    """Return a pattern for the prefixes that differ from this one only in their words, numbers and padding."""
    body = prefix.strip()
    # Plain words before a header are probably prose, and as a pattern they would match a row's first cell.
    is_prose = all(word.isalpha() for word in body.split())
    parts = [
        _WORD if word and not is_prose else r"\s+" if space else re.escape(word or mark)
        for word, space, mark in _PARTS.findall(body)
    ]
    after = r"(?!\S)" if body[-1:].isalnum() else ""
    gap = "\t" if prefix.endswith("\t") else " "
    return re.compile(rf"\s*{''.join(parts)}{after}{gap}?")


def source_of(prefix: str) -> str:
    """Return a prefix without its time, which leaves what names a rank or a host."""
    return " ".join(_TIMES.sub("", prefix).split())


def table_lines(
    path: Path, header: re.Pattern[str], hints: Sequence[str], is_needed: Callable[[str], object] = bool
) -> Iterator[Line]:
    """Yield the lines that may belong to a table, without their prefixes.

    A match of `header` starts where the tool's own line does. `hints` are patterns of which every line of the table
    holds at least one. They spare the reader the rest of a large log, as does `is_needed`, which can reject a whole
    block of lines.
    """
    forms: list[re.Pattern[str]] = []
    sources: set[str] = set()
    latest_source = ""
    blocks = map(text.without_escapes, filter(is_needed, text.blocks(path)))
    for line in text.lines_with(blocks, [re.compile(hint, re.MULTILINE) for hint in hints]):
        if (start := header.search(line, 0, 10 * _MAX_PREFIX_CHARACTERS)) and start.start() <= _MAX_PREFIX_CHARACTERS:
            prefix = line[: start.start()]
            sources.add(latest_source := source_of(prefix))
            forms = list(dict.fromkeys([_form(prefix), *forms]))[:_MAX_FORMS] if prefix.strip() else []
            yield Line(line[start.start() :], prefix, latest_source)
            continue
        prefix = next((match[0] for form in forms if (match := form.match(line, 0, _MAX_PREFIX_CHARACTERS))), "")
        # A prefix that printed no header, such as a line number, does not start a table of its own.
        source = source_of(prefix) if len(sources) > 1 else latest_source
        yield Line(line[len(prefix) :], prefix, source if source in sources else latest_source)


def output_of_first_source(path: Path, word: str, start: re.Pattern[str]) -> Iterator[str]:
    """Yield, in pieces and without prefixes, all output of the first rank that prints `word`.

    A match of `start` starts where the tool's own text does, in the line with `word`.
    """
    first_line = next(text.lines_with(text.blocks(path), [word]), "")
    match = start.search(first_line, 0, 2 * _MAX_PREFIX_CHARACTERS)
    prefix = first_line[: match.start()] if match else ""
    if not prefix.strip():
        yield from text.blocks(path)
        return
    form, source, is_from_source, starts_line = _form(prefix), source_of(prefix), False, True
    for line in text.lines(path):
        # A very long line comes in several pieces, of which only the first has a prefix.
        own = form.match(line, 0, _MAX_PREFIX_CHARACTERS) if starts_line else None
        if starts_line:
            is_from_source = own is not None and source_of(own[0]) == source
        if is_from_source:
            yield line[own.end() :] if own else line
        starts_line = line.endswith("\n")
