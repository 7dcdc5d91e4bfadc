"""A bare all-reduce of float32 values, at DeepBench's problem sizes. Its `batch` is the number of values."""

from factorbench.workloads.contract import Spec

SPEC = Spec(
    title="All-reduce",
    unit="bytes",
    frameworks=("torch",),
    batch={"full": 64_500_000, "small": 4_194_304, "tiny": 100_000},
    hyperparameters=lambda setting: {"message_bytes": 4 * setting.batch},
    suite="DeepBench",
    trains=False,
    obstacle=lambda _, levels: None if levels["precision"] == "fp32" else "the all-reduce sums float32 only",
)
