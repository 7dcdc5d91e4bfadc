"""The most that one device does: FLOP/s in each precision, and bytes a second to and from its memory."""

import time
from collections.abc import Callable, Iterator

import torch

from factorbench.worker.torch_backend.on_device import SIXTEEN_BITS

_LONG_ENOUGH_SECONDS, _REPEATS = 0.03, 7


def timings(action: Callable[[], object], device: torch.device, repeats: int = _REPEATS) -> list[float]:
    """After one call that warms up."""
    found = []
    for _ in range(repeats + 1):
        begun = time.perf_counter()
        for _ in range(count := 10 if device.type == "cuda" else 1):
            action()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        found.append((time.perf_counter() - begun) / count)
    return found[1:]


def _rates(
    make: Callable[[int], tuple[Callable[[], object], int]], sizes: list[int], device: torch.device
) -> Iterator[float]:
    """At growing sizes, until one takes long enough: an emulated type is slow even at the first."""
    for size in sizes:
        action, flops = make(size)
        seconds = timings(action, device)
        yield from (flops / each for each in seconds)
        if min(seconds) > _LONG_ENOUGH_SECONDS:
            return


def compute(device: torch.device, precision: str) -> float:
    """The highest seen in a matmul or a convolution, since either may be the faster."""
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

    sides = [4096, 8192] if device.type == "cuda" else [256, 512, 1024, 2048]
    return max(*_rates(product, sides, device), *_rates(convolution, [1, 8, 64], device))


def memory(device: torch.device) -> list[float]:
    """STREAM's triad, in place and on arrays far larger than any cache."""
    a, b = (torch.ones(1 << (28 if device.type == "cuda" else 26), device=device) for _ in range(2))
    return [3 * a.nbytes / seconds for seconds in timings(lambda: a.add_(b, alpha=0.5), device)]
