"""The adapter of an unchanged torch script. It finds where each step ends, and makes the script take turns there."""

import dataclasses
import functools
import inspect
import os
import sys
import time
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import dataloader

from factorbench.protocol import CONTROL_VARIABLE, Turn, TurnDone
from factorbench.store.readings import OPTIMIZER_STEPS, GpusTraced, Observed
from factorbench.worker.in_torch import script_evidence, script_factors
from factorbench.worker.in_torch.devices import Devices
from factorbench.worker.in_torch.interruptions import Interruptions
from factorbench.worker.loop import Steps
from factorbench.worker.own_loop import CUT_SHORT_STATUS, OwnLoop

_STEPS_UNTIL_TAKEOVER = 100
"""The steps that another optimizer may take while the first takes none, before steps are counted by that other one."""
_MAX_LOSSES = 4096
"""The most losses that are kept for one step, since a program may build an optimizer and never step it."""
_OPTIMIZER_FILE = inspect.getfile(Optimizer)
_not_compiled: Any = torch.compiler.disable


@dataclass
class _Step:
    """What happened between the ends of two steps."""

    losses: list[Tensor] = field(default_factory=list)
    loss_scale: Tensor | float = 1.0
    wait_seconds: float = 0.0
    skipped: bool = False
    interrupted: bool = False

    def loss(self) -> float:
        return sum(map(float, self.losses)) / (float(self.loss_scale) or float("nan")) if self.losses else float("nan")


class _Hook(OwnLoop):
    """A step ends when the first optimizer that the program stepped returns again, or the loss scaler skips it."""

    unit = OPTIMIZER_STEPS

    def __init__(self, on_first_step: Callable[[], None]) -> None:
        self._on_first_step = on_first_step
        self.interruptions = Interruptions(lambda: self._devices.cut_recording_short())
        self._is_connected = self._is_off = self._has_finished = False
        self._first_parameter: Tensor | None = None
        """The counted optimizer is known by this, so that it may be built anew for each epoch."""
        self._other_steps: Counter[int] = Counter()
        self._devices = Devices([])
        self._step = _Step()
        self._steps: list[_Step] = []
        self._observed: Observed | None = None
        self._optimizers: dict[str, None] = {}
        self._first_batch: str | None = None
        self._has_loader = False
        self.optimizer_calls = 0

    def after_fork(self) -> None:
        self._is_off = self._is_off or self._is_connected

    @_not_compiled  # type: ignore[untyped-decorator]
    def after_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        self.optimizer_calls += 1
        if not _is_inside_another_optimizer():
            self.end_step(optimizer)

    @_not_compiled  # type: ignore[untyped-decorator]
    def note_loss(self, loss: object) -> None:
        is_plain_scalar = isinstance(loss, Tensor) and type(loss) is Tensor and loss.numel() == 1
        if is_plain_scalar and len(self._step.losses) < _MAX_LOSSES and not self._is_off and not _is_capturing():
            assert isinstance(loss, Tensor)
            # A compiled model's CUDA graph overwrites its outputs in the next step.
            self._step.losses.append(loss.detach().clone())

    @_not_compiled  # type: ignore[untyped-decorator]
    def note_scaler(self, scaler: Any) -> None:
        if self._step.losses and scaler.is_enabled():
            self._step.loss_scale = scaler.scale(torch.ones_like(self._step.losses[0], dtype=torch.float32))

    @_not_compiled  # type: ignore[untyped-decorator]
    def note_batch(self, batch: object, wait_seconds: float) -> None:
        self._has_loader = True
        self._step.wait_seconds += wait_seconds
        if not torch.is_grad_enabled():
            self.interruptions.note("a loader without gradients")
        elif self._first_batch is None:
            self._first_batch = script_evidence.fingerprint(batch)

    @_not_compiled  # type: ignore[untyped-decorator]
    def end_step(self, optimizer: Optimizer, skipped: bool = False) -> None:
        if self._has_finished:
            # The program caught the `SystemExit`, and went on training.
            os._exit(CUT_SHORT_STATUS)
        if self._is_off or _is_capturing() or not self._is_counted(optimizer):
            return
        step, self._step = self._step, _Step()
        step.skipped, step.interrupted = skipped, self.interruptions.end_step()
        # An optimizer that the program has dropped must not keep its memory.
        self._optimizer = weakref.proxy(optimizer)
        if self._is_connected:
            self._steps.append(step)
        elif CONTROL_VARIABLE in os.environ:
            self._connect()
        else:
            # The program's own call of `factorbench.steps` came first.
            self._is_off = True
            return
        self.wait_to_step()

    def _is_counted(self, optimizer: Optimizer) -> bool:
        parameter = next((tensor for group in optimizer.param_groups for tensor in group["params"]), None)
        self._optimizers[type(optimizer).__name__] = None
        if self._first_parameter is not None and parameter is not self._first_parameter:
            self._other_steps[id(parameter)] += 1
            if self._other_steps[id(parameter)] < _STEPS_UNTIL_TAKEOVER:
                return False
            self.interruptions.note(("a change of optimizer", id(parameter)))
        self._first_parameter = parameter
        self._other_steps.clear()
        return True

    def _connect(self) -> None:
        self._is_connected, self._devices = True, script_evidence.devices_of(self._optimizer)
        self.can_trace = bool(self._devices.gpus)
        self._on_first_step()
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        self.connect((torch.distributed.get_rank(), torch.distributed.get_world_size()) if is_distributed else None)

    def synchronize(self) -> None:
        self._devices.synchronize()

    def mark(self) -> None:
        self._devices.mark()

    def tally(self, turn: Turn) -> TurnDone:
        steps, self._steps = self._steps, []
        wait_seconds = sum(step.wait_seconds for step in steps if not step.interrupted)
        return TurnDone(
            units=len(steps),
            units_are_steps=True,
            step_seconds=self._devices.take_step_seconds(),
            losses=[step.loss() for step in steps] if any(step.losses for step in steps) else [],
            skipped_steps=sum(step.skipped for step in steps),
            interrupted_steps=[index for index, step in enumerate(steps) if step.interrupted],
            input_wait_seconds=wait_seconds if self._has_loader else None,
        )

    def trace_gpus(self, steps: int) -> Steps[GpusTraced]:
        return self._devices.trace(steps)

    def record_evidence(self) -> Steps[None]:
        if self._observed is None:
            # Tracing the GPU slows every later step, so the arithmetic is read from the host's side alone.
            recording = yield from self._devices.record(1, record_shapes=True)
            backward_passes = len(self._steps.pop().losses)
            self._observed = script_evidence.observe(
                recording.stop(), self._devices, list(self._optimizers), self._first_batch, backward_passes
            )

    def observe(self) -> Observed:
        assert self._observed is not None
        readings = script_factors.read_back(self._optimizer)
        return dataclasses.replace(self._observed, replicas=self.ranks, readings=readings)

    def before_last_answer(self) -> None:
        self._has_finished = True
        super().before_last_answer()


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _is_inside_another_optimizer() -> bool:
    """Return whether an optimizer that wraps or extends this one is still in its step, as ZeRO's is.

    A rank must not wait there, since the other ranks may need the rest of that step.
    """
    depth, frame = 0, sys._getframe().f_back
    while frame is not None:
        depth += frame.f_code.co_name == "wrapper" and frame.f_code.co_filename == _OPTIMIZER_FILE
        frame = frame.f_back
    return depth > 1


