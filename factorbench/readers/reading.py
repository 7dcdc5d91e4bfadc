"""What all readers share: their result, the numbers and units that tools print, and the limits in docs/limits.md."""

import re
from dataclasses import dataclass, field
from typing import Any

Rows = list[dict[str, Any]]
SECONDS_IN = {"ns": 1e-9, "us": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
SECONDS_IN |= {"d": 86400, "nsecond": 1e-9, "usecond": 1e-6, "msecond": 1e-3, "second": 1}
"""The seconds in each unit of time, as tables spell it and as Nsight Compute does."""
_THOUSANDS = re.compile(r"[-+]?(?:[1-9]\d{0,2}(?:,\d{2,3})*,\d{3}|\d*)(?:\.\d*)?")
MAX_ROWS = 1_048_576
"""The number of lines in a text table, blank ones included. An Excel worksheet has the same limit."""
MAX_COLUMNS = 16_384
"""The number of columns in a table. An Excel worksheet has the same limit."""
MAX_NAMES = 50_000
"""The number of different values in a column of names, except the column of blocks. No analysis takes more."""
LARGEST_TABLE_BYTES = 128 << 20
"""The size of a table after its gzip or xlsx file has been decompressed."""
LONGEST_ROW_BYTES = 1 << 20
MAX_WORKBOOK_CELLS = 2_000_000
"""The number of cells that a workbook stores in all of its sheets together."""
LARGEST_SHEET_AREA = 50_000_000
"""The number of a sheet's non-empty rows times the number of its non-empty columns."""
LARGEST_JSON_BYTES = 16 << 20
"""The size of a JSON file that is read whole, and of one event in a profiler trace."""
DEEPEST_JSON = 100


@dataclass
class Reading:
    """The contents of a file: the kinds of output in it, their single values and their tables."""

    kinds: list[str] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)
    tables: dict[str, Rows] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def add(self, other: "Reading") -> None:
        self.kinds += other.kinds
        self.values |= other.values
        self.tables |= other.tables
        self.warnings += other.warnings


def number(text: str, decimal: str = ".") -> float | None:
    """Parse a finite number. Return None for `-`, `N/A` and the like.

    A comma that cannot mark thousands, as in `1,5`, is a decimal mark whatever `decimal` says.
    """
    if "," in text or decimal == "," or not text.isascii():
        text = "".join(text.split())
        if decimal == "," or not _THOUSANDS.fullmatch(text):
            text = text.replace(".", "").replace(",", ".")
    try:
        value = float(text.replace(",", ""))
    except ValueError:
        return None
    return value if abs(value) < float("inf") else None
