"""One timeline classifies and adds up kernels, for a run's traces and for those that `read` is given."""

import json
from types import SimpleNamespace

import pytest

from factorbench import timeline
from factorbench.timeline import Kernel
from tests import support


def test_overlapping_streams_count_once_and_a_collective_only_where_nothing_hides_it():
    spans = [("ncclDevKernel_AllReduce", 4, 6), ("gemm", 0, 4), ("Memcpy HtoD", 3, 2), ("gemm(float)", 8, 1)]
    traced = timeline.summarize([[Kernel.named(name, 1e6 * at, 1e6 * seconds) for name, at, seconds in spans], []], 1)
    assert (traced.compute_seconds, traced.collective_seconds) == ([6], [[4]])
    assert traced.kernels == {"gemm": (2, 5), "Memcpy HtoD": (1, 2), "ncclDevKernel_AllReduce": (1, 6)}


@pytest.mark.parametrize(
    ("name", "category", "exposed_seconds"),
    [
        ("void multimem_all_reduce_kernel<c10::BFloat16, 16>(int)", "kernel", 0.003),
        ("rcclKernel_AllReduce_RING_LL_Sum_float(ncclDevComm*)", "kernel", 0.003),
        ("Memcpy PtoP (Device -> Device)", "gpu_memcpy", 0.003),
        ("emulated_all_reduce", "kernel", 0.003),
        ("triton_poi_fused_all_reduce_div_0", "kernel", 0),
    ],
)
def test_a_run_and_read_agree_on_what_is_communication(read, name, category, exposed_seconds):
    spans = [("gemm", "kernel", 0, 2000), (name, category, 1000, 4000)]
    events = [
        {"ph": "X", "cat": kind, "name": name, "pid": 0, "tid": start, "ts": start, "dur": microseconds}
        for name, kind, start, microseconds in spans
    ]
    reading = read(json.dumps({"traceEvents": events}))
    traced = timeline.summarize([[Kernel.named(name, start, length) for name, _, start, length in spans]], 1)
    assert reading["exposed_communication_seconds"] == pytest.approx(exposed_seconds)
    assert sum(traced.collective_seconds[0]) == pytest.approx(exposed_seconds)
    assert traced.compute_seconds == pytest.approx([reading["compute_seconds"]])


@pytest.mark.framework
def test_torchs_events_give_kernel_time_and_graph_launches():
    from torch.profiler import DeviceType

    from factorbench.worker.in_torch.devices import summarize_events

    def event(name, device, start, end, annotation=False):
        fields = {"name": name, "device_type": device, "is_user_annotation": annotation}
        fields |= {"start_ns": 10**18 + start * 10**6, "duration_ns": (end - start) * 10**6, "device_index": 0}
        return SimpleNamespace(**{key: lambda value=value: value for key, value in fields.items()})

    events = [event("cudaGraphLaunch", DeviceType.CPU, 0, 1), event("gemm", DeviceType.CUDA, 1, 3)]
    traced = summarize_events([*events, event("Optimizer.step", DeviceType.CUDA, 0, 50, annotation=True)], steps=1)
    assert (traced.compute_seconds, traced.graph_launches) == (pytest.approx([0.002]), 1)


@pytest.mark.framework
def test_the_real_profiler_without_a_gpu_gives_no_kernel_time():
    import torch
    from torch.profiler import ProfilerActivity, profile

    from factorbench.worker.in_torch.devices import summarize_events

    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        torch.ones(4).sum()
    traced = summarize_events(profiler.profiler.kineto_results.events(), steps=1)
    assert (traced.compute_seconds, traced.graph_launches) == ([], 0)


@pytest.mark.framework
def test_tensorflows_trace_is_read_from_its_streams_alone(tmp_path):
    support.needs_tensorflow_here()
    from tensorflow.tsl.profiler.protobuf import xplane_pb2

    from factorbench.worker.tensorflow_backend import trainer

    plane = xplane_pb2.XPlane(name="/device:GPU:0")
    for number, (line, name) in enumerate([("Stream #1(Compute)", "gemm"), ("Stream #2", "nccl"), ("Steps", "step")]):
        plane.event_metadata[number].name = name
        plane.lines.add(name=line, timestamp_ns=number * 10**6).events.add(metadata_id=number, duration_ps=2 * 10**9)
    traced = trainer.summarize_planes([plane, xplane_pb2.XPlane(name="/host:CPU")], steps=1)
    assert traced.compute_seconds == pytest.approx([0.002])
    assert traced.collective_seconds == [pytest.approx([0.001])]
    with pytest.raises(StopIteration) as ended:
        next(trainer.trace_gpus(0, lambda: None, str(tmp_path)))
    assert ended.value.value.compute_seconds == []
