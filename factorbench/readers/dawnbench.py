"""Reads a DAWNBench training entry, and finds the first hour at which a run reached its task's threshold."""

import contextlib
import re
from pathlib import Path

from factorbench.errors import BadInput
from factorbench.readers import json_text, text
from factorbench.readers.reading import MAX_ROWS, Reading, Rows, number

_THRESHOLDS = {"top5Accuracy": 93, "top1Accuracy": 94, "f1Score": 0.75}
"""The quality targets for ImageNet, CIFAR-10 and SQuAD. An ImageNet entry has top-1 as well, so the order matters."""
_HEADER = re.compile(r"\b(?:epoch|hours|top[15]Accuracy|f1Score)(?:\s+\w+){2,}\s*$")


def read(path: Path) -> Reading | None:
    header: list[str] = []
    rows: Rows = []
    for line in text.table_lines(path, _HEADER, ("epoch", r"[ \t]\d+\.?\d*[ \t]+\d")):
        cells = line.text.split()
        if {"epoch", "hours"} <= set(cells) and _THRESHOLDS.keys() & set(cells):
            header = cells
        elif header and len(cells) == len(header) and None not in (values := list(map(number, cells))):
            rows.append(dict(zip(header, values, strict=True)))
            if len(rows) > MAX_ROWS:
                raise BadInput(f"{path}: has more than {MAX_ROWS:,} rows, which is the limit for a table")
    if not rows:
        return None
    metric = next(name for name in _THRESHOLDS if name in header)
    threshold: float = _THRESHOLDS[metric]
    if metric == "top5Accuracy" and any("cifar" in part.casefold() for part in path.absolute().parts[-3:]):
        metric, threshold = "top1Accuracy", _THRESHOLDS["top1Accuracy"]
    hours = next((row["hours"] for row in rows if row[metric] >= threshold), None)
    summary = {"metric": metric, "threshold": threshold, "hours_to_threshold": hours}
    with contextlib.suppress(OSError, ValueError, AttributeError):
        entry = json_text.loads(json_text.read_bytes(path.with_suffix(".json")))
        summary |= {key: entry.get(key) for key in ("model", "hardware", "framework")}
    warnings = ["it never reaches its threshold"] if hours is None else []
    return Reading(["dawnbench"], summary, {"epochs": rows}, warnings)
