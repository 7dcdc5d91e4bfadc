"""A link's all-reduce curve, the time that it gives for any message and device count, and its cost to a step."""

import bisect
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

_LATENCY_BOUND_BYTES = 1 << 16
"""A message up to this size takes little more than the link's latency."""
_BLOCKS_FROM_BANDWIDTH = ((100e9, 24), (40e9, 8), (25e9, 4), (0, 2))
"""NCCL's logs show 24 channels on NVLink, 4 between nodes and 2 on PCIe or through the host. The 8 is assumed."""
OVERLAP_COST = 0.5
"""The share of an overlapped all-reduce's time that still shows in a GPU's step, since NCCL takes multiprocessors and
memory bandwidth from the backward pass. On eight B200s, 54 ms of all-reduces added 27 ms to a step
(stas00/ml-engineering, network/exposed-communication.md). It also serves for a CPU on which it was not measured."""


def ring_share(devices: int) -> float:
    """Return the bytes that each rank sends in a ring all-reduce, as a multiple of the message."""
    return 2 * (devices - 1) / devices


@dataclass(frozen=True)
class Link:
    name: str
    source: str
    """Where the curve comes from, as a phrase that a result can quote."""
    machine: str = ""
    devices: int = 2
    """The number of devices on which the curve was measured."""
    message_bytes: tuple[int, ...] = ()
    """The sizes that were measured, in rising order. A link without any is free."""
    message_seconds: tuple[float, ...] = ()

    @property
    def description(self) -> str:
        return f"a curve measured on {self.machine} ({self.source})" if self.machine else self.source

    @property
    def is_free(self) -> bool:
        return not self.message_bytes

    @property
    def latency_seconds(self) -> float:
        """The shortest time of a small message, or zero if only large ones were measured."""
        points = zip(self.message_bytes, self.message_seconds, strict=True)
        is_measured = not self.is_free and self.message_bytes[0] <= _LATENCY_BOUND_BYTES
        return min(seconds for _, seconds in points) if is_measured and len(self.message_bytes) > 1 else 0.0

    @property
    def bytes_per_second(self) -> float:
        """The highest bus bandwidth on the curve, as nccl-tests defines it."""
        points = zip(self.message_bytes, self.message_seconds, strict=True)
        return max((ring_share(self.devices) * size / seconds for size, seconds in points), default=float("inf"))

    @property
    def blocks(self) -> int:
        """The number of thread blocks that NCCL's all-reduce holds on a link of this speed."""
        return next(blocks for bandwidth, blocks in _BLOCKS_FROM_BANDWIDTH if self.bytes_per_second >= bandwidth)

    def seconds(self, message_bytes: float, devices: int) -> float:
        """Return the time of one all-reduce. On other device counts the latency and the bus bandwidth stay the same."""
        if self.is_free or devices == 1:
            return 0.0
        latency = self.latency_seconds
        transfer_seconds = self._interpolate(message_bytes) - latency
        return latency + transfer_seconds * ring_share(devices) / ring_share(self.devices)

    def _interpolate(self, message_bytes: float) -> float:
        sizes, times = (0, *self.message_bytes), (self.latency_seconds, *self.message_seconds)
        if message_bytes >= sizes[-1]:
            return times[-1] * message_bytes / sizes[-1]
        above = bisect.bisect_right(sizes, message_bytes)
        position = (message_bytes - sizes[above - 1]) / (sizes[above] - sizes[above - 1])
        return times[above - 1] + position * (times[above] - times[above - 1])


def at_rate(name: str, bytes_per_second: float, latency_seconds: float = 0) -> Link:
    """Return a link on which each device sends and receives at this rate, after this latency."""
    if not latency_seconds:
        size = 1 << 30
        return Link(name, "a stated rate, with no latency", "", 2, (size,), (size / bytes_per_second,))
    # The curve is a straight line, which must reach beyond any message.
    size = 1 << 50
    seconds = latency_seconds, latency_seconds + size / bytes_per_second
    return Link(name, "a stated rate and latency", "", 2, (0, size), seconds)


class Prediction(NamedTuple):
    step_seconds: float
    low_seconds: float
    """The step if all-reduces overlap fully with the backward pass and the host's slack, and take nothing from them."""
    high_seconds: float
    """The step if they overlap with nothing."""


@dataclass(frozen=True)
class OneDeviceStep:
    """A step in which DDP's buckets would queue on one link while the backward pass goes on."""

    step_seconds: float
    bucket_bytes: Sequence[float]
    bucket_slack_seconds: Sequence[float]
    """For each bucket, how long the backward pass goes on once it is full."""
    busy_share: float = 1
    """The share of the step in which the device works. For the rest it waits for the host or the input."""
    copy_seconds: float = 0
    """The time that DDP takes to copy the gradients into its buckets."""
    processor_seconds_per_byte: float | None = None
    """On the CPU, the processor time that sending a byte takes. Without it, `OVERLAP_COST` applies."""

    def on(self, link: Link, devices: int) -> Prediction:
        """Predict the step on `devices` devices, each with the batch that the one device had."""
        if devices == 1:
            return Prediction(self.step_seconds, self.step_seconds, self.step_seconds)
        durations = [link.seconds(size, devices) for size in self.bucket_bytes]
        total_seconds = sum(durations)
        # A host that is the limit goes on launching while the device waits for the link. Once the link has used up
        # that slack, kernels run back to back, and the backward pass is shorter than it was on one device.
        work_seconds = self.busy_share * self.step_seconds + self.copy_seconds
        tail = _tail_seconds(durations, (self.busy_share * slack for slack in self.bucket_slack_seconds))
        overlap_cost = OVERLAP_COST
        if self.processor_seconds_per_byte is not None and total_seconds:
            sending_seconds = self.processor_seconds_per_byte * ring_share(devices) * sum(self.bucket_bytes)
            overlap_cost = min(1, sending_seconds / total_seconds)
        high_seconds = self.step_seconds + self.copy_seconds + total_seconds
        low_seconds = min(high_seconds, max(self.step_seconds, work_seconds + tail))
        expected_seconds = work_seconds + tail + overlap_cost * (total_seconds - tail)
        return Prediction(min(high_seconds, max(low_seconds, expected_seconds)), low_seconds, high_seconds)

    def without(self, link: Link, devices: int) -> "OneDeviceStep":
        """Return the step on one device, given that `step_seconds` was measured on several, joined by `link`.

        Copying and waiting for the host are part of what was measured, so they stay in the step.
        """
        measured = replace(self, busy_share=1, copy_seconds=0)
        link_seconds = measured.on(link, devices).step_seconds - self.step_seconds
        # The link's cost is modelled and the step measured, so the cost can be the larger. The backward pass still ran.
        backward_seconds = min(self.step_seconds, max(self.bucket_slack_seconds))
        return replace(measured, step_seconds=max(self.step_seconds - link_seconds, backward_seconds))


def _tail_seconds(durations: Iterable[float], slack_seconds: Iterable[float]) -> float:
    """Return how long the buckets' all-reduces, one after another, outlast the backward pass."""
    clock = -math.inf
    for duration, slack in zip(durations, slack_seconds, strict=True):
        clock = max(clock, -slack) + duration
    return max(0.0, clock)
