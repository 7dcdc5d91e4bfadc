"""Reads samples from `nvidia-smi dmon`, `nvidia-smi --query-gpu` and `rocm-smi --csv`, with a summary for each GPU.

The meaning of a column without a header is not guessed.
"""

import itertools
import re
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path

from factorbench.errors import BadInput
from factorbench.readers import text
from factorbench.readers.reading import Reading, Rows, number
from factorbench.readers.text import Line

Sample = dict[str, object]
_Samples = Iterator[tuple[str, Sample] | None]
"""Each sample with the rank or host that printed it, or None for a row that is truncated."""

_DMON_HEADER = re.compile(r"#\s*(?:Date[\s,]+)?(?:Time[\s,]+)?gpu[\s,]+\w+")
_DMON_ROW = re.compile(r"(?<!\d)\d{8}, \d\d:\d\d:\d\d, \d+(?:, (?:\d+|-))+")
_NEXT = r"""[" ]*+[,;\t][" ]*+"""
_UNIT = r"(?: \[[^\s\]]+\])?"
_GAUGE = rf"(?:utilization|memory|power|temperature|clocks)\.[\w.]++{_UNIT}"
_QUERY_HEADER = re.compile(rf'"?(?<![\w.])(?:[a-zA-Z][\w.]*+{_UNIT}{_NEXT})*?{_GAUGE}(?:{_NEXT}|"?\s*$)')
_ROCM_HEADER = re.compile(rf'"?\b(?:[a-z]+{_NEXT})*?device{_NEXT}.*\((?:%|C|W|B)\)')
_FIRST_CELL = r"(?:\d+(?:\.\d+)?(?: (?:%|MiB|W|MHz))?|[\d/]{10} [\d:.]+|[\dA-F]{8}:[\dA-F:.]+|[A-Z][\w-]+(?: [\w-]+)*)"
_QUERY_ROW = re.compile(rf"(?<![\w./-])(?=[^\n]*\d (?:%|MiB|W|MHz)(?:,|\s*$)){_FIRST_CELL}(?:, [^,\n]{{1,60}})+\s*$")
_VALUE = re.compile(r"\(?(\d[\d.,]*(?:[eE][-+]\d+)?) ?(%|MiB|W|M[Hh]z)?\)?")
_INDEXES = ("gpu", "index", "device")
_IDENTIFIERS = re.compile(r"(?:gpu_)?(?:uuid|serial|bus_id|name)|pci\.(?:bus|bus_id|domain)|host(?:name)?|node|rank")
_CHANGING_TEXT = re.compile(r"time|date|pstate|reason|mode|active|level|clock|clk", re.IGNORECASE)
_TIME_OR_STATE = re.compile(r"P\d+|0x\w+|(?:Not )?Active|.*\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[-+][\d:]+)?")
_PERCENTS = ("sm", "mem", "enc", "dec", "jpg", "ofa")
_MAX_ROWS = 100_000
_MAX_GPUS = 4096
_ROWS_THAT_SHOW_AN_INDEX = 64


def _dmon(lines: Iterable[Line]) -> _Samples:
    headers: dict[str, list[str]] = {}
    for line, _, source in lines:
        cells = [cell.strip() for cell in line.lstrip("#").split("," if "," in line else None)]
        if _DMON_HEADER.match(line):
            headers[source] = [name.casefold() for name in cells]
        elif source not in headers and _DMON_ROW.match(line):
            headers[source] = ["date", "time", "gpu", *(f"field_{place}" for place in range(4, len(cells) + 1))]
        if (names := headers.get(source)) and re.fullmatch(r"[\s\d:,-]+", line) and cells:
            if len(cells) != len(names):
                yield None
                continue
            pairs = zip(names, cells, strict=True)
            yield source, {name: cell if name in ("date", "time") else number(cell) for name, cell in pairs}


