"""`batch: auto` on a GPU that is too small for a workload's own batch, with ranks whose memory is known."""

import pytest

from factorbench.analysis import findings, main_effects
from factorbench.store.reader import record_of
from tests import support
from tests.conductor.batch_designs import AUTO, GRAPHS, OWN_BATCH, REST, rank
from tests.support import ROOT

pytestmark = pytest.mark.usefixtures("stub_nvml")


@pytest.fixture
def run(scripted, tmp_path):
    return lambda design, script, **options: support.run(design, tmp_path / "run", scripted, script, **options)


@pytest.fixture
def card(tmp_path):
    """Return the script of ranks that share a card, which by default holds this many examples and no weights."""
    (tmp_path / "card").mkdir()
    return lambda size: {"card": str(tmp_path / "card"), "card_bytes": size, "fixed_bytes": 0, "bytes_per_example": 1}


def note(done):
    return findings.of_run(done).notes[-1]


@pytest.mark.slow
def test_the_main_job_finishes_on_one_card_of_12_gb(run, card, monkeypatch, capfd):
    monkeypatch.setenv("STUB_GPUS", "1")
    # A process holds about 1 GB of CUDA's own, and 12 or 16 bytes for each weight under SGD or Adam. What an example
    # takes follows from torch's peaks on an H200: 9.7 GB, 8.5 GB and 1.0 GB at the workloads' own batches.
    script = {
        "*": card(12e9),
        "resnet50": {"fixed_bytes": 1.3e9, "bytes_per_example": 9.4e9 // 208},
        "transformer": {"fixed_bytes": 4.4e9, "bytes_per_example": 5.1e9 // 160},
        "ncf": {"fixed_bytes": 1.5e9, "bytes_per_example": 0.5e9 // 131_072},
    }
    design = (ROOT / "experiments/interconnect.yaml").read_text()
    done = run(design.replace("solo_blocks: 2", "solo_blocks: 0"), script, blocks=1)
    trials = done.trials[done.trials.status != "abandoned"]
    assert trials.excluded_because.dropna().tolist() == []
    in_blocks = trials[trials.role == "main"]
    assert set(zip(in_blocks.workload, in_blocks.device_batch, in_blocks.schedule, strict=True)) == {
        # Four arms take 4 × (1.3 + 2.35) GB at a batch of 52, and 4 × (1.3 + 1.18) GB at 26.
        ("resnet50", 26, "turns"),
        # Four copies of the weights alone take 17.6 GB.
        ("transformer", 160, "solo"),
        ("ncf", 131_072, "turns"),
    }
    assert len(main_effects(done)) == 3 * 3
    said = capfd.readouterr().err
    assert "chose 26 for resnet50, down from its own batch of 208" in said
    assert "because its 4 arms do not fit in memory together at 52" in said
    assert "because they do not fit in memory together even at 20" in said


def test_a_batch_is_halved_until_the_most_demanding_cell_fits_and_a_resumed_run_keeps_it(run):
    done = run(AUTO + "blocks: 1", {"fp32": {"largest_batch": 70}, "fp16": {"largest_batch": 40}})
    assert done.trials.device_batch.tolist() == [32, 32]
    assert set(done.trials["evidence.batch"]) == {"verified"}
    assert "chose 32 for resnet18, down from its own batch of 128" in note(done)
    assert "because one arm does not fit in memory at 64" in note(done)
    assert run(AUTO + "blocks: 2", {}).trials.device_batch.tolist() == [32] * 4


def test_a_batch_is_not_halved_for_turns_if_the_host_would_then_limit_the_step(run, card):
    done = run(AUTO + "blocks: 1", {"*": card(OWN_BATCH) | rank(0.1)})
    trials = done.trials[done.trials.included]
    assert (trials.device_batch.tolist(), set(trials.schedule)) == ([OWN_BATCH] * 2, {"solo"})
    assert "together only at 64, where the GPU is 50% busy" in note(done)


def test_a_batch_is_not_halved_for_turns_to_one_at_which_a_cell_fails(run, card):
    trials = run(AUTO + "blocks: 1", {"*": card(OWN_BATCH), "fp16": {"smallest_batch": OWN_BATCH}}).trials
    assert trials[trials.included].device_batch.tolist() == [OWN_BATCH] * 2


def test_arms_that_never_share_the_card_keep_the_batch_that_fits_one(run, card):
    assert run(AUTO + "blocks: 1\nschedule: solo", {"*": card(100)}).trials.device_batch.tolist() == [64, 64]


@pytest.mark.parametrize("fault", [{"largest_batch": 0}, {"fault": "raise"}])
def test_a_cell_that_fails_at_any_batch_does_not_shrink_the_others(run, fault):
    design = AUTO.replace("resnet18", "[{name: resnet18, batch: 4}]") + "blocks: 1"
    trials = run(design, {"fp32": fault}).trials
    assert trials[trials.included].device_batch.tolist() == [4]


def test_a_workload_that_fits_at_no_batch_says_so(run):
    design = "workloads: [{name: resnet18, batch: 2}]\nfixed: {devices: 1, batch: auto}\nblocks: 1\n" + REST
    found = record_of(run(design, {"*": {"largest_batch": 0}})).preparation.batches["resnet18"]
    assert "at a batch of 1, rank 0 ran out of memory" in found.describe("resnet18")


def test_a_halved_global_batch_still_divides_among_the_devices(run):
    design = "workloads: [{name: ncf, batch: 10}]\nfactors: {devices: [1, 2]}\nfixed: {batch: auto}\nscaling: strong\n"
    trials = run(design + "blocks: 1\nschedule: solo\n" + REST, {"*": {"largest_batch": 5}}).trials
    assert sorted(trials.device_batch) == [2, 4]


def test_a_step_that_cannot_be_captured_is_found_at_the_halved_batch(run):
    design = GRAPHS.replace("[resnet18, ncf]", "resnet18").replace("devices: 1", "devices: 1, batch: auto")
    done = run(design, {"*": {"largest_batch": 64}, "cudagraphs": {"fault": "capture"}})
    assert done.trials[["compiler", "device_batch"]].values.tolist() == [["none", 64]]


@pytest.mark.parametrize(("largest", "batch"), [(100, 64), (10_000, OWN_BATCH)])
def test_a_smoke_test_halves_a_batch_but_does_not_grow_one(run, largest, batch):
    done = run(AUTO + "blocks: 1", {"*": rank(0.02, largest_batch=largest)}, smoke=True)
    assert done.trials[done.trials.included].device_batch.tolist() == [batch] * 2
