"""One step of training, or of a bare kernel, in torch."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from factorbench.protocol import Job, Observed
from factorbench.worker.loop import Tally
from factorbench.worker.torch_backend.peers import Peers
from factorbench.worker.torch_backend.witness import Witness, rounds_to_tf32
from factorbench.workloads.contract import Kernel, Training

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


class _OnDevice:
    """What every torch stepper does alike."""

    def __init__(self, peers: Peers) -> None:
        self.peers, self.device = peers, peers.device
        self._events: list[Any] = []

    def synchronize(self) -> None:
        self.peers.synchronize()

    def barrier(self) -> None:
        self.peers.barrier()

    def close(self) -> None:
        self.peers.close()

    def _timed_on_device(self, work: Callable[[], None]) -> None:
        if self.device.type != "cuda":
            return work()
        if not self._events:
            self._mark()
        work()
        self._mark()

    def _mark(self) -> None:
        self._events.append(torch.cuda.Event(enable_timing=True))
        self._events[-1].record()

    def _take_step_seconds(self) -> list[float] | None:
        events, self._events = self._events, []
        return [start.elapsed_time(end) / 1000 for start, end in itertools.pairwise(events)] or None

    def _gpu_uuids(self) -> list[str]:
        return [str(torch.cuda.get_device_properties(self.device).uuid)] if self.device.type == "cuda" else []


class KernelStepper(_OnDevice):
    def __init__(self, kernel: Kernel, peers: Peers) -> None:
        super().__init__(peers)
        self._kernel = kernel
        self._operation = kernel.prepare(self.device, peers.all_reduce)

    def step(self) -> int:
        self._timed_on_device(self._operation)
        return self._kernel.units

    def tally(self) -> Tally:
        return Tally(shm_bytes=self.peers.take_shm_bytes(), device_step_seconds=self._take_step_seconds())

    def observe(self) -> Observed:
        return Observed(
            replicas=self.peers.count,
            parameters=0,
            gradient_bytes=self._kernel.reduced_bytes,
            threads=torch.get_num_threads(),
            gpu_uuids=self._gpu_uuids(),
        )


class Trainer(_OnDevice):
    """Copy, forward, backward, optimizer. No step reads from the device, so the host runs ahead of a GPU."""

    def __init__(self, training: Training, job: Job, peers: Peers) -> None:
        super().__init__(peers)
        self._training, self._job = training, job
        self.model: nn.Module = training.model.to(self.device)
        self._forward: Callable[..., Any] = peers.distribute(self.model)
        self._optimizer = training.optimizer(self.model)
        self._batches = itertools.cycle([tuple(map(self._on_host, batch)) for batch in training.batches(job.rank)])
        self._scaler = torch.amp.GradScaler(self.device.type, enabled=job.precision == "fp16")
        self._one = torch.ones((), device=self.device)
        self._witness = Witness()
        self._steps = self._examples = self._graphs_tallied = 0
        self._losses: list[Tensor] = []
        self._scales: list[Tensor] = []

    def _on_host(self, array: Any) -> Tensor:
        tensor = torch.as_tensor(array)
        return tensor.pin_memory() if self.device.type == "cuda" else tensor

    def step(self) -> int:
        self._timed_on_device(self._train if self._steps else self._train_first)
        self._steps += 1
        return self._examples * self._training.units_per_example

    def _train_first(self) -> None:
        compiled = self._job.compiler == "inductor"
        if compiled:
            options: Any = {
                "post_grad_custom_pre_pass": self._witness.read_graph,
                # A graph that came from a cache would not be shown to the witness.
                "fx_graph_cache": False,
                "compile_threads": self._job.threads,
            }
            self._forward = torch.compile(self._forward, options=options)
        self._train(watch=None if compiled else self._witness)

    def _train(self, watch: Witness | None = None) -> None:
        *inputs, target = (tensor.to(self.device, non_blocking=True, copy=True) for tensor in next(self._batches))
        self._examples = len(target)
        if self._training.learning_rate is not None:
            for group in self._optimizer.param_groups:
                group["lr"] = self._training.learning_rate(self._steps)
        self._optimizer.zero_grad()
        with watch or contextlib.nullcontext(), self._autocast():
            loss = self._training.loss(self._forward(*inputs), target)
        self._scaler.scale(loss).backward()
        if self._scaler.is_enabled():
            self._scales.append(self._scaler.scale(self._one))
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._losses.append(loss.detach())

    def _autocast(self) -> contextlib.AbstractContextManager[Any]:
        dtype = _AUTOCAST.get(self._job.precision)
        return contextlib.nullcontext() if dtype is None else torch.autocast(self.device.type, dtype)

    def tally(self) -> Tally:
        losses, self._losses = torch.stack(self._losses).tolist(), []
        # The scaler lowers its scale exactly when it skips a step.
        scales = [*torch.stack(self._scales).tolist(), self._scaler.get_scale()] if self._scales else []
        self._scales = []
        graphs, self._graphs_tallied = (
            self._witness.compiled_graphs - self._graphs_tallied,
            self._witness.compiled_graphs,
        )
        return Tally(
            losses=losses,
            skipped_steps=sum(after < before for before, after in itertools.pairwise(scales)),
            compiled_graphs=graphs,
            shm_bytes=self.peers.take_shm_bytes(),
            device_step_seconds=self._take_step_seconds(),
        )

    def observe(self) -> Observed:
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        return Observed(
            replicas=self.peers.count,
            parameters=sum(parameter.numel() for parameter in parameters),
            gradient_bytes=sum(parameter.nbytes for parameter in parameters),
            batch=self._examples,
            threads=torch.get_num_threads(),
            gpu_uuids=self._gpu_uuids(),
            multiply_adds=dict(self._witness.multiply_adds),
            tf32=rounds_to_tf32(self.device),
            compiled_graphs=self._witness.compiled_graphs,
        )
