"""The form in which the estimators take their data, whether it came from a run or from a user's table."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from factorbench.design.model import DEFAULT_MARGIN
from factorbench.store.readings import Count

Floats = NDArray[np.floating[Any]]
Codes = NDArray[np.intp]


@dataclass(frozen=True)
class Rounding:
    """What the rounding of the measurements can have done to the mean of each cell."""

    step: Floats
    """The step to which each cell's values were rounded, in the response's own unit."""
    slack: Floats
    """How far the mean may be off where all repeats were rounded alike, and else 0."""
    variance: Floats
    """What the rounding adds to the mean's variance where the repeats were rounded differently, and else 0."""


@dataclass(frozen=True)
class Rows:
    """One workload's included rows, before the repeats inside a block are averaged. The fields are as in `Cells`."""

    y: Floats
    cell: Codes
    block: Codes


@dataclass(frozen=True)
class Cells:
    """One workload's observations: one for each block and cell or, without blocks, one for each row."""

    workload: str | None
    factors: tuple[str, ...]
    levels: tuple[tuple[str, ...], ...]
    """The levels of each factor, with the baseline first."""
    codes: Codes
    """The index of each cell's level (rows) of each factor (columns). Only observed cells are listed."""
    cell: Codes
    """The index of each observation's cell."""
    y: Floats
    """The log of the time or, if `linear`, the response itself."""
    block: Codes | None
    """The index of each observation's block, or None if there are no blocks."""
    blocks: tuple[object, ...]
    """The name of each block."""
    rows: Rows
    trials: pd.DataFrame
    """The trial behind each of the `rows`. It is empty if they came from a user's table."""
    measure: str = ""
    resolution: Floats | None = None
    """The distance below `y` at which each cell's truth may lie, because its target is evaluated only now and then."""
    rounding: Rounding | None = None
    per: str | None = None
    """What a step time is the time of: `unit` of work, `step`, `optimizer_step`, `rank_step` (one rank's step), or
    what an unchanged script's progress is counted in."""
    by_count: Mapping[Count, Floats] = field(default_factory=dict)
    """For an unchanged script, `y` under the count that is used, under any that may be as right, and for a step."""
    rival_counts: tuple[Count, ...] = ()
    """The counts that may be as right."""
    otherwise: Floats | None = None
    """How far each cell's truth lies from `y` if something that was seen only once has been misjudged."""
    first_stage: int | None = None
    """The number of first blocks that give the spread, if the run could stop once its intervals were narrow."""
    may_be_fraction: bool = False
    """Whether a level that has no cell to be paired with may be estimated from the other cells."""

    def in_words(self, levels: Iterable[tuple[int, int]]) -> str:
        """Return some factors' levels, each given as a pair of indices, as text such as `a=1, b=2`."""
        return ", ".join(f"{self.factors[factor]}={self.levels[factor][level]}" for factor, level in levels)

    @property
    def layout(self) -> tuple[object, ...]:
        """A key that is equal for workloads that have the same cells in the same blocks."""
        observed = (codes.tobytes() for codes in (self.codes, self.cell, self.block) if codes is not None)
        return (*map(len, self.levels), *observed)

    @property
    def varied(self) -> list[int]:
        """The factors that have more than one level."""
        return [factor for factor, levels in enumerate(self.levels) if len(levels) > 1]


@dataclass(frozen=True)
class Experiment:
    """The observations of every workload, with the settings for their analysis."""

    parts: tuple[Cells, ...]
    linear: bool = False
    higher_is_better: bool = False
    margin: float = DEFAULT_MARGIN
    order: int | None = None
    pools_one_block: bool = False
    """Whether `order` was chosen for a run of one block, which would otherwise have no interval."""
    is_fractional: bool = False
    """Whether the measurements come from a design with a `resolution`, whose effects all list their aliases."""
