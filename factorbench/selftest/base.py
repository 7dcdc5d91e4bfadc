"""What a check is, and the means with which it runs designs and states what it expects."""

import dataclasses
import os
import shlex
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import factorbench
from factorbench.conductor.blocks import BlockLoop
from factorbench.conductor.preparing import preflight, resume
from factorbench.design import parse, plan
from factorbench.hardware import topology
from factorbench.hardware.host import this_host
from factorbench.store.reader import Run, attempts_of
from factorbench.store.records import Trial

T = TypeVar("T")
_TIMING = {
    "cpu": {"rounds": 2, "steps": 2, "warm_up_seconds": 0, "warm_up_limit_seconds": 0},
    "cuda": {
        "rounds": 2,
        "turn_seconds": 0.5,
        "lead_in_seconds": 0.25,
        "warm_up_seconds": 1,
        "warm_up_limit_seconds": 5,
    },
}


class Skipped(Exception):
    """This host cannot run the check. The message gives the reason."""


class Failed(Exception):
    """The check saw something wrong. The message gives the cause."""


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise Failed(otherwise)


class Tester:
    """Runs one check's designs on one platform, in a folder of its own."""

    def __init__(self, platform: str, folder: Path) -> None:
        self.platform, self.folder, self.host = platform, folder, this_host()
        self.on_gpu = platform == "cuda"
        self.gpus = topology.visible(self.host.inventory.gpus, os.environ) if self.on_gpu else []
        self.gpu_bytes = min((gpu.memory_bytes or 0 for gpu in self.gpus), default=0)
        self.notes: list[str] = []
        """What the check measured, and the parts of it that could not run."""
        self._runs = 0

    def pick(self, on_gpu: T, on_cpu: T) -> T:
        return on_gpu if self.on_gpu else on_cpu

    def needs_two_devices(self) -> None:
        if self.on_gpu and len(self.gpus) < 2:
            raise Skipped("it needs two GPUs")

    def needs_memory(self, gpu_bytes: int) -> None:
        if self.gpu_bytes < gpu_bytes:
            raise Skipped(f"it needs a GPU of over {gpu_bytes >> 30} GiB")

    def needs_framework(self, name: str) -> None:
        if name not in self.host.interpreters:
            raise Skipped(f"{name} is not installed")

    def new_folder(self) -> Path:
        self._runs += 1
        return self.folder / f"run{self._runs}"

    def _whole(self, design: Mapping[str, Any]) -> dict[str, Any]:
        usual = {"name": "selftest", "blocks": 1, "solo_blocks": 0, "controls": "off", "timeout": "10m"}
        return {**usual, "platform": self.platform, "timing": _TIMING[self.platform], **design}

    def _note_skipped_cells(self, planned: plan.Plan) -> None:
        reasons = "; ".join(dict.fromkeys(skipped.reason for skipped in planned.skipped))
        if not planned.entries:
            raise Skipped(reasons)
        if reasons:
            self.notes.append(f"some cells were left out: {reasons}")

    def run(self, **design: Any) -> Run:
        """Run a design for a few steps of each cell. The check is skipped if this host can run none of the cells."""
        self._note_skipped_cells(plan.for_host(parse.from_values(self._whole(design)), self.platform, self.host))
        return factorbench.run(self._whole(design), self.new_folder())

    def run_on_two_ranks(self, on_one_gpu: bool = False, **design: Any) -> Run:
        """Run a design on two devices. With only one GPU, two NCCL ranks share it, and their times mean nothing."""
        design["fixed"] = {"devices": 2, **design.get("fixed", {})}
        if not self.on_gpu or (len(self.gpus) > 1 and not on_one_gpu):
            return self.run(**design)
        self.needs_framework("torch")
        interpreter, rank = self.folder / "python", Path(__file__).with_name("shared_gpu_rank.py")
        interpreter.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-P", str(rank)])} "$@"\n')
        interpreter.chmod(0o755)
        alone = plan.for_host(parse.from_values(self._whole({"workloads": "ncf"})), "cuda", self.host)
        twice = tuple(dataclasses.replace(self.gpus[0], index=index, no_peer_access=()) for index in (0, 1))
        inventory = dataclasses.replace(self.host.inventory, gpus=twice, links={(0, 1): "PIX"})
        host = dataclasses.replace(self.host, inventory=inventory, interpreters={"torch": str(interpreter)})
        file = parse.from_values(self._whole({"schedule": "solo", **design}))
        self._note_skipped_cells(planned := plan.for_host(file, "cuda", host, {}))
        record = resume.new_record(planned, preflight.check(alone, os.environ), [])
        BlockLoop(planned, folder := self.new_folder()).run(record, file.text)
        return factorbench.load(folder)


def trials_of(run: Run) -> list[Trial]:
    return [trial for attempt in attempts_of(run) for trial in attempt.trials if trial.status != "abandoned"]


def expect_verified(run: Run, *factors: str) -> Run:
    """Expect that every trial finished, and that its evidence proves its level of each of these factors."""
    for trial in trials_of(run):
        cell = trial.cell.workload + "".join(f", {name}={trial.cell.levels[name]}" for name in run.design.factors)
        expect(trial.fault is None, f"{cell} {trial.fault}")
        for name in factors:
            evidence = trial.evidence[name]
            expect(evidence.status == "verified", f"{cell}: {name} is not proven: {evidence.detail}")
    return run


@dataclass(frozen=True)
class Check:
    name: str
    claim: str
    function: Callable[..., None]
    runs_alone: bool
    """Whether it judges times or fills the GPU's memory. The others look only for a crash or for wrong evidence."""
    needs_a_gpu: bool
    """Whether it has no equivalent on the CPU."""
    arguments: tuple[str, ...] = ()
    """What the function takes after the tester: the check's variant, if it has one."""


CHECKS: list[Check] = []


def check(name: str, *variants: str, alone: bool = False, gpu: bool = False) -> Callable[[Callable[..., None]], None]:
    """Add a function to `CHECKS`, once for each variant. Its docstring is the claim, with {} for the variant."""

    def add(function: Callable[..., None]) -> None:
        claim = (function.__doc__ or "").partition("\n")[0]
        if not variants:
            CHECKS.append(Check(name, claim, function, alone, gpu))
        for variant in variants:
            CHECKS.append(Check(f"{name}-{variant}", claim.format(variant), function, alone, gpu, (variant,)))

    return add
