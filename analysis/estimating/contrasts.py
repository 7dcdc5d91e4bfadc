"""Which cells each effect compares, and with what weights."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from factorbench.analysis.estimating import limits
from factorbench.analysis.estimating.cells import Cells, Codes, Floats
from factorbench.analysis.estimating.fractions import Fraction

Kind = Callable[[Cells], Iterator["Contrast"]]
"""One of the functions `main`, `interactions` and `simple`."""
_SIGNS = {2: np.array([-1, 1]), 4: np.array([1, -1, -1, 1])}
"""The sign of each cell in a matched set: of two cells for a difference, and of four for an interaction."""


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
