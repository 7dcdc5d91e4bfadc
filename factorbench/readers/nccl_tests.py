"""The table that nccl-tests prints."""

import re
from collections.abc import Iterable

from factorbench.readers.reading import Reading, Rows, number

_ROW = re.compile(r"\s*(\d+)\s+(\d+)\s+([a-z]\w+)\s+(?:[a-z]+\s+)?(?:-?\d+\s+)??((?:\S+\s+){7}\S+)\s*$")
_RANK = re.compile(r"#\s+Rank\s+(\d+)\b")
_AVERAGE = re.compile(r"Avg bus bandwidth\s*:\s*([\d.]+)")


def read(lines: Iterable[str]) -> Reading | None:
    rows: Rows = []
    ranks, average, table, unfinished = set(), None, 0, False
    for line in lines:
        if "busbw" in line and "algbw" in line:
            table, unfinished = table + 1, True
        elif found := _RANK.match(line):
            ranks.add(found[1])
        elif found := _AVERAGE.search(line):
            average, unfinished = float(found[1]), False
        elif table and (found := _ROW.match(line)):
            time, algbw, busbw, wrong, _, _, in_place, wrong_in_place = map(number, found[4].split())
            if None not in (time, algbw, busbw, in_place):
                rows.append(
                    {"table": table, "bytes": int(found[1]), "type": found[3], "seconds": (time or 0) / 1e6}
                    | {"algbw_gbps": algbw, "busbw_gbps": busbw, "in_place_busbw_gbps": in_place}
                    | {"wrong": None if wrong is None else wrong + (wrong_in_place or 0)}
                )
    if not rows:
        return None
    peak = max(rows, key=lambda row: row["busbw_gbps"])
    values = {"peak_busbw_gbps": peak["busbw_gbps"], "peak_bytes": peak["bytes"], "average_busbw_gbps": average}
    values |= {"peak_in_place_busbw_gbps": max(row["in_place_busbw_gbps"] for row in rows), "ranks": len(ranks) or None}
    warnings = ["its nccl-tests table has no closing line, so it may be cut and its peak too low"] * unfinished
    warnings += [f"it holds {table} nccl-tests tables, and the peak is over all"] * (table > 1)
    warnings += ["nccl-tests found wrong values"] * any((row["wrong"] or 0) >= 1 for row in rows)
    return Reading(["nccl_tests"], values, {"collectives": rows}, warnings)
