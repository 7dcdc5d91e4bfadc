"""Measures a device's peak FLOP/s and memory bandwidth for its roofs, and a host's rates for `doctor --probe`."""

import itertools
import json
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.cuda import nccl

from factorbench import protocol
from factorbench.worker import system, torch_backend
from factorbench.worker.in_torch.factors.precision import SIXTEEN_BITS

_LONG_ENOUGH_SECONDS, _REPEATS = 0.03, 7
_MESSAGE_FLOATS = 1 << 24


def main(request_json: str) -> None:
    platform, precisions, cores = json.loads(request_json)
    system.pin(cores)
    device, flops = torch.device(platform), {}
    for precision in precisions:
        torch_backend.set_switches({"precision": precision})
        flops[precision] = compute(device, precision)
    protocol.answer({"flops_per_second": flops, "bytes_per_second": max(memory(device))})


def timings(action: Callable[[], object], device: torch.device) -> list[float]:
    """Return the seconds that one call of `action` takes in each repeat, after one repeat that warms up."""
    seconds = []
    for _ in range(_REPEATS + 1):
        begun = time.perf_counter()
        for _ in range(count := 10 if device.type == "cuda" else 1):
            action()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        seconds.append((time.perf_counter() - begun) / count)
    return seconds[1:]


def _rates(
    make: Callable[[int], tuple[Callable[[], object], int]], sizes: list[int], device: torch.device
) -> Iterator[float]:
    """Yield FLOP/s at growing sizes until one takes long enough. An emulated dtype is slow even at the smallest."""
    for size in sizes:
        action, flops = make(size)
        seconds = timings(action, device)
        yield from (flops / call_seconds for call_seconds in seconds)
        if min(seconds) > _LONG_ENOUGH_SECONDS:
            return


def compute(device: torch.device, precision: str) -> float:
    """Return the highest FLOP/s of a matmul or a convolution, since either may be the faster."""
    dtype = SIXTEEN_BITS.get(precision, torch.float32)

    def product(side: int) -> tuple[Callable[[], object], int]:
        a, b, c = (torch.randn(side, side, device=device, dtype=dtype) for _ in range(3))
        return lambda: torch.mm(a, b, out=c), 2 * side**3

    def convolution(batch: int) -> tuple[Callable[[], object], int]:
        x, weights = (
            torch.randn(n, 128, side, side, device=device, dtype=dtype) for n, side in ((batch, 30), (128, 1))
        )
        x = x.to(memory_format=torch.channels_last)
        # A 1×1 filter, because Winograd's method does a 3×3 one in fewer operations than are counted.
        return lambda: torch.nn.functional.conv2d(x, weights), 2 * x.numel() * 128

    def fp8_product(side: int) -> tuple[Callable[[], object], int]:
        a, b = (torch.randn(side, side, device=device).to(torch.float8_e4m3fn) for _ in range(2))
        scale = torch.ones((), device=device)
        return lambda: torch._scaled_mm(a, b.T, scale, scale, out_dtype=torch.bfloat16), 2 * side**3

    sides = [4096, 8192] if device.type == "cuda" else [256, 512, 1024, 2048]
    if precision == "fp8":
        return max(_rates(fp8_product, sides, device))
    return max(*_rates(product, sides, device), *_rates(convolution, [1, 8, 64], device))


def memory(device: torch.device) -> list[float]:
    """Return the bytes per second of STREAM's triad, run in place on arrays that are far larger than any cache."""
    a, b = (torch.ones(1 << (28 if device.type == "cuda" else 26), device=device) for _ in range(2))
    return [3 * a.nbytes / seconds for seconds in timings(lambda: a.add_(b, alpha=0.5), device)]


def probe_host(names_json: str) -> None:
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
