"""Optimizers that several torch workloads share."""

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
