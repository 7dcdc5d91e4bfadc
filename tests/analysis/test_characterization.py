import itertools
import json
import os
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from factorbench import analysis
from factorbench.analysis import findings
from factorbench.analysis.analyses.roofline import data_sheet
from factorbench.hardware.gpus import Sensors
from tests import support
from tests.support import BRIEF, command


def test_every_sensor_is_in_the_unit_that_its_name_gives(stub_nvml, monkeypatch):
    monkeypatch.setenv("STUB_REASONS", str(0x4))
    read = Sensors("GPU-stub-0").gauges()
    assert (read["pcie_sent_bytes_per_second"], read["pcie_received_bytes_per_second"]) == (2e6, 3e6)
    assert (read["gpu_utilization_percent"], read["device_memory_bytes"], read["throttled"]) == (7, 1 << 28, 1)
    monkeypatch.setenv("STUB_REASONS", str(0x1))
    assert Sensors("GPU-stub-0").gauges()["throttled"] == 0, "an idle GPU is not throttled"


def test_energy_throttling_and_strangers_reach_the_findings(stub_nvml, scripted, tmp_path, monkeypatch):
    monkeypatch.setenv("STUB_REASONS", str(0x40))
    monkeypatch.setenv("STUB_BUSY", "15")
    monkeypatch.setenv("STUB_PROCESSES", "2")
    design = "workloads: ncf\nfactors: {devices: [1, 2]}\nscaling: weak\nblocks: 2\nschedule: solo\ncontrols: off\n"
    results = findings.of_run(support.run(design + BRIEF, tmp_path / "run", scripted, {"*": {"sleep": 0.03}}), price=2)
    assert sum("throttled" in warning or "another program used" in warning for warning in results.warnings) == 2
    scaled = results.tables["scaling"]
    # The stub's counter grows by 250.5 J a second, and each scripted step takes 0.1 s.
    assert scaled.watts.tolist() == pytest.approx([250.5, 501], rel=0.2)
    assert scaled.units_per_dollar.tolist() == pytest.approx([131_072 / 0.1 * 3600 / 2] * 2, rel=0.01)
    assert int(Path(os.environ["STUB_TRAFFIC"]).read_text()) > 0


def test_telemetrys_mean_is_weighted_by_time_and_a_sliver_is_no_peak():
    readings = pd.DataFrame(
        {"trial": 1, "metric": "m", "value": [1, 4, 1, 100], "interval_seconds": [0.2, 0.1, 0.2, 0.001]}
    )
    summary = analysis.summarize_telemetry(readings).iloc[0]
    assert (summary["mean"], summary.peak) == (pytest.approx(0.9 / 0.501), 4)


def test_a_roofline_by_hand_and_no_point_above_it_without_a_cause():
    points = pd.DataFrame(
        {
            "workload": list("abc"),
            "precision": "fp32",
            "flops": [100, 10, 30],
            "bytes": [1, 10, 10],
            "seconds": [2, 2, 0.5],
        }
    )
    placed = analysis.roofline(
        points, pd.DataFrame({"precision": ["fp32"], "flops_per_second": 100, "bytes_per_second": 10})
    )
    assert (placed.of_roof.tolist(), placed.bound.tolist()) == ([0.5, 0.5, 2], ["compute", "memory", "memory"])
    assert placed.cause.notna().tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("name", "bandwidth"),
    [("NVIDIA A100 80GB PCIe", 1935), ("Tesla V100-SXM2-16GB", 900), ("NVIDIA H100 NVL", None), ("NVIDIA GH200", None)],
)
def test_a_data_sheet_is_given_only_for_the_very_model(name, bandwidth):
    teraflops, gigabytes_per_second = data_sheet(name)
    assert (gigabytes_per_second if teraflops else None) == bandwidth


@pytest.mark.parametrize(("noise", "stable"), [(0.01, True), (20, False)])
def test_planted_clusters_are_found_and_noise_shows_as_instability(noise, stable):
    centres = {
        f"{group}{at}": np.add(centre, at / 10)
        for group, centre in zip("abc", [(0, 0), (10, 0), (0, 10)], strict=True)
        for at in range(3)
    }
    draws = np.random.default_rng(0)
    rows = [
        (name, *(centre + draws.normal(0, noise, 2)) * (1, 1e9), 5)
        for name, centre in centres.items()
        for _ in range(4)
    ]
    space = analysis.workload_space(pd.DataFrame(rows, columns=["workload", "x", "y", "flat"]), ["x", "y", "flat"], k=3)
    assert (space["members"].same_cluster.min() == 1) == stable
    if stable:
        assert (space["subset"].workloads[0], space["subset"].coverage[0] > 0.99) == ("a1, b1, c1", True)
        # Two standardised metrics with correlation r have components of (1 ± r) / 2, and here r is −0.5.
        assert space["variance"].share.tolist() == pytest.approx([0.75, 0.25], abs=0.01)


