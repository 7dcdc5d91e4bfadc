"""The readers are tested on real files with known contents, and on small files that are written here."""

import gzip
import json

import pandas as pd
import pytest
from scipy import stats

import factorbench
from factorbench import analysis
from factorbench.errors import BadInput
from factorbench.readers import detect, mlperf
from tests.support import command


@pytest.fixture
def read_corpus_file(shared):
    return lambda name: command("read", shared / "corpus" / name, "--json").json


def test_a_set_of_any_size_has_students_quantile():
    sizes = range(1, 60)
    assert [mlperf._t_quantile(size) for size in sizes] == pytest.approx(stats.t.ppf(0.975, sizes), rel=1e-9)


def test_all_107_scores_match(shared, read_corpus_file):
    reading = {row["path"].partition("corpus/")[2]: row for row in read_corpus_file("mlperf")["results"]}
    expected = pd.read_csv(shared / "corpus/expected_scores.csv")
    assert len(reading) == len(expected) == 107
    for row in expected.itertuples():
        ours = reading[row.path]
        assert ours["minutes"] == pytest.approx(row.minutes, rel=1e-3), row.path
        counts = ours["benchmark"], ours["accelerators"], ours["runs"], ours["not_converged"]
        assert counts == (row.benchmark, row.accelerators, row.n_runs, row.n_not_converged), row.path
        assert ours["low"] <= ours["minutes"] <= ours["high"]
        assert ours["energy_joules"] == (pytest.approx(row.energy_joules, rel=1e-3) if row.energy_joules > 0 else None)
        if str(row.global_batch_size).isdecimal():
            assert ours["global_batch_size"] == int(row.global_batch_size), row.path


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("a40x2_nvlink_bridge", (4, None, 47.49, 47.49, 47.4509)),
        ("a40x4_cross_socket_p2p_disabled", (4, None, 1.44, 1.44, 1.40216)),
        ("a40x2_same_socket_p2p_disabled", (4, None, 4.02, 4.0, 3.85845)),
        ("dgx_a100_x4_nvlink", (4, None, 234.72, 234.74, 222.066)),
        ("dgx_a100_x4_p2p_disabled", (4, None, 5.2, 5.2, 5.19883)),
        ("a100x8_old_layout_full_sweep", (34, 8, 235.26, 235.03, 68.4048)),
        ("h100x8_half_single_size", (1, 8, 327.37, 326.68, 327.025)),
        ("h200x64_8nodes_single_size", (1, 64, 240.18, 238.74, 239.462)),
    ],
)
def test_nccl_tests(read_corpus_file, name, expected):
    reading = read_corpus_file(f"gpu_tools/nccl_tests/all_reduce_{name}.txt")
    keys = ("ranks", "peak_busbw_gbps", "peak_in_place_busbw_gbps", "average_busbw_gbps")
    assert (len(reading["collectives"]), *map(reading.get, keys)) == expected


@pytest.mark.parametrize(
    ("name", "rows", "statistic", "expected"),
    [
        ("dmon_a10_date_time_pcie.txt", 6, "max", {"sm": 13, "rxpci": 217, "txpci": 677}),
        ("query_gpu_a10x4_header_units.csv", 5, "max", {"utilization.gpu [%]": 0, "memory.total [MiB]": 23028}),
        (
            "dmon_csv_h100_sxm_2of8_nvlink_on.csv.gz",
            20096,
            "median",
            {"field_4": 686, "field_7": 99, "field_15": 6670, "field_20": 30667},
        ),
        (
            "dmon_csv_h100_sxm_2of8_nvlink_off.csv.gz",
            53383,
            "median",
            {"field_4": 398, "field_16": 19713, "field_20": 0},
        ),
        (
            "query_gpu_2080ti_noheader_resnet50_training.csv",
            47,
            "max",
            {"field_1": 87, "field_2 [%]": 99, "field_3 [MiB]": 10988},
        ),
    ],
)
@pytest.mark.slow
def test_nvidia_smi(read_corpus_file, name, rows, statistic, expected):
    reading = read_corpus_file(f"gpu_tools/nvidia_smi/{name}")
    summary = {row["column"]: row[statistic] for row in reading[f"{reading['kind']}_summary"] if not row["gpu"]}
    assert (reading[f"{reading['kind']}_rows"], {key: summary[key] for key in expected}) == (
        rows,
        pytest.approx(expected, abs=0.5),
    )


