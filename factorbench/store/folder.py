"""Reads a run folder's records, and decides which attempt at each group counts."""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from factorbench.errors import BadInput
from factorbench.readers import json_text
from factorbench.store import migration
from factorbench.store.records import FORMAT, GROUPS, RUN_FILE, SPARE_RUN_FILE, TABLES, TRIALS_FILE, RunRecord, Trial

PARTIAL = ".partial"
DAMAGE = (ArithmeticError, AttributeError, LookupError, OSError, RecursionError, TypeError, ValueError)
"""The errors that reading a damaged or edited file can raise, since any value may then stand anywhere."""


class GroupRecord(BaseModel):
    sha256: dict[str, str]
    """The checksum of each table, so that a truncated table is not mistaken for a shorter one."""
    trials: list[Trial]


@dataclass(frozen=True)
class Attempt:
    folder: Path
    trials: list[Trial]

    @property
    def key(self) -> tuple[int, str]:
        return self.trials[0].block, self.trials[0].group

    @property
    def sound(self) -> int:
        return sum(trial.fault is None for trial in self.trials)

    @property
    def abandoned(self) -> bool:
        return any(trial.status == "abandoned" for trial in self.trials)


def _record_file(folder: Path) -> Path:
    """Return the path of the run's record, or that of its spare copy if the record is no longer valid JSON."""
    for name in (RUN_FILE, SPARE_RUN_FILE):
        with contextlib.suppress(OSError, ValueError):
            json_text.loads((folder / name).read_bytes())
            return folder / name
    return folder / RUN_FILE


def read_record(folder: Path) -> RunRecord:
    path = _record_file(folder)
    if not path.is_file():
        raise BadInput(f"{folder}: " + (f"not a run folder: no {RUN_FILE}" if folder.exists() else "no such folder"))
    try:
        fields = json_text.loads(path.read_bytes())
        if fields["format"] > FORMAT:
            raise BadInput(f"{path}: format {fields['format']} is newer than this factorbench reads; upgrade it")
        return RunRecord.model_validate(migration.of_run(fields))
    except BadInput:
        raise
    except DAMAGE as error:
        raise BadInput(f"{path}: damaged, or not a factorbench run ({_cause(error)})") from error


def read_attempts(folder: Path) -> tuple[list[Attempt], list[str]]:
    """Return the committed attempts, and a warning for each damaged part of the folder."""
    attempts, damaged = [], []
    if _record_file(folder).name == SPARE_RUN_FILE:
        damaged.append(f"{RUN_FILE} is damaged, and its copy {SPARE_RUN_FILE} is read in its place")
    groups = list(committed(folder))
    run_format = read_record(folder).format if groups else FORMAT
    for attempt_folder in groups:
        try:
            attempts.append(_read_attempt(attempt_folder, run_format))
        except DAMAGE as error:
            damaged.append(f"{GROUPS}/{attempt_folder.name} is damaged and left out ({_cause(error)})")
    return attempts, damaged


def committed(folder: Path) -> Iterator[Path]:
    paths = sorted((folder / GROUPS).glob("[0-9]*"))
    return (path for path in paths if path.is_dir() and not path.name.endswith(PARTIAL))


def attempt_name(block: int, group: str, attempt: int) -> str:
    return f"{block:04d}-{group}-{attempt}"


def _read_attempt(folder: Path, run_format: int) -> Attempt:
    fields = json.loads((folder / TRIALS_FILE).read_bytes())
    fields["trials"] = [migration.of_trial(trial, run_format) for trial in fields["trials"]]
    record = GroupRecord.model_validate(fields)
    for name in TABLES:
        if digest((folder / f"{name}.csv").read_bytes()) != record.sha256.get(name):
            raise ValueError(f"{name}.csv does not match its checksum")
    if {attempt_name(trial.block, trial.group, trial.attempt) for trial in record.trials} != {folder.name}:
        raise ValueError("its trials belong to another folder")
    return Attempt(folder, record.trials)


def digest(table: bytes) -> str:
    # Git for Windows rewrites line endings, which does not change any value.
    return hashlib.sha256(table.replace(b"\r\n", b"\n")).hexdigest()


def _cause(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))
    return f"{Path(error.filename).name}: {error.strerror}" if isinstance(error, OSError) else str(error)


def counted(attempts: Iterable[Attempt]) -> dict[tuple[int, str], Attempt]:
    """Return the attempt that counts for each block and group.

    It is the earliest attempt with the most trials that have no fault. Measured times play no part in the choice. All
    of a block's attempts come from one Slurm allocation, which is the one that ran the most of its groups.
    """
    blocks: dict[tuple[int, bool], dict[str | None, dict[tuple[int, str], Attempt]]] = {}
    for attempt in sorted(attempts, key=lambda attempt: (-attempt.sound, attempt.trials[0].attempt)):
        if not attempt.abandoned:
            first = attempt.trials[0]
            allocations = blocks.setdefault((first.block, first.check), {})
            allocations.setdefault(first.allocation, {}).setdefault(attempt.key, attempt)

    def merit(groups: dict[tuple[int, str], Attempt]) -> tuple[int, int, int]:
        sound_trials = sum(attempt.sound for attempt in groups.values())
        attempt_numbers = sum(attempt.trials[0].attempt for attempt in groups.values())
        return len(groups), sound_trials, -attempt_numbers

    return {key: attempt for block in blocks.values() for key, attempt in max(block.values(), key=merit).items()}
