"""Ways to show a row's value as a column of text."""

from collections.abc import Callable, Mapping

from factorbench.analysis.presenting.words import Row, compared, number, p_value, ratio, span, verdict

Column = Callable[[Row], object]
"""A function that gives a row's entry in one column, or None to leave it empty."""
Columns = Mapping[str, Column]


def field(name: str) -> Column:
    """Show the value as it is."""
    return lambda row: row.get(name)


def scaled(name: str, by: float = 1) -> Column:
    """Show the value times `by`, to three digits."""
    return lambda row: None if row.get(name) is None else number(row[name] * by)


def percent(name: str) -> Column:
    """Show a fraction as a percentage."""
    return lambda row: None if row[name] is None else f"{row[name]:.1%}"


def with_span(name: str, low: str, high: str, by: float = 1) -> Column:
    """Show the value times `by`, followed by its interval in brackets."""

    def show(row: Row) -> str | None:
        if row[name] is None:
            return None
        return number(row[name] * by) + ("" if row[low] is None else f" ({span(row[low] * by, row[high] * by)})")

    return show


def spanned(name: str, by: float = 1) -> Column:
    """Show a value whose interval is in the columns `NAME_low` and `NAME_high`."""
    return with_span(name, f"{name}_low", f"{name}_high", by)


def known_limit(row: Row) -> str | None:
    """Leave `unknown` empty, so that a table in which no limit is known has no such column."""
    return None if row["limited_by"] == "unknown" else row["limited_by"]


WORKLOAD: Columns = {"Workload": field("workload")}
CHANGE: Columns = {**WORKLOAD, "Change": lambda row: f"{row['factor']}: {' vs '.join(compared(row))}"}
ESTIMATE: Columns = {
    "Ratio": lambda row: ratio(row.get("ratio")),
    "Difference": lambda row: number(row.get("difference"), 4),
    "95% interval": lambda row: span(row["low"], row["high"], "ratio" in row),
    "n": field("n"),
}
ESTIMATE_AND_VERDICT: Columns = {
    **ESTIMATE,
    "p (Holm)": lambda row: p_value(row["p_adjusted"]),
    "Verdict": verdict,
    "Evidence": field("evidence"),
    "Limited by": known_limit,
}
