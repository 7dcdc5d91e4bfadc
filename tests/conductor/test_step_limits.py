"""What limits a step, and `batch: auto`, on ranks whose launch cost and kernel time are known."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import factorbench
from factorbench.analysis import findings, roofline_plot
from factorbench.analysis.presenting import words
from factorbench.conductor.measuring.pacing import WarmUp
from factorbench.conductor.preparing import batch_search
from factorbench.design.model import DEFAULT_TIMING
from factorbench.errors import BadInput
from factorbench.store import limited_by
from tests import support
from tests.conductor.batch_designs import AUTO, GRAPHS, OWN_BATCH, PRECISIONS, REST, rank
from tests.support import RAW, command

pytestmark = pytest.mark.usefixtures("stub_nvml")


@pytest.fixture
def run(scripted, tmp_path):
    return lambda design, script=None: support.run(design, tmp_path / "run", scripted, script)


def test_the_h200_run_marks_fp16_on_ncf_and_transformer_as_limited_by_the_host():
    effects = command("effects", RAW / "precision-cuda-001", "--json").json["effects"]
    limits = {(row["workload"], row["level"]): row["limited_by"] for row in effects}
    assert limits["ncf", "fp16"] == limits["transformer", "fp16"] == "host"
    assert limits["resnet50", "tf32"] != "host"


def test_the_roofline_of_the_h200_run_shows_where_waiting_kernels_alone_would_lie():
    tables = findings.of_run(factorbench.load(RAW / "characterize-cuda-001")).tables
    points = tables["roofline"].set_index("workload")
    assert points.limited_by["ssd"] == "host"
    assert points.gpu_busy_share["ssd"] == pytest.approx(0.21, abs=0.02)
    assert points.kernel_flops_per_second["ssd"] == pytest.approx(points.flops_per_second["ssd"] / 0.21, rel=0.1)
    labels = [line.get_label() for line in roofline_plot(tables["roofline"], tables["roofs"]).axes[0].lines]
    assert {"fp16, limited by the host", "fp16, the same kernels without the waiting"} <= set(labels)


def test_an_effect_is_limited_by_the_host_if_either_side_is_and_its_sentence_says_what_to_try(run):
    found = findings.of_run(run(PRECISIONS + "fixed: {devices: 1}\nblocks: 2", {"fp32": rank(0.2), "fp16": rank(0.04)}))
    cells = found.tables["cells"]
    assert cells.limited_by.tolist() == ["device", "host"]
    assert cells.gpu_busy_share.tolist() == pytest.approx([1, 0.4], rel=0.01)
    assert found.tables["effects"].limited_by.tolist() == ["host"]
    assert "as little as 40%" in words.headline(found)[0]
    assert "`batch: auto`" in words.headline(found)[0]


def test_a_collective_counts_with_its_transfer_and_without_its_waiting(run):
    design = "workloads: resnet18\nfactors: {interconnect: [p2p, host]}\nblocks: 1\n" + REST
    trials = run(design, {"p2p": rank(0.05), "host": rank(0.05, slowdown=3)}).trials.set_index("interconnect")
    assert trials.gpu_busy_share.to_dict() == pytest.approx({"p2p": 0.5, "host": 1 / 3}, rel=0.01)
    assert trials.gpu_communication_share.to_dict() == pytest.approx({"p2p": 0, "host": 2 / 3}, rel=0.01)
    assert trials.limited_by.to_dict() == {"p2p": "host", "host": "device"}


def test_a_profiler_that_crashes_loses_no_timing(run):
    done = run(PRECISIONS + "fixed: {devices: 1}\nblocks: 1", {"*": {"when": "trace", "fault": "segv"}})
    assert done.trials.included.all()
    assert any("could not measure how busy" in warning for warning in findings.of_run(done).warnings)


@pytest.mark.parametrize(
    ("shares", "limit"),
    [
        ((0.95, 0, 0.5), "device"),
        ((0.4, 0, 0.5), "input"),
        ((0.4, 0, 0), "host"),
        ((0.4, math.nan, 0), "unknown"),
        ((math.nan, math.nan, 0.5), "input"),
        ((math.nan, math.nan, math.nan), "unknown"),
    ],
)
def test_the_shares_decide_the_limit(shares, limit):
    assert limited_by.from_shares(*shares) == limit


def test_batch_auto_fills_the_gpu_in_the_fastest_cell_and_a_resumed_run_keeps_it(run):
    # In fp16 the kernels take 0.02 s for each multiple, so five are the first to reach 90% of 0.1 s.
    done = run(AUTO + "blocks: 1", {"fp32": rank(0.06), "fp16": rank(0.02)})
    assert set(done.trials.device_batch) == {5 * OWN_BATCH}
    assert set(done.trials.limited_by) == {"device"}
    assert set(done.trials["evidence.batch"]) == {"verified"}
    assert "chose 640 for resnet18, 5× its own batch" in findings.of_run(done).notes[-1]
    resumed = run(AUTO + "blocks: 2", {"*": rank(0.2)})
    assert resumed.trials.device_batch.tolist() == [5 * OWN_BATCH] * 4


def test_batch_auto_stays_within_the_memory_of_the_most_demanding_cell(run):
    done = run(AUTO + "blocks: 1", {"fp32": rank(0.06, largest_batch=3 * OWN_BATCH), "fp16": rank(0.02)})
    assert done.trials.device_batch.tolist() == [3 * OWN_BATCH] * 2
    assert "ran out of memory" in findings.of_run(done).notes[-1]


def test_batch_auto_keeps_the_batch_of_a_gpu_that_it_already_fills(run):
    assert set(run(AUTO + "blocks: 1", {"*": rank(0.11)}).trials.device_batch) == {OWN_BATCH}


@given(st.floats(0, 0.5), st.floats(0.015, 1), st.integers(1, 80))
def test_the_search_finds_the_smallest_busy_multiple_that_fits(fixed, per_multiple, most):
    def share(multiple):
        if multiple > most:
            raise batch_search.DoesNotRun("out of memory")
        return min(1, fixed + per_multiple * multiple)

    found = batch_search.search(10, share)
    busy = [multiple for multiple in range(1, min(most, 64) + 1) if share(multiple) >= 0.9]
    assert found.batch == 10 * found.multiple <= 10 * most
    assert (found.shortfall is None) == bool(busy)
    assert not busy or found.multiple == busy[0]


def test_a_host_cost_that_grows_with_the_batch_leaves_the_batch_alone():
    tried = []
    found = batch_search.search(8, lambda multiple: tried.append(multiple) or 0.3)
    assert (found.batch, len(tried) < 7) == (8, True)
    assert "falls short of 90%" in found.describe("minigo")


@pytest.mark.parametrize(
    ("design", "cause"),
    [
        ("workloads: ncf\nfactors: {batch: [auto, 64]}", "belongs under `fixed`"),
        ("workloads: [{name: ncf, batch: auto}]\nfixed: {batch: 64}", "remove one"),
    ],
)
def test_a_batch_auto_that_cannot_hold_is_refused(design, cause):
    with pytest.raises(BadInput, match=cause):
        support.planned(design, support.host(1))


@pytest.mark.parametrize(("launches", "evidence"), [(1, "verified"), (0, "contradicted")])
def test_cudagraphs_needs_a_graph_launch_in_each_step(run, launches, evidence):
    trials = run(GRAPHS, {"cudagraphs": {"graph_launches": launches}}).trials
    assert set(trials[trials.compiler == "cudagraphs"]["evidence.compiler"]) == {evidence}


def test_a_step_that_cannot_be_captured_is_skipped_with_its_reason_and_the_run_resumes(run):
    for blocks in (1, 2):
        done = run(GRAPHS.replace("blocks: 1", f"blocks: {blocks}"), {"cudagraphs": {"fault": "capture"}})
    assert done.trials.compiler.tolist() == ["none"] * 4
    assert [skipped["reason"] for skipped in json.loads((done.path / "run.json").read_text())["skipped"]] == [
        "its step calls .item()"
    ] * 2


@pytest.mark.parametrize(
    ("workload", "gpus", "reason"),
    [("maskrcnn", 1, "changes with the data"), ("resnet50:tensorflow", 1, "only torch"), ("ncf", 0, "needs a GPU")],
)
def test_the_plan_skips_cudagraphs_where_it_knows_that_they_cannot_work(workload, gpus, reason):
    design = f"workloads: {workload}\nfactors: {{compiler: [none, on, cudagraphs]}}\nfixed: {{devices: 1}}"
    (skipped,) = support.planned(design, support.host(gpus)).skipped
    assert reason in skipped.reason


def warmed_up(step_seconds_at):
    warm_up = WarmUp(DEFAULT_TIMING["cuda"])
    while steps := warm_up.next_steps():
        warm_up.add(steps, steps * step_seconds_at(warm_up.spent_seconds), irregular=False)
    return warm_up


def test_the_warm_up_lasts_until_the_step_has_settled_and_no_longer_than_its_limit():
    steady, late = warmed_up(lambda _: 0.05), warmed_up(lambda spent: max(0.05, 0.5 * 0.85**spent))
    assert (steady.settled, late.settled) == (True, True)
    assert 5 <= steady.spent_seconds < 7
    assert late.step_seconds == pytest.approx(0.05)
    never = warmed_up(lambda spent: 0.5 * 0.9**spent)
    assert never.settled is False
    assert 60 <= never.spent_seconds < 62


def test_a_rank_that_ignores_its_precision_is_contradicted_and_left_out(run):
    trials = run(PRECISIONS + "fixed: {devices: 1}\nblocks: 1", {"*": {"multiply_adds": {"float32": 1}}}).trials
    outcomes = trials.set_index("precision")[["evidence.precision", "included"]].T.to_dict("list")
    assert outcomes == {"fp32": ["verified", True], "fp16": ["contradicted", False]}
