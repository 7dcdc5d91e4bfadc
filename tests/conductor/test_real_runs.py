"""Real training on the CPU, through the whole engine."""

import subprocess

import pytest

from factorbench.analysis import findings
from factorbench.hardware import host
from tests.support import BRIEF, run

pytestmark = pytest.mark.framework
TINY = "platform: cpu\nblocks: 1\ncontrols: off\n" + BRIEF
# XLA takes minutes over all sixteen blocks. These three hold each kind: projected, plain and strided.
SHALLOW_RESNET = """
from factorbench.workloads import resnet50
from factorbench.workloads.resnet50 import in_tensorflow

FRAMEWORK, BATCH = "tensorflow", 4

def build(setting):
    resnet50.STAGES = (2, 1)
    return in_tensorflow.build(setting)
"""


def losses(done):
    steps = done.steps.merge(done.trials[["trial", "workload", "interconnect"]])
    return steps.pivot(index=["workload", "step"], columns="interconnect", values="loss")


def test_shm_and_socket_give_the_same_losses_and_each_is_verified(tmp_path):
    design = "workloads: [resnet50, transformer, ncf]\nfactors: {interconnect: [shm, socket]}\nfixed: {size: tiny}\n"
    done = run(design + TINY, tmp_path)
    assert set(done.trials["evidence.interconnect"]) == set(done.trials.evidence) == {"verified"}
    table = losses(done)
    assert table.shm.tolist() == table.socket.tolist()
    assert table.shm.nunique() == 18
    assert done.trials.groupby("workload").units.first().to_dict() == {
        "resnet50": 6 * 2 * 4,
        "transformer": 6 * 2 * 4 * 8,
        "ncf": 6 * 2 * 64,
    }


def test_each_precision_reaches_the_matmuls_and_convolutions(tmp_path):
    design = "workloads: [resnet50, transformer]\nfactors: {precision: [fp32, bf16, fp16]}\nfixed: {size: tiny}\n"
    trials = run(design + TINY, tmp_path).trials
    assert trials["evidence.precision"].tolist() == ["verified"] * 6


@pytest.mark.long
def test_a_compiler_that_is_silently_off_is_contradicted(tmp_path):
    design = "workloads: ncf\nfactors: {env.TORCH_COMPILE_DISABLE: [unset, 1]}\n"
    trials = run(design + "fixed: {size: tiny, compiler: inductor, devices: 2}\n" + TINY, tmp_path).trials
    by_variable = trials.set_index("env.TORCH_COMPILE_DISABLE")
    assert by_variable["evidence.compiler"].to_dict() == {"unset": "verified", "1": "contradicted"}
    assert by_variable.included.to_dict() == {"unset": True, "1": False}
    assert by_variable["evidence.precision"]["unset"] == "verified"


@pytest.mark.long
def test_tensorflow_trains_on_two_logical_devices_under_xla_and_loss_scaling(tmp_path, monkeypatch):
    # XLA's own passes still run. LLVM's optimization of the kernels that they give would only make this slower.
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true")
    (tmp_path / "shallow.py").write_text(SHALLOW_RESNET)
    design = f"workloads: {tmp_path}/shallow.py\nfixed: {{size: tiny, devices: 2, compiler: xla, precision: fp16}}\n"
    done = run(design + TINY.replace("rounds: 3", "rounds: 20"), tmp_path / "run")
    (trial,) = done.trials.to_dict("records")
    assert [trial[f"evidence.{name}"] for name in ("devices", "compiler", "precision")] == ["verified"] * 3
    assert trial["units"] == 40 * 2 * 4
    assert done.steps.loss[-8:].mean() < done.steps.loss[:8].mean()


def test_a_rate_limit_holds_the_gradients_to_its_rate(tmp_path):
    programs = [host.tool(name) for name in ("unshare", "nsenter", "ip", "tc")]
    if None in programs or subprocess.run([programs[0], "-rn", "true"], check=False).returncode:
        pytest.skip("this host has no private network namespaces")
    assert host.why_no_namespaces() is None
    design = "workloads: [{name: allreduce, batch: 1000000}]\nfactors: {interconnect: [shm, socket@200mbit]}\n"
    done = run(design + TINY, tmp_path)
    assert done.trials["evidence.interconnect"].tolist() == ["verified"] * 2
    assert findings.of_run(done).tables["bandwidth"].predicted_seconds.tolist() == [4e6 * 8 / 200e6]
