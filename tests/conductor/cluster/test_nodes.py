"""The parts of a multi-node run that can be tested without a cluster: its plan, evidence, handshake and job."""

import dataclasses
import math
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from unittest import mock

import pytest

from factorbench.conductor.cluster import slurm, wire
from factorbench.conductor.launching import environment
from factorbench.design import factors
from factorbench.design.factors.base import TrialReadings
from factorbench.errors import BadInput, RunFailed
from factorbench.protocol import Observed
from factorbench.readers import nccl_log
from tests import support
from tests.support import command, gpu, host, planned

SPREAD = "workloads: ncf\nfactors: {nodes: [1, 2]}\nfixed: {devices: 4}\ncontrols: off\n"


def two_nodes(**changes):
    second = host([gpu(index, uuid=f"GPU-b{index}", **changes) for index in range(4)], name="second")
    return host(4, others=(second,), allocation="7.0")


def test_devices_are_shared_evenly_and_each_node_sees_its_own():
    alone, spread = (entry.cell for entry in planned(SPREAD, two_nodes()).entries)
    assert [environment.given(spread, {}, node)["CUDA_VISIBLE_DEVICES"] for node in (0, 1)] == [
        "GPU-0abc,GPU-1abc",
        "GPU-b0,GPU-b1",
    ]
    assert (len(alone.gpus), len(alone.links), len(spread.links)) == (4, 6, 2)
    assert (alone.batch, list(map(len, alone.cores))) == (spread.batch, list(map(len, spread.cores)))


def test_auto_takes_the_fewest_nodes_that_share_the_devices_evenly():
    plan = planned(
        "workloads: ncf\nfactors: {devices: [1, 4, 6, 8, 16]}\nfixed: {nodes: auto}\nscaling: weak", two_nodes()
    )
    assert {entry.cell.devices: entry.cell.nodes for entry in plan.entries} == {1: 1, 4: 1, 6: 2, 8: 2}
    assert [skipped.reason for skipped in plan.skipped] == ["needs 4 nodes, and this job has 2"]


@pytest.mark.parametrize(
    ("fixed", "on", "reason"),
    [
        ("nodes: 2", host(4), "needs 2 nodes, which `run --launcher slurm` gives"),
        ("nodes: 2, devices: 3", two_nodes(), "3 do not divide among 2"),
        ("nodes: 2, devices: 16", two_nodes(), "needs 16 GPUs of one model, and 8 are visible"),
        ("nodes: 2, interconnect: shm", two_nodes(), "shm exists inside one host only"),
    ],
)
def test_a_cell_that_does_not_fit_is_skipped_and_never_shrunk(fixed, on, reason):
    plan = planned(f"workloads: ncf\nfixed: {{{fixed}}}", on)
    assert (plan.entries, reason in plan.skipped[0].reason) == ([], True)


def test_nodes_with_unlike_gpus_are_refused():
    with pytest.raises(RunFailed, match="node gives 4 A100 and second gives 0"):
        planned(SPREAD, two_nodes(name="V100"))


def test_the_one_device_control_runs_on_one_node():
    plan = planned("workloads: ncf\nfactors: {interconnect: [p2p, socket]}\nfixed: {nodes: 2, devices: 8}", two_nodes())
    assert {entry.role: entry.cell.nodes for entry in plan.entries} == {
        "main": 2,
        "twin": 2,
        "one_device": 1,
        "all_reduce": 2,
    }


@pytest.mark.parametrize(("hosts", "status"), [("aabb", "verified"), ("aaaa", "contradicted"), ([None] * 4, "unknown")])
def test_nodes_are_counted_from_the_ranks_own_host_names(hosts, status):
    cell = planned(SPREAD, two_nodes()).entries[1].cell
    readings = TrialReadings(tuple(Observed(4, 1, 4, host=name) for name in hosts), 1, 1)
    assert factors.named("nodes").judge(cell, readings).status == status


