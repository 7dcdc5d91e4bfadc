"""Measures the compute, memory, copy and all-reduce rates of a host, for `doctor --probe`."""

import itertools
import json
import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.cuda import nccl

from factorbench import protocol
from factorbench.worker import torch_backend
from factorbench.worker.torch_backend.roofs import memory, timings

_MESSAGE_FLOATS = 1 << 24


def main(names_json: str) -> None:
    """Answer with each rate by its name. The names are those of the visible GPUs in order, and none for the CPU."""
    names = json.loads(names_json)
    torch_backend.set_switches({"precision": "fp32"})
    devices = {name: torch.device("cuda", index) for index, name in enumerate(names)} or {"cpu": torch.device("cpu")}
    rates = {}
    for name, device in devices.items():
        side = 4096 if names else 1024
        a, on_device = torch.randn(side, side, device=device), torch.zeros(_MESSAGE_FLOATS, device=device)
        on_host = torch.ones(_MESSAGE_FLOATS, pin_memory=bool(names))
        rates[f"{name} compute, FLOP/s"] = 2 * side**3 / statistics.median(timings(partial(torch.mm, a, a), device))
        rates[f"{name} memory, bytes/s"] = statistics.median(memory(device))
        rates[f"{name} copy, bytes/s"] = on_host.nbytes / statistics.median(
            timings(partial(on_device.copy_, on_host), device)
        )
    for pair in itertools.combinations(names, 2):
        messages = [torch.zeros(_MESSAGE_FLOATS, device=devices[name]) for name in pair]
        seconds = statistics.median(timings(partial(nccl.all_reduce, messages), messages[0].device))
        rates[f"{'-'.join(pair)} all-reduce, bytes/s"] = messages[0].nbytes / seconds
    protocol.answer(rates if names else rates | {"cpu all-reduce, bytes/s": 4 * _MESSAGE_FLOATS / _gloo_seconds()})


def _gloo_seconds() -> float:
    """Return the time of one Gloo all-reduce between two ranks, which run as two threads."""
    gloo: Any = dist
    store = gloo.HashStore()

    def rank(number: int) -> float:
        group, message = gloo.ProcessGroupGloo(store, number, 2), torch.zeros(_MESSAGE_FLOATS)
        seconds = statistics.median(timings(lambda: group.allreduce([message]).wait(), message.device))
        group.barrier().wait()
        return seconds

    with ThreadPoolExecutor(2) as pool:
        return max(pool.map(rank, range(2)))
