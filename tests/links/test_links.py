"""Curves of links, and the ways in which a user names one."""

import csv
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from factorbench.links import choosing
from factorbench.links.choosing import NAMED
from factorbench.links.curve import Link

MIB = 1 << 20


def nccl_tests_output(ranks, bus_share, rows=((8, 20.0), (MIB, 120.0), (64 * MIB, 6000.0)), list_ranks=True):
    lines = [
        f"#  Rank  {rank} Group  0 Pid 7 on node device  {rank} [0x07] A100" for rank in range(ranks) if list_ranks
    ]
    lines.append("#  size  count  type  redop  root  time  algbw  busbw #wrong  time  algbw  busbw #wrong")
    for size, microseconds in rows:
        rate = size / microseconds / 1000
        half = f"{microseconds} {rate:.2f} {rate * bus_share:.2f} 0"
        lines.append(f"  {size} {size // 4} float sum -1 {half} {half}")
    return "\n".join([*lines, "# Avg bus bandwidth    : 1.0", ""])


def test_a_named_curve_gives_the_published_times_at_the_published_sizes(shared):
    with (shared / "links/allreduce.csv").open() as file:
        published = {
            (row["source"], int(row["gpus"]), int(row["message_bytes"]), float(row["time_us"]))
            for row in csv.DictReader(file)
        }
    for link in NAMED.values():
        for size in link.message_bytes:
            assert (link.source, link.devices, size, round(1e6 * link.seconds(size, link.devices), 2)) in published


def test_a_curve_is_interpolated_and_not_reduced_to_a_latency_and_a_rate():
    # Published: 198.6 µs at 32 MiB and 326.6 at 64. The latency plus bytes over the peak rate would give 212 here.
    assert NAMED["nvswitch"].seconds(48 * MIB, 8) == pytest.approx(262.6e-6)


def test_more_devices_scale_the_transfer_as_a_ring_does_and_keep_the_latency():
    link = Link("mine", "", "", 2, (8, 1000), (0.001, 0.011))
    assert [link.seconds(1000, devices) for devices in (1, 2, 4)] == pytest.approx([0, 0.011, 0.016])


def test_a_curve_of_large_messages_goes_on_at_its_bandwidth_on_both_sides():
    assert NAMED["bridge"].seconds(32 * MIB, 2) == pytest.approx(22661e-6 / 32)
    assert NAMED["bridge"].seconds(16 << 30, 2) == pytest.approx(2 * 180860e-6)


@given(st.sampled_from(list(NAMED.values())), st.integers(1, 1 << 36), st.integers(2, 4096))
def test_no_all_reduce_beats_its_links_peak_or_gets_faster_with_more_devices(link, size, devices):
    assert link.seconds(size, devices) >= 0.95 * 2 * (devices - 1) / devices * size / link.bytes_per_second
    assert link.seconds(size, devices + 1) >= link.seconds(size, devices)


@pytest.mark.parametrize(
    ("typed", "name", "bytes_per_second"),
    [
        ("100gbit", "100gbit", 12.5e9),
        ("100 Gbit/s", "100gbit", 12.5e9),
        ("100Gbps", "100gbit", 12.5e9),
        ("100gbps", "100gbit", 12.5e9),
        ("100Gb/s", "100gbit", 12.5e9),
        ("0.25gbit", "250mbit", 31.25e6),
        ("25GB/s", "25GB/s", 25e9),
        ("25 GBps", "25GB/s", 25e9),
        ("1.8TB/s", "1800GB/s", 1.8e12),
        ("1GiB/s", "1.07374GB/s", 2**30),
    ],
)
def test_a_rate_is_read_as_people_type_it(typed, name, bytes_per_second):
    link = choosing.choose(typed, Path())
    assert link.name == name
    assert link.seconds(1e9, 4) == pytest.approx(1.5e9 / bytes_per_second, rel=1e-5)


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("25gb/s", "bits or in bytes"),
        ("100G", "bits or in bytes"),
        ("0gbit", "from 1mbit"),
        ("nvlnk", "did you mean 'nvlink'"),
        ("runs/all_reduce.txt", "no such file"),
        ("", "expected a link"),
    ],
)
def test_a_link_that_cannot_be_told_is_refused_with_its_cause(typed, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        choosing.choose(typed, tmp_path)


@pytest.mark.parametrize("list_ranks", [True, False])
def test_a_users_nccl_tests_output_gives_its_own_curve_and_device_count(tmp_path, list_ranks):
    (tmp_path / "Mine.txt").write_text(nccl_tests_output(4, 1.5, list_ranks=list_ranks))
    link = choosing.choose("Mine.txt", tmp_path)
    assert (link.devices, link.seconds(MIB, 4)) == (4, pytest.approx(120e-6))
    assert "Mine.txt" in link.description


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (nccl_tests_output(4, 0.75), "not that of an all-reduce"),
        (nccl_tests_output(8, 1), "not that of an all-reduce"),
        (nccl_tests_output(1, 0), "not that of an all-reduce"),
        (nccl_tests_output(2, 1, list_ranks=False) + nccl_tests_output(8, 1.75, list_ranks=False), "keep one table"),
        (nccl_tests_output(2, 1, rows=((8, 20.0), (65536, 30.0))), "too small to show the bandwidth"),
        ("loss 0.3\n", "holds no table"),
    ],
)
def test_output_that_is_no_all_reduce_curve_is_refused(tmp_path, text, cause):
    (tmp_path / "mine.txt").write_text(text)
    with pytest.raises(ValueError, match=cause):
        choosing.choose("mine.txt", tmp_path)
