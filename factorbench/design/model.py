"""A design in the form that it takes on one platform, with every value checked and in its one spelling."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from factorbench import workloads

MOST_TRIALS = 100_000


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Workload(_Frozen):
    name: str
    framework: str = "torch"
    batch: int | None = None

    @property
    def label(self) -> str:
        return workloads.label(self.name, self.framework)


class Timing(_Frozen):
    seconds: float
    """Timed in each trial, about."""
    turn_seconds: float
    lead_in_seconds: float
    warm_up_seconds: float
    rounds: int | None = None
    """Turns for each trial, in place of `seconds`."""
    steps: int | None = None
    """Steps in each turn, in place of `turn_seconds`."""


DEFAULT_TIMING = {
    # Short turns share the machine's drift best.
    "cpu": Timing(seconds=2, turn_seconds=0.06, lead_in_seconds=0, warm_up_seconds=0.25),
    # An arm inherits its predecessor's clocks and temperature, so a turn is long and drops a lead-in.
    "cuda": Timing(seconds=24, turn_seconds=4, lead_in_seconds=1, warm_up_seconds=5),
}


class Design(_Frozen):
    name: str
    platform: Literal["cpu", "cuda"]
    workloads: tuple[Workload, ...]
    factors: dict[str, tuple[str, ...]]
    """The first level is the baseline."""
    fixed: dict[str, str]
    timing: Timing
    question: str = ""
    blocks: int = 10
    solo_blocks: int = 0
    """Further blocks that run `solo`, to check the turns against."""
    seed: int = 1
    margin: float = 0.02
    schedule: Literal["turns", "solo"] = "turns"
    scaling: Literal["weak", "strong"] = "weak"
    controls: str | None = None
    """The workload on which the controls run."""
    threads: int | None = None
    timeout_seconds: float = 900

    def levels(self, factor: str) -> tuple[str, ...]:
        return self.factors.get(factor) or ((self.fixed[factor],) if factor in self.fixed else ())

    @property
    def most_devices(self) -> int:
        return max(map(int, self.levels("devices")))
