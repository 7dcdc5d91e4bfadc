"""An arm that is a user's command. It either runs to its end, or calls `factorbench.steps` and then takes turns."""

import contextlib
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from factorbench.conductor import failure, processes
from factorbench.conductor.arm import WAKE_SECONDS, Arm, Arrived
from factorbench.conductor.failure import ArmFailed
from factorbench.conductor.processes import Launcher
from factorbench.protocol import CONTROL_VARIABLE, EXIT_FILE, SOCKET_NAME, Hello, Ready

_OWN_EXIT_SECONDS = 5


class Ended(Exception):
    """The command has exited with status 0."""

    def __init__(self, seconds: float, cores: list[int] | None) -> None:
        self.seconds, self.cores = seconds, cores


class CommandArm(Arm):
    def _launch(self, launcher: Launcher, variables: Mapping[str, str], folder: Path) -> None:
        cell, command = self._cell, self._cell.definition.command
        assert command is not None
        self._exit_file = folder / EXIT_FILE
        arguments = command.filled({"seed": str(self._seed), "python": sys.executable, **cell.levels})
        # A command's own launcher may pin its ranks, so it is pinned only when the design asks.
        cores = [] if cell.levels["placement"] == "auto" else sorted({core for rank in cell.cores for core in rank})
        extra = {"FACTORBENCH_SEED": str(self._seed), "FACTORBENCH_DEVICES": str(cell.devices)}
        extra["PATH"] = os.pathsep.join([variables.get("PATH", os.defpath), os.path.dirname(sys.executable)])
        if command.measure == "auto":
            extra[CONTROL_VARIABLE] = str(folder / SOCKET_NAME)
        request = processes.command(sys.executable, "supervisor", [arguments, command.folder, str(folder), cores])
        self._processes.append(processes.spawn(request, {**variables, **extra}, self.log(0)))

    def log(self, rank: int) -> Path:
        return self._logs / "output.log"

    def wait_ready(self, meanwhile: Callable[[], None] = lambda: None) -> float:
        """Raises `Ended` if the command never calls `factorbench.steps`."""
        deadline = time.monotonic() + self._left_seconds
        ready: dict[int, float] = {}
        while not ready or len(ready) < self.ranks:
            if self._processes[0].poll() is not None:
                raise self._diagnose([])
            if time.monotonic() > deadline:
                waiting = f", with {len(ready)} of {self.ranks} ranks in factorbench.steps" * bool(ready)
                raise ArmFailed(
                    f"timed out after {self._timeout_seconds:g} s{waiting}; the design's `timeout` sets this"
                )
            for rank, message in self._receive(WAKE_SECONDS):
                if isinstance(message, Hello):
                    self.ranks = message.ranks or 1
                elif isinstance(message, Ready):
                    if rank in ready:
                        raise ArmFailed(f"two processes call factorbench.steps as rank {rank}; set RANK and WORLD_SIZE")
                    ready[rank] = message.at
            meanwhile()
        self._left_seconds = deadline - time.monotonic()
        return max(ready.values()) - self._started

    def _has_died(self, rank: int) -> bool:
        return self._processes[0].poll() is not None

    def _diagnose(self, arrived: Arrived) -> Exception:
        # A script whose loop has ended may still have a checkpoint to write.
        processes.wait(self._processes, max(_OWN_EXIT_SECONDS, min(self._left_seconds, 300)))
        if not self._exit_file.exists():
            return ArmFailed("the command left factorbench.steps, and has not exited")
        ending = json.loads(self._exit_file.read_text())
        if ending["status"] == 0:
            return Ended(ending["seconds"], ending["cores"])
        return failure.of_command(ending["status"], failure.tail(self.log(0)), failure.oom_kills() > self._oom_kills)

    def stop(self) -> None:
        for supervisor in self._processes:
            if supervisor.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(supervisor.pid, signal.SIGTERM)
        processes.wait(self._processes, 30)
        super().stop()
