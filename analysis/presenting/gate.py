"""Decides whether a result passes `--fail-if`."""

from collections.abc import Iterator, Sequence

from factorbench.analysis.presenting.words import Row, change_name


def failures(effects: Sequence[Row], not_estimated: Sequence[Row], condition: str, margin: float) -> Iterator[str]:
    """Yield a sentence for each main effect that fails the gate. A change that was not measured passes neither."""
    if not effects and not not_estimated:
        yield "nothing was compared"
    for row in (*not_estimated, *effects):
        name = change_name(row)
        if row.get("high") is None:
            yield f"{name} has no interval, and so no verdict"
        elif row["verdict"] == "slower":
            yield f"{name} is slower"
        elif condition == "not-equivalent" and not _is_harmless(row, margin):
            yield f"{name} is not shown to be within {100 * margin:g}% of the baseline, or faster"


def _is_harmless(row: Row, margin: float) -> bool:
    if row["verdict"] in ("equivalent", "faster"):
        return True
    # An interval from 0.95 to 1.01 gives neither verdict, but rules out any slowdown that matters.
    hides_something = row["inconclusive_because"] in ("interaction", "cap")
    return "ratio" in row and row["high"] <= 1 + margin and not hides_something
