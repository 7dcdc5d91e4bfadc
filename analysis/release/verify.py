"""Checks a release: its sums, its evidence against its logs, and its tables against its raw times."""

import json
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from factorbench.analysis.release import tidy
from factorbench.analysis.release.write import PACKAGE, RELEASE_FORMAT, SUMS, sha256
from factorbench.analysis.report import exports
from factorbench.errors import BadInput
from factorbench.store import evidence
from factorbench.store.reader import Run


def faults(root: Path) -> list[str]:
    """Each names its file. Nothing is derived from files whose sums are wrong."""
    if not (root / SUMS).is_file():
        raise BadInput(f"{root}: not a release: no {SUMS}")
    if found := list(_of_sums(root)):
        return found
    if json.loads((root / PACKAGE).read_bytes())["factorbench"]["format"] > RELEASE_FORMAT:
        raise BadInput(f"{root}: a newer release than this factorbench reads; upgrade it")
    counts = pd.read_csv(root / "tables/counts.csv", dtype=str)
    runs = {name: Run(root / "runs" / name) for name in counts.in_run.str.removeprefix("'")}
    return [*(f"runs/{name}/{fault}" for name, run in runs.items() for fault in _of_run(run)), *_of_tables(root, runs)]


def _of_sums(root: Path) -> Iterator[str]:
    listed = {
        name: digest
        for digest, _, name in (
            line.partition("  ") for line in (root / SUMS).read_text("utf-8", "replace").splitlines()
        )
    }
    present = {path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()}
    for name, digest in listed.items():
        if name not in present:
            yield f"{name}: missing, though {SUMS} lists it"
        elif sha256(root / name) != digest:
            yield f"{name}: does not match its checksum in {SUMS}"
    # A report that was made inside the release is no part of it.
    added = [
        name
        for name in sorted(present - listed.keys())
        if name.startswith(("runs/", "tables/")) and "/report/" not in name
    ]
    yield from (f"{name}: not in {SUMS}" for name in added if not name.endswith(".DS_Store"))


def _of_run(run: Run) -> Iterator[str]:
    yield from run._damaged
    totals = run.turns.groupby("trial")[["seconds", "units", "steps"]].sum().to_dict("index")
    for attempt in run._attempts:
        for trial in (each for each in attempt.trials if each.status == "finished"):
            place = f"groups/{attempt.folder.name}/trials.json: trial {trial.trial}"
            raw = totals.get(trial.trial, {})
            if not all(
                math.isclose(raw.get(name, math.nan), getattr(trial, name), rel_tol=1e-8)
                for name in ("seconds", "units", "steps")
            ):
                yield f"{place}'s totals are not those of its turns"
            for name, again in evidence.derive(trial, attempt.folder / trial.trial.rpartition("/")[2]).items():
                recorded = trial.evidence[name].status if name in trial.evidence else "nothing"
                if again.status != recorded:
                    yield f"{place} records {name} as {recorded}, but its logs give {again.status}"


def _of_tables(root: Path, runs: dict[str, Run]) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as scratch:
        for name, table in tidy.tables(runs).items():
            exports.write_csv(table, again := Path(scratch, f"{name}.csv"))
            theirs, ours = pd.read_csv(root / "tables" / again.name), pd.read_csv(again)
            # A later version may add columns, and another machine may round the last digit otherwise.
            for column in theirs.columns:
                if len(theirs) != len(ours) or column not in ours or not _same(theirs[column], ours[column]):
                    yield f"tables/{again.name}: {column} is not what the raw data give"
                    break


def _same(one: "pd.Series[float]", other: "pd.Series[float]") -> bool:
    if one.dtype.kind == other.dtype.kind == "f":
        return bool(np.allclose(one, other, rtol=1e-6, atol=0, equal_nan=True))
    return one.equals(other)
