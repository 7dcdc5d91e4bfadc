"""Starts the processes that become ranks, so that none can outlive the conductor.

torch's ranks are forked from a parent that has imported torch, and all others are spawned.
"""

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

import psutil

import factorbench
from factorbench import frameworks
from factorbench.conductor import waiting
from factorbench.hardware import cores, usage
from factorbench.protocol import ARM_VARIABLE, READ_AFTER_IMPORT, Job

_BOOT = Path(factorbench.__file__).parent / "worker" / "boot.py"
_MAX_PARENTS_AT_ONCE, _BYTES_PER_PARENT = 4, 4 << 30
Workloads = Mapping[str, Sequence[str]]
"""The built-in workloads that a run will train, by framework. A parent imports them before it forks."""


class Process(Protocol):
    @property
    def pid(self) -> int: ...

    def poll(self) -> int | None:
        """Return the exit status, which is negative for a signal, or None while the process runs."""


def command(interpreter: str, job: str, argument: object) -> list[str]:
    return [interpreter, "-P", "-u", str(_BOOT), str(os.getpid()), job, json.dumps(argument)]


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


class _Parent:
    """An interpreter that has imported a framework and its workloads, and forks ranks on request."""

    def __init__(self, interpreter: str, environment: Mapping[str, str], job: Job, names: Sequence[str]) -> None:
        self.process = subprocess.Popen(
            command(interpreter, "rank:forking_parent", [job.framework, job.platform, list(names)]),
            # With this, a library that asks at import whether there is a GPU does not open the driver.
            env={**environment, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            bufsize=0,
        )
        self._usable = True

    def ask(self, request: Mapping[str, object], timeout_seconds: float) -> int | None:
        """Send a request and return the answer. Raise `OSError` if the parent has exited or hangs."""
        assert self.process.stdin is not None
        assert self.process.stdout is not None
        # After an interrupt between question and answer, the next answer would belong to the wrong question.
        usable, self._usable = self._usable, False
        if usable:
            self.process.stdin.write(json.dumps(request).encode() + b"\n")
            since = time.monotonic()
            while not (is_ready := select.select([self.process.stdout], [], [], 0.2)[0]):
                if time.monotonic() > since + timeout_seconds:
                    break
                if not request:
                    waiting.waiting_for("a framework to be imported", since)
            if is_ready and (line := self.process.stdout.readline()):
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
    """Starts the ranks of a run.

    Forked ranks share their parent's memory layout, so each block gets a new parent. An import keeps one core busy for
    seconds, so the parents for the next few blocks are started together, and import in parallel.
    """

    def __init__(self, interpreters: Mapping[str, str], workloads: Workloads, timeout_seconds: float) -> None:
        self._interpreters, self._names = interpreters, workloads
        self._timeout_seconds = max(120, timeout_seconds)
        self._parents: dict[str, _Parent] = {}
        self._waiting: dict[str, list[_Parent]] = {}
        self._blocks_left = 1
        self._unforkable: set[str] = set()
        """The keys whose parents all failed to start, and are not tried again."""

    def begin_block(self, blocks_left: int) -> None:
        """Close the previous block's parents. `blocks_left` includes the block that begins."""
        self._blocks_left = blocks_left
        while self._parents:
            self._parents.popitem()[1].close()

    def start(self, job: Job, environment: Mapping[str, str], log: Path) -> Process:
        interpreter, fields = self._interpreters[job.framework], dataclasses.asdict(job)
        if sys.platform == "linux" and job.platform in frameworks.named(job.framework).forks_on:
            # If the parent fails, a fresh interpreter will hit the same error and write it to the trial's log.
            with contextlib.suppress(OSError):
                late = {name: value for name, value in environment.items() if name.startswith(READ_AFTER_IMPORT)}
                request = {"job": json.dumps(fields), "log": str(log.absolute()), "variables": late}
                parent = self._parent(job, environment)
                if parent and (pid := parent.ask(request, self._timeout_seconds)):
                    return _Forked(pid, parent)
        return spawn(command(interpreter, "rank", fields), environment, log)

    def _parent(self, job: Job, environment: Mapping[str, str]) -> _Parent | None:
        # Most variables are read at import, so ranks that differ in one of those cannot share a parent.
        early = {name: value for name, value in environment.items() if not name.startswith(READ_AFTER_IMPORT)}
        key = json.dumps([job.framework, early], sort_keys=True)
        if key not in self._parents and key not in self._unforkable:
            waiting = self._waiting.setdefault(key, [])
            if not waiting:
                self._start_parents(job, environment, waiting)
            if waiting:
                self._parents[key] = waiting.pop()
            else:
                self._unforkable.add(key)
        return self._parents.get(key)

    def _start_parents(self, job: Job, environment: Mapping[str, str], waiting: list[_Parent]) -> None:
        room = usage.available_bytes() // _BYTES_PER_PARENT
        count = max(1, min(_MAX_PARENTS_AT_ONCE, self._blocks_left, len(cores.allowed()), room))
        interpreter, names = self._interpreters[job.framework], self._names.get(job.framework, ())
        waiting += [_Parent(interpreter, environment, job, names) for _ in range(count)]
        for parent in list(waiting):
            # Wait for each parent, so that no import is still running when a turn is timed.
            try:
                parent.ask({}, self._timeout_seconds)
            except OSError:
                parent.close()
                waiting.remove(parent)

    def close(self) -> None:
        self.begin_block(0)
        while self._waiting:
            for parent in self._waiting.popitem()[1]:
                parent.close()
