"""Passes apart from the timed turns: a step's work, its time by class of kernel, and its communication."""

import contextlib
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import DeviceType, ProfilerActivity, profile

from factorbench.protocol import Communication, Work
from factorbench.worker.torch_backend.counting import Counting, class_of
from factorbench.worker.torch_backend.peers import Peers

_PAIRS, _REPEATS = 4, 3


def work(step: Callable[[], object], peers: Peers) -> Work:
    counting = Counting()
    with counting:
        step()
    on_gpu = peers.device.type == "cuda"
    peers.barrier()
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]) as profiler:
        step()
        peers.synchronize()
    seconds: Counter[str] = Counter()
    for event in profiler.key_averages():
        # A kernel's time is also in the row of the operation that launched it, so only the operations are summed.
        if event.device_type == DeviceType.CPU and (
            on_gpu or event.key.startswith(("aten::", "torchvision::", "gloo:"))
        ):
            seconds[class_of(event.key)] += event.self_device_time_total if on_gpu else event.self_cpu_time_total
    return counting.work({kind: microseconds / 1e6 for kind, microseconds in seconds.items() if microseconds})


def _seconds(action: Callable[[], object], peers: Peers) -> float:
    # Steps are queued back to back in training, so on a GPU several are timed together.
    count = 4 if peers.device.type == "cuda" else 1
    peers.barrier()
    begun = time.perf_counter()
    for _ in range(count):
        action()
    peers.synchronize()
    return (time.perf_counter() - begun) / count


def communication(step: Callable[[], object], model: DistributedDataParallel, peers: Peers) -> Communication:
    """It leaves the ranks' weights unequal, so it comes last."""

    def alone() -> None:
        with model.no_sync():
            step()

    pairs = [(_seconds(step, peers), _seconds(alone, peers)) for _ in range(_PAIRS)]
    with _readiness(model, peers) as ready:
        alone()
    listed = model._get_ddp_logging_data()
    buckets = [int(each) for each in (listed.get("rebuilt_bucket_sizes") or listed["bucket_sizes"]).split(",")]
    messages = [torch.zeros(size, device=peers.device) for size in (1, max(buckets) // 4)]
    latency, largest = (min(_seconds(partial(peers.all_reduce, m), peers) for _ in range(_REPEATS)) for m in messages)
    return Communication(
        bucket_bytes=buckets,
        bucket_slack_seconds=_slack(buckets, ready),
        latency_seconds=latency,
        largest_bucket_seconds=largest,
        synced_step_seconds=statistics.median(synced for synced, _ in pairs),
        unsynced_step_seconds=statistics.median(unsynced for _, unsynced in pairs),
    )


@contextlib.contextmanager
def _readiness(model: DistributedDataParallel, peers: Peers) -> Iterator[list[tuple[float, int]]]:
    """On leaving, the list holds the time at which each gradient was ready, and its bytes."""
    on_gpu = peers.device.type == "cuda"
    marks: list[tuple[Any, int]] = []

    def mark(parameter: torch.Tensor) -> None:
        moment: Any = torch.cuda.Event(enable_timing=True) if on_gpu else time.perf_counter()
        if on_gpu:
            moment.record()
        marks.append((moment, parameter.nbytes))

    hooks = [each.register_post_accumulate_grad_hook(mark) for each in model.parameters() if each.requires_grad]
    ready: list[tuple[float, int]] = []
    yield ready
    peers.synchronize()
    for hook in hooks:
        hook.remove()
    ready += [(marks[0][0].elapsed_time(moment) / 1000 if on_gpu else moment, size) for moment, size in marks]


def _slack(buckets: list[int], ready: list[tuple[float, int]]) -> list[float]:
    """For each bucket, how long the backward pass goes on once it is full. DDP fills them in order of readiness."""
    filled, slack = 0, list[float]()
    for moment, size in ready:
        filled += size
        while len(slack) < len(buckets) and filled >= sum(buckets[: len(slack) + 1]):
            slack.append(ready[-1][0] - moment)
    return slack + [0.0] * (len(buckets) - len(slack))
