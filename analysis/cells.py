"""The one shape that the estimators take."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Codes = NDArray[np.intp]


@dataclass(frozen=True)
class Cells:
    """One workload's observations: one for each block and cell or, without blocks, one for each row."""

    workload: str | None
    factors: tuple[str, ...]
    levels: tuple[tuple[str, ...], ...]
    """For each factor, the baseline first."""
    codes: Codes
    """Cells by factors: the level that each cell has. Only cells with an observation are listed."""
    cell: Codes
    y: Floats
    """The log of the time or, if `linear`, the response itself."""
    block: Codes | None
    blocks: tuple[object, ...]
    rows: pd.DataFrame
    """The included rows, with their `y`, `cell`, `block` and evidence."""
    measure: str = ""
    resolution: Floats | None = None
    """For each cell, how far below `y` its truth may lie because the measurement is coarse."""


@dataclass(frozen=True)
class Experiment:
    parts: tuple[Cells, ...]
    linear: bool = False
    higher_is_better: bool = False
    margin: float = 0.02
    order: int | None = None
