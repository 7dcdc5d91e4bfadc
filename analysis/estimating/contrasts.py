"""Which cells each effect compares, and with what weights."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from factorbench.analysis.estimating import least_squares, limits
from factorbench.analysis.estimating.cells import Cells, Codes, Floats
from factorbench.analysis.estimating.least_squares import Term, dense

_MAX_COLUMNS, _MAX_CELLS = 128, 4096
_MAX_TERMS = 5000
"""Aliases are sought among interactions of two, three and four factors, as far as there are no more than this many."""
_MAX_FACTORS_FOR_INTERACTIONS = 24
Kind = Callable[[Cells], Iterator["Contrast"]]
"""One of the functions `main`, `interactions` and `simple`."""
_SIGNS = {2: np.array([-1, 1]), 4: np.array([1, -1, -1, 1])}
"""The sign of each cell in a matched set: of two cells for a difference, and of four for an interaction."""


class Fraction:
    """Estimates effects where no two cells differ in just one factor, as in a fractional design, and finds aliases.

    An effect is then a coefficient of the model with main effects alone, written as weights on the cells. In a regular
    fraction, that is the mean of the cells at the level less the mean of those at the baseline.
    """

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


@dataclass(frozen=True)
class Contrast:
    changed: Mapping[int, int]
    """Each factor that moves from its baseline, and the level that it moves to."""
    held: Mapping[int, int]
    """Each factor that is held at one level, and that level."""
    others: list[int]
    """The factors over which the contrast is averaged."""
    sets: Codes
    """A row for each matched set of cells that was observed, which starts with the baseline's cell."""
    over: tuple[tuple[int, ...], ...]
    """The other factors' levels in each set. The contrast averages the sets with equal weights."""
    fitted: Floats | None = None
    """A weight for every cell, if no set was matched and the cells form a fraction that gives the contrast."""
    aliases: tuple[str, ...] = ()
    """The interactions that a `fitted` contrast cannot be told apart from."""

    @cached_property
    def used_and_weights(self) -> tuple[Codes, Floats]:
        """The cells that have a weight, in order, and their weights."""
        if self.fitted is None:
            return weighted(self.sets)
        (used,) = np.nonzero(self.fitted)
        return used, self.fitted[used]


def weighted(sets: Codes) -> tuple[Codes, Floats]:
    """Return the cells of some matched sets in order, with their weights in a difference or a difference of two."""
    order = np.argsort(sets, axis=None)
    return sets.ravel()[order], _SIGNS[sets.shape[1]][order % sets.shape[1]] / max(1, len(sets))


def _contrasts(cells: Cells, changed: tuple[int, ...], held: tuple[int, ...] = ()) -> Iterator[Contrast]:
    """Return the contrast for each move of the `changed` factors at each level of the `held` ones."""
    others = [factor for factor in range(len(cells.factors)) if factor not in changed and factor not in held]
    cell_at: dict[tuple[int, ...], dict[tuple[int, ...], int]] = {}
    keys = (map(tuple, cells.codes[:, factors].tolist()) for factors in (list(changed), [*held, *others]))
    for cell, (levels, rest) in enumerate(zip(*keys, strict=True)):
        cell_at.setdefault(rest, {})[levels] = cell
    matched: dict[tuple[int, ...], dict[tuple[int, ...], list[int]]] = {}
    for rest, cell_by_levels in sorted(cell_at.items()):
        for levels in filter(all, cell_by_levels):
            corners = list(itertools.product(*((0, level) for level in levels)))
            # A cell whose partner is missing would bring the other factors' effects in with it.
            if all(corner in cell_by_levels for corner in corners):
                sets = matched.setdefault((*levels, *rest[: len(held)]), {})
                sets[rest[len(held) :]] = [cell_by_levels[corner] for corner in corners]
    moves = [range(1, len(cells.levels[factor])) for factor in changed]
    for levels in itertools.product(*moves, *(range(len(cells.levels[factor])) for factor in held)):
        sets = matched.get(levels, {})
        yield Contrast(
            changed=dict(zip(changed, levels, strict=False)),
            held=dict(zip(held, levels[len(changed) :], strict=True)),
            others=others,
            sets=np.array(list(sets.values()), np.intp).reshape(len(sets), 2 ** len(changed)),
            over=tuple(sets),
        )


def _completed(contrast: Contrast, fraction: Fraction) -> Contrast:
    """Return the contrast, with weights from the fraction if it has no matched set."""
    if len(contrast.sets) or (weights := fraction.weights(contrast.changed)) is None:
        return contrast
    return replace(contrast, fitted=weights, aliases=fraction.aliases(contrast.changed, weights))


def main(cells: Cells) -> Iterator[Contrast]:
    """Yield a contrast for each level of each factor against its baseline."""
    fraction = Fraction(cells)
    for factor in cells.varied:
        yield from (_completed(contrast, fraction) for contrast in _contrasts(cells, (factor,)))


def interactions(cells: Cells) -> Iterator[Contrast]:
    """Yield a contrast for each pair of changes in two factors."""
    is_fraction = len(cells.varied) > 2 and any(contrast.fitted is not None for contrast in main(cells))
    fraction = Fraction(cells)
    for pair in itertools.combinations(cells.varied, 2):
        for contrast in _contrasts(cells, pair):
            yield _completed(contrast, fraction) if is_fraction else contrast


def simple(cells: Cells) -> Iterator[Contrast]:
    """Yield a contrast for each change at each level of another factor."""
    for factor, given in itertools.permutations(cells.varied, 2):
        yield from _contrasts(cells, (factor,), (given,))


def check_count(parts: Iterable[Cells], kind: Kind) -> None:
    """Refuse workloads that have too many contrasts of this kind between them, before any is made."""
    count = 0
    for cells in parts:
        moves = [len(cells.levels[factor]) - 1 for factor in cells.varied]
        if kind is main:
            count += sum(moves)
        elif kind is interactions:
            count += sum(map(math.prod, itertools.combinations(moves, 2)))
        else:
            count += sum(one * (other + 1) for one, other in itertools.permutations(moves, 2))
    limits.check(count, limits.MAX_COMPARISONS, "comparisons", "name fewer factors, or give one of them as --by")


def averaged_over(cells: Cells, contrast: Contrast) -> str:
    """Describe the other factors' levels that a contrast covers."""
    others = contrast.others
    if contrast.fitted is not None:
        return f"a fraction of {', '.join(cells.factors[factor] for factor in others)}"
    used = [sorted({combination[position] for combination in contrast.over}) for position in range(len(others))]

    def named(factor: int, codes: list[int]) -> str:
        return f"{cells.factors[factor]}={'|'.join(cells.levels[factor][code] for code in codes)}"

    if math.prod(map(len, used)) == len(contrast.over):
        return ", ".join(map(named, others, used))
    return "; ".join(cells.in_words(zip(others, combination, strict=True)) for combination in contrast.over)
