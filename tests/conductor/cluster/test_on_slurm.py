"""`make test-cluster`: real Slurm, and real ranks on two hosts."""

import json
import os
import signal
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

import factorbench
from factorbench.analysis import findings
from factorbench.frameworks import TENSORFLOW
from factorbench.store.reader import attempts_of
from tests.conductor.cluster import private_cluster
from tests.support import BRIEF, DOUBLES, ROOT, command, until

pytestmark = pytest.mark.cluster
EXAMPLES = ROOT / "examples"
SLEEPER = DOUBLES / "sleeper.py"
LINE_IN_KERAS = """
import keras
import numpy as np
from factorbench import Training

BATCH = 4

def build(setting):
    return Training(
        model=keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")]),
        batches=lambda rank: [(np.ones((4, 1), "float32"), np.full((4, 1), 1 + 2 * rank, "float32"))],
        loss=lambda output, target: keras.ops.mean((output - target) ** 2) / 2,
        optimizer=lambda _: keras.optimizers.SGD(0.1),
    )
"""
SLEEPING = f"""
workloads:
  - {{name: one, command: ["{{python}}", {SLEEPER}, "{{pause}}", steps, "1000"]}}
  - {{name: two, command: ["{{python}}", {SLEEPER}, "{{pause}}", steps, "1000"]}}
factors: {{pause: [0.02, 0.04]}}
fixed: {{nodes: 2}}
timing: {{rounds: 5, steps: 3, warm_up_seconds: 0}}
"""


@pytest.fixture(scope="module")
def slurm():
    if reason := private_cluster.skip_reason():
        pytest.fail(reason)
    # munge's socket needs a short path.
    with tempfile.TemporaryDirectory(prefix="slurm-") as root:
        cluster = private_cluster.Cluster(Path(root))
        try:
            cluster.wait_until_idle()
            yield cluster
        finally:
            print((cluster.root / "daemons.log").read_text()[-3000:])
            cluster.stop()


@pytest.fixture
def cluster(slurm, tmp_path, monkeypatch):
    """Yield the cluster, and check after the test that factorbench left no process or file on either host."""
    monkeypatch.chdir(tmp_path)
    yield slurm
    try:
        until(lambda: not slurm.processes("factorbench") and not slurm.processes("sleeper.py"))
        assert slurm.files_left() == []
    finally:
        slurm.call("scancel", "--user=root")
        slurm.wait_until_idle()


def design(text):
    Path("study.yaml").write_text(text)
    return "study.yaml"


def finished(process, status=0):
    out, err = process.communicate(timeout=600)
    assert process.returncode == status, err
    return out, err


def hosts_of(run):
    return [[rank.host for rank in trial.ranks] for attempt in attempts_of(run) for trial in attempt.trials]


def whole_blocks(path, blocks, trials):
    """Check that each block is whole and ran in one allocation, and return the allocation of each."""
    counted = factorbench.load(path).trials.query("included").groupby("block")
    assert counted.size().tolist() == [trials] * blocks
    assert set(counted.allocation.nunique()) == {1}
    return counted.allocation.first().tolist()


def first_group_of_block(number):
    return until(lambda: list(Path().glob(f"run/groups/{number:04d}-*-1")))


def test_a_design_on_one_node_is_submitted_followed_and_listens_on_no_port(cluster):
    text = "workloads: ncf\nfactors: {interconnect: [shm, socket]}\nfixed: {size: tiny}\ncontrols: off\nblocks: 2\n"
    submitter = cluster.submit(design(text + BRIEF), "--json")
    until(lambda: list(Path().glob("runs/study-cpu-001/groups/*")))
    (conductor,) = cluster.processes("--launcher=slurm")
    assert conductor.net_connections("inet") == []
    out, err = finished(submitter)
    assert (json.loads(out)["effects"][0]["evidence"], "block 2 done" in err) == ("verified", True)
    assert len(set(whole_blocks("runs/study-cpu-001", 2, 2))) == 1


