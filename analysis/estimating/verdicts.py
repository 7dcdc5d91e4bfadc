"""Turns each estimate into a verdict (equivalent, slower, faster or inconclusive), and finds what an average hides."""

import bisect
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from factorbench.analysis.estimating import contrasts
from factorbench.analysis.estimating.contrasts import Contrast
from factorbench.analysis.estimating.intervals import ALPHA, Estimate, Estimator

_POWER = 0.8
_BLOCK_COUNTS = (*range(2, 101), *range(110, 10_001, 10))
Levels = tuple[tuple[int, int], ...]
Part = tuple[Levels, Estimate]
"""Some levels of the factors that an effect is averaged over, as `Cells.in_words` takes them, and the effect there."""


@dataclass(frozen=True)
class Verdict:
    word: str
    p: float
    p_adjusted: float
    p_equivalent: float
    """The adjusted p value of the two one-sided tests for equivalence."""
    blocks_needed: int | None
    inconclusive_because: str | None = None
    """The reason: `correction` if the estimate alone would have a verdict, or `rounding` if the data are too coarse."""


def decide(estimates: Sequence[Estimate], margins: Sequence[float], slower_is: int = 1) -> list[Verdict]:
    """Judge one family of contrasts. Each kind of test is corrected by Holm's method over those that can be tested."""
    differs = [_p_differs(estimate) for estimate in estimates]
    same = [
        _beyond(margin - abs(estimate.value) - estimate.slack, estimate)
        for estimate, margin in zip(estimates, margins, strict=True)
    ]
    differs_adjusted, same_adjusted, family = holm(differs), holm(same), sum(map(_testable, estimates))
    decided = []
    for index, (estimate, margin) in enumerate(zip(estimates, margins, strict=True)):
        needed = because = None
        if same_adjusted[index] < ALPHA:
            word = "equivalent"
        elif differs_adjusted[index] < ALPHA:
            word = "slower" if estimate.value * slower_is > 0 else "faster"
        elif estimate.step is not None:
            word, because = "inconclusive", "correction" if differs[index] < ALPHA else "rounding"
        else:
            word, needed = "inconclusive", _blocks_needed(estimate, margin, family)
            because = "correction" if min(differs[index], same[index]) < ALPHA else None
        decided.append(Verdict(word, differs[index], differs_adjusted[index], same_adjusted[index], needed, because))
    return decided


def _p_differs(estimate: Estimate) -> float:
    """Return the p value that is below 5% exactly when the estimate's interval leaves out zero."""
    if not _testable(estimate):
        return math.nan
    size = abs(estimate.value)
    return min(1, max(2 * _beyond(size, estimate), _beyond(size - estimate.slack, estimate)))


def _testable(estimate: Estimate) -> bool:
    return not math.isnan(estimate.error)


def _beyond(distance: float, estimate: Estimate) -> float:
    """Return the chance of an error of more than `distance` in one direction."""
    if estimate.error < 1e-12 * max(abs(distance), 1e-3):
        return 0.0 if distance > 1e-12 else 1.0
    return float(special.stdtr(estimate.degrees_of_freedom, -distance / estimate.error))


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjust p values by Holm's method. NaN stands for no test."""
    adjusted = np.array(p_values, float)
    order = np.argsort(adjusted)[: np.count_nonzero(~np.isnan(adjusted))]
    adjusted[order] = np.minimum(1, np.maximum.accumulate(adjusted[order] * np.arange(len(order), 0, -1)))
    return [float(p) for p in adjusted]


def _blocks_needed(estimate: Estimate, margin: float, family: int) -> int | None:
    """Return the blocks with which a new run reaches a verdict four times in five, at this effect and spread."""
    if not _testable(estimate) or not estimate.error:
        return None

    def is_enough(blocks: int) -> bool:
        error, size = estimate.error * math.sqrt(estimate.n / blocks), abs(estimate.value)
        two_sided, one_sided, power = _quantiles(blocks, family)
        if size / error >= two_sided + power:
            return True
        near, far = (margin - size) / error - one_sided, (margin + size) / error - one_sided
        # With the near end of the margin out of reach, the power is a half at most, and need not be computed.
        return near > 0 and special.stdtr(blocks - 1, near) + special.stdtr(blocks - 1, far) - 1 >= _POWER

    # More blocks never lower the power.
    position = bisect.bisect_left(_BLOCK_COUNTS, True, bisect.bisect(_BLOCK_COUNTS, estimate.n), key=is_enough)
    return _BLOCK_COUNTS[position] if position < len(_BLOCK_COUNTS) else None


@functools.lru_cache(maxsize=len(_BLOCK_COUNTS))
def _quantiles(blocks: int, family: int) -> list[float]:
    return list(map(float, special.stdtrit(blocks - 1, [1 - ALPHA / 2 / family, 1 - ALPHA / family, _POWER])))


def hidden_extremes(
    contrast: Contrast, estimator: Estimator, margin: float, equivalent: bool
) -> tuple[Part, Part] | None:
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
