"""The archive of a self-test: a small zip file without secrets or host names, which a user can attach to a report."""

import os
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

import factorbench
from factorbench.analysis.release.pseudonyms import Pseudonyms
from factorbench.errors import BadInput
from factorbench.store.redaction import Redactor

_SUMMARY = "summary.json"


class Result(BaseModel):
    status: Literal["passed", "failed", "skipped"]
    detail: str
    """What a check measured, the cause of its failure, or the reason for skipping it."""
    seconds: float = 0


class Setup(BaseModel):
    """What must be the same for a self-test to resume."""

    factorbench: str
    source_sha256: str
    platform: str
    cpu: str
    gpus: list[str]
    driver: str | None
    packages: dict[str, str]


class Summary(BaseModel):
    format: int = 1
    started: str
    commit: str | None
    system: str
    setup: Setup
    results: dict[str, Result] = {}


class Archive:
    """It is also the only record of a self-test, and the one from which it resumes."""

    def __init__(self, path: Path, summary: Summary, logs: Mapping[str, str] | None = None) -> None:
        self.path, self.summary, self._logs = path, summary, dict(logs or {})

    @classmethod
    def read(cls, path: Path) -> "Archive":
        try:
            with zipfile.ZipFile(path) as file:
                logs = {name: file.read(name).decode() for name in file.namelist() if name != _SUMMARY}
                return cls(path, Summary.model_validate_json(file.read(_SUMMARY)), logs)
        except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
            raise BadInput(f"{path}: this is not the archive of a self-test, so choose another --out") from error

    def add(self, name: str, result: Result, log: str) -> None:
        """Store a check's result and log, without secrets and names."""
        redactor, names = Redactor(os.environ), Pseudonyms([])

        def cleaned(text: str) -> str:
            for folder, stand_in in ((Path(factorbench.__file__).parents[1], "PACKAGES"), (sys.prefix, "PYTHON")):
                text = text.replace(f"{folder}/", f"{stand_in}/")
            return names.text(redactor.text(text))

        self.summary.results[name] = result.model_copy(update={"detail": cleaned(result.detail)})
        self._logs.pop(f"{name}.log", None)
        if result.status != "skipped":
            self._logs[f"{name}.log"] = cleaned(log)
        self.write()

    def write(self) -> None:
        partial = self.path.with_name(f".{self.path.name}.partial")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as file:
                for name, text in {_SUMMARY: self.summary.model_dump_json(indent=1), **self._logs}.items():
                    file.writestr(name, text)
            partial.replace(self.path)
        except OSError as error:
            raise BadInput(f"{self.path}: cannot be written ({error.strerror})") from error
