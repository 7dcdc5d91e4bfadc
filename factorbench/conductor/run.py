"""Runs a plan's blocks into a run folder, and takes up where an earlier conductor stopped."""

import contextlib
import time
from collections.abc import Mapping
from pathlib import Path

from factorbench.conductor import environment, preflight, resume, scratch
from factorbench.conductor import group as measuring
from factorbench.conductor.group import Context
from factorbench.conductor.processes import Launcher
from factorbench.conductor.progress import Bar, duration
from factorbench.design.plan import Group, Plan
from factorbench.errors import BadInput, RunFailed
from factorbench.hardware import snapshot
from factorbench.store import folder, writer
from factorbench.store.records import RUN_FILE, RunRecord


def conduct(
    plan: Plan, record: RunRecord, design_text: str, path: Path, inherited: Mapping[str, str], deadline: float | None
) -> None:
    """`deadline` is on the monotonic clock. No block starts that would, by those before it, end later."""
    writer.check_usable(path)
    scratch.sweep()
    with writer.locked(path):
        try:
            writer.write_record(path, _resumed(path, record, plan, inherited), design_text)
            _run_blocks(Context(plan, record.software, inherited), path, deadline)
        except OSError as error:
            cause = f"{error.filename or path}: {error.strerror or error}"
            raise RunFailed(f"{cause}. Finished groups are kept, and the same command resumes.") from error


def _resumed(path: Path, record: RunRecord, plan: Plan, inherited: Mapping[str, str]) -> RunRecord:
    if not (path / RUN_FILE).exists():
        return record.model_copy(
            update={
                "snapshot": snapshot.take(plan.host, environment.recorded(inherited)),
                "roofs": preflight.roofs(plan, inherited),
            }
        )
    old = folder.read_record(path)
    if changed := resume.differences(old, record):
        raise BadInput(f"{path}: holds another run, so choose a new --out: " + "; ".join(changed))
    warnings = tuple(dict.fromkeys([*old.warnings, *record.warnings]))
    return old.model_copy(update={"blocks": max(old.blocks, record.blocks), "warnings": warnings})


def _run_blocks(context: Context, path: Path, deadline: float | None) -> None:
    attempts, damaged = folder.read_attempts(path)
    # A group is retried whole, so that tonight's arm is never paired with tomorrow's.
    done = {key for key, attempt in folder.counted(attempts).items() if attempt.sound == len(attempt.trials)}
    blocks = [[each for each in block if (each.block, each.name) not in done] for block in context.plan.blocks()]
    blocks = [block for block in blocks if block]
    with Bar(sum(len(each.entries) for block in blocks for each in block)) as bar:
        for warning in damaged:
            bar.say(f"warning: {warning}; it runs again")
        if attempts:
            bar.say(f"Resuming: {len(done)} groups are done, and {sum(map(len, blocks))} are left.")
        slowest_trial_seconds = 0.0
        for block in blocks:
            trials, begun = sum(len(each.entries) for each in block), time.monotonic()
            expected = trials * slowest_trial_seconds
            if deadline is not None and expected and begun + expected > deadline:
                bar.say(
                    f"Block {block[0].block} would take {duration(expected)} and pass the deadline, so the run stops."
                )
                return
            _run_block(block, context, path, bar)
            slowest_trial_seconds = max(slowest_trial_seconds, (time.monotonic() - begun) / trials)


def _run_block(block: list[Group], context: Context, path: Path, bar: Bar) -> None:
    plan = context.plan
    name = f"{'solo ' * block[0].check}block {block[0].block}"
    built_in = [entry.cell for entry in plan.entries if not entry.cell.definition.is_own]
    in_torch = sorted({cell.workload for cell in built_in if cell.framework == "torch"})
    with contextlib.closing(Launcher(plan.host.interpreters, in_torch, plan.design.timeout_seconds)) as launcher:
        for group in block:
            context.on_activity = lambda activity, group=group: bar.show(f"{name}, {group.name}: {activity}")  # type: ignore[misc]
            while True:
                number, partial = writer.begin(path, group.block, group.name)
                attempt = writer.commit(partial, measuring.measure(group, number, partial, context, launcher))
                if not attempt.abandoned:
                    break
                bar.say(f"{group.name} runs solo, since {attempt.trials[0].error}")
            bar.advance(attempt.trials)
    bar.end_block(name)
