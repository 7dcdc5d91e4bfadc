"""Derives a trial's evidence from its record and its logs alone."""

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
    files = sorted(logs.glob("nccl.*.log"))
    readings = TrialReadings(
        ranks=trial.ranks,
        steps=trial.steps,
        seconds=trial.seconds,
        skipped_steps=trial.skipped_steps,
        socket_bytes=trial.socket_bytes,
        shm_bytes=trial.shm_bytes,
        nvlink_bytes=trial.nvlink_bytes,
        nccl=nccl_log.parse(itertools.chain.from_iterable(map(text.lines, files))) if files else None,
        graph_launches_per_step=trial.graph_launches_per_step,
        counters=trial.counters,
        program=trial.program,
        printed=_printed(trial, logs),
    )
    return migration.judge(trial.cell, readings, trial.evidence_rules)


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
