"""`run`."""

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from factorbench.cli import analysing, output, planning
from factorbench.cli.output import Json
from factorbench.errors import BadInput, RunFailed

if TYPE_CHECKING:
    from factorbench.design.plan import Plan


def run(
    design: planning.DesignName,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The run folder. The same one again resumes.")] = None,
    blocks: planning.Blocks = None,
    schedule: planning.Schedule = None,
    platform: planning.Platform = None,
    smoke: Annotated[
        bool, typer.Option("--smoke", help="Try each cell for a few steps; estimate the duration.")
    ] = False,
    deadline: Annotated[str | None, typer.Option(metavar="8h", help="Stop at the last whole block that fits.")] = None,
    as_json: Json = False,
) -> None:
    """Run a design and write its report. Exits with 1 if a trial failed or was contradicted."""
    from factorbench.conductor import preflight, resume
    from factorbench.conductor import run as conductor
    from factorbench.conductor import smoke as smoking
    from factorbench.design import values, warnings
    from factorbench.store import writer

    until = None if deadline is None else time.monotonic() + output.option("--deadline", deadline, values.seconds)
    file, whole = planning.make_plan(design, blocks, schedule, platform)
    plan = smoking.shortened(whole) if smoke else whole
    if out is not None:
        writer.check_usable(out)
    cautions = warnings.about(whole, os.environ)
    _announce(plan, cautions, file.place)
    record = resume.record_of(plan, preflight.check(plan, os.environ), cautions)
    if smoke:
        path = resume.numbered_folders(out or resume.RUNS, writer.SMOKE)[-1]
    else:
        path = out or resume.default_folder(plan, record)

    output.tell(f"Running {plan.design.name} in {path}")
    begun = time.monotonic()
    try:
        conductor.conduct(plan, record, file.text, path, os.environ, until)
    except KeyboardInterrupt:
        output.tell(f"Interrupted. Finished groups are kept in {path}, and the same command resumes.")
        raise typer.Exit(130) from None
    sound = _close_smoke(whole, path, time.monotonic() - begun, as_json) if smoke else _close(path, cautions, as_json)
    raise typer.Exit(0 if sound else 1)


def _announce(plan: "Plan", cautions: list[str], place: str) -> None:
    for note in plan.notes:
        output.tell(note)
    reasons = dict.fromkeys(f"{each.workload}: {each.reason}" for each in plan.skipped)
    if not plan.entries:
        kind = RunFailed if all("not installed" in reason for reason in reasons) else BadInput
        raise kind("\n  ".join([f"{place}: no cell can run here", *reasons]))
    output.warn([*cautions, *(f"some cells are skipped; {reason}" for reason in reasons)])


def _close(path: Path, said: list[str], as_json: bool) -> bool:
    from factorbench.analysis import findings
    from factorbench.analysis.report import of_run, write
    from factorbench.store.reader import Run

    finished = Run(path)
    found = findings.of_run(finished)
    page = write.write([of_run.chapter(finished, found)], path / analysing.REPORT).absolute()
    output.warn(warning for warning in found.warnings if warning not in said)
    if as_json:
        output.print_json(found.as_json() | {"run": str(path), "report": str(page)})
    else:
        analysing.show(
            found, only=("effects", "split", "controls", "compilation", "bandwidth") if found.main else ("cells",)
        )
        print(f"\nReport: {page}")
    return bool((finished.trials.included | finished.trials.superseded).all())


def _close_smoke(whole: "Plan", path: Path, wall_seconds: float, as_json: bool) -> bool:
    from factorbench.conductor import progress, smoke
    from factorbench.store import folder

    attempts = list(folder.counted(folder.read_attempts(path)[0]).values())
    seconds = smoke.estimate_seconds(whole, attempts, wall_seconds)
    trials = [trial for attempt in attempts for trial in attempt.trials]
    cells = [
        {
            "workload": trial.cell.definition.label,
            "levels": {name: trial.cell.levels[name] for name in whole.design.factors},
            "role": trial.role,
            "step_seconds": trial.seconds / trial.steps if trial.steps else None,
            "fault": trial.fault,
        }
        for trial in trials
    ]
    if as_json:
        output.print_json(
            {"run": str(path), "cells": cells, "blocks": whole.design.blocks, "estimated_seconds": seconds}
        )
    else:
        rows = [
            (
                *(cell["workload"], ", ".join(f"{name}={trial.cell.levels[name]}" for name in whole.design.factors)),
                *(trial.role, f"{1000 * trial.seconds / trial.steps:,.1f}" if trial.steps else "", trial.fault or "ok"),
            )
            for cell, trial in zip(cells, trials, strict=True)
        ]
        output.print_table("Smoke test", ("Workload", "Levels", "Role", "Step, ms", "Outcome"), sorted(rows, key=str))
        bound = "up to" if whole.design.measure == "quality" else "about"
        print(f"\nEstimated duration of all {whole.design.blocks} blocks: {bound} {progress.duration(seconds)}.")
    return not any(trial.fault for trial in trials)
