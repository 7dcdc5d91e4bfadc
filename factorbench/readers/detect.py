"""Reads a file or a folder as whichever kinds it holds."""

import os
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from factorbench.errors import BadInput
from factorbench.readers import (
    dawnbench,
    deepbench,
    grid,
    mlperf,
    nccl_log,
    nccl_tests,
    nvidia_smi,
    profiler_csv,
    text,
    topo,
    trace,
)
from factorbench.readers.reading import Reading

if TYPE_CHECKING:
    import pandas as pd

_MARKS = {
    "mlperf": (b":::ML",),
    "nccl": (b"CCL INFO", b"CCL WARN"),
    "nccl_tests": (b"busbw",),
    "topology": (b"GPU0",),
    "dmon": (b"# gpu", b"#Date", b"#Time", b"# Date", b"# Time", b"#gpu"),
    "query_gpu": (b"utilization.", b"memory.used", b"memory.total", b"power.draw", b"temperature.gpu", b"clocks."),
    "ncu": (b'"Kernel Name"', b"==PROF==", b"No kernels were profiled"),
    "nvprof": (b'"Time(%)"', b'"Metric Description"'),
    "profiler_trace": (b'"traceEvents"',),
    "deepbench": (b"Dense Matrix Multiplication",),
    "dawnbench": (b"top1Accuracy", b"f1Score"),
}
_SAMPLED_BYTES = 1 << 16


def _kinds_in(path: Path) -> list[str]:
    found, empty = set(), True
    for block in text.blocks(path):
        if empty and block.startswith(b"PK\x03\x04"):
            return ["deepbench"]
        empty = empty and not block.strip()
        found |= {kind for kind, marks in _MARKS.items() if kind not in found and any(mark in block for mark in marks)}
        # Without their headers, these two show only in the shape of their rows.
        if "dmon" not in found and re.search(rb"\d{8}, \d\d:\d\d:\d\d, \d", block[:_SAMPLED_BYTES]):
            found.add("dmon")
        if b" %, " in block or b" MiB, " in block:
            found.add("query_gpu")
    if empty:
        raise BadInput(f"{path}: the file is empty")
    return [kind for kind in _MARKS if kind in found]


def _nccl(path: Path) -> Reading:
    log = nccl_log.parse(text.lines_with(path, ("CCL", " via ")))
    values = {"transports": log.transports, "nccl_version": log.version, "nvls_channels": log.nvls_channels}
    rows = [
        {"via": via, "transport": nccl_log.transport_of(via), "lines": count} for via, count in log.connections.items()
    ]
    warnings = ["NCCL wrote no channel line, so its transport is unknown"] * (not rows)
    return Reading(
        ["nccl"], values | {"network": log.network, "settings": log.settings}, {"connections": rows}, warnings
    )


def _topology(path: Path) -> Reading | None:
    if (found := topo.parse(text.unprefixed(path))) is None:
        return None
    rows = [{"gpu": a, "other": b, "link": link} for (a, b), link in found.links.items()]
    return Reading(
        ["topology"],
        {"gpus": found.gpus, "nics": found.nics, "pairs": dict(Counter(found.links.values()))},
        {"links": rows},
    )


def _ncu(path: Path) -> Reading:
    if (found := profiler_csv.read_ncu(text.unprefixed(path))) is None:
        said = " ".join(
            line.strip() for _, line in zip(range(3), text.lines_with(path, ("==ERROR==", "==WARNING==")), strict=False)
        )
        raise BadInput(f"{path}: Nsight Compute's output holds no kernel as CSV. {said}".strip())
    return found


_READERS: dict[str, Callable[[Path], Reading | None]] = {
    "mlperf": lambda path: mlperf.as_reading([mlperf.read_set(path, [path])]),
    "nccl": _nccl,
    "nccl_tests": lambda path: nccl_tests.read(text.unprefixed(path)),
    "topology": _topology,
    "dmon": lambda path: nvidia_smi.read("dmon", text.unprefixed(path)),
    "query_gpu": lambda path: nvidia_smi.read("query_gpu", text.unprefixed(path)),
    "ncu": _ncu,
    "nvprof": lambda path: profiler_csv.read_nvprof(text.unprefixed(path)),
    "profiler_trace": trace.read,
    "deepbench": lambda path: deepbench.read(grid.readings(path)),
    "dawnbench": lambda path: dawnbench.read(path, text.unprefixed(path)),
}


def read_file(path: Path) -> Reading:
    whole, faults, kinds = Reading(), [], _kinds_in(path)
    if "profiler_trace" in kinds and next(text.lines(path)).lstrip().startswith("{"):
        # A trace names kernels and counters, which look like other tools' marks.
        kinds = ["profiler_trace"]
    for kind in kinds:
        try:
            if found := _READERS[kind](path):
                found.warnings = [
                    each if each.startswith(str(path.parent)) and kind == "mlperf" else f"{path}: {each}"
                    for each in found.warnings
                ]
                whole.add(found)
        except BadInput as error:
            faults.append(str(error) if str(error).startswith(str(path)) else f"{path}: {error}")
    if not whole.kinds:
        looked = f"it looks like {' or '.join(kinds)} output, but holds no whole row" if kinds else ""
        raise BadInput("\n".join(faults) or f"{path}: {looked or 'of no known kind: ' + ', '.join(_MARKS)}")
    whole.warnings += faults
    return whole


def read_path(path: Path) -> Reading:
    if not path.is_dir():
        return read_file(path)
    if sets := mlperf.read_tree(path):
        return mlperf.as_reading(sets)
    whole = Reading(["folder"], tables={"files": []})
    for file in sorted(each for each in path.rglob("[!.]*") if each.is_file() and each.suffix != ".md"):
        try:
            found = read_file(file)
        except BadInput as error:
            whole.warnings.append(str(error))
            continue
        whole.tables["files"].append({"path": str(file), "kind": found.kinds[0], **found.values})
        whole.tables.setdefault("results", []).extend(found.tables.get("results", []))
        whole.warnings += found.warnings
    if not whole.tables["files"]:
        raise BadInput("\n".join([f"{path}: holds no result_*.txt, and no file of a known kind", *whole.warnings[:5]]))
    return whole


def read(path: str | os.PathLike[str]) -> dict[str, "pd.DataFrame"]:
    """Another tool's file or an MLPerf results tree, its kind detected: its tables, and a one-row `summary`."""
    import warnings

    import pandas as pd

    found = read_path(Path(path).expanduser())
    for warning in found.warnings:
        warnings.warn(warning, stacklevel=2)
    summary = {"kind": found.kinds[0], "kinds": found.kinds, **found.values}
    return {"summary": pd.DataFrame([summary])} | {name: pd.DataFrame(rows) for name, rows in found.tables.items()}
