"""Optimizers that several torch workloads share."""

from typing import Any

import torch
from torch import nn


def momentum_sgd(model: nn.Module, momentum: float, weight_decay: float, nesterov: bool = False) -> torch.optim.SGD:
    """Fused, so that a loss scaler can skip a step without the host waiting for the device."""
    optimizer = torch.optim.SGD(
        model.parameters(), momentum=momentum, weight_decay=weight_decay, nesterov=nesterov, fused=True
    )
    # Fused SGD leaves its buffers uninitialised when the scaler skips the first step, and then reads them.
    for parameter in model.parameters():
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


class Lamb(torch.optim.Optimizer):
    """Adam's update, scaled for each tensor to the size of its weights (You and others, 2020). torch has none."""

    def __init__(self, model: nn.Module, weight_decay: float) -> None:
        matrices = [each for each in model.parameters() if each.ndim > 1]
        vectors = [each for each in model.parameters() if each.ndim <= 1]
        # As in BERT's reference, biases and norms neither decay nor are rescaled.
        groups: list[dict[str, Any]] = [{"params": matrices, "decay": weight_decay}, {"params": vectors, "decay": None}]
        super().__init__(groups, {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-6, "steps": 0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights, (first, second) = group["params"], group["betas"]
            gradients = [each.grad for each in weights]
            if not group["steps"]:
                for each in weights:
                    self.state[each] = {"mean": torch.zeros_like(each), "square": torch.zeros_like(each)}
            group["steps"] += 1
            means, squares = ([self.state[each][name] for each in weights] for name in ("mean", "square"))
            torch._foreach_lerp_(means, gradients, 1 - first)
            torch._foreach_mul_(squares, second)
            torch._foreach_addcmul_(squares, gradients, gradients, 1 - second)
            updates = torch._foreach_div(squares, 1 - second ** group["steps"])
            torch._foreach_sqrt_(updates)
            torch._foreach_add_(updates, group["eps"])
            torch._foreach_reciprocal_(updates)
            torch._foreach_mul_(updates, means)
            torch._foreach_div_(updates, 1 - first ** group["steps"])
            if group["decay"] is not None:
                torch._foreach_add_(updates, weights, alpha=group["decay"])
                size, stride = (torch.stack(torch._foreach_norm(each)) for each in (weights, updates))
                torch._foreach_mul_(updates, torch.where(size * stride > 0, size / stride, 1).unbind())
            torch._foreach_add_(weights, updates, alpha=-group["lr"])
