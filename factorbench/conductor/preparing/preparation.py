"""Runs short launches before the first block, to find `batch: auto` and the steps that no CUDA graph can capture."""

import dataclasses
import math
import shutil
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from factorbench.conductor.launching.node_slot import NodePool
from factorbench.conductor.measuring import group as measuring
from factorbench.conductor.measuring.group import Context
from factorbench.conductor.preparing import batch_search, link_curves
from factorbench.design.factors.compiler import CUDA_GRAPHS
from factorbench.design.plan import Entry, Group, Plan
from factorbench.errors import RunFailed
from factorbench.store import limited_by, writer
from factorbench.store.records import FoundBatch, GroupMeasurements, Preparation, RunRecord, TelemetryRow

_BRIEF_SECONDS = 1.0


def prepare(
    context: Context,
    record: RunRecord,
    path: Path,
    pool: NodePool,
    save: Callable[[RunRecord], None],
    say: Callable[[str], None],
) -> Plan:
    """Return the plan as it will run. Each finding is saved at once, so a resumed run does not search again."""
    plan = context.plan
    findings = (record.preparation or Preparation(planned_groups=record.groups)).model_copy(deep=True)

    def prepared() -> Plan:
        errors = {label: error for label, error in findings.capture_errors.items() if error}
        multiples = {label: batch.multiple for label, batch in findings.batches.items()}
        return plan.without_cuda_graphs(errors).with_batches(multiples).with_links(findings.links)

    def save_findings() -> None:
        groups = {name: len(entries) for name, entries in prepared().groups.items()}
        save(record.model_copy(update={"preparation": findings, "groups": groups, "skipped": prepared().skipped}))

    def launch(entry: Entry) -> GroupMeasurements:
        return _launch_briefly(entry, context, path, pool)

    while cell := link_curves.next_to_measure(prepared()):
        say(f"Measuring the all-reduce curve of {cell.levels['interconnect']} on {cell.devices} devices.")
        (trial,) = _launch_briefly(Entry(cell), context, path, pool, profile=True).trials
        findings.links.append(link_curves.from_trial(trial, context.plan))
        save_findings()
    for workload in plan.design.workloads:
        label = workload.label
        graphed = [entry for entry in _main_entries(plan, label) if entry.cell.levels.get("compiler") == CUDA_GRAPHS]
        if graphed and not workload.command and label not in findings.capture_errors:
            say(f"Checking that {label}'s step can be captured as a CUDA graph.")
            findings.capture_errors[label] = _capture_error(graphed, launch)
            save_findings()
            if findings.capture_errors[label]:
                say(f"warning: some cells are skipped; {label}: {findings.capture_errors[label]}")
        if plan.design.finds_batch(workload) and label not in findings.batches and _main_entries(prepared(), label):
            say(f"Finding {label}'s batch.")
            findings.batches[label] = _find_batch(prepared(), label, launch)
            save_findings()
            say(findings.batches[label].describe(label))
    if not prepared().entries:
        raise RunFailed("no cell is left to run, since no step can be captured as a CUDA graph")
    return prepared()


def _main_entries(plan: Plan, label: str) -> list[Entry]:
    return [entry for entry in plan.entries if entry.role == "main" and entry.workload == label]


def _capture_error(entries: list[Entry], launch: Callable[[Entry], GroupMeasurements]) -> str | None:
    """Try one cell in each precision, since the loss scaler of fp16 can spoil a capture that works otherwise."""
    for entry in {entry.cell.levels["precision"]: entry for entry in entries}.values():
        (trial,) = launch(entry).trials
        if trial.cannot_capture:
            return trial.error
    return None


def _find_batch(plan: Plan, label: str, launch: Callable[[Entry], GroupMeasurements]) -> FoundBatch:
    cells = list(range(len(_main_entries(plan, label))))

    def busy_share(multiple: int) -> float | None:
        entries = _main_entries(plan.with_batches({label: multiple}), label)
        shares = []
        for cell in list(cells):
            measured = launch(entries[cell])
            if measured.trials[0].status == "finished":
                shares.append(_working_share(measured))
                continue
            cells.remove(cell)
            # A cell that fails at the workload's own batch fails at any, and must not hold the others back.
            if multiple > 1 or not cells:
                cells.insert(0, cell)
                raise batch_search.DoesNotRun(measured.trials[0].error)
        return min((share for share in shares if not math.isnan(share)), default=None)

    return batch_search.search(int(_main_entries(plan, label)[0].cell.levels["batch"]), busy_share)


def _working_share(measured: GroupMeasurements) -> float:
    """Return the share of a step in which the GPU computes or transfers data.

    Transfers count as work. Otherwise the search would grow the batch until it hid the slow link that is being
    measured.
    """
    columns = [field.name for field in dataclasses.fields(TelemetryRow)]
    readings = pd.DataFrame(map(dataclasses.astuple, measured.telemetry), columns=columns)
    ((busy, communicating),) = limited_by.gpu_shares(measured.trials, lambda: readings)
    return busy if math.isnan(communicating) else busy + communicating


def _launch_briefly(
    entry: Entry, context: Context, path: Path, pool: NodePool, profile: bool = False
) -> GroupMeasurements:
    """Run one cell alone for about a second after its warm-up. Nothing of it stays in the run folder."""
    design, cell = context.plan.design, entry.cell
    timing = design.timing.model_copy(
        update={
            "rounds": 1,
            "turn_seconds": _BRIEF_SECONDS,
            "warm_up_seconds": min(_BRIEF_SECONDS, design.timing.warm_up_seconds),
        }
    )
    plan = dataclasses.replace(context.plan, design=design.model_copy(update={"timing": timing, "profile": profile}))
    for_steps = dataclasses.replace(cell, definition=cell.definition.model_copy(update={"goal": None}))
    group = Group(0, "preparation", (Entry(for_steps),), "solo", design.seed)
    _, logs = writer.begin(path, group.block, group.name)
    try:
        alone = Context(plan, context.software, context.inherited, files=context.files, redactor=context.redactor)
        return measuring.measure(group, 1, logs, alone, pool)
    finally:
        shutil.rmtree(logs)