@pytest.mark.parametrize(
    ("level", "devices", "transports", "status"),
    [
        ("p2p", 4, "P2P/CUMEM NET/IB/0", "verified"),
        ("p2p", 4, "NET/IB/0", "contradicted"),
        ("p2p", 2, "NET/IB/0", "verified"),
        ("p2p", 2, "P2P/MNNVL", "contradicted"),
        ("host", 4, "SHM/direct NET/IB/0", "verified"),
        ("host", 4, "P2P/CUMEM NET/IB/0", "contradicted"),
        ("socket", 4, "NET/Socket/0", "verified"),
        ("socket", 2, "NET/IB/0", "contradicted"),
    ],
)
def test_across_nodes_a_level_names_the_transport_inside_each_node(level, devices, transports, status):
    design = f"workloads: ncf\nfixed: {{nodes: 2, devices: {devices}, interconnect: {level}}}"
    cell = planned(design, two_nodes()).entries[0].cell
    log = nccl_log.parse(f"NCCL INFO Channel 00/0 : 0[0] -> 1[1] via {transport}" for transport in transports.split())
    readings = TrialReadings((Observed(devices, 1, 4),), 1, 1, nccl=log)
    assert factors.named("interconnect").judge(cell, readings).status == status


def test_a_block_is_never_pieced_together_from_two_allocations(scripted, stub_nvml, tmp_path, monkeypatch):
    def run(allocation, script=None):
        here = dataclasses.replace(this_host(), allocation=allocation)
        monkeypatch.setattr(support, "this_host", lambda: here)
        trials = support.run(design, tmp_path / "run", scripted, script).trials
        return trials[trials.included].groupby(["block", "allocation"]).size().to_dict(), len(trials)

    this_host = support.this_host
    design = "workloads: [ncf, resnet50]\nfixed: {devices: 1}\nblocks: 1\n" + support.BRIEF
    scripts = {"ncf": {"fault": "raise"}}
    assert run("7.0", scripts) == ({(1, "7.0"): 1}, 2)
    # The same job, requeued, passes over its failures. Another job retries the block whole.
    assert run("7.1") == ({(1, "7.0"): 1}, 2)
    assert run("8.0", {"resnet50": {"fault": "raise"}}) == ({(1, "7.0"): 1}, 4)
    assert run("9.0") == ({(1, "9.0"): 2}, 6)


def tcp_pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return socket.create_connection(listener.getsockname()), listener.accept()[0]


@pytest.fixture
def connected():
    """Yield both ends of a connection over loopback, and a thread pool in which one of them can wait."""
    one, other = tcp_pair()
    with ThreadPoolExecutor(1) as pool:
        yield one, other, pool
        wire.hang_up(one)
        wire.hang_up(other)


def test_the_handshake_passes_with_the_runs_secret(connected):
    agent, conductor, pool = connected
    waiting = pool.submit(wire.authenticate, conductor, "right", is_conductor=True)
    wire.authenticate(agent, "right", is_conductor=False)
    waiting.result()
    with wire.messages(agent) as sender, wire.messages(conductor) as receiver:
        wire.send(sender, ["ready", 1])
        assert wire.receive(receiver) == ["ready", 1]


@pytest.mark.parametrize(
    ("sent", "timeout_seconds"),
    [(b"", 0.05), (b"\0\0\0\5he", 0.05), (b"\x7f\xff\xff\xff", 3600)],
    ids=["nothing", "half a message", "too long a message"],
)
def test_the_wait_for_an_answer_that_cannot_arrive_ends(connected, sent, timeout_seconds):
    agent, conductor, pool = connected

    def receive():
        with wire.messages(conductor, timeout_seconds) as peer:
            return wire.receive(peer)

    agent.sendall(sent)
    assert isinstance(pool.submit(receive).exception(timeout=120), OSError)


def test_a_peer_with_another_secret_is_refused(connected):
    agent, conductor, pool = connected
    trying = pool.submit(wire.authenticate, agent, "wrong", is_conductor=False)
    with pytest.raises(PermissionError):
        wire.authenticate(conductor, "right", is_conductor=True)
    assert isinstance(trying.exception(), PermissionError)


def test_an_agents_answer_does_not_pass_for_the_conductors(connected):
    agent, conductor, pool = connected
    waiting = pool.submit(wire.authenticate, agent, "right", is_conductor=False)
    other_agent, other_conductor = tcp_pair()
    with other_agent, other_conductor, ThreadPoolExecutor(1) as other_pool:
        other_pool.submit(wire.authenticate, other_agent, "right", is_conductor=False)
        first, second = (Connection(os.dup(end.fileno())) for end in (conductor, other_conductor))
        with first, second:
            # A conductor without the secret welcomes the first agent, and has the second answer its challenge.
            first.send_bytes(b"#CHALLENGE#" + bytes(20))
            first.recv_bytes()
            first.send_bytes(b"#WELCOME#")
            second.send_bytes(first.recv_bytes())
            first.send_bytes(second.recv_bytes())
            wire.hang_up(other_conductor)
    assert isinstance(waiting.exception(), PermissionError)


