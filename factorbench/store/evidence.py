"""Derives a trial's evidence from its record and its logs alone."""

import dataclasses
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from factorbench.design.factors.base import TrialReadings
from factorbench.protocol import TRUNCATION_MARK
from factorbench.readers import nccl_log, text
from factorbench.store import migration
from factorbench.store.readings import Evidence
from factorbench.store.records import Trial


def derive(trial: Trial, logs: Path) -> dict[str, Evidence]:
    # A trial stores each of the other readings under the same name.
    names = {field.name for field in dataclasses.fields(TrialReadings)} - {"nccl", "printed"}
    stored = {name: getattr(trial, name) for name in names}
    readings = TrialReadings(**stored, nccl=nccl_log_in(logs), printed=_printed(trial, logs))
    return migration.judge(trial.cell, readings, trial.evidence_rules)


def nccl_log_in(logs: Path) -> nccl_log.NcclLog | None:
    files = sorted(logs.glob("nccl.*.log"))
    return nccl_log.parse(itertools.chain.from_iterable(map(text.lines, files))) if files else None


def _printed(trial: Trial, logs: Path) -> dict[str, bool | None]:
    patterns = {rule.pattern for rule in trial.cell.definition.output_rules}
    unseen, is_truncated = {pattern: re.compile(pattern) for pattern in patterns}, False
    for line in (line for log in sorted(logs.glob("output*.log")) if patterns for line in output_lines(log)):
        if line.startswith(TRUNCATION_MARK):
            is_truncated = True
        elif any(search.search(line) for search in unseen.values()):
            unseen = {pattern: search for pattern, search in unseen.items() if not search.search(line)}
    return dict.fromkeys(patterns, True) | dict.fromkeys(unseen, None if is_truncated else False)


def output_lines(output: Path) -> Iterator[str]:
    """Yield a command's output. Its first bytes are no sign of an encoding or of compression, as a saved file's are."""
    with output.open(encoding="utf-8-sig", errors="replace") as lines:
        yield from map(text.without_escapes, lines)
