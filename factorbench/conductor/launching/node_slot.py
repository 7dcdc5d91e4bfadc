"""Manages an arm's share of one node: a private folder, its processes there, and the sensors that watch them."""

import contextlib
import json
import os
import signal
import socket
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from factorbench.conductor.launching import command_output, environment, failure, processes
from factorbench.conductor.launching.processes import Launcher, Process
from factorbench.conductor.launching.protections import View, ViewReport, ViewRequest, Views
from factorbench.hardware import gpus
from factorbench.hardware.usage import Usage
from factorbench.protocol import ARM_VARIABLE, CONTROL_VARIABLE, SOCKET_NAME, TRACKERS_VARIABLE, TRUNCATION_MARK, Job

Values = list[tuple[str, str, float]]
"""A list of readings, each a device, a metric and a value."""
_SUPERVISOR_SECONDS = 30
_PID_FILE, _EXIT_FILE = "supervisor.pid", "exit.json"
_STARTUP = str(Path(__file__).parents[2] / "worker" / "hook" / "startup")
"""The folder of the `sitecustomize` that reaches a command's Python processes."""


@dataclass(frozen=True)
class SlotRequest:
    """What an arm asks of a node."""

    variables: dict[str, str]
    """The variables to set on top of the node's own environment."""
    gpus: dict[str, str]
    """The UUID of each GPU, by its name in the telemetry."""
    logs: str
    nccl_log: str | None
    view: ViewRequest | None = None


@dataclass(frozen=True)
class CommandExit:
    """The way in which a command ended, as its supervisor saw it."""

    status: int
    seconds: float
    cores: list[int] | None
    host: str


