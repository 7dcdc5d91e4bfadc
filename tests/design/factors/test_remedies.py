"""The factors that send fewer gradients, their evidence, and the table of what they win back."""

import pytest

from factorbench.analysis import findings
from factorbench.design import factors
from factorbench.design.factors.base import TrialReadings
from factorbench.protocol import Observed
from factorbench.store import reader
from tests import support
from tests.support import BRIEF, planned, run

PARAMETERS, STEPS = 1_000_000, 10


def judged(dtype="bfloat16", summed_bytes=2e6, rounds=1, socket_bytes=40e6):
    """Two ranks that sum a million values in bf16 send 2 MB each in a step."""
    design = "workloads: ncf\nfixed: {interconnect: socket, gradients: bf16, accumulate: 4}\nplatform: cpu"
    readings = {
        "gradients": {"rounds": rounds, "bytes": int(rounds * summed_bytes), "dtypes": [dtype]},
        "accumulate": {"rounds": rounds, "batches": 4, "updates": 1},
    }
    ranks = (Observed(2, PARAMETERS, 4 * PARAMETERS, readings=readings),) * 2
    evidence = factors.judge(planned(design).entries[0].cell, TrialReadings(ranks, STEPS, 1, socket_bytes=socket_bytes))
    return {name for name in ("interconnect", "gradients", "accumulate") if evidence[name].status != "verified"}


@pytest.mark.parametrize(
    ("changes", "not_verified"),
    [
        ({}, set()),
        ({"dtype": "float16"}, {"gradients"}),
        ({"summed_bytes": 4e6}, {"gradients"}),
        ({"rounds": 4}, {"accumulate"}),
        ({"socket_bytes": 80e6}, {"gradients", "accumulate"}),
        ({"socket_bytes": 20e6}, {"interconnect"}),
    ],
)
def test_the_evidence_allows_for_half_the_bytes_and_for_nothing_else(changes, not_verified):
    assert judged(**changes) == not_verified


@pytest.mark.parametrize(
    ("design", "reason"),
    [
        ("workloads: resnet50\nfixed: {precision: fp8}", "not most of resnet50's work"),
        ("workloads: llama\nfixed: {precision: fp8}", "fp8 needs Hopper or later"),
        ("workloads: llama\nfixed: {parallelism: expert}", "or as sharded or tensor or pipeline"),
        ("workloads: transformer:tf\nfixed: {parallelism: sharded}", "by its batch only"),
        ("workloads: moe\nfixed: {parallelism: expert, devices: 3}", "8 experts do not divide among 3 devices"),
        ("workloads: llama\nfixed: {parallelism: sharded, gradients: bf16}", "under data parallelism only"),
        ("workloads: llama\nfixed: {compiler: cudagraphs, accumulate: 2}", "one batch only"),
    ],
)
def test_a_cell_that_cannot_run_is_skipped_with_its_reason(design, reason):
    (skipped,) = planned(design, support.host(4)).skipped
    assert reason in skipped.reason


def test_the_table_gives_what_each_remedy_wins_back(scripted, tmp_path):
    """A batch computes for 10 ms and a step's update takes 4 ms. The slower link needs 40 ms for fp32 gradients."""
    design = "workloads: ncf\nfactors: {interconnect: [shm, socket], gradients: [fp32, bf16], accumulate: [1, 4]}\n"
    done = run(design + "blocks: 2\ncontrols: off\nplatform: cpu\nschedule: solo\n" + BRIEF, tmp_path, scripted)
    for trial in (trial for attempt in reader.attempts_of(done) for trial in attempt.trials):
        levels = trial.cell.levels
        on_link = {"fp32": 0.04, "bf16": 0.02}[levels["gradients"]] * (levels["interconnect"] == "socket")
        trial.seconds = trial.steps * (0.01 * int(levels["accumulate"]) + 0.004 + on_link) * (1 + trial.block / 1000)
        trial.evidence = {}
    result = findings.of_run(reader.with_records(done, reader.record_of(done), reader.attempts_of(done)))
    table = result.tables["remedies"].set_index("remedy").dropna(subset="won_back")
    left = {"gradients=bf16": 0.5, "accumulate=4": 0.25, "gradients=bf16, accumulate=4": 0.125}
    assert table.added_share.to_dict() == pytest.approx(left)
    assert table.bytes_share.to_dict() == left
    # Accumulating also saves three quarters of the update.
    assert table.won_back["accumulate=4"] == pytest.approx((30 + 3) / 40)
    assert any(
        "Alone, accumulate=4 wins back the most" in line for part in result.analyses for line in part.sentences(result)
    )


@pytest.mark.framework
def test_real_ranks_send_half_the_bytes_in_bf16_once_for_several_batches_and_reach_the_same_loss(tmp_path):
    design = "workloads: ncf\nfactors: {interconnect: [shm, socket, emulated@1gbit], gradients: [fp32, bf16]}\n"
    design += "fixed: {size: tiny, accumulate: 3}\nblocks: 1\ncontrols: off\nplatform: cpu\n"
    done = run(design + BRIEF, tmp_path)
    trials = done.trials.set_index(["interconnect", "gradients"])
    assert set(trials["evidence.gradients"]) == set(trials["evidence.accumulate"]) == {"verified"}
    assert trials.included.all()
    assert (trials.units == trials.steps * 2 * 3 * trials.device_batch).all()
    assert trials.shm_bytes["shm", "bf16"] * 2 == trials.shm_bytes["shm", "fp32"]
    last_loss = done.steps.groupby("trial").loss.last()[trials.trial].set_axis(trials.index)
    assert last_loss["socket", "bf16"] == pytest.approx(last_loss["socket", "fp32"], rel=1e-3)
