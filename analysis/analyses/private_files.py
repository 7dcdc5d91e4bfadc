"""What users' scripts wrote while they were measured, all of which was thrown away."""

from collections.abc import Iterable, Iterator
from typing import Any

from factorbench.analysis.findings import Analysis, Findings, once, records
from factorbench.store.reader import details

_MAX_NAMED, _LARGE_COPY_BYTES = 5, 100e6


@once
def _launches(findings: Findings) -> list[dict[str, Any]]:
    trials = findings.run.trials
    return records(details(findings.run, "files", trials[trials.status == "finished"]))


def _named(paths: Iterable[str], has_more: bool = False) -> str:
    distinct = list(dict.fromkeys(paths))
    more = " and more" if has_more or distinct[_MAX_NAMED:] else ""
    return ", ".join(f"`{path}`" for path in distinct[:_MAX_NAMED]) + more


def _sentences(findings: Findings) -> Iterator[str]:
    if not (launches := [files for files in _launches(findings) if files["thrown_away"]]):
        return
    has_more = any(files["more_thrown_away"] for files in launches)
    paths = _named((path for files in launches for path in files["thrown_away"]), has_more)
    writable = findings.run.design.writable
    subject = f"Outside {_named(writable)}, your files" if writable else "Your files"
    yield f"{subject} are as they were. The changes to {paths} were thrown away; `--writable PATH` keeps them."
    largest = max(launches, key=lambda files: files["copied_bytes"])
    if (copied_bytes := largest["copied_bytes"]) > _LARGE_COPY_BYTES:
        yield (
            f"A launch opened {_named(largest['copied'])} for writing or moved it, so {copied_bytes / 1e9:,.1f} "
            "GB were copied for it, outside the timed part."
        )
    if other_disk := next(filter(None, (files["other_disk"] for files in launches)), None):
        yield (
            f"The writes went to {other_disk}, which is on another file system than the working folder, so they may "
            "have cost more or less than they really do."
        )


def _warnings(findings: Findings) -> Iterator[str]:
    if refused := [path for files in _launches(findings) for path in files["refused"]]:
        yield (
            f"a launch was not allowed to change {_named(refused)}, and went on without that work. "
            "`--writable PATH` allows it."
        )


ANALYSIS = Analysis(tables=(), sentences=_sentences, warnings=_warnings)
