"""Where each profiled workload lies under the device's roofs, and which kernels take its time."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pandas as pd

from factorbench.analysis.analyses.base import Analysis, Table, once
from factorbench.analysis.analyses.telemetry import blocks_caption, trials_with_metrics
from factorbench.analysis.characterizing import characterization, rooflines
from factorbench.analysis.findings import Findings
from factorbench.analysis.presenting import style
from factorbench.analysis.presenting.columns import (
    WORKLOAD,
    field,
    known_limit,
    percent,
    scaled,
)
from factorbench.analysis.report.document import Picture
from factorbench.hardware import data_sheets
from factorbench.store import limited_by

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@once
def _profiled_cells(findings: Findings) -> pd.DataFrame | None:
    """Return the step time and the work of each workload and precision, or None if nothing was profiled."""
    run, trials = findings.run, trials_with_metrics(findings)
    if trials is None or (work := characterization.counted_work(run, trials)).empty:
        return None
    baseline_trials = characterization.at_baseline(trials, [name for name in run.factors if name != "precision"])
    cells = baseline_trials.groupby(["workload", "cell", "precision"], sort=False)
    means, shares = cells.step_seconds.agg(seconds="mean", n="size"), cells[limited_by.SHARES].mean()
    means = means.assign(gpu_busy_share=shares.gpu_busy_share, limited_by=limited_by.of_rows(shares))
    return pd.merge(means.reset_index(), work)


def _roofs(findings: Findings) -> pd.DataFrame | None:
    if _profiled_cells(findings) is None:
        return None
    record = findings.record
    sheet = data_sheets.of(record.machine.gpus[0].name) if record.machine.gpus else None
    rows = []
    if record.roofs:
        rows = [
            {
                "precision": precision,
                "flops_per_second": flops_per_second,
                "bytes_per_second": record.roofs.bytes_per_second,
                "sheet_flops_per_second": 1e12 * sheet.teraflops.get(precision, math.nan) if sheet else math.nan,
                "sheet_bytes_per_second": 1e9 * sheet.memory_gigabytes_per_second if sheet else math.nan,
            }
            for precision, flops_per_second in record.roofs.flops_per_second.items()
        ]
    rates = ["flops_per_second", "bytes_per_second", "sheet_flops_per_second", "sheet_bytes_per_second"]
    return pd.DataFrame(rows, columns=["precision", *rates])


def _roofline(findings: Findings) -> pd.DataFrame | None:
    if (cells := _profiled_cells(findings)) is None:
        return None
    points = cells.assign(
        product_flops=cells.flops,
        flops=cells.flops + cells.other_flops,
        bytes=cells.operand_bytes,
        uncounted=cells.uncounted.map(", ".join),
    )
    points = points.drop(columns=["class_seconds", "operand_bytes", "other_flops"])
    return rooflines.roofline(points, findings.tables["roofs"])


def _kernel_classes(findings: Findings) -> pd.DataFrame | None:
    if (cells := _profiled_cells(findings)) is None:
        return None
    rows = [
        (cell["workload"], cell["precision"], kernels, seconds, seconds / sum(cell["class_seconds"].values()))
        for cell in cells.to_dict("records")
        for kernels, seconds in sorted(cell["class_seconds"].items())
    ]
    return pd.DataFrame(rows, columns=["workload", "precision", "kernels", "seconds", "share"])


def _kernel_classes_plot(table: pd.DataFrame, source: str) -> "Figure":
    named = table.assign(name=table.workload + " " + table.precision)
    shares = named.pivot_table("share", "name", "kernels", fill_value=0)
    with style.drawing(1.5 + 0.22 * len(shares), source) as figure:
        axes = figure.subplots()
        for index, kernels in enumerate(shares.columns):
            axes.barh(
                shares.index,
                100 * shares[kernels],
                left=100 * shares.iloc[:, :index].sum(axis=1),
                label=kernels,
                color=style.COLOURS[index % 6],
                hatch="///" if index >= 6 else "",
                edgecolor="white",
            )
        axes.set(xlabel="Share of the profiled kernels' time (%)", xlim=(0, 100), ylim=(len(shares) - 0.5, -0.5))
        figure.legend(loc="outside lower center", ncols=5)
    return figure


_ROOFLINE_CAPTION = (
    "Each workload's rate against its arithmetic for each byte of its operands. The further a point lies below the "
    "roof, the less of the device it uses"
)


def _figures(findings: Findings) -> Iterator[Picture]:
    tables, source = findings.tables, findings.source
    if tables.has_rows("roofline"):
        figure = rooflines.roofline_plot(tables["roofline"], tables["roofs"], source)
        yield Picture("roofline", figure, f"{_ROOFLINE_CAPTION}; {blocks_caption(findings)}")
        figure = _kernel_classes_plot(tables["kernel_classes"], source)
        yield Picture(
            "kernel_classes", figure, f"The share of one profiled step that each class of kernel takes. {source}."
        )


ANALYSIS = Analysis(
    tables=(
        Table(
            key="roofs",
            compute=_roofs,
            title="Roofs",
            explanation="The highest seen on one device with a rank's threads: a matmul or a convolution, and a triad.",
            columns={
                "Precision": field("precision"),
                "GFLOP/s": scaled("flops_per_second", 1e-9),
                "GB/s": scaled("bytes_per_second", 1e-9),
                "Data sheet's GFLOP/s": scaled("sheet_flops_per_second", 1e-9),
                "Data sheet's GB/s": scaled("sheet_bytes_per_second", 1e-9),
            },
        ),
        Table(
            key="roofline",
            compute=_roofline,
            title="Roofline",
            explanation="One step on one device, counted apart from the timing. Bytes are operand traffic, not DRAM "
            "counters. The roof is the one above the workload; it is not the limit of a step in which the GPU waits "
            "for the host.",
            columns={
                **WORKLOAD,
                "Precision": field("precision"),
                "GFLOP": scaled("flops", 1e-9),
                "MB": scaled("bytes", 1e-6),
                "FLOP a byte": scaled("intensity"),
                "GFLOP/s": scaled("flops_per_second", 1e-9),
                "Of peak": percent("of_peak"),
                "Of its roof": percent("of_roof"),
                "Roof": field("bound"),
                "GPU busy": percent("gpu_busy_share"),
                "Limited by": known_limit,
                "Kernels alone, GFLOP/s": scaled("kernel_flops_per_second", 1e-9),
                "Likely cause of lying above": field("cause"),
                "Uncounted": field("uncounted"),
            },
        ),
        Table(
            key="kernel_classes",
            compute=_kernel_classes,
            title="Time by class of kernel",
            explanation="From torch's profiler, over one step.",
            columns={
                **WORKLOAD,
                "Precision": field("precision"),
                "Kernels": field("kernels"),
                "ms": scaled("seconds", 1000),
                "Share": percent("share"),
            },
            in_terminal=False,
        ),
    ),
    figures=_figures,
)
