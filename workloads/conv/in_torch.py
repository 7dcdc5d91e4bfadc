import math
from collections.abc import Callable

import torch

from factorbench.workloads.contract import Kernel, Setting
from factorbench.workloads.conv import PROBLEMS


def build(setting: Setting) -> Kernel:
    problems = PROBLEMS.chosen(setting.size, setting.problem)
    shapes = [
        (each[:4], (each.filters, each.channels, each.filter_height, each.filter_width), each.output)
        for each in problems
    ]

    def prepare(device: torch.device, dtype: torch.dtype, _: object) -> Callable[[], None]:
        buffers = [
            torch.randn(max(map(math.prod, role)), device=device, dtype=dtype) for role in zip(*shapes, strict=True)
        ]
        operands = [
            [
                buffer[: math.prod(shape)].view(shape).requires_grad_()
                for buffer, shape in zip(buffers, three, strict=True)
            ]
            for three in shapes
        ]

        def convolve() -> None:
            for each, (images, weights, gradient) in zip(problems, operands, strict=True):
                output = torch.nn.functional.conv2d(images, weights, stride=each.stride, padding=each.padding)
                torch.autograd.grad(output, (images, weights), gradient)

        return convolve

    return Kernel(prepare, units=sum(map(PROBLEMS.flops, problems)))
