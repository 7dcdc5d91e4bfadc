"""Starts the processes that become ranks, so that none can outlive the conductor."""

import contextlib
import dataclasses
import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import factorbench
from factorbench.protocol import Job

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


class _Parent:
    """An interpreter that has imported torch and the workloads, and forks ranks on request."""

    def __init__(self, interpreter: str, environment: Mapping[str, str], names: Sequence[str]) -> None:
        self.process = subprocess.Popen(
            command(interpreter, "forking", list(names)),
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            bufsize=0,
        )
        self._usable = True

    def ask(self, request: Mapping[str, object], timeout_seconds: float) -> int | None:
        """Raises `OSError` when the parent is gone or hangs."""
        assert self.process.stdin is not None
        assert self.process.stdout is not None
        # After an interrupt between question and answer, the next answer would belong to the wrong question.
        usable, self._usable = self._usable, False
        if usable:
            self.process.stdin.write(json.dumps(request).encode() + b"\n")
            if select.select([self.process.stdout], [], [], timeout_seconds)[0] and (
                line := self.process.stdout.readline()
            ):
                self._usable = True
                answer: int | None = json.loads(line)
                return answer
        self.close()
        raise BrokenPipeError

    def close(self) -> None:
        self.process.kill()
        with self.process:
            self._usable = False


@dataclasses.dataclass
class _Forked:
    pid: int
    parent: _Parent
    status: int | None = None

    def poll(self) -> int | None:
        if self.status is None:
            try:
                self.status = self.parent.ask({"poll": self.pid}, timeout_seconds=30)
            except OSError:
                self.status = -signal.SIGKILL  # It died with its parent.
        return self.status


class Launcher:
    """Starts the ranks of one block. Forked ranks share their parent's memory layout, so each block has a new one."""

    def __init__(self, interpreters: Mapping[str, str], torch_workloads: Sequence[str], timeout_seconds: float) -> None:
        self._interpreters, self._names, self._timeout_seconds = interpreters, torch_workloads, timeout_seconds
        self._parents: dict[str, _Parent] = {}

    def start(self, job: Job, environment: Mapping[str, str], log: Path) -> Process:
        interpreter, fields = self._interpreters[job.framework], dataclasses.asdict(job)
        if sys.platform == "linux" and (job.framework, job.platform) == ("torch", "cpu"):
            # Variables are read at import, so ranks whose environments differ cannot share a parent.
            key = json.dumps(environment, sort_keys=True)
            if key not in self._parents:
                self._parents[key] = _Parent(interpreter, environment, self._names)
            # Where the parent fails, a fresh interpreter meets the same fault, and writes it to the trial's log.
            with contextlib.suppress(OSError):
                request = {"job": json.dumps(fields), "log": str(log.absolute())}
                if pid := self._parents[key].ask(request, max(120, self._timeout_seconds)):
                    return _Forked(pid, self._parents[key])
        return spawn(command(interpreter, "rank", fields), environment, log)

    def close(self) -> None:
        while self._parents:
            self._parents.popitem()[1].close()
