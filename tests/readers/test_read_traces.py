"""Profiler traces with other libraries' communication, malformed events or a missing end."""

import json

import pytest

from factorbench.errors import BadInput


def trace(*events, world_size=1):
    compute = {"ph": "X", "cat": "kernel", "name": "gemm", "pid": 0, "tid": 7, "ts": 0, "dur": 4e6}
    others = [{"ph": "X", "cat": "kernel", "pid": 0, "tid": 20, "ts": 3e6, "dur": 3e6} | event for event in events]
    return json.dumps({"distributedInfo": {"world_size": world_size}, "traceEvents": [compute, *others]}, indent=1)


@pytest.mark.parametrize(
    "events",
    [
        [{"name": "void deep_ep::intranode::combine<__nv_bfloat16, 8>(int4*)"}],
        [{"name": "void vllm::cross_device_reduce_1stage<__half, 8>(vllm::RankData*)"}],
        [{"name": "void (anonymous namespace)::multimem_all_reduce_kernel<float, 16>(float*)"}],
        [{"name": "void tensorrt_llm::kernels::oneShotAllReduceKernel<half, 2>(Params)"}],
        [{"name": "userbuffers_fp16_sum_inplace_gpu_rr_rs"}],
        [{"name": "mscclKernel_Sum_float_LL"}],
        [{"name": "nvshmemi_barrier_on_stream_kernel"}],
        [{"name": "Memcpy PtoP (Device -> Device)", "cat": "gpu_memcpy"}],
        [{"name": "mine", "args": {"Collective name": "allreduce"}}],
        [{"name": "mine"}, {"name": "nccl:all_to_all", "cat": "gpu_user_annotation"}],
    ],
)
def test_communication_is_known_by_its_library_or_its_annotation(read, events):
    reading = read(trace(*events, world_size=8))
    assert (reading["exposed_communication_seconds"], reading["overlap_seconds"], reading["warnings"]) == (2, 1, "")


@pytest.mark.parametrize(
    "name",
    [
        "triton_poi_fused_all_gather_into_tensor_mul_0",
        "small_reduce_kernel",
        "void softmax<BlockAllReduce<float>>(float*)",
        "void deep_ep::layout::get_dispatch_layout<256>(long const*)",
        "moe_dispatch_kernel",
    ],
)
def test_computation_with_a_collectives_word_is_no_communication_and_many_ranks_without_any_get_a_warning(read, name):
    reading = read(trace({"name": name}, world_size=64))
    assert reading["communication_seconds"] == 0
    assert "64 ranks, but no kernel is known as communication" in reading["warnings"]


@pytest.mark.parametrize("damage", ['say "hi"', "C:\\users\\me", 'one " quote', '"}, 7 {"'])
@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize("padding", [0, 3000])
def test_a_malformed_event_loses_only_itself(read, damage, place, padding):
    events = [{"name": "nccl"}]
    events.insert(place, {"name": "DAMAGE", "cat": "python_function", "args": {"a": [{"b": 1}, {"b": 2}]}})
    reading = read(trace(*[{"name": "op", "cat": "cpu_op"}] * padding, *events).replace("DAMAGE", damage))
    assert reading["exposed_communication_seconds"] == 2
    assert "1 of its events are not valid JSON, and are passed over; 0 of those are kernels" in reading["warnings"]


@pytest.mark.parametrize("lost", range(3, 150, 11))
def test_a_trace_that_is_cut_is_refused(read, lost):
    with pytest.raises(BadInput, match="truncated"):
        read(trace({"name": "nccl", "args": {"dims": [[1], []], "n": 2}})[: -lost - 1])


def test_the_number_of_ranks_may_follow_the_events(read):
    assert read(json.dumps(dict(reversed(json.loads(trace(world_size=8)).items()))))["world_size"] == 8
