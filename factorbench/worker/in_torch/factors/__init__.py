"""What factors do inside torch. The module `NAME.py` here applies the factor NAME, with its class `Apply`.

Those that decide how gradients are summed, such as `accumulate` and `parallelism`, are applied by our trainers.
"""

import contextlib
import pkgutil
from collections.abc import Callable, Collection, Mapping
from importlib import import_module
from typing import Any

from torch import fx, nn
from torch.optim import Optimizer

Forward = Callable[..., Any]


class TorchFactor:
    """One level of one factor in a process. A subclass overrides the methods that it needs.

    Our trainer calls all of them. The hook in an unchanged script calls the first four, since it has no hold of the
    script's model or of its forward pass.
    """

    levels: Collection[str] | None = None
    """The levels that it can apply, or None for any."""

    def __init__(self, level: str) -> None:
        self.level = level

    def set_switches(self) -> None:
        """Set what holds for the whole process, before any model is built."""

    def ddp_options(self) -> dict[str, Any]:
        """Return keyword arguments for `DistributedDataParallel`."""
        return {}

    def change_optimizer(self, optimizer: Optimizer) -> None:
        """Change an optimizer that has just been built."""

    def read_back(self, model: Forward | None, optimizer: Optimizer) -> Any:
        """Return JSON for the factor's `judge`, after some steps.

        `model` is wrapped by DDP, but not compiled. It is None for a script that does not use DDP.
        """
        return None

    def change_model(self, model: nn.Module) -> None:
        """Change the model in place, before it moves to its device."""

    def compile(self, forward: Forward, on_graph: Callable[[fx.Graph], None]) -> Forward:
        """Return what is called in place of the forward pass. Each graph that is compiled goes to `on_graph`."""
        return forward

    def around_forward(self, device_type: str) -> contextlib.AbstractContextManager[Any]:
        """Return the context in which the forward pass and the loss run."""
        return contextlib.nullcontext()


def for_levels(levels: Mapping[str, str]) -> dict[str, TorchFactor]:
    """Return an instance for each of the levels whose factor has a module here."""
    modules = {module.name for module in pkgutil.iter_modules(__path__)}
    return {name: import_module(f"{__name__}.{name}").Apply(levels[name]) for name in levels if name in modules}


def ddp_options(factors: Mapping[str, TorchFactor]) -> dict[str, Any]:
    return {key: value for factor in factors.values() for key, value in factor.ddp_options().items()}


def read_back(factors: Mapping[str, TorchFactor], model: Forward | None, optimizer: Optimizer) -> dict[str, Any]:
    readings = {name: factor.read_back(model, optimizer) for name, factor in factors.items()}
    return {name: reading for name, reading in readings.items() if reading is not None}
