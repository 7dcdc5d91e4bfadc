"""Runs a few steps of every cell, to find what would fail and to estimate how long the whole run would take."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from factorbench.conductor import progress
from factorbench.conductor.measuring import pacing
from factorbench.design.factors.base import Cell
from factorbench.design.model import Timing
from factorbench.design.plan import Plan
from factorbench.store import folder, writer
from factorbench.store.folder import Attempt
from factorbench.store.records import SmokeEstimate, Trial

_FEW_STEPS = Timing(seconds=1, turn_seconds=1, lead_in_seconds=0, warm_up_seconds=0, rounds=2, steps=2)


def shortened(plan: Plan) -> Plan:
    design = plan.design
    brief = design.model_copy(update={"blocks": 1, "solo_blocks": 0, "timing": _FEW_STEPS})
    note = "A smoke test: its few steps are too short to compare."
    if any(map(design.finds_batch, design.workloads)):
        note += " `batch: auto` only halves a batch that does not fit, so the estimate leaves out its larger batches."
    return dataclasses.replace(plan.with_cells(_briefly), design=brief, notes=(*plan.notes, note), grows_batches=False)


def _briefly(cell: Cell) -> Cell:
    """Return the cell changed so that a trial that trains to a target stops after one evaluation."""
    workload = cell.definition
    if workload.goal is None:
        return cell
    goal = workload.goal.model_copy(update={"every_steps": 6, "cap_seconds": 1e-6})
    return dataclasses.replace(cell, definition=workload.model_copy(update={"goal": goal}))


def record_estimate(plan: Plan, path: Path, wall_seconds: float) -> None:
    """Store in the finished smoke test at `path` how long the whole of `plan` should take."""
    tried = list(folder.counted(folder.read_attempts(path)[0]).values())
    record = folder.read_record(path)
    # The search for a batch takes place once, and not in every block.
    once = sum(found.search_seconds for found in record.preparation.batches.values()) if record.preparation else 0
    seconds, blocks = once + estimate_seconds(plan, tried, wall_seconds - once), plan.design.blocks
    bound = "up to" if plan.design.measure == "quality" else "about"
    sentence = f"Estimated duration of all {blocks} blocks: {bound} {progress.duration(seconds)}."
    writer.update_record(path, smoke_estimate=SmokeEstimate(blocks=blocks, seconds=seconds, sentence=sentence))


def estimate_seconds(plan: Plan, tried: Sequence[Attempt], wall_seconds: float) -> float:
    """Estimate the duration of `plan`, from the smoke test's overhead and the steps that the design asks for."""
    design = plan.design
    groups = [[trial for trial in attempt.trials if trial.status == "finished"] for attempt in tried]
    if goals := [entry.cell.definition.goal for entry in plan.entries if entry.cell.definition.goal]:
        # At worst every trial runs to its cap.
        return design.blocks * (wall_seconds + sum(goal.cap_seconds for goal in goals))
    groups = [[trial for trial in group if trial.measure == "step_time"] for group in groups]
    trials = [trial for group in groups for trial in group]
    overhead = wall_seconds - sum(trial.seconds for trial in trials)
    seconds = design.blocks * (overhead + sum(_stepping_seconds(group, design.timing) for group in groups if group))
    if design.check_blocks:
        main = [trial for trial in trials if trial.role == "main"]
        alone = sum(_stepping_seconds([trial], design.timing) for trial in main)
        seconds += design.solo_blocks * (overhead * len(main) / max(1, len(trials)) + alone)
    return seconds


def _stepping_seconds(group: Sequence[Trial], timing: Timing) -> float:
    if len(group) > 1 and group[0].schedule == "solo":
        return sum(_stepping_seconds([trial], timing) for trial in group)
    speeds = [trial.seconds / trial.steps for trial in group]
    turns = pacing.turns(speeds, timing)
    takes_turns = len(group) > 1
    round_seconds = sum(
        speed * (turn.steps + turn.lead_in_steps if takes_turns else turn.steps)
        for speed, turn in zip(speeds, turns, strict=True)
    )
    warm_up_seconds = sum(max(0, timing.warm_up_seconds - speed) for speed in speeds)
    return warm_up_seconds + round_seconds * pacing.rounds(speeds, turns, timing)
