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

import factorbench

_BOOT = Path(factorbench.__file__).parent / "worker" / "boot.py"


class Process(Protocol):
    @property
    def pid(self) -> int: ...

    def poll(self) -> int | None:
        """The exit status, negative for a signal, or None while it lives."""


def command(interpreter: str, module: str, argument: object) -> list[str]:
    return [interpreter, "-P", "-u", str(_BOOT), str(os.getpid()), module, json.dumps(argument)]


def spawn(arguments: Sequence[str], environment: Mapping[str, str], log: Path) -> "subprocess.Popen[bytes]":
    """Call from the main thread: the parent-death signal also fires when the spawning thread exits."""
    with log.open("ab") as output:
        # In a session of its own, Ctrl-C reaches the conductor alone, and one signal reaches all of a rank's children.
        return subprocess.Popen(
            arguments, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )


def end(processes: Sequence[Process]) -> None:
    """Return once all are gone, so that no exit overlaps a timed turn."""
    for process in processes:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        if process.poll() is None:
            # Just forked, it may not lead its own group yet.
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)
    # A process inside a hung driver call ignores even SIGKILL.
    wait(processes, 60)


def wait(processes: Sequence[Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(process.poll() is None for process in processes) and time.monotonic() < deadline:
        time.sleep(0.005)
