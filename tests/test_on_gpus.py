"""`make test-gpu`: what only real GPUs can show."""

import os

import pytest

from factorbench import analysis
from factorbench.hardware import nvml, selection, topology
from tests.support import run

pytestmark = pytest.mark.gpu
SHORT = "platform: cuda\nblocks: 1\nsolo_blocks: 0\ncontrols: off\n"
SHORT += "timing: {rounds: 2, turn_seconds: 1, warm_up_seconds: 1}\n"
BOTH = "workloads: [resnet50, resnet50:tensorflow]\n"


@pytest.fixture(scope="module")
def gpus():
    found = selection.visible(nvml.inventory().gpus, os.environ)
    assert found, "no GPU is visible"
    return found


@pytest.fixture
def two_gpus(gpus):
    if len(gpus) < 2:
        pytest.skip("needs two GPUs")


def assert_sound(done, *factors):
    assert done.trials.excluded_because.dropna().tolist() == []
    assert {status for name in factors for status in done.trials[f"evidence.{name}"]} == {"verified"}


@pytest.mark.parametrize("workload", ["resnet50", "resnet50:tensorflow", "transformer", "ncf"])
def test_a_full_size_trains_on_the_chosen_gpu_and_is_watched(gpus, tmp_path, workload):
    done = run(f"workloads: {workload}\nfixed: {{precision: fp16}}\n" + SHORT, tmp_path)
    assert_sound(done, "precision", "devices", "placement")
    assert done.turns.power_watts.between(20, 1500).all()
    assert done.turns.sm_clock_mhz.between(200, 4000).all()


def test_every_precision_takes_effect(gpus, tmp_path):
    design = BOTH + "factors: {precision: [fp32, tf32, bf16, fp16]}\nfixed: {size: small}\n"
    assert_sound(run(design + SHORT, tmp_path), "precision")


def test_both_compilers_take_effect(gpus, tmp_path):
    assert_sound(run(BOTH + "factors: {compiler: [none, on]}\nfixed: {size: small}\n" + SHORT, tmp_path), "compiler")


def test_a_batch_too_large_fails_as_out_of_memory(gpus, tmp_path):
    done = run("workloads: transformer\nfixed: {batch: 50000}\n" + SHORT, tmp_path)
    assert "ran out of memory" in done.trials.error[0]


def test_each_transport_is_proven_in_both_frameworks(two_gpus, tmp_path):
    design = BOTH + "factors: {interconnect: [p2p, host, socket]}\nfixed: {size: small}\n"
    assert_sound(run(design + SHORT, tmp_path), "interconnect", "devices")


def test_nvlink_carries_what_a_ring_all_reduce_sends(two_gpus, tmp_path):
    done = run("workloads: allreduce\nfactors: {interconnect: [p2p, host]}\n" + SHORT, tmp_path)
    if not all(map(topology.nvlinks, done._record.machine.links)):
        pytest.skip("needs NVLink")
    turns = done.turns.merge(done.trials.query("interconnect == 'p2p'")[["trial", "gradient_bytes"]])
    assert (
        (turns.nvlink_bytes / (2 * turns.gradient_bytes * (turns.steps + turns.lead_in_steps))).between(0.9, 2.2).all()
    )
    assert analysis.main_effects(done).ratio[0] > 1
