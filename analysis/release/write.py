"""Writes a release. It appears whole or not at all, and never over anything."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import pandas as pd
import yaml

import factorbench
from factorbench.analysis import findings
from factorbench.analysis.release import tidy
from factorbench.analysis.release.pseudonyms import Pseudonyms
from factorbench.analysis.report import exports
from factorbench.errors import BadInput
from factorbench.store import folder
from factorbench.store.reader import Run
from factorbench.store.records import DESIGN_FILE, RUN_FILE, TABLES

RELEASE_FORMAT = 1
SUMS, PACKAGE = "SHA256SUMS", "datapackage.json"
REBUILD = "factorbench report runs/* --out ../figures"


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write(paths: Sequence[Path], out: Path, anonymize: bool, authors: Sequence[str]) -> list[str]:
    """Returns its first line, and then any warnings."""
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise BadInput(f"{out}: exists already; a release needs a new or empty folder")
    sources = list(map(Run, dict.fromkeys(path.resolve() for path in paths)))
    if damaged := [f"{run.path}: {each}" for run in sources for each in run._damaged]:
        raise BadInput("\n".join([*damaged, "Resume the run and move the damaged group away, before releasing it."]))
    names = Pseudonyms(sources) if anonymize else None
    warnings = (
        [f"{name!r} is a host or user and also a word of the data, so it stays" for name in names.kept] if names else []
    )
    try:
        out.absolute().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.absolute().parent, prefix=".release-") as temporary:
            root, runs = Path(temporary, "release"), dict[str, Run]()
            for source in sources:
                name = names.text(source.path.name) if names else source.path.name
                name += f"-{len(runs) + 1}" * (name in runs)
                warnings += _copy_run(source, root, name, names)
                runs[name] = Run(root / "runs" / name)
            first_line = _describe(root, runs, authors)
            files = sorted(path for path in root.rglob("*") if path.is_file())
            (root / SUMS).write_text(
                "".join(f"{sha256(path)}  {path.relative_to(root).as_posix()}\n" for path in files), "utf-8"
            )
            root.replace(out.absolute())
    except OSError as error:
        raise BadInput(f"{error.filename or out}: {error.strerror}") from error
    return [first_line, *warnings]


def _copy_run(run: Run, root: Path, name: str, names: Pseudonyms | None) -> Iterator[str]:
    files = [run.path / RUN_FILE, *run.path.glob(DESIGN_FILE)]
    files += [path for group in folder.committed(run.path) for path in sorted(group.rglob("*")) if path.is_file()]
    for path in files:
        _copy(path, root / "runs" / name / path.relative_to(run.path), None if path.stem in TABLES else names)
    for number, workload in enumerate(run._record.design.workloads, 1):
        for file, digest in workload.sha256.items():
            if Path(file).is_file() and sha256(Path(file)) == digest:
                _copy(Path(file), root / "workloads" / name / f"{number}-{Path(file).name}", names)
            else:
                yield f"{file} has changed or gone since the run, so the release has only its checksum"


def _copy(source: Path, target: Path, names: Pseudonyms | None) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if names is None:
        shutil.copyfile(source, target)
    elif source.suffix == ".json":
        target.write_text(json.dumps(names.tree(json.loads(source.read_bytes()))) + "\n", "utf-8")
    else:
        with source.open(encoding="utf-8", errors="replace") as lines, target.open("w", encoding="utf-8") as file:
            file.writelines(map(names.text, lines))


def _describe(root: Path, runs: Mapping[str, Run], authors: Sequence[str]) -> str:
    tables = tidy.tables(runs)
    (root / "tables").mkdir()
    for name, table in tables.items():
        exports.write_csv(table, root / "tables" / f"{name}.csv")
    on_nvlink = sum(map(tidy.nvlink_trials, runs.values()))
    first_line = (
        f"This release holds {f'NVLink measurements: {on_nvlink} trials' if on_nvlink else 'no NVLink measurement'}."
    )
    title = "Training-time experiments: " + ", ".join(dict.fromkeys(run._record.design.name for run in runs.values()))

    lines = [first_line, "", f"# {title}", ""]
    for (name, run), counts in zip(runs.items(), findings.records(tables["counts"]), strict=True):
        software = run._record.software
        versions = ", ".join(
            sorted({f"{key} {each}" for own in software.frameworks.values() for key, each in own.items()})
        )
        told = ", ".join(f"{counts[key]} {key}" for key in ("planned", "finished", "excluded"))
        lines.append(
            f"- `runs/{name}`: {findings.provenance(run._record)}. Trials: {told}. "
            f"factorbench {software.factorbench} (commit {software.commit or 'unknown'}), {versions}."
        )
    lines += ["", *(f"- `tables/{name}.csv`: {words}." for name, words in tidy.DESCRIPTIONS.items()), ""]
    lines += ["With factorbench installed, and no framework, check it and rebuild its figures from this folder:", ""]
    (root / "README.md").write_text("\n".join([*lines, "    factorbench verify .", f"    {REBUILD}", ""]), "utf-8")

    resources = [
        {
            "name": name,
            "path": f"tables/{name}.csv",
            "description": tidy.DESCRIPTIONS[name],
            "format": "csv",
            "encoding": "utf-8",
        }
        | {
            "dialect": {"delimiter": ","},
            "schema": {"fields": [{"name": each, "type": _type_of(table[each])} for each in table.columns]},
        }
        for name, table in tables.items()
    ]
    ours = {
        "format": RELEASE_FORMAT,
        "version": factorbench.__version__,
        "rebuild": REBUILD,
        "nvlink_trials": on_nvlink,
    }
    package = {
        "name": "factorbench-release",
        "title": title,
        "description": first_line,
        "factorbench": ours,
        "resources": resources,
    }
    (root / PACKAGE).write_text(json.dumps(package, indent=1) + "\n", "utf-8")
    citation = {
        "cff-version": "1.2.0",
        "message": "If you use these data, please cite them.",
        "type": "dataset",
        "title": title,
    }
    cited = {"authors": [{"name": name} for name in authors or ["Anonymous"]]}
    (root / "CITATION.cff").write_text(yaml.safe_dump(citation | cited, sort_keys=False, allow_unicode=True), "utf-8")
    return first_line


def _type_of(column: "pd.Series[float]") -> str:
    return {"b": "boolean", "i": "integer", "f": "number"}.get(column.dtype.kind, "string")
