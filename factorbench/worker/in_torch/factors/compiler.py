"""Compiles the forward pass with inductor. `GraphTrainer` applies `cudagraphs`, which captures the whole step."""

from collections.abc import Callable
from typing import Any

import torch

from factorbench.worker import system
from factorbench.worker.in_torch.factors import Forward, TorchFactor


class Apply(TorchFactor):
    levels = ("none", "inductor", "cudagraphs")

    def compile(self, forward: Forward, on_graph: Callable[[torch.fx.Graph], None]) -> Forward:
        if self.level != "inductor":
            return forward
        options: Any = {
            "post_grad_custom_pre_pass": on_graph,
            # A graph that came from a cache would not be shown to `on_graph`.
            "fx_graph_cache": False,
            "compile_threads": max(torch.get_num_threads(), len(system.pinned_cores() or ())),
        }
        return torch.compile(forward, options=options)
