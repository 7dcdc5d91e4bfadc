"""Real agents without Slurm: a shell script stands for `srun`, and starts two of them on this host, over loopback."""

import contextlib
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from factorbench.conductor.cluster import nodes, wire
from factorbench.errors import RunFailed
from factorbench.hardware.host import this_host
from factorbench.store.reader import attempts_of
from tests import support
from tests.commands import python, with_argument
from tests.support import BRIEF, until

AGENT = "factorbench.conductor.cluster.agent"
SRUN = """#!/bin/sh
while [ "${1#--}" != "$1" ]; do shift; done
export SLURM_LAUNCH_NODE_IPADDR=127.0.0.1
TEST_NODE=first "$@" &
TEST_NODE=second "$@" &
wait
"""
ON_TWO_NODES = "fixed: {nodes: 2, devices: 2}\nplatform: cpu\ncontrols: off\nblocks: 1\n"


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Make this process look like the batch script of a Slurm job that has two nodes and no time limit."""
    programs = tmp_path / "bin"
    programs.mkdir()
    for name, text in (("srun", SRUN), ("squeue", "#!/bin/sh\necho 7 UNLIMITED\n")):
        (programs / name).write_text(text)
        (programs / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(programs), prepend=os.pathsep)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "2")
    monkeypatch.setenv("SLURMD_NODENAME", "first")
    monkeypatch.setattr(nodes, "_LISTEN_ADDRESS", "127.0.0.1")
    yield
    assert running_agents() == []


def running_agents():
    """Return this test's agents. The script that stands for `srun` has the same arguments, and is left out."""
    descendants = psutil.Process().children(recursive=True)
    return [
        process
        for process in with_argument(AGENT)
        if process in descendants and process.info["cmdline"][0] != "/bin/sh"
    ]


def test_the_ranks_of_two_agents_take_their_turns_through_them(job, scripted, tmp_path, monkeypatch):
    monkeypatch.setenv("FACTORBENCH_TENSORFLOW_PYTHON", scripted)
    design = "workloads: resnet50:tensorflow\n" + ON_TWO_NODES + BRIEF
    run = support.run(design, tmp_path / "run", scripted, launcher="slurm")
    (trial,) = run.trials.to_dict("records")
    assert (trial["status"], trial["allocation"], len(run.turns)) == ("finished", "7.0", 3)
    # A scripted step takes 0.1 s.
    assert trial["step_seconds"] == pytest.approx(0.1, rel=0.01)
    assert [rank.host for rank in attempts_of(run)[0].trials[0].ranks] == [socket.gethostname()] * 2
    # Both agents are on one host, and the evidence says so.
    assert trial["evidence.nodes"] == "contradicted"


def test_a_command_runs_once_under_each_agent_and_is_not_given_the_secret(job, tmp_path):
    code = "import os, sys; print(*map(os.environ.get, sys.argv[1:]))"
    design = python(code, "TEST_NODE", "NODE_RANK", "NNODES", "MASTER_ADDR", wire.SECRET_VARIABLE) + ON_TWO_NODES
    run = support.run(design, tmp_path / "run", launcher="slurm")
    assert run.trials.status.tolist() == ["finished"]
    first, second = (next(tmp_path.rglob(name)).read_text().split() for name in ("output.log", "output.node1.log"))
    assert {first[0], second[0]} == {"first", "second"}
    assert (first[1:], second[1:]) == (["0", "2", "127.0.0.1", "None"], ["1", "2", "127.0.0.1", "None"])


def test_the_nodes_of_an_arm_see_each_others_writes_and_the_real_files_stay(job, tmp_path, monkeypatch):
    (project := tmp_path / "project").mkdir()
    (project / "last.pt").write_text("real")
    monkeypatch.chdir(project)
    line = (
        "[ $NODE_RANK = 0 ] && echo new > last.pt && touch saved; until [ -f saved ]; do sleep 0.01; done; cat last.pt"
    )
    design = f"workloads: [{{name: a, command: [sh, -c, '{line}']}}]\ntimeout: 60\n{ON_TWO_NODES}"
    run = support.run(design, tmp_path / "run", launcher="slurm")
    assert [log.read_text() for log in run.path.rglob("output*.log")] == ["new\n"] * 2
    assert {path.name: path.read_text() for path in project.iterdir()} == {"last.pt": "real"}
    assert attempts_of(run)[0].trials[0].files.thrown_away == ["last.pt", "saved"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bin", "project", "run"]


def test_a_lost_agent_ends_the_run_in_plain_words_and_leaves_no_command(job, tmp_path):
    marker = str(tmp_path / "command")

    def kill_an_agent():
        until(lambda: len(with_argument(marker)) == 2)
        running_agents()[0].kill()

    design = python("import time; time.sleep(300)", marker) + ON_TWO_NODES
    with ThreadPoolExecutor(1) as pool:
        killing = pool.submit(kill_an_agent)
        with pytest.raises(RunFailed, match=r"the agent on .* is lost .* The same command resumes"):
            support.run(design, tmp_path / "run", launcher="slurm")
        killing.result()
    until(lambda: not with_argument(marker))


def test_a_silent_peer_and_a_wrong_secret_do_not_keep_the_real_agents_out(job, monkeypatch):
    real_serve = wire.serve
    # The silent peer is never dropped during this test, so the others get in only if it holds up nobody.
    monkeypatch.setattr(wire, "_HANDSHAKE_SECONDS", 3600)

    def serve_strangers_first(listener, handle):
        real_serve(listener, handle)
        host, port = listener.getsockname()
        stack.enter_context(socket.create_connection((host, port)))
        environment = os.environ | {wire.SECRET_VARIABLE: "wrong", "SLURM_LAUNCH_NODE_IPADDR": host}
        line = [sys.executable, "-m", AGENT, str(port), host]
        refused = subprocess.run(line, env=environment, capture_output=True, text=True, timeout=120, check=False)
        assert (refused.returncode, "do not share this run's secret" in refused.stderr) == (1, True)

    monkeypatch.setattr(wire, "serve", serve_strangers_first)
    with contextlib.ExitStack() as stack, nodes.start_agents(["srun"], 2, this_host(), os.environ) as pool:
        assert len(pool.host.nodes) == 2