@pytest.mark.parametrize(
    ("name", "kernels", "totals"),
    [
        ("nvprof_v100s_transpose_metrics.csv", 1, (101, None, 101 * 8715520, None, None, None)),
        ("nvprof_v100s_transpose_gpu_summary.csv", 1, (101, 2.670947e-3, None, None, None, None)),
        ("ncu_sm100_fp8_gemm_sections_no_flop_counts.csv", 1, (1, 406240e-9, None, None, None, None)),
        ("ncu_bert_attention_flop_dram.csv.gz", 12, (26, 180096e-9, 2406656, 68457856, 983440, 15427)),
        ("ncu_gpt2_flash_attention_flop_dram.csv.gz", 7, (10, 77216e-9, 5809408, 16048128, 1231878, 86017)),
        ("ncu_small_ampere_sgemm_program_output_first.csv", 2, (2, 11712e-9, 768, 145424, 0, 0)),
    ],
)
def test_profilers(read_corpus_file, name, kernels, totals):
    reading = read_corpus_file(f"gpu_tools/profilers/{name}")
    keys = ("launches", "seconds", "bytes", "fp32_flops", "fp16_flops", "tensor_instructions")
    assert (len(reading["kernels"]), tuple(map(reading["kernel_totals"].get, keys))) == (
        kernels,
        tuple(total and pytest.approx(total, rel=1e-5) for total in totals),
    )


def test_kernels_go_onto_the_roofline_unless_their_tensor_work_is_uncounted(shared):
    with pytest.warns(UserWarning, match="no roofline point"):
        kernels = factorbench.read(shared / "corpus/gpu_tools/profilers/ncu_bert_attention_flop_dram.csv.gz")["kernels"]
    placed = analysis.roofline(
        kernels, pd.DataFrame({"precision": ["fp32"], "flops_per_second": 19.5e12, "bytes_per_second": 2e12})
    )
    assert (len(placed) > 0, placed.tensor_instructions.max()) == (True, 0)


@pytest.mark.parametrize(
    ("name", "counts", "microseconds"),
    [
        ("a100_2ranks_allreduce_rank0", (2, 2700, 21), (46876, 115656, 7317, 39559)),
        ("128ranks_sendrecv_sampled_rank0", (128, 1154, 10), (396199, 210320, 59216, 336983)),
    ],
)
def test_traces(read_corpus_file, name, counts, microseconds):
    reading = read_corpus_file(f"gpu_tools/kineto/{name}.json.gz")
    assert (reading["world_size"], reading["kernel_events"], reading["nccl_events"]) == counts
    keys = ("communication", "compute", "overlap", "exposed_communication")
    assert [1e6 * reading[f"{key}_seconds"] for key in keys] == pytest.approx(microseconds, abs=1)


def test_dawnbench(shared, read_corpus_file):
    for row in pd.read_csv(shared / "corpus/dawnbench/expected_times.csv").itertuples():
        reading = read_corpus_file(f"dawnbench/{row.entry}.tsv")
        assert (reading["metric"], reading["hours_to_threshold"]) == (
            row.metric,
            pytest.approx(row.first_hours_at_threshold),
        )


def test_deepbenchs_workbook_and_its_csv_agree_and_an_empty_table_is_no_zero(read_corpus_file):
    saved = pd.DataFrame(read_corpus_file("deepbench/csv/DeepBench_NV_V100.Results_FP32.csv")["problems"])
    book = pd.DataFrame(read_corpus_file("deepbench/results/train/DeepBench_NV_V100.xlsx")["problems"])
    assert saved.op.value_counts().to_dict() == {"gemm": 160, "conv": 94, "rnn": 53}
    assert (saved.problem[0], saved.seconds[0]) == ("1760 16 1760 N N", pytest.approx(0.038e-3))
    assert book[book.sheet.str.contains("FP32")].seconds.tolist() == pytest.approx(saved.seconds.tolist())


