"""Steps in where an overlay would not behave like the file system under it, and lists what a launch wrote there."""

import contextlib
import json
import os
import socket
import stat
import sys
from collections.abc import Iterator

from factorbench.protection import guard, kernel, overlay, watching
from factorbench.protection.rules import SHARED_MEMORY, Rules, is_inside
from factorbench.protection.watching import Action, Call


class OverlayGuard(guard.Guard):
    """It runs inside the view, and reaches the real files through a descriptor of the real root folder."""

    def __init__(self, rules: Rules, maps_every_id: bool, is_watched: bool) -> None:
        super().__init__(rules)
        self._maps_every_id = maps_every_id
        self._real = f"/proc/{os.getpid()}/fd/{os.open('/', os.O_PATH)}"
        builder = overlay.Builder(rules, self, maps_every_id, is_watched)
        builder.build()
        self._places = builder.places
        self._made = {path: self._identity(path) for path in builder.made}

    def answer(self, call: Call) -> int | None:
        if call.path.startswith(f"{SHARED_MEMORY}/") and call.action in ("create", "remove"):
            # A data loader does this for every batch.
            return None
        path = _resolved(call.path, call.follows_link)
        if self.keeps_writable_folder(call.action, path):
            return 0
        self._uncover(path, with_all_below=call.action == "rename")
        if call.action == "ask":
            return None
        if not call.target:
            self._prepare(call.action, path)
            return None
        if not os.path.lexists(path):
            return None
        self._prepare(call.action, path)
        self._uncover(target := _resolved(call.target, follows_link=False))
        self._prepare("replace", target)
        is_simple = self._mounted_at(path) == self._mounted_at(target) and not os.path.isdir(path)
        if call.action == "link" or is_simple or self._real_device(path) != self._real_device(target):
            return None
        self.move(path, target, call.flags, path)
        return 0

    def _uncover(self, path: str, with_all_below: bool = False) -> None:
        """Take the read-only mount off a folder of data that is about to change, so that the overlay shows."""
        tops = [top for top in self._places if is_inside(top, path)] if with_all_below else []
        for top in {self._mounted_at(path), *tops}:
            if self._places[top].kind == "until_changed":
                if "__pycache__" in path:
                    raise self.refuse(path)
                try:
                    with self.copying(top, 0, "readied"):
                        kernel.call("umount2", top, 0)
                except OSError:
                    # The program has something open there, which would stay read-only.
                    raise self.refuse(top, "ready_folder") from None
                del self._places[top]

    def _mounted_at(self, path: str) -> str:
        while path not in self._places:
            path = os.path.dirname(path)
        return path

    def _real_device(self, path: str) -> int:
        while not os.path.lexists(self._real + path):
            path = os.path.dirname(path)
        return os.lstat(self._real + path).st_dev

    def _upper(self, path: str) -> str:
        top = self._mounted_at(path)
        return f"{self._real}{self._places[top].upper}/{path.removeprefix(top).lstrip('/')}"

    def _prepare(self, action: Action, path: str) -> None:
        self.check_caches(action, path)
        top = self._mounted_at(path)
        place, exists = self._places[top], os.path.lexists(path)
        is_in_vain = exists if action == "create" else not exists and action in ("remove", "attributes")
        if place.kind == "real" or is_in_vain or not os.path.isdir(os.path.dirname(path)):
            return
        if place.kind == "automatic":
            raise self.refuse(os.path.dirname(path), "ready_tree")
        if path == top and action in ("remove", "rename", "replace") and not self._is_real_mount(path):
            raise self.refuse(path, "copy_first")
        if place.kind == "read_only":
            if os.access(self._real + (path if exists else os.path.dirname(path)), os.W_OK):
                raise self.refuse(path, "copy_first" if path == top and os.path.isfile(path) else "refused")
        elif place.kind == "overlay" and not os.path.lexists(self._upper(path)):
            self._check_folders(path)
            if action not in ("remove", "replace") and os.path.isfile(path) and not os.path.islink(path):
                self._copy_up(path, is_emptied=action == "overwrite")

    def _is_real_mount(self, path: str) -> bool:
        return self._real_device(path) != self._real_device(os.path.dirname(path))

    def _check_folders(self, path: str) -> None:
        """Ask for a new launch if the overlay cannot make the upper folders of a path that the user may change."""
        folder = os.path.dirname(path)
        if self._maps_every_id or not (os.access(folder, os.W_OK) or os.access(path, os.W_OK)):
            return
        ancestor = path if os.path.isdir(path) and not os.path.islink(path) else folder
        while not os.path.lexists(self._upper(ancestor)):
            if overlay.is_foreign(ancestor):
                raise self.refuse(folder, "ready_tree")
            ancestor = os.path.dirname(ancestor)

    def _copy_up(self, path: str, is_emptied: bool) -> None:
        """Make the copy that the kernel is about to make, in order to know its time."""
        is_foreign = not self._maps_every_id and overlay.is_foreign(path)
        if is_emptied and not is_foreign:
            return
        with self.copying(path, 0 if is_emptied else guard.stored_bytes(path)):
            if not is_foreign:
                os.chmod(path, stat.S_IMODE(os.stat(path).st_mode))
            elif os.access(path, os.W_OK if is_emptied else os.R_OK):
                guard.replace_with_copy(path, path, is_emptied)

    def _identity(self, path: str) -> tuple[int, int] | None:
        """Return what tells a file that was put into the view before the launch from one that the launch changed."""
        if not os.path.lexists(path):
            return None
        status = os.lstat(path)
        return (0, 0) if stat.S_ISDIR(status.st_mode) else (status.st_ino, status.st_mtime_ns)

    def changed(self) -> Iterator[str]:
        """Yield each path that the launch wrote or removed. A new folder stands for all that it holds."""
        for top, place in self._places.items():
            if place.upper and top != SHARED_MEMORY:
                yield from self._changed_below(top, self._real + place.upper)
            if place.kind == "rebuilt":
                yield from (path for path in self._made if os.path.dirname(path) == top and not os.path.lexists(path))

    def _changed_below(self, folder: str, upper: str) -> Iterator[str]:
        for entry in os.scandir(upper):
            path = os.path.join(folder, entry.name)
            if path in self._places or path == self.rules.hidden:
                continue
            if entry.is_dir(follow_symlinks=False) and os.path.isdir(self._real + path):
                if os.access(entry.path, os.R_OK | os.X_OK):
                    yield from self._changed_below(path, entry.path)
            elif path not in self._made or self._made[path] != self._identity(path):
                yield path


