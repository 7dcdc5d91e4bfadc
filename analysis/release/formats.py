"""What each format of a release holds. Published releases rest on this, so an entry is never changed, only added."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import pandas as pd

from factorbench.design.scripts import sha256
from factorbench.store.reader import Run, column_of
from factorbench.store.records import RunRecord

RELEASE_FORMAT = 2
SUMS, PACKAGE, README, CITATION = "SHA256SUMS", "datapackage.json", "README.md", "CITATION.cff"
TABLE_NAMES = ("counts", "trials", "turns", "effects")
RUN_FILES_KEY = "released_files"
"""The key under which a released run.json has the checksums of the run's other files, from format 2 on."""

_COLUMNS_ADDED = {
    1: {
        "counts": "in_run platform planned recorded finished included excluded solo_checks",
        "trials": """
            in_run trial block workload role included step_seconds group attempt check schedule schedule_reason measure
            unit status error seconds units steps skipped_steps late_graphs socket_bytes shm_bytes nvlink_bytes
            input_wait_seconds setup_seconds first_steps_seconds warm_up_seconds seed host allocation driver commit
            started framework platform excluded_because planned seconds_per_unit device_batch global_batch learning_rate
            threads parameters gradient_bytes evidence superseded batch reached quality quality_steps quality_seconds
            evaluation_seconds every_steps
        """,
        "turns": """
            in_run trial turn started steps lead_in_steps seconds units nvlink_bytes sm_clock_mhz power_watts
            input_wait_seconds quality
        """,
        "effects": """
            in_run workload factor level baseline measure ratio low high n p p_adjusted p_equivalent verdict evidence
            blocks_needed over method reached trials baseline_reached baseline_trials
        """,
    },
    2: {
        "trials": "limited_by gpu_busy_share gpu_communication_share input_wait_share diverged",
        "effects": "limited_by gpu_busy_share inconclusive_because resolution per least least_at most most_at",
    },
}
"""The columns that each format added to each table. Some appear only where a run measured them."""


def checksums(top: Path) -> dict[str, str]:
    """Return the checksum of each file in a folder and its subfolders, by its path from that folder."""
    return {path.relative_to(top).as_posix(): sha256(path) for path in sorted(top.rglob("*")) if path.is_file()}


def required_columns(release_format: int, name: str, table: pd.DataFrame, runs: Iterable[Run]) -> list[str]:
    """Return the columns of today's `table` that a release of this format must have."""
    required = {
        column
        for number, added in _COLUMNS_ADDED.items()
        if number <= release_format
        for column in added.get(name, "").split()
    }
    for run in runs if name == "trials" else ():
        design = run.design
        for factor in (*design.factors, *design.fixed):
            required |= {factor if factor == "run" else column_of(factor), f"evidence.{factor}"}
    return [column for column in table.columns if column in required]


def scripts(record: RunRecord) -> Iterator[tuple[str, str, str]]:
    """Yield the name under `workloads/RUN/`, the recorded path and the checksum of each of the user's own files."""
    for number, workload in enumerate(record.design.workloads, 1):
        names = [Path(file).name for file in workload.sha256]
        for position, (file, digest) in enumerate(workload.sha256.items()):
            # A command that compares old/train.py with new/train.py has two scripts of one name.
            prefix = f"{number}.{position + 1}" if names.count(names[position]) > 1 else str(number)
            yield f"{prefix}-{names[position]}", file, digest


def scripts_left_out(root: Path, run_name: str, record: RunRecord) -> list[str]:
    """Return the paths at which the release in `root` lacks a script that this run records."""
    paths = (f"workloads/{run_name}/{name}" for name, _, _ in scripts(record))
    return [path for path in paths if not (root / path).is_file()]
