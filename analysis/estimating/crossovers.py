"""Finds an effect whose average misleads, because it is very different at different levels of the other factors."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from scipy import special

from factorbench.analysis.estimating import contrasts
from factorbench.analysis.estimating.cells import Cells
from factorbench.analysis.estimating.contrasts import Contrast
from factorbench.analysis.estimating.intervals import ALPHA, Estimate, Estimator


@dataclass(frozen=True)
class Part:
    """An effect at some levels of the factors that it is averaged over."""

    at: str
    estimate: Estimate


def extremes(
    cells: Cells, contrast: Contrast, estimator: Estimator, margin: float, equivalent: bool
) -> tuple[Part, Part] | None:
    """Return the effect's least and greatest part if its average hides them, and otherwise None.

    Any average hides a change of direction. One that would be called `equivalent` also hides a part that clearly lies
    outside the margin. The parts are searched, so each is tested with Bonferroni's correction.
    """
    for parts in _splits(cells, contrast, estimator, every_combination=equivalent):
        outside = [part for part in parts if abs(part.estimate.value) > margin]
        chance = 1 - ALPHA / 2 / max(1, len(parts))
        # Withholding `equivalent` is the cautious choice, so it uses the normal quantile, which is below Student's.
        clear = [
            part
            for part in outside
            if _is_clear(
                part.estimate, special.stdtrit(math.inf if equivalent else part.estimate.degrees_of_freedom, chance)
            )
        ]
        if len({part.estimate.value > 0 for part in clear}) >= (1 if equivalent else 2):
            ordered = sorted(parts if equivalent else clear, key=lambda part: part.estimate.value)
            return ordered[0], ordered[-1]
    return None


def _is_clear(estimate: Estimate, standard_errors: float) -> bool:
    """Return whether an estimate lies more than this many standard errors from zero, whatever the rounding did."""
    return abs(estimate.value) - estimate.slack > standard_errors * estimate.error


def _splits(cells: Cells, contrast: Contrast, estimator: Estimator, every_combination: bool) -> Iterator[list[Part]]:
    """Split the effect by each other factor in turn, and then by all of them together."""
    if len(contrast.over) < 2:
        return
    others = contrasts.other_factors(cells, contrast)
    varied = [at for at in range(len(others)) if len({combination[at] for combination in contrast.over}) > 1]
    splits = [[at] for at in varied]
    if every_combination and len(varied) > 1:
        splits.append(varied)
    for split in splits:
        sets: dict[tuple[tuple[int, int], ...], list[int]] = {}
        for row, combination in enumerate(contrast.over):
            sets.setdefault(tuple((others[at], combination[at]) for at in split), []).append(row)
        yield [
            Part(cells.in_words(at), estimate)
            for at, rows in sets.items()
            if (estimate := estimator.estimate(*contrasts.weighted(contrast.sets[rows])))
        ]
