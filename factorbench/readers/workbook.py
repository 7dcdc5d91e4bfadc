"""Reads the sheets of an xlsx workbook. The cost depends on the number of filled cells, and not on where they lie."""

import bisect
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from factorbench.errors import BadInput
from factorbench.readers.reading import LARGEST_SHEET_AREA, LARGEST_TABLE_BYTES, MAX_WORKBOOK_CELLS

Sheet = dict[int, dict[int, str]]
"""The text of each cell that has any, by its row and then its column. Both count from 1."""
_CELL = re.compile(rb"<(?:\w+:)?c[\s/>]")
_COLUMNS_KEPT_IN_PLACE = 64


class _Parser(WorkSheetParser):  # type: ignore[misc]
    """Extends openpyxl's internal parser, because its public API creates every empty cell or omits merged ranges."""

    def parse_cell(self, element: Any) -> Any:
        cell = super().parse_cell(element)
        # A formula that was never calculated has no value, and must not pass for a missing one.
        if cell["value"] is None and (formula := element.find(FORMULA_TAG)) is not None:
            cell["value"] = f"={formula.text or ''}"
        return cell


def sheets(path: Path, data: bytes) -> dict[str, Sheet]:
    """Read every worksheet, by its title."""
    try:
        _check_size(path, zipfile.ZipFile(io.BytesIO(data)))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            return {worksheet.title: _sheet(book, worksheet) for worksheet in book.worksheets}
    except (BadInput, MemoryError):
        raise
    except Exception as error:  # The errors of zipfile, of the XML parser and of openpyxl have no narrower base class.
        raise BadInput(f"{path}: not an xlsx workbook, or a damaged one ({error})") from error


def _check_size(path: Path, archive: zipfile.ZipFile) -> None:
    parts = archive.infolist()
    # zipfile never inflates a part beyond the size that the archive states for it.
    if (inflated_bytes := sum(part.file_size for part in parts)) > LARGEST_TABLE_BYTES:
        raise BadInput(
            f"{path}: inflates to {inflated_bytes >> 20:,} MiB, and the limit is {LARGEST_TABLE_BYTES >> 20} MiB; "
            "save only the sheet and the columns that you need"
        )
    if (cells := sum(_CELL.subn(b"", archive.read(part))[1] for part in parts)) > MAX_WORKBOOK_CELLS:
        raise BadInput(f"{path}: holds {cells:,} cells, and the limit is {MAX_WORKBOOK_CELLS:,}; save the sheet as CSV")


def _sheet(book: Any, worksheet: Any) -> Sheet:
    sheet: Sheet = {}
    with worksheet._get_source() as source:
        parser = _Parser(
            source,
            worksheet._shared_strings,
            data_only=True,
            epoch=book.epoch,
            date_formats=book._date_formats,
            timedelta_formats=book._timedelta_formats,
        )
        for number, cells in parser.parse():
            texts = {cell["column"]: str(cell["value"]).strip() for cell in cells if cell["value"] is not None}
            if filled := {column: text for column, text in texts.items() if text}:
                sheet[number] = filled
    # A label that is merged down several rows belongs to each of them.
    numbers = sorted(sheet)
    for merged in parser.merged_cells.mergeCell if parser.merged_cells else ():
        if label := sheet.get(merged.min_row, {}).get(merged.min_col):
            for number in numbers[bisect.bisect(numbers, merged.min_row) : bisect.bisect(numbers, merged.max_row)]:
                sheet[number][merged.min_col] = label
    return sheet


def rows(name: str, sheet: Sheet) -> Iterator[tuple[str, list[str]]]:
    """Yield each row that is not blank with its place, as lists of one length. Empty columns far out are dropped."""
    used = {column for cells in sheet.values() for column in cells}
    columns = sorted(used.union(range(1, min(max(used, default=0), _COLUMNS_KEPT_IN_PLACE))))
    if len(sheet) * len(used) > LARGEST_SHEET_AREA:
        raise BadInput(
            f"{name}: its values spread over {len(sheet):,} rows and {len(used):,} columns, and the limit on their "
            f"product is {LARGEST_SHEET_AREA:,}; copy the table to a sheet of its own"
        )
    for number in sorted(sheet):
        yield f"{name}:{number}", [sheet[number].get(column, "") for column in columns]
