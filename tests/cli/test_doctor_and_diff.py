import dataclasses
import json
import os

import pytest
from scipy import stats

from factorbench.analysis import comparison
from factorbench.design import parse
from factorbench.hardware import snapshot
from factorbench.hardware.host import this_host
from tests import support
from tests.support import BRIEF, command

CPU, PCI = "sys/devices/system/cpu/cpu0", "sys/bus/pci/devices/0000:10:00.0"
HEALTHY = {
    "sys/kernel/iommu_groups/0/type": "identity",
    f"{CPU}/cpufreq/scaling_governor": "performance",
    f"{CPU}/cpuidle/state1/name": "C1",
    f"{CPU}/cpuidle/state2/name": "C6",
    "sys/devices/system/node/node0/cpulist": "0-63",
    "sys/devices/system/node/node1/cpulist": "64-127",
    "proc/sys/kernel/numa_balancing": "0",
    "proc/loadavg": "0.10 0.2 0.3 1/100 7",
    f"{PCI}/current_link_width": "16",
    f"{PCI}/max_link_width": "16",
    "dev/shm/.keep": "",
}


@pytest.fixture
def snap(stub_nvml, tmp_path, monkeypatch):
    def take(name, files=None, stub=None, variables=None, first_core=0, shm_blocks=1 << 20):
        for path, text in (HEALTHY | (files or {})).items():
            if text is not None:
                (tmp_path / name / path).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name / path).write_text(text + "\n")
        with monkeypatch.context() as patch:
            for key, value in ({"STUB_GPUS": "2"} | (stub or {})).items():
                patch.setenv(key, value)
            patch.setattr(os, "statvfs", lambda _: os.statvfs_result((4096, 4096, shm_blocks, *[0] * 7)))
            host = dataclasses.replace(this_host(), cores=tuple((first_core + at,) for at in range(8)))
            return snapshot.take(host, variables or {}, tmp_path / name, tmp_path / name / "home")

    return take


def compared(a, b):
    return comparison.compare(comparison.Side("a", "host", a, {}), comparison.Side("b", "host", b, {}))


@pytest.mark.parametrize(
    ("fault", "fact", "aspect", "factor"),
    [
        ({"files": {"sys/kernel/iommu_groups/0/type": "DMA-FQ"}}, "iommu", "IOMMU", None),
        ({"files": {f"{CPU}/cpufreq/scaling_governor": "powersave"}}, "cpu.governor", "CPU power settings", None),
        ({"files": {f"{CPU}/cpuidle/state2/disable": "1"}}, "cpu.c_states", "CPU power settings", None),
        ({"files": {"proc/sys/kernel/numa_balancing": "1"}}, "numa.balancing", "NUMA placement", None),
        ({"files": {f"{PCI}/current_link_width": "8"}}, "gpu0.pcie_width", "PCIe", None),
        ({"files": {"proc/loadavg": "9.5 1 1 1/100 7"}}, "load", "load", None),
        (
            {"files": {"etc/nccl.conf": "# ours\nNCCL_P2P_DISABLE = 1"}},
            "env.NCCL_P2P_DISABLE",
            "NCCL_P2P_DISABLE",
            "env.NCCL_P2P_DISABLE",
        ),
        ({"files": {"home/.nccl.conf": "NCCL_ALGO=Tree"}}, "env.NCCL_ALGO", "NCCL_ALGO", "env.NCCL_ALGO"),
        ({"variables": {"NCCL_P2P_LEVEL": "LOC"}}, "env.NCCL_P2P_LEVEL", "NCCL_P2P_LEVEL", "env.NCCL_P2P_LEVEL"),
        ({"stub": {"STUB_CAP": "400"}}, "gpu0.power_limit_watts", "power limit", None),
        ({"stub": {"STUB_LINKS_DOWN": "2"}}, "gpu0.nvlinks_up", "GPU interconnect", "interconnect"),
        ({"first_core": 64}, "gpu0.placement", "NUMA placement", "placement"),
        ({"shm_blocks": 16384}, "shm.mib", "host memory", None),
    ],
)
def test_one_planted_fault_is_found_by_doctor_and_named_alone_by_diff(snap, fault, fact, aspect, factor):
    healthy, faulty = snap("a"), snap("b", **fault)
    assert snapshot.concerns(healthy) == []
    assert {each["fact"].replace("gpu1", "gpu0") for each in snapshot.concerns(faulty)} == {fact}
    found = compared(healthy, faulty)
    assert ({each["aspect"] for each in found.differences}, found.confounded) == ({aspect}, False)
    assert (found.design and next(iter(parse.parse(found.design, "suspects.yaml").forms["cuda"].factors))) == factor


