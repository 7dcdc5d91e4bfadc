"""Turns the counters that Nsight Compute gives for one launch into its time, FLOPs and DRAM bytes.

A counter has several names. `sm__` and `smsp__` count the same instructions, and a total may be given as `.sum`, as
`.sum.per_second` or as `.sum.per_cycle_elapsed`.
"""

import re

from factorbench.readers.reading import SECONDS_IN

NEEDED = re.compile(r"cycles_elapsed|time_duration|^Duration$|dram__bytes|sass_thread_inst_executed_op_[fhd]|tensor")
"""Matches the name of every metric that this module may use."""
_MULTIPLES = {"": 1, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15}
_COUNT = re.compile(r"([KMGTP]?)(?:bytes?|[hH]z|cycles?|inst|ops?|%|)")
_TOTAL = re.compile(r"(sm|smsp|dram)__(\w+)\.sum(|\.per_second|\.per_cycle_elapsed)")
_DOUBLED = re.compile(r"derived__(smsp__\w+)_x2")
_SCALAR = re.compile(r"sass_thread_inst_executed_op_([fhd])(add|mul|fma)_pred_on")
_TYPES = {"f": "fp32", "h": "fp16", "d": "fp64"}


def scale(unit: str) -> float | None:
    """Return the factor that turns a value into seconds, bytes and counts, or None if its unit is unknown."""
    factors = []
    for part in unit.split("/"):
        count = _COUNT.fullmatch(part)
        if (factor := SECONDS_IN.get(part) or (count and _MULTIPLES[count[1]])) is None:
            return None
        factors.append(factor)
    return factors[0] / factors[1] if len(factors) == 2 else factors[0]


def _seconds(metrics: dict[str, float]) -> float | None:
    for name in ("gpu__time_duration.sum", "Duration", "gpu__time_duration.avg", "gpu__time_duration.max"):
        if metrics.get(name):
            return metrics[name]
    for unit in ("sm", "smsp", "gpc", "lts", "l1tex", "dram", "sys"):
        cycles = metrics.get(f"{unit}__cycles_elapsed.avg") or metrics.get(f"{unit}__cycles_elapsed.max")
        if cycles and (rate := _hertz(metrics, unit)):
            return cycles / rate
    return None


def _hertz(metrics: dict[str, float], unit: str) -> float | None:
    # These three share a clock.
    units = (unit, "sm", "smsp", "gpc") if unit in ("sm", "smsp", "gpc") else (unit,)
    names = [f"{each}__cycles_elapsed.{kind}.per_second" for each in units for kind in ("avg", "max")]
    return next(filter(None, map(metrics.get, names)), None)


def _counts(metrics: dict[str, float], seconds: float | None) -> dict[str, float]:
    """Return each counter's total, under its name without a prefix or a suffix."""
    # The roofline's section gives fused multiply-adds doubled, for each cycle.
    doubled = {
        f"{match[1]}.sum.per_cycle_elapsed": value / 2
        for name, value in metrics.items()
        if (match := _DOUBLED.fullmatch(name))
    }
    exact, from_rates = {}, {}
    for name, value in (doubled | metrics).items():
        if not (match := _TOTAL.fullmatch(name)):
            continue
        unit, counter, per = match.groups()
        if not per:
            exact[counter] = value
        elif per == ".per_second" and seconds:
            from_rates[counter] = value * seconds
        elif per == ".per_cycle_elapsed":
            cycles = metrics.get(f"{unit}__cycles_elapsed.avg") or (seconds or 0) * (_hertz(metrics, unit) or 0)
            from_rates |= {counter: value * cycles} if cycles else {}
    return from_rates | exact


def _sum_of_widest(counts: dict[str, float], pattern: str) -> float | None:
    """Add up the counters that match, without those that are a part of another, as `a_b` is of `a`."""
    names = [name for name in counts if re.fullmatch(pattern, name)]
    widest = [name for name in names if not any(name.startswith(f"{other}_") for other in names)]
    return sum(counts[name] for name in widest) if widest else None


def launch_totals(metrics: dict[str, float]) -> dict[str, float]:
    """Return what is known of one launch. `metrics` are in seconds, bytes and counts."""
    seconds = _seconds(metrics)
    counts = _counts(metrics, seconds)
    totals: dict[str, float | None] = {"launches": 1.0, "seconds": seconds, "bytes": counts.get("bytes")}
    if totals["bytes"] is None and {"bytes_read", "bytes_write"} <= counts.keys():
        totals["bytes"] = counts["bytes_read"] + counts["bytes_write"]
    for name, count in counts.items():
        if scalar := _SCALAR.fullmatch(name):
            key = f"{_TYPES[scalar[1]]}_flops"
            totals[key] = (totals.get(key) or 0) + count * (2 if scalar[2] == "fma" else 1)
    # The same operations are counted by their types, and again by their instructions.
    families = [_sum_of_widest(counts, rf"ops_path_tensor_{family}_\w+") for family in ("src", "op")]
    totals["tensor_flops"] = max((total for total in families if total is not None), default=None)
    totals["tensor_instructions"] = _sum_of_widest(counts, r"inst_executed_pipe_tensor\w*")
    # A share of the tensor pipe's cycles counts nothing, but shows that the scalar counters missed some work.
    activity = (value for name, value in metrics.items() if "pipe_tensor" in name and ".peak_" not in name)
    totals["uses_tensor_cores"] = float(any(activity))
    return {key: total for key, total in totals.items() if total is not None}
