"""Designs and scripted ranks for the tests of `batch: auto` and of what limits a step."""

from tests.support import BRIEF

REST = "controls: off\nsolo_blocks: 0\n" + BRIEF
PRECISIONS = "workloads: resnet18\nfactors: {precision: [fp32, fp16]}\n" + REST
AUTO = PRECISIONS + "fixed: {devices: 1, batch: auto}\n"
OWN_BATCH = 128
GRAPHS = "workloads: [resnet18, ncf]\nfactors: {compiler: [none, cudagraphs]}\nfixed: {devices: 1}\nblocks: 1\n" + REST


def rank(kernel_seconds, launch_seconds=0.1, **more):
    """The script of a rank whose kernels take this long at the workload's own batch."""
    per_example = kernel_seconds / OWN_BATCH
    return {
        "fixed_kernel_seconds": 0,
        "kernel_seconds_per_example": per_example,
        "launch_seconds": launch_seconds,
    } | more
