"""Checks one run of a release: its evidence against its logs, and its files, scripts and design against its record."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

from factorbench.analysis.release import formats
from factorbench.analysis.release.formats import README, RUN_FILES_KEY
from factorbench.store import evidence
from factorbench.store.reader import Run, attempts_of, damage_of, record_of
from factorbench.store.records import RUN_FILE


def faults(root: Path, name: str, run: Run) -> Iterator[str]:
    """Check that the run's groups are whole, and that each trial follows from its turns and its logs."""
    for fault in itertools.chain(damage_of(run), _trial_faults(run, root / "workloads" / name)):
        yield f"runs/{name}/{fault}"


def _trial_faults(run: Run, scripts: Path) -> Iterator[str]:
    totals = run.turns.groupby("trial")[["seconds", "units", "steps"]].sum().to_dict("index")
    copied = {file: digest for name, file, digest in formats.scripts(record_of(run)) if (scripts / name).exists()}
    for attempt in attempts_of(run):
        for trial in attempt.trials:
            place = f"groups/{attempt.folder.name}/trials.json: trial {trial.trial}"
            if any(copied.get(file, digest) != digest for file, digest in trial.cell.definition.sha256.items()):
                yield f"{place} ran another script than {RUN_FILE} records"
            if trial.status != "finished":
                continue
            raw = totals.get(trial.trial, {})
            if not all(
                math.isclose(raw.get(name, math.nan), getattr(trial, name), rel_tol=1e-8)
                for name in ("seconds", "units", "steps")
            ):
                yield f"{place}'s totals are not those of its turns"
            for name, derived in evidence.derive(trial, attempt.folder / trial.trial.rpartition("/")[2]).items():
                recorded = trial.evidence[name].status if name in trial.evidence else "nothing"
                if derived.status != recorded:
                    yield f"{place} records {name} as {recorded}, but its logs give {derived.status}"


def copy_faults(root: Path, name: str, run: Run) -> Iterator[str]:
    """Compare the run's design, logs and scripts with the checksums in its record."""
    recorded_files = json.loads((run.path / RUN_FILE).read_bytes())[RUN_FILES_KEY]
    files = {file: digest for file, digest in formats.checksums(run.path).items() if file != RUN_FILE}
    for file in sorted(recorded_files.keys() - files.keys()):
        yield f"runs/{name}/{file}: missing, though {RUN_FILE} lists it"
    yield from _checksum_faults(f"runs/{name}", files, recorded_files)

    recorded_scripts = {script: digest for script, _, digest in formats.scripts(record_of(run))}
    yield from _checksum_faults(f"workloads/{name}", formats.checksums(root / "workloads" / name), recorded_scripts)
    for path in formats.scripts_left_out(root, name, record_of(run)):
        if f"`{path}`" not in (root / README).read_text("utf-8", "replace"):
            yield f"{path}: missing, though {README} does not name it as left out"


def _checksum_faults(place: str, present: Mapping[str, str], recorded: Mapping[str, str]) -> Iterator[str]:
    for file, digest in present.items():
        if file not in recorded:
            yield f"{place}/{file}: no part of the run, since {RUN_FILE} does not list it"
        elif digest != recorded[file]:
            yield f"{place}/{file}: does not match its checksum in {RUN_FILE}"
