import os
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from factorbench.errors import BadInput
from factorbench.hardware import cores, topology
from factorbench.hardware.gpus import Sensors, inventory
from factorbench.readers import topo
from tests.support import gpu


def real_topology(shared, name):
    return topology_in(shared / "corpus/gpu_tools/topo" / f"{name}.txt")


def topology_in(path):
    reading = topo.read(path)
    return SimpleNamespace(
        **reading.values, links={(row["gpu"], row["other"]): row["link"] for row in reading.tables["links"]}
    )


@pytest.mark.parametrize(
    ("name", "nics", "pairs"),
    [
        ("dgx1_v100_hybrid_cube_mesh_mlx5", 4, {"NV1": 8, "NV2": 8, "SYS": 12}),
        ("h200x8_nvswitch_ansi_nics", 8, {"NV18": 28}),
        ("geforce_x3_pcie_phb_ansi", 0, {"PHB": 3}),
        ("a10x4_pcie_sys_nics", 2, {"SYS": 6}),
        ("x2_nvlink_bridge_nv2", 0, {"NV2": 1}),
        ("x2_pcie_phb", 0, {"PHB": 1}),
        ("a100x8_nvswitch_nv12", 0, {"NV12": 28}),
        ("a40x8_nvlink_bridge_pairs_abbreviated", 0, {"NODE": 8, "NV4": 4, "SYS": 16}),
    ],
)
def test_real_topologies_are_read(shared, name, nics, pairs):
    found = real_topology(shared, name)
    assert (found.nics, Counter(found.links.values())) == (nics, pairs)


def test_a_small_topology_is_read(tmp_path):
    (tmp_path / "topo").write_text("\tGPU0\tGPU1\tCPU Affinity\nGPU0\t X \tNV4\t0-7\nGPU1\tNV4\t X \t0-7\n\nX = Self")
    found = topology_in(tmp_path / "topo")
    assert (found.gpus, found.nics, found.links) == (2, 0, {(0, 1): "NV4"})


def test_four_gpus_of_a_dgx1_are_a_fully_linked_quad_even_beside_a_busy_one(shared):
    links = real_topology(shared, "dgx1_v100_hybrid_cube_mesh_mlx5").links
    chosen = [each.index for each in topology.choose([gpu(n, busy=n == 1) for n in range(8)], links, 4)]
    assert 1 not in chosen
    assert all(map(topology.nvlinks, topology.between(chosen, links)))
    assert topology.between(chosen[:2], links) == ("NV2",)


def test_a_bridged_pair_is_preferred_to_the_first_two_visible(shared):
    links = real_topology(shared, "a40x8_nvlink_bridge_pairs_abbreviated").links
    allowed = topology.visible([gpu(n) for n in range(8)], {"CUDA_VISIBLE_DEVICES": "1,2,4,5"})
    assert [each.index for each in topology.choose(allowed, links, 2)] == [4, 5]


def test_unlike_gpus_are_never_mixed():
    gpus = [gpu(0, name="T400"), gpu(1), gpu(2), gpu(3, mig=True)]
    assert [each.index for each in topology.choose(gpus, {}, 4)] == [1, 2]


@pytest.mark.parametrize(("setting", "indices"), [("", []), ("2, 0", [2, 0]), ("1,-1,2", [1]), ("GPU-3a", [3])])
def test_cuda_visible_devices_is_honoured(setting, indices):
    found = topology.visible([gpu(n) for n in range(4)], {"CUDA_VISIBLE_DEVICES": setting})
    assert [each.index for each in found] == indices


@pytest.mark.parametrize(
    ("setting", "cause"), [("GPU-9", "matches 0"), ("MIG-1", "MIG slice"), ("0", "in its own order")]
)
def test_a_gpu_that_cannot_be_identified_is_an_error(setting, cause):
    with pytest.raises(BadInput, match=cause):
        topology.visible([gpu(0, name="T400"), gpu(1)], {"CUDA_VISIBLE_DEVICES": setting})


@pytest.mark.parametrize(
    ("kind", "pairs"), [("switch", {"NV18": 6}), ("bridge", {"NV4": 2, "SYS": 4}), ("pcie", {"PHB": 2, "SYS": 4})]
)
def test_nvml_gives_the_links_that_nvidia_smi_would_print(stub_nvml, monkeypatch, kind, pairs):
    monkeypatch.setenv("STUB_LINKS", kind)
    assert Counter(inventory().links.values()) == pairs


def test_nvml_gives_each_gpus_cores_limit_and_use(stub_nvml, monkeypatch):
    monkeypatch.setenv("STUB_BUSY", "2")
    gpus = inventory().gpus
    assert [each.busy for each in gpus] == [False, True, False, False]
    assert (gpus[3].near_cores, gpus[3].power_limit_watts) == (tuple(range(64, 128)), 700)


@pytest.mark.parametrize(("code", "is_fault"), [(9, False), (18, True)], ids=["not loaded", "version mismatch"])
def test_an_absent_driver_is_no_fault_but_a_broken_one_is(stub_nvml, monkeypatch, code, is_fault):
    monkeypatch.setenv("STUB_INIT", str(code))
    found = inventory()
    assert (found.gpus, found.fault is not None) == ((), is_fault)


def test_sensors_convert_nvmls_units_and_read_all_links(stub_nvml):
    Path(os.environ["STUB_TRAFFIC"]).write_text("1800")
    device = Sensors("GPU-stub-1")
    assert device.gauges().items() >= {"power_watts": 250.5, "sm_clock_mhz": 1410, "memory_clock_mhz": 2619}.items()
    assert device.counters()["nvlink_sent_bytes"] == 1800 * 1024


def test_an_unsupported_reading_is_missing_and_never_zero(stub_nvml, monkeypatch):
    monkeypatch.setenv("STUB_MUTE", "1")
    device = Sensors("GPU-stub-0")
    assert (device.gauges(), device.counters()) == ({}, {})
    assert inventory().gpus[0].memory_bytes is None


@pytest.mark.parametrize(("line", "quota"), [("150000 100000\n", 1.5), ("max 100000\n", None)])
def test_a_containers_quota_is_read(tmp_path, line, quota):
    (tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    (tmp_path / "sys/fs/cgroup/cpu.max").write_text(line)
    assert cores.quota(tmp_path) == quota
