"""Opens and closes an arm's private view of the files, with the protection that is seen to work on this host."""

import contextlib
import functools
import json
import os
import re
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import factorbench
from factorbench.conductor import waiting
from factorbench.conductor.launching import scratch
from factorbench.errors import RunFailed
from factorbench.protection import guard, kernel, rules, watching
from factorbench.protection.mirror import MirrorGuard
from factorbench.protection.rules import OF_THE_KERNEL, Event, Preparation, Rules, holder
from factorbench.protocol import MIRROR_VARIABLE

_NAMES_A_CACHE = re.compile(r"XDG_\w+_HOME|\w*CACHE\w*|(HF|TORCH|KERAS|TRITON)_HOME|MPLCONFIGDIR|TORCH_EXTENSIONS_DIR")
_REPORT_SECONDS = 60
_ListsChanges = Callable[[], Iterable[str]]
"""Gives the paths that a launch has written or removed."""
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


@dataclass(frozen=True)
class Protection:
    """A way of protecting files that has been seen to work on this host."""

    kind: str
    is_watched: bool
    scratch_parent: str


@dataclass(frozen=True)
class ViewRequest:
    """What an arm asks of its view."""

    kind: str
    """`overlay`, `mirror` or `auto`."""
    folders: list[str]
    """The working folder, and any other in which the program's own code lies."""
    beside: str | None = None
    """A folder on the run's disk, in which the scratch folder may lie."""
    writable: list[str] = field(default_factory=list)
    preparations: list[tuple[Preparation, str]] = field(default_factory=list)
    begun: float = 0
    named: list[str] = field(default_factory=list)
    shared_scratch: str | None = None
    """The folder of the one mirror that all of the arm's nodes use."""


@dataclass(frozen=True)
class ViewReport:
    kind: str
    scratch_parent: str
    is_on_same_disk: bool
    changed: list[str]
    events: list[Event]
    is_disk_full: bool
    root: str
    """The prefix that the view puts before every path. An overlay has none."""


def bare_python(statement: str) -> list[str]:
    """Return a command line that runs a statement in an interpreter that has only the standard library and this one."""
    found = f"import sys; sys.path.append({str(Path(factorbench.__file__).parents[1])!r})"
    return [sys.executable, "-IS" + "B" * sys.dont_write_bytecode, "-c", f"{found}; {statement}"]


