"""Replaces the mirror's links with private copies just before a program changes them, and notes what is refused.

It is Landlock that keeps writes off the real files. Only changes of modes, times and owners depend on this guard.
"""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from factorbench.protection import guard
from factorbench.protection.mirror import Mirror, real_path_of
from factorbench.protection.rules import OF_THE_KERNEL, SHARED_MEMORY, Kind, Rules, holder, is_inside, shared_segments
from factorbench.protection.watching import Action, Call

_MAX_LINKS = 40


class MirrorGuard(guard.Guard):
    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        self.root = f"{rules.scratch}/root"
        self._mirror = Mirror(self.root, self.let_through, rules.hidden)
        self._changed: set[str] = set()
        self._partly_unfolded: set[str] = set()
        """The folders that were unfolded for a change, and whose own folders are still links."""
        self._segments: set[str] = set()
        """What the launch has made in /dev/shm."""

    def build(self) -> None:
        """Build the mirror, unless another node of the same arm has."""
        if os.path.exists(self.root):
            return
        for folder in self.rules.folders:
            self._mirror.open_way_to(folder, with_small_folders=True)
        self._mirror.open_way_to(self.rules.home)
        for path in self.rules.prepared("ready_folder"):
            self._walk(self.root + path, "enter", follows_link=True)
        for path in self.rules.prepared("ready_tree"):
            self._unfold_wholly(self._walk(self.root + path, "enter", follows_link=True))
        for path in filter(os.path.exists, self.rules.prepared("copy_first")):
            self._make_private(mirrored := self._walk(self.root + path, "enter", follows_link=True))
            self._unfold_wholly(mirrored)
            for file in guard.files_below(mirrored) if is_inside(mirrored, self.root) else ():
                self._make_private(file)

    def _unfold_wholly(self, top: str) -> None:
        for folder, names, _ in os.walk(top) if is_inside(top, self.root) else ():
            self._partly_unfolded.discard(folder)
            for path in (os.path.join(folder, name) for name in names):
                if (real := real_path_of(path)) and self._mirror.may_unfold(real):
                    self._mirror.unfold(path, wholly=True)

    def answer(self, call: Call) -> int | None:
        if call.action == "ask":
            return None
        if call.action == "list":
            self._before_listing(call)
            return None
        path = self._walk(call.path, call.action, call.follows_link)
        if call.action == "enter":
            return None
        if (real := path.removeprefix(self.root)) in self.rules.writable and not os.path.lexists(path):
            # The program has removed the link to a writable path, and a new file of that name would be private.
            if call.action in ("create", "write", "overwrite"):
                self._mirror.link(real, path)
                return 0 if os.path.isdir(real) else None
        elif (path == real or call.action == "create") and self.keeps_writable_folder(call.action, real):
            return 0
        self._prepare(call.action, path)
        if not call.target:
            return None
        self._prepare("replace", target := self._walk(call.target, "replace", follows_link=False))
        if call.action == "link":
            self._make_private(path)
            return None
        if not is_inside(target, self.root):
            self._make_private(path)
        # Before Linux 5.19, Landlock refuses every move to another folder.
        self.move(path, target, call.flags, path.removeprefix(self.root))
        return 0

    def _walk(self, path: str, action: Action, follows_link: bool) -> str:
        """Resolve a path as the kernel will, and unfold each folder on the way. Our link to a file is not followed."""
        done, left, links = "/", path.split("/")[::-1], 0
        while left:
            if (name := left.pop()) in ("", ".", ".."):
                done = os.path.dirname(done) if name == ".." else done
                continue
            step, is_last = os.path.join(done, name), not any(left)
            real = real_path_of(step) if is_inside(step, self.root) else None
            if real and holder(real, self.let_through) and (not is_last or follows_link or action == "replace"):
                done = real
            elif not os.path.islink(step) or (is_last and not follows_link and not (real and action == "attributes")):
                done = step
            elif real and not os.path.islink(real) and not holder(real, OF_THE_KERNEL):
                if os.path.isdir(real):
                    if "__pycache__" in path:
                        raise self.refuse(path)
                    self._unfold(step, real)
                done = step
            elif (links := links + 1) > _MAX_LINKS:
                raise OSError(errno.ELOOP, "too many links")
            else:
                target = os.readlink(step)
                done = "/" if target.startswith("/") else done
                left += target.split("/")[::-1]
        return done

    def _unfold(self, link: str, real: str) -> None:
        with self.copying(real, 0, "readied"):
            self._mirror.unfold(link)
        self._partly_unfolded.add(link)

    def _before_listing(self, call: Call) -> None:
        """Unfold a folder's folders, since a program that walks a tree does not follow links."""
        if self._partly_unfolded and (folder := os.path.realpath(call.path)) in self._partly_unfolded:
            self._partly_unfolded.remove(folder)
            for entry in list(os.scandir(folder)):
                if (real := real_path_of(entry.path)) and self._mirror.may_unfold(real):
                    self._unfold(entry.path, real)

    def _prepare(self, action: Action, path: str) -> None:
        exists = os.path.lexists(path)
        if (action == "create" and exists) or path.startswith("/proc/"):
            return
        if not exists and action in ("remove", "attributes", "rename", "link"):
            raise OSError(errno.ENOENT, "no such file")
        self.check_caches(action, path.removeprefix(self.root))
        if is_inside(path, self.root):
            self._changed.add(path.removeprefix(self.root))
            if action in ("write", "overwrite", "attributes"):
                self._make_private(path, is_emptied=action == "overwrite")
        elif holder(path, self.let_through):
            return
        elif path.startswith(f"{SHARED_MEMORY}/"):
            self._check_shared_memory(action, path)
        elif not holder(path, OF_THE_KERNEL):
            folder = os.path.dirname(path)
            if not os.path.isdir(folder):
                raise OSError(errno.ENOENT, "no such folder")
            written = path if exists and action in ("write", "overwrite") else folder
            if action != "attributes" and not os.access(written, os.W_OK):
                raise OSError(errno.EACCES, "not the user's")
            raise self._refuse_outside(path)

    def _refuse_outside(self, real: str) -> OSError:
        """Refuse a change of a real file. If the program may have resolved one of our links, ask to replace that."""
        if (top := holder(real, self.rules.folders)) is not None:
            for path in (str(path) for path in (Path(real), *Path(real).parents) if is_inside(str(path), top)):
                if real_path_of(self.root + path) and os.path.realpath(self.root + path) == path:
                    kind: Kind = "ready_tree" if os.path.isdir(path) else "copy_first"
                    if path not in self.rules.prepared(kind):
                        return self.refuse(path, kind)
        return self.refuse(real)

    def _check_shared_memory(self, action: Action, path: str) -> None:
        segment = "/".join(path.split("/")[:4])
        if not os.path.lexists(segment):
            self._segments.add(segment)
        elif segment not in self._segments and not (action == "write" and path in shared_segments()):
            raise self.refuse(path)
        elif action == "remove" and path == segment and not os.path.isdir(path):
            self._segments.discard(segment)

    def _make_private(self, path: str, is_emptied: bool = False) -> None:
        real = real_path_of(path) if is_inside(path, self.root) else None
        if real is None or not os.path.isfile(real):
            return
        with contextlib.nullcontext() if is_emptied else self.copying(real, guard.stored_bytes(real)):
            guard.replace_with_copy(path, real, is_emptied)

    def changed(self) -> Iterator[str]:
        """Yield each path that the launch wrote or removed. A new folder stands for all that it holds."""
        for path in self._changed:
            if os.path.isdir(os.path.dirname(path)) and (os.path.lexists(path) or os.path.lexists(self.root + path)):
                yield path

    def close(self) -> None:
        for segment in self._segments:
            with contextlib.suppress(OSError):
                guard.remove(segment)
        super().close()
