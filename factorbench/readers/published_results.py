"""Reads DAWNBench's training entries, and DeepBench's result sheets, in which several tables are stacked."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

from factorbench.errors import BadInput
from factorbench.readers import json_text, text
from factorbench.readers.grid import Grid
from factorbench.readers.reading import MAX_ROWS, Reading, Rows, number

_THRESHOLDS = {"top5Accuracy": 93, "top1Accuracy": 94, "f1Score": 0.75}
"""The quality targets for ImageNet, CIFAR-10 and SQuAD. An ImageNet entry has top-1 as well, so the order matters."""
_HEADER = re.compile(r"\b(?:epoch|hours|top[15]Accuracy|f1Score)(?:\s+\w+){2,}\s*$")
_SECTIONS = {"Dense Matrix": "gemm", "Convolution": "conv", "Recurrent Layers": "rnn", "All-Reduce": "allreduce"}


def read_dawnbench(path: Path) -> Reading | None:
    """Read a training entry, and find the first hour at which the run reached its task's threshold."""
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


def read_deepbench(grids: Iterable[Grid]) -> Reading | None:
    """Return a row for each problem that was measured. Its `seconds` is the sum over the passes that have a time."""
    rows: Rows = []
    unmeasured = 0
    for grid in grids:
        op = cell_kind = precision = None
        header: list[str] = []
        for _, cells in grid.rows:
            if cells[0] == "Precision":
                precision = cells[1]
            if cells[0] and (title := next((name for name in _SECTIONS if cells[0].startswith(name)), None)):
                op, cell_kind, header = _SECTIONS[title], cells[0].partition(" - ")[2].casefold(), []
            if op and any("(msec)" in cell for cell in cells):
                header = cells
            elif header and len(cells) > 2 and number(cells[2]) is not None:
                first_time_column = next(index for index, name in enumerate(header) if "(msec)" in name)
                pass_milliseconds = [
                    number(cell)
                    for name, cell in zip(header, cells, strict=False)
                    if "(msec)" in name and not name.startswith(("Total", "Std"))
                ]
                if not any(pass_milliseconds):
                    unmeasured += 1
                    continue
                sizes = [
                    cell.removesuffix(".0")
                    for name, cell in zip(header[2:first_time_column], cells[2:], strict=False)
                    if name and cell
                ]
                rows.append(
                    {
                        "sheet": grid.name or None,
                        "precision": precision,
                        "op": op,
                        "problem": " ".join([cell_kind or "", *sizes]).strip(),
                        "seconds": sum(milliseconds or 0 for milliseconds in pass_milliseconds) / 1000,
                        "passes": sum(milliseconds is not None for milliseconds in pass_milliseconds),
                    }
                )
    warnings = [f"{unmeasured} of its problems have no measurement"] if unmeasured else []
    return Reading(["deepbench"], {}, {"problems": rows}, warnings) if rows else None
