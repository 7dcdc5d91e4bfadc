from collections.abc import Callable

import torch

from factorbench.workloads.contract import Kernel, Setting
from factorbench.workloads.gemm import PROBLEMS


def build(setting: Setting) -> Kernel:
    problems = PROBLEMS.chosen(setting.size, setting.problem)

    def prepare(device: torch.device, dtype: torch.dtype, _: object) -> Callable[[], None]:
        # All problems share three buffers. The values are random, since zeros draw less power and so run faster.
        a, b, c = (
            torch.randn(max(sizes), device=device, dtype=dtype)
            for sizes in zip(*((m * k, k * n, m * n) for m, n, k, _ in problems), strict=True)
        )

        def matrix(buffer: torch.Tensor, rows: int, columns: int, way: str) -> torch.Tensor:
            """In BLAS's column-major order, unless transposed."""
            flat = buffer[: rows * columns]
            return flat.view(rows, columns) if way == "t" else flat.view(columns, rows).T

        operands = [
            (matrix(a, m, k, way[0]), matrix(b, k, n, way[1]), matrix(c, m, n, "n")) for m, n, k, way in problems
        ]

        def multiply() -> None:
            for left, right, out in operands:
                torch.mm(left, right, out=out)

        return multiply

    return Kernel(prepare, units=sum(map(PROBLEMS.flops, problems)))
