"""Runs that stop once their intervals are narrow enough, and what they say of their budget."""

import json
import math

import numpy as np
import pytest
from scipy import stats

import factorbench
from benchmarks import stopping_rule
from factorbench import analysis
from factorbench.analysis.estimating import intervals
from factorbench.conductor import progress
from factorbench.design.model import Convergence
from factorbench.errors import BadInput
from tests import support
from tests.support import BRIEF, command, planned

DESIGN = "workloads: [ncf, resnet50]\nfactors: {precision: [fp32, bf16]}\nplatform: cpu\ncontrols: resnet50\n" + BRIEF
NOISY_NCF = {"ncf": {"launch_noise": 0.018}}


def blocks_of(run):
    return run.trials.groupby("workload").block.max().to_dict()


def test_the_interval_takes_its_spread_from_the_first_stage_alone():
    values = [0.1, 0.3, 0.2, 0.4, 0.25, 0.25, 0.25, 0.25, 0.25]
    half_width = 3.182446 * math.sqrt(0.05 / 3) / 3
    assert intervals.over_blocks(dict(enumerate(values)), 4).interval == pytest.approx(
        (0.25 - half_width, 0.25 + half_width)
    )


def test_later_blocks_that_are_far_noisier_widen_the_interval():
    values = [0.1, 0.1001, 0.0999, 0.1, 0.3, -0.1, 0.2, 0.0]
    expected = stats.t.interval(0.95, 7, np.mean(values), stats.sem(values))
    assert intervals.over_blocks(dict(enumerate(values)), 4).interval == pytest.approx(expected)


@pytest.mark.parametrize("noise", [0.001, 0.015, 0.1])
def test_stopping_keeps_the_coverage(noise):
    assert 0.93 <= stopping_rule.simulate(noise, 4, 10, 1500).covered <= 0.97


def test_the_simulation_shows_that_stopping_on_a_plain_t_interval_loses_coverage():
    assert stopping_rule.simulate(0.025, 3, 40, 800, two_stages=False).covered < 0.93


@pytest.fixture(scope="module")
def unbroken(scripted, tmp_path_factory):
    return support.run(
        DESIGN + "blocks: 12\nuntil: 1.5%", tmp_path_factory.mktemp("until") / "run", scripted, NOISY_NCF
    )


def test_each_workload_stops_at_the_block_that_steins_formula_gives(unbroken):
    logs = np.log(
        unbroken.trials.query("workload == 'ncf'").pivot(index="block", columns="precision", values="step_seconds")
    )
    first_spread = (logs.bf16 - logs.fp32)[:4].std()
    needed = math.ceil((stats.t.ppf(0.975, 3) * first_spread / math.log(1.015)) ** 2)
    assert 4 < needed < 12
    assert blocks_of(unbroken) == {"resnet50": 4, "ncf": needed}
    effects = analysis.main_effects(unbroken)
    assert (effects.high / effects.ratio <= 1.015).all()


def test_a_stopped_run_is_finished_and_its_release_verifies(unbroken, tmp_path):
    result = command("effects", unbroken.path, "--json").json
    assert [row["reached"] for row in result["stopping"]] == [True, True]
    assert not [warning for warning in result["warnings"] if "unfinished" in warning]
    assert command("release", unbroken.path, "--out", tmp_path / "release").status == 0
    assert command("verify", tmp_path / "release").status == 0
    assert f"{len(unbroken.trials)} planned" in (tmp_path / "release/README.md").read_text()


@pytest.mark.parametrize("groups_before_the_break", [3, 8, 9])
@pytest.mark.slow
def test_a_resumed_run_stops_where_an_unbroken_one_does(
    unbroken, scripted, tmp_path, monkeypatch, groups_before_the_break
):
    from factorbench.store import writer

    commit, committed = writer.commit, []

    def commit_and_break(*arguments):
        committed.append(commit(*arguments))
        if len(committed) == groups_before_the_break:
            raise KeyboardInterrupt
        return committed[-1]

    monkeypatch.setattr(writer, "commit", commit_and_break)
    design = DESIGN + "blocks: 12\nuntil: 1.5%"
    with pytest.raises(KeyboardInterrupt):
        support.run(design, tmp_path / "run", scripted, NOISY_NCF)
    resumed = support.run(design, tmp_path / "run", scripted, NOISY_NCF)
    assert analysis.main_effects(resumed).equals(analysis.main_effects(unbroken))


@pytest.mark.slow
def test_a_run_that_cannot_reach_its_precision_ends_at_its_blocks_and_says_so(scripted, tmp_path, capsys):
    run = support.run(DESIGN + "blocks: 5", tmp_path / "run", scripted, NOISY_NCF, until="0.5%")
    assert blocks_of(run) == {"resnet50": 4, "ncf": 5}
    assert "By the noise so far" in capsys.readouterr().err
    assert "ncf did not reach ±0.5%" in command("effects", run.path).err


@pytest.mark.slow
def test_a_finished_run_is_not_resumed_by_default_and_until_off_runs_every_block(scripted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    design = DESIGN.replace("[ncf, resnet50]", "[resnet50]") + "blocks: 5\nuntil: 5%"
    first, second = (support.run(design, None, scripted) for _ in range(2))
    assert first.path != second.path
    every_block = support.run(design, None, scripted, until="off")
    assert blocks_of(every_block) == {"resnet50": 5}
    assert analysis.main_effects(every_block).method.tolist() == ["t over blocks"]
    assert json.loads((first.path / "run.json").read_text())["stopped"]["resnet50"] == 4


@pytest.mark.parametrize("typed", ["1%", "±1%", "0.01", "1 %"])
def test_until_is_read_as_people_type_it(typed):
    assert planned(f"{DESIGN}until: {typed}").design.until == 0.01


@pytest.mark.parametrize("typed", ["1", "0", "-1%", "soon"])
def test_a_precision_that_is_no_share_is_refused(typed):
    with pytest.raises(BadInput, match="until: expected a precision"):
        factorbench.run("interconnect", until=typed)
    assert command("plan", "interconnect", f"--until={typed}").err.startswith("error: --until")


def test_the_forecast_gives_the_duration_and_what_the_deadline_buys():
    plan = planned(DESIGN.replace("controls: resnet50", "controls: off") + "blocks: 12\nuntil: 2%")
    later = list(plan.blocks())[1:]
    precisions = {
        "ncf": Convergence(1, False, lambda blocks: 0.06 / math.sqrt(blocks) - 1e-9),
        "resnet50": Convergence(1, False, lambda blocks: 0.001),
    }
    # ncf needs 8 more blocks and resnet50 3, each of two trials. Five blocks in all need 14 more trials.
    duration, deadline = progress.forecast(plan, precisions, later, 30, 15 * 30)
    assert all(text in duration for text in ("about 11 min more", "at most 22 min", "ncf 9, resnet50 4"))
    assert all(text in deadline for text in ("about 5 blocks", "±2.7%", "ncf"))


def test_one_block_already_forecasts_a_precision_from_its_turns(scripted, tmp_path):
    from factorbench.analysis.estimating import precision

    design = DESIGN.replace("rounds: 3", "rounds: 50") + "blocks: 1"
    (forecast, _) = precision.of_run(support.run(design, tmp_path / "run", scripted)).values()
    # Each scripted step varies by 0.2%, and a trial has 100 of them.
    assert forecast.half_width_after(10) == pytest.approx(2.262 * 0.002 * math.sqrt(2 / 100 / 10), rel=0.3)
