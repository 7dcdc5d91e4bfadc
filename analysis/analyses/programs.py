"""What each arm of a user's script really ran, where the arms differ, and what its times leave out."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from factorbench.analysis.findings import Analysis, Findings, Table, once
from factorbench.analysis.presenting.columns import field
from factorbench.analysis.presenting.words import duration, number
from factorbench.design.factors import precision
from factorbench.store.reader import counted_trials, stored_trials
from factorbench.store.readings import Program, Script
from factorbench.store.records import LossWindow, Trial

_MAX_NAMED_PACKAGES = 6
_LONG_STEP_RATIO, _LONG_STEPS_SHARE = 5, 0.1
_LOSS_SHARE, _FIRST_LOSS_SHARE, _LOSS_ERRORS = 0.1, 0.02, 3
"""Losses differ clearly if they are this share of the larger and of the first apart, and this many standard errors."""
_WHY_WALL_TIME = {
    "nothing": "no Python process of it loaded factorbench's hook. It is not Python, runs in a container, replaces "
    "PYTHONPATH, or uses python -E, -I or -S",
    "python": "it was not seen to import torch",
    "torch": "it never stepped a torch optimizer",
}


@dataclass(frozen=True)
class _Arm:
    """The included trials of one cell of a command."""

    workload: str
    name: str
    trials: list[Trial]
    program: Program
    """What the first trial ran."""


@once
def _arms(findings: Findings) -> list[_Arm]:
    run = findings.run
    watched = {trial.trial: trial for trial in stored_trials(run) if trial.program}
    arms: dict[tuple[str, str], _Arm] = {}
    for trial in filter(None, map(watched.get, counted_trials(run).trial if watched else ())):
        levels = {name: trial.cell.levels[name] for name in run.design.factors}
        name = ", ".join(level if factor == "command" else f"{factor}={level}" for factor, level in levels.items())
        assert trial.program is not None
        workload = trial.cell.workload
        arms.setdefault((workload, name), _Arm(workload, name or workload, [], trial.program)).trials.append(trial)
    return list(arms.values())


def _with_baselines(findings: Findings) -> Iterator[tuple[_Arm, _Arm]]:
    """Yield each arm but the first of its workload, together with that first."""
    for _, arms in itertools.groupby(_arms(findings), lambda arm: arm.workload):
        first, *others = arms
        yield from ((arm, first) for arm in others)


def _scripts(trial: Trial) -> list[Script]:
    return [rank.script for rank in trial.ranks if rank.script]


def _listed(values: Iterable[str | None]) -> str | None:
    return " or ".join(dict.fromkeys(filter(None, values))) or None


def _programs(findings: Findings) -> pd.DataFrame | None:
    rows = []
    for arm in _arms(findings):
        scripts = [script for trial in arm.trials for script in _scripts(trial)]
        profiled = [rank for trial in arm.trials for rank in trial.ranks if rank.is_profiled]
        rows.append(
            {
                "workload": arm.workload,
                "arm": arm.name,
                "commit": arm.program.commit,
                "interpreter": arm.program.interpreter,
                "versions": arm.program.versions,
                "ranks": arm.trials[0].ranks[0].replicas if scripts else None,
                "optimizers": _listed(" and ".join(script.optimizers) for script in scripts),
                "precision": _listed(map(precision.seen_in, profiled)),
                "compiler": _listed("torch.compile" if rank.compiled_graphs else "none" for rank in profiled),
                "left_out_steps": sum(trial.left_out_steps for trial in arm.trials),
                "left_out_seconds": sum(trial.left_out_seconds for trial in arm.trials),
            }
        )
    return pd.DataFrame(rows).astype({"ranks": "Int64"}) if rows else None


def _short(commit: str | None) -> str | None:
    return commit and commit[:10] + commit[len(commit.removesuffix("-dirty")) :]


def _differences(program: Program, baseline: Program) -> list[str]:
    differences = []
    if program.commit != baseline.commit:
        differences.append(
            f"its commit ({_short(program.commit) or 'none'} against {_short(baseline.commit) or 'none'})"
        )
    if program.interpreter != baseline.interpreter:
        differences.append(
            f"its interpreter ({program.interpreter or 'none'} against {baseline.interpreter or 'none'})"
        )
    ours, theirs = program.versions, baseline.versions
    changed = [name for name in sorted(ours | theirs) if ours.get(name) != theirs.get(name)] if ours and theirs else []
    # The packages that both have come first, since a change of version matters more than one that is never imported.
    changed.sort(key=lambda name: (name not in ("python", "torch"), name not in ours or name not in theirs))
    for name in changed[:_MAX_NAMED_PACKAGES]:
        differences.append(f"{name} ({ours.get(name, 'absent')} against {theirs.get(name, 'absent')})")
    if len(changed) > _MAX_NAMED_PACKAGES:
        differences.append(f"{len(changed) - _MAX_NAMED_PACKAGES} more packages, which --json lists")
    return differences


def _sentences(findings: Findings) -> Iterator[str]:
    for arm, baseline in _with_baselines(findings):
        if differences := _differences(arm.program, baseline.program):
            yield f"`{arm.name}` differs from `{baseline.name}` in {', '.join(differences)}."
    wall_timed: dict[str, list[str]] = {}
    for arm in _arms(findings):
        if arm.trials[0].cell.definition.is_hooked and arm.trials[0].measure == "wall_time":
            too_old = f"the hook needs Python 3.10 and torch 2.4, and it has {arm.program.unsupported}"
            wall_timed.setdefault(_WHY_WALL_TIME.get(arm.program.reached, too_old), []).append(f"`{arm.name}`")
    trials = [trial for arm in _arms(findings) for trial in arm.trials]
    if steps := sum(trial.left_out_steps for trial in trials):
        seconds = duration(sum(trial.left_out_seconds for trial in trials))
        yield f"Steps that held a validation or a checkpoint are left out: {steps:,} of them, which took {seconds}."
    for reason, names in wall_timed.items():
        every = len(names) == len(_arms(findings)) > 1
        subject = "Each arm" if every else names[0] if len(names) == 1 else f"Each of {', '.join(names)}"
        yield f"{subject} was timed by the wall, start-up included, since {reason}."


def _last_shared_windows(trial: Trial, baseline: Trial) -> tuple[LossWindow, LossWindow] | None:
    """Return both trials' losses at the last step that both reached, if they share a seed, data and batch."""
    if not trial.loss_windows or not baseline.loss_windows:
        return None
    ours, theirs = (
        [(script.seed, script.batch, script.backward_passes) for script in _scripts(each)] for each in (trial, baseline)
    )
    return list(zip(trial.loss_windows, baseline.loss_windows, strict=False))[-1] if ours == theirs else None


