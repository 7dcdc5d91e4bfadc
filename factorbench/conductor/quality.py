"""Trains a trial to its target, and writes MLPerf's log of it."""

import json
import math
import time
from pathlib import Path
from typing import TextIO

from factorbench.conductor.failure import ArmFailed
from factorbench.conductor.trial import FIRST_STEPS, LiveTrial
from factorbench.design.model import Goal
from factorbench.protocol import Turn
from factorbench.store.records import Outcome


def train(trial: LiveTrial, goal: Goal, logs: Path) -> None:
    """The cap is on training time alone: evaluation, set-up and the excess of the first steps are recorded apart."""
    record = trial.record
    with (logs / "mllog.log").open("w") as log:
        _event(log, "POINT_IN_TIME", "submission_benchmark", record.cell.workload)
        _event(log, "POINT_IN_TIME", "global_batch_size", record.cell.batch * record.cell.devices)
        _event(log, "POINT_IN_TIME", "seed", record.seed)
        if "learning_rate" in record.hyperparameters:
            _event(log, "POINT_IN_TIME", "opt_base_learning_rate", record.hyperparameters["learning_rate"])
        _event(log, "INTERVAL_END", "init_stop")
        _event(log, "INTERVAL_START", "run_start")
        trial.first_steps()
        steps, seconds, evaluating, reached = FIRST_STEPS, 0.0, 0.0, False
        while not reached and seconds < goal.cap_seconds:
            trial.take(Turn(goal.every_steps - steps % goal.every_steps))
            steps = FIRST_STEPS + record.steps
            seconds = steps * record.seconds / record.steps
            place = {"step_num": steps, "samples_count": steps * record.cell.batch * record.cell.devices}
            _event(log, "INTERVAL_START", "eval_start", **place)
            begun = time.monotonic()
            if math.isnan(quality := trial.evaluate()):
                raise ArmFailed(f"its {goal.metric} is not a number after {steps} steps")
            evaluating += time.monotonic() - begun
            _event(log, "POINT_IN_TIME", "eval_accuracy", quality, **place)
            _event(log, "INTERVAL_END", "eval_stop", **place)
            reached = quality >= goal.target if goal.higher_is_better else quality <= goal.target
        reached = reached and seconds <= goal.cap_seconds
        _event(log, "INTERVAL_END", "run_stop", status="success" if reached else "aborted")
    within = min(1, goal.cap_seconds / seconds)
    record.outcome = Outcome(
        reached=reached, quality=quality, steps=steps * within, seconds=seconds * within, evaluation_seconds=evaluating
    )


def _event(log: TextIO, kind: str, key: str, value: object = None, **metadata: object) -> None:
    fields = {"namespace": "", "time_ms": int(1000 * time.time()), "event_type": kind, "key": key, "value": value}
    print(":::MLLOG", json.dumps(fields | {"metadata": {"file": "factorbench", "lineno": 0, **metadata}}), file=log)
