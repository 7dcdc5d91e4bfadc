"""Finds the protection of files that works on this host, by trying each on a file of its own."""

import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from factorbench.conductor.launching import scratch
from factorbench.conductor.launching.views import Protection, View, ViewRequest, bare_python
from factorbench.errors import RunFailed
from factorbench.protection import kernel
from factorbench.protection.rules import holder

SCRATCH_VARIABLE = "FACTORBENCH_SCRATCH"
LEAKED = "a write got through"
_DESTROY = """
import json, os
from factorbench.protection import watching
watching.enter(json.loads(sys.argv[1]))
os.remove("folder/file"), os.rmdir("folder"), os.mkdir("folder")
try:
    os.truncate(sys.argv[2], 0)
except PermissionError:
    pass
"""


class Views(contextlib.ExitStack):
    """Makes the views of one run on one node."""

    def __init__(self) -> None:
        super().__init__()
        self._hidden: dict[str, Path] = {}

    def new(self, request: ViewRequest, control: Path, variables: Mapping[str, str]) -> View:
        protection = find(request.kind, request.folders[0], request.beside)
        if (parent := protection.scratch_parent) not in self._hidden:
            os.makedirs(parent, exist_ok=True)
            self._hidden[parent] = self.enter_context(scratch.guarded_folder(Path(parent)))
            self.callback(self._hidden.pop, parent)
        return View(protection, request, self._hidden[parent], control, variables)


def find(kind: str, folder: str, beside: str | None) -> Protection:
    """Return the best protection of this kind for a working folder, or raise `RunFailed` with the reasons."""
    reasons: dict[str, str] = {}
    for tried, is_watched in (("overlay", True), ("overlay", False), ("mirror", True)):
        for parent in _scratch_parents(folder, beside) if kind in ("auto", tried) else ():
            if (reason := _why_not(Protection(tried, is_watched, parent))) is None:
                return Protection(tried, is_watched, parent)
            reasons.setdefault(tried, reason)
    needs = {"overlay": "an overlay needs user namespaces", "mirror": "a mirror needs Landlock and seccomp"}
    causes = "; ".join(f"{needs[tried]} ({reason})" for tried, reason in reasons.items())
    raise RunFailed(
        f"this host cannot keep a script from changing your files: {causes or 'no folder can hold its writes'}. "
        "With --protection none the script runs all the same, and each launch changes and deletes real files."
    )


def describe(folder: str) -> tuple[str, str]:
    """Return the kind of protection that a script in this folder would get, and what that means for it."""
    try:
        protection = find("auto", folder, None)
    except RunFailed as error:
        return "none", f"T{str(error)[1:]}"
    meaning = (
        "Whatever a script writes, at any path, is private to its launch."
        if protection.kind == "overlay"
        else "A script's writes to its working, home and temporary folders are private, and others are refused."
    )
    if not protection.is_watched:
        meaning += " Without seccomp, a script may be unable to rename a folder, and can delete a cached download."
    return protection.kind, meaning


def _scratch_parents(folder: str, beside: str | None) -> list[str]:
    """Return the folders that may hold the scratch folders: first those on the disk of `folder`, and last in memory."""
    if chosen := os.environ.get(SCRATCH_VARIABLE):
        if not os.path.isdir(chosen):
            raise RunFailed(f"{SCRATCH_VARIABLE} names {chosen}, which is not a folder")
        return [os.path.realpath(chosen)]
    usual = [path for path in (tempfile.gettempdir(), "/var/tmp", "/tmp") if os.access(path, os.W_OK)]
    mounts = kernel.mounts() if sys.platform == "linux" else {}

    def unfitness(parent: str) -> tuple[bool, bool]:
        existing = next(path for path in (Path(parent), *Path(parent).parents) if path.exists())
        mount = mounts.get(holder(str(existing), mounts) or "/")
        return existing.stat().st_dev != os.stat(folder).st_dev, mount is not None and mount.kind == "tmpfs"

    return sorted(dict.fromkeys(map(os.path.realpath, [*usual, *filter(None, [beside])])), key=unfitness)


@functools.cache
def _why_not(protection: Protection) -> str | None:
    """Let a program in such a view destroy some files. Return None if it could, and the real ones are still whole."""
    if sys.platform != "linux":
        return "this is not Linux"
    try:
        with contextlib.ExitStack() as stack:
            os.makedirs(protection.scratch_parent, exist_ok=True)
            top = stack.enter_context(scratch.guarded_folder(Path(protection.scratch_parent)))
            (top / "hidden").mkdir()
            (top / "work/folder").mkdir(parents=True)
            for file in (files := (top / "work/folder/file", top / "elsewhere")):
                file.write_text("whole")
            request = ViewRequest(protection.kind, [str(top / "work")])
            view = View(protection, request, top / "hidden", stack.enter_context(scratch.folder()), {"HOME": str(top)})
            stack.callback(view.close)
            view.open()
            line = [*bare_python(f"exec({_DESTROY!r})"), json.dumps(view.ticket), str(files[1])]
            done = subprocess.run(
                line, cwd=top, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL
            )
            if done.returncode:
                return (done.stderr.strip() or f"status {done.returncode}").splitlines()[-1].rpartition("] ")[2]
            return None if all(file.exists() and file.read_text() for file in files) else LEAKED
    except OSError as error:
        return error.strerror or str(error)
