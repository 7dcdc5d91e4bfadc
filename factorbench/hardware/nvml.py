"""What NVML says that this host has. A call that a device does not support gives a missing value, never zero."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations
from typing import Any, TypeVar

import pynvml

from factorbench.hardware.topology import UNKNOWN, Gpu

T = TypeVar("T")

_MOST_LINKS = 36
_AFFINITY_WORDS = 32
_DISTANCES = {0: "PIX", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}
_SWITCH = "switch"
# In a container other people's processes are hidden, and only their memory and their load show.
_BUSY_BYTES, _BUSY_PERCENT = 1536 << 20, 10


@dataclass(frozen=True)
class Inventory:
    gpus: tuple[Gpu, ...] = ()
    links: dict[tuple[int, int], str] = field(default_factory=dict)
    driver: str | None = None
    fault: str | None = None
    """Why a driver that is installed gave no answer."""


def optional(call: Callable[[], T]) -> T | None:
    try:
        return call()
    except pynvml.NVMLError:
        return None


def inventory() -> Inventory:
    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return Inventory()
    except pynvml.NVMLError as error:
        return Inventory(fault=str(error))
    try:
        handles = _permitted_handles()
        ends = {index: _link_ends(handle) for index, handle in handles.items()}
        return Inventory(
            gpus=tuple(_gpu(index, handle, _SWITCH in ends[index]) for index, handle in handles.items()),
            links={(a, b): _link(handles[a], handles[b], ends[a], ends[b]) for a, b in combinations(handles, 2)},
            driver=pynvml.nvmlSystemGetDriverVersion(),
        )
    except pynvml.NVMLError as error:
        return Inventory(fault=str(error))
    finally:
        pynvml.nvmlShutdown()


def _permitted_handles() -> dict[int, Any]:
    handles: dict[int, Any] = {}
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            handles[len(handles)] = pynvml.nvmlDeviceGetHandleByIndex(index)
        except pynvml.NVMLError_NoPermission:
            # Another job's GPU. CUDA does not number it either.
            continue
    return handles


def _gpu(index: int, handle: Any, on_nvswitch: bool) -> Gpu:
    memory = optional(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle))
    words = optional(lambda: pynvml.nvmlDeviceGetCpuAffinity(handle, _AFFINITY_WORDS)) or []
    milliwatts = optional(lambda: pynvml.nvmlDeviceGetEnforcedPowerLimit(handle))
    percent = optional(lambda: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu)
    return Gpu(
        index=index,
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        name=pynvml.nvmlDeviceGetName(handle),
        memory_bytes=None if memory is None else memory.total,
        capability=optional(lambda: pynvml.nvmlDeviceGetCudaComputeCapability(handle)),
        near_cores=tuple(64 * at + bit for at, word in enumerate(words) for bit in range(64) if word >> bit & 1),
        power_limit_watts=None if milliwatts is None else milliwatts / 1000,
        on_nvswitch=on_nvswitch,
        busy=bool(optional(lambda: pynvml.nvmlDeviceGetComputeRunningProcesses(handle)))
        or (memory is not None and memory.used > _BUSY_BYTES)
        or (percent is not None and percent > _BUSY_PERCENT),
        exclusive=optional(lambda: pynvml.nvmlDeviceGetComputeMode(handle))
        == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
        mig=bool(optional(lambda: pynvml.nvmlDeviceGetMigMode(handle)[0])),
    )


def link_states(handle: Any) -> list[bool]:
    """Whether each NVLink that the GPU has is up."""
    states = (optional(partial(pynvml.nvmlDeviceGetNvLinkState, handle, link)) for link in range(_MOST_LINKS))
    return [bool(state) for state in states if state is not None]


def _link_ends(handle: Any) -> Counter[str | None]:
    """How many of a GPU's active NVLinks lead to each bus id, and to a switch."""

    def end(link: int) -> str | None:
        if not optional(lambda: pynvml.nvmlDeviceGetNvLinkState(handle, link)):
            return None
        kind = optional(lambda: pynvml.nvmlDeviceGetNvLinkRemoteDeviceType(handle, link))
        if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
            return _SWITCH
        return optional(lambda: str(pynvml.nvmlDeviceGetNvLinkRemotePciInfo(handle, link).busId))

    return Counter(map(end, range(_MOST_LINKS)))


def _link(a: Any, b: Any, ends_a: Counter[str | None], ends_b: Counter[str | None]) -> str:
    direct = ends_a[str(pynvml.nvmlDeviceGetPciInfo(b).busId)]
    if count := direct or min(ends_a[_SWITCH], ends_b[_SWITCH]):
        return f"NV{count}"
    level = optional(lambda: pynvml.nvmlDeviceGetTopologyCommonAncestor(a, b))
    return UNKNOWN if level is None else _DISTANCES.get(level, UNKNOWN)