def test_a_failed_profile_is_an_error(shared):
    done = command("read", shared / "corpus/gpu_tools/profilers/ncu_no_kernels_profiled.csv")
    assert (done.status, "No kernels were profiled" in done.err) == (2, True)


def mllog(minutes, status="success"):
    stop = {"key": "run_stop", "time_ms": 60_000 * minutes, "metadata": {"status": status}}
    return f':::MLLOG {{"key": "run_start", "time_ms": 0}}\n:::MLLOG {json.dumps(stop)}\n'


TRACE = {
    "traceEvents": [
        {"cat": "kernel", "name": name, "ts": ts, "dur": 4e6} for name, ts in (("gemm", 0), ("ncclDevKernel", 3e6))
    ]
}
JOB = (
    mllog(3)
    + "\tGPU0\tGPU1\nGPU0\t X \tNV4\nGPU1\tNV4\t X \n\nh:1:1 [0] NCCL INFO Channel 00 : 0[0] -> 1[1] via SHM/direct\n"
    "# size count type redop root time algbw busbw #wrong time algbw busbw #wrong\n"
    "  1024  256  float  sum  -1  20.5  7.00  10.50  0  20.1  8.00  12.00  0\n# Avg bus bandwidth : 11.25\n"
    "# gpu  pwr  sm\n# Idx  W  %\n    0  250  99\n    0  -  777\nindex, power.draw [W]\n0, 71.5 W\n"
    '"ID","Kernel Name","dram__bytes.sum","gpu__time_duration.sum"\n"","","Kbyte","usecond"\n"0","add","1,500","2"\n'
    f"{json.dumps(TRACE, indent=1)}\n"
    "epoch\thours\ttop1Accuracy\n1\t0.5\t90\n2\t1.5\t94.1\n"
)


@pytest.mark.parametrize(
    "prefix", ["", "0: ", " 12: ", "[1,0]<stdout>:", "[rank3]: ", "[default0]:", "node07: ", "2025-01-02T03:04:05.6Z "]
)
@pytest.mark.parametrize("save", [str.encode, lambda text: gzip.compress(text.replace("\n", "\r\n").encode())])
def test_every_kind_is_found_inside_a_jobs_log_behind_any_prefix(tmp_path, prefix, save):
    (tmp_path / "job.out").write_bytes(save("".join(prefix + line for line in JOB.splitlines(keepends=True))))
    reading = command("read", tmp_path / "job.out", "--json").json
    assert (reading["results"][0]["minutes"], reading["transports"], reading["peak_busbw_gbps"], reading["pairs"]) == (
        3,
        ["shm"],
        10.5,
        {"NV4": 1},
    )
    assert reading["dmon_samples"] == [{"gpu": 0, "pwr": 250, "sm": 99}, {"gpu": 0, "pwr": None, "sm": None}]
    assert reading["query_gpu_samples"] == [{"index": 0, "power.draw [W]": 71.5}]
    assert (reading["kernel_totals"]["bytes"], reading["hours_to_threshold"]) == (1.5e6, 1.5)
    assert reading["exposed_communication_seconds"] == 3


def test_a_trace_is_read_from_between_another_ranks_lines(tmp_path):
    lines = json.dumps(TRACE, indent=1).splitlines()
    (tmp_path / "job.out").write_text("".join(f"1: {line}\n0: step done\nsrun: waiting\n" for line in lines))
    assert detect.read_path(tmp_path / "job.out").values["exposed_communication_seconds"] == 3


@pytest.mark.parametrize("form", ["{}, {}", " {},  {} ", "{};{}", "{}\t{}", '"{}"," {}"'])
def test_a_gpu_query_is_read_however_a_spreadsheet_saved_it(tmp_path, form):
    (tmp_path / "gpu.csv").write_text(f"{form.format('power.draw [W]', 'index')}\n{form.format('71.5 W', 3)}\n")
    assert detect.read_path(tmp_path / "gpu.csv").tables["query_gpu_samples"] == [{"power.draw [W]": 71.5, "index": 3}]


