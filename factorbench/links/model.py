"""What a link costs a training step: DDP's buckets queue on one link while the backward pass goes on."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from factorbench.links.curve import Link, ring_share

OVERLAP_COST = 0.5
"""The share of an overlapped all-reduce's time that still shows in a GPU's step, since NCCL takes multiprocessors and
memory bandwidth from the backward pass. On eight B200s, 54 ms of all-reduces added 27 ms to a step
(stas00/ml-engineering, network/exposed-communication.md). It also serves for a CPU on which it was not measured."""


class Prediction(NamedTuple):
    step_seconds: float
    low_seconds: float
    """The step if all-reduces overlap fully with the backward pass and the host's slack, and take nothing from them."""
    high_seconds: float
    """The step if they overlap with nothing."""


@dataclass(frozen=True)
class OneDeviceStep:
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
