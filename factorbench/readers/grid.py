"""Splits a CSV, TSV or xlsx file into rows of text cells, before anything is known about their meaning."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from factorbench import files
from factorbench.errors import BadInput
from factorbench.readers.reading import LARGEST_TABLE_BYTES, LONGEST_ROW_BYTES, MAX_COLUMNS, MAX_ROWS

Row = tuple[str, list[str]]
"""A row's place in its file, and its cells."""
_MARKDOWN_RULE = re.compile(r"(:?-{2,}:?)?")


@dataclass(frozen=True)
class Grid:
    """A file's rows under one choice of delimiter, or the rows of one worksheet."""

    rows: Iterator[Row]
    """The rows that are not blank. They are parsed lazily, so they can be read only once."""
    usual_decimal: str | None
    """The decimal mark that files with this delimiter usually have, if there is one."""
    name: str = ""
    """The title of the worksheet. It is empty for a text file."""
    errors: list[str] = field(default_factory=list)
    """The errors that ended the rows before the end of the file. The list fills while the rows are read."""


def candidates(path: Path) -> Iterator[Grid]:
    """Yield each way in which the file could be read: one grid for each delimiter, or for each worksheet."""
    with files.open_bytes(path) as stream:
        data = stream.read(LARGEST_TABLE_BYTES + 1)
    if len(data) > LARGEST_TABLE_BYTES:
        raise BadInput(
            f"{path}: holds more than {LARGEST_TABLE_BYTES >> 20} MiB, which is the limit for a table; "
            "keep only the columns that you need, and one row for each launch"
        )
    if data.startswith(b"PK\x03\x04"):
        # openpyxl is slow to import.
        from factorbench.readers import workbook

        for title, sheet in workbook.sheets(path, data).items():
            yield Grid(workbook.rows(f"{path}[{title}]", sheet), ".", title)
        return
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise BadInput(f"{path}: an old .xls or an encrypted workbook; save it as .xlsx or CSV")
    # A string takes four bytes for every character if one of them needs that many, so the text is kept as UTF-8.
    data = _decoded(path, data).encode()
    if max(data.count(b"\n"), data.count(b"\r")) > MAX_ROWS:
        raise BadInput(
            f"{path}: has more than {MAX_ROWS:,} rows, which is the limit for a table; keep one row for each launch"
        )
    for delimiter, usual_decimal in ((",", "."), ("\t", None), (";", ","), ("|", ".")):
        errors: list[str] = []
        yield Grid(_delimited(path, data, delimiter, errors), usual_decimal, errors=errors)
    lines = enumerate(_lines(path, data), 1)
    yield Grid((_check_column_count(f"{path}:{number}", line.split()) for number, line in lines if line.strip()), None)


def _decoded(path: Path, data: bytes) -> str:
    # DOS ends a file with Ctrl-Z, and files that were joined each bring their own byte-order mark.
    text = files.decode(data).replace("\ufeff", "").rstrip("\x1a\0")
    if "\0" in text:
        raise BadInput(f"{path}: not a text table or an xlsx workbook")
    if not text or text.isspace():
        raise BadInput(f"{path}: the file is empty")
    return text


def _lines(path: Path, data: bytes) -> Iterator[str]:
    for number, line in enumerate(io.TextIOWrapper(io.BytesIO(data), "utf-8"), 1):
        if len(line) > LONGEST_ROW_BYTES:
            raise BadInput(f"{path}:{number}: longer than {LONGEST_ROW_BYTES >> 20} MiB, which is the limit for a row")
        yield line


def _check_column_count(place: str, cells: list[str]) -> Row:
    if len(cells) > MAX_COLUMNS:
        raise BadInput(f"{place}: {len(cells):,} columns, and the limit is {MAX_COLUMNS:,}")
    return place, cells


def _delimited(path: Path, data: bytes, delimiter: str, errors: list[str]) -> Iterator[Row]:
    reader = csv.reader(_lines(path, data), delimiter=delimiter, skipinitialspace=True)
    name, line = str(path), 1
    try:
        for row in reader:
            place, row = _check_column_count(f"{name}:{line}", row)
            cells = [_unwrapped(cell.strip()) for cell in row]
            if any(cells) and not all(map(_MARKDOWN_RULE.fullmatch, cells)):
                yield place, cells
            line = reader.line_num + 1
    except csv.Error as error:
        errors.append(f"{path}:{line}: {error}; a cell may hold 128 KiB at most; is a quotation mark left open?")


def _unwrapped(cell: str) -> str:
    """Turn `="007"` into `007`. Exports write the former so that a spreadsheet does not read text as a number."""
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell
