"""Decides where an unchanged script's steps end, from its backward passes and its calls of `optimizer.step()`.

A step is one update of the weights. Several optimizers that use the same gradients make one update together. If
optimizers take turns, as a GAN's do, the first one's updates end the steps. Where no optimizer shows the updates, each
backward pass ends a step.
"""

import weakref
from collections import Counter, deque
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

_UNTIL_TAKEOVER = 100
"""The updates by another optimizer, or the passes without any update, after which these end the steps."""
_MAX_SEARCHED_NODES = 10_000


class Updates:
    def __init__(self) -> None:
        self.passes_end_steps = True
        """It holds until the script builds an optimizer, and again if the weights turn out to change without one."""
        self._has_stepped = self._is_in_line_search = self._stepped_in_pass = False
        self._passes = self._discarded_passes = 0
        """The backward passes since the last update, and those of them whose gradients are gone."""
        self._gradient = _WatchedGradient()
        self._counted: weakref.ref[Tensor] | None = None
        """An optimizer is known by its first parameter, so that it may be built anew for each epoch."""
        self._partners: dict[int, int] = {}
        """For each optimizer that has used another's gradients, that other one."""
        self._in_update: list[int] = []
        self._other_updates: Counter[int] = Counter()

    def note_optimizer(self) -> None:
        """Call this when an optimizer has been built."""
        self.passes_end_steps = False

    def begin_line_search(self) -> None:
        """One call of L-BFGS makes any number of updates, and may be the whole training."""
        self._is_in_line_search = True

    def after_step(self, optimizer: Optimizer) -> Literal["step", "other", "nothing"]:
        """Return whether this call ended a step, made another optimizer's update, or was part of one already seen."""
        if is_in_backward() or self._is_in_line_search:
            self._stepped_in_pass, self._is_in_line_search = is_in_backward(), False
            return "nothing"
        self._has_stepped, self.passes_end_steps = True, False
        parameter = next((group["params"][0] for group in optimizer.param_groups if group["params"]), None)
        key = id(parameter)
        if self._in_update and not self._passes and key not in self._in_update:
            self._in_update.append(key)
            self._partners[key] = self._leader(self._in_update[0])
            return "nothing"
        self._in_update, self._passes, self._discarded_passes = [key], 0, 0
        counted = self._counted() if self._counted else None
        if counted is not None and self._leader(key) != self._leader(id(counted)):
            self._other_updates[key] += 1
            if self._other_updates[key] < _UNTIL_TAKEOVER:
                return "other"
        self._counted = None if parameter is None else weakref.ref(parameter)
        self._other_updates.clear()
        return "step"

    def _leader(self, key: int) -> int:
        return self._partners.get(key, key)

    def before_pass(self) -> bool:
        """Return whether the earlier passes' gradients are gone without an update, as the first ones of SAM are."""
        are_gone = bool(self._passes) and self._gradient.was_cleared()
        self._discarded_passes += are_gone
        # A script may build an optimizer, and update its weights by hand all the same.
        if self._discarded_passes >= (_UNTIL_TAKEOVER if self._has_stepped else 1):
            self.passes_end_steps = True
        return are_gone

    def after_pass(self, loss: object) -> bool:
        """Return whether this backward pass ends a step."""
        self._passes += 1
        self._gradient.mark(loss)
        stepped_in_pass, self._stepped_in_pass = self._stepped_in_pass, False
        # The stages of a pipeline would wait for each other if one paused after a pass.
        if not self._has_stepped and self._passes > _UNTIL_TAKEOVER and not is_distributed():
            self.passes_end_steps = True
        ends_step = self.passes_end_steps or stepped_in_pass or self._is_in_line_search
        if ends_step:
            self._passes = 0
        return ends_step


class _WatchedGradient:
    """Watches the gradient of one weight, to tell gradients that accumulate from those that are cleared."""

    def __init__(self) -> None:
        self._weight: weakref.ref[Tensor] | None = None
        self._has_searched = False
        self._version: int | None = None

    def mark(self, loss: object) -> None:
        if not self._has_searched:
            self._has_searched, found = True, _a_weight_behind(loss)
            self._weight = None if found is None else weakref.ref(found)
        self._version = self._current_version()

    def was_cleared(self) -> bool:
        return self._version is not None and self._current_version() != self._version

    def _current_version(self) -> int | None:
        weight = self._weight() if self._weight else None
        return None if weight is None or weight.grad is None else weight.grad._version


def _a_weight_behind(loss: object) -> Tensor | None:
    nodes: deque[Any] = deque([getattr(loss, "grad_fn", None)])
    for _ in range(_MAX_SEARCHED_NODES):
        if not nodes:
            break
        if isinstance(weight := getattr(node := nodes.popleft(), "variable", None), torch.nn.Parameter):
            return weight
        nodes.extend(earlier for earlier, _ in getattr(node, "next_functions", ()))
    return None


def is_distributed() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
