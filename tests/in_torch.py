"""Builds the bundled workloads in torch, steps them without the conductor, and watches their operations."""

import dataclasses
import multiprocessing

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from factorbench import workloads
from factorbench.worker.torch_backend.peers import Peers
from factorbench.worker.torch_backend.trainer import Trainer
from factorbench.workloads.contract import Setting
from tests import support


def built(name, size, batch, devices=1):
    torch.manual_seed(0)
    return workloads.implementation(name, "torch").build(Setting(size, batch, devices, seed=0))


def process_pool(processes):
    """Return a pool of new processes. They are forked from one server, so that torch is imported only once for all."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo", "torchvision", "pytest"])
    return context.Pool(processes)


def trainer(training, device="cpu", **fields):
    job = support.job(**fields)
    return Trainer(training, job, Peers(job, torch.device(device)))


class _NoRandomFills(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return args[0] if func.overloadpacket.__name__ in ("normal_", "uniform_") else func(*args, **(kwargs or {}))


def built_without_values(name, size, batch):
    """Build on the CPU, but leave the random weights undrawn. That takes seconds, and a move to `meta` drops them."""
    with _NoRandomFills():
        return built(name, size, batch)


class OneDevice(TorchDispatchMode):
    """`meta` alone lets some stray CPU tensors through, where CUDA would raise."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        devices = {each.device.type for each in tree_leaves((args, kwargs)) if torch.is_tensor(each) and each.ndim}
        assert len(devices) <= 1, f"{func} mixes {devices}"
        return func(*args, **(kwargs or {}))


def step_on_meta(training):
    # Fused optimizers refuse the meta device.
    stepper = trainer(
        dataclasses.replace(training, optimizer=lambda model: torch.optim.SGD(model.parameters())), "meta"
    )
    with OneDevice():
        stepper.step()
    return stepper.model


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        self.names.append(operation.overloadpacket.__name__)
        return operation(*arguments, **keywords or {})
