import dataclasses

import pytest

from factorbench.design.factors.base import EVIDENCE_RULES, Cell, TrialReadings
from factorbench.design.model import Workload
from factorbench.readers import nccl_log, text
from factorbench.store import migration
from factorbench.store.readings import Observed
from tests.support import gpu

MB = 10**6
RANK = Observed(replicas=2, parameters=25 * MB, gradient_bytes=100 * MB, batch=8, threads=1)
P2P, SHM = "nccl2.28_geforce_x2_pcie_p2p_on.log", "nccl2.28_geforce_x2_p2p_disabled_shm.log"
MIXED = "nccl2.11_dss8440_pcie_p2p_level_pix_mixed_ipc_and_shm.log"
NVLS, NO_NVLS = "nccl2.25_b200x8_p2p_cumem_nvls_on.log.gz", "nccl2.22_h200x8_p2p_cumem_nvls_off.log"
TWO_NODES = "nccl2.12_2nodes_p2p_and_net_ib.log"


def status(factor, level, platform="cuda", link="NV12", rank=None, rules=EVIDENCE_RULES, **seen):
    """Of two ranks that took ten steps in a second, so that a ring all-reduce sends 2 GB."""
    cell = Cell(
        Workload(name="ncf"), platform, {"devices": "2", factor: level}, 8, gpus=(gpu(0), gpu(1)), links=(link,)
    )
    ranks = (RANK if rank is None else dataclasses.replace(RANK, **rank),) * 2
    return migration.judge(cell, TrialReadings(ranks, steps=10, seconds=1, **seen), rules)[factor].status


def real_log(shared, name):
    return nccl_log.parse(text.lines(shared / "corpus/gpu_tools/nccl_debug" / name))


def log_via(*transports, extra=""):
    return nccl_log.parse([f"h:1:2 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] {each}" for each in transports] + [extra])


@pytest.mark.parametrize(
    ("name", "version", "connections", "nvls"),
    [
        (MIXED, "2.11.4+cuda11.4", {"P2P/IPC": 48, "direct shared memory": 42}, None),
        ("nccl2.12_xe8545_nvlink_p2p_ipc_read.log", "2.12.10+cuda11.6", {"P2P/IPC/read": 188}, None),
        (TWO_NODES, "2.12.10+cuda11.6", {"P2P/IPC/read": 56, "NET/IBext": 32}, None),
        (
            "nccl2.12_a100x8_single_process_p2p_direct_pointer.log.gz",
            "2.12.10+cuda11.6",
            {"P2P/direct pointer/read": 2152},
            None,
        ),
        (NO_NVLS, "2.22.3+cuda12.6", {"P2P/CUMEM": 192}, 0),
        (NVLS, "2.25.1+cuda12.9", {"P2P/CUMEM": 252}, 32),
        (P2P, "2.28.9+cuda13.0", {"P2P/CUMEM": 4}, 0),
        (SHM, "2.28.9+cuda13.0", {"SHM/direct/direct": 4}, 0),
        (
            "rccl2.22_mi300x_2nodes_p2p_and_net_socket.log.gz",
            "2.22.3-HEAD:271856d",
            {"P2P/IPC": 2498, "NET/Socket": 632},
            0,
        ),
    ],
)
def test_real_nccl_logs_are_read(shared, name, version, connections, nvls):
    log = real_log(shared, name)
    assert (log.version, log.connections, log.nvls_channels) == (version, connections, nvls)


@pytest.mark.parametrize(
    ("name", "level", "link", "expected"),
    [
        (P2P, "p2p", "PHB", "verified"),
        (P2P, "host", "PHB", "contradicted"),
        (SHM, "host", "PHB", "verified"),
        (SHM, "p2p", "PHB", "contradicted"),
        (SHM, "socket", "PHB", "contradicted"),
        (MIXED, "host", "SYS", "contradicted"),
        (MIXED, "p2p", "SYS", "verified"),
        (MIXED, "p2p", "NV2", "contradicted"),
        (NVLS, "p2p", "NV18", "contradicted"),
        (NVLS, "nvls", "NV18", "verified"),
        (NO_NVLS, "nvls", "NV18", "contradicted"),
        (NO_NVLS, "p2p", "NV18", "verified"),
        (TWO_NODES, "p2p", "NV12", "contradicted"),
    ],
)
def test_real_logs_bear_out_their_own_level_alone(shared, name, level, link, expected):
    assert status("interconnect", level, link=link, nccl=real_log(shared, name)) == expected


@pytest.mark.parametrize(
    ("name", "variable", "level", "expected"),
    [
        (SHM, "NCCL_P2P_DISABLE", "1", "verified"),
        (SHM, "NCCL_P2P_DISABLE", "0", "contradicted"),
        (SHM, "NCCL_P2P_DISABLE", "unset", "contradicted"),
        (SHM, "NCCL_NVLS_DISABLE", "1", "unknown"),
        (MIXED, "NCCL_P2P_LEVEL", "1", "verified"),
        (NO_NVLS, "NCCL_NVLS_ENABLE", "0", "verified"),
    ],
)
def test_an_nccl_variable_counts_when_the_log_echoes_it(shared, name, variable, level, expected):
    assert status(f"env.{variable}", level, nccl=real_log(shared, name)) == expected


