"""Decides which cores each rank gets."""

import os
from collections.abc import Sequence
from pathlib import Path

from factorbench.files import system_text

Core = tuple[int, ...]
"""The logical processors of one physical core."""


def allowed(root: Path = Path("/")) -> tuple[Core, ...]:
    """Return the cores in this job's cpuset."""
    processors = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    by_siblings: dict[str, list[int]] = {}
    for processor in sorted(processors):
        siblings = system_text(root / f"sys/devices/system/cpu/cpu{processor}/topology/thread_siblings_list")
        by_siblings.setdefault(siblings or str(processor), []).append(processor)
    return tuple(map(tuple, by_siblings.values()))


def quota(root: Path = Path("/")) -> float | None:
    """Return the number of processors whose time a container may use, or None. Its cpuset does not show this."""
    limit, _, period = system_text(root / "sys/fs/cgroup/cpu.max").partition(" ")
    return int(limit) / int(period) if limit.isdecimal() and period.isdecimal() else None


def at_least(count: int, cores: Sequence[Core]) -> list[Core]:
    """Return the physical cores, or each logical processor as a core if there are fewer than `count` of them."""
    return list(cores) if len(cores) >= count else [(processor,) for core in cores for processor in core]


def widest(pools: Sequence[Sequence[Core]]) -> int:
    """Return the largest number of cores that every rank can take from its pool without sharing any."""
    return min(len(pool) // max(1, sum(not set(pool).isdisjoint(other) for other in pools)) for pool in pools)


def allot(pools: Sequence[Sequence[Core]], width: int) -> tuple[tuple[int, ...], ...]:
    """Return each rank's logical processors: `width` unshared cores, or its whole pool if too few are left."""
    taken: set[Core] = set()
    ranks = []
    for pool in pools:
        free = [core for core in pool if core not in taken][:width]
        taken.update(free)
        ranks.append(tuple(processor for core in (free if 0 < width == len(free) else pool) for processor in core))
    return tuple(ranks)
