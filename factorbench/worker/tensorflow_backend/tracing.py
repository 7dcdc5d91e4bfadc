"""Reads what the GPUs did from TensorFlow's profiler."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from factorbench import timeline
from factorbench.store.readings import GpusTraced
from factorbench.worker.loop import Steps


def trace_gpus(steps: int, synchronize: Callable[[], None], scratch: str) -> Steps[GpusTraced]:
    folder = Path(scratch, "trace")
    options = tf.profiler.experimental.ProfilerOptions(host_tracer_level=1, python_tracer_level=0)
    with tf.profiler.experimental.Profile(str(folder), options):
        for _ in range(steps):
            yield
        synchronize()
    return summarize_planes([plane for path in folder.rglob("*.xplane.pb") for plane in _planes(path)], steps)


def _planes(path: Path) -> Any:
    from tensorflow.tsl.profiler.protobuf import xplane_pb2

    return xplane_pb2.XSpace.FromString(path.read_bytes()).planes


def summarize_planes(planes: list[Any], steps: int) -> GpusTraced:
    """Summarize the GPUs' planes. In TensorFlow's profiler, a plane holds the events of the host or of one device."""
    gpus = [list(_kernels(plane)) for plane in planes if plane.name.startswith("/device:GPU:")]
    return timeline.summarize(gpus, steps)


def _kernels(plane: Any) -> Iterator[timeline.Kernel]:
    # The other lines of a plane repeat the streams' time under the names of operations and steps.
    streams = [line for line in plane.lines if line.name.startswith("Stream #")]
    origin_ns = min((line.timestamp_ns for line in streams), default=0)
    for line in streams:
        for event in line.events:
            start = (line.timestamp_ns - origin_ns) / 1e3 + event.offset_ps / 1e6
            name = plane.event_metadata[event.metadata_id].name
            yield timeline.Kernel.named(name, start, event.duration_ps / 1e6)
