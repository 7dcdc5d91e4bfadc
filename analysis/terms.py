"""The columns of a factorial model."""

import itertools
import math

import numpy as np

from factorbench.analysis.cells import Cells, Codes, Floats

Term = tuple[int, ...]
"""The factors of a main effect or an interaction."""


def up_to(cells: Cells, order: int) -> list[Term]:
    varied = [factor for factor, levels in enumerate(cells.levels) if len(levels) > 1]
    return [term for size in range(1, min(order, len(varied)) + 1) for term in itertools.combinations(varied, size)]


def width(cells: Cells, term: Term) -> int:
    return math.prod(len(cells.levels[factor]) - 1 for factor in term)


def columns(cells: Cells, term: Term) -> Floats:
    """A row for each cell, coded against the baselines."""
    found = np.ones((len(cells.codes), 1))
    for factor in term:
        own = cells.codes[:, [factor]] == np.arange(1, len(cells.levels[factor]))
        found = (found[:, :, None] * own[:, None, :]).reshape(len(cells.codes), -1)
    return found


def within(values: Floats, block: Codes | None) -> Floats:
    """Less each block's mean. Fitting these is fitting a term for each block, without a column for each."""
    if block is None:
        centred: Floats = values - values.mean(axis=0)
        return centred
    sums = np.zeros((block.max() + 1, *values.shape[1:]))
    np.add.at(sums, block, values)
    centred = values - (sums.T / np.bincount(block)).T[block]
    return centred
