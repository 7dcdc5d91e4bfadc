"""Reads back what TensorFlow really does: its arithmetic, what XLA compiled, and the kernels that the GPUs ran."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from factorbench import timeline
from factorbench.store.readings import GpusTraced
from factorbench.worker.loop import Steps


def dump_flags(scratch: str) -> str:
    """Return flags that make XLA write a file for each compilation of the step or of an auto-clustered part of it."""
    return f"--xla_dump_to={Path(scratch, 'xla')} --xla_dump_hlo_module_re=forward_backward|cluster"


def compiled_graphs(scratch: str) -> int:
    return sum(1 for _ in Path(scratch, "xla").glob("*after_optimizations.txt"))


def multiply_adds(graph: Any) -> dict[str, int]:
    """Return the multiply-adds of a traced graph's matmuls and forward convolutions, by their operands' dtype."""
    work: Counter[str] = Counter()
    for operation in graph.get_operations():
        if operation.type == "Conv2D":
            depth = operation.inputs[1].shape[:-1].num_elements()
        elif operation.type == "MatMul":
            depth = operation.inputs[0].shape[0 if operation.get_attr("transpose_a") else 1]
        elif operation.type.startswith("BatchMatMul"):
            depth = operation.inputs[0].shape[-2 if operation.get_attr("adj_x") else -1]
        else:
            continue
        work[operation.inputs[0].dtype.name] += (operation.outputs[0].shape.num_elements() or 1) * (depth or 1)
    return dict(work)


def rounds_to_tf32(device: str) -> dict[str, bool]:
    """Return whether a matmul and a convolution round to TF32, by passing a value that needs over ten mantissa bits."""
    value, width = 1 + 2**-12, 256
    with tf.device(device):
        identity = tf.eye(width)
        # TensorFlow sends a 1×1 filter to cuBLAS, so the identity lies in the middle of a 3×3 filter of zeros.
        filters = tf.pad(identity[None, None], [[1, 1], [1, 1], [0, 0], [0, 0]])
        products = {
            "matmul": tf.fill((width, width), value) @ identity,
            "convolution": tf.nn.conv2d(tf.fill((8, 16, 16, width), value), filters, 1, "VALID"),
        }
        return {kind: abs(float(tf.reduce_max(product)) - value) > 2**-13 for kind, product in products.items()}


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