def test_torch_ranks_on_two_hosts_compute_what_they_do_on_one(cluster):
    text = "workloads: ncf\nfactors: {nodes: [1, 2]}\nfixed: {size: tiny, interconnect: socket}\ncontrols: off\n"
    finished(cluster.submit(design(text + BRIEF), "--blocks", 2, "--out", "run"))
    run = factorbench.load("run")
    assert sorted(hosts_of(run)) == [["alpha", "alpha"]] * 2 + [["alpha", "beta"]] * 2
    assert set(run.trials["evidence.nodes"]) == set(run.trials["evidence.interconnect"]) == {"verified"}
    losses = run.steps.merge(run.trials[["trial", "block", "nodes"]]).pivot(index=["block", "step"], columns="nodes")
    assert losses.loss["1"].tolist() == pytest.approx(losses.loss["2"].tolist(), rel=1e-6)
    assert "2 nodes, each" in Path("run/report/report.html").read_text()

    assert command("release", "run", "--out", "release", "--anonymize").status == 0
    assert command("verify", "release").status == 0
    assert not [path for path in Path("release").rglob("*.json") if '"beta"' in path.read_text()]


def test_tensorflow_on_two_hosts_computes_what_it_does_on_one(cluster):
    # Tiny ResNet amplifies the order of a sum into percents within three steps, which would hide a wrong gradient.
    Path("line.py").write_text(LINE_IN_KERAS)
    text = "workloads: line.py\nfactors: {nodes: [1, 2]}\ncontrols: off\nblocks: 1\n"
    finished(cluster.submit(design(text + BRIEF), "--out", "run"))
    run = factorbench.load("run")
    assert sorted(hosts_of(run)) == [["alpha"], ["alpha", "beta"]]
    assert run.trials.units.tolist() == [6 * 8] * 2
    losses = run.steps.merge(run.trials[["trial", "nodes"]]).pivot(index="step", columns="nodes").loss
    # By hand: the replicas' mean gradient is w - 2, so w's distance from 2 shrinks by a tenth in each step.
    # Three steps come before the first timed one, and the targets' own variance of 1 stays.
    by_hand = [((2 * 0.9**step) ** 2 + 1) / 2 for step in range(3, 9)]
    assert losses["1"].tolist() == pytest.approx(by_hand, rel=1e-5)
    assert losses["2"].tolist() == pytest.approx(by_hand, rel=1e-5)


def test_the_sbatch_example_runs_a_torchrun_script_across_hosts(cluster, monkeypatch):
    monkeypatch.setenv("FACTORBENCH", str(Path(sys.executable).with_name("factorbench")))
    text = f"workloads: [{{name: mine, command: [torchrun, {EXAMPLES / 'torchrun_script.py'}]}}]\nfixed: {{nodes: 2}}\n"
    job = EXAMPLES / "study.sbatch", design(text + BRIEF), "run", "--blocks=1", "--platform=cpu"
    finished(cluster.start("sbatch", "--wait", "--output=log", *job))
    run = factorbench.load("run")
    assert hosts_of(run) == [["alpha", "beta"]]
    assert run.trials[["measure", "evidence.devices"]].values.tolist() == [["step_time", "verified"]]


def test_the_cuda_path_gives_each_node_its_gpus_and_reads_their_sensors(cluster, stub_nvml, scripted, monkeypatch):
    monkeypatch.setenv(TENSORFLOW.interpreter_variable, scripted)
    monkeypatch.setenv("SCRIPT", json.dumps({"host": {"slowdown": 1.5}}))
    text = "workloads: resnet50:tensorflow\nfactors: {interconnect: [p2p, host]}\nfixed: {devices: 4, nodes: auto}\n"
    text += "controls: off\nsolo_blocks: 0\nblocks: 2\n"
    finished(cluster.submit(design(text + BRIEF), "--out", "run", "--sbatch", "-N2 --gpus-per-node=2", platform=()))
    run = factorbench.load("run")
    results = findings.of_run(run)
    (effect,) = results.as_json()["effects"]
    assert (effect["ratio"], effect["evidence"]) == (pytest.approx(1.5, rel=0.01), "verified")
    assert results.source == "Measured on CUDA (2 nodes, each 2 × Stub GPU, NVLink (NV18))"
    assert set(run.telemetry.device) == {"host"} | {f"{node}gpu{gpu}" for node in ("", "node1.") for gpu in range(2)}


