"""The measured steps that predictions start from, as tables: made from a run, or read from a user's DataFrame."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from factorbench.analysis.estimating import intervals
from factorbench.errors import BadInput
from factorbench.links.curve import ring_share
from factorbench.links.model import OneDeviceStep
from factorbench.readers import json_text
from factorbench.store import limited_by
from factorbench.store.reader import Run, counted_trials, details, in_words, main_trials

_OF_A_STEP = ("step_seconds", "bucket_bytes", "bucket_slack_seconds")


def on_one_device(run: Run) -> pd.DataFrame:
    """Return a row for each one-device cell whose buckets were recorded. It is the report's buckets.csv."""
    # On one device the interconnect changes nothing, so its levels are repeats of one cell.
    trials = counted_trials(run, ignoring=["interconnect", "devices"])
    recorded = details(run, "buckets", trials, ["workload", "cell", "step_seconds", *limited_by.SHARES])
    rows = []
    for (workload, cell), repeats in recorded.groupby(["workload", "cell"], sort=False):
        bucket_bytes = repeats.bucket_bytes.iloc[0]
        alike = repeats[[sizes == bucket_bytes for sizes in repeats.bucket_bytes]]
        per_byte = alike.processor_seconds_per_byte.astype(float)
        shares = repeats[limited_by.SHARES].mean()
        limit = limited_by.from_shares(*shares)
        rows.append(
            {
                "workload": workload,
                "cell": cell,
                "n": len(repeats),
                "step_seconds": repeats.step_seconds.mean(),
                "limited_by": limit,
                "busy_share": _busy_share(limit, shares.gpu_busy_share, shares.input_wait_share),
                "bucket_bytes": bucket_bytes,
                "bucket_slack_seconds": np.median(alike.bucket_slack_seconds.tolist(), axis=0).tolist(),
                "copy_seconds": alike.copy_seconds.median(),
                "processor_seconds_per_byte": per_byte[per_byte > 0].median(),
            }
        )
    return pd.DataFrame(rows)


def _busy_share(limit: str, gpu_busy_share: float, input_wait_share: float) -> float:
    """The gaps between the kernels of a step that the device limits are no slack, so that step counts as all busy."""
    if limit not in ("host", "input"):
        return 1.0
    return 1 - input_wait_share if math.isnan(gpu_busy_share) else gpu_busy_share


def on_several_devices(run: Run) -> pd.DataFrame:
    """Return a row for each cell whose all-reduce was profiled. It is the report's mechanism.csv."""
    trials = counted_trials(run)
    # Cells are alike if only the link or, at the same batch for a device, the device count tells them apart.
    others = [name for name in run.factors if name not in ("interconnect", "devices")]
    trials = trials.assign(like=in_words(trials, ["device_batch", *others]))
    carried = ["workload", "cell", "like", "devices", "step_seconds", "gradient_bytes"]
    cells = details(run, "communication", trials, carried).groupby(["workload", "cell", "like"], sort=False)
    return pd.DataFrame([_mechanism(repeats) for _, repeats in cells])


def _mechanism(trials: pd.DataFrame) -> dict[str, object]:
    first = trials.iloc[0]
    step_seconds, latency_seconds = trials.step_seconds.mean(), trials.latency_seconds.median()
    share = ring_share(first.devices)
    largest_seconds = trials.largest_bucket_seconds.median()
    bytes_per_second = share * max(first.bucket_bytes) / max(largest_seconds - latency_seconds, largest_seconds / 10)
    waits = intervals.mean_of(trials.synced_step_seconds - trials.unsynced_step_seconds)
    exposed_seconds, exposed_low, exposed_high = waits.within(0, step_seconds)
    slack_seconds = [slacks for slacks in trials.bucket_slack_seconds if len(slacks) == len(first.bucket_bytes)]
    mean_bytes_per_second = share * first.gradient_bytes / step_seconds
    return {
        **{name: first[name] for name in ("workload", "cell", "like", "devices")},
        "n": len(trials),
        "step_seconds": step_seconds,
        "gradient_bytes": first.gradient_bytes,
        "bucket_bytes": first.bucket_bytes,
        "bucket_slack_seconds": np.median(slack_seconds, axis=0).tolist(),
        "latency_seconds": latency_seconds,
        "bytes_per_second": bytes_per_second,
        "mean_bytes_per_second": mean_bytes_per_second,
        "link_use": mean_bytes_per_second / bytes_per_second,
        "exposed_seconds": exposed_seconds,
        "exposed_share": exposed_seconds / step_seconds,
        "exposed_low": exposed_low,
        "exposed_high": exposed_high,
    }


