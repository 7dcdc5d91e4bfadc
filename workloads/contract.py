"""What a workload states. The backend does precision, compiler and distribution."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

SIZES = ("full", "small", "tiny")

Hyperparameters = Mapping[str, int | float | str]


@dataclass(frozen=True)
class Setting:
    """What a workload is built for."""

    size: str
    batch: int
    """Examples for each device in one step."""
    devices: int = 1
    seed: int = 0

    @property
    def global_batch(self) -> int:
        return self.batch * self.devices


@dataclass(frozen=True)
class Spec:
    """A workload, as far as it can be described without a framework."""

    title: str
    unit: str
    """The unit of work, in the plural."""
    frameworks: tuple[str, ...]
    batch: Mapping[str, int]
    """For each size, the examples that one device takes in a step."""
    hyperparameters: Callable[[Setting], Hyperparameters]
    trains: bool = True
    """False for a bare kernel, which has no model to compile or to train in another precision."""


@dataclass(frozen=True)
class Training:
    """A model and how to train it.

    The backend calls `model(*inputs)` and then `loss(output, target)`, where a batch is `(*inputs, target)`.
    """

    model: Any
    batches: Callable[[int], Iterable[tuple[Any, ...]]]
    """Given a rank, that rank's batches in host memory. They are kept, and used in a cycle."""
    loss: Callable[[Any, Any], Any]
    """The mean over one device's batch."""
    optimizer: Callable[[Any], Any]
    """Given the model, once it lies on its device."""
    learning_rate: Callable[[int], float] | None = None
    """For each step, counted from 0."""
    units_per_example: int = 1


@dataclass(frozen=True)
class Kernel:
    """One bare operation in place of a training step."""

    prepare: Callable[[Any, Callable[[Any], None]], Callable[[], None]]
    """Given the device and an in-place all-reduce over the arm's interconnect, returns the operation."""
    units: int
    """Units of work that one device does in one call."""
    reduced_bytes: int = 0
