"""Where the variance lies: among factors, blocks and noise, and between launches or within them."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Unpack

import numpy as np
import pandas as pd
from scipy import special

from factorbench.analysis.estimating import experiment, least_squares, limits
from factorbench.analysis.estimating.cells import Cells, Experiment, Floats
from factorbench.analysis.estimating.experiment import Options
from factorbench.errors import BadInput, unknown
from factorbench.store.reader import Run

_MAX_COLUMNS = 128
"""The widest model that is fitted by default. Higher interactions are left in the residual."""


def anova(data: Run | pd.DataFrame, **options: Unpack[Options]) -> pd.DataFrame:
    """Return the type II sums of squares of the log times, or of the response if `linear`.

    `share` is each term's part of their sum. A term that the blocks or the missing cells hide has no row. The F tests
    take all cells to be equally noisy, which the intervals of `main_effects` do not.
    """
    return anova_of(experiment.of(data, **options))


def anova_of(study: Experiment) -> pd.DataFrame:
    parts = [cells for cells in study.parts if len(cells.codes) > 1]
    # Workloads with the same layout share their model, so they are fitted together.
    alike: dict[object, list[Cells]] = {}
    for cells in parts:
        alike.setdefault(cells.layout, []).append(cells)
    rows_of = {}
    for group in alike.values():
        lines = _sums_of_squares(group[0], np.column_stack([cells.y - cells.y[0] for cells in group]), study.order)
        for column, cells in enumerate(group):
            rows_of[cells.workload] = _tested([(name, df, float(squares[column])) for name, squares, df in lines])
    rows = [(cells.workload, *row) for cells in parts for row in rows_of[cells.workload]]
    return pd.DataFrame(rows, columns=["workload", "term", "df", "sum_of_squares", "F", "p", "share"])


def _sums_of_squares(cells: Cells, y: Floats, order: int | None) -> list[tuple[str, Floats, int]]:
    """Return each term's name, its sum of squares in each column of `y`, and its df. The residual comes last."""
    if order is None:
        order = 1
        while order < len(cells.factors) and least_squares.width_up_to(cells, order + 1) <= _MAX_COLUMNS:
            order += 1
    terms = least_squares.terms_up_to(cells, order)
    limits.check(len(terms), limits.MAX_MODEL_TERMS, "terms", "give a lower --order")
    columns = {term: least_squares.term_columns(cells, term)[cells.cell] for term in terms}

    @functools.cache
    def fit(kept: frozenset[least_squares.Term], block: bool) -> tuple[Floats, int]:
        """Return the residual sum of squares and its degrees of freedom."""
        # The blocks, or the factor with the most levels if that has more, are taken out and need no columns.
        parts, group = [columns[term] for term in sorted(kept)], cells.block if block else None
        factors = [term for term in sorted(kept) if len(term) == 1]
        widest = max(factors, key=lambda term: least_squares.width_of_terms(cells, term), default=None)
        if widest and least_squares.width_of_terms(cells, widest) > (0 if group is None else len(cells.blocks)):
            parts = [columns[term] for term in sorted(kept - {widest})]
            parts += [] if group is None else [least_squares.indicators(group, len(cells.blocks), len(y))]
            group = cells.codes[cells.cell, widest[0]]
        fitted = least_squares.fit(least_squares.side_by_side(parts) if parts else np.empty((len(y), 0)), y, group)
        return fitted.residual_squares, fitted.degrees_of_freedom

    def gain(narrower: tuple[Floats, int], wider: tuple[Floats, int]) -> tuple[Floats, int]:
        return np.maximum(0, narrower[0] - wider[0]), narrower[1] - wider[1]

    lines, visible = [], []
    for term in columns:
        others = frozenset(other for other in columns if not set(term) <= set(other))
        squares, df = gain(fit(others, True), fit(others | {term}, True))
        lines.append((":".join(cells.factors[factor] for factor in term), squares, df))
        if df > 0 or len(term) == 1:
            visible.append(term)
    if len(cells.blocks) > 1:
        lines.insert(0, ("block", *gain(fit(frozenset(visible), False), fit(frozenset(visible), True))))
    lines = [(name, squares, df) for name, squares, df in lines if df > 0]
    return [*lines, ("residual", *fit(frozenset(columns), True))]


def _tested(lines: Sequence[tuple[str, int, float]]) -> Iterator[tuple[object, ...]]:
    """Add F, p and the share to each term's name, df and sum of squares. The last term is the residual."""
    *effects, (_, residual_df, residual) = lines
    residual = residual if residual_df else 0.0
    total = residual + sum(squares for _, _, squares in effects) or math.nan
    for name, df, squares in effects:
        f = squares / df / (residual / residual_df) if residual > 1e-24 * total else math.nan
        yield name, df, squares, f, float(special.fdtrc(df, residual_df, f)), squares / total
    yield "residual", residual_df, residual, math.nan, math.nan, residual / total


def variance_components(table: pd.DataFrame, response: str, nesting: Sequence[str]) -> pd.DataFrame:
    """Return the variance that each level of repetition adds, by Kalibera and Jones's method.

    `nesting` names the levels from the outermost in, such as `["build", "launch"]`; the rows are the innermost. A
    negative `variance` says that its level adds nothing that these data can show.
    """
    for name in (response, *nesting):
        if name not in table:
            raise BadInput(unknown("column", name, map(str, table.columns)))
    rows = table[[*nesting, response]].dropna()
    levels = _components(rows[response], [np.zeros(len(rows), int), *(rows[name] for name in nesting)])
    components = pd.concat([level.reindex([0]) for level in levels], ignore_index=True)
    components.insert(0, "level", ["within", *reversed(nesting)])
    return components


def _components(values: "pd.Series[float]", keys: Sequence[Any]) -> Iterator[pd.DataFrame]:
    """Yield a table for each level of repetition, from the innermost out, with a row for each value of `keys[0]`."""
    means, inherited = values.set_axis(pd.MultiIndex.from_arrays(keys)), pd.Series(0.0, np.unique(keys[0]))
    for depth in range(len(keys), 0, -1):
        groups = means.groupby(level=list(range(depth)), observed=True)
        sizes = groups.size()
        parts = {"size": sizes, "df": sizes - 1, "squares": (groups.var() * (sizes - 1)).fillna(0), "weight": 1 / sizes}
        average = pd.DataFrame(parts).groupby(level=0).mean()
        spread = average.squares / average.df
        yield pd.DataFrame({"repeats": average["size"], "variance_of_means": spread, "variance": spread - inherited})
        means, inherited = groups.mean(), spread * average.weight


def between_and_within(rows: pd.DataFrame) -> pd.DataFrame:
    """Return how `y` varies between the launches of a `cell` and within one `launch`, for each `workload`."""
    rows = rows.dropna(subset="y")
    codes, workloads = pd.factorize(rows.workload, use_na_sentinel=False)
    within, between, _ = (level.variance for level in _components(rows.y, [codes, rows.cell, rows.launch]))
    between = between.clip(lower=0)
    columns = {
        "workload": workloads,
        "between_variance": between,
        "within_variance": within,
        "between_sd": between**0.5,
        "within_sd": within**0.5,
        "between_share": between / (between + within),
    }
    return pd.DataFrame(columns)[(between + within).notna()].reset_index(drop=True)
