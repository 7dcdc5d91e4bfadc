"""Units, empty levels, divergence, the time-out and what `plan` foretells."""

import json
import math
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from factorbench.analysis import findings, main_effects
from factorbench.analysis.presenting import words
from factorbench.conductor.launching.arm import Arm
from factorbench.worker import stepper
from factorbench.workloads.datasets import layouts
from tests import support
from tests.doubles import arm_clock
from tests.support import BRIEF, run

CPU = "platform: cpu\nblocks: 1\ncontrols: off\n"


def python(code, *arguments, **more):
    return f"workloads: {json.dumps([{'name': 'mine', 'command': [sys.executable, '-c', code, *arguments], **more}])}\n"


@pytest.mark.parametrize(
    ("given", "named", "unit", "written"),
    [
        ("units=0.25", {}, "units", "0.5"),
        ("units=3", {}, "units", "6"),
        ("", {}, "steps", "2"),
        ("", {"unit": "games"}, "games", "2"),
    ],
)
def test_units_may_be_fractions_and_are_steps_unless_given(tmp_path, given, named, unit, written):
    code = f"import factorbench\nfor _ in factorbench.steps(range(10**6), {given}): pass"
    trials = run(python(code, **named) + CPU + BRIEF, tmp_path).trials
    assert (trials.unit[0], trials.units[0]) == (unit, 3 * float(written))
    assert pd.read_csv(tmp_path / "groups/0001-mine-1/turns.csv", dtype=str).units.tolist() == [written] * 3


def test_an_empty_level_gives_no_argument_and_has_a_name(tmp_path):
    code = "import os, sys; print(sys.argv[1:], [os.environ[name] for name in ('FACTORBENCH_AMP', 'MODE')])"
    done = run(python(code, "{amp}", "") + "factors: {amp: ['', --amp]}\nfixed: {env.MODE: ''}\n" + CPU, tmp_path)
    printed = {
        row.amp: (tmp_path / "groups" / row.trial / "output.log").read_text() for row in done.trials.itertuples()
    }
    assert printed == {"(empty)": "[''] ['', '']\n", "--amp": "['--amp', ''] ['--amp', '']\n"}
    assert "as long as (empty)" in words.headline(findings.of_run(done))[0]
    main_effects(done).to_csv(tmp_path / "effects.csv")
    assert pd.read_csv(tmp_path / "effects.csv").baseline.tolist() == ["(empty)"]


@pytest.mark.parametrize("script", [{"loss": math.nan, "skips": True}, {"quality": math.nan}, {"quality": math.inf}])
def test_a_trial_that_diverges_missed_its_target_and_counts_at_the_cap(scripted, tmp_path, script):
    design = "workloads: resnet18\ndata: digits\nmeasure: quality\nquality: {target: 0.9, every: 10, cap: 50s}\n"
    done = run(design + "factors: {precision: [fp32, fp16]}\n" + CPU, tmp_path, scripted, {"fp16": script})
    trials = done.trials.set_index("precision")
    assert trials.included.all()
    assert trials[["reached", "diverged"]].loc[["fp32", "fp16"]].values.tolist() == [[True, False], [False, True]]
    # The baseline reaches its target at the first evaluation, after ten steps of 0.1 s.
    assert main_effects(done).ratio[0] == pytest.approx(50, rel=0.01)


def test_a_metric_that_refuses_a_diverged_models_output_gives_nan_and_any_other_error_stays():
    def evaluate(predict):
        predict()
        raise ValueError("refused")

    assert math.isnan(stepper.quality_of(evaluate, lambda: {"scores": [np.array([1, math.nan])]}))
    assert math.isnan(stepper.quality_of(lambda predict: math.exp(predict()), lambda: 1000.0))
    with pytest.raises(ValueError, match="refused"):
        stepper.quality_of(evaluate, lambda: np.ones(2))


def test_the_time_out_applies_to_one_wait_and_not_to_their_sum(scripted, tmp_path, monkeypatch):
    def send(arm, request, real_send=Arm.send):
        clock.skipped_seconds += 100
        real_send(arm, request)

    monkeypatch.setattr(Arm, "send", send)
    design = "workloads: ncf\ntimeout: 500\ntiming: {rounds: 45, steps: 1, warm_up_seconds: 0}\n" + CPU
    with arm_clock.installed() as clock:
        done = run(design, tmp_path, scripted)
    assert clock.skipped_seconds >= 45 * 100
    assert (done.trials.status.tolist(), len(done.turns)) == (["finished"], 45)


@pytest.mark.parametrize(
    ("workload", "schedule", "said"),
    [
        (python("pass", "{n}"), "solo", "mine runs solo: a command runs to its end"),
        (python("from factorbench import steps", "{n}", measure="wall"), "solo", "a command runs to its end."),
        (python("from factorbench import steps", "{n}"), "turns", "unless its loop is found to read its input ahead"),
    ],
)
def test_plan_says_how_a_command_will_run(tmp_path, workload, schedule, said):
    (tmp_path / "study.yaml").write_text(workload + "factors: {n: [1, 2]}\n" + CPU)
    text = support.command("plan", tmp_path / "study.yaml").out
    assert (f"blocks ({schedule})" in text, said in text) == (True, True)
    plan = support.command("plan", tmp_path / "study.yaml", "--json").json
    assert {plan["schedule"], plan["groups"][0]["schedule"], plan["order"][0]["schedule"]} == {schedule}


def test_only_a_whole_word_of_its_name_holds_a_text_file_out(tmp_path):
    train = ["enwiki-latest-pages-articles.txt", "invalid.txt", "licensed-books.txt", "medieval.txt"]
    for name in (*train, "wiki.test.raw", "LICENSE.txt"):
        (tmp_path / name).touch()
    split = layouts.PLAIN_TEXT.find(str(tmp_path))
    assert ([path.name for path in split.train], split.held_out) == (train, [tmp_path / "wiki.test.raw"])
    assert layouts.PLAIN_TEXT.find(str(tmp_path / "wiki.test.raw")).train == [tmp_path / "wiki.test.raw"]


def test_parallel_text_that_only_begins_like_a_test_set_is_trained_on(tmp_path):
    for name in ("devices", "testimony", "newstest2014"):
        for language in ("en", "de"):
            Path(tmp_path, f"{name}.{language}").touch()
    assert [path.stem for path in layouts.PARALLEL_TEXT.find(str(tmp_path)).train] == ["devices", "testimony"]
