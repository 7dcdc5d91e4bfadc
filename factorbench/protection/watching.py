"""Holds a program just before each system call that changes a file, so that its view can be made ready for the change.

This is seccomp's user notification. A call that only reads a file is decided inside the kernel and is never held.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import select
import socket
import struct
import sys
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from factorbench.protection import kernel

Action = Literal[
    "write", "overwrite", "attributes", "create", "remove", "rename", "replace", "link", "enter", "list", "ask"
]
"""What happens to a path. `replace` is for the new name of a `rename`, and `ask` asks whether it may be written."""


class Call(NamedTuple):
    """A system call that is being held."""

    action: Action
    path: str
    """An absolute path, with its symbolic links unresolved."""
    follows_link: bool
    target: str = ""
    """The new name, for `rename` and `link`."""
    flags: int = 0


Answer = Callable[[Call], int | None]
"""Returns None to let the kernel carry out a call, or else the call's result: 0 or an error number."""

# Each row has the numbers on x86-64 and on ARM64, the action, and a letter for each argument: a folder's or a file's
# (d)escriptor, a (p)ath whose last link is followed, a (n)ame whose link is not, the flags of (o)pen, of an (a)t call
# or of a (r)ename, the structure that tells openat2 (h)ow to open, and a mode that may ask about (w)riting.
_CALLS: tuple[tuple[int, int | None, Action, str], ...] = (
    (257, 56, "write", "dpo"),
    (2, None, "write", "po"),
    (437, 437, "write", "dph"),
    (85, None, "overwrite", "p"),
    (76, 45, "write", "p"),
    (83, None, "create", "n"),
    (258, 34, "create", "dn"),
    (133, None, "create", "n"),
    (259, 33, "create", "dn"),
    (88, None, "create", "-n"),
    (266, 36, "create", "-dn"),
    (86, None, "link", "nn"),
    (265, 37, "link", "dndn"),
    (87, None, "remove", "n"),
    (84, None, "remove", "n"),
    (263, 35, "remove", "dn"),
    (82, None, "rename", "nn"),
    (264, 38, "rename", "dndn"),
    (316, 276, "rename", "dndnr"),
    (90, None, "attributes", "p"),
    (91, 52, "attributes", "d"),
    (268, 53, "attributes", "dp"),
    (452, 452, "attributes", "dp-a"),
    (92, None, "attributes", "p"),
    (93, 55, "attributes", "d"),
    (94, None, "attributes", "n"),
    (260, 54, "attributes", "dp--a"),
    (132, None, "attributes", "p"),
    (235, None, "attributes", "p"),
    (261, None, "attributes", "dp"),
    (280, 88, "attributes", "dp-a"),
    (188, 5, "attributes", "p"),
    (189, 6, "attributes", "n"),
    (190, 7, "attributes", "d"),
    (197, 14, "attributes", "p"),
    (198, 15, "attributes", "n"),
    (199, 16, "attributes", "d"),
    (463, 463, "attributes", "dpa"),
    (466, 466, "attributes", "dpa"),
    (80, 49, "enter", "p"),
    (21, None, "ask", "pw"),
    (269, 48, "ask", "dpw"),
    (439, 439, "ask", "dpw"),
)
_MACHINES = {"x86_64": (0, 0xC000003E, 317), "aarch64": (1, 0xC00000B7, 277)}
"""For each processor, its column in `_CALLS`, its code in seccomp, and the number of the `seccomp` call."""
_COLUMN, _ARCHITECTURE, _SECCOMP = _MACHINES.get(os.uname().machine if sys.platform == "linux" else "", (0, 0, 0))
_BY_NUMBER = {number: row[2:] for row in _CALLS if isinstance(number := row[:2][_COLUMN], int)}
_CHANGING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _HOLD = 0x7FFF0000, 0x7FC00000
_KEEP_SPECULATION, _NEW_LISTENER, _IGNORE_SIGNALS_ONCE_RECEIVED = 0x4, 0x8, 0x20
_RECEIVE, _SEND, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
_DO_NOT_FOLLOW, _MAX_PATH_BYTES = 0x100, 4096


def _filter(with_listings: bool) -> bytes:
    def step(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
        return struct.pack("HBBI", code, skip_if_true, skip_if_false, value)

    allow, hold = step(_RETURN, _ALLOW), step(_RETURN, _HOLD)
    open_flags = _CHANGING_FLAGS | (os.O_DIRECTORY if with_listings else 0)
    steps = [step(_LOAD, 4), step(_IF_EQUAL, _ARCHITECTURE, 1), allow, step(_LOAD, 0)]
    for number, (action, arguments) in _BY_NUMBER.items():
        if bits := {"o": open_flags, "w": os.W_OK}.get(arguments[-1]):
            flags = step(_LOAD, 16 + 8 * (len(arguments) - 1))
            steps += [step(_IF_EQUAL, number, 0, 4), flags, step(_IF_ANY_BIT, bits, 0, 1), hold, allow]
        elif with_listings or action != "enter":
            steps += [step(_IF_EQUAL, number, 0, 1), hold]
    return b"".join([*steps, allow])


def be_watched(watcher: socket.socket, with_listings: bool) -> None:
    """Have this process and all that it starts held for the watcher at the other end of this socket."""
    if not _SECCOMP:
        raise OSError(errno.ENOSYS, f"its system calls are not known on {os.uname().machine}")
    steps = ctypes.create_string_buffer(code := _filter(with_listings))
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(steps))
    # Without the first flag, an older kernel would turn on a mitigation that slows the program down.
    flags = _KEEP_SPECULATION | _NEW_LISTENER
    try:
        listener = kernel.call("syscall", _SECCOMP, 1, flags | _IGNORE_SIGNALS_ONCE_RECEIVED, program)
    except OSError:
        listener = kernel.call("syscall", _SECCOMP, 1, flags, program)
    socket.send_fds(watcher, [b"."], [listener])
    os.close(listener)


