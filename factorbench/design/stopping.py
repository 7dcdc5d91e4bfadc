"""What the conductor is told, between blocks, about how precise a run's effects are so far."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Convergence:
    """The state of one workload's main effects."""

    blocks: int
    """The number of the last block that the workload has run."""
    is_reached: bool
    """Whether every interval is as narrow as the design's `until` asks."""
    half_width_after: Callable[[int], float]
    """A function that gives the widest interval to expect after so many blocks, as a share, or NaN if unknown."""


Assess = Callable[[Path], Mapping[str, Convergence]]
"""A function that reads a run folder and returns each workload's precision, by its label."""
