"""Nsight Compute's and nvprof's CSV, with each name of a counter and each country's numbers."""

import pytest

from factorbench.readers.reading import number
from tests.support import column


@pytest.mark.parametrize(
    ("text", "value"),
    [("1,5", 1.5), ("0,500", 0.5), ("1,500", 1500), ("1,234.5", 1234.5), ("1.234,5", 1234.5), ("1,2,3", None)],
)
def test_a_comma_marks_thousands_only_where_it_can(text, value):
    assert number(text) == value


def profile(*metrics, devices=(0,)):
    rows = [("ID", "Kernel Name", "Device", "Metric Name", "Metric Unit", "Metric Value")]
    rows += [(device, "add", device, *metric) for device in devices for metric in metrics]
    return "".join(",".join(f'"{cell}"' for cell in row) + "\n" for row in rows)


FMA = "sass_thread_inst_executed_op_ffma_pred_on"
TIME, BYTES = ("gpu__time_duration.sum", "usecond", "2"), ("dram__bytes.sum", "byte", "8,000")
CLOCK = ("smsp__cycles_elapsed.avg.per_second", "Ghz", "1.5")


@pytest.mark.parametrize(
    "metrics",
    [
        [TIME, BYTES, (f"sm__{FMA}.sum", "inst", "6,000"), (f"smsp__{FMA}.sum", "inst", "6,000")],
        [("gpc__cycles_elapsed.max", "cycle", "3,000"), CLOCK, BYTES, (f"smsp__{FMA}.sum", "Kinst", "6")],
        [
            TIME,
            CLOCK,
            ("dram__bytes.sum.per_second", "Gbyte/s", "4"),
            (f"smsp__{FMA}.sum.per_cycle_elapsed", "inst/cycle", "2"),
        ],
        [TIME, CLOCK, BYTES, (f"derived__smsp__{FMA}_x2", "inst", "4")],
        [("Duration", "us", "2,00"), ("dram__bytes.sum", "byte", "8.000"), (f"sm__{FMA}.sum", "inst", "6.000")],
    ],
    ids=["both prefixes", "cycles", "rates", "the roofline's section", "decimal commas"],
)
def test_a_counter_is_known_under_each_of_its_names(read, metrics):
    (kernel,) = read(profile(*metrics))["kernels"]
    assert (kernel["seconds"], kernel["bytes"], kernel["flops"]) == pytest.approx((2e-6, 8000, 12_000))


@pytest.mark.parametrize("has_times", [True, False])
@pytest.mark.parametrize("thousands_and_decimal", [("", "."), ",.", ("", ","), ".,", " ,", " .", "\u202f,"], ids=repr)
def test_nvprofs_numbers_are_the_same_in_every_countrys_spreadsheet(read, thousands_and_decimal, has_times):
    times = ["Type;Time(%);Time;Calls;Avg;Name", ";%;ms;;ms;", "GPU activities;43.971243;2.671;1,200;0.002226;add"]
    metrics = [
        "Device;Kernel;Invocations;Metric Name;Metric Description;Avg",
        "V100 (0);add;1,200;dram_read_bytes;Bytes read;136,549",
        "V100 (0);add;1,200;dram_write_bytes;Bytes written;2,000",
        "V100 (0);add;1,200;flop_count_sp;FLOPs;512",
    ]
    text = "\n".join(times + metrics if has_times else metrics) + "\n"
    (kernel,) = read(text.translate(str.maketrans(dict(zip(",.", thousands_and_decimal, strict=True)))))["kernels"]
    assert (kernel["launches"], kernel["bytes"], kernel["flops"]) == (1200, 1200 * 138_549, 1200 * 512)
    assert kernel["seconds"] == (pytest.approx(2.671e-3) if has_times else None)


@pytest.mark.parametrize("count", ["", "n/a", "#DIV/0!", "about 101"])
def test_nvprofs_launches_are_unknown_where_their_count_is_no_number(read, count):
    reading = read(
        f"Type,Time(%),Time,Calls,Avg,Name\n,%,ms,,ms,\nGPU activities,100.0,2.5,{count},0.025,add\n"
        "Device,Kernel,Invocations,Metric Name,Metric Description,Avg\n"
        f"V100 (0),add,{count},flop_count_sp,FLOPs,512\n"
    )
    (kernel,) = reading["kernels"]
    assert (kernel["seconds"], kernel["launches"], kernel["flops"]) == (pytest.approx(2.5e-3), None, None)
    assert "Invocations is not a number" in reading["warnings"]


@pytest.mark.parametrize(
    "sign",
    [
        ("smsp__inst_executed_pipe_tensor_op_hmma.sum", "inst", "5"),
        ("sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_active", "%", "40.00"),
    ],
)
def test_any_sign_of_tensor_cores_leaves_the_flops_unknown_until_they_are_counted(read, sign):
    metrics = [TIME, BYTES, (f"sm__{FMA}.sum", "inst", "50"), sign]
    assert read(profile(*metrics))["kernels"][0]["flops"] is None
    counted = [
        (f"sm__ops_path_tensor_src_fp16{part}.sum", "", "900") for part in ("_dst_fp32", "_dst_fp32_sparsity_off")
    ]
    assert read(profile(*metrics, *counted))["kernels"][0]["flops"] == 1000


def test_a_kernel_has_a_row_for_each_gpu(read):
    assert column(read(profile(TIME, devices=(0, 1)))["kernels"], "seconds") == [2e-6, 2e-6]


@pytest.mark.parametrize(
    ("lost", "key"), [(BYTES, "bytes"), (TIME, "seconds"), ((f"sm__{FMA}.sum", "inst", "5"), "flops")]
)
def test_a_counter_that_one_launch_lacks_is_unknown_for_its_kernel(read, lost, key):
    first = profile(TIME, BYTES, (f"sm__{FMA}.sum", "inst", "5"))
    second = first.partition("\n")[2].replace('"0","add"', '"1","add"').replace(f'"{lost[1]}","{lost[2]}"', '"","n/a"')
    (kernel,) = read(first + second)["kernels"]
    assert (kernel["launches"], [name for name in ("bytes", "seconds", "flops") if kernel[name] is None]) == (2, [key])
