"""What a release says of itself in README.md, datapackage.json and CITATION.cff.

`verify` makes the data package, the citation and the README's first line again and compares them, so their wording
never changes. The rest of the README may be reworded, since `verify` looks only for its facts.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from factorbench.analysis.findings import provenance
from factorbench.analysis.release import formats, tidy
from factorbench.store.reader import Run, record_of

REBUILD = "factorbench report runs/* --out ../figures"
_DESCRIPTIONS = {
    "counts": "For each run, the trials that were planned, finished, included and excluded",
    "trials": "Every trial, with its levels, its totals, its evidence and whether it counts",
    "turns": "Every timed turn: the raw times",
    "effects": "Main effects. A ratio above 1 is slower; low and high are the 95% interval over blocks",
}
_ON_REDACTION = (
    "`[secret]` and `REDACTED-1` and so on stand for values that looked like secrets. Where a secret or a name was "
    "replaced in a script, the records hold the checksum of the copy in `workloads/`."
)


@dataclass(frozen=True)
class Statements:
    root: Path
    runs: Mapping[str, Run]
    release_format: int
    method: int
    """The version of the estimators that made the table of effects."""

    @cached_property
    def nvlink_trials(self) -> int:
        return sum(map(tidy.nvlink_trials, self.runs.values()))

    @property
    def first_line(self) -> str:
        if self.nvlink_trials:
            return f"This release holds NVLink measurements: {self.nvlink_trials} trials."
        return "This release holds no NVLink measurement."

    @property
    def title(self) -> str:
        names = dict.fromkeys(run.design.name for run in self.runs.values())
        return f"Training-time experiments: {', '.join(names)}"

    def readme(self) -> str:
        lines = [self.first_line, "", f"# {self.title}", ""]
        lines += [_run_line(name, run) for name, run in self.runs.items()]
        lines += ["", *(f"- `tables/{name}.csv`: {words}." for name, words in _DESCRIPTIONS.items()), ""]
        lines += [f"The effects come from version {self.method} of factorbench's estimators. {_ON_REDACTION}", ""]
        for name, run in self.runs.items():
            for path in formats.scripts_left_out(self.root, name, record_of(run)):
                lines += [f"`{path}` is left out, since it had changed or gone when this release was made.", ""]
        lines += ["With factorbench installed, and no framework, check it and rebuild its figures from this folder:"]
        return "\n".join([*lines, "", "    factorbench verify .", f"    {REBUILD}", ""])

    def package(self, version: str, fields: Mapping[str, list[dict[str, str]]]) -> dict[str, Any]:
        """Return the data package. `fields` has the name and type of each column, for each table."""
        ours = {"format": self.release_format, "version": version, "rebuild": REBUILD}
        ours |= {"nvlink_trials": self.nvlink_trials, "method": self.method}
        resources = [
            {
                "name": name,
                "path": f"tables/{name}.csv",
                "description": description,
                "format": "csv",
                "encoding": "utf-8",
                "dialect": {"delimiter": ","},
                "schema": {"fields": fields[name]},
            }
            for name, description in _DESCRIPTIONS.items()
        ]
        return {
            "name": "factorbench-release",
            "title": self.title,
            "description": self.first_line,
            "factorbench": ours,
            "resources": resources,
        }

    def citation(self, authors: Sequence[str]) -> dict[str, Any]:
        return {
            "cff-version": "1.2.0",
            "message": "If you use these data, please cite them.",
            "type": "dataset",
            "title": self.title,
            "authors": [{"name": name} for name in authors or ["Anonymous"]],
        }


def _run_line(name: str, run: Run) -> str:
    software, counts = record_of(run).software, tidy.counts(run)
    versions = {
        f"{package} {version}" for packages in software.frameworks.values() for package, version in packages.items()
    }
    trials = ", ".join(f"{counts[key]} {key}" for key in ("planned", "finished", "excluded"))
    return (
        f"- `runs/{name}`: {provenance(run)}. Trials: {trials}. "
        f"factorbench {software.factorbench} (commit {software.commit or 'unknown'}), {', '.join(sorted(versions))}."
        f"{_emulation(run) if run.design.links else ''}"
    )


def _emulation(run: Run) -> str:
    sources = "; ".join(
        f"`{level}`: {', '.join(filter(None, [link.machine, link.source]))}" for level, link in run.design.links.items()
    )
    return (
        f" Its rows that are marked `emulated` come from one real rank on an emulated link ({sources}). Emulation "
        "also leaves out the competition of ranks for the host. It is no measurement of any link."
    )
