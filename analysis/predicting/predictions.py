"""What a workload's step would be on several devices and a given link, and how fast that link needs to be."""

import functools
import itertools
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from factorbench.analysis.predicting import steps
from factorbench.design import values
from factorbench.errors import BadInput, read_option
from factorbench.links import choosing
from factorbench.links.curve import Link, at_rate
from factorbench.links.model import OneDeviceStep
from factorbench.links.named import NAMED
from factorbench.store.reader import Run

Devices = int | Iterable[int]
LinkText = str | os.PathLike[str]
DEVICES = (2, 4, 8)
TARGET_EFFICIENCY = 0.95
_MIN_RATE, _MAX_RATE = 1e3, 1e14
"""The bytes per second between which the slowest link is sought."""
_RATE_COLUMNS = {
    "bytes_per_second": "step_seconds",
    "low_bytes_per_second": "low_seconds",
    "high_bytes_per_second": "high_seconds",
}
"""The columns of `slowest_links`, each with the field of `Prediction` that its rate keeps efficient."""


def predict(
    source: Run | pd.DataFrame, devices: Devices = DEVICES, links: LinkText | Iterable[LinkText] = tuple(NAMED)
) -> pd.DataFrame:
    """Predict each workload's step under DDP on several devices, from its step on one, at the same batch on each.

    >>> analysis.predict(run, devices=[2, 8], links=["nvlink", "pcie", "100gbit"])   # doctest: +SKIP

    `source` is a one-device run with `profile: on`, or its report's buckets.csv as a DataFrame. A link is a name, a
    rate, or a file of nccl-tests' output. `low_seconds` assumes that all-reduces overlap fully with the backward
    pass, and `high_seconds` that they do not overlap at all; the two are bounds of a model and no confidence
    interval. `efficiency` is the one-device step over the predicted one.
    """
    counts, chosen = device_counts(devices), choose_links(links)
    rows = []
    for (names, step), count, link in itertools.product(steps.from_source(source), counts, chosen):
        prediction = step.on(link, count)
        row = names | {"devices": count, "link": link.name} | prediction._asdict()
        efficiency = step.step_seconds / prediction.step_seconds
        rows.append(row | {"efficiency": efficiency, "one_device_seconds": step.step_seconds})
    return pd.DataFrame(rows)


def predict_step_time(
    cells: pd.DataFrame | Run, bytes_per_second: float | None = None, devices: int | None = None
) -> pd.DataFrame:
    """Add `predicted_step_seconds` at another bus bandwidth or device count, for the same batch on each device.

    `cells` is a run with `profile: on`, or a table such as the report's mechanism.csv. A table has `step_seconds`,
    `devices`, `bytes_per_second`, `latency_seconds`, and the lists `bucket_bytes` and `bucket_slack_seconds`, which
    may be JSON text. The model is that of `predict`: it takes the measured link's cost out, and puts the other's in.
    """
    table = steps.on_several_devices(cells) if isinstance(cells, Run) else cells
    if isinstance(cells, Run) and table.empty:
        needs = "a run with `profile: on`, of a torch workload on several devices"
        raise BadInput(f"{cells.path}: a prediction needs {needs}")
    steps.check_table(table, "mechanism.csv", ["devices", "bytes_per_second", "latency_seconds"])
    if (bytes_per_second is not None and not bytes_per_second > 0) or (devices is not None and devices < 1):
        raise BadInput("a prediction needs `bytes_per_second` above zero, and one device or more")
    for name in ("bucket_bytes", "bucket_slack_seconds"):
        table = table.assign(**{name: table[name].map(functools.partial(steps.list_of_numbers, name))})
    changes = {name: value for name, value in (("bytes_per_second", bytes_per_second), ("devices", devices)) if value}
    return table.assign(predicted_step_seconds=[_moved(cell, cell | changes) for cell in table.to_dict("records")])


def _moved(measured: Mapping[Any, Any], wanted: Mapping[Any, Any]) -> float:
    """Predict the step of the `measured` cell on the link and the devices of the `wanted` one."""
    old_link, new_link = (at_rate("", cell["bytes_per_second"], cell["latency_seconds"]) for cell in (measured, wanted))
    return steps.of_row(measured).without(old_link, measured["devices"]).on(new_link, wanted["devices"]).step_seconds


def checked(cells: pd.DataFrame) -> pd.DataFrame:
    """Predict each measured cell from the first that is `like` it, given only its own link and device count."""
    rows = []
    for _, alike in cells.groupby(["workload", "like"], sort=False):
        first, *others = alike.to_dict("records")
        for cell in others:
            rows.append((cell["workload"], first["cell"], cell["cell"], _moved(first, cell), cell["step_seconds"]))
    table = pd.DataFrame(rows, columns=["workload", "from_cell", "cell", "predicted_seconds", "measured_seconds"])
    return table.assign(error=table.predicted_seconds / table.measured_seconds - 1)


def slowest_links(source: Run | pd.DataFrame, devices: Devices = DEVICES) -> pd.DataFrame:
    """Find the slowest link that is predicted to keep each workload within 5% of perfect scaling.

    `bytes_per_second` is its bus bandwidth. It is `low_bytes_per_second` under full overlap, and
    `high_bytes_per_second` under none. `link` is the slowest named link that suffices. A value is missing where no
    link is fast enough.
    """
    slowest_first = sorted(NAMED.values(), key=lambda link: link.bytes_per_second)
    counts, rows = [count for count in device_counts(devices) if count > 1], []
    for (names, step), count in itertools.product(steps.from_source(source), counts):
        rates = {column: _slowest_rate(step, count, field) for column, field in _RATE_COLUMNS.items()}
        longest_seconds = step.step_seconds / TARGET_EFFICIENCY
        enough = (link.name for link in slowest_first if step.on(link, count).step_seconds <= longest_seconds)
        rows.append(names | {"devices": count, **rates, "link": next(enough, None)})
    return pd.DataFrame(rows)


def choose_links(links: LinkText | Iterable[LinkText]) -> list[Link]:
    listed = [links] if isinstance(links, str | os.PathLike) else list(links)
    if not listed:
        raise BadInput("a prediction needs at least one link")
    chosen = (read_option("link", text, lambda text: choosing.choose(text, Path())) for text in listed)
    return list(dict.fromkeys(chosen))


def device_counts(devices: Devices | Iterable[str], option: str = "devices") -> list[int]:
    listed = list(devices) if isinstance(devices, Iterable) and not isinstance(devices, str) else [devices]
    if not listed:
        raise BadInput("a prediction needs at least one number of devices")
    counts = (read_option(option, count, lambda text: values.whole(text, 1, 100_000)) for count in listed)
    return list(dict.fromkeys(counts))


def _slowest_rate(step: OneDeviceStep, devices: int, field: str) -> float:
    from scipy.optimize import brentq

    def excess_seconds(log_rate: float) -> float:
        predicted_seconds: float = getattr(step.on(at_rate("", math.exp(log_rate)), devices), field)
        return predicted_seconds - step.step_seconds / TARGET_EFFICIENCY

    low, high = math.log(_MIN_RATE), math.log(_MAX_RATE)
    if excess_seconds(high) > 0:
        return math.nan
    return math.exp(brentq(excess_seconds, low, high) if excess_seconds(low) > 0 else low)
