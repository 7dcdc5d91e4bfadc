"""The one interface through which factorbench asks about GPUs from outside the ranks, by way of NVIDIA's NVML.

Nothing here raises if the library or a GPU is missing. An unsupported call gives a missing value, never zero.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import combinations
from typing import Any, TypeVar

import pynvml

from factorbench.hardware.topology import UNKNOWN, Gpu, Inventory

T = TypeVar("T")

_MAX_LINKS = 36
_AFFINITY_WORDS = 32
_DISTANCES = {0: "PIX", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}
_SWITCH = "switch"
_P2P_READ = 0
"""The index of the P2P read capability. pynvml's NVML_P2P_CAPS_INDEX_READ is a tuple by mistake."""
# In a container other people's processes are hidden, and only their memory and their load show.
_BUSY_BYTES, _BUSY_PERCENT = 1536 << 20, 10


def _optional(call: Callable[[], T]) -> T | None:
    try:
        return call()
    except pynvml.NVMLError:
        return None


def inventory() -> Inventory:
    """Return the GPUs that this process may use, and the links between them."""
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
            gpus=tuple(_gpu(index, handles, _SWITCH in ends[index]) for index in handles),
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
            # This GPU belongs to another job. CUDA does not number it either.
            continue
    return handles


def _memory_info(handle: Any) -> Any:
    """Return the memory in use. Version 1 of the call would add the driver's reserve, 645 MB on an idle H200."""
    return pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2)


def _denies_peer_access(a: Any, b: Any) -> bool:
    status = _optional(lambda: pynvml.nvmlDeviceGetP2PStatus(a, b, _P2P_READ))
    return status not in (None, pynvml.NVML_P2P_STATUS_OK, pynvml.NVML_P2P_STATUS_UNKNOWN)


def _gpu(index: int, handles: dict[int, Any], on_nvswitch: bool) -> Gpu:
    handle = handles[index]
    memory = _optional(lambda: _memory_info(handle))
    words = _optional(lambda: pynvml.nvmlDeviceGetCpuAffinity(handle, _AFFINITY_WORDS)) or []
    milliwatts = _optional(lambda: pynvml.nvmlDeviceGetEnforcedPowerLimit(handle))
    percent = _optional(lambda: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu)
    return Gpu(
        index=index,
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        name=pynvml.nvmlDeviceGetName(handle),
        memory_bytes=None if memory is None else memory.total,
        capability=_optional(lambda: pynvml.nvmlDeviceGetCudaComputeCapability(handle)),
        near_cores=tuple(
            64 * position + bit for position, word in enumerate(words) for bit in range(64) if word >> bit & 1
        ),
        power_limit_watts=None if milliwatts is None else milliwatts / 1000,
        on_nvswitch=on_nvswitch,
        busy=bool(_optional(lambda: pynvml.nvmlDeviceGetComputeRunningProcesses(handle)))
        or (memory is not None and memory.used > _BUSY_BYTES)
        or (percent is not None and percent > _BUSY_PERCENT),
        exclusive=_optional(lambda: pynvml.nvmlDeviceGetComputeMode(handle))
        == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
        mig=bool(_optional(lambda: pynvml.nvmlDeviceGetMigMode(handle)[0])),
        no_peer_access=tuple(
            other for other in handles if other != index and _denies_peer_access(handle, handles[other])
        ),
    )


def _link_states(handle: Any) -> dict[int, bool]:
    """Return whether each of the GPU's NVLinks is up, by its number."""
    states = (_optional(partial(pynvml.nvmlDeviceGetNvLinkState, handle, link)) for link in range(_MAX_LINKS))
    return {link: bool(state) for link, state in enumerate(states) if state is not None}


def _link_ends(handle: Any) -> Counter[str | None]:
    """Count the GPU's active NVLinks by their remote end, which is a bus id or a switch."""

    def end(link: int) -> str | None:
        kind = _optional(lambda: pynvml.nvmlDeviceGetNvLinkRemoteDeviceType(handle, link))
        if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
            return _SWITCH
        return _optional(lambda: str(pynvml.nvmlDeviceGetNvLinkRemotePciInfo(handle, link).busId))

    return Counter(end(link) for link, is_up in _link_states(handle).items() if is_up)