class NodeSlot:
    """On another node, an agent holds the slot. Its public methods are then called by name, with JSON for arguments."""

    def __init__(
        self,
        request: SlotRequest,
        launcher: Launcher,
        views: Views,
        inherited: Mapping[str, str],
        folder: Path,
        host: str = "127.0.0.1",
    ) -> None:
        self._launcher, self._folder, self._host = launcher, folder, host
        self._variables = environment.merged(inherited, request.variables)
        self._processes: list[Process] = []
        self._supervised = False
        self._views, self._view_request = views, request.view
        self._view: View | None = None
        self._ports: list[socket.socket] = []
        self._oom_kills, self._usage = failure.oom_kills(), Usage()
        self._sensors = {name: gpus.Sensors(uuid) for name, uuid in request.gpus.items()}
        if not os.path.isdir(request.logs):
            raise OSError(
                f"{socket.gethostname()} does not see {request.logs}; the run folder must be on a shared disk"
            )
        if request.nccl_log:
            # NCCL expands % in this name, and has no way to escape it.
            (folder / "logs").symlink_to(request.logs)
            self._variables["NCCL_DEBUG_FILE"] = str(folder / "logs" / request.nccl_log)

    def address(self) -> str:
        """Reserve and return a `host:port` on this node that the other nodes can reach."""
        # A port that is bound but not listening can still be bound by a rank, and the kernel assigns it to nobody else.
        self._ports.append(held := socket.socket())
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind((self._host, 0))
        return f"{self._host}:{held.getsockname()[1]}"

    def _opened_view(self, network_pid: int | None = None) -> View | None:
        if self._view_request and not self._view:
            self._view = self._views.new(self._view_request, self._folder, self._variables)
            self._view.open(network_pid)
        return self._view

    def start_rank(self, job: Job, log: str) -> None:
        job = replace(job, scratch=str(self._folder))
        if job.runs_users_code:
            job = replace(job, variables={TRACKERS_VARIABLE: str(self._folder / "trackers")})
        if view := self._opened_view(job.network_pid):
            variables = job.variables | view.variables(self._variables)
            job = replace(job, workload=view.root + job.workload, view=view.ticket, variables=variables)
        self._processes.append(self._launcher.start(job, self._variables, Path(log)))

    def start_command(
        self, arguments: list[str], folder: str, cores: list[int], variables: dict[str, str], steps: bool, log: str
    ) -> None:
        """Start a command. With `steps`, it is told where its loop can reach the conductor."""
        search = os.pathsep.join([self._variables.get("PATH", os.defpath), os.path.dirname(sys.executable)])
        all_variables = self._variables | variables | {"PATH": search}
        if steps:
            all_variables[CONTROL_VARIABLE] = str(self._folder / SOCKET_NAME)
        view = self._opened_view()
        only_for_command = {
            ARM_VARIABLE: str(self._folder),
            "PYTHONPATH": os.pathsep.join(filter(None, [_STARTUP, all_variables.get("PYTHONPATH")])),
            TRACKERS_VARIABLE: str(self._folder / "trackers"),
            **(view.variables(all_variables) if view else {}),
        }
        request = {
            "arguments": arguments,
            "folder": folder,
            "cores": cores,
            "view": view and view.ticket,
            "variables": only_for_command,
            "trackers": only_for_command[TRACKERS_VARIABLE],
            "exit_file": str(self._folder / _EXIT_FILE),
            "pid_file": str(self._folder / _PID_FILE),
            "log": [log, command_output.LIMIT_BYTES, TRUNCATION_MARK, command_output.LOST_EVENTS_NOTICE],
        }
        self._supervised = True
        line = processes.command(sys.executable, "supervisor", request)
        self._processes.append(processes.spawn(line, all_variables, Path(log)))

    def _commands_parent(self) -> list[int]:
        """Return the id of the supervisor's inner process, or nothing before it has started."""
        try:
            return [int((self._folder / _PID_FILE).read_text())]
        except (OSError, ValueError):
            return []

    def statuses(self) -> list[int | None]:
        """Return each process's exit status, in starting order. It is negative for a signal, and None while running."""
        return [process.poll() for process in self._processes]

    def ending(self) -> CommandExit | None:
        try:
            return CommandExit(**json.loads((self._folder / _EXIT_FILE).read_text()))
        except (OSError, ValueError):
            return None

    def kernel_killed(self) -> bool:
        """Return whether the kernel's OOM killer has ended any process since the arm began."""
        return failure.oom_kills() > self._oom_kills

    def read(self, gauges: bool) -> tuple[Values, Values]:
        """Return the counters and the gauges. The GPUs' gauges are slow, so they are read only if `gauges` is true."""
        pids = self._commands_parent() if self._supervised else [process.pid for process in self._processes]
        cpu_seconds, resident = self._usage.read(pids, self._supervised)
        counted = [("host", "cpu_seconds", cpu_seconds)]
        gauged = [("host", "host_memory_bytes", resident)] if resident else []
        for device, sensors in self._sensors.items():
            counted += [(device, *reading) for reading in sensors.counters().items()]
        for device, sensors in self._sensors.items() if gauges else ():
            gauged += [(device, *reading) for reading in sensors.gauges().items()]
        return counted, gauged

    def must_end(self) -> bool:
        """Return whether the slot's view of the files does not let the launch go on."""
        return self._view is not None and self._view.must_end()

    def close(self) -> ViewReport | None:
        """End all of the slot's processes, and once they are gone, throw away what they wrote."""
        if self._supervised:
            # Only the supervisor can find all of a command's descendants, so it is continued in case it was stopped.
            for supervisor in self._processes:
                for number in (signal.SIGTERM, signal.SIGCONT) if supervisor.poll() is None else ():
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(supervisor.pid, number)
            processes.wait(self._processes, _SUPERVISOR_SECONDS)
            if any(status is None or status < 0 for status in self.statuses()):
                processes.end_orphaned_command(self._commands_parent(), self._folder)
        processes.end(self._processes)
        self._processes = []
        while self._ports:
            self._ports.pop().close()
        view, self._view = self._view, None
        return view.close() if view else None


class NodePool(Protocol):
    """The nodes on which a run's arms run."""

    def begin_block(self, blocks_left: int) -> None: ...

    def slot(self, node: int, request: SlotRequest, control: Path) -> NodeSlot:
        """Return a slot on this node, whose ranks connect to the socket in the folder `control`."""

    def close(self) -> None: ...


class LocalPool:
    def __init__(self, launcher: Launcher, inherited: Mapping[str, str]) -> None:
        self._launcher, self._views, self._inherited = launcher, Views(), inherited

    def begin_block(self, blocks_left: int) -> None:
        self._launcher.begin_block(blocks_left)

    def slot(self, node: int, request: SlotRequest, control: Path) -> NodeSlot:
        return NodeSlot(request, self._launcher, self._views, self._inherited, control)

    def close(self) -> None:
        with self._views:
            self._launcher.close()
