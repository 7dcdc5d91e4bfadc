"""Tells communication from computation among a GPU's kernels, and adds up their time.

It serves our own traces and those of other tools alike, and needs only the standard library.
"""

import bisect
import functools
import itertools
import re
import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from factorbench.store.readings import GpusTraced

_LIBRARIES = re.compile(
    r"nccl|rccl|msccl|oneccl|nvshmem|rocshmem|userbuffers|cross_device_reduce|quickreduce|multimem_|pplx|\bmori::"
    r"|(?:deep_?ep|hybrid_ep|\bdpsk::ep::).*(?:internode|intranode|dispatch(?!_layout)|combine|notify|barrier)",
    re.IGNORECASE,
)
_COLLECTIVES = re.compile(
    r"(?:(?<![A-Za-z])all|All)[_-]?(?:[Rr]educe|[Gg]ather|(?:[Tt]o|2)[_-]?[Aa]ll)|[Rr]educe[_-]?[Ss]catter"
    r"|[Ss]end_?[Rr]ecv|collective-(?:permute|broadcast)|Memcpy ?(?:PtoP|P2P)"
)


class Kernel(NamedTuple):
    """One kernel or copy on a GPU. Its start is in microseconds too."""

    start: float
    microseconds: float
    name: str
    communicates: bool

    @classmethod
    def named(cls, name: str, start: float, microseconds: float) -> "Kernel":
        return cls(start, microseconds, _function(name), is_communication(name))


@functools.lru_cache(maxsize=4096)
def _function(name: str) -> str:
    """Return a kernel's name without its parameters. Those name the functors and types of other code."""
    return sys.intern(name.replace("(anonymous namespace)", "").partition("(")[0].strip())


@functools.lru_cache(maxsize=4096)
def is_communication(kernel_name: str) -> bool:
    name = _function(kernel_name).partition("<")[0]
    # A compiler names a fused kernel after all of the operations around it.
    is_fused = name.startswith("triton_") or re.search(r"fusion(?:[_.]\d+)?$", name)
    return not is_fused and bool(_LIBRARIES.search(name) or _COLLECTIVES.search(name))


class Busy:
    """The time in which at least one of some kernels runs. Streams overlap, so their durations cannot be added."""

    def __init__(self, kernels: Iterable[Kernel]) -> None:
        self._starts: list[float] = []
        self._ends: list[float] = []
        for start, microseconds, _, _ in sorted(kernels):
            if self._ends and start <= self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], start + microseconds)
            else:
                self._starts.append(start)
                self._ends.append(start + microseconds)
        lengths = (end - start for start, end in zip(self._starts, self._ends, strict=True))
        self._totals = list(itertools.accumulate(lengths, initial=0.0))
        self.seconds = self._totals[-1] / 1e6

    def seconds_outside(self, kernel: Kernel) -> float:
        covered = self._before(kernel.start + kernel.microseconds) - self._before(kernel.start)
        return max(0.0, kernel.microseconds - covered) / 1e6

    def _before(self, moment: float) -> float:
        begun = bisect.bisect_right(self._starts, moment)
        return self._totals[begun] - max(0.0, self._ends[begun - 1] - moment) if begun else 0.0


def summarize(gpus: Iterable[Sequence[Kernel]], steps: int, graph_launches: int | None = None) -> GpusTraced:
    """Return what a run keeps of a trace of some steps, given each GPU's kernels. A GPU without any is left out."""
    compute_seconds, collective_seconds = [], []
    by_name: dict[str, tuple[int, float]] = {}
    for kernels in map(sorted, filter(None, gpus)):
        computing = Busy(kernel for kernel in kernels if not kernel.communicates)
        compute_seconds.append(computing.seconds)
        collective_seconds.append([computing.seconds_outside(kernel) for kernel in kernels if kernel.communicates])
        for kernel in kernels:
            calls, seconds = by_name.get(kernel.name, (0, 0.0))
            by_name[kernel.name] = calls + 1, seconds + kernel.microseconds / 1e6
    return GpusTraced(steps, compute_seconds, collective_seconds, graph_launches, by_name)
