from collections.abc import Callable

import torch

from factorbench.workloads.contract import Kernel, Setting


def build(setting: Setting) -> Kernel:
    def prepare(device: torch.device, _: object, all_reduce: Callable[[torch.Tensor], None]) -> Callable[[], None]:
        # Zeros, because any other value would overflow under repeated sums. No transport compresses them.
        message = torch.zeros(setting.batch, device=device)
        return lambda: all_reduce(message)

    return Kernel(prepare, units=4 * setting.batch, reduced_bytes=4 * setting.batch)
