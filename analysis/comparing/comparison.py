"""Compares the times of two sides and lists everything else that differs, to show a confounded comparison."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import yaml

from factorbench.analysis.comparing.diff_inputs import Side
from factorbench.analysis.estimating import intervals, verdicts
from factorbench.analysis.findings import records
from factorbench.design.model import DEFAULT_MARGIN
from factorbench.errors import BadInput
from factorbench.hardware.snapshot import HostFacts

_LABELS = re.compile(r"system_name|submitter|org|status|platform_name|poc_.*|system_type.*|.*CUDA_VISIBLE_DEVICES")
"""The facts that only name a side, and so are no difference."""
GPU, GPU_INTERCONNECT = "GPU", "GPU interconnect"
"""The aspects that other code looks for."""
_ASPECTS = {
    "batch size": "batch",
    "power limit": "power_limit",
    "PCIe": "pcie_|accelerator_host_interconnect",
    GPU_INTERCONNECT: r"accelerator_interconnect|nvlinks|gpu\.links",
    "node count": "accelerators_per_node|number_of_nodes",
    "device count": r"^accelerators|gpu\.count|design\.devices",
    "design": r"^design\.|^platform",
    "driver": "driver",
    "load": "^load|busy",
    "NUMA placement": "numa|placement",
    GPU: "accelerator|^gpu",
    "IOMMU": "iommu",
    "CPU power settings": "governor|c_?state",
    "CPU": "processor|cpu|cores",
    "host memory": "memory|mem_size|shm",
    "storage": "storage",
    "network": "network",
    "software": "software|version|framework|system$|librar|compilers|container",
}
"""The pattern of the facts that belong to each aspect. The first that matches counts."""


@dataclass(frozen=True)
class Comparison:
    a: str
    b: str
    gaps: list[dict[str, Any]]
    differences: list[dict[str, Any]]
    unreadable: list[str]
    confounded: bool
    conclusion: str
    design: str | None
    warnings: list[str]


def _differences(a: HostFacts, b: HostFacts, subject: str | None = None) -> Iterator[dict[str, Any]]:
    for key in a | b:
        one, other = (side.get(key, "unset" if key.startswith("env.") else None) for side in (a, b))
        # No two readings of the load are equal.
        if key == "load" and one and other and abs(float(one) - float(other)) < 1:
            continue
        is_same = one == other if key.startswith("env.") else _simplified(one) == _simplified(other)
        if not is_same and not _LABELS.fullmatch(key):
            yield {"aspect": _aspect(key), "fact": key, "subject": subject, "a": one, "b": other}


def _aspect(fact: str) -> str:
    """Return the aspect that a fact belongs to. Each environment variable is an aspect of its own."""
    if fact.startswith("env."):
        return fact.removeprefix("env.")
    return next((name for name, pattern in _ASPECTS.items() if re.search(pattern, fact)), "other")


def _simplified(value: str | None) -> str | None:
    """Return a fact without its case and its spaces."""
    return value and re.sub(r"\s", "", value).casefold()


def _mean_log(side: Side, subject: str) -> intervals.Estimate:
    mean = intervals.mean_of(map(math.log, side.times[subject]))
    return intervals.with_rounding(mean, side.rounding.get(subject), np.zeros(1, np.intp), np.ones(1))


def compare(a: Side, b: Side) -> Comparison:
    """Return B's time over A's for everything that both measured, and every other fact in which they differ."""
    if a.kind != b.kind:
        raise BadInput(f"{a.name} is a {a.kind} and {b.name} a {b.kind}; compare two of a kind")
    shared = [subject for subject, times in a.times.items() if times and b.times.get(subject)]
    differences = list(_differences(a.facts, b.facts))
    unreadable = [key for key in a.facts | b.facts if a.facts.get(key) is None and b.facts.get(key) is None]
    for subject in shared:
        facts_a, facts_b = a.of_subject.get(subject, {}), b.of_subject.get(subject, {})
        differences += _differences(facts_a, facts_b, subject)
        unreadable += [f"{subject}'s {key}" for key in facts_a if facts_a[key] is None and facts_b.get(key) is None]

    logs = [[_mean_log(side, subject) for side in (b, a)] for subject in shared]
    estimates = [intervals.difference(*pair) for pair in logs]
    decided = verdicts.decide(estimates, [math.log1p(DEFAULT_MARGIN)] * len(shared))
    gaps = [
        {
            "subject": subject,
            **estimate.as_ratio(),
            "p_adjusted": verdict.p_adjusted,
            "n_a": mean_a.n,
            "n_b": mean_b.n,
            "verdict": verdict.word,
            "inconclusive_because": verdict.inconclusive_because,
        }
        for subject, (mean_b, mean_a), estimate, verdict in zip(shared, logs, estimates, decided, strict=True)
    ]
    gaps = records(pd.DataFrame(gaps))
    aspects = list(dict.fromkeys(difference["aspect"] for difference in differences))
    warnings = list(dict.fromkeys([*a.warnings, *b.warnings]))
    if not shared:
        remedy = "; `doctor --probe` measures a host" if a.kind == "host" else ""
        warnings.append(f"they share no measurement, so there is no gap{remedy}")
    conclusion = _conclusion(aspects, differences, len(unreadable))
    return Comparison(
        a.name, b.name, gaps, differences, unreadable, len(aspects) > 1, conclusion, _design(differences), warnings
    )


def _conclusion(aspects: list[str], differences: list[dict[str, Any]], unreadable: int) -> str:
    doubt = f" {unreadable} facts are unknown on both sides, and may differ too." if unreadable else ""
    if len(aspects) > 1:
        return f"Confounded: they differ in {', '.join(aspects)}. No gap can be credited to one of these alone.{doubt}"
    if not aspects:
        return f"Nothing that could be read differs.{doubt}"
    values = " against ".join(differences[0][side] or "none stated" for side in "ab")
    return f"As far as could be read, a comparison of the {aspects[0]} alone: {values}.{doubt}"


def _design(differences: list[dict[str, Any]]) -> str | None:
    """Return a design that tests those differences that need no root to change, or None if there is none."""
    factors: dict[str, list[str]] = {}
    for difference in differences:
        fact, values = difference["fact"], [difference["a"], difference["b"]]
        if fact.startswith("env.") and fact != "env.NCCL_DEBUG_FILE" and None not in values:
            factors[fact] = values
        elif fact.endswith(".placement") and set(values) == {"near", "far"}:
            factors["placement"] = ["near", "far"]
        elif difference["aspect"] == GPU_INTERCONNECT:
            factors["interconnect"] = ["p2p", "host"]
    if not factors:
        return None
    # More would make a design too large to run.
    design = {"name": "suspects", "workloads": ["resnet50", "transformer"], "factors": dict(list(factors.items())[:5])}
    return yaml.safe_dump(design | {"fixed": {"devices": 2}, "blocks": 8}, sort_keys=False, default_flow_style=None)