def check_table(table: object, name: str, more_columns: Sequence[str]) -> None:
    """Refuse a user's table unless it has the columns of a step and `more_columns`, as the report's `name` does."""
    if not isinstance(table, pd.DataFrame):
        raise BadInput(f"a prediction starts from a run or a DataFrame, not a {type(table).__name__}")
    needed = (*more_columns, *_OF_A_STEP)
    if lacking := [column for column in needed if column not in table]:
        raise BadInput(f"the table has no column {lacking[0]!r}; like a report's {name}, it needs {', '.join(needed)}")


def from_source(source: Run | pd.DataFrame) -> list[tuple[dict[str, Any], OneDeviceStep]]:
    """Return the `workload` and `cell` of each step on one device, and the step."""
    table = on_one_device(source) if isinstance(source, Run) else source
    if isinstance(source, Run) and table.empty:
        raise BadInput(f"{source.path}: {_why_no_buckets(source)}")
    check_table(table, "buckets.csv", ["workload"])
    if table.empty:
        raise BadInput("the table has no rows")
    if "devices" in table and (pd.to_numeric(table.devices, errors="coerce") > 1).any():
        raise BadInput(
            "the table holds steps on several devices; give the report's buckets.csv, whose steps are on one"
        )
    return [
        ({"workload": str(row["workload"]), "cell": "" if pd.isna(row.get("cell")) else str(row["cell"])}, of_row(row))
        for row in table.to_dict("records")
    ]


def _why_no_buckets(run: Run) -> str:
    needs = "a prediction needs a torch workload that trains on one device, with `profile: on` and `compiler: none`"
    if not run.design.profile:
        return f"{needs}, and this design has no `profile: on`"
    trials = main_trials(run)
    if not (trials.devices == 1).any():
        return f"{needs}, and this run has no finished trial on one device"
    return f"{needs}. No trial here recorded its buckets; a run from before they were recorded must be repeated"


def of_row(row: Mapping[Any, Any]) -> OneDeviceStep:
    """Check a table's row, and return its step."""
    subject = row.get("workload", "the table")

    def number(name: str, most: float = math.inf) -> float | None:
        if pd.isna(value := row.get(name)):
            return None
        if not isinstance(value, Real) or not 0 <= float(value) <= most or math.isinf(value):
            limit = "or more" if math.isinf(most) else f"to {most:g}"
            raise BadInput(f"{subject}: {name} is {str(value)[:60]!r}, and must be a number from 0 {limit}")
        return float(value)

    sizes, slacks = (list_of_numbers(name, row[name]) for name in ("bucket_bytes", "bucket_slack_seconds"))
    if not sizes or len(sizes) != len(slacks) or not all(0 <= value < math.inf for value in (*sizes, *slacks)):
        raise BadInput(f"{subject}: bucket_bytes and bucket_slack_seconds need a value of 0 or more for each bucket")
    if not (step_seconds := number("step_seconds")):
        raise BadInput(f"{subject}: step_seconds must be above zero")
    busy_share, copy_seconds = number("busy_share", most=1), number("copy_seconds") or 0
    busy_share = 1 if busy_share is None else busy_share
    return OneDeviceStep(step_seconds, sizes, slacks, busy_share, copy_seconds, number("processor_seconds_per_byte"))


def list_of_numbers(name: str, value: Any) -> list[float]:
    """Read a table's cell that holds a list, which a CSV file gives as JSON text."""
    try:
        numbers = list(json_text.loads(value) if isinstance(value, str) else value)
        if all(isinstance(number, Real) for number in numbers):
            return numbers
    except (ValueError, TypeError):
        pass
    raise BadInput(f"{name} is {str(value)[:60]!r}, and must be a list of numbers")
