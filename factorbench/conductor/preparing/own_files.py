"""Keeps a run from pooling trials of two versions of the user's files, whether it is resumed or still running."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from factorbench.design.model import Design
from factorbench.design.plan import Group
from factorbench.design.scripts import SCRIPT_SUFFIXES, sha256
from factorbench.errors import RunFailed
from factorbench.store import folder, writer
from factorbench.store.records import RUN_FILE


def differences(old: Design, new: Design, written_files: Collection[str]) -> list[str]:
    """Return a sentence about each file that has changed since the run began."""
    before, after = _checksums(old), _checksums(new)
    changes = []
    for file in sorted((before.keys() | after.keys()) - set(written_files)):
        if file not in after:
            changes.append(f"{file} is gone or is not used any more")
        elif file not in before:
            # Any other file that was not there at the start may be the command's output.
            changes += [f"{file} is new"] if _is_script(file) else []
        elif before[file] != after[file]:
            changes.append(f"{file} has changed")
    return changes


@contextlib.contextmanager
def unchanged(group: Group, into: Path) -> Iterator[None]:
    """Stop the run, before the group that is measured into `into` is committed, if one of its files has changed.

    A file other than a script that the command may write, and that changes during the first block, is taken for its
    output, and the run's record lists it as such.
    """
    workload, run = group.entries[0].cell.definition, into.parent.parent
    if not workload.checksums or not (run / RUN_FILE).exists():
        yield
        return
    record = folder.read_record(run)
    at_start = _checksums(record.design)
    watched = {file: at_start[file] for file in workload.checksums.keys() & at_start.keys() - {*record.written_files}}
    try:
        yield
    finally:
        changed = _changed(watched)
        written = [file for file in changed if group.block == 1 and _is_output(file, record.design)]
        if written:
            writer.update_record(run, written_files=(*record.written_files, *written))
    if edited := [file for file in changed if file not in written]:
        raise RunFailed(
            f"{', '.join(edited)} changed while the run was going on, so it stops. "
            "Put the earlier version back and the same command resumes, or choose a new --out."
        )


def _checksums(design: Design) -> dict[str, str]:
    return {file: digest for workload in design.workloads for file, digest in workload.checksums.items()}


def _changed(checksums: Mapping[str, str]) -> list[str]:
    def has_changed(file: str) -> bool:
        try:
            return sha256(Path(file)) != checksums[file]
        except OSError:
            return True

    return sorted(filter(has_changed, checksums))


def _is_output(file: str, design: Design) -> bool:
    is_writable = design.protection == "none" or any(map(Path(file).resolve().is_relative_to, design.writable))
    return is_writable and not _is_script(file)


def _is_script(file: str) -> bool:
    return file.lower().endswith(SCRIPT_SUFFIXES)
