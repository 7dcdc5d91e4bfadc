"""The rows of a CSV, TSV or xlsx file, as text, before anything is known about their meaning."""

import csv
import gzip
import io
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from factorbench.errors import BadInput
from factorbench.readers.text import encoding_of


@dataclass(frozen=True)
class Grid:
    rows: list[tuple[str, list[str]]]
    """Each row that is not blank, with its place."""
    usual_decimal: str | None
    name: str = ""
    """A worksheet's."""
    fault: str | None = None
    """Why the rows stop before the file does."""


def readings(path: Path) -> Iterator[Grid]:
    """Each way in which the file could be read: one for each delimiter, or for each worksheet."""
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        raise BadInput(f"{path}: {getattr(error, 'strerror', None) or f'cut or damaged ({error})'}") from error
    if data.startswith(b"PK\x03\x04"):
        yield from _worksheets(path, data)
        return
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise BadInput(f"{path}: an old .xls or an encrypted workbook; save it as .xlsx or CSV")
    text = _decoded(path, data)
    for delimiter, usual in ((",", "."), ("\t", None), (";", ","), ("|", ".")):
        yield _delimited(path, text, delimiter, usual)
    lines = enumerate(text.splitlines(), 1)
    yield Grid([(f"{path}:{number}", line.split()) for number, line in lines if line.strip()], None)


def _decoded(path: Path, data: bytes) -> str:
    # UTF-16 without its mark shows in every second byte.
    encoding = "utf-16-le" if data[1:8:2] == b"\0" * 4 else encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    text = text.replace("\ufeff", "").rstrip("\x1a\0")
    if "\0" in text:
        raise BadInput(f"{path}: not a text table or an xlsx workbook")
    if not text.strip():
        raise BadInput(f"{path}: the file is empty")
    return text


def _delimited(path: Path, text: str, delimiter: str, usual: str | None) -> Grid:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    rows, line = [], 1
    try:
        for row in reader:
            cells = [_unwrapped(cell.strip()) for cell in row]
            # The second test drops the rule under a Markdown table's header.
            if any(cells) and not all(re.fullmatch(r"(:?-{2,}:?)?", cell) for cell in cells):
                rows.append((f"{path}:{line}", cells))
            line = reader.line_num + 1
    except csv.Error as error:
        return Grid(rows, usual, fault=f"{path}:{line}: {error}; is a quotation mark left open?")
    return Grid(rows, usual)


def _unwrapped(cell: str) -> str:
    """`="007"` is how an export keeps a spreadsheet from reading text as a number."""
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell


def _worksheets(path: Path, data: bytes) -> list[Grid]:
    import openpyxl

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            book = openpyxl.load_workbook(io.BytesIO(data), data_only=True)
            formulas = openpyxl.load_workbook(io.BytesIO(data))
    except (zipfile.BadZipFile, KeyError, ValueError, OSError, SyntaxError) as error:
        raise BadInput(f"{path}: not an xlsx workbook, or a damaged one ({error})") from error
    grids = []
    for sheet in book.worksheets:
        # A formula that was never calculated has no value, and must not pass for a missing one.
        pairs = zip(sheet.iter_rows(values_only=True), formulas[sheet.title].iter_rows(values_only=True), strict=True)
        rows = [
            [_text(typed if value is None else value) for value, typed in zip(*pair, strict=True)] for pair in pairs
        ]
        for merged in sheet.merged_cells.ranges:
            for row in rows[merged.min_row : merged.max_row]:
                row[merged.min_col - 1] = rows[merged.min_row - 1][merged.min_col - 1]
        placed = [(f"{path}[{sheet.title}]:{number}", row) for number, row in enumerate(rows, 1) if any(row)]
        grids.append(Grid(placed, ".", sheet.title))
    return grids


def _text(value: object) -> str:
    return "" if value is None else str(value).strip()
