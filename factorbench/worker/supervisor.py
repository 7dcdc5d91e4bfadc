"""Runs a user's command, times it, keeps its output, and ends all of its descendants when it or the conductor ends.

Launchers such as torchrun put their workers in sessions of their own, where a signal to a group misses them. The
supervisor is two processes, a guard and its child, so that if either is killed the other still ends the descendants.
It starts for every launch, so it does not import `protocol`, which would add half to its start-up.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import psutil

from factorbench.protection import watching
from factorbench.worker import system
from factorbench.worker.hook.startup import _factorbench_trackers as trackers

_PR_SET_CHILD_SUBREAPER = 36
_PIPE_BYTES = 1 << 20
_PAUSE_SECONDS = 0.02
_LINE_END = re.compile(rb"[\n\r]")
_RUN_EVENTS = (b"run_start", b"run_stop")


def _adopt_orphans() -> None:
    """Make an orphan come to this process and not to init, so that it can still be found."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _end_descendants() -> None:
    while children := psutil.Process().children(recursive=True):
        for child in children:
            with contextlib.suppress(psutil.Error):
                child.kill()
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        time.sleep(0.005)


def main(request_json: str) -> None:
    guard = os.getpid()
    _adopt_orphans()
    # Each of the two processes installs its own handler before it lets this signal in.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    if child := os.fork():
        _guard(child)
    # The conductor kills the guard's whole process group, and this process must outlive that to clean up.
    os.setsid()
    system.die_with(guard, signal.SIGTERM)
    _supervise(json.loads(request_json))


def _guard(child: int) -> NoReturn:
    def pass_on(number: int, frame: FrameType | None) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, signal.SIGTERM)
            os.kill(child, signal.SIGCONT)

    signal.signal(signal.SIGTERM, pass_on)
    system.die_with(os.getppid(), signal.SIGTERM)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if status:
        _end_descendants()
    if status == -signal.SIGKILL:
        os.kill(os.getpid(), signal.SIGKILL)
    os._exit(1 if status else 0)


def _supervise(request: dict[str, Any]) -> NoReturn:
    arguments, log = request["arguments"], _LimitedLog(*request["log"])

    def stop(number: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _end_descendants()
        log.finish()
        os._exit(1)

    _adopt_orphans()
    Path(request["pid_file"]).write_text(str(os.getpid()))
    system.pin(request["cores"])
    trackers.set_variables(request["trackers"])
    signal.signal(signal.SIGTERM, stop)
    begun = time.perf_counter()
    try:
        command = subprocess.Popen(
            arguments,
            cwd=request["folder"],
            env=os.environ | request["variables"],
            stdout=log.pipe,
            stderr=log.pipe,
            preexec_fn=lambda: _prepare_command(request["view"]),
        )
    except OSError as error:
        print(f"cannot run {arguments[0]!r}: {error.strerror}", flush=True)
        status = 127
    else:
        # The copying thread inherits the blocked signal, so the handler always interrupts this thread's wait.
        log.start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        status = command.wait()
    seconds = time.perf_counter() - begun
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _end_descendants()
    if not log.finish():
        # A measure that was read from an incomplete log could be wrong.
        os._exit(1)
    ending = {"status": status, "seconds": seconds, "cores": system.pinned_cores(), "host": socket.gethostname()}
    Path(request["exit_file"]).write_text(json.dumps(ending))
    os._exit(0)


def _prepare_command(view: dict[str, Any] | None) -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    system.volunteer_for_oom_kill()
    try:
        if view:
            watching.enter(view)
    except OSError as error:
        os.write(2, f"cannot enter the private view of the files: {error}\n".encode(errors="replace"))
        os._exit(126)


class _LimitedLog:
    """A log that holds the whole output up to `limit_bytes`, and whole lines from both ends of a longer one.

    Between the two ends come MLLOG's `run_start` and `run_stop` events from the part that was dropped, and then a
    line that says so. If even those events were too many to keep, `lost_events_notice` follows.
    """

    def __init__(self, path: str, limit_bytes: int, truncation_mark: str, lost_events_notice: str) -> None:
        self._truncation_mark, self._lost_events_notice = truncation_mark, lost_events_notice
        self._path, self._limit_bytes = path, limit_bytes
        self._source, self.pipe = os.pipe()
        if hasattr(fcntl, "F_SETPIPE_SZ"):
            with contextlib.suppress(OSError):
                fcntl.fcntl(self._source, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._thread = threading.Thread(target=self._copy, daemon=True)
        self._finishing = threading.Event()
        self._tail = bytearray()
        self._events = bytearray()
        self._lost_events = self._failed = False

    def start(self) -> None:
        os.close(self.pipe)
        self._thread.start()

    def finish(self) -> bool:
        """Copy what is left once the command has ended, and return whether the log could be written."""
        self._finishing.set()
        if self._thread.is_alive():
            self._thread.join()
        return not self._failed

    def _copy(self) -> None:
        try:
            self._write_log()
        except OSError:
            self._failed = True
            # The command's next write then fails, as it would have on the file.
            os.close(self._source)

    def _write_log(self) -> None:
        with open(self._path, "a+b") as log:
            is_truncated = False
            while chunk := self._read():
                if not is_truncated and log.tell() + len(chunk) <= self._limit_bytes:
                    log.write(chunk)
                    log.flush()
                    continue
                if not is_truncated:
                    is_truncated = True
                    log.seek(0)
                    written = log.read() + chunk
                    head_bytes = _after_last_line(written, self._limit_bytes // 2)
                    head, chunk = written[:head_bytes], written[head_bytes:]
                    log.truncate(0)
                    log.write(head)
                    log.flush()
                self._tail += chunk
                if len(self._tail) > self._limit_bytes:
                    self._drop_until(len(self._tail) - self._limit_bytes // 4)
            if is_truncated:
                # This drops at least the tail's first line, which may have lost its beginning.
                self._drop_until(len(self._tail) - self._limit_bytes // 4)
                notices = [f"{self._truncation_mark}: the command printed more than {self._limit_bytes >> 20} MiB]"]
                notices += [self._lost_events_notice] if self._lost_events else []
                log.write(self._events + "".join(f"{notice}\n" for notice in notices).encode() + self._tail)

    def _read(self) -> bytes:
        """Return the next output, or nothing at its end. A process outside the command may keep the pipe open."""
        while True:
            finishing = self._finishing.is_set()
            if select.select([self._source], [], [], 0 if finishing else 0.5)[0]:
                chunk = os.read(self._source, _PIPE_BYTES)
                if 0 < len(chunk) < 4096:
                    # Waking for every line would take processor time from the command that is being timed.
                    self._finishing.wait(_PAUSE_SECONDS)
                return chunk
            if finishing:
                return b""

    def _drop_until(self, position: int) -> None:
        """Drop the tail's lines up to the one that holds `position`, and keep the run's events among them."""
        line_end = _LINE_END.search(self._tail, max(position, 0))
        end = line_end.end() if line_end else len(self._tail)
        dropped = self._tail[:end]
        del self._tail[:end]
        for line in dropped.splitlines() if b":::ML" in dropped else ():
            if b":::ML" in line and any(event in line for event in _RUN_EVENTS):
                if len(self._events) + len(line) < self._limit_bytes // 8:
                    self._events += line + b"\n"
                else:
                    self._lost_events = True


def _after_last_line(text: bytes, limit: int) -> int:
    """Return the end of the last whole line within `limit` bytes. A progress bar's carriage return ends a line too."""
    return max(text.rfind(b"\n", 0, limit), text.rfind(b"\r", 0, limit)) + 1
