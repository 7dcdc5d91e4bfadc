"""The result that every reader returns, and the numbers and the units that tools print."""

import re
from dataclasses import dataclass, field
from typing import Any

Rows = list[dict[str, Any]]
SECONDS_IN = {"ns": 1e-9, "us": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
SECONDS_IN |= {"d": 86400, "nsecond": 1e-9, "usecond": 1e-6, "msecond": 1e-3, "second": 1}
"""The seconds in each unit of time, as tables spell it and as Nsight Compute does."""
_THOUSANDS = re.compile(r"[-+]?(?:[1-9]\d{0,2}(?:,\d{2,3})*,\d{3}|\d*)(?:\.\d*)?")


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
