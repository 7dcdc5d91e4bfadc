"""Starts the processes that become ranks, so that none can outlive the conductor."""

import contextlib
import json
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import psutil

import factorbench
from factorbench.conductor import waiting
from factorbench.protocol import ARM_VARIABLE

_BOOT = Path(factorbench.__file__).parent / "worker" / "boot.py"


class Process(Protocol):
    @property
    def pid(self) -> int: ...

    def poll(self) -> int | None:
        """Return the exit status, which is negative for a signal, or None while the process runs."""


def command(interpreter: str, module: str, argument: object) -> list[str]:
    return [interpreter, "-P", "-u", str(_BOOT), str(os.getpid()), module, json.dumps(argument)]


def spawn(arguments: Sequence[str], environment: Mapping[str, str], log: Path) -> "subprocess.Popen[bytes]":
    """Start a process. Call this from the main thread: the parent-death signal fires when the calling thread exits."""
    with log.open("ab") as output:
        # With the rank in a new session, Ctrl-C reaches only the conductor, and one signal reaches all of the rank's
        # children.
        return subprocess.Popen(
            arguments, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )


def end(processes: Sequence[Process]) -> None:
    """Kill the processes and wait until all are gone, so that no exit overlaps a timed turn."""
    for process in processes:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        if process.poll() is None:
            # A process that was just forked may not lead its own group yet.
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)
    # A process inside a hung driver call ignores even SIGKILL.
    wait(processes, 60)


def wait(processes: Sequence[Process], seconds: float, awaited: str | None = None) -> None:
    """Wait for the processes to exit. A wait that names what is `awaited` also ends at the run's deadline."""
    since = time.monotonic()
    while any(process.poll() is None for process in processes) and time.monotonic() < since + seconds:
        if awaited:
            waiting.waiting_for(awaited, since)
        time.sleep(0.005)


def end_orphaned_command(supervisors: Sequence[int], scratch: Path) -> None:
    """End what is left of a command whose supervisor was killed, and return once it is gone.

    `supervisors` are the supervisor's processes that may have survived. They are asked first, since they also find
    the descendants that have cleared their environment.
    """
    deadline = time.monotonic() + 30
    for pid in supervisors:
        with contextlib.suppress(psutil.Error):
            supervisor = psutil.Process(pid)
            # The id may belong to another program by now, and only ours names this folder.
            if any(scratch.name in argument for argument in supervisor.cmdline()):
                supervisor.terminate()
                supervisor.resume()
                while supervisor.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(0.005)
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(pid, signal.SIGKILL)
    while descendants := _started_in(scratch):
        for descendant in descendants:
            with contextlib.suppress(psutil.Error):
                descendant.kill()
        if time.monotonic() > deadline:
            break
        time.sleep(0.005)


def _started_in(scratch: Path) -> list[psutil.Process]:
    living = psutil.process_iter(["environ"])
    return [process for process in living if (process.info["environ"] or {}).get(ARM_VARIABLE) == str(scratch)]
