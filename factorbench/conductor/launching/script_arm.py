"""Runs an unchanged script as an arm. Its training may move from one process to the next, or run in several at once."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

from factorbench.conductor.launching.arm import Arm, M
from factorbench.conductor.launching.command_arm import CommandArm, Ended
from factorbench.design.factors.base import Cell
from factorbench.protocol import Hello, Message, Ready, Request, TurnDone


class ScriptArm(CommandArm):
    """Each request goes to the processes that are training when it is sent. They are numbered as they connect.

    A script that calls `factorbench.steps` has fixed ranks, and is treated like any other command.
    """

    def __init__(self, cell: Cell, seed: int, logs: Path, timeout_seconds: float) -> None:
        super().__init__(cell, seed, logs, timeout_seconds)
        self._is_hooked = False
        self._training: dict[int, Ready] = {}
        self._joining: dict[int, Ready] = {}
        """The ranks that wait for the rest of their process group."""
        self._unanswered: deque[tuple[Request, list[int]]] = deque()
        """Each open request, with the processes that were given it."""

    def _rank_of(self, hello: Hello) -> int:
        self._is_hooked = self._is_hooked or hello.is_hook
        rank = hello.rank
        while hello.is_hook and rank in self._channels:
            rank += hello.ranks or 1
        self.ranks = hello.ranks or 1
        return rank

    def _receive(self, timeout_seconds: float) -> Iterator[tuple[int, Message | None]]:
        for rank, message in super()._receive(timeout_seconds):
            if not self._is_hooked:
                yield rank, message
            elif isinstance(message, Ready):
                self._joining[rank] = message
                if len(self._joining) >= self.ranks:
                    self._training.update(sorted(self._joining.items()))
                    self._joining.clear()
            elif message is None:
                self._training.pop(rank, None)
            elif isinstance(message, TurnDone) and message.exit_seconds is not None:
                del self._training[rank]
                # The processes of a stage exit side by side, so only the last one's time is added.
                self.exit_seconds += 0 if self._training else message.exit_seconds
                yield from [(rank, message)] if message.step_seconds else []
            else:
                yield rank, message

    def _all_ready(self, ready: dict[int, Ready]) -> list[Ready]:
        return list(self._training.values()) if self._is_hooked else super()._all_ready(ready)

    def send(self, message: Request) -> None:
        if not self._is_hooked:
            return super().send(message)
        self._unanswered.append((message, list(self._training)))
        return self._send_to(self._training, message)

    def _asked(self) -> list[int]:
        if not self._is_hooked:
            return super()._asked()
        return [rank for rank in self._unanswered[0][1] if rank in self._training or self._answers[rank]]

    def _gather(
        self, kind: type[M], doing: str, meanwhile: Callable[[], None] = lambda: None, expected_seconds: float = 0
    ) -> list[M]:
        if not self._is_hooked:
            return super()._gather(kind, doing, meanwhile, expected_seconds)
        while not (answers := super()._gather(kind, doing, meanwhile, expected_seconds)):
            self._wait_for_next_stage()
            # Those who were asked have all left, so the request goes to those who train now.
            self.send(self._unanswered.popleft()[0])
        self._unanswered.popleft()
        if kind is TurnDone:
            # No other arm may be timed while this one exits, or starts its next stage.
            with contextlib.suppress(Ended):
                self._wait_for_next_stage()
        return answers

    def _wait_for_next_stage(self) -> None:
        """Return once some process is training. Raise `Ended` if the command exits before that."""
        if not self._training:
            begun, ready = time.monotonic(), self.ready
            self.wait_ready()
            self.between_stages_seconds += time.monotonic() - begun
            self.ready = ready


def arm_for(cell: Cell, seed: int, logs: Path, timeout_seconds: float) -> Arm:
    kind = ScriptArm if cell.definition.is_hooked else CommandArm if cell.definition.command else Arm
    return kind(cell, seed, logs, timeout_seconds)