def test_exposed_communication_by_hand(tmp_path):
    (tmp_path / "trace.json").write_text(json.dumps(TRACE))
    assert detect.read_path(tmp_path / "trace.json").values["exposed_communication_seconds"] == 3


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"Dear reader", "of no known kind"),
        (mllog(3)[:-30].encode(), "no whole run_stop"),
        (mllog(3).encode() + mllog(9).replace(": 0}", ": 300000}").encode(), "several runs"),
        (gzip.compress(JOB.encode())[:-20], "the file is truncated or damaged"),
        (json.dumps(TRACE)[:-20].encode(), "trace is truncated"),
        (b"# size time algbw busbw\n 1024 256 flo", "holds no whole row"),
        (b"GPU0\t X \tNV4\tNV4\nGPU1\tNV4\t X \tNV4\nGPU2\tNV4", "matrix is truncated"),
    ],
)
def test_a_truncated_empty_or_unknown_file_gets_its_name_and_the_cause(tmp_path, content, cause):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(BadInput) as raised:
        detect.read_path(tmp_path / "file")
    assert str(raised.value).startswith(f"{tmp_path}/file: ")
    assert cause in str(raised.value)


@pytest.mark.parametrize(
    ("logs", "minutes", "warnings"),
    [
        ([*map(mllog, (10, 11, 12, 16, 50))], 13, 0),
        ([*map(mllog, (10, 11, 12, 16)), mllog(1, "aborted")], 13, 0),
        ([*map(mllog, (10, 11, 12)), mllog(1, "aborted"), mllog(2, "aborted")], None, 0),
        ([*map(mllog, (10, 11, 12, 16)), ""], 11.5, 1),
    ],
)
def test_the_olympic_mean_by_hand_and_one_bad_log_stops_nothing(tmp_path, logs, minutes, warnings):
    for index, log in enumerate(logs):
        (tmp_path / f"result_{index}.txt").write_text(log)
    reading = command("read", tmp_path, "--json").json
    assert (reading["results"][0]["minutes"], len(reading["warnings"])) == (minutes, warnings)


def test_a_system_files_text_is_never_run(tmp_path):
    (tmp_path / "bench").mkdir()
    (tmp_path / "bench/result_1.txt").write_text(mllog(3))
    (tmp_path / "entry.json").write_text(json.dumps({"nodes": f"{{'a': open('{tmp_path}/ran', 'w')}}"}))
    assert (command("read", tmp_path).status, (tmp_path / "ran").exists()) == (0, False)


def test_a_kernel_without_a_duration_is_left_out_with_a_warning(tmp_path):
    (tmp_path / "trace.json").write_text(json.dumps(TRACE).replace("4000000.0", "NaN", 1))
    reading = detect.read_path(tmp_path / "trace.json")
    assert (reading.values["kernel_events"], reading.values["exposed_communication_seconds"]) == (1, 4)
    assert "1 of its kernels have no start or no duration" in reading.warnings[0]


def test_a_scores_interval_by_hand(tmp_path):
    for index, minutes in enumerate((10, 11, 12)):
        (tmp_path / f"result_{index}.txt").write_text(mllog(minutes))
    (score,) = detect.read_path(tmp_path).tables["results"]
    # The standard deviation is 1, and a table of Student's t gives 4.303 for two degrees of freedom.
    assert (score["low"], score["high"]) == pytest.approx((11 - 4.303 / 3**0.5, 11 + 4.303 / 3**0.5), abs=1e-3)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"gemm"', '"ge\tmm\x01"'),
        ('"cat"', '"args": {"ts": NaN, "dur": -Infinity, "address": 18446744073709551615}, "cat"'),
        ("}]}", "},\n]}"),
        ("}]}", "}]}\nTraining finished {["),
        ('{"traceEvents": [', 'Starting\n{"traceEvents": [7, [{}], ' + '{"ph": "M"},\n' * 100_000),
    ],
    ids=["control characters", "odd numbers", "trailing comma", "text after it", "over a megabyte"],
)
def test_a_trace_that_is_not_strict_json_is_read(tmp_path, old, new):
    (tmp_path / "trace.json").write_text(json.dumps(TRACE).replace(old, new))
    assert detect.read_path(tmp_path / "trace.json").values["exposed_communication_seconds"] == 3
