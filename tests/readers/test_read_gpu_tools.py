"""The topologies and samples of nvidia-smi, rocm-smi and amd-smi, from several GPUs and hosts."""

import pytest

from tests.support import column, means


def test_amd_smis_topology(read):
    def matrix(title, itself, other):
        ids = ["0000:0c:00.0", "0000:22:00.0", "0000:38:00.0"]
        rows = [f"{row} " + "  ".join(itself if row == each else other for each in ids) for row in ids]
        return "\n".join([f"{title}:", "   " + " ".join(ids), *rows, ""])

    reading = read(matrix("HOPS TABLE", "0", "1") + matrix("LINK TYPE TABLE", "SELF", "XGMI"))
    assert (reading["gpus"], reading["pairs"], reading["warnings"]) == (3, {"XGMI": 3}, "")


def test_several_topologies_are_all_listed(read):
    reading = read("".join(f"\tGPU0\tGPU1\nGPU0\t X \t{link}\nGPU1\t{link}\t X \n" for link in ("NV4", "SYS")))
    assert column(reading["topologies"], "pairs") == [{"NV4": 1}, {"SYS": 1}]
    assert "2 topology matrices, which differ" in reading["warnings"]


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("uuid", ("GPU-aa", "GPU-bb")),
        ("serial", ("0324", "0325")),
        ("name", ("NVIDIA A10", "Tesla T4")),
        ("machine", ("left", "right")),
        ("memory.total [MiB]", ("23028 MiB", "15360 MiB")),
        (None, ("0", "1")),
        (None, ("00000000:21:00.0", "00000000:41:00.0")),
    ],
)
def test_gpus_that_any_column_tells_apart_are_not_pooled(read, name, cells):
    header = f"{name}, pstate, utilization.gpu [%]\n" if name else ""
    rows = [
        f"{cell}, P{sample}, {load + sample} %\n"
        for sample in range(3)
        for cell, load in zip(cells, (90, 0), strict=True)
    ]
    summary = read(header + "".join(rows))["query_gpu_summary"]
    assert list(means(summary, "utilization.gpu [%]" if name else "field_3 [%]").values()) == [91, 1]


@pytest.mark.parametrize(
    ("kind", "header", "row", "name"),
    [
        ("dmon", "# gpu  sm", "    0  {}", "sm"),
        ("query_gpu", "index, utilization.gpu [%]", "0, {} %", "utilization.gpu [%]"),
        ("rocm_smi", "device,GPU use (%)", "card0,{}", "GPU use (%)"),
    ],
)
def test_the_same_index_on_two_hosts_is_two_gpus(read, kind, header, row, name):
    text = f"a: {header}\nb: {header}\na: {row.format(90)}\nb: {row.format(2)}\na: {row.format(80)}\n"
    assert sorted(means(read(text)[f"{kind}_summary"], name).values()) == [2, 85]


def test_samples_without_a_column_for_the_gpu_say_that_they_may_be_pooled(read):
    assert "may pool several" in read("power.draw [W]\n71.5 W\n")["warnings"]


@pytest.mark.parametrize(("header", "row"), [("# gpu  sm", "    0  {}"), ("index, utilization.gpu [%]", "0, {} %")])
@pytest.mark.parametrize("form", ["a$ run\n{0}\n{1}\nb$ run\n{0}\n{2}\n", "0: {0}\n0: {1}\n1: {2}\n"])
def test_samples_that_may_be_from_several_hosts_say_so(read, header, row, form):
    assert "the summary pools their GPUs" in read(form.format(header, row.format(90), row.format(2)))["warnings"]
