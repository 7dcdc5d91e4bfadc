"""What both kinds of view do when a program is about to change a file."""

import contextlib
import errno
import json
import os
import shutil
import stat
import subprocess
import time
from collections.abc import Iterator

from factorbench.protection import kernel
from factorbench.protection.rules import Event, Kind, Rules, holder, is_earlier_download, is_inside
from factorbench.protection.watching import Action

_SPARE_BYTES = 256 << 20
_SYNC_FROM_BYTES = 16 << 20


def files_below(top: str) -> Iterator[str]:
    return (os.path.join(folder, name) for folder, _, names in os.walk(top) for name in names)


def stored_bytes(path: str) -> int:
    """Return the space that a file or a folder takes on its disk."""
    return sum(512 * os.lstat(file).st_blocks for file in (path, *files_below(path)))


def spare_bytes(folder: str | int) -> int:
    """Return the space on a folder's disk that a launch must leave to other programs."""
    return min(_SPARE_BYTES, shutil.disk_usage(folder).free // 4)


def copy(source: str, target: str) -> None:
    """Copy a file or a folder with its times and modes. Holes stay holes, and blocks are shared where they can be."""
    status = os.lstat(source)
    if stat.S_ISREG(status.st_mode) and status.st_size < _SYNC_FROM_BYTES:
        shutil.copy2(source, target)
        return
    line = ["cp", "-a", "--reflink=auto", "-T", "--", source, target]
    if (done := subprocess.run(line, capture_output=True, text=True, errors="replace")).returncode:
        raise OSError(errno.EIO, done.stderr.strip())
    if stored_bytes(target) >= _SYNC_FROM_BYTES:
        # The kernel would otherwise write the copy out while a later step is being timed.
        subprocess.run(["sync", "-f", target], capture_output=True)


def beside(path: str) -> str:
    """Return an unused name in the folder of `path`."""
    return os.path.join(os.path.dirname(path), f".factorbench-{os.urandom(6).hex()}")


def replace_with_copy(path: str, original: str, is_emptied: bool) -> None:
    """Put a copy of `original` at `path` in one step. If the program is about to empty it, only its mode is copied."""
    private = beside(path)
    if is_emptied:
        os.close(os.open(private, os.O_CREAT, os.stat(original).st_mode))
    else:
        copy(original, private)
    os.rename(private, path)


def remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


class Guard:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.let_through = [*rules.writable, *filter(os.path.isdir, rules.caches)]
        self._journal = os.open(rules.journal, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._noted: set[Event] = set()
        self._scratch = os.open(rules.scratch, os.O_RDONLY)
        self._emptied: set[str] = set()

    def close(self) -> None:
        os.close(self._journal)
        os.close(self._scratch)

    def _note(self, event: Event) -> None:
        if event not in self._noted:
            self._noted.add(event)
            os.write(self._journal, json.dumps(event).encode() + b"\n")

    def refuse(self, path: str, kind: Kind = "refused") -> OSError:
        """Note why a change cannot be made, and return the error for the program."""
        if path in self.rules.prepared(kind):
            kind = "refused"
        # Python does without its bytecode.
        if "__pycache__" not in path:
            self._note(Event(kind, path))
        return OSError(errno.EACCES, "refused")

    def keeps_writable_folder(self, action: Action, path: str) -> bool:
        """Return whether a call removes a writable folder or makes it anew. It must stay, to remain writable."""
        if path in self.rules.writable and os.path.isdir(path):
            if action == "remove" and not os.listdir(path):
                self._emptied.add(path)
                return True
            if action == "create" and path in self._emptied:
                self._emptied.remove(path)
                return True
        return False

    def check_caches(self, action: Action, path: str) -> None:
        """Stop a launch that needs a cache that does not exist yet, or that would destroy an earlier download."""
        if holder(path, self.rules.writable):
            return
        if (cache := holder(path, self.rules.caches)) is None:
            for moved in self.rules.caches if action == "rename" else ():
                if moved in self.let_through and is_inside(moved, path):
                    raise self.refuse(moved, "private_cache")
        elif cache not in self.let_through:
            if action == "create":
                raise self.refuse(cache, "make_cache")
        elif action not in ("create", "attributes", "link", "replace"):
            at_risk = [path, *files_below(path)] if action == "rename" else [path]
            is_whole_cache = path == cache and action in ("remove", "rename")
            if is_whole_cache or any(is_earlier_download(file, self.rules.begun) for file in at_risk):
                raise self.refuse(cache, "private_cache")

    @contextlib.contextmanager
    def copying(self, path: str, size_bytes: int, kind: Kind = "copied") -> Iterator[None]:
        """Note the time of work that the program would not do without its view, and refuse what would not fit."""
        if size_bytes > shutil.disk_usage(self._scratch).free - spare_bytes(self._scratch):
            self._note(Event("too_large", path, size_bytes))
            raise OSError(errno.ENOSPC, "too large")
        started = time.time()
        yield
        self._note(Event(kind, path, size_bytes, started, time.time() - started))

    def move(self, source: str, target: str, flags: int, shown_as: str) -> None:
        """Rename as the kernel would without the view, by a copy where the view's own file systems refuse."""
        if target in self.rules.writable and os.path.isfile(target) and os.path.isfile(source) and not flags:
            # The view lets through this one file, and not another that takes its name.
            shutil.copyfile(source, target)
            return os.unlink(source)
        try:
            return kernel.rename(source, target, flags)
        except OSError as error:
            if error.errno not in (errno.EXDEV, errno.EOVERFLOW) or flags & kernel.EXCHANGE:
                raise
        with self.copying(shown_as, stored_bytes(source)):
            try:
                copy(source, moved := beside(target))
                kernel.rename(moved, target, flags)
            finally:
                remove(moved)
            return remove(source)
