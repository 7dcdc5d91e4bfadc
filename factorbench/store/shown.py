"""Opens a run for showing it. A folder may hold secrets that the version which wrote it did not recognize."""

import os
from pathlib import Path

from factorbench.store import folder
from factorbench.store.reader import Run, attempts_of, record_of, stored_trials, with_records
from factorbench.store.redaction import Redactor, holds_own_text


def without_secrets(run: Run, redactor: Redactor) -> Run:
    """Return the run itself if it holds no secret, and otherwise the same run with redacted records."""
    record = redactor.record(record_of(run))
    attempts = [folder.Attempt(old.folder, list(map(redactor.record, old.trials))) for old in attempts_of(run)]
    if record == record_of(run) and attempts == attempts_of(run):
        return run
    return with_records(run, record, attempts)


def open_run(path: Path) -> Run:
    """Open a run whose levels, notes and errors are safe to print."""
    run = Run(path)
    has_faults = any(trial.fault for trial in stored_trials(run))
    if not holds_own_text(run.design) and not has_faults:
        return run
    redactor = Redactor.of_design(run.design, os.environ)
    # Redacting every trial is slow, and a sound trial's levels are those of the design.
    if not has_faults and redactor.record(record_of(run)) is record_of(run):
        return run
    return without_secrets(run, redactor)
