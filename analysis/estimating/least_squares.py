"""Least squares for a factorial model, with a constant for each group of observations, such as a block."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from factorbench.analysis.estimating import limits
from factorbench.analysis.estimating.cells import Cells, Codes, Floats

Matrix = Any
"""A NumPy array if it is small, and otherwise a `scipy.sparse.csr_array`, for which SciPy has no annotations."""
_MAX_DENSE_ENTRIES = 4096
"""Up to this size, setting up a sparse matrix takes longer than all of the arithmetic on a dense one."""
Term = tuple[int, ...]
"""The factors of a main effect or an interaction."""


@dataclass(frozen=True)
class Fit:
    coefficients: Floats
    inverse: Floats
    """The coefficients' covariance, over the error variance."""
    hidden: Floats
    """A matrix whose columns are the combinations of the coefficients that the data say nothing about."""
    residual_squares: Floats
    degrees_of_freedom: int


def indicators(codes: Codes, width: int, observations: int) -> Matrix:
    """Return a row for each code, with a one in that code's column. A negative code gives a row of zeros.

    `observations` is the number of rows that the matrix will have once its rows are repeated for a fit.
    """
    if observations * width <= _MAX_DENSE_ENTRIES:
        return (codes[:, None] == np.arange(width)).astype(float)
    (rows,) = np.nonzero(codes >= 0)
    return sparse.csr_array((np.ones(len(rows)), (rows, codes[rows])), shape=(len(codes), width))


def side_by_side(parts: Sequence[Matrix]) -> Matrix:
    if any(map(sparse.issparse, parts)):
        return sparse.hstack(list(map(sparse.csr_array, parts)), "csr")
    return np.hstack(parts)


def dense(matrix: Matrix) -> Floats:
    return np.asarray(matrix.toarray() if sparse.issparse(matrix) else matrix)


def fit(x: Matrix, y: Floats, group: Codes | None) -> Fit:
    """Fit `y` to the columns of `x` and a constant for each group. Time is linear in the observations and groups.

    If `y` has several columns, each is fitted by itself.
    """
    limits.check(
        x.shape[1], limits.MAX_MODEL_COLUMNS, "parameters to fit together", "use fewer levels, or a lower --order"
    )
    group = np.zeros(len(y), np.intp) if group is None else np.unique(group, return_inverse=True)[1]
    sizes = np.bincount(group)
    members = indicators(group, len(sizes), len(y)).T

    def centred(values: Floats) -> Floats:
        return np.asarray(values - ((members @ values).T / sizes).T[group])

    sums = members @ x
    products = dense(x.T @ x)
    strengths, directions = np.linalg.eigh(products - dense(sums.T @ (sums * (1 / sizes[:, None]))))
    # A column that the groups or the other columns explain leaves only rounding errors, which must not count.
    seen = strengths > 1e-10 * products.diagonal().max(initial=1)
    inverse = directions[:, seen] / strengths[seen] @ directions[:, seen].T
    coefficients = inverse @ (x.T @ centred(y))
    residuals = centred(y - x @ coefficients)
    degrees_of_freedom = len(y) - len(sizes) - int(seen.sum())
    return Fit(coefficients, inverse, directions[:, ~seen], (residuals**2).sum(axis=0), degrees_of_freedom)


def terms_up_to(cells: Cells, order: int) -> list[Term]:
    """Return every main effect, and every interaction of at most `order` factors."""
    varied = cells.varied
    return [term for size in range(1, min(order, len(varied)) + 1) for term in itertools.combinations(varied, size)]


def width_of_terms(cells: Cells, term: Term) -> int:
    """Return the number of columns that a term takes."""
    return math.prod(len(cells.levels[factor]) - 1 for factor in term)


def term_columns(cells: Cells, term: Term) -> Matrix:
    """Return a term's columns, with a row for each cell, coded against the baselines."""
    column = np.zeros(len(cells.codes), np.intp)
    for factor in term:
        column = column * (len(cells.levels[factor]) - 1) + cells.codes[:, factor] - 1
    column = np.where(cells.codes[:, term].all(axis=1), column, -1)
    return indicators(column, width_of_terms(cells, term), len(cells.y))


def width_up_to(cells: Cells, order: int) -> int:
    """Return the number of columns that `terms_up_to` take, without listing them, since they may be far too many."""
    widths = [1] + [0] * min(order, len(cells.levels))
    for levels in cells.levels:
        widths = [1] + [wider + narrower * (len(levels) - 1) for narrower, wider in itertools.pairwise(widths)]
    return sum(widths[1:])
