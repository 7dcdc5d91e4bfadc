"""Writes a run folder. Whenever a crash happens, each group is either stored completely or not at all."""

import contextlib
import csv
import dataclasses
import fcntl
import io
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from factorbench.errors import BadInput
from factorbench.store import folder, records
from factorbench.store.folder import PARTIAL
from factorbench.store.records import DESIGN_FILE, GROUPS, RUN_FILE, GroupMeasurements, RunRecord

_LOCK_FILE = ".lock"
_SPARE_DESIGN_FILE = "design.spare.yaml"
FINGERPRINT_FILE = ".redacted.scrypt"
SMOKE = "smoke"
JOB_LOGS = "slurm.out", "slurm.err"
JOB_STATUS = "slurm.status"
"""The name of the file that holds a job's exit status, once its run has finished."""


def check_usable(path: Path) -> None:
    """Refuse a folder that holds anything but a run, so that the user's files are never mixed in or overwritten."""
    if path.exists() and not path.is_dir():
        raise BadInput(f"{path}: this is a file, and --out takes a folder")
    if path.exists() and not (path / RUN_FILE).exists():
        ours = (_LOCK_FILE, FINGERPRINT_FILE, SMOKE, *JOB_LOGS, JOB_STATUS, RUN_FILE + PARTIAL)
        if foreign := [entry.name for entry in path.iterdir() if not entry.name.startswith(ours)]:
            raise BadInput(f"{path}: holds {foreign[0]!r} and is not a run folder; choose a new or empty one")


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = (path / _LOCK_FILE).open("a")
    except OSError as error:
        raise BadInput(f"{path}: cannot be written ({error.strerror})") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInput(f"{path}: another factorbench is running in this folder") from None
        except OSError:
            pass  # Lustre and NFS can be mounted without locks.
        remove_unfinished_groups(path)
        yield


def remove_unfinished_groups(path: Path) -> None:
    for partial in (path / GROUPS).glob(f"*{PARTIAL}"):
        shutil.rmtree(partial)


def replace_record(path: Path, record: RunRecord) -> None:
    for name in (RUN_FILE, records.SPARE_RUN_FILE):
        _replace(path / name, _json(record.model_dump(), indent=1) + "\n")


def update_record(path: Path, **changes: object) -> None:
    replace_record(path, folder.read_record(path).model_copy(update=changes))


def write_record(path: Path, record: RunRecord, design_text: str) -> None:
    replace_record(path, record)
    # The design file is written only once. Its spare copy tells a truncated file from a design that was extended.
    design, spare = (
        (path / name).read_bytes().decode(errors="ignore") if (path / name).exists() else ""
        for name in (DESIGN_FILE, _SPARE_DESIGN_FILE)
    )
    if not spare:
        spare = design or design_text
        _replace(path / _SPARE_DESIGN_FILE, spare)
    if design != spare and spare.startswith(design):
        _replace(path / DESIGN_FILE, spare)


def begin(path: Path, block: int, group: str) -> tuple[int, Path]:
    """Create the folder for the next attempt at a group, and return the attempt's number and that folder."""
    attempt = 1
    while (final := path / GROUPS / folder.attempt_name(block, group, attempt)).exists():
        attempt += 1
    partial = final.with_name(final.name + PARTIAL)
    partial.mkdir(parents=True)
    return attempt, partial


def commit(partial: Path, measured: GroupMeasurements) -> folder.Attempt:
    sums = {}
    for name, kind in records.TABLES.items():
        text = io.StringIO()
        rows = csv.writer(text, lineterminator="\n")
        rows.writerow(field.name for field in dataclasses.fields(kind))
        rows.writerows(vars(row).values() for row in getattr(measured, name))
        _write(partial / f"{name}.csv", text.getvalue())
        sums[name] = folder.digest(text.getvalue().encode())
    trials = ",\n".join(_json(trial.model_dump(exclude_none=True)) for trial in measured.trials)
    _write(partial / records.TRIALS_FILE, f'{{"sha256": {json.dumps(sums)},\n"trials": [\n{trials}\n]}}\n')
    for log in partial.rglob("*.log"):
        if not log.stat().st_size:
            log.unlink()
    final = partial.rename(partial.with_name(partial.name.removesuffix(PARTIAL)))
    _sync(final.parent)
    return folder.Attempt(final, measured.trials)


def _json(fields: dict[str, object], indent: int | None = None) -> str:
    """pydantic's own encoder writes NaN as null, which cannot be read back, and fails on a path that is not UTF-8."""
    return json.dumps(fields, indent=indent, separators=(",", ": " if indent else ":"), ensure_ascii=False)


def _replace(path: Path, text: str) -> None:
    partial = path.with_name(path.name + PARTIAL)
    _write(partial, text)
    partial.replace(path)


def _write(path: Path, text: str) -> None:
    # A byte that is not UTF-8 reaches Python as a lone surrogate, and this writes it as JSON's own escape.
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def _sync(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
