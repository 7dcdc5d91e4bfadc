"""Creates private folders that are thrown away: for an arm's sockets and compile caches, raw logs and private files."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import psutil

from factorbench.conductor.launching import processes

_MAX_ROOT_BYTES = 50
"""The longest path of a temporary folder that is used, since a Unix socket's path must fit in about 104 bytes."""
_JANITOR = """
trap "" HUP INT TERM
read _
for try in 1 2 3 4 5; do
    find "$1" -type d ! -perm -700 -exec chmod u+rwx {} ";"
    rm -rf "$1" && exit
    sleep 1
done
"""
"""Removes a folder once its input closes. A program that is being ended may still write there for a moment.

Slurm ends a job by a signal to each of its processes, which this one must outlast.
"""


def _root() -> Path:
    return Path(tempfile.gettempdir() if len(os.fsencode(tempfile.gettempdir())) <= _MAX_ROOT_BYTES else "/tmp")


def _prefix() -> str:
    # Hosts and containers can share a temporary folder, but a process id means something on one of them only.
    try:
        namespace = os.readlink("/proc/self/ns/pid")
    except OSError:
        namespace = ""
    return f"factorbench-{zlib.crc32((socket.gethostname() + namespace).encode()):08x}-"


@contextlib.contextmanager
def folder() -> Iterator[Path]:
    path = Path(tempfile.mkdtemp(prefix=f"{_prefix()}{os.getpid()}-", dir=_root()))
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def guarded_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yield a folder that is removed even if this process is killed. It may hold secrets, or be large."""
    sweep(parent)
    stem = f"{'.' if parent else ''}{_prefix()}{os.getpid()}-{os.urandom(4).hex()}"
    path = (parent or _root()).resolve() / stem
    silent = subprocess.DEVNULL
    line = ["/bin/sh", "-c", _JANITOR, "janitor", str(path)]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=silent, stderr=silent, start_new_session=True) as janitor:
        try:
            path.mkdir(mode=0o700)
            yield path
        finally:
            # Suspending a job stops all of its processes, and not all may have been continued.
            janitor.send_signal(signal.SIGCONT)
            if janitor.poll() is not None:
                shutil.rmtree(path, ignore_errors=True)


def sweep(parent: Path | None = None) -> None:
    """Remove the folders of conductors that were killed, and end any command that outlived its supervisor too."""
    prefix = f"{'.' if parent else ''}{_prefix()}"
    for leftover in (parent or _root()).glob(f"{prefix}*"):
        match = re.match(r"(\d+)-", leftover.name.removeprefix(prefix))
        if match and not psutil.pid_exists(int(match[1])):
            processes.end_orphaned_command([], leftover)
            shutil.rmtree(leftover, ignore_errors=True)