def _differ_clearly(ours: LossWindow, theirs: LossWindow, first_loss: float | None) -> bool:
    if ours.mean is None or theirs.mean is None:
        return (ours.mean is None) != (theirs.mean is None)
    return abs(ours.mean - theirs.mean) > max(
        _LOSS_SHARE * max(abs(ours.mean), abs(theirs.mean)),
        _FIRST_LOSS_SHARE * abs(first_loss or 0),
        _LOSS_ERRORS * math.hypot(ours.error, theirs.error),
    )


def _loss_warning(arm: _Arm, baseline: _Arm) -> str | None:
    by_block = {trial.block: trial for trial in baseline.trials}
    pairs = [(trial, by_block[trial.block]) for trial in arm.trials if trial.block in by_block]
    shared = [(windows, other) for trial, other in pairs if (windows := _last_shared_windows(trial, other))]
    apart = [windows for windows, other in shared if _differ_clearly(*windows, other.loss_windows[0].mean)]
    if 2 * len(apart) <= len(shared):
        return None
    ours, theirs = ("not finite" if window.mean is None else number(window.mean) for window in apart[-1])
    return (
        f"`{arm.name}` and `{baseline.name}` share a seed, data and batch, but by step {apart[-1][0].step:,} their "
        f"losses are {ours} and {theirs}. They may not compute the same thing."
    )


def _long_steps_share(findings: Findings, trials: Sequence[Trial]) -> float:
    steps = findings.run.steps[findings.run.steps.trial.isin([trial.trial for trial in trials])]
    is_long = steps.step_seconds > _LONG_STEP_RATIO * steps.groupby("trial").step_seconds.transform("median")
    return float(steps.step_seconds[is_long].sum() / steps.step_seconds.sum())


def _warnings(findings: Findings) -> Iterator[str]:
    yield from filter(None, itertools.starmap(_loss_warning, _with_baselines(findings)))
    for arm in _arms(findings):
        changes = (_differences(trial.program, arm.program) for trial in arm.trials if trial.program)
        if changed := next(filter(None, changes), None):
            yield f"`{arm.name}` changed during the run, in {', '.join(changed)}. Its trials are pooled all the same."
        if arm.program.reached != "step":
            continue
        if findings.platform == "cuda" and not any(rank.gpu_uuids for trial in arm.trials for rank in trial.ranks):
            yield f"`{arm.name}` trained on the CPU, although it was given a GPU."
        if (share := _long_steps_share(findings, arm.trials)) > _LONG_STEPS_SHARE:
            yield (
                f"`{arm.name}` spends {share:.0%} of its timed seconds in steps that take over {_LONG_STEP_RATIO}× "
                "as long as usual. They are part of the result. The cause may be another job on the machine, or a "
                "validation that neither calls `eval()` nor reads a DataLoader without gradients."
            )


ANALYSIS = Analysis(
    tables=(
        Table(
            key="programs",
            compute=_programs,
            title="What each arm ran",
            explanation="The precision and the compiler were read from one untimed step under torch's profiler.",
            columns={
                "Workload": field("workload"),
                "Arm": field("arm"),
                "Commit": lambda row: _short(row["commit"]),
                "Python": lambda row: row["versions"].get("python"),
                "torch": lambda row: row["versions"].get("torch"),
                "Ranks": field("ranks"),
                "Optimizers": field("optimizers"),
                "Precision": field("precision"),
                "Compiler": field("compiler"),
            },
        ),
    ),
    sentences=_sentences,
    warnings=_warnings,
)
