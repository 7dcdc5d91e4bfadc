"""How narrow each workload's main effects are, and how narrow more blocks would make them."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from scipy import special

from factorbench.analysis.estimating import contrasts, effects, experiment
from factorbench.analysis.estimating.effects import Effect
from factorbench.analysis.estimating.intervals import ALPHA, Estimate, Method, exponential
from factorbench.design.model import Convergence
from factorbench.errors import BadInput
from factorbench.store.reader import Run

_MIN_TURNS = 3


def half_width(estimate: Estimate) -> float:
    """Return the share by which the interval of a ratio reaches above it, or NaN if there is no interval."""
    return exponential(estimate.interval[1] - estimate.value) - 1


def is_narrow(estimate: Estimate, until: float, first_stage: int) -> bool:
    """Apply the stopping rule to one effect. It looks only at the interval's width, and never at its position."""
    return estimate.n >= first_stage and half_width(estimate) <= until


def of_run(run: Run) -> dict[str, Convergence]:
    """Return the precision of each workload that has run, by its label."""
    try:
        study = experiment.of(run)
        main = effects.estimated(study, contrasts.main)
    except BadInput:
        # The run goes on to its last block, and its report then names the cause.
        return {}
    design, trials = run.design, run.trials[~run.trials.check]
    precisions = {}
    for cells in study.parts:
        own = [effect for effect in main if effect.cells is cells]
        spreads = [(effect.estimate, _spread(effect, effect.estimate, run)) for effect in own if effect.estimate]
        blocks = int(trials.block[trials.workload == cells.workload].max())
        is_reached = False
        if design.until and design.first_stage and design.factors:
            # An effect that has no estimate after the first stage would gain none from more blocks either.
            narrow = (is_narrow(estimate, design.until, design.first_stage) for estimate, _ in spreads)
            is_reached = blocks >= design.first_stage and all(narrow)
        expected = functools.partial(_half_width_after, spreads, design.first_stage)
        precisions[str(cells.workload)] = Convergence(blocks, is_reached, expected)
    return precisions


def _half_width_after(spreads: Sequence[tuple[Estimate, float]], first_stage: int | None, blocks: int) -> float:
    widths = []
    for estimate, spread in spreads:
        degrees_of_freedom = blocks - 1
        if first_stage and (estimate.method is Method.TWO_STAGES or estimate.n < first_stage):
            degrees_of_freedom = min(blocks, first_stage) - 1
        quantile = float(special.stdtrit(degrees_of_freedom, 1 - ALPHA / 2))
        widths.append(exponential(quantile * spread / math.sqrt(blocks) + estimate.slack) - 1)
    return float(np.max(widths)) if widths else math.nan


def _spread(effect: Effect, estimate: Estimate, run: Run) -> float:
    """Estimate the standard deviation of one block's contrast. Before the third block, the turns help to show it."""
    between_blocks = estimate.error * math.sqrt(estimate.n)
    return between_blocks if estimate.n > 2 else float(np.fmax(between_blocks, _spread_of_turns(effect, run)))


def _spread_of_turns(effect: Effect, run: Run) -> float:
    """Return the noise that the last block's turns leave in the contrast. Launches may differ by more than that."""
    rows, (used, weights) = effect.cells.rows, effect.contrast.used_and_weights
    trials = effect.cells.trials.set_index(rows.cell)[rows.block == rows.block.max()].reindex(used)
    turns = run.turns[run.turns.trial.isin(trials.trial) & (run.turns.units > 0)]
    if trials.trial.isna().any() or effect.cells.by_count or not (trials.measure == "step_time").all():
        return math.nan
    logs = turns.assign(y=np.log(turns.seconds / turns.units)).pivot(index="turn", columns="trial", values="y")
    logs = logs.reindex(columns=trials.trial)
    if logs.count().min() < _MIN_TURNS:
        return math.nan
    if (trials.schedule == "turns").all():
        # The arms of one round share the machine's drift.
        rounds = logs.dropna().to_numpy() @ weights
        return float(rounds.std(ddof=1)) / math.sqrt(len(rounds)) if len(rounds) > 1 else math.nan
    return math.sqrt(weights**2 @ logs.sem().to_numpy() ** 2)