class View:
    def __init__(
        self, protection: Protection, request: ViewRequest, hidden: Path, control: Path, variables: Mapping[str, str]
    ) -> None:
        """`hidden` holds the scratch folders, and `control` is the arm's own folder, which the view lets through."""
        self._protection, self._control, self._stack = protection, control, contextlib.ExitStack()
        self._scratch = Path(request.shared_scratch or hidden / control.name)
        self._is_shared = request.shared_scratch is not None
        self._home = os.path.realpath(variables.get("HOME") or os.path.expanduser("~"))
        self._rules = Rules(
            folders=list(map(os.path.realpath, request.folders)),
            home=self._home,
            named=request.named,
            writable=[os.path.realpath(path) for path in (*request.writable, str(control))],
            caches=self._caches(request, variables),
            preparations=request.preparations,
            scratch=str(self._scratch),
            hidden=str(self._scratch.parent),
            journal=str(control / "journal"),
            begun=request.begun,
        )
        self._changed: _ListsChanges = list
        self._watcher = contextlib.ExitStack()
        self._ready_at = self._spare_bytes = self._journal_bytes = 0.0
        self._is_disk_full = self._must_end = False
        self.root = f"{self._scratch}/root" if protection.kind == "mirror" else ""
        self.ticket: dict[str, Any] = {"folder": self.root + self._rules.folders[0]}
        """What a process needs in order to enter the view."""

    def _caches(self, request: ViewRequest, variables: Mapping[str, str]) -> list[str]:
        asked = {(kind, path) for kind, path in request.preparations}
        # A variable may point a cache at a folder that holds the user's work, too.
        own = [*map(os.path.realpath, request.folders), self._home]
        caches = [
            cache
            for cache in rules.download_caches(variables, self._home, self._protection.kind == "mirror")
            if ("private_cache", cache) not in asked and not any(rules.is_inside(folder, cache) for folder in own)
        ]
        for cache in [cache for cache in caches if ("make_cache", cache) in asked]:
            try:
                os.makedirs(cache, exist_ok=True)
            except OSError:
                caches.remove(cache)
        return caches

    def open(self, network_pid: int | None = None) -> None:
        """Build the view. `network_pid` is a process whose user namespace the arm's ranks will join."""
        self._scratch.mkdir(exist_ok=True)
        self._spare_bytes = guard.spare_bytes(str(self._scratch))
        Path(self._rules.journal).touch()
        _load_cuda_driver()
        entrance = self._watcher.enter_context(socket.socket(socket.AF_UNIX))
        entrance.bind(path := str(self._control / "watcher"))
        entrance.listen(socket.SOMAXCONN)
        self.ticket["entrance"] = path if self._protection.is_watched else None
        self._changed = self._open_mirror(entrance) if self.root else self._open_overlay(entrance, network_pid)
        self._ready_at = time.time()

    def _open_overlay(self, entrance: socket.socket, network_pid: int | None) -> _ListsChanges:
        keeper = subprocess.Popen(
            bare_python("from factorbench.protection import overlay_guard; overlay_guard.run_keeper()"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[entrance.fileno()],
            start_new_session=True,
        )
        self._stack.enter_context(keeper)
        self._stack.callback(keeper.kill)
        commands, replies = keeper.stdin, keeper.stdout
        assert commands is not None
        assert replies is not None

        def changed() -> list[str]:
            with contextlib.suppress(OSError, ValueError):
                os.write(commands.fileno(), b"report\n")
                if select.select([replies], [], [], _REPORT_SECONDS)[0]:
                    return list(json.loads(replies.readline()))
            return []

        settings = [self._rules, entrance.fileno(), network_pid, self._protection.is_watched]
        os.write(commands.fileno(), json.dumps(settings).encode() + b"\n")
        entrance.close()
        since = time.monotonic()
        while not select.select([replies], [], [], 0.2)[0]:
            waiting.waiting_for("private copies of files", since)
        line = replies.readline()
        if not line.startswith(b'{"root"'):
            output = (line + replies.read()).decode(errors="replace").strip()
            raise OSError(json.loads(output)["error"] if output.startswith('{"error"') else output[-300:])
        self.ticket |= {"keeper": keeper.pid, **json.loads(line)}
        return changed

    def _open_mirror(self, entrance: socket.socket) -> _ListsChanges:
        mirror = self._stack.enter_context(contextlib.closing(MirrorGuard(self._rules)))
        mirror.build()
        (self._control / "tmp").mkdir()
        self.ticket["writable"] = [str(self._scratch), *mirror.let_through, *OF_THE_KERNEL]
        # Many hosts let only an ancestor read a process's memory, so the watcher is a thread of this process.
        reader, writer = os.pipe()
        thread = threading.Thread(target=watching.serve, args=(entrance, reader, mirror.answer), daemon=True)
        thread.start()
        self._watcher.callback(os.close, reader)
        self._watcher.callback(thread.join)
        self._watcher.callback(os.write, writer, b".")
        self._stack.callback(os.close, writer)
        return mirror.changed

    def variables(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """Return the variables that lead a program into a mirror, and not to the real folders."""
        if not self.root:
            return {}
        caches = {name: value for name, value in inherited.items() if _NAMES_A_CACHE.fullmatch(name)}
        return {
            **{name: self.root + value for name, value in caches.items() if value.startswith("/")},
            "HOME": self.root + self._home,
            "PWD": self.ticket["folder"],
            # A socket's path must be short.
            **dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(self._control / "tmp")),
            MIRROR_VARIABLE: self.root,
        }

    def must_end(self) -> bool:
        """Return whether the launch has to end now, because it is filling the disk or has to start again."""
        self._is_disk_full = self._is_disk_full or shutil.disk_usage(self._scratch).free < self._spare_bytes
        with contextlib.suppress(OSError):
            if (size := os.path.getsize(self._rules.journal)) > self._journal_bytes:
                self._journal_bytes, events = size, rules.read_journal(self._rules.journal)
                self._must_end = any(event.kind not in ("copied", "readied", "refused") for event in events)
        return self._must_end or self._is_disk_full

    def close(self) -> ViewReport:
        """Throw away what the launch wrote. Its processes must have ended."""
        with self._stack:
            self._watcher.close()
            changed = list(self._changed())
            with contextlib.suppress(OSError):
                self.must_end()
            if not self._is_shared:
                # This comes before the overlays go, which would first write all of it to the disk.
                shutil.rmtree(self._scratch, ignore_errors=True)
        journal = rules.read_journal(self._rules.journal) if os.path.exists(self._rules.journal) else []
        parent = str(self._scratch.parents[1])
        return ViewReport(
            kind=self._protection.kind,
            scratch_parent=parent,
            is_on_same_disk=os.stat(parent).st_dev == os.stat(self._rules.folders[0]).st_dev,
            changed=changed,
            events=[event if event.started > self._ready_at else event._replace(seconds=0) for event in journal]
            + ([] if self._protection.is_watched else self._unwatched_copies(changed)),
            is_disk_full=self._is_disk_full,
            root=self.root,
        )

    def _unwatched_copies(self, changed: list[str]) -> list[Event]:
        """Ask that each large file that was changed be copied first, since nothing saw when the kernel copied it."""
        return [Event("copy_first", path) for path in changed if os.path.isfile(path) and os.path.getsize(path) >> 20]


def _load_cuda_driver() -> None:
    """Create CUDA's device files after a reboot. CUDA would do so through a setuid program, which a view forbids."""
    if not os.path.exists("/dev/nvidia-uvm") and (program := shutil.which("nvidia-modprobe")):
        subprocess.run([program, "-u", "-c=0"], capture_output=True)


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
