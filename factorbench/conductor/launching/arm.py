"""Runs an arm, which is the live processes of one trial, and exchanges messages with them."""

import contextlib
import dataclasses
import os
import selectors
import socket
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar, cast

from factorbench.conductor import waiting
from factorbench.conductor.launching import environment, failure, network, scratch
from factorbench.conductor.launching.failure import ArmFailed
from factorbench.conductor.launching.node_slot import NodePool, NodeSlot, SlotRequest
from factorbench.conductor.launching.protections import ViewReport, ViewRequest
from factorbench.conductor.launching.worktrees import Worktree
from factorbench.design import factors
from factorbench.design.factors.base import Cell
from factorbench.design.factors.interconnect import bits_per_second
from factorbench.protocol import (
    SOCKET_NAME,
    Channel,
    Evaluated,
    Failed,
    Finish,
    Hello,
    Job,
    Message,
    Ready,
    Request,
    Turn,
    TurnDone,
)
from factorbench.store.readings import Observed, Program

M = TypeVar("M", bound=Message)
Arrived = list[tuple[int, Message | None]]
WAKE_SECONDS = 0.2
_ERROR_REPORT_SECONDS, EXIT_SECONDS = 1, 20


class Arm:
    """The live processes of one trial.

    Any method but `stop` may raise `ArmFailed`. The time-out applies separately to each wait for the arm.
    """

    is_idle_until_asked = True
    """Whether it is sure to do nothing that is timed or tuned before its first turn."""
    between_stages_seconds = exit_seconds = 0.0
    """The time from the end of each stage to the next one's first step, and from the last step of each to its exit."""

    def __init__(self, cell: Cell, seed: int, logs: Path, timeout_seconds: float) -> None:
        self._cell, self._seed, self._logs, self._timeout_seconds = cell, seed, logs.absolute(), timeout_seconds
        self._step_seconds = 0.0
        self._answers: defaultdict[int, deque[Message]] = defaultdict(deque)
        """For each rank, the answers that have arrived and have not been asked for yet."""
        self._stack = contextlib.ExitStack()
        self._selector = self._stack.enter_context(selectors.DefaultSelector())
        self.slots: list[NodeSlot] = []
        self._channels: dict[int, Channel] = {}
        self.ranks = 0
        self.compile_cache: str | None = None
        self.worktree: Worktree | None = None
        self.ready: list[Ready] = []
        """What each rank said that it can do."""
        self._started = 0.0
        self._is_finishing = False
        self._view: ViewRequest | None = None
        self._view_checked_at = 0.0
        self.view_reports: list[ViewReport] = []
        """What happened in each node's view of the files. It is known once the arm has stopped."""
        self.name = f"a trial of {cell.workload}"

    def log(self, rank: int) -> Path:
        return self._logs / f"rank{rank}.log"

    def open(self, pool: NodePool, inherited: Mapping[str, str], view: ViewRequest | None = None) -> None:
        """Reserve a slot on each node, without starting any process."""
        cell, self._view = self._cell, view
        self._logs.mkdir()
        folder = self._stack.enter_context(scratch.folder())
        listener = self._stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(str(folder / SOCKET_NAME))
        listener.listen(socket.SOMAXCONN)
        self._selector.register(listener, selectors.EVENT_READ)
        for node in range(cell.nodes):
            prefix = f"node{node}." if node else ""
            gpus = {f"{prefix}gpu{gpu.index}": gpu.uuid for gpu in cell.gpus[cell.on_node(node)]}
            nccl_log = f"nccl.{prefix}%p.log" if cell.platform == "cuda" else None
            request = SlotRequest(environment.given(cell, inherited, node), gpus, str(self._logs), nccl_log, view)
            self.slots.append(pool.slot(node, request, folder))

    def start(self) -> None:
        try:
            self._launch([slot.address() for slot in self.slots] if len(self.slots) > 1 else [])
        except OSError as error:
            raise ArmFailed(f"could not start: {error}") from error
        self._started = time.time()

    def _launch(self, addresses: list[str]) -> None:
        jobs = list(self._jobs(addresses))
        for job in jobs:
            self.slots[job.rank * len(self.slots) // len(jobs)].start_rank(job, str(self.log(job.rank)))
        self.ranks = len(jobs)

    def _statuses(self) -> list[int | None]:
        return [status for slot in self.slots for status in slot.statuses()]

    def _wait_for_exit(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while None in self._statuses() and time.monotonic() < deadline:
            time.sleep(0.005)

    def _keep_waiting(self, doing: str, since: float) -> None:
        """Check that the run's deadline and the arm's view of the files let a wait go on."""
        waiting.waiting_for(f"{self.name}, which was {doing}", since)
        if self._view and time.monotonic() > self._view_checked_at + WAKE_SECONDS:
            self._view_checked_at = time.monotonic()
            if any(slot.must_end() for slot in self.slots):
                raise ArmFailed("it was ended")

    def _any_died(self, ranks: list[int]) -> bool:
        statuses = self._statuses()
        return any(statuses[rank] is not None for rank in ranks)

    def _cores_by_node(self) -> list[list[int]]:
        shares = (self._cell.cores[self._cell.on_node(node)] for node in range(self._cell.nodes))
        return [sorted({core for rank in share for core in rank}) for share in shares]

    def _jobs(self, addresses: list[str]) -> Iterator[Job]:
        cell = self._cell
        cores = self._cores_by_node() if cell.devices_share_a_process else list(map(list, cell.cores))
        rate = bits_per_second(cell.levels["interconnect"]) if len(cores) > 1 else None
        networks = self._stack.enter_context(network.limited(len(cores), rate)) if rate else None
        for rank, rank_cores in enumerate(cores):
            yield Job(
                workload=cell.definition.file or cell.workload,
                framework=cell.framework.name,
                platform=cell.platform,
                batch=cell.batch,
                devices=cell.devices,
                seed=self._seed,
                levels=factors.levels_for_backend(cell),
                data=cell.definition.data,
                rank=rank,
                threads=cell.threads,
                cores=rank_cores,
                network_pid=networks[rank] if networks else None,
                addresses=addresses,
                compile_cache=self.compile_cache,
                link=dataclasses.asdict(cell.link) if cell.link else None,
            )

    def wait_ready(self, meanwhile: Callable[[], None] = lambda: None) -> float:
        """Wait until every rank has built its model, and return the seconds since the arm started."""
        self.ready = self._gather(Ready, "starting")
        return max(ready.at for ready in self.ready) - self._started

    def program(self) -> Program | None:
        """Return what the arm turned out to run, if that was not known before. Call this once it has stopped."""
        return None

    def wait_for_turn(self, turn: Turn, meanwhile: Callable[[], None]) -> list[TurnDone]:
        """Wait for the earliest turn that was sent. The turn's expected duration is added to the time-out."""
        expected_seconds = (turn.steps + turn.lead_in_steps) * self._step_seconds
        done = self._gather(TurnDone, "taking steps", meanwhile, expected_seconds)
        self._step_seconds = max(share.seconds for share in done) / turn.steps
        return done

    def ask(self, request: Request, answer: type[M], doing: str, expected_seconds: float = 0) -> list[M]:
        """Return each rank's answer to a request. `doing` says what the arm is busy with, for a time-out."""
        self.send(request)
        return self._gather(answer, doing, expected_seconds=expected_seconds)

    def send_finish(self) -> None:
        if not self._is_finishing:
            self._is_finishing = True
            self.send(Finish())

    def finish(self) -> list[Observed]:
        self.send_finish()
        observed = self._gather(Observed, "giving evidence")
        self._wait_until_finished()
        return observed

    def _wait_until_finished(self) -> None:
        self._wait_for_exit(EXIT_SECONDS)

    def stop(self) -> None:
        with self._stack:
            while self.slots:
                self._stack.callback(self._close, self.slots.pop())

    def _close(self, slot: NodeSlot) -> None:
        if report := slot.close():
            self.view_reports.append(report)
            for log in self._logs.glob("*.log") if report.root else ():
                log.write_bytes(log.read_bytes().replace(os.fsencode(report.root), b""))

    def send(self, message: Request) -> None:
        self._send_to(self._channels, message)

    def _send_to(self, ranks: Iterable[int], message: Request) -> None:
        for rank in ranks:
            # If a rank is gone, that is noticed when its answer is read.
            with contextlib.suppress(OSError):
                self._channels[rank].send(message)

    def _asked(self) -> list[int]:
        """Return the ranks from which an answer to the earliest open request is due."""
        return list(range(self.ranks))

    def _rank_of(self, hello: Hello) -> int:
        return hello.rank

    def _gather(
        self, kind: type[M], doing: str, meanwhile: Callable[[], None] = lambda: None, expected_seconds: float = 0
    ) -> list[M]:
        answers = self._answers
        if (goal := self._cell.definition.goal) and kind in (TurnDone, Evaluated):
            # A trial that trains to a target may take until its cap.
            expected_seconds = goal.cap_seconds
        deadline = time.monotonic() + expected_seconds + self._timeout_seconds
        since = last_checked = time.monotonic()
        while silent := [rank for rank in self._asked() if not answers[rank]]:
            self._keep_waiting(doing, since)
            if time.monotonic() > deadline:
                cause = f"timed out after {self._timeout_seconds:g} s while {doing}; the design's `timeout` sets this"
                raise ArmFailed(cause, silent[0])
            # A rank that dies before it connects, or whose child holds its socket, shows only in its exit status.
            dead = False
            if time.monotonic() > last_checked + (WAKE_SECONDS if kind is Ready else 5):
                dead, last_checked = self._any_died(silent), time.monotonic()
            arrived = list(self._receive(WAKE_SECONDS))
            for rank, message in arrived:
                if isinstance(message, kind):
                    answers[rank].append(message)
            # A rank that has sent its evidence may exit without that being a failure.
            trouble = [(rank, message) for rank, message in arrived if not (kind is Observed and answers[rank])]
            if any(message is None or isinstance(message, Failed) for _, message in trouble) or (dead and not arrived):
                raise self._diagnose(arrived)
            if not arrived:
                meanwhile()
        return [cast(M, answers[rank].popleft()) for rank in self._asked()]

    def _receive(self, timeout_seconds: float) -> Iterator[tuple[int, Message | None]]:
        """Yield each message that has arrived, with its rank. None means that the rank closed its connection."""
        for key, _ in self._selector.select(timeout_seconds):
            if key.data is None:
                assert isinstance(key.fileobj, socket.socket)
                connection = self._stack.enter_context(key.fileobj.accept()[0])
                self._selector.register(connection, selectors.EVENT_READ, Channel(connection))
                continue
            rank = next((rank for rank, channel in self._channels.items() if channel is key.data), 0)
            try:
                messages = key.data.read()
            except EOFError:
                self._selector.unregister(key.fileobj)
                yield rank, None
                continue
            for message in messages:
                if isinstance(message, Hello):
                    self._channels[rank := self._rank_of(message)] = key.data
                yield rank, message

    def _diagnose(self, arrived: Arrived) -> Exception:
        self._wait_for_exit(_ERROR_REPORT_SECONDS)
        statuses = dict(enumerate(self._statuses()))
        for _ in range(3):  # Accepting a connection, its `Hello` and its `Failed` can each take one read.
            arrived += self._receive(0)
        reports = {rank: message for rank, message in arrived if isinstance(message, Failed)}
        return failure.blame(reports, statuses, kernel_killed=any(slot.kernel_killed() for slot in self.slots))