@pytest.mark.parametrize("level", ["p2p", "nvls", "host", "socket", "inherited"])
@pytest.mark.parametrize("log", [None, log_via(extra="NCCL INFO Using network Socket; P2P Chunksize set to 524288")])
def test_a_log_with_no_channel_line_gives_unknown(level, log):
    assert status("interconnect", level, nccl=log, nvlink_bytes=2000 * MB) == "unknown"


@pytest.mark.parametrize(
    ("level", "log", "carried", "expected"),
    [
        ("host", log_via("via SHM/direct"), 1 * MB, "verified"),
        ("host", log_via("via SHM/direct"), 2000 * MB, "contradicted"),
        ("host", log_via("via SHM/direct", extra="NCCL INFO 8 coll channels, 16 nvls channels"), None, "contradicted"),
        ("host", log_via("[send] via NET/IB/0/GDRDMA"), 0, "contradicted"),
        ("socket", log_via("[send] via NET/IB/0"), 0, "contradicted"),
        ("socket", log_via("[send] via NET/Socket/0"), 0, "verified"),
        ("p2p", log_via("via P2P/CUMEM"), 2000 * MB, "verified"),
        ("p2p", log_via("via P2P/CUMEM"), 0, "unknown"),
    ],
)
def test_the_channels_and_the_nvlink_counters_must_agree(level, log, carried, expected):
    assert status("interconnect", level, nccl=log, nvlink_bytes=carried) == expected


@pytest.mark.parametrize(
    ("level", "socket", "shm", "expected"),
    [
        ("shm", 1000, 2000 * MB, "verified"),
        ("shm", 2000 * MB, 2000 * MB, "contradicted"),
        ("shm", 0, 0, "contradicted"),
        ("socket", 2000 * MB, 0, "verified"),
        ("socket", 1000, 0, "contradicted"),
        ("socket", None, 0, "unknown"),
        ("socket@10gbit", 2000 * MB, 0, "verified"),
        ("socket@1gbit", 2000 * MB, 0, "contradicted"),
    ],
)
def test_cpu_levels_are_judged_by_the_bytes_that_moved(level, socket, shm, expected):
    assert status("interconnect", level, "cpu", socket_bytes=socket, shm_bytes=shm) == expected


@pytest.mark.parametrize(
    ("level", "work", "rounded", "skipped", "expected"),
    [
        ("fp32", {"float32": 9}, (False, False), 0, "verified"),
        ("fp32", {"float32": 9}, (False, True), 0, "contradicted"),
        ("fp32", {"float32": 99, "float16": 1}, (False, False), 0, "contradicted"),
        ("tf32", {"float32": 9}, (True, True), 0, "verified"),
        ("tf32", {"float32": 9}, (False, True), 0, "contradicted"),
        ("bf16", {"bfloat16": 9, "float32": 1}, (False, False), 0, "verified"),
        ("bf16", {"float16": 9}, (False, False), 0, "contradicted"),
        ("fp16", {"float16": 9}, (False, False), 1, "verified"),
        ("fp16", {"float16": 9}, (False, False), 10, "contradicted"),
        ("fp16", {}, (False, False), 0, "unknown"),
    ],
)
def test_precision_is_judged_by_the_arithmetic_that_ran(level, work, rounded, skipped, expected):
    rank = {"multiply_adds": work, "tf32": dict(zip(("matmul", "convolution"), rounded, strict=True))}
    assert status("precision", level, rank=rank, skipped_steps=skipped) == expected


@pytest.mark.parametrize(
    ("factor", "level", "rank", "expected"),
    [
        ("compiler", "inductor", {"compiled_graphs": 0}, "contradicted"),
        ("compiler", "none", {"compiled_graphs": 3}, "contradicted"),
        ("devices", "2", {"replicas": 1}, "contradicted"),
        ("devices", "2", {"gpu_uuids": ["0abc"]}, "contradicted"),
        ("batch", "8", {"batch": 4}, "contradicted"),
        ("placement", "near", {"cores": [1, 2]}, "verified"),
        ("placement", "near", {"cores": [1, 20]}, "contradicted"),
        ("placement", "far", {"cores": [20]}, "verified"),
        ("placement", "far", {"cores": None}, "unknown"),
        ("env.OMP_NUM_THREADS", "4", {"threads": 1}, "contradicted"),
        ("env.ANYTHING", "1", {}, "unknown"),
    ],
)
def test_what_the_rank_saw_decides(factor, level, rank, expected):
    assert status(factor, level, rank=rank) == expected
