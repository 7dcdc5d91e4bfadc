"""nccl-tests' tables with more columns, interrupted rows or several collectives."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from factorbench.links import choosing
from factorbench.readers import detect
from tests.support import column


def table(name="all_reduce", ranks=2, busbw=10.0, more_header="", more_cells=""):
    """Return nccl-tests' output, with three rows whose bus bandwidths end at `busbw`."""
    lines = [f"# Collective test starting: {name}_perf"] if name else []
    lines += [f"#  Rank {rank:2} Group 0 Pid 7 on a device {rank} [0x10] A100" for rank in range(ranks)]
    lines += [f"#  size  count  type  redop  root  time  algbw  busbw  #wrong  time  algbw  busbw  #wrong{more_header}"]
    for size, rate in ((2**20, busbw / 4), (2**24, busbw / 2), (2**28, busbw)):
        algbw = rate / (2 * (ranks - 1) / ranks)
        half = f"  {size / algbw / 1e3:7.1f}  {algbw:6.2f}  {rate:6.2f}       0"
        lines.append(f"{size:12}  {size // 4:12}     float     sum      -1|{half}|{half}{more_cells}")
    return "\n".join([*lines, f"# Avg bus bandwidth    : {busbw / 2}", ""])


def whole(text):
    return text.replace("|", "")


DEBUG = [
    "",
    "{host}:41:41 [0] NCCL INFO 1024 Bytes -> Algo 1 proto 2 time 27.50 3.25\n",
    "\n{host}:4:4 [0] NCCL WARN x\n",
]


@given(st.lists(st.sampled_from(DEBUG), min_size=6, max_size=6), st.sampled_from(["node-a", "3f2a9c", "10-0-0-7"]))
def test_debug_lines_between_the_pieces_of_rows_change_nothing(tmp_path_factory, interruptions, host):
    path, text = tmp_path_factory.getbasetemp() / "interrupted", table()
    path.write_text(whole(text))
    clean = detect.read_path(path).tables["collectives"]
    for interruption in interruptions:
        text = text.replace("|", interruption.format(host=host), 1)
    path.write_text(text)
    assert detect.read_path(path).tables["collectives"] == clean


@pytest.mark.parametrize("kept", range(26, 100, 7))
def test_a_row_that_is_cut_is_left_out_with_a_warning(read, kept):
    *before, last_row, closing = whole(table()).splitlines()
    reading = read("\n".join([*before, last_row[: kept + 8], closing]))
    assert (len(reading["collectives"]), reading["peak_busbw_gbps"]) == (2, 5)
    assert "1 of its nccl-tests rows are cut" in reading["warnings"]


@pytest.mark.parametrize(
    "text",
    [
        whole(table(more_header="  algo  proto  nchannels", more_cells="  RING  SIMPLE  16")),
        whole(table(more_header="  timestamp", more_cells="  2026-03-02 10:15:00")),
        whole(table()).replace("sum      -1", "           "),
        whole(table()).replace("  redop  root", "").replace("sum      -1", ""),
        whole(table()).replace("       0", "     N/A"),
        "\n".join(" ".join(line.split()) for line in whole(table()).splitlines()),
        "\n".join(
            line if "Rank" in line or ":" in line else " | ".join(["", *line.lstrip("#").split(), ""])
            for line in whole(table()).splitlines()
        ),
    ],
    ids=["rccl", "timestamp", "blank root", "no root", "unchecked", "single spaces", "Markdown"],
)
def test_the_header_decides_the_columns(read, text):
    reading = read(text)
    assert (column(reading["collectives"], "busbw_gbps"), reading["ranks"], reading["warnings"]) == (
        [2.5, 5, 10],
        2,
        "",
    )


def test_two_jobs_in_one_log_keep_their_own_tables(read):
    first, second = whole(table(busbw=10)).splitlines(), whole(table("broadcast", busbw=40)).splitlines()
    reading = read("".join(f"job-1 | {one}\njob-2 | {other}\n" for one, other in zip(first, second, strict=True)))
    tables = [(row["collective"], row["peak_busbw_gbps"], row["ranks"]) for row in reading["collective_tables"]]
    assert tables == [("all_reduce", 10, 2), ("broadcast", 40, 2)]
    assert (reading["collective"], reading["average_busbw_gbps"]) == ("broadcast", 20)


def test_a_table_is_named_by_its_command_unless_several_precede_it(read):
    text = "$ ./all_reduce_perf -g 2\n" + whole(table("")) + "next: gather_perf, scatter_perf\n" + whole(table(""))
    assert column(read(text)["collective_tables"], "collective") == ["all_reduce", None]


@pytest.mark.parametrize("listed", [[0, 1], [7], [0, 1, 6, 7]])
def test_a_shortened_list_of_ranks_gives_no_count(read, listed):
    lines = whole(table(ranks=8)).splitlines(keepends=True)
    kept = [line for line in lines if "Rank" not in line or int(line.split()[2]) in listed]
    assert (read("".join(lines))["ranks"], read("".join(kept))["ranks"]) == (8, None)


def test_a_link_takes_only_the_all_reduce_from_a_log_of_several_collectives(tmp_path):
    (tmp_path / "all.txt").write_text(whole(table("sendrecv", busbw=40) + table(busbw=10)))
    assert choosing.choose("all.txt", tmp_path).message_seconds[-1] == pytest.approx(2**28 / 10e9, rel=1e-4)


def test_times_of_launches_are_not_given_as_the_collectives_seconds(read):
    reading = read(whole(table()).replace("  time", "  cputime"))
    assert (reading["peak_busbw_gbps"], column(reading["collectives"], "seconds")) == (10, [None] * 3)
    assert "times are those of launching" in reading["warnings"]


def test_the_first_versions_of_nccl_tests_give_milliseconds(read):
    half = "  2.000  50.00  75.00  2e-07"
    header = "#  bytes  N  type  op" + "  time  algbw  busbw  res" * 2
    (row,) = read(f"{header}\n  100000000  25000000  float  sum{half}{half}\n")["collectives"]
    assert (row["seconds"], row["busbw_gbps"]) == (0.002, 75)


def test_copies_of_a_test_that_was_built_without_mpi_get_that_cause(read):
    header = "# size count type redop root" + " time algbw busbw #wrong" * 2 + "\n"
    row = "  1048576  262144  float  sum  -1" + "  52.4  20.00  0.00  0" * 2 + "\n"
    warnings = read(2 * header + 2 * row + 2 * "# Avg bus bandwidth : 0\n")["warnings"]
    assert ("single rank" in warnings, "truncated" in warnings) == (True, False)
