"""Figures that characterize workloads: their roofline, their likeness, their scaling and their predicted steps."""

import math
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from factorbench.analysis.predicting import steps
from factorbench.analysis.predicting.predictions import TARGET_EFFICIENCY, device_counts
from factorbench.analysis.presenting import style
from factorbench.links.curve import at_rate
from factorbench.links.named import NAMED
from factorbench.store.reader import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def efficiency_plot(source: Run | pd.DataFrame, devices: int = 8, caption: str = "") -> "Figure":
    """Plot predicted scaling efficiency against bus bandwidth, with the named links marked at their peaks."""
    (count, *_), rows = device_counts(devices), steps.from_source(source)
    peaks = sorted((link.bytes_per_second / 1e9, link.name) for link in NAMED.values())
    gigabytes_per_second = np.geomspace(0.01, 1000, 101)
    caption = f"{caption}. " if caption else ""
    caption += f"Predicted for {count} devices from one; a band spans full overlap to none."
    with style.drawing(3.8 + 0.17 * math.ceil(len(rows) / 4), caption) as figure:
        axes = figure.subplots()
        for index, (names, step) in enumerate(rows):
            predicted = [step.on(at_rate("", 1e9 * rate), count) for rate in gigabytes_per_second]
            expected, best, worst = 100 * step.step_seconds / np.transpose(predicted)
            look, label = style.series(index), " ".join(filter(None, names.values()))[:40]
            axes.plot(gigabytes_per_second, expected, linewidth=1, markersize=3, markevery=10, label=label, **look)
            axes.fill_between(gigabytes_per_second, worst, best, color=look["color"], alpha=0.1, linewidth=0)
        axes.axhline(100 * TARGET_EFFICIENCY, color=style.GREY, linestyle="--", linewidth=0.8, label="95% of perfect")
        for peak, name in peaks:
            axes.axvline(peak, color=style.GREY, linestyle=":", linewidth=0.6)
            axes.text(peak, 2, name, rotation=90, ha="right", va="bottom", fontsize=7, color=style.GREY)
        axes.set(xscale="log", xlim=(0.01, 1000), ylim=(0, 102))
        axes.set(xlabel="Bus bandwidth of the all-reduce (GB/s)", ylabel="Predicted scaling efficiency (%)")
        style.plain_log_ticks(axes.xaxis)
        figure.legend(loc="outside lower center", ncols=4, fontsize=7)
    return figure


def prediction_plot(table: pd.DataFrame, source: str) -> "Figure":
    with style.drawing(3.8, source) as figure:
        axes = figure.subplots()
        for index, (cell, rows) in enumerate(table.groupby("cell", sort=False)):
            axes.plot(
                1000 * rows.measured_seconds,
                100 * rows.error,
                linestyle="",
                markersize=4,
                label=cell,
                **style.series(index),
            )
        axes.axhline(0, color=style.GREY, linewidth=0.8, label="exact")
        axes.set(xscale="log", xlabel="Measured step (ms)", ylabel="Predicted less measured (% of measured)")
        axes.margins(0.12)
        style.plain_log_ticks(axes.xaxis)
        figure.legend(loc="outside lower center", ncols=2)
        style.name_points(axes, 1000 * table.measured_seconds, 100 * table.error, table.workload)
    return figure