def _query(lines: Iterable[Line], header: re.Pattern[str]) -> _Samples:
    headers: dict[str, list[str]] = {}
    for line, _, source in lines:
        # A spreadsheet saves the file with quotes, or with another separator and decimal commas.
        separator = ";" if ";" in line else "\t" if "\t" in line.strip() else ","
        cells = [cell.strip(' "\t\r\n') for cell in line.split(separator)]
        if header.match(line):
            headers[source] = cells
            continue
        values = [_VALUE.fullmatch(cell) for cell in cells]
        if source not in headers and header is _QUERY_HEADER and _QUERY_ROW.match(line):
            units = [f" [{value[2]}]" if value and value[2] else "" for value in values]
            headers[source] = [f"field_{place}{unit}" for place, unit in enumerate(units, 1)]
        names = headers.get(source, [])
        if len(cells) == len(names) and any(values):
            sample: Sample = {
                name: number(value[1]) if value else None if "N/A" in cell or cell.startswith("[") else cell
                for name, cell, value in zip(names, cells, values, strict=True)
            }
            yield source, sample
        elif names and (_QUERY_ROW.match(line) or re.match(r"card\d", line)):
            yield None


def _watched(lines: Iterable[Line], header: re.Pattern[str], warnings: list[str]) -> Iterator[Line]:
    """Pass the lines on, and warn of signs that they come from several hosts that nothing tells apart."""
    with_header: set[str] = set()
    has_repeats = has_strangers = False
    for line in lines:
        if header.match(line.text):
            has_repeats = has_repeats or line.source in with_header
            with_header.add(line.source)
        elif line.prefix and with_header and re.match(r"\s*(?:\d|card)", line.text):
            has_strangers = has_strangers or text.source_of(line.prefix) != line.source
        yield line
    if has_repeats:
        warnings.append("its header is repeated; if the parts are from different hosts, the summary pools their GPUs")
    if has_strangers:
        warnings.append(
            "its rows have other prefixes than its header; if those are hosts, the summary pools their GPUs"
        )


def _samples(kind: str, path: Path, warnings: list[str]) -> _Samples:
    if kind == "dmon":
        start = re.compile(f"{_DMON_HEADER.pattern}|{_DMON_ROW.pattern}")
        lines = text.table_lines(path, start, ("gpu[ ,\t]", r"[ ,\t][\d-]+,?[ \t]*$"))
        return _dmon(_watched(lines, _DMON_HEADER, warnings))
    if kind == "rocm_smi":
        lines = text.table_lines(path, _ROCM_HEADER, (r"card\d", "device"))
        return _query(_watched(lines, _ROCM_HEADER, warnings), _ROCM_HEADER)
    rows = (r'[,;\t] *"? ?[\d\[N]', r" (?<=\d )(?:%|MiB|W|MHz)")
    gauges = (r"utilization\.", r"memory\.", r"power\.", r"temperature\.", r"clocks\.")
    has_header = any(_QUERY_HEADER.match(line.text) for line in text.table_lines(path, _QUERY_HEADER, gauges))
    lines = text.table_lines(path, _QUERY_HEADER if has_header else _QUERY_ROW, rows + gauges)
    return _query(_watched(lines, _QUERY_HEADER, warnings), _QUERY_HEADER)


def _naming_columns(first_samples: list[Sample]) -> list[str]:
    """Return the columns that can tell one GPU from another, with an index first."""
    names = []
    for name in first_samples[0] if first_samples else ():
        column = [sample.get(name) for sample in first_samples]
        is_text = all(isinstance(value, str) and not _TIME_OR_STATE.fullmatch(value) for value in column)
        is_text = is_text and not _CHANGING_TEXT.search(name)
        # Without a header, an index shows itself by counting through the same GPUs again and again.
        period = len(set(column))
        counts_gpus = name.startswith("field_") and "[" not in name and 1 < period <= len(column) / 2
        counts_gpus = counts_gpus and all(value == column[place % period] for place, value in enumerate(column))
        if name in _INDEXES or _IDENTIFIERS.fullmatch(name.casefold()) or is_text or counts_gpus:
            names.append(name)
    return sorted(names, key=lambda name: name not in _INDEXES)


