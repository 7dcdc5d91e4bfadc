"""Reads a profiler trace of PyTorch, JAX or TensorFlow, and finds how much communication no computation overlaps."""

import bisect
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from factorbench.errors import BadInput
from factorbench.readers.reading import Reading, Rows
from factorbench.readers.trace_events import Trace
from factorbench.timeline import Busy, Kernel, is_communication

Spans = list[tuple[float, float]]
"""The start and the duration of each kernel, in microseconds."""
_Stream = tuple[str, str]
"""The process and the thread under which a trace lists one stream of one GPU."""

_NCCL = re.compile(r"(void )?(nccl|rccl)")
_ANNOTATION = re.compile(r"(?:\w*ccl\w?|ucc|mpi|symm_mem)::?\w")


@dataclass
class _Timeline:
    kernels: dict[_Stream, list[Kernel]] = field(default_factory=dict)
    collectives: dict[_Stream, Spans] = field(default_factory=dict)
    """The ranges that the trace's own annotations mark as communication."""
    untimed_kernels: int = 0
    process_names: dict[str, str] = field(default_factory=dict)


def _timeline(trace: Trace) -> _Timeline:
    timeline, thread_names, origin = _Timeline(), {}, None
    uncategorized: dict[_Stream, list[Kernel]] = {}
    for event in trace.events():
        stream = str(event.get("pid")), str(event.get("tid"))
        category, name, phase = str(event.get("cat", "")).casefold(), str(event.get("name")), event.get("ph")
        details = event["args"] if isinstance(event.get("args"), dict) else {}
        if phase == "M" and name == "process_name":
            timeline.process_names[stream[0]] = str(details.get("name"))
        elif phase == "M" and name == "thread_name":
            thread_names[stream] = str(details.get("name"))
        # XLA's traces have no categories. Their kernels are the events with these details, or on a GPU's streams.
        category = "kernel" if "kernel_details" in details else category
        may_be_kernel = not category and phase == "X" and thread_names.get(stream, "Stream").startswith("Stream")
        is_peer_copy = category == "gpu_memcpy" and is_communication(name)
        is_annotation = category == "gpu_user_annotation" and bool(_ANNOTATION.match(name))
        if not (category == "kernel" or may_be_kernel or is_peer_copy or is_annotation):
            continue
        start, duration = event.get("ts"), event.get("dur")
        if not (isinstance(start, int | float) and isinstance(duration, int | float)) or not (
            abs(start) < 1e30 and 0 <= duration < 1e30
        ):
            timeline.untimed_kernels += category == "kernel"
            continue
        # Times since 1970 would lose their fractions in sums.
        origin = start if origin is None else origin
        if is_annotation:
            timeline.collectives.setdefault(stream, []).append((start - origin, duration))
            continue
        kernel = Kernel.named(name, start - origin, duration)
        if details.get("Collective name") or is_communication(str(details.get("hlo_op", ""))):
            kernel = kernel._replace(communicates=True)
        if kernel.communicates or not (may_be_kernel and name.startswith(("Memcpy", "Memset"))):
            (uncategorized if may_be_kernel else timeline.kernels).setdefault(stream, []).append(kernel)
    for stream, kernels in uncategorized.items():
        if "GPU:" in timeline.process_names.get(stream[0], "") and thread_names.get(stream, "").startswith("Stream"):
            timeline.kernels.setdefault(stream, []).extend(kernels)
    return timeline


def _with_annotations(kernels: list[Kernel], collectives: Spans) -> list[Kernel]:
    """Mark the kernels that run inside an annotated collective, unless one of its kernels is already known."""
    kernels.sort()
    for start, duration in collectives:
        inside = range(*(bisect.bisect_left(kernels, (edge,)) for edge in (start - 0.01, start + duration)))
        if not any(kernels[index].communicates for index in inside):
            for index in inside:
                kernels[index] = kernels[index]._replace(communicates=True)
    return kernels


def _device_row(device: str, kernels: list[Kernel]) -> dict[str, Any]:
    compute = [kernel for kernel in kernels if not kernel.communicates]
    communication = [kernel for kernel in kernels if kernel.communicates]
    compute_seconds, communication_seconds = Busy(compute).seconds, Busy(communication).seconds
    busy_seconds = Busy(kernels).seconds
    return {
        "device": device,
        "kernel_events": len(kernels),
        "nccl_events": sum(bool(_NCCL.match(kernel.name)) for kernel in communication),
        "communication_events": len(communication),
        "compute_seconds": compute_seconds,
        "communication_seconds": communication_seconds,
        "overlap_seconds": compute_seconds + communication_seconds - busy_seconds,
        "exposed_communication_seconds": busy_seconds - compute_seconds,
    }


def read(path: Path) -> Reading:
    trace = Trace(path)
    timeline = _timeline(trace)
    by_device: dict[str, list[Kernel]] = {}
    for stream, kernels in timeline.kernels.items():
        by_device.setdefault(stream[0], []).extend(_with_annotations(kernels, timeline.collectives.get(stream, [])))
    if not by_device:
        if any("TPU" in name for name in timeline.process_names.values()):
            raise BadInput("a trace of TPUs, and only GPUs' kernels are read")
        if unusable := trace.malformed_kernels + timeline.untimed_kernels:
            raise BadInput(f"all {unusable} kernels of the trace are malformed, or have no numbers for their times")
        raise BadInput("a profiler trace with no GPU kernel; in torch, profile with ProfilerActivity.CUDA")
    rows: Rows = [_device_row(device, kernels) for device, kernels in by_device.items()]
    values: dict[str, Any] = {
        key: int(match[1]) if (match := re.search(rf'"{key}"\s*:\s*(\d{{1,9}})', trace.header)) else None
        for key in ("rank", "world_size")
    }
    values |= max(rows, key=lambda row: row["exposed_communication_seconds"])
    launches = Counter(kernel.name for kernels in by_device.values() for kernel in kernels if kernel.communicates)
    values["nccl_kernels"] = {name: count for name, count in launches.items() if _NCCL.match(name)}
    values["other_communication_kernels"] = {name: count for name, count in launches.items() if not _NCCL.match(name)}
    warnings = []
    if not launches and (ranks := max(values["world_size"] or 1, len(rows))) > 1:
        warnings.append(
            f"the job has {ranks} ranks, but no kernel is known as communication; "
            "either none ran in these steps, or a library's own kernels are counted as computation"
        )
    if trace.malformed_events:
        warnings.append(
            f"{trace.malformed_events} of its events are not valid JSON, and are passed over; "
            f"{trace.malformed_kernels} of those are kernels"
        )
    if timeline.untimed_kernels:
        warnings.append(f"{timeline.untimed_kernels} of its kernels have no start or no duration, and are left out")
    if len(rows) > 1:
        warnings.append(f"it traces {len(rows)} devices; the totals are for the one with most exposed communication")
    return Reading(["profiler_trace"], values, {"traced_devices": rows}, warnings)
