"""Measure what each kind of protection adds to a launch, and to a step that reads small files."""

import dataclasses
import json
import math
import os
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

from benchmarks import in_process
from benchmarks.measuring import Interval, Row, paired_ratio, verdict
from factorbench.analysis.estimating.intervals import over_blocks
from factorbench.conductor.launching.protections import ViewRequest
from factorbench.conductor.measuring import group as measuring
from factorbench.conductor.measuring.private_files import FileRules
from factorbench.store.records import Trial

_KINDS, _IMAGES, _BATCH = ("overlay", "mirror"), 2048, 8
_STEP = f"""
import factorbench, itertools, os, sys
from PIL import Image
data = "data" if sys.argv[1] == "decode" else os.path.join(os.pardir, "data")
names = itertools.cycle(os.path.join(folder, name) for folder, _, names in os.walk(data) for name in names)
for _ in factorbench.steps(itertools.count()):
    for name in itertools.islice(names, {_BATCH}):
        with open(name, "rb") as file:
            Image.open(file).resize((224, 224), Image.BILINEAR) if sys.argv[1] == "decode" else file.read()
"""
_REUSING_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
"""Without these, the length of a process's environment decides how many page faults each image costs."""


class _OneArmUnprotected(FileRules):
    def request(self, trial: Trial, folders: list[str], ours: Iterable[str], logs: Path) -> ViewRequest | None:
        return None if trial.cell.levels["env.VIEW"] == "without" else super().request(trial, folders, ours, logs)


def _blocks(kind: str, command: list[str], folder: Path, blocks: int) -> Iterator[dict[str, tuple[Trial, float]]]:
    """Yield each block's trials with and without the view, each with the seconds that its whole group took."""
    workloads = json.dumps([{"name": "script", "command": command, "folder": str(folder)}])
    timing = "timing: {seconds: 3, turn_seconds: 0.02, warm_up_seconds: 0.3, warm_up_limit_seconds: 0.3}"
    keys = f"factors: {{env.VIEW: [without, with]}}\nprotection: {kind}\nblocks: {blocks}"
    plan = in_process.planned(f"workloads: {workloads}\n{keys}\n{timing}")
    with (
        tempfile.TemporaryDirectory() as logs,
        mock.patch.dict(os.environ, _REUSING_MEMORY),
        in_process.open_pool(plan) as pool,
    ):
        context = measuring.Context(
            plan, in_process.NO_SOFTWARE, os.environ, files=_OneArmUnprotected(plan.design, folder)
        )
        for (group,) in plan.blocks():
            apart = [dataclasses.replace(group, entries=(entry,)) for entry in group.entries]
            timed = {}
            for each in apart if command == ["true"] else [group]:
                begun = time.perf_counter()
                for trial in measuring.measure(each, 1, Path(logs), context, pool).trials:
                    if trial.fault:
                        raise SystemExit(f"{trial.fault}\n{trial.log_tail}")
                    timed[trial.cell.levels["env.VIEW"]] = trial, time.perf_counter() - begun
            yield timed


def _mean(values: Iterable[float]) -> Interval:
    mean = over_blocks(dict(enumerate(values)))
    return Interval(mean.value, *mean.interval)


def _make_project(folder: Path) -> None:
    """Write 100 source files, and JPEG files of ImageNet's usual size, in folders of a class each."""
    random = np.random.default_rng(0)
    for number in range(_IMAGES):
        (path := folder / f"data/class{number % 64}/{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (96, 128, 3), np.uint8)).resize((500, 375)).save(path, quality=85)
    for number in range(100):
        (path := folder / f"source/part{number % 10}/module{number}.py").parent.mkdir(parents=True, exist_ok=True)
        path.write_text("x = 1\n" * 1000)
    os.sync()


def rows(scale: float) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as temporary:
        _make_project(folder := Path(temporary))
        for kind in _KINDS:
            launches = _blocks(kind, ["true"], folder, math.ceil(30 * scale))
            added = _mean(block["with"][1] - block["without"][1] for block in launches)
            yield Row(
                f"Seconds that the {kind} adds to a launch", f"{added:.3f}", "under 0.2", verdict(added, most=0.2)
            )
            for work, blocks in (("decode", 24), ("read", 3)):
                # Data that neither lies in the working folder nor is named is the worst case for an overlay.
                place = folder if work == "decode" else folder / "source"
                steps = [
                    {level: trial.seconds / trial.steps for level, (trial, _) in block.items()}
                    for block in _blocks(kind, [sys.executable, "-c", _STEP, work], place, math.ceil(blocks * scale))
                ]
                plain = [step["without"] for step in steps]
                if work == "decode":
                    ratio = paired_ratio([step["with"] for step in steps], plain)
                    measure = (
                        f"{_BATCH} JPEG files loaded ({1000 * np.mean(plain):.0f} ms), in the {kind} over outside it"
                    )
                    yield Row(measure, f"{ratio:.4f}", "under 1.01", verdict(ratio, most=1.01))
                else:
                    added = _mean(1e6 * (step["with"] - step["without"]) / _BATCH for step in steps)
                    measure = (
                        f"µs that the {kind} adds to reading a file elsewhere ({1e6 * np.mean(plain) / _BATCH:.1f})"
                    )
                    yield Row(measure, f"{added:.2f}", "", "")
