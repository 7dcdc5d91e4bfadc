"""Notices validation and checkpoints between two optimizer steps, since their time belongs to no step."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from factorbench.worker import system

_MIN_CHECKPOINT_BYTES = 16 << 10
"""The bytes that must be written after `state_dict`, which is also used to average weights, for a checkpoint."""


class Interruptions:
    """A step is interrupted by a sign that the step before did not show. What happens in every step is part of it."""

    def __init__(self, on_interruption: Callable[[], None]) -> None:
        self._on_interruption = on_interruption
        self._signs: set[Hashable] = set()
        self._earlier_signs: set[Hashable] = set()
        self._written_before: int | None = None

    def note(self, sign: Hashable) -> None:
        self._signs.add(sign)
        if sign not in self._earlier_signs:
            self._on_interruption()

    def end_step(self) -> bool:
        """Return whether the step that has just ended was interrupted."""
        if (
            self._written_before is not None
            and system.written_bytes("self") - self._written_before >= _MIN_CHECKPOINT_BYTES
        ):
            self.note("a checkpoint")
        is_interrupted = not self._signs <= self._earlier_signs
        self._earlier_signs, self._signs, self._written_before = self._signs, set(), None
        return is_interrupted

    def install(self) -> None:
        _call_before(nn.Module, "train", self._before_train)
        _call_before(nn.Module, "state_dict", self._before_state_dict)
        _call_before(torch, "save", lambda *_, **__: self.note("torch.save"))

    def _before_train(self, module: nn.Module, mode: bool = True) -> None:
        if module.training and not mode:
            self.note(id(module))

    def _before_state_dict(self, *_: object, **__: object) -> None:
        if self._written_before is None:
            self._written_before = system.written_bytes("self")


def _call_before(owner: object, name: str, notice: Callable[..., None]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def call(*arguments: object, **options: object) -> Any:
        if not torch.compiler.is_compiling():
            notice(*arguments, **options)
        return original(*arguments, **options)

    setattr(owner, name, call)