def _link(a: Any, b: Any, ends_a: Counter[str | None], ends_b: Counter[str | None]) -> str:
    direct = ends_a[str(pynvml.nvmlDeviceGetPciInfo(b).busId)]
    if count := direct or min(ends_a[_SWITCH], ends_b[_SWITCH]):
        return f"NV{count}"
    level = _optional(lambda: pynvml.nvmlDeviceGetTopologyCommonAncestor(a, b))
    return UNKNOWN if level is None else _DISTANCES.get(level, UNKNOWN)


_ALL_LINKS = 0xFFFFFFFF
"""The scope that selects every link. Without a scope, a field reads only link 0."""
_THROTTLES = 0x4 | 0x8 | 0x20 | 0x40 | 0x80
"""The bits for the power cap, hardware slowdown, heat and the power brake. The bit 0x1 only means idle."""
_VALUE_MEMBERS = {0: "dVal", 1: "uiVal", 2: "ulVal", 3: "ullVal", 4: "sllVal"}


def _nvlink_bytes(field: int, handle: Any) -> float | None:
    entry = pynvml.nvmlDeviceGetFieldValues(handle, [(field, _ALL_LINKS)])[0]
    # An entry that has failed does not raise.
    if entry.nvmlReturn != pynvml.NVML_SUCCESS or entry.valueType not in _VALUE_MEMBERS:
        return None
    return 1024.0 * float(getattr(entry.value, _VALUE_MEMBERS[entry.valueType]))


_Reading = Callable[[Any], float | None]
_GAUGES: dict[str, _Reading] = {
    "sm_clock_mhz": lambda handle: pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM),
    "memory_clock_mhz": lambda handle: pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_MEM),
    # From Ampere on, this is a mean over one second, so a turn's first readings include the previous turn.
    "power_watts": lambda handle: pynvml.nvmlDeviceGetPowerUsage(handle) / 1000,
    # The share of time in which any kernel ran. One that waits in a collective reads 100.
    "gpu_utilization_percent": lambda handle: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu,
    "memory_utilization_percent": lambda handle: pynvml.nvmlDeviceGetUtilizationRates(handle).memory,
    "device_memory_bytes": lambda handle: _memory_info(handle).used,
    "clock_event_reasons": pynvml.nvmlDeviceGetCurrentClocksEventReasons,
    "throttled": lambda handle: bool(pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle) & _THROTTLES),
    "processes": lambda handle: len(pynvml.nvmlDeviceGetComputeRunningProcesses(handle)),
    # Each of these watches the bus for 20 ms.
    "pcie_sent_bytes_per_second": lambda handle: 1000 * pynvml.nvmlDeviceGetPcieThroughput(handle, 0),
    "pcie_received_bytes_per_second": lambda handle: 1000 * pynvml.nvmlDeviceGetPcieThroughput(handle, 1),
}
_COUNTERS: dict[str, _Reading] = {
    "energy_joules": lambda handle: pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1000,
    "nvlink_sent_bytes": partial(_nvlink_bytes, pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX),
    "nvlink_received_bytes": partial(_nvlink_bytes, pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX),
}


class Sensors:
    """Reads one GPU. Each metric's name ends in its unit, and a metric that the GPU cannot report is left out."""

    def __init__(self, uuid: str) -> None:
        try:
            pynvml.nvmlInit()
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        except pynvml.NVMLError:
            self._handle = None

    def gauges(self) -> dict[str, float]:
        """Return the current values, such as clocks and power."""
        return self._read(_GAUGES)

    def counters(self) -> dict[str, float]:
        """Return the totals since the driver loaded, such as energy and the bytes on NVLink."""
        return self._read(_COUNTERS)

    def settings(self) -> dict[str, str | None]:
        """Return what `doctor` shows of the GPU beyond its inventory, as text."""
        if self._handle is None:
            return {}
        milliwatts = _optional(lambda: pynvml.nvmlDeviceGetPowerManagementDefaultLimit(self._handle))
        links_up = _link_states(self._handle).values()
        return {
            "bus_id": _optional(lambda: str(pynvml.nvmlDeviceGetPciInfo(self._handle).busId)),
            "default_power_limit_watts": f"{milliwatts / 1000:.0f}" if milliwatts else None,
            "nvlinks_up": f"{sum(links_up)} of {len(links_up)}",
        }

    def _read(self, readings: dict[str, _Reading]) -> dict[str, float]:
        if self._handle is None:
            return {}
        values = {name: _optional(partial(read, self._handle)) for name, read in readings.items()}
        return {name: float(value) for name, value in values.items() if value is not None}
