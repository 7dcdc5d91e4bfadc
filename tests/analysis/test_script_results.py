"""What is said of an unchanged script's stored trials: verdicts, the horizon, repayment and advice."""

import shutil

import pytest

from factorbench.store import folder, writer
from factorbench.store.readings import OPTIMIZER_STEPS, Observed, Program, Script
from factorbench.store.records import GroupMeasurements, Training
from tests import support
from tests.support import command

BLOCKS = 4


@pytest.fixture(scope="module")
def skeleton(tmp_path_factory):
    design = "workloads: [{name: mine, command: ['true', '{arm}']}]\nfactors: {arm: [a, b]}\nplatform: cpu\n"
    return support.run(design + f"blocks: {BLOCKS}\nprotection: none", tmp_path_factory.mktemp("skeleton") / "run").path


@pytest.fixture
def stored(skeleton, tmp_path):
    """Return a function that stores a run whose arms `a` and `b` have the given seconds for 100 steps, and so on."""

    def store(**arms):
        path = shutil.copytree(skeleton, tmp_path / "run")
        attempts = folder.read_attempts(path)[0]
        shutil.rmtree(path / "groups")
        for attempt in attempts:
            for trial in attempt.trials:
                given = dict(arms[trial.cell.levels["arm"]])
                seconds = given.pop("seconds") * (1 + 0.001 * trial.block * (trial.cell.levels["arm"] == "b"))
                counts = {"steps": 100, "backward_passes": 100, "model_examples": given.pop("examples", 800)}
                trial.setup_seconds, trial.evidence = given.pop("setup_seconds", 10), {}
                usual = {"is_look": trial.block == 1, "ended": False, "steps_seen": 1750, "untimed_steps": 4}
                usual |= {"first_step": 5, "last_step": 104, "usual_step_seconds": seconds / 100}
                trial.training = Training(**usual | given, seconds=seconds, counts=counts | {"epochs": 1})
                trial.measure, trial.unit, trial.program = "step_time", OPTIMIZER_STEPS, Program("step")
                trial.ranks = (Observed(script=Script(True, ["SGD"], "0", 1, False)),)
            _, partial = writer.begin(path, attempt.trials[0].block, attempt.trials[0].group)
            writer.commit(partial, GroupMeasurements(attempt.trials, [], [], []))
        return path

    return store


def said(path, *options):
    done = command("effects", path, *options)
    assert max(map(len, (done.out + done.err).splitlines())) <= 80
    return " ".join((done.out + done.err).split())


def test_the_answer_states_its_horizon_and_the_steps_that_repay_a_longer_set_up(stored):
    path = stored(a={"seconds": 4, "epoch_steps": 300}, b={"seconds": 3 / 1.0025, "setup_seconds": 78})
    assert "over the first 1,750 steps (5.8 epochs), arm=b takes 0.750× as long as a for the same examples" in said(
        path
    )
    baseline, other = command("effects", path, "--json").json["scorecard"]
    assert (baseline["repay_steps"], other["repay_steps"]) == (None, pytest.approx(68 / 0.01))
    assert "No epoch's end" not in said(path)


def test_an_unseen_end_of_an_epoch_is_named_with_an_option_that_compare_has(stored):
    assert "measure again with --horizon 1epoch" in said(
        stored(a={"seconds": 4, "epoch_steps": 9000}, b={"seconds": 4})
    )
    assert "--horizon" in command("compare", "--help").out


@pytest.mark.parametrize(
    ("examples", "verdict", "because"), [(640, "inconclusive", "count"), (760, "faster", None), (800, "faster", None)]
)
def test_no_verdict_depends_on_the_choice_of_a_count(stored, examples, verdict, because):
    path = stored(a={"seconds": 10}, b={"seconds": 8, "examples": examples, "unclear_counts": ["model_examples"]})
    result = command("effects", path, "--json").json
    (effect,) = result["effects"]
    assert (effect["verdict"], effect["inconclusive_because"], effect["per"]) == (verdict, because, "batch")
    ratios = {row["per"]: row["ratio"] for row in result["counts"]}
    assert ratios == pytest.approx({"batch": 0.8, "example": 640 / examples, "step": 0.8}, rel=0.005)
    assert command("effects", path, "--fail-if", "not-equivalent").status == (because is not None)


@pytest.mark.parametrize(("of_baseline", "verdict"), [(1, "inconclusive"), (0.8, "slower")])
def test_what_was_seen_once_widens_the_interval_unless_both_arms_share_it(stored, of_baseline, verdict):
    path = stored(a={"seconds": 4, "otherwise_ratio": of_baseline}, b={"seconds": 4.8, "otherwise_ratio": 0.8})
    (effect,) = command("effects", path, "--json").json["effects"]
    assert (effect["verdict"], effect["low"] < 0.97) == (verdict, verdict == "inconclusive")