def test_a_stranger_on_the_control_port_is_turned_away_and_the_run_goes_on(cluster):
    submitter = cluster.submit(design(SLEEPING), "--blocks", 2, "--out", "run")
    agent = until(lambda: cluster.processes("cluster.agent", "beta"))[0]
    secret, port = agent.environ()["FACTORBENCH_RUN_SECRET"], agent.cmdline()[-2]
    rank = until(lambda: cluster.processes("sleeper.py", "beta"))[0]
    assert secret not in str(rank.environ())
    line = [sys.executable, "-m", "factorbench.conductor.cluster.agent", port, "alpha"]
    assert "cannot reach the conductor" in finished(cluster.start("FACTORBENCH_RUN_SECRET=guess", *line), 1)[1]
    finished(submitter)
    whole_blocks("run", 2, 4)
    assert not [path for path in Path().rglob("*.*") if path.is_file() and secret.encode() in path.read_bytes()]


@pytest.mark.parametrize("partition", ["main", "cheap"], ids=["requeued", "cancelled"])
def test_a_pre_empted_job_resumes_and_its_broken_block_runs_again_whole(cluster, partition):
    submitter = cluster.submit(design(SLEEPING), "--blocks", 3, "--out", "run", "--sbatch", f"-p {partition}")
    first_group_of_block(2)
    # The ranks are suspended, so that the pre-emption falls inside the block however long Slurm takes.
    for rank in until(lambda: cluster.processes("sleeper.py", "beta")):
        rank.suspend()
    cluster.call("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
    finished(submitter)
    first, second, third = whole_blocks("run", 3, 4)
    assert first != second == third
    assert factorbench.load("run").trials.query("superseded").block.unique().tolist() == [2]


def test_a_job_at_its_time_limit_goes_back_into_the_queue_and_resumes(cluster):
    slow = SLEEPING.replace("rounds: 5", "rounds: 45")
    _, err = finished(cluster.submit(design(slow), "--blocks", 3, "--out", "run", "--sbatch", "--time=1"))
    allocations = whole_blocks("run", 3, 4)
    assert "near its time limit" in err
    assert len(set(allocations)) > 1 == len({allocation.partition(".")[0] for allocation in allocations})


def test_a_time_limit_that_holds_no_block_is_an_error_and_no_endless_loop(cluster):
    slow = SLEEPING.replace("rounds: 5", "rounds: 5000")
    assert "too short for one block" in finished(cluster.submit(design(slow), "--sbatch", "--time=1"), 1)[1]


@pytest.mark.parametrize(
    ("word", "host"), [("cluster.agent", "beta"), ("--launcher=slurm", "alpha"), ("sleeper", "beta")]
)
def test_a_killed_agent_conductor_or_rank_loses_no_block_and_the_same_command_resumes(cluster, word, host):
    arguments = design(SLEEPING), "--blocks", 3, "--out", "run"
    submitter = cluster.submit(*arguments)
    first_group_of_block(2)
    until(lambda: cluster.processes("sleeper.py", "beta"))
    os.kill(cluster.processes(word, host)[-1].pid, signal.SIGKILL)
    finished(submitter, 1)
    until(lambda: not cluster.processes("sleeper.py"))
    kept = factorbench.load("run").trials.query("block == 1")
    finished(cluster.submit(*arguments))
    assert whole_blocks("run", 3, 4)[0] == kept.allocation.iloc[0]


def test_ctrl_c_on_the_login_host_cancels_the_job(cluster):
    submitter = cluster.submit(design(SLEEPING), "--blocks", 100, "--out", "run")
    first_group_of_block(1)
    psutil.Process(submitter.pid).children()[0].terminate()
    assert "the same command resumes" in finished(submitter, 130)[1]
    until(lambda: not cluster.call("squeue", "--noheader"))


def test_a_submitted_comparison_changes_no_file_and_keeps_its_secret_off_the_disk(cluster):
    token = "hf_" + "aB3dE6gH9" * 3 + "kL2mN5p"
    Path("last.pt").write_text("real")
    line = f"echo --token {token}; rm last.pt; touch kept/{{n}}; sleep 0.{{n}}"
    options = "-L", "n", "1,2", "--blocks", "2", "--writable", "kept", "--launcher=slurm", "--platform=cpu", "--json"
    out, _ = finished(cluster.start(sys.executable, "-m", "factorbench", "compare", line, *options))
    assert json.loads(out)["effects"][0]["ratio"] > 1
    assert (Path("last.pt").read_text(), sorted(os.listdir("kept"))) == ("real", ["1", "2"])
    assert [path for path in Path().rglob("*") if path.is_file() and token.encode() in path.read_bytes()] == []