def _labels(keys: list[tuple[object, ...]], has_index: bool) -> list[object]:
    """Name each GPU by the first column that tells all of them apart, or else by all columns that differ."""
    columns = list(zip(*keys, strict=True))
    if len(keys) == 1:
        return [keys[0][0] if has_index else None]
    if unique := next((column for column in columns if len(set(column)) == len(keys)), None):
        return list(unique)
    differing = [column for column in reversed(columns) if len(set(column)) > 1]
    rows = zip(*differing, strict=True)
    return [" ".join(f"{part:g}" if isinstance(part, float) else str(part) for part in parts) for parts in rows]


def read(kind: str, path: Path) -> Reading | None:
    """Read one kind of samples. A very long file is thinned evenly, but all of its samples count for `max`."""
    warnings: list[str] = []
    found = _samples(kind, path, warnings)
    head = list(itertools.islice(found, _ROWS_THAT_SHOW_AN_INDEX))
    naming = _naming_columns([entry[1] for entry in head if entry])
    kept: dict[tuple[object, ...], list[tuple[int, int, Sample]]] = {}
    counts: dict[tuple[object, ...], int] = {}
    highest: dict[tuple[object, ...], dict[str, float]] = {}
    truncated_rows, kept_rows, stride, impossible = 0, 0, 1, 0
    for place, entry in enumerate(itertools.chain(head, found)):
        if entry is None:
            truncated_rows += 1
            continue
        source, sample = entry
        gpu = (*map(sample.get, naming), sample.get("memory.total [MiB]"), source)
        counts[gpu] = counts.get(gpu, 0) + 1
        if len(counts) > _MAX_GPUS:
            raise BadInput(f"its columns {', '.join(naming)} name over {_MAX_GPUS:,} GPUs, which is the limit")
        maxima = highest.setdefault(gpu, {})
        for name, value in sample.items():
            if isinstance(value, float) and name in _PERCENTS and value > 100:
                sample[name], impossible = None, impossible + 1
            elif isinstance(value, float) and name not in naming:
                maxima[name] = max(value, maxima.get(name, value))
        if counts[gpu] % stride == 0:
            kept.setdefault(gpu, []).append((place, counts[gpu], sample))
            kept_rows += 1
        if kept_rows > _MAX_ROWS:
            stride *= 2
            kept = {key: [row for row in rows if row[1] % stride == 0] for key, rows in kept.items()}
            kept_rows = sum(map(len, kept.values()))
    if not kept:
        return None
    labels = dict(zip(counts, _labels(list(counts), bool(set(naming) & set(_INDEXES))), strict=True))
    summary = [
        {
            "gpu": labels[gpu],
            "column": name,
            "median": statistics.median(values),
            "mean": statistics.fmean(values),
            "max": maximum,
        }
        for gpu, rows in kept.items()
        for name, maximum in highest[gpu].items()
        if (values := [value for _, _, sample in rows if isinstance(value := sample.get(name), float)])
    ]
    has_sources = len({gpu[-1] for gpu in counts}) > 1
    in_order = sorted((place, gpu[-1], sample) for gpu, rows in kept.items() for place, _, sample in rows)
    samples: Rows = [sample | {"source": source} if has_sources else sample for _, source, sample in in_order]
    if any(name.startswith("field_") for name in samples[0]):
        warnings.append("it has no header, so its columns are numbered and not checked")
    if all(re.fullmatch(r"(?:gpu_)?name", name) for name in naming):
        warnings.append("no column identifies a GPU, so the summary may pool several; query `index` as well")
    if truncated_rows:
        warnings.append(f"{truncated_rows} of its rows are truncated, and are left out")
    if impossible:
        warnings.append(f"{impossible} percentages over 100 are left out")
    if stride > 1:
        warnings.append(f"one sample in {stride} is kept")
    tables = {f"{kind}_summary": summary, f"{kind}_samples": samples}
    return Reading([kind], {f"{kind}_rows": sum(counts.values())}, tables, warnings)
