"""Runs a bare kernel in torch, with one call as one step."""

import contextlib

import torch

from factorbench.protocol import Job, Profiled
from factorbench.store.readings import Observed
from factorbench.worker.in_torch.arithmetic import rounds_to_tf32
from factorbench.worker.in_torch.factors.precision import SIXTEEN_BITS
from factorbench.worker.torch_backend import profiling
from factorbench.worker.torch_backend.counting import DtypeRecorder
from factorbench.worker.torch_backend.peers import OnDevice, Peers
from factorbench.workloads.contract import Kernel


class KernelStepper(OnDevice):
    def __init__(self, kernel: Kernel, job: Job, peers: Peers) -> None:
        super().__init__(job, peers)
        self._kernel = kernel
        self._operation = kernel.prepare(
            peers.device, SIXTEEN_BITS.get(job.levels["precision"], torch.float32), peers.all_reduce
        )
        self._recorder = DtypeRecorder()
        self._watch_next_step = not kernel.reduced_bytes

    def step(self) -> int:
        # The first call autotunes cuDNN, so it must wait for the warm-up, in which this arm has the GPU to itself.
        with self._recorder if self._watch_next_step else contextlib.nullcontext():
            self._operation()
        self._watch_next_step = False
        return self._kernel.units * self.peers.stands_for

    def profile(self, with_work: bool) -> Profiled:
        curve = None
        if self._kernel.reduced_bytes and self.peers.count > 1:
            curve = profiling.all_reduce_curve(self._kernel.reduced_bytes, self.peers)
        work = profiling.work(self._operation, self.peers) if with_work else None
        return Profiled(work, all_reduce_curve=curve)

    def observe(self) -> Observed:
        return Observed(
            replicas=self.peers.count,
            gradient_bytes=self._kernel.reduced_bytes,
            threads=torch.get_num_threads(),
            gpu_uuids=self.peers.uuids,
            multiply_adds=dict(self._recorder.multiply_adds),
            tf32=rounds_to_tf32(self.peers.device),
        )
