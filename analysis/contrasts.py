"""Which cells each effect compares, and with what weights."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from factorbench.analysis.cells import Cells, Floats


@dataclass(frozen=True)
class Contrast:
    changed: Mapping[int, int]
    """Each factor that moves from its baseline, and the level that it moves to."""
    held: Mapping[int, int]
    weights: Floats
    """For each cell. All are zero where no matched set of cells was observed."""
    over: tuple[tuple[int, ...], ...]
    """The combinations of the other factors' levels that it averages, with equal weights."""


def between(cells: Cells, changed: Mapping[int, int], held: Mapping[int, int]) -> Contrast:
    """One changed factor gives a difference, and two a difference of differences."""
    others = [factor for factor in range(len(cells.factors)) if factor not in changed and factor not in held]
    eligible = np.ones(len(cells.codes), bool)
    signs = np.ones(len(cells.codes))
    for factor, level in held.items():
        eligible &= cells.codes[:, factor] == level
    for factor, level in changed.items():
        eligible &= np.isin(cells.codes[:, factor], (0, level))
        signs *= np.where(cells.codes[:, factor] == level, 1, -1)
    sets: dict[tuple[int, ...], list[int]] = {}
    for cell in np.flatnonzero(eligible).tolist():
        sets.setdefault(tuple(cells.codes[cell, others].tolist()), []).append(cell)
    # A cell whose partner is missing would bring the other factors' effects in with it.
    matched = {combination: members for combination, members in sets.items() if len(members) == 2 ** len(changed)}
    weights = np.zeros(len(cells.codes))
    for members in matched.values():
        weights[members] = signs[members] / len(matched)
    return Contrast(changed, held, weights, tuple(matched))


def _moves(cells: Cells, factor: int) -> range:
    return range(1, len(cells.levels[factor]))


def main(cells: Cells) -> Iterator[Contrast]:
    for factor in range(len(cells.factors)):
        yield from (between(cells, {factor: level}, {}) for level in _moves(cells, factor))


def interactions(cells: Cells) -> Iterator[Contrast]:
    for first, second in itertools.combinations(range(len(cells.factors)), 2):
        for one, other in itertools.product(_moves(cells, first), _moves(cells, second)):
            yield between(cells, {first: one, second: other}, {})


def simple(cells: Cells) -> Iterator[Contrast]:
    for factor, given in itertools.permutations(range(len(cells.factors)), 2):
        if len(cells.levels[given]) > 1:
            for level, at in itertools.product(_moves(cells, factor), range(len(cells.levels[given]))):
                yield between(cells, {factor: level}, {given: at})


def averaged_over(cells: Cells, contrast: Contrast) -> str:
    """The other factors' levels that a contrast covers, in words."""
    others = [at for at in range(len(cells.factors)) if at not in contrast.changed and at not in contrast.held]
    used = [sorted({combination[at] for combination in contrast.over}) for at in range(len(others))]

    def named(factor: int, codes: list[int]) -> str:
        return f"{cells.factors[factor]}={'|'.join(cells.levels[factor][code] for code in codes)}"

    if np.prod([len(codes) for codes in used]) == len(contrast.over):
        return ", ".join(map(named, others, used))
    return "; ".join(", ".join(map(named, others, ([code] for code in each))) for each in contrast.over)
