"""What a view lets through to the real files, and the journal in which it notes what happened."""

import contextlib
import json
import os
import re
import stat
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

SHARED_MEMORY = "/dev/shm"
OF_THE_KERNEL = ("/proc", "/sys", "/dev")
Preparation = Literal["copy_first", "ready_folder", "ready_tree", "make_cache", "private_cache"]
"""Something that can be done only before a launch. A launch that turns out to need one has to start again.

To ready a folder is to let a program change its entries. To ready a tree is to do so for the folders below it too.
"""
Kind = Literal["copied", "readied", "refused", "too_large", Preparation]


class Rules(NamedTuple):
    """The settings of one view. Every path is absolute and has no symbolic link in it."""

    folders: list[str]
    """The working folder, and any other in which the program's own code lies."""
    home: str
    named: list[str]
    """The folders that the command names, which may hold its data."""
    writable: list[str]
    caches: list[str]
    """The download caches, whether or not they exist. They are writable too, as long as nothing in them is lost."""
    preparations: list[tuple[Preparation, str]]
    scratch: str
    """The folder that holds what the launch writes."""
    hidden: str
    """The folder that holds every view's scratch folder."""
    journal: str
    begun: float
    """The Unix time at which the run began."""

    def prepared(self, kind: Kind) -> list[str]:
        return sorted(path for other, path in self.preparations if other == kind)


class Event(NamedTuple):
    """One line of the journal, which holds it as a JSON list."""

    kind: Kind
    path: str
    size_bytes: int = 0
    started: float = 0
    seconds: float = 0


def read_journal(path: str) -> list[Event]:
    with open(path) as lines:
        return [Event(*json.loads(line)) for line in lines if line.endswith("\n")]


def is_inside(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def holder(path: str, folders: Iterable[str]) -> str | None:
    """Return the deepest of `folders` that is `path` or holds it."""
    return max((folder for folder in folders if is_inside(path, folder)), key=len, default=None)


def download_caches(variables: Mapping[str, str], home: str, is_mirror: bool) -> list[str]:
    """Return the folders into which Hugging Face's libraries, torch's hub, Keras, uv and pip download."""

    def chosen(*names: str, default: str) -> str:
        return next((os.path.expanduser(variables[name]) for name in names if variables.get(name)), default)

    caches = chosen("XDG_CACHE_HOME", default=f"{home}/.cache")
    hugging_face, keras = (
        chosen("HF_HOME", default=f"{caches}/huggingface"),
        chosen("KERAS_HOME", default=f"{home}/.keras"),
    )
    folders = [
        chosen("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", default=f"{hugging_face}/hub"),
        chosen("TRANSFORMERS_CACHE", default=f"{hugging_face}/transformers"),
        chosen("HF_XET_CACHE", default=f"{hugging_face}/xet"),
        chosen("HF_ASSETS_CACHE", default=f"{hugging_face}/assets"),
        chosen("TORCH_HOME", default=f"{caches}/torch") + "/hub",
        f"{keras}/datasets",
        f"{keras}/models",
        chosen("UV_CACHE_DIR", default=f"{caches}/uv"),
        chosen("PIP_CACHE_DIR", default=f"{caches}/pip"),
    ]
    # A prepared data set is named after its files' paths, which differ in each mirror, so each launch would add one.
    if not is_mirror:
        folders.append(chosen("HF_DATASETS_CACHE", default=f"{hugging_face}/datasets"))
    return [os.path.realpath(folder) for folder in folders]


def is_earlier_download(path: str, begun: float) -> bool:
    """Return whether a file in a cache was there before the run, and is not one that its library updates."""
    if re.search(r"/refs/|\.(lock|incomplete|partial)$|/\.tmp|/trusted_list$", path) or not os.path.lexists(path):
        return False
    status = os.lstat(path)
    return status.st_mtime < begun and status.st_size > 0 and not stat.S_ISDIR(status.st_mode)


def shared_segments() -> set[str]:
    """Return the files in /dev/shm that a running program has mapped, and so shares with whoever opens them."""
    found: set[str] = set()
    with contextlib.suppress(OSError):
        for pid in filter(str.isdecimal, os.listdir("/proc")) if os.listdir(SHARED_MEMORY) else ():
            with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", errors="surrogateescape") as maps:
                text = maps.read()
                found.update(re.findall(r" rw-s .* (/dev/shm/[^/\n]+)$", text, re.M) if SHARED_MEMORY in text else ())
    return set(filter(os.path.isfile, found))