def _wrap(owner: object, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace one of torch's functions by the decorated one, which is given the original as its first argument."""
    original = getattr(owner, name)

    def replace(wrapper: Callable[..., Any]) -> None:
        # torch.compile must not trace the wrapper, and must still compile what it would have compiled.
        skipped = _not_compiled(wrapper, recursive=False)

        @functools.wraps(original)
        def call(*arguments: object, **options: object) -> Any:
            return skipped(original, *arguments, **options)

        setattr(owner, name, _not_compiled(call, recursive=False))

    return replace


def install(on_first_step: Callable[[], None]) -> None:
    hook = _Hook(on_first_step)
    os.register_at_fork(after_in_child=hook.after_fork)
    register_optimizer_step_post_hook(hook.after_optimizer)
    hook.interruptions.install()
    script_factors.apply_to_optimizers()

    @_wrap(torch.autograd, "backward")
    def backward(original: Callable[..., None], tensors: object, *arguments: object, **options: object) -> None:
        hook.note_loss(tensors)
        original(tensors, *arguments, **options)

    @_wrap(torch.amp.GradScaler, "step")
    def scaled_step(original: Callable[..., Any], scaler: Any, optimizer: Any, *rest: object, **options: object) -> Any:
        hook.note_scaler(scaler)
        calls = hook.optimizer_calls
        result = original(scaler, optimizer, *rest, **options)
        if hook.optimizer_calls == calls and isinstance(optimizer, Optimizer):
            hook.end_step(optimizer, skipped=True)
        return result

    @_wrap(dataloader._BaseDataLoaderIter, "__next__")
    def next_batch(original: Callable[..., Any], batches: object) -> Any:
        begun = time.perf_counter()
        batch = original(batches)
        hook.note_batch(batch, time.perf_counter() - begun)
        return batch