def test_amdahls_law_gives_back_its_serial_fraction():
    rows = [("w", n, block, (block + 1) * (0.1 + 0.9 / n)) for n in (8, 1, 2) for block in range(3)]
    scaled = analysis.scaling(pd.DataFrame(rows, columns=["workload", "devices", "block", "seconds"]), block="block")
    assert scaled.serial_fraction[1:].tolist() == pytest.approx([0.1, 0.1])
    assert scaled.efficiency.tolist() == pytest.approx([1, 1 / 1.1, 1 / 1.7])


def brute_force(times, devices):
    best = np.inf
    for counts in itertools.product(*times):
        for order in itertools.permutations(range(len(times))):
            free = [0.0] * devices
            for job in order:
                free.sort()
                free[: counts[job]] = [free[counts[job] - 1] + times[job][counts[job]]] * counts[job]
            best = min(best, max(free))
    return best


def job_table(jobs, counts, seed):
    draws = random.Random(seed)
    times = [
        {n: size / n ** draws.uniform(0.3, 1) for n in counts} for size in (draws.uniform(10, 100) for _ in range(jobs))
    ]
    return times, pd.DataFrame(
        [(f"j{at}", *option) for at, job_times in enumerate(times) for option in job_times.items()],
        columns=["job", "devices", "seconds"],
    )


@pytest.mark.parametrize("seed", range(12))
def test_the_schedule_equals_brute_force_and_no_device_is_used_twice(seed):
    devices = 3 + seed % 2
    times, table = job_table(4, (1, 2, devices), seed)
    tables = analysis.schedule(table, devices)
    assert (tables["summary"].makespan_seconds[0], tables["summary"].optimal[0]) == (
        pytest.approx(brute_force(times, devices)),
        True,
    )
    for a, b in itertools.combinations(tables["jobs"].itertuples(), 2):
        assert a.end <= b.start or b.end <= a.start or not set(a.on) & set(b.on)


def test_past_its_time_limit_it_gives_its_best_with_the_gap():
    summary = analysis.schedule(job_table(60, range(1, 9), 0)[1], 8, limit_seconds=0.01)["summary"].iloc[0]
    assert (summary.optimal, 0 < summary.gap < 1, summary.makespan_seconds <= summary.sequential_seconds + 1e-6) == (
        False,
        True,
        True,
    )


def test_the_schedule_command(tmp_path):
    (tmp_path / "jobs.csv").write_text("Job;Devices;Seconds\na;1;10\na;2;8,5\nb;1;9\nb;2;7\nb;4;1\n")
    printed = command(
        "schedule", tmp_path / "jobs.csv", "--devices", 2, "--json", "--chart", tmp_path / "gantt.png"
    ).json
    assert (printed["makespan_seconds"], printed["sequential_seconds"], printed["optimal"]) == (10, 15.5, True)
    assert {(job["job"], job["devices"], job["start"], job["end"]) for job in printed["jobs"]} == {
        ("a", 1, 0, 10),
        ("b", 1, 0, 9),
    }
    assert (tmp_path / "gantt.pdf").exists()
    (tmp_path / "jobs.csv").write_text("job,devices,seconds\na,4,10\n")
    assert "needs 4 devices or more" in command("schedule", tmp_path / "jobs.csv", "--devices", 2).err


@pytest.mark.framework
def test_a_profiled_run_gives_every_analysis(tmp_path):
    design = (
        "workloads: [ncf, transformer, gemm]\nfactors: {interconnect: [shm, socket], devices: [1, 2]}\nscaling: weak\n"
    )
    design += "fixed: {size: tiny}\nprofile: on\nplatform: cpu\nblocks: 2\ncontrols: off\n"
    done = support.run(design + BRIEF, tmp_path)
    assert done.trials.included.all()
    printed = command("effects", tmp_path, "--json").json
    assert {row["workload"]: row["product_flops"] for row in printed["roofline"]}["gemm"] == 2 * 512 * 16 * 512
    assert all(sum(row["bucket_bytes"]) == row["gradient_bytes"] for row in printed["mechanism"])
    assert (len(printed["prediction"]), "GPU use" in printed["space_subset"][0]["missing_metrics"]) == (2, True)
    assert json.loads(command("schedule", tmp_path, "--devices", 2, "--json").out)["saving_low"] is not None
    assert command("report", tmp_path).status == 0
    assert {path.stem for path in tmp_path.glob("report/figures/*.pdf")} >= {
        "roofline",
        "space_subset",
        "scaling",
        "schedule",
    }
