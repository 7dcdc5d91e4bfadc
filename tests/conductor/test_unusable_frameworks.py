"""A framework that cannot compute on the host's GPUs costs its own cells, and no others."""

import pytest

from factorbench.errors import RunFailed
from factorbench.store.reader import record_of
from tests import support
from tests.support import BRIEF

BOTH_FRAMEWORKS = (
    "workloads: [resnet50, resnet50:tensorflow]\nfactors: {precision: [fp32, fp16]}\nfixed: {devices: 1}\n"
    "blocks: 1\nsolo_blocks: 0\n" + BRIEF
)


@pytest.mark.usefixtures("stub_nvml")
@pytest.mark.parametrize(("broken", "working"), [("tensorflow", "torch"), ("torch", "tensorflow")])
def test_a_framework_that_cannot_use_the_gpu_is_skipped_and_the_other_takes_the_controls(
    scripted, tmp_path, monkeypatch, capfd, broken, working
):
    monkeypatch.setenv("SCRIPTED_BROKEN", broken)
    done = support.run(BOTH_FRAMEWORKS, tmp_path / "run", scripted)
    assert (set(done.trials.framework), sorted(done.trials.role)) == ({working}, ["main", "main", "twin"])
    reasons = [skipped.reason for skipped in record_of(done).skipped]
    cause = f"{broken} cannot compute on the 1 Stub GPU that NVML shows (driver 580.00.01)"
    assert reasons == [f"{cause}: InternalError: CUDA_ERROR_INVALID_PTX"] * 2
    assert f"{broken}'s cells are skipped, since {cause}" in capfd.readouterr().err


@pytest.mark.usefixtures("stub_nvml")
def test_a_run_ends_with_both_causes_if_no_framework_can_use_the_gpu(scripted, tmp_path, monkeypatch):
    monkeypatch.setenv("SCRIPTED_BROKEN", "torch tensorflow")
    with pytest.raises(RunFailed, match=r"(?s)tensorflow cannot compute.*torch cannot compute"):
        support.run(BOTH_FRAMEWORKS, tmp_path / "run", scripted)
