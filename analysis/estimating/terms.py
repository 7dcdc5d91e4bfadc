"""The columns of a factorial model."""

import itertools
import math

import numpy as np

from factorbench.analysis.estimating import least_squares, limits
from factorbench.analysis.estimating.cells import Cells
from factorbench.analysis.estimating.least_squares import Matrix

Term = tuple[int, ...]
"""The factors of a main effect or an interaction."""


def up_to(cells: Cells, order: int) -> list[Term]:
    """Return every main effect, and every interaction of at most `order` factors."""
    varied = cells.varied
    return [term for size in range(1, min(order, len(varied)) + 1) for term in itertools.combinations(varied, size)]


def width(cells: Cells, term: Term) -> int:
    """Return the number of columns that a term takes."""
    return math.prod(len(cells.levels[factor]) - 1 for factor in term)


def columns(cells: Cells, term: Term) -> Matrix:
    """Return a term's columns, with a row for each cell, coded against the baselines."""
    column = np.zeros(len(cells.codes), np.intp)
    for factor in term:
        column = column * (len(cells.levels[factor]) - 1) + cells.codes[:, factor] - 1
    column = np.where(cells.codes[:, term].all(axis=1), column, -1)
    return least_squares.indicators(column, width(cells, term), len(cells.y))


def check_width(cells: Cells, order: int) -> None:
    """Refuse a model whose interactions are too many to fit, before any of them is listed."""
    moves = [len(levels) - 1 for levels in cells.levels]
    widths = [1] + [0] * min(order, len(moves))
    for count in moves:
        widths = [1] + [wider + narrower * count for narrower, wider in itertools.pairwise(widths)]
    limits.check(sum(widths[2:]), limits.MAX_MODEL_COLUMNS, "parameters for interactions", "give a lower --order")
