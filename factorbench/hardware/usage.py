"""Reads how much memory this job has left, and how much processor time and memory its processes use."""

import contextlib
import sys
import time
from collections.abc import Iterator, Sequence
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


class Usage:
    def __init__(self) -> None:
        self._processes: dict[int, psutil.Process] = {}
        self._cpu_seconds: dict[int, float] = {}

    def read(self, pids: Sequence[int], with_children: bool) -> tuple[float, float | None]:
        """Return the processor seconds so far, including those of processes that have ended, and the resident bytes."""
        resident = []
        for pid in pids:
            with contextlib.suppress(psutil.Error, OSError):
                if pid not in self._processes:
                    self._processes[pid] = psutil.Process(pid)
                process = self._processes[pid]
                for member in process.children(recursive=True) if with_children else [process]:
                    with contextlib.suppress(psutil.Error, OSError):
                        self._cpu_seconds[member.pid] = _cpu_seconds(member)
                        resident.append(member.memory_info().rss)
        return sum(self._cpu_seconds.values()), sum(resident) or None


def _cpu_seconds(process: psutil.Process) -> float:
    if sys.platform != "linux":
        return sum(process.cpu_times()[:2])
    # This is the clock id that clock_getcpuclockid would give. /proc counts in ticks of 10 ms, which is a sixth of a
    # turn on the CPU.
    return time.clock_gettime(~process.pid << 3 | 2)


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
