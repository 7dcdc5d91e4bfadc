"""Measure time and memory at the usual size, at ten times that, and past each limit: `python -m benchmarks.limits`.

Every command runs with 3 GB of address space, as under `ulimit -v 3000000`. Words on the command line choose the rows
whose names hold them.
"""

import gzip
import itertools
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

_ADDRESS_SPACE_BYTES = 3_000_000 * 1024
_EFFECTS = ("effects", "{}", "--response", "seconds", "--factors", "level", "--block", "block", "--json")
_BY_WORKLOAD = (*_EFFECTS[:-1], "--by", "workload")
_HEADER = "block,level,seconds\n"


def _write(path: Path, lines: Iterable[str]) -> None:
    with gzip.open(path, "wt") if path.suffix == ".gz" else path.open("w") as file:
        file.writelines(lines)


def _write_times(path: Path, blocks: int, levels: int) -> None:
    draws = random.Random(0)
    _write(path, itertools.chain([_HEADER], (_row(index, levels, draws) for index in range(blocks * levels))))


def _row(index: int, levels: int, draws: random.Random) -> str:
    return f"{index // levels},level{index % levels},{draws.lognormvariate(3, 0.05):.6f}\n"


def _write_rows(path: Path, count: int) -> None:
    _write_times(path, count // 4, 4)


def _write_levels(path: Path, count: int) -> None:
    _write_times(path, 5, count)


def _write_workloads(path: Path, count: int) -> None:
    draws = random.Random(0)
    rows = (f"workload{workload},{_row(index, 2, draws)}" for workload in range(count) for index in range(10))
    _write(path, itertools.chain([f"workload,{_HEADER}"], rows))


def _write_compressible(path: Path, megabytes: int) -> None:
    """Write a table whose long column of notes compresses well, and has this size once it is decompressed."""
    draws, note = random.Random(0), "," + "x" * 975 + "\n"
    rows = (_row(index, 4, draws).rstrip() + note for index in range(megabytes * 1000))
    _write(path, itertools.chain([_HEADER.rstrip() + ",note\n"], rows))


def _write_workbook(path: Path, rows: int) -> None:
    """Write a table with one bold, empty cell in the far corner of its sheet."""
    import openpyxl

    book, draws = openpyxl.Workbook(), random.Random(0)
    book.active.append(_HEADER.strip().split(","))
    for index in range(rows):
        book.active.append([index // 4, f"level{index % 4}", draws.lognormvariate(3, 0.05)])
    book.active["XFD1048576"].font = openpyxl.styles.Font(bold=True)
    book.save(path)


def _write_jobs(path: Path, count: int) -> None:
    draws = random.Random(0)
    jobs = [(job, draws.uniform(100, 10_000), draws.uniform(0.3, 1)) for job in range(count)]
    rows = [f"{job},{n},{seconds / n**power:.1f}\n" for job, seconds, power in jobs for n in (1, 2, 4, 8)]
    _write(path, ["job,devices,seconds\n", *rows])


def _write_nested_lists(path: Path, depth: int) -> None:
    path.write_text("[" * depth)


@dataclass(frozen=True)
class Case:
    file: str
    write: Callable[[Path, int], None]
    command: tuple[str, ...]
    """The arguments of factorbench, in which `{}` stands for the file."""
    accepted_sizes: tuple[int, ...]
    refused_sizes: tuple[int, ...]


CASES = {
    "rows": Case("times.csv", _write_rows, _EFFECTS, (10_000, 100_000, 1_000_000), (1_100_000,)),
    "levels": Case("times.csv", _write_levels, _EFFECTS, (20, 200, 2_000), (20_000,)),
    "values of --by": Case("times.csv", _write_workloads, (*_BY_WORKLOAD, "--json"), (100, 1_000, 10_000), (11_000,)),
    "values of --by, in the terminal": Case("times.csv", _write_workloads, _BY_WORKLOAD, (10_000,), ()),
    "MB in a csv.gz": Case("times.csv.gz", _write_compressible, _EFFECTS, (1, 10, 130), (210,)),
    "xlsx rows, with a stray cell": Case("times.xlsx", _write_workbook, _EFFECTS, (5_000, 50_000), ()),
    "jobs": Case(
        "jobs.csv", _write_jobs, ("schedule", "{}", "--devices", "8", "--json"), (100, 1_000, 10_000), (20_000,)
    ),
    "nested lists": Case("deep.json", _write_nested_lists, ("diff", "{}", "{}"), (), (100_000,)),
}


def _limit_address_space() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (_ADDRESS_SPACE_BYTES, _ADDRESS_SPACE_BYTES))


def _measure(arguments: list[str]) -> tuple[int, float, float]:
    """Run factorbench, and return its exit status, its seconds and its peak resident megabytes."""
    begun = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "factorbench", *arguments],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        preexec_fn=_limit_address_space,
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return process.returncode, time.perf_counter() - begun, usage.ru_maxrss / 1024


def main() -> None:
    print("| Input | Exit status | Seconds | Peak MB |\n|---|---|---|---|")
    unexpected = 0
    for name, case in CASES.items():
        if not all(word in name for word in sys.argv[1:]):
            continue
        for size in (*case.accepted_sizes, *case.refused_sizes):
            with tempfile.TemporaryDirectory() as folder:
                case.write(path := Path(folder, case.file), size)
                status, seconds, megabytes = _measure([argument.format(path) for argument in case.command])
            unexpected += status != (2 if size in case.refused_sizes else 0)
            print(f"| {size:,} {name} | {status} | {seconds:.1f} | {megabytes:.0f} |", flush=True)
    if unexpected:
        sys.exit(f"{unexpected} inputs ended with another exit status than they should")


if __name__ == "__main__":
    main()
