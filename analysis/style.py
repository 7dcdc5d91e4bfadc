"""What all figures share."""

import contextlib
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
"""Okabe and Ito's, which the colour-blind can tell apart."""
MARKERS = "osD^vPX"
GREY = "#666666"
WIDTH_INCHES = 7.0


def series(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[(index + index // len(COLOURS)) % len(MARKERS)]}


@contextlib.contextmanager
def drawing(height_inches: float, source: str = "") -> Iterator["Figure"]:
    """A figure that needs no display and changes no global setting. `source` is printed on it, so it travels along."""
    import matplotlib
    from matplotlib.figure import Figure

    settings: dict[Any, Any] = {
        "font.size": 9,
        "axes.titlesize": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
        "legend.fontsize": 8,
        # A user's level may hold a dollar sign.
        "text.parse_math": False,
        "text.usetex": False,
    }
    with matplotlib.rc_context(settings):
        figure = Figure((WIDTH_INCHES, height_inches), layout="constrained")
        if source:
            figure.suptitle(textwrap.fill(source, 110), x=0.01, ha="left", fontsize=8, color=GREY)
        yield figure


def plain_log_ticks(axis: "Axis") -> None:
    """Ticks such as 0.5, 1 and 1.25 on a logarithmic axis, at a density that suits its range."""
    from matplotlib import ticker

    low, high = sorted(axis.get_view_interval())
    if high / low < 3:
        axis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
    else:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high / low < 300 else (1,)))
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axis.set_minor_locator(ticker.NullLocator())
