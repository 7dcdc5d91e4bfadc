"""How much of a slower link's cost each remedy wins back, alone and together with the others."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from factorbench.analysis.estimating import intervals, measures
from factorbench.analysis.findings import Analysis, Findings, Picture, Table, records
from factorbench.analysis.presenting import style
from factorbench.analysis.presenting.columns import WORKLOAD, field, scaled, spanned
from factorbench.analysis.presenting.words import Row, number
from factorbench.design.factors.gradients import BYTES_PER_VALUE
from factorbench.store.reader import counted_trials

_REMEDIES = ("gradients", "bucket", "accumulate")
_NONE = "none"
_MAX_BARS = 40


def _with_interval(name: str, values: "pd.Series[float]", over: "pd.Series[float] | None" = None) -> dict[str, float]:
    """Return the mean of one value for each block, or its ratio to the mean of `over` by the delta method."""
    if over is not None:
        share = values.mean() / over.mean()
        values = share + (values - share * over) / over.mean()
    return intervals.with_ends(name, intervals.mean_of(values).within())


def _bytes_for_a_batch(trial: Row) -> float:
    return BYTES_PER_VALUE[trial.get("gradients", "fp32")] / int(trial.get("accumulate", 1))


def _rows(trials: pd.DataFrame, fast: str, slow: str) -> Iterator[dict[str, object]]:
    """Yield a row for each combination of remedies, from the blocks that have it and the baseline on both links."""
    seconds = trials.pivot(index="block", columns=["remedy", "interconnect"], values="batch_seconds")
    first_trials = {row["remedy"]: row for row in records(trials.drop_duplicates("remedy"))}
    for remedy in first_trials if _NONE in first_trials else ():
        cells = [(name, link) for name in (_NONE, remedy) for link in (fast, slow)]
        if not all(cell in seconds for cell in cells):
            continue
        whole = pd.concat([seconds[cell] for cell in cells], axis=1, keys=range(len(cells))).dropna()
        if whole.empty:
            continue
        plain_fast, plain_slow, with_fast, with_slow = (whole[column] for column in whole)
        cost, added = plain_slow - plain_fast, with_slow - with_fast
        row: dict[str, object] = {"remedy": remedy, "changes": first_trials[remedy]["changes"], "n": len(whole)}
        row |= {"batch_seconds": with_slow.mean(), **_with_interval("added_seconds", added)}
        # A share of a cost that may be zero would mean nothing.
        if remedy != _NONE and _with_interval("cost", cost)["cost_low"] > 0:
            row |= _with_interval("added_share", added, cost) | _with_interval("won_back", plain_slow - with_slow, cost)
            row["bytes_share"] = _bytes_for_a_batch(first_trials[remedy]) / _bytes_for_a_batch(first_trials[_NONE])
        yield row


def _remedies(findings: Findings) -> pd.DataFrame | None:
    run = findings.run
    varied = {name: run.design.factors[name][0] for name in _REMEDIES if name in run.design.factors}
    if not varied or "interconnect" not in run.design.factors or run.design.measure != "step_time":
        return None
    trials = measures.built_in(run, counted_trials(run, ignoring=[*varied, "interconnect"]))
    trials = trials[trials.parameters.notna()]
    changed = [
        [f"{name}={trial[name]}" for name, baseline in varied.items() if trial[name] != baseline]
        for trial in trials.to_dict("records")
    ]
    trials = trials.assign(
        remedy=[", ".join(changes) or _NONE for changes in changed],
        changes=list(map(len, changed)),
        batch_seconds=trials.step_seconds / (trials.accumulate.astype(int) if "accumulate" in trials else 1),
    )
    fast, *slower = run.design.factors["interconnect"]
    rows = [
        {"workload": workload, "level": slow, "baseline": fast, "cell": cell, **row}
        for (workload, cell), alike in trials.groupby(["workload", "cell"], sort=False)
        for slow in slower
        for row in sorted(_rows(alike, fast, slow), key=lambda row: str(row["changes"]))
    ]
    spans = [f"{name}{end}" for name in ("added_seconds", "added_share", "won_back") for end in ("", "_low", "_high")]
    labels = ["workload", "level", "baseline", "cell", "remedy", "changes", "n"]
    return pd.DataFrame(rows, columns=[*labels, "batch_seconds", *spans, "bytes_share"])


def _won_back(row: Row) -> str:
    return f"{row['won_back']:.0%} ({row['won_back_low']:.0%} to {row['won_back_high']:.0%})".replace("-", "−")


def _sentences(findings: Findings) -> Iterator[str]:
    if not findings.tables.has_rows("remedies"):
        return
    for _, table in findings.tables["remedies"].groupby(["workload", "level", "cell"], sort=False):
        plain, *others = records(table)
        subject = f"{plain['workload']}{' at ' + plain['cell'] if plain['cell'] else ''}: {plain['level']}"
        if not (rows := [row for row in others if row["won_back"] is not None]):
            yield f"{subject} is not shown to cost any time against {plain['baseline']}, so there is none to win back."
            continue
        text = f"{subject} adds {number(1000 * plain['added_seconds'])} ms to a batch."
        for words, candidates in (
            ("Alone", [row for row in rows if row["changes"] == 1]),
            ("Together", [row for row in rows if row["changes"] > 1]),
        ):
            if candidates:
                best = max(candidates, key=lambda row: row["won_back"])
                rivals = sum(row is not best and row["won_back_high"] >= best["won_back_low"] for row in candidates)
                text += f" {words}, {best['remedy']} wins back the most: {_won_back(best)}"
                text += f", which overlaps the interval of {rivals} more." if rivals else "."
        yield text


def _figures(findings: Findings) -> Iterator[Picture]:
    """Draw the share of a slower link's cost that each remedy wins back."""
    if not any(row["won_back"] is not None for row in findings.tables.rows("remedies")):
        return
    table, source = findings.tables["remedies"].dropna(subset="won_back")[:_MAX_BARS], findings.source
    varying = [table[name] for name in ("workload", "level", "cell") if table[name].nunique() > 1]
    labels = [", ".join(parts) for parts in zip(*varying, table.remedy, strict=True)]
    with style.drawing(1.2 + 0.25 * len(table), source) as figure:
        axes, places = figure.subplots(), np.arange(len(table))
        bars = 100 * style.error_bars(table, "won_back", "won_back_low", "won_back_high")
        axes.barh(places, 100 * table.won_back, 0.6, xerr=bars, color=style.COLOURS[0], capsize=2)
        axes.axvline(100, color=style.GREY, linestyle="--", label="as fast as the first link without a remedy")
        axes.set(yticks=places, yticklabels=labels, xlabel="The slower link's cost that is won back (%)")
        axes.invert_yaxis()
        figure.legend(loc="outside lower right")
    caption = f"What each remedy wins back. Bars are 95% intervals over {table.n.min()} blocks or more. {source}."
    yield Picture("remedies", figure, caption)


ANALYSIS = Analysis(
    tables=(
        Table(
            key="remedies",
            compute=_remedies,
            title="Remedies for the slower link",
            explanation="Times are for one batch. The added time is that of the slower link less that of the first, "
            "under the same remedies. Where the link is the limit, the share of it that is left equals the share of "
            "the bytes. What is won back includes a remedy's own cost or gain, such as fewer optimizer steps, so it "
            "can exceed 100%. 95% intervals in brackets.",
            columns={
                **WORKLOAD,
                "Link": field("level"),
                "At": field("cell"),
                "Remedies": field("remedy"),
                "Batch, ms": scaled("batch_seconds", 1000),
                "Added, ms": spanned("added_seconds", 1000),
                "Share left": spanned("added_share"),
                "Share of bytes": scaled("bytes_share"),
                "Won back": lambda row: None if row["won_back"] is None else _won_back(row),
            },
        ),
    ),
    sentences=_sentences,
    figures=_figures,
)
