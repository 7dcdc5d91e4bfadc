"""The calls to Linux that Python's `os` module lacks: namespaces, mounts and Landlock."""

import contextlib
import ctypes
import os
import re
import struct
from collections.abc import Iterable
from typing import NamedTuple

NEW_MOUNTS, NEW_USER = 0x20000, 0x10000000
READ_ONLY, REMOUNT, BIND, MOVE, RECURSIVE, PRIVATE, SLAVE = 0x1, 0x20, 0x1000, 0x2000, 0x4000, 0x40000, 0x80000
EXCHANGE = 2
AT_WORKING_FOLDER = -100
_PR_SET_NO_NEW_PRIVS = 38
_LANDLOCK_CREATE, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT = 444, 445, 446
_WRITE_FILE, _CHANGE_ENTRIES, _MOVE_ACROSS_FOLDERS, _TRUNCATE = 0x2, 0x1FF0, 0x2000, 0x4000
_libc = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: object) -> int:
    """Call a function of the C library, and raise `OSError` if it fails."""
    converted = [
        os.fsencode(value) if isinstance(value, str) else ctypes.c_long(value) if isinstance(value, int) else value
        for value in arguments
    ]
    if (result := int(getattr(_libc, name)(*converted))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def mount(source: str, target: str, flags: int = 0, kind: str | None = None, options: str | None = None) -> None:
    call("mount", source, target, kind, flags, options)


def make_read_only(target: str) -> None:
    # A user namespace may not clear nosuid, nodev or noexec, and their bits are the same in both calls.
    mount("none", target, REMOUNT | BIND | READ_ONLY | os.statvfs(target).f_flag & 0xE)


def rename(source: str, target: str, flags: int = 0) -> None:
    if flags:
        call("renameat2", AT_WORKING_FOLDER, source, AT_WORKING_FOLDER, target, flags)
    else:
        os.rename(source, target)


def join(pid: int, namespace: str) -> None:
    """Enter a namespace of another process, unless this one is in it already. This one must have a single thread."""
    if os.readlink(path := f"/proc/{pid}/ns/{namespace}") != os.readlink(f"/proc/self/ns/{namespace}"):
        with open(path) as file:
            call("setns", file.fileno(), 0)


class Mount(NamedTuple):
    kind: str
    is_read_only: bool


def mounts() -> dict[str, Mount]:
    """Return the file system that is mounted at each path."""
    found = {}
    with open("/proc/self/mountinfo", errors="surrogateescape") as lines:
        for fields in (line.split(" ") for line in lines):
            path = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), fields[4])
            found[path] = Mount(fields[fields.index("-", 6) + 1], fields[5].startswith("ro"))
    return found


def allow_writes_only_to(paths: Iterable[str]) -> None:
    """Have Landlock refuse every other write by this thread, and by all that it starts."""
    version = call("syscall", _LANDLOCK_CREATE, None, 0, 1)
    of_files = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    of_folders = of_files | _CHANGE_ENTRIES | (_MOVE_ACROSS_FOLDERS if version >= 2 else 0)
    with contextlib.ExitStack() as stack:
        rules = call("syscall", _LANDLOCK_CREATE, struct.pack("Q", of_folders), 8, 0)
        stack.callback(os.close, rules)
        for path in filter(os.path.exists, paths):
            stack.callback(os.close, descriptor := os.open(path, os.O_PATH))
            rule = struct.pack("=Qi", of_folders if os.path.isdir(path) else of_files, descriptor)
            call("syscall", _LANDLOCK_ADD_RULE, rules, 1, rule, 0)
        call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        call("syscall", _LANDLOCK_RESTRICT, rules, 0)
