"""Estimates effects where no two cells differ in just one factor, as in a fractional design, and finds their aliases.

An effect is then a coefficient of the model with main effects alone, written as weights on the cells. In a regular
fraction, that is the mean of the cells at the level less the mean of those at the baseline.
"""

import itertools
import math
from collections.abc import Mapping
from functools import cached_property

import numpy as np

from factorbench.analysis.estimating import least_squares
from factorbench.analysis.estimating.cells import Cells, Floats
from factorbench.analysis.estimating.least_squares import Term, dense

_MAX_COLUMNS, _MAX_CELLS = 128, 4096
_MAX_TERMS = 5000
"""Aliases are sought among interactions of two, three and four factors, as far as there are no more than this many."""
_MAX_FACTORS_FOR_INTERACTIONS = 24


class Fraction:
    def __init__(self, cells: Cells) -> None:
        self._cells = cells
        self._varied = cells.varied

    def _width(self, *factors: int) -> int:
        return least_squares.width_of_terms(self._cells, factors)

    @cached_property
    def _model(self) -> Floats | None:
        """The columns of a constant and of every main effect, or None if these cells are not to be fitted."""
        cells = self._cells
        width = 1 + sum(map(self._width, self._varied))
        if not cells.may_be_fraction or width > _MAX_COLUMNS or not 2 < len(cells.codes) <= _MAX_CELLS:
            return None
        columns = [dense(least_squares.term_columns(cells, (factor,))) for factor in self._varied]
        return np.hstack([np.ones((len(cells.codes), 1)), *columns])

    def weights(self, changed: Mapping[int, int]) -> Floats | None:
        """Return each cell's weight in a main effect or an interaction, or None if main effects would hide it."""
        model = self._model
        if model is None or (len(changed) > 1 and len(self._varied) > _MAX_FACTORS_FOR_INTERACTIONS):
            return None
        if len(changed) == 1:
            ((factor, level),) = changed.items()
            column = sum(self._width(earlier) for earlier in self._varied if earlier < factor) + level
        else:
            (first, first_level), (second, second_level) = changed.items()
            if self._width(first, second) > _MAX_COLUMNS:
                return None
            column = model.shape[1] + (first_level - 1) * self._width(second) + second_level - 1
            model = np.hstack([model, dense(least_squares.term_columns(self._cells, (first, second)))])
        wanted = np.eye(model.shape[1])[column]
        weights = np.linalg.lstsq(model.T, wanted, rcond=None)[0]
        if not np.allclose(weights @ model, wanted, atol=1e-8):
            return None
        return np.asarray(np.where(np.abs(weights) < 1e-10, 0, weights))

    def aliases(self, changed: Mapping[int, int], weights: Floats) -> tuple[str, ...]:
        """Return the other interactions that these weights pick up. Those of four factors are listed only if alone."""
        own_term, names, has_lower_order = tuple(changed), [], False
        own_size = np.abs(weights @ self._centred(own_term)).max()
        for term, columns in self._interactions:
            if len(term) > 3 and has_lower_order:
                break
            size = np.abs(weights @ columns).max()
            if term != own_term and size > 1e-6 * own_size:
                name = " × ".join(self._cells.factors[factor] for factor in term)
                has_lower_order = has_lower_order or len(term) <= 3
                names.append(name if math.isclose(size, own_size) else f"{name} (in part)")
        return tuple(names)

    @cached_property
    def _interactions(self) -> list[tuple[Term, Floats]]:
        terms: list[Term] = []
        for order in (2, 3, 4):
            count = math.comb(len(self._varied), order)
            if order == 2 or (count <= _MAX_TERMS and count * len(self._cells.codes) <= _MAX_TERMS * _MAX_COLUMNS):
                terms += itertools.combinations(self._varied, order)
        return [(term, self._centred(term)) for term in terms if self._width(*term) <= _MAX_COLUMNS]

    def _centred(self, term: Term) -> Floats:
        """Return a term's columns in a coding that sums to zero over each factor's levels, which is ±1 for two."""
        product: Floats = np.ones((len(self._cells.codes), 1))
        for factor in term:
            count = len(self._cells.levels[factor])
            coded = count * (self._cells.codes[:, [factor]] == np.arange(1, count)) - 1
            product = (product[:, :, None] * coded[:, None, :]).reshape(len(product), -1)
        return product
