"""The hook, on a real torch script whose clock gives exact step times."""

import json
import sys

import pytest

from factorbench.analysis import findings
from factorbench.store.reader import attempts_of
from tests import support
from tests.support import DOUBLES

pytestmark = pytest.mark.framework
SCRIPT = DOUBLES / "unchanged_script.py"
TIMING = "timing: {rounds: 7, steps: 3, warm_up_seconds: 0}\nplatform: cpu\nblocks: 1\n"
# An epoch has seven batches, and ends with the validation or the checkpoint.
STEP_SECONDS = {
    "plain": 0.01,
    "slow no_learning validate frozen_layer new_optimizer catches_everything": 0.012 + 1 / 7,
    "two_optimizers accumulate workers checkpoint": 3 * (0.01 + 2 / 7),
    "scaler bf16 compile": 0.01,
}
PLAIN, NOT_LEARNING, ACCUMULATING, COMPILED = STEP_SECONDS


def design(*command, **factors):
    workload = {"name": "mine", "command": [*map(str, command)], "measure": "steps"}
    return f"workloads: {json.dumps([workload])}\nfactors: {json.dumps(factors)}\n"


def test_each_kind_of_loop_gives_its_step_time_with_all_that_recurs_and_what_it_ran(tmp_path):
    """One test, since each launch costs an import of torch."""
    text = design(sys.executable, SCRIPT, "{words}", words=list(STEP_SECONDS))
    done = support.run(text + TIMING + "schedule: solo", tmp_path)
    trials = done.trials.set_index("words")
    assert trials.error.dropna().tolist() == []
    assert trials.step_seconds.to_dict() == pytest.approx(STEP_SECONDS)
    # The scaler skips every fifth step, and each of those is a step all the same.
    assert trials.skipped_steps[COMPILED] == pytest.approx(trials.steps[COMPILED] / 5, abs=1)

    result = findings.of_run(done)
    programs = result.tables["programs"].set_index("arm").rename(lambda arm: arm.removeprefix("words="))
    assert programs.precision.to_dict() == dict.fromkeys(STEP_SECONDS, "fp32") | {COMPILED: "bf16"}
    assert programs.compiler.to_dict() == dict.fromkeys(STEP_SECONDS, "none") | {COMPILED: "torch.compile"}
    assert programs.optimizers[ACCUMULATING] == "ExtendedSgd and Adam"
    assert set(programs.interpreter) == {sys.executable}

    (warning,) = [warning for warning in result.warnings if "share a seed" in warning]
    assert warning.startswith(f"`words={NOT_LEARNING}` and `words=plain`")
    ratios = result.tables["effects"].set_index("level").ratio
    assert ratios[ACCUMULATING] == pytest.approx((0.01 + 2 / 7) / 0.01)


def test_ranks_stay_in_step_when_only_one_saves_and_the_optimizer_wraps_another_and_take_their_bucket(tmp_path):
    launcher = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2
    text = design(*launcher, SCRIPT, "checkpoint") + "fixed: {bucket: 1KB}\ntimeout: 2m\n"
    done = support.run(text + TIMING, tmp_path)
    ((trial,),) = [attempt.trials for attempt in attempts_of(done)]
    assert (trial.error, [rank.replicas for rank in trial.ranks]) == (None, [2, 2])
    assert done.trials.step_seconds[0] == pytest.approx(0.01 + 2 / 7)
    assert (done.trials.unit[0], done.trials.units[0]) == ("examples", 21 * 2 * 8)
    # The script builds DDP before its optimizer, with the default of 25 MB, under which its 19 KB make one bucket.
    assert trial.evidence["bucket"].status == "verified"
    assert len(trial.ranks[0].readings["bucket"]) > 1


def test_scripts_take_turns_and_a_precision_that_is_ignored_is_contradicted(tmp_path):
    # The script does not know the word fp16.
    text = design(sys.executable, SCRIPT, "{precision}", precision=["bf16", "fp16"])
    trials = support.run(text + TIMING, tmp_path).trials.set_index("precision")
    assert trials["evidence.precision"].to_dict() == {"bf16": "verified", "fp16": "contradicted"}
    assert set(trials.schedule) == {"turns"}
