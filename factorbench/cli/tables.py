"""Prints a table so that it fits its width, without cutting a word or a number."""

import textwrap
from collections.abc import Iterable, Sequence

_GAP = "  "
_UNBROKEN_LENGTH = 18
"""A cell up to this length, such as an interval, stays on one line."""


def lines(header: Sequence[str], rows: Sequence[Sequence[str]], width: float, empty: str = "") -> Iterable[str]:
    """Yield the table as columns if wrapping its longer texts is enough, and otherwise one row after another."""
    columns = list(zip(header, *rows, strict=True))
    widths = [max(map(len, column)) for column in columns]
    least = [_least_width(name, cells) for name, *cells in columns]
    room = width - len(_GAP) * (len(columns) - 1)
    if sum(least) > room:
        return _one_row_after_another(header, rows, int(width), empty)
    while sum(widths) > room:
        widths[max(range(len(widths)), key=lambda at: widths[at] - least[at])] -= 1
    return [
        *_row(header, widths),
        "─" * (sum(widths) + len(_GAP) * (len(widths) - 1)),
        *(line for row in rows for line in _row(row, widths)),
    ]


def _least_width(name: str, cells: Sequence[str]) -> int:
    whole = (min(len(cell), _UNBROKEN_LENGTH) for cell in cells)
    return max([1, *whole, *(len(word) for text in (name, *cells) for word in text.split())])


def wrapped(text: str, width: int, first: str = "", later: str = "") -> list[str]:
    """Break a text at its spaces. `first` and `later` begin its lines."""
    options = {
        "break_long_words": False,
        "break_on_hyphens": False,
        "initial_indent": first,
        "subsequent_indent": later,
    }
    return textwrap.wrap(text, width, **options) or [first.rstrip()]  # type: ignore[arg-type]


def _row(cells: Sequence[str], widths: Sequence[int]) -> Iterable[str]:
    parts = [[cell] if len(cell) <= width else wrapped(cell, width) for cell, width in zip(cells, widths, strict=True)]
    for line in range(max(map(len, parts))):
        texts = ("".join(part[line : line + 1]).ljust(width) for part, width in zip(parts, widths, strict=True))
        yield _GAP.join(texts).rstrip()


def _one_row_after_another(
    header: Sequence[str], rows: Sequence[Sequence[str]], width: int, empty: str
) -> Iterable[str]:
    label_width = max(map(len, header))
    for row in rows:
        for at, (name, cell) in enumerate(zip(header, row, strict=True)):
            start = f"{'  ' if at else ''}{name}".ljust(label_width + 2) + _GAP
            yield from wrapped(cell, width, start, " " * len(start)) if cell != empty else ()
