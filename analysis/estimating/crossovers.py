"""Finds an effect whose average misleads, because it is very different at different levels of the other factors."""

import math
from collections.abc import Iterator

from scipy import special

from factorbench.analysis.estimating import contrasts
from factorbench.analysis.estimating.contrasts import Contrast
from factorbench.analysis.estimating.intervals import ALPHA, Estimate, Estimator

Levels = tuple[tuple[int, int], ...]
Part = tuple[Levels, Estimate]
"""Some levels of the factors that an effect is averaged over, as `Cells.in_words` takes them, and the effect there."""


def extremes(contrast: Contrast, estimator: Estimator, margin: float, equivalent: bool) -> tuple[Part, Part] | None:
    """Return the effect's least and greatest part if its average hides them, and otherwise None.

    Any average hides a change of direction. One that would be called `equivalent` also hides a part that clearly lies
    outside the margin. The parts are searched, so each is tested with Bonferroni's correction.
    """
    for parts in _splits(contrast, estimator, every_combination=equivalent):
        chance, clear = 1 - ALPHA / 2 / max(1, len(parts)), []
        for levels, estimate in parts:
            # Withholding `equivalent` is the cautious choice, so it uses the normal quantile, which is below Student's.
            freedom, size = math.inf if equivalent else estimate.degrees_of_freedom, abs(estimate.value)
            # A part must be clear of zero whatever the rounding did.
            if size > margin and size - estimate.slack > special.stdtrit(freedom, chance) * estimate.error:
                clear.append((levels, estimate))
        if len({estimate.value > 0 for _, estimate in clear}) >= (1 if equivalent else 2):
            ordered = sorted(parts if equivalent else clear, key=lambda part: part[1].value)
            return ordered[0], ordered[-1]
    return None


def _splits(contrast: Contrast, estimator: Estimator, every_combination: bool) -> Iterator[list[Part]]:
    """Split the effect by each other factor in turn, and then by all of them together."""
    if len(contrast.over) < 2:
        return
    others = contrast.others
    varied = [at for at in range(len(others)) if len({combination[at] for combination in contrast.over}) > 1]
    splits = [[at] for at in varied]
    if every_combination and len(varied) > 1:
        splits.append(varied)
    for split in splits:
        sets: dict[Levels, list[int]] = {}
        for row, combination in enumerate(contrast.over):
            sets.setdefault(tuple((others[at], combination[at]) for at in split), []).append(row)
        yield [
            (levels, estimate)
            for levels, rows in sets.items()
            if (estimate := estimator.estimate(*contrasts.weighted(contrast.sets[rows])))
        ]