def _resolved(path: str, follows_link: bool) -> str:
    folder, name = os.path.split(path.rstrip("/") or "/")
    if name in (".", "..") or (follows_link and os.path.islink(path)):
        return os.path.realpath(path)
    try:
        # One call to the kernel resolves the whole folder, where `realpath` makes one for each of its parts.
        descriptor = os.open(folder, os.O_PATH)
    except OSError:
        return os.path.realpath(path)
    try:
        return os.path.join(os.readlink(f"/proc/self/fd/{descriptor}"), name)
    finally:
        os.close(descriptor)


def run_keeper() -> None:
    """Be the process that keeps one view of overlays alive, and watches the programs in it.

    It prints one line of JSON when the view is ready. At the next line of its input it prints what was changed, and it
    exits once that input closes.
    """
    fields, entrance, network_pid, is_watched = json.loads(sys.stdin.readline())
    rules = Rules(*fields)
    os.umask(0)
    for path in (*rules.folders, rules.home, *rules.prepared("ready_tree")):
        # This mounts a file system that is mounted on demand, in time for it to get an overlay.
        os.path.exists(f"{path}/.")
    try:
        if network_pid is not None:
            kernel.join(network_pid, "user")
        view = OverlayGuard(rules, overlay.enter_namespaces(), is_watched)
    except OSError as error:
        print(json.dumps({"error": f"{error.strerror}: {error.filename}" if error.filename else error.strerror}))
        return
    print(json.dumps({"root": os.stat("/")[1:3]}), flush=True)
    watching.serve(socket.socket(fileno=entrance), sys.stdin.fileno(), view.answer)
    changed: list[str] = []
    with contextlib.suppress(OSError):
        changed.extend(view.changed())
    with contextlib.suppress(BrokenPipeError):
        print(json.dumps(changed), flush=True)
    sys.stdin.read()
    os._exit(0)