def test_unreadable_is_not_equal(snap):
    blind = {f"{CPU}/cpufreq/scaling_governor": None}
    assert "cpu.governor" in compared(snap("a", blind), snap("b", blind)).unreadable
    assert [(each["a"], each["b"]) for each in compared(snap("c"), snap("d", blind)).differences] == [
        ("performance", None)
    ]


def test_probes_say_which_part_is_slow_by_welchs_interval(tmp_path):
    rates = {"a": [10, 10.1, 9.9, 10.2], "b": [9, 9.1, 8.8, 9.05]}
    for name, copy in rates.items():
        probes = [
            {"part": "gpu0 copy, bytes/s", "launches": copy},
            {"part": "gpu0 compute, FLOP/s", "launches": [5, 5.001, 4.999]},
        ]
        (tmp_path / name).write_text(json.dumps({"snapshot_format": 1, "host": name, "facts": {}, "probes": probes}))
    copy, compute = command("diff", tmp_path / "a", tmp_path / "b", "--json").json["gaps"]
    welch = stats.ttest_ind(*(stats.boxcox(each, 0) for each in rates.values()), equal_var=False).confidence_interval()
    assert (copy["verdict"], compute["verdict"]) == ("slower", "equivalent")
    assert stats.boxcox([copy["low"], copy["high"]], 0) == pytest.approx(welch)


@pytest.mark.framework
def test_doctor_probes_this_host_and_saves_what_diff_reads(tmp_path, monkeypatch):
    monkeypatch.setattr("factorbench.conductor.preparing.preflight.PROBE_LAUNCHES", 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("NCCL_SECRET", "hunter2")
    assert "cpu all-reduce" in command("doctor", "--probe", "--out", tmp_path / "here.json").out
    assert "hunter2" not in (tmp_path / "here.json").read_text()
    assert command("doctor", "--out", tmp_path / "here.json").status == 2
    assert [gap["ratio"] for gap in command("diff", *[tmp_path / "here.json"] * 2, "--json").json["gaps"]] == [1] * 4


def test_two_runs_that_differ_in_two_things_are_confounded(scripted, tmp_path):
    design = "workloads: ncf\nplatform: cpu\nblocks: 2\n" + BRIEF
    support.run(design + "fixed: {devices: 2}", tmp_path / "a", scripted)
    support.run(design + "fixed: {devices: 2, precision: bf16, batch: 1024}", tmp_path / "b", scripted)
    found = command("diff", tmp_path / "a", tmp_path / "b", "--json").json
    assert (found["gaps"][0]["ratio"], found["confounded"]) == (pytest.approx(2, rel=0.01), True)


def dell(shared, *names):
    return command(
        "diff", *(shared / "corpus/mlperf/training_results_v1.1/Dell/results" / name for name in names), "--json"
    ).json


def test_the_bridge_pair_is_a_comparison_of_the_bridge_alone(shared):
    found = dell(shared, "DSS8440x8A100-PCIE-40GB-NVBridge", "DSS8440x8A100-PCIE-40GB")
    assert (found["confounded"], "GPU interconnect alone: NVLINK BRIDGE" in found["conclusion"]) == (False, True)
    assert {gap["subject"]: gap["ratio"] for gap in found["gaps"]}["resnet"] == pytest.approx(1.048, abs=0.01)


def test_an_sxm_server_against_a_pcie_one_names_all_else_that_differs(shared):
    found = dell(shared, "XE8545x4A100-SXM-80GB", "R750xax4A100-PCIE-80GB")
    assert found["confounded"]
    assert {each["aspect"] for each in found["differences"]} >= {
        "GPU",
        "power limit",
        "driver",
        "CPU",
        "batch size",
        "GPU interconnect",
    }


def test_a_results_tree_has_a_report(shared, tmp_path):
    assert command("report", shared / "corpus/mlperf/training_results_v1.1", "--out", tmp_path).status == 0
    assert {path.stem for path in tmp_path.glob("figures/*.png")} == {"scaling", "comparisons"}
