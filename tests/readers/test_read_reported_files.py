"""The small files of the test data, each of which is easy to misread, give their known values."""

import pytest

from tests.support import column, command, means

TIMES = ("communication_seconds", "overlap_seconds", "exposed_communication_seconds", "compute_seconds")
PEAK = ("peak_busbw_gbps", "ranks")


@pytest.mark.parametrize(
    ("name", "keys", "expected"),
    [
        ("trace_expert_parallel_kernels.json", TIMES, (0.0045, 0.001, 0.0035, 0.006)),
        ("trace_unescaped_quote.json", TIMES, (0.003, 0.001, 0.002, 0.004)),
        ("trace_jax.json", TIMES, (0.003, 0.001, 0.002, 0.004)),
        ("nccl_tests_row_split_by_info.log", ("peak_busbw_gbps", "peak_bytes"), (411.75, 1073741824)),
        ("nccl_tests_only_last_rank_pasted.txt", PEAK, (760.5, None)),
        ("nccl_tests_timestamps.log", PEAK, (604.25, 4)),
        ("nccl_tests_per_iteration.log", (*PEAK, "peak_in_place_busbw_gbps"), (604.25, 4, 603.75)),
        ("nccl_tests_indented_mpirun_tag.log", PEAK, (46.75, 2)),
        ("nccl_tests_kubectl_prefix.log", PEAK, (46.75, 2)),
        ("nccl_tests_hydra_tag_inside_rows.log", PEAK, (27.75, 2)),
        ("topo_p2p_matrix_first.txt", ("gpus", "pairs"), (2, {"PHB": 1})),
        ("rocm_smi_showtopo.txt", ("gpus", "pairs"), (3, {"PCIE": 3})),
    ],
)
def test_a_reported_file_gives_its_values(shared, name, keys, expected):
    reading = command("read", shared / "faults/inputs" / name, "--json").json
    assert [reading[key] for key in keys] == [pytest.approx(value) for value in expected]


def test_the_other_reported_files_give_their_tables(shared):
    def reported(name):
        return command("read", shared / "faults/inputs" / name, "--json").json

    spaced = reported("nccl_network_name_with_space.log")
    assert spaced["network"] == "AWS Libfabric"
    assert spaced["connections"][0] == {"via": "NET/AWS Libfabric/GDRDMA", "transport": "net", "lines": 4}
    assert reported("nccl_pxn_gdrdma.log")["connections"][0] == {"via": "NET/IB/GDRDMA", "transport": "net", "lines": 4}
    summary = reported("query_gpu_by_bus_id.csv")["query_gpu_summary"]
    assert means(summary, "utilization.gpu [%]") == {"00000000:21:00.0": 98, "00000000:41:00.0": 0}
    assert list(means(summary, "power.draw [W]").values()) == [541, 19]
    (kernel,) = reported("ncu_smsp_counters.csv")["kernels"]
    assert (kernel["seconds"], kernel["tensor_instructions"], kernel["flops"]) == (0.0025, 4_194_304, None)
    tables = reported("nccl_tests_three_collectives.log")["collective_tables"]
    assert [(row["collective"], row["peak_busbw_gbps"], row["average_busbw_gbps"]) for row in tables] == [
        ("all_reduce", 360.25, 330),
        ("alltoall", 48.25, 44),
        ("sendrecv", 16.25, 15),
    ]
    assert len(reported("nccl_tests_row_split_by_info.log")["collectives"]) == 3
    assert "1 of its events are not valid JSON" in reported("trace_unescaped_quote.json")["warnings"][0]
    assert column(reported("folder_of_result_files")["files"], "peak_busbw_gbps") == [13.75, 14.25]
