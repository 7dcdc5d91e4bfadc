"""Builds a mirror of the files out of symbolic links, for hosts that forbid user namespaces.

The mirror of `/home/me/x` is `ROOT/home/me/x`. A folder begins as one link to the real folder, and is unfolded, into a
folder with a link for each entry, when something in it is about to change. Small folders are unfolded at the start.
"""

import contextlib
import os
import shutil
import stat
from collections.abc import Collection

from factorbench.protection import guard, kernel
from factorbench.protection.rules import OF_THE_KERNEL, holder

_MARK = "/."
"""The start of the target of each of our links. It tells them from the user's own."""
_MAX_FOLDER_ENTRIES, _MAX_ENTRIES = 600, 1500
"""The most entries that are unfolded at the start below one folder, and below all of them."""
_SCRIPT_SUFFIXES, _MAX_SCRIPT_BYTES, _LINKS_PER_SCRIPT = (".py", ".sh"), 1 << 20, 4
_MAX_SMALL_FILE_BYTES, _MAX_SMALL_FILES = 32 << 10, 400
"""The other files that are copied, so that git and a script that resolves its settings' path find plain files."""


def real_path_of(link: str) -> str | None:
    """Return the real path for which one of our links stands, and None for any other file."""
    try:
        target = os.readlink(link)
    except OSError:
        return None
    return target.removeprefix(_MARK) if target.startswith(f"{_MARK}/") else None


class Mirror:
    def __init__(self, root: str = "", kept_as_links: Collection[str] = (), hidden: str = "") -> None:
        self.root, self._kept_as_links, self._hidden = root, [*kept_as_links, *OF_THE_KERNEL], hidden
        self._small_files_left = _MAX_SMALL_FILES

    def may_unfold(self, real: str) -> bool:
        return os.path.isdir(real) and holder(real, self._kept_as_links) is None

    def link(self, real: str, path: str) -> None:
        """Put a folder or a file at `path`: unfolded if it is a small folder, and otherwise as one link."""
        os.symlink(_MARK + real, path)
        if self.may_unfold(real) and not is_large(real):
            self.unfold(path, wholly=True)

    def open_way_to(self, real: str, with_small_folders: bool = False) -> None:
        """Unfold a folder and all that lie above it."""
        if not os.path.lexists(self.root):
            os.mkdir(self.root)
            self._fill("/", self.root, is_on_the_way=True)
        parts = [part for part in real.split("/") if part]
        for depth in range(1, len(parts) + 1):
            step = "/" + "/".join(parts[:depth])
            if not os.path.lexists(self.root + step):
                # Its parent cannot be listed.
                os.symlink(_MARK + step, self.root + step)
            if not self.may_unfold(step):
                return
            self.unfold(self.root + step, is_on_the_way=step != real)
        if with_small_folders:
            self._unfold_small_folders(self.root + real)

    def _unfold_small_folders(self, folder: str) -> None:
        links = [(entry.path, real_path_of(entry.path)) for entry in os.scandir(folder) if entry.is_dir()]
        weights = [
            (_weight(real, _MAX_FOLDER_ENTRIES), link)
            for link, real in links[:_MAX_FOLDER_ENTRIES]
            if real and self.may_unfold(real) and not belongs_to_a_tool(real)
        ]
        left = _MAX_ENTRIES
        for weight, link in sorted(weights):
            if weight <= min(left, _MAX_FOLDER_ENTRIES):
                left -= weight
                self.unfold(link, wholly=True)

    def unfold(self, link: str, wholly: bool = False, is_on_the_way: bool = False) -> None:
        """Replace our link to a folder with a folder of links. A program that reads there sees no gap."""
        if (real := real_path_of(link)) is None:
            return
        os.mkdir(folder := guard.beside(link))
        self._fill(real, folder, wholly, is_on_the_way)
        # Another node may have unfolded it meanwhile.
        if real_path_of(link) is not None:
            try:
                kernel.rename(folder, link, kernel.EXCHANGE)
            except OSError:
                os.unlink(link)
                os.rename(folder, link)
        guard.remove(folder)

    def _fill(self, real: str, folder: str, wholly: bool = False, is_on_the_way: bool = False) -> None:
        with contextlib.suppress(PermissionError), os.scandir(real) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    if entry.path != self._hidden:
                        self._add(entry, os.path.join(folder, entry.name), wholly, is_on_the_way)
        status = os.stat(real)
        os.chmod(folder, stat.S_IMODE(status.st_mode) | stat.S_IRWXU)
        os.utime(folder, ns=(status.st_atime_ns, status.st_mtime_ns))

    def _add(self, entry: os.DirEntry[str], path: str, wholly: bool, is_on_the_way: bool) -> None:
        if entry.is_symlink():
            target = os.readlink(entry.path)
            if target.startswith("/") and not target.startswith(f"{_MARK}/"):
                target = self.root + target
            # Without a root, this is a part of a mirror, and a relative link may lead out of it.
            os.symlink(target if self.root or target.startswith("/") else _MARK + entry.path, path)
        elif is_on_the_way:
            os.symlink(_MARK + entry.path, path)
        elif wholly and entry.is_dir() and self.may_unfold(entry.path) and not belongs_to_a_tool(entry.path):
            os.mkdir(path)
            self._fill(entry.path, path, wholly)
        elif holder(entry.path, self._kept_as_links) is None and self._is_to_be_copied(entry):
            # A script finds its project by resolving its own path, which a link would lead out of the mirror.
            shutil.copy2(entry.path, path)
        else:
            os.symlink(_MARK + entry.path, path)
            # `ls -t` sorts by the time of the link.
            status = entry.stat()
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)

    def _is_to_be_copied(self, entry: os.DirEntry[str]) -> bool:
        if not entry.is_file() or entry.stat().st_size > _MAX_SCRIPT_BYTES or not os.access(entry.path, os.R_OK):
            return False
        # git takes no folder for a repository whose HEAD is a link.
        if entry.name.endswith(_SCRIPT_SUFFIXES) or entry.name == "HEAD":
            return True
        is_small = entry.stat().st_size <= _MAX_SMALL_FILE_BYTES
        self._small_files_left -= is_small
        return is_small and self._small_files_left >= 0


def belongs_to_a_tool(folder: str) -> bool:
    return os.path.basename(folder) in (".git", "__pycache__") or os.path.exists(f"{folder}/pyvenv.cfg")


def is_large(folder: str) -> bool:
    return _weight(folder, _MAX_FOLDER_ENTRIES) > _MAX_FOLDER_ENTRIES


def _weight(folder: str, limit: int) -> int:
    """Return the work of unfolding all that lies below a folder, in links. The count stops once it is past `limit`."""
    weight, left = 1, [folder]
    while left:
        with contextlib.suppress(OSError), os.scandir(left.pop()) as entries:
            for entry in entries:
                is_folder = entry.is_dir(follow_symlinks=False)
                weight += _LINKS_PER_SCRIPT if is_folder or entry.name.endswith(_SCRIPT_SUFFIXES) else 1
                if weight > limit:
                    return weight
                if is_folder and entry.name not in (".git", "__pycache__"):
                    left.append(entry.path)
    return weight
