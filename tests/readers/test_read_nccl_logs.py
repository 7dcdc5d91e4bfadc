"""NCCL's logs with long names of networks, and with ranks that disagree."""

import pytest

from tests.support import column


@pytest.mark.parametrize(
    ("line", "via"),
    [
        (
            "Channel 00/0 : 1[1] -> 4[0] [send] via NET/NCCL RDMA Plugin v8/3(2)/GDRDMA(PCI)/Shared",
            "NET/NCCL RDMA Plugin v8/GDRDMA",
        ),
        ("Ring 00 : 3 -> 0 [receive] via NET/Socket/0", "NET/Socket"),
        ("CollNet 00/0 : 1 [send] via COLLNET/SHARP/0/GDRDMA", "COLLNET/SHARP/GDRDMA"),
    ],
)
def test_a_connection_keeps_its_networks_whole_name(read, line, via):
    assert column(read(f"a:1:1 [0] NCCL INFO {line}\n")["connections"], "via") == [via]


def test_a_networks_name_is_not_taken_from_a_line_that_another_rank_ran_into(read):
    start = "a:1:1 [0] NCCL INFO Using network "
    assert read(f"{start}AWS Libfabric{start}AWS Libfabric\n")["network"] == "AWS Libfabric"


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("NCCL version {}+cuda12.4", ("2.18.3", "2.21.5")),
        ("Using network {}", ("IB", "Socket")),
        ("NCCL_IB_DISABLE set by environment to {}.", ("0", "1")),
    ],
)
def test_ranks_that_disagree_get_a_warning_with_both_values(read, line, values):
    def log(*stated):
        return "".join(f"a:1:1 [0] NCCL INFO {line.format(value)}\n" for value in stated)

    assert ": " + ", ".join(values) in read(log(*values))["warnings"]
    assert "its ranks disagree" not in read(log(values[0], values[0]))["warnings"]
