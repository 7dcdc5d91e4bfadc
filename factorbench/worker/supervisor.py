"""Runs a user's command, times it, keeps its output, and ends all of its descendants when it or the conductor ends.

Launchers such as torchrun put their workers in sessions of their own, where a signal to a group misses them. The
supervisor is two processes, a guard and its child, so that if either is killed the other still ends the descendants.
It starts for every launch, so it does not import `protocol`, which would add half to its start-up.
"""

import contextlib
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import psutil

from factorbench.protection import entering
from factorbench.worker import system
from factorbench.worker.hook.startup import _factorbench_trackers as trackers
from factorbench.worker.limited_log import LimitedLog

_PR_SET_CHILD_SUBREAPER = 36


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
    arguments, log = request["arguments"], LimitedLog(*request["log"])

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
            entering.enter(view)
    except OSError as error:
        os.write(2, f"cannot enter the private view of the files: {error}\n".encode(errors="replace"))
        os._exit(126)
