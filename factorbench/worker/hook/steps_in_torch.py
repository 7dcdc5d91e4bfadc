"""Finds where each step of an unchanged torch script ends, and makes the script take turns there."""

import dataclasses
import functools
import inspect
import itertools
import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import dataloader

from factorbench.protocol import CONTROL_VARIABLE, GpusTraced, Observe, Observed, TraceGpus, TurnDone
from factorbench.worker.hook import evidence_in_torch
from factorbench.worker.hook.evidence_in_torch import Recording
from factorbench.worker.hook.interruptions_in_torch import Interruptions
from factorbench.worker.own_loop import CUT_SHORT_STATUS, LoopSession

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
    end: Any = None
    """The CUDA event at the end of the step."""

    def loss(self) -> float:
        return sum(map(float, self.losses)) / (float(self.loss_scale) or float("nan")) if self.losses else float("nan")


class _Hook:
    """A step ends when the first optimizer that the program stepped returns again, or the loss scaler skips it."""

    def __init__(self, on_first_step: Callable[[], None]) -> None:
        self._on_first_step = on_first_step
        self.interruptions = Interruptions(self._stop_recording)
        self._session: LoopSession | None = None
        self._is_off = self._has_finished = False
        self._first_parameter: Tensor | None = None
        """The counted optimizer is known by this, so that it may be built anew for each epoch."""
        self._other_steps: Counter[int] = Counter()
        self._devices: list[torch.device] = []
        self._step = _Step()
        self._steps: list[_Step] = []
        self._turn_start: Any = None
        self._recording: Recording | None = None
        self._recorded_steps_left = 0
        self._observed = Observed(1, 0, 0)
        self._optimizers: dict[str, None] = {}
        self._first_batch: str | None = None
        self._has_loader = False
        self.optimizer_calls = 0

    def after_fork(self) -> None:
        if self._session is not None:
            self._is_off = True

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
            self._first_batch = evidence_in_torch.fingerprint(batch)

    @_not_compiled  # type: ignore[untyped-decorator]
    def end_step(self, optimizer: Optimizer, skipped: bool = False) -> None:
        if self._has_finished:
            # The program caught the `SystemExit`, and went on training.
            os._exit(CUT_SHORT_STATUS)
        if self._is_off or _is_capturing() or not self._is_counted(optimizer):
            return
        step, self._step = self._step, _Step()
        step.skipped, step.interrupted = skipped, self.interruptions.end_step()
        if self._session is None:
            self._connect(optimizer)
        elif self._recording is not None:
            self._recorded_steps_left -= 1
            if self._recorded_steps_left:
                return
            self._send_recording(self._recording, step)
        else:
            step.end = self._event()
            self._steps.append(step)
            self._session.end_step(None, 0 if step.interrupted else step.wait_seconds, self._synchronize)
        if self._session is not None and not self._session.has_turn:
            self._wait(self._session)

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

    def _connect(self, optimizer: Optimizer) -> None:
        if CONTROL_VARIABLE not in os.environ:
            # The program's own call of `factorbench.steps` came first.
            self._is_off = True
            return
        self._devices = evidence_in_torch.devices_of(optimizer)
        self._synchronize()
        self._on_first_step()
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        place = (torch.distributed.get_rank(), torch.distributed.get_world_size()) if is_distributed else None
        self._session = LoopSession(place, self._complete_turn)

    def _wait(self, session: LoopSession) -> None:
        request = session.wait_for_turn()
        if request is None:
            self._turn_start = self._event()
        elif isinstance(request, Observe | TraceGpus):
            self._recording = Recording(on_gpu=isinstance(request, TraceGpus))
            self._recorded_steps_left = request.steps if isinstance(request, TraceGpus) else 1
        else:
            self._has_finished = True
            session.finish(self._observed)

    def _stop_recording(self) -> None:
        if self._recording is not None:
            self._recording.cut_short()

    def _send_recording(self, recording: Recording, step: _Step) -> None:
        assert self._session is not None
        self._synchronize()
        self._recording = None
        if recording.on_gpu:
            self._session.send(GpusTraced() if recording.is_cut_short else recording.gpu_activity())
            return
        self._observed = evidence_in_torch.observe(
            recording, self._devices, list(self._optimizers), self._first_batch, len(step.losses)
        )
        self._session.send(self._session.with_host(self._observed))

    def _complete_turn(self, done: TurnDone) -> TurnDone:
        steps, self._steps = self._steps, []
        timed = steps[-len(done.step_seconds) :]
        step_seconds = done.step_seconds
        if self._turn_start is not None:
            # The host runs ahead of a GPU, so only the GPU's clock can tell which step a wait belongs to.
            events = [self._turn_start, *(step.end for step in steps)][-len(timed) - 1 :]
            step_seconds = [start.elapsed_time(end) / 1000 for start, end in itertools.pairwise(events)]
        losses = [step.loss() for step in steps] if any(step.losses for step in steps) else []
        return dataclasses.replace(
            done,
            step_seconds=step_seconds,
            losses=losses[-len(timed) :],
            lead_in_losses=losses[: -len(timed)],
            skipped_steps=sum(step.skipped for step in timed),
            interrupted_steps=[index for index, step in enumerate(timed) if step.interrupted],
            input_wait_seconds=done.input_wait_seconds if self._has_loader else None,
        )

    def _event(self) -> Any:
        if not self._devices or self._devices[0].type != "cuda":
            return None
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._devices[0]))
        return event

    def _synchronize(self) -> None:
        for device in self._devices:
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            else:
                getattr(torch, device.type).synchronize()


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
