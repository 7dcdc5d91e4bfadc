"""A contrast's estimate and standard error. The block, or without blocks the row, is the replicate."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy import special

from factorbench.analysis import terms
from factorbench.analysis.cells import Cells, Floats

ALPHA = 0.05


@dataclass(frozen=True)
class Estimate:
    value: float
    n: int
    method: str
    error: float = math.nan
    """The standard error, or NaN where the data cannot give one."""
    freedom: float = math.nan
    by_block: dict[object, float] = field(default_factory=dict)

    @property
    def interval(self) -> tuple[float, float]:
        half = float(special.stdtrit(self.freedom, 1 - ALPHA / 2)) * self.error
        return self.value - half, self.value + half


def over_blocks(by_block: dict[object, float]) -> Estimate:
    values, n = np.array(list(by_block.values())), len(by_block)
    if n == 1:
        return Estimate(float(values[0]), 1, "one block gives no interval", by_block=by_block)
    error = float(values.std(ddof=1)) / math.sqrt(n)
    return Estimate(float(values.mean()), n, "t over blocks", error, n - 1, by_block)


def difference(one: Estimate, other: Estimate) -> Estimate:
    """Of two independent estimates, with Welch's degrees of freedom."""
    error, freedom = _welch(np.array([one.error, other.error]) ** 2, np.array([one.freedom, other.freedom]))
    return Estimate(one.value - other.value, min(one.n, other.n), "Welch", error, freedom)


def _welch(variances: Floats, freedoms: Floats) -> tuple[float, float]:
    total = float(variances.sum())
    return math.sqrt(total), total**2 / float((variances**2 / freedoms).sum()) if total else float(freedoms.sum())


class Estimator:
    def __init__(self, cells: Cells, order: int | None = None) -> None:
        self._cells, self._order = cells, order
        # Values such as 1000000000000.4 lose their last digits in a sum unless they are centred first.
        self._y = cells.y - (cells.y[0] if len(cells.y) else 0)
        self._counts = np.bincount(cells.cell, minlength=len(cells.codes))

    def estimate(self, weights: Floats) -> Estimate | None:
        """None where the data cannot tell the contrast from the blocks, or hold none of its cells."""
        found, coarse = self._from_spread(weights), self._cells.resolution
        if found is None or coarse is None or math.isnan(found.error):
            return found
        # At worst, every cell on one side of the contrast lies as low as it can.
        finest = max(float(weights.clip(0) @ coarse), float(-weights.clip(max=0) @ coarse))
        floor = finest / float(special.stdtrit(found.freedom, 1 - ALPHA / 2))
        return (
            found if floor <= found.error else replace(found, error=floor, method="as coarse as the evaluation period")
        )

    def _from_spread(self, weights: Floats) -> Estimate | None:
        used = np.flatnonzero(weights)
        if not len(used):
            return None
        if self._cells.block is None:
            if self._counts[used].min() > 1:
                return self._between_rows(weights[used], used)
            return self._from_model(weights, int(self._counts[used].min()))
        values = self._by_block[:, used]
        complete = np.flatnonzero(~np.isnan(values).any(axis=1))
        if len(complete) < 2:
            touched = int((~np.isnan(values)).any(axis=1).sum())
            modelled = self._from_model(weights, touched) if touched > 1 or self._order else None
            if not len(complete) or (modelled is not None and not math.isnan(modelled.error)):
                return modelled
        contrasts = values[complete] @ weights[used]
        return over_blocks({self._cells.blocks[at]: float(each) for at, each in zip(complete, contrasts, strict=True)})

    @cached_property
    def _by_block(self) -> Floats:
        table = np.full((len(self._cells.blocks), len(self._cells.codes)), np.nan)
        table[self._cells.block, self._cells.cell] = self._y
        return table

    def _between_rows(self, weights: Floats, used: np.ndarray) -> Estimate:
        cell, counts = self._cells.cell, self._counts[used]
        means = np.bincount(cell, self._y) / self._counts
        variances = np.bincount(cell, (self._y - means[cell]) ** 2)[used] / (counts - 1)
        error, freedom = _welch(weights**2 * variances / counts, counts - 1.0)
        return Estimate(float(weights @ means[used]), int(counts.min()), "Welch, over rows", error, freedom)

    @cached_property
    def _model(self) -> tuple[Floats, Floats, Floats, Floats, float, int]:
        cells = self._cells
        if self._order is None:
            of_cells = np.eye(len(cells.codes))
        else:
            of_cells = np.hstack([terms.columns(cells, term) for term in terms.up_to(cells, self._order)])
        x, y = terms.within(of_cells[cells.cell], cells.block), terms.within(self._y, cells.block)
        information = x.T @ x
        inverse = np.linalg.pinv(information, 1e-10, hermitian=True)
        coefficients = inverse @ (x.T @ y)
        projection = inverse @ information
        freedom = len(y) - max(1, len(cells.blocks)) - round(float(np.trace(projection)))
        variance = float(((y - x @ coefficients) ** 2).sum()) / freedom if freedom else math.nan
        return of_cells, coefficients, inverse, projection, variance, freedom

    def _from_model(self, weights: Floats, n: int) -> Estimate | None:
        """Least squares, for incomplete blocks and cells without repeats. It takes all cells to be equally noisy."""
        of_cells, coefficients, inverse, projection, variance, freedom = self._model
        combination = weights @ of_cells
        if not combination.round(9).any() or not np.allclose(combination @ projection, combination, atol=1e-6):
            return None
        value = float(combination @ coefficients)
        if not freedom:
            return Estimate(value, n, "no repeats, so no interval")
        error = math.sqrt(variance * float(combination @ inverse @ combination))
        return Estimate(value, n, "least squares, with pooled error", error, freedom)
