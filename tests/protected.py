"""A user's project and home folder, and short ways to run scripts there under each kind of protection."""

import hashlib
import json
import os
import shlex
import sys
from pathlib import Path

import pytest

from factorbench.conductor.launching import protections
from factorbench.errors import RunFailed
from factorbench.store.reader import attempts_of
from tests import support

PYTHON = shlex.quote(sys.executable)
RESTRICTED = [sys.executable, "-IS", str(Path(__file__).parent / "doubles/restricted.py")]
KINDS = ("overlay", "overlay_without_root", "mirror")
CHECKPOINTS = ("last.pt", "step90000.pt", "step100000.pt", "log.csv")


def state_of(*folders):
    """Return the content, mode and time of all that lies in these folders, apart from the run folders."""
    state = {}
    for top in folders:
        for path in top.rglob("*"):
            if "runs" not in path.relative_to(top).parts:
                status = path.lstat()
                content = (
                    hashlib.sha256(path.read_bytes()).hexdigest() if status.st_size < 1e8 and path.is_file() else ""
                )
                state[str(path)] = content, status.st_mode, status.st_mtime_ns
    return state


class Project:
    def __init__(self, top, kind):
        self.folder, self.home, self.elsewhere = top / "my project", top / "home", top / "elsewhere"
        self.kind, self.is_mirror, self._runs = kind.partition("_")[0], kind == "mirror", 0
        for name in CHECKPOINTS:
            self.write(f"checkpoints/{name}", f"the real {name}")
        self.write(self.home / ".settings", "mine")
        self.write(self.elsewhere / "data.txt", "rows")

    def write(self, name, text):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def state(self):
        return state_of(self.folder, self.home, self.elsewhere)

    def run(self, line, more="", harmless=True, **options):
        """Run a shell line, or the workloads of a design. Check that no file has changed, and return the trials."""
        workloads = line if isinstance(line, list) else [{"name": "mine", "command": ["sh", "-c", line]}]
        design = f"workloads: {json.dumps(workloads)}\nplatform: cpu\ncontrols: off\n{support.BRIEF}{more}"
        before, self._runs = self.state(), self._runs + 1
        self.done = support.run(design, f"runs/{self._runs}", **{"blocks": 1, "protection": self.kind} | options)
        assert not harmless or self.state() == before
        assert not list(self.folder.glob("runs/.*"))
        return [trial for attempt in attempts_of(self.done) for trial in attempt.trials]

    def log(self, trial):
        path = self.done.path / "groups" / trial.trial / "output.log"
        return path.read_text() if path.exists() else ""

    def output(self, line, **options):
        (trial,) = self.run(line, **options)
        assert trial.status == "finished", f"{trial.error}\n{trial.log_tail}"
        return self.log(trial).strip()

    def python(self, code, **options):
        return self.output(f"{PYTHON} -c {shlex.quote(code)}", **options)


@pytest.fixture(params=KINDS)
def project(request, tmp_path, monkeypatch):
    made = Project(tmp_path, request.param)
    monkeypatch.chdir(made.folder)
    monkeypatch.setenv("HOME", str(made.home))
    for name in [name for name in os.environ if name.startswith(("XDG_", "HF_", "TORCH_HOME", "UV_CACHE"))]:
        monkeypatch.delenv(name)
    if request.param == "overlay_without_root":
        unrestricted = protections.bare_python
        monkeypatch.setattr(protections, "bare_python", lambda code: [*RESTRICTED, "privileges", *unrestricted(code)])
    try:
        protections.find(made.kind, str(made.folder), None)
    except RunFailed as error:
        pytest.skip(str(error))
    return made
