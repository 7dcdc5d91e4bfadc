"""A column of numbers as a spreadsheet in any country writes it. What could mean two things is an error."""

import re
import unicodedata
from collections.abc import Mapping

from factorbench.errors import BadInput

MISSING = frozenset(["", "-", "–", "—", "?", "na", "n/a", "#n/a", "n.a.", "nan", "null", "none", "<na>", "\\n"])
_NUMBER = re.compile(r"([-+]?)([\d.,]*\d[.,]?)((?:[eE][-+]?\d+)?)\s*([^\d\s.,+-][^\d]*)?")
_SPACERS = re.compile("(?<=\\d)[ '\u2019\u00a0\u202f\u2009](?=\\d{3}(?!\\d))")
_GROUPED = r"[1-9]\d{{0,2}}(?:[{0}]\d{{3}})+"


def parse(cells: Mapping[str, str], column: str, usual: str | None, decimal: str | None) -> tuple[list[float], str]:
    """The numbers and their decimal mark. `cells` are by place; `usual` is the mark that such a file mostly has."""
    parts: dict[str, re.Match[str]] = {}
    units: dict[str, str] = {}
    for place, cell in cells.items():
        found = _NUMBER.fullmatch(
            _SPACERS.sub("", unicodedata.normalize("NFKC", cell).replace("−", "-").removeprefix("'"))
        )
        if found is None:
            raise BadInput(f"{place}: {column} is {cell!r}, which is not a number")
        parts[place] = found
        units.setdefault(found[4] or "", place)
    if len(units) > 1:
        one, other = list(units.values())[:2]
        raise BadInput(f"{other}: {column} is {cells[other]!r}, but {cells[one]!r} at {one}; use one unit throughout")

    mark = decimal or _decimal_mark({place: found[2] for place, found in parts.items()}, column, usual)
    thousands = "," if mark == "." else "."
    shape = re.compile(rf"(?:\d*|{_GROUPED.format(thousands)})(?:[{mark}]\d*)?")
    values = []
    for place, found in parts.items():
        if not shape.fullmatch(found[2]):
            raise BadInput(f"{place}: {column} is {cells[place]!r}, which is no number with the decimal mark {mark!r}")
        values.append(float(found[1] + found[2].replace(thousands, "").replace(mark, ".") + found[3]))
    return values, mark


def _decimal_mark(digits: Mapping[str, str], column: str, usual: str | None) -> str:
    doubtful: dict[str, str] = {}
    for place, text in digits.items():
        if not (marks := re.findall("[.,]", text)):
            continue
        if len(marks) > 1 and len(set(marks)) == 1:
            return "," if marks[0] == "." else "."
        if not re.fullmatch(_GROUPED.format(".,"), text) or len(marks) > 1:
            return str(marks[-1])
        doubtful.setdefault(marks[0], place)
    if not doubtful:
        return "."
    mark, place = next(iter(doubtful.items()))
    # Beside 987, a 1.234 may well be a thousand and more; among its like, every value scales the same either way.
    whole_beside = any(text.isdecimal() for text in digits.values())
    if len(doubtful) == 1 and (mark == usual == "." or (mark in (usual, ".") and not whole_beside)):
        return mark
    raise BadInput(
        f"{place}: {column} is {digits[place]!r}, where {mark!r} may mark decimals or thousands; "
        "say which with --decimal . or --decimal ,"
    )