@pytest.mark.parametrize("is_conductor", [True, False])
@pytest.mark.parametrize("sent", [b"", b"\0\0", b"\0\0\0\5hello", b"GET / HTTP/1.1\r\n\r\n"])
def test_a_peer_that_is_silent_or_speaks_another_protocol_is_dropped(connected, monkeypatch, sent, is_conductor):
    ours, stranger, pool = connected
    monkeypatch.setattr(wire, "_HANDSHAKE_SECONDS", 0.05)
    stranger.sendall(sent)
    assert isinstance(pool.submit(wire.authenticate, ours, "right", is_conductor).exception(timeout=120), OSError)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("0:59", 59), ("59:00", 3540), ("1:00:01", 3601), ("2-00:00:01", 172_801), ("UNLIMITED", math.inf)],
)
def test_squeues_time_left_is_read_as_seconds(text, seconds):
    assert slurm.seconds_of(text) == seconds


@pytest.mark.parametrize(
    ("fixed", "sbatch_options", "asked"),
    [
        ("devices: 4", "", "--nodes=1 --cpus-per-task=16 --gpus-per-node=4"),
        ("devices: 16, nodes: 2", "-c 64", "--nodes=2 --gpus-per-node=8"),
        ("devices: 2", "--gres=gpu:a100:2", "--nodes=1 --cpus-per-task=8"),
        ("devices: 16, nodes: auto", "-N4 --gpus-per-node=h100:4", "--cpus-per-task=16"),
    ],
)
def test_a_job_asks_for_what_the_design_needs_unless_the_user_says(fixed, sbatch_options, asked):
    design = planned(f"workloads: ncf\nfixed: {{{fixed}}}", host(4)).design
    assert slurm.resources(design, sbatch_options.split()) == asked.split()


def test_auto_needs_to_be_told_the_nodes():
    with pytest.raises(BadInput, match="--nodes=2 --gpus-per-node=4"):
        slurm.resources(planned("workloads: ncf\nfixed: {nodes: auto}", host(4)).design, [])


@pytest.mark.parametrize(
    ("options", "variables", "status", "words"),
    [
        (["--launcher", "slrum"], {}, 2, "did you mean 'slurm'"),
        (["--sbatch", "-p gpu"], {}, 2, "--sbatch goes with --launcher slurm"),
        (["--launcher", "slurm"], {}, 1, "needs Slurm's sinfo on the PATH"),
        (["--launcher", "slurm"], {"SLURM_JOB_ID": "7"}, 2, "is on none of its nodes"),
    ],
)
def test_a_wrong_way_to_launch_is_told_in_plain_words(monkeypatch, tmp_path, options, variables, status, words):
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("SLURM_JOB_ID", "SLURMD_NODENAME"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    done = command("run", "interconnect", *options)
    assert (done.status, words in done.err) == (status, True)


@pytest.mark.parametrize(
    ("given", "flags", "arguments"),
    [
        (
            ["run", "interconnect", "--until", "off", "--deadline", "1h", "--markdown"],
            "--until=off --deadline=3600.0 --markdown",
            ["interconnect"],
        ),
        (
            ["compare", "echo {n}", "-L", "n", "1,2", "--blocks", "3", "--json"],
            "--parameter-list=n=1,2 --measure=steps --blocks=3 --json",
            ["echo {n}"],
        ),
    ],
)
def test_a_submitted_job_repeats_the_command_and_gives_it_its_status(monkeypatch, tmp_path, given, flags, arguments):
    submit = mock.Mock(return_value=3)
    monkeypatch.setattr(slurm, "_submit_and_follow", submit)
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    in_both = ["--launcher=slurm", "--platform=cpu", f"--out={tmp_path}"]
    assert command(*given, *in_both, "--sbatch", "-p gpu").status == 3
    _, line, sbatch_options, _ = submit.call_args.args
    end = line.index("--")
    assert (line[0], sorted(line[1:end]), line[end + 1 :]) == (given[0], sorted([*flags.split(), *in_both]), arguments)
    assert sbatch_options == ["-p", "gpu"]
