"""Reads a run, a host's snapshot or an MLPerf system as one side of a comparison."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from factorbench import files
from factorbench.analysis.estimating import measures
from factorbench.analysis.estimating.cells import Rounding
from factorbench.errors import BadInput
from factorbench.hardware import topology
from factorbench.hardware.snapshot import SNAPSHOT_FORMAT, HostFacts
from factorbench.readers import json_text, mlperf
from factorbench.store import shown
from factorbench.store.reader import Run, counted_trials, damage_of, record_of
from factorbench.store.records import RUN_FILE


@dataclass(frozen=True)
class Side:
    name: str
    kind: str
    facts: HostFacts
    times: dict[str, list[float]]
    """The time of each launch of each subject, which is a cell, a probe or a benchmark."""
    of_subject: dict[str, HostFacts] = field(default_factory=dict)
    """The facts that hold for one subject only, such as its batch size."""
    warnings: list[str] = field(default_factory=list)
    rounding: dict[str, Rounding | None] = field(default_factory=dict)
    """The rounding of each subject whose times a command printed."""


def read(path: Path) -> Side:
    if not path.exists():
        raise BadInput(f"{path}: no such file or folder")
    if (path / RUN_FILE).exists():
        return _of_run(shown.open_run(path))
    if path.suffix == ".json" and (results := path.absolute().parent.parent / "results" / path.stem).is_dir():
        path = results
    if path.is_file():
        return _of_snapshot(path)
    sets = mlperf.read_tree(path)
    if len(systems := {mlperf.system_folder(results_set.path) for results_set in sets}) != 1:
        raise BadInput(f"{path}: holds {len(systems)} MLPerf systems and is no run; give one system's results folder")
    return of_system(sets)


def of_system(sets: Sequence[mlperf.ResultSet]) -> Side:
    times = {results.benchmark: [log.seconds for log in results.logs if log.converged] for results in sets}
    subjects: dict[str, HostFacts] = {
        results.benchmark: {
            "global_batch_size": ", ".join(map(str, results.batches)) or None,
            "accelerators": str(results.accelerators or "") or None,
        }
        for results in sets
    }
    warnings = [fault for results in sets for fault in results.faults]
    for results in sets:
        if missed := sum(not log.converged for log in results.logs):
            warnings.append(f"{results.path}: {missed} runs did not converge, and are not in the gap")
    name, facts = sets[0].system_name or str(sets[0].path), sets[0].system or {"system file": None}
    return Side(name, "MLPerf system", facts, times, subjects, warnings)


def _of_snapshot(path: Path) -> Side:
    try:
        saved = json_text.loads(files.decode(json_text.read_bytes(path)))
        if saved["snapshot_format"] > SNAPSHOT_FORMAT:
            raise BadInput(f"{path}: a newer snapshot than this factorbench reads; upgrade it")
        times = {probe["part"].partition(",")[0]: [1 / rate for rate in probe["launches"]] for probe in saved["probes"]}
        if not all(0 < time < math.inf for launches in times.values() for time in launches):
            raise ValueError("a probe's rate is not above zero")
        if not all(isinstance(value, str | None) for value in saved["facts"].values()):
            raise ValueError("a fact is not text")
        return Side(f"{saved['host']} ({path.name})", "host", dict(saved["facts"]), times)
    except BadInput:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError, ArithmeticError) as error:
        raise BadInput(f"{path}: not a whole snapshot from `factorbench doctor --json` ({error})") from None


def _of_run(run: Run) -> Side:
    record, trials = record_of(run), counted_trials(run)
    machine, design = record.machine, record.design
    facts: HostFacts = {
        "system": machine.system,
        "cpu.model": machine.cpu,
        "cpu.processors": str(machine.processors),
        **record.snapshot,
    }
    facts |= {"platform": design.platform, "software.factorbench": record.software.source_sha256[:12]}
    for versions in record.software.frameworks.values():
        facts |= {f"software.{name}": version for name, version in versions.items()}
    facts |= {"gpu.links used": topology.describe(machine.links)} if machine.links else {}
    facts |= {name if name.startswith("env.") else f"design.{name}": level for name, level in design.fixed.items()}
    times, subjects, rounding = {}, {}, {}
    for (workload, cell), cell_trials in trials.groupby(["workload", "cell"], sort=False):
        subject = f"{workload} {cell}".strip()
        times[subject] = cell_trials.get("quality_seconds", cell_trials.seconds_per_unit).tolist()
        rounding[subject] = measures.rounding(run, cell_trials, np.zeros(len(cell_trials), np.intp), linear=False)
        settings = {
            "global_batch_size": cell_trials.global_batch,
            "design.threads": cell_trials.threads,
            "design.schedule": cell_trials.schedule,
            "design.measure": cell_trials.measure,
        }
        subjects[subject] = {
            name: ", ".join(sorted({str(value) for value in column.dropna()})) or None
            for name, column in settings.items()
        }
    drift = "Two runs were measured at different times, so the interval leaves out the machine's drift between them."
    return Side(str(run.path), "run", facts, times, subjects, [*damage_of(run), drift], rounding)