def serve(entrance: socket.socket, stop: int, answer: Answer) -> None:
    """Answer for every process that connects to `entrance`, until the descriptor `stop` can be read."""
    poll, listeners = select.poll(), set[int]()
    for descriptor in (entrance.fileno(), stop):
        poll.register(descriptor, select.POLLIN)
    try:
        while stop not in (ready := dict(poll.poll())):
            for descriptor, events in ready.items():
                if descriptor not in listeners:
                    for listener in _admit(entrance):
                        listeners.add(listener)
                        poll.register(listener, select.POLLIN)
                elif events & select.POLLIN:
                    # The process may have been killed, or interrupted by a signal.
                    with contextlib.suppress(FileNotFoundError):
                        _answer_one(descriptor, answer)
                elif events & select.POLLHUP:
                    poll.unregister(descriptor)
    finally:
        # From now on, every call that would be held fails.
        for listener in listeners:
            os.close(listener)


def _admit(entrance: socket.socket) -> list[int]:
    with entrance.accept()[0] as connection:
        listeners = socket.recv_fds(connection, 1, 1, socket.MSG_CMSG_CLOEXEC)[1]
    for listener in listeners:
        # Since Linux 6.6, the watcher can run at once on the core of the process that it holds.
        with contextlib.suppress(OSError):
            fcntl.ioctl(listener, _SET_FLAGS, 1)
    return listeners


def _answer_one(listener: int, answer: Answer) -> None:
    fcntl.ioctl(listener, _RECEIVE, notice := bytearray(80))
    ticket, pid, number, *values = struct.unpack("=QI4xi12x6Q", notice)
    action, arguments = _BY_NUMBER[number]
    result: int | None
    try:
        call = _read(pid, action, arguments, values)
    except (OSError, OverflowError) as error:
        # Landlock has no rule for attributes, so a change of them that cannot be seen must not happen.
        result = errno.EPERM if action == "attributes" and isinstance(error, PermissionError) else None
    else:
        try:
            result = answer(call) if call else None
        except OSError as error:
            result = error.errno or errno.EIO
    fcntl.ioctl(listener, _SEND, struct.pack("QqiI", ticket, 0, -(result or 0), result is None))


def _read(pid: int, action: Action, arguments: str, values: list[int]) -> Call | None:
    """Return what a process asks for, or None if that concerns no file."""
    paths, folder, flags, follows = [], kernel.AT_WORKING_FOLDER, 0, "n" not in arguments
    memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
    try:
        for letter, value in zip(arguments if arguments != "d" else "d.", values, strict=False):
            if letter == "d":
                folder = ctypes.c_int(value).value
            elif letter in "pn.":
                name = os.pread(memory, _MAX_PATH_BYTES, value) if value and letter != "." else b""
                path = os.fsdecode(name.partition(b"\0")[0])
                if not path.startswith("/"):
                    base = os.readlink(f"/proc/{pid}/" + ("cwd" if folder < 0 else f"fd/{folder}"))
                    path = f"{base}/{path}" if path else base
                paths.append(_own_to(pid, path))
            elif letter == "a":
                follows = not value & _DO_NOT_FOLLOW
            elif letter != "-":
                flags = struct.unpack("I", os.pread(memory, 4, value))[0] if letter == "h" else value & 0xFFFFFFFF
    finally:
        os.close(memory)
    if not paths[0].startswith("/"):
        return None
    if arguments[-1] in "oh":
        if (opening := _opening(flags)) is None:
            return None
        action, follows = opening, opening != "create" and not (flags & os.O_NOFOLLOW and opening != "list")
    return Call(action, paths[0], follows, "".join(paths[1:]), flags)


def _opening(flags: int) -> Action | None:
    if flags & os.O_CREAT and flags & os.O_EXCL:
        return "create"
    if flags & _CHANGING_FLAGS:
        return "overwrite" if flags & os.O_TRUNC else "write"
    return "list" if flags & os.O_DIRECTORY else None


def _own_to(pid: int, path: str) -> str:
    """Rewrite a path whose meaning depends on the process that uses it."""
    for name, meaning in (("/proc/self/", ""), ("/proc/thread-self/", ""), ("/dev/fd/", "fd/")):
        if path.startswith(name):
            return f"/proc/{pid}/{meaning}{path.removeprefix(name)}"
    return {"/dev/stdout": f"/proc/{pid}/fd/1", "/dev/stderr": f"/proc/{pid}/fd/2"}.get(path, path)


def enter(ticket: Mapping[str, Any]) -> None:
    """Enter the view that gave this ticket, for good. The process must have a single thread."""
    if is_mirror := "keeper" not in ticket:
        kernel.allow_writes_only_to(ticket["writable"])
    else:
        kernel.join(ticket["keeper"], "user")
        kernel.join(ticket["keeper"], "mnt")
        if list(os.stat("/")[1:3]) != ticket["root"]:
            raise OSError(errno.EINVAL, "the view did not become the root folder")
    os.chdir(ticket["folder"])
    if ticket["entrance"]:
        with socket.socket(socket.AF_UNIX) as watcher:
            watcher.connect(ticket["entrance"])
            be_watched(watcher, with_listings=is_mirror)
