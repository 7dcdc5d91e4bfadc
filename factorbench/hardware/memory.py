"""Finds how much more host memory this job may use."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

from factorbench.files import system_text

_CGROUP_FILES = {
    # For each controller that /proc/self/cgroup can name: its mount, its limit, its usage and its file cache.
    "": ("sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def available_bytes(root: Path = Path("/")) -> int:
    """Return the host's free memory, or less if the cgroup of a Slurm job or a container allows less."""
    return max(0, min([psutil.virtual_memory().available, *_room_in_cgroups(root)]))


def _room_in_cgroups(root: Path) -> Iterator[int]:
    for membership in system_text(root / "proc/self/cgroup").splitlines():
        _, controller, path = membership.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        mount, limit_file, usage_file, cache_keys = _CGROUP_FILES[controller]
        # Slurm limits the job, whose cgroup lies above that of the process.
        for cgroup in (Path(path), *Path(path).parents):
            folder = root / mount / cgroup.relative_to("/")
            # A cgroup without a limit has no such file, or one that says "max".
            with contextlib.suppress(OSError, ValueError):
                limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
                counters = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                # The kernel drops cached files before it kills a process.
                yield limit - usage + sum(int(counters.get(key, 0)) for key in cache_keys)
