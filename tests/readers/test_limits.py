"""Input past a stated limit is refused with its cause, and input that only looks large is read."""

import gzip
import io
import json
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from scipy import stats

from factorbench import analysis
from factorbench.readers import json_text, mllog
from tests.support import command

DEEP = "[" * 100_000


def effects(path, *more, factors="level"):
    return command("effects", path, "--response", "seconds", "--factors", factors, "--json", *more)


def refusal(outcome):
    assert outcome.status == 2
    return outcome.err


def small_workbook():
    book = openpyxl.Workbook()
    for row in [("level", "seconds"), ("a", 1.013), (None, 1.013), ("b", 2.026), ("b", 2.026)]:
        book.active.append(row)
    book.active.merge_cells("A2:A3")
    return book


@pytest.mark.parametrize("value", [None, "a note"])
def test_a_sheet_with_a_stray_cell_in_its_far_corner_is_read(tmp_path, value):
    book = small_workbook()
    book.active["XFD1048576"].font, book.active["XFD1048576"] = openpyxl.styles.Font(bold=True), value
    book.save(tmp_path / "t.xlsx")
    (effect,) = effects(tmp_path / "t.xlsx").json["effects"]
    assert (effect["ratio"], effect["n"]) == (pytest.approx(2), 2)


def test_a_gzip_that_inflates_past_the_limit_is_refused(tmp_path):
    megabyte = gzip.compress(b"a,1.5\n" * 175_000)
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"level,seconds\n") + megabyte * 200)
    assert "more than 128 MiB" in refusal(effects(tmp_path / "t.csv.gz"))


@pytest.mark.parametrize(
    ("piece", "count", "cause"),
    [(b" " * 2**20, 129, "limit is 128 MiB"), (b"<c/>" * 10**6, 3, "limit is 2,000,000")],
    ids=["bytes", "cells"],
)
def test_a_workbook_that_inflates_past_the_limit_is_refused(tmp_path, piece, count, cause):
    small_workbook().save(stream := io.BytesIO())
    with (
        zipfile.ZipFile(stream, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("xl/worksheets/sheet2.xml", "w") as part,
    ):
        part.writelines([piece] * count)
    (tmp_path / "t.xlsx").write_bytes(stream.getvalue())
    assert cause in refusal(effects(tmp_path / "t.xlsx"))


@pytest.mark.parametrize(
    ("cause", "rows"),
    [
        ("more than 1,048,576 rows", lambda: "a,1\n" * 1_048_576),
        ("limit is 16,384", lambda: "a,1" + "," * 20_000),
        ("longer than 1 MiB", lambda: "a,1," + "x" * 2**20),
        ("20,000 levels of level, and the limit is 2,000", lambda: "".join(f"{index},1\n" for index in range(20_000))),
        ("over 50,000 values", lambda: "".join(f"{index},1\n" for index in range(50_001))),
    ],
)
def test_a_table_past_a_limit_is_refused(tmp_path, cause, rows):
    (tmp_path / "t.csv").write_text("level,seconds\n" + rows())
    assert cause in refusal(effects(tmp_path / "t.csv"))


def test_two_factors_with_too_many_comparisons_between_them_are_refused(tmp_path):
    (tmp_path / "t.csv").write_text("a,b,seconds\n" + "".join(f"{index},{index},1\n" for index in range(300)))
    assert "89,401 comparisons" in refusal(effects(tmp_path / "t.csv", factors="a,b"))


def test_a_thousand_levels_get_their_effects_and_their_anova():
    times = np.random.default_rng(0).lognormal(0, 0.05, (1000, 3))
    rows = pd.DataFrame({"level": np.repeat(range(1000), 3), "seconds": times.ravel()})
    ratios = analysis.main_effects(rows, response="seconds", factors=["level"]).ratio
    assert ratios.tolist() == pytest.approx(stats.gmean(times[1:], axis=1) / stats.gmean(times[0]))
    f = analysis.anova(rows, response="seconds", factors=["level"]).F[0]
    assert f == pytest.approx(stats.f_oneway(*np.log(times)).statistic)


def test_too_many_jobs_are_refused(tmp_path):
    (tmp_path / "jobs.csv").write_text("job,devices,seconds\n" + "".join(f"{index},1,5\n" for index in range(10_001)))
    assert "10,001 jobs, and the limit is 10,000" in refusal(command("schedule", tmp_path / "jobs.csv", "--devices", 8))


def test_json_is_read_to_a_depth_of_100_and_no_further():
    assert str(json_text.loads("[" * 100 + "]" * 100)).count("[") == 100
    for read in (json_text.loads, json_text.value_at):
        with pytest.raises(json_text.TooDeep):
            read('{"a":' * 101 + "1" + "}" * 101)


def test_diff_and_read_refuse_deep_json(tmp_path):
    (tmp_path / "a.json").write_text(DEEP)
    assert "nested more than 100 deep" in refusal(command("diff", tmp_path / "a.json", tmp_path / "a.json"))
    (tmp_path / "trace.json").write_text('{"traceEvents": [' + DEEP)
    assert "nested more than 100 deep" in refusal(command("read", tmp_path / "trace.json"))


def trace_with_args(args):
    return '{"traceEvents": [{"cat": "kernel", "name": "nccl", "ts": 0, "dur": 1, "args": ' + args + "}]}"


@pytest.mark.parametrize(("depth", "status"), [(100, 0), (101, 2)])
def test_a_traces_event_is_read_to_a_depth_of_100_and_no_further(tmp_path, depth, status):
    (tmp_path / "trace.json").write_text(trace_with_args("[" * (depth - 1) + "]" * (depth - 1)))
    assert command("read", tmp_path / "trace.json").status == status


def test_a_trace_with_an_event_past_the_size_limit_is_refused(tmp_path):
    (tmp_path / "trace.json").write_text(trace_with_args(json.dumps("x" * (20 << 20))))
    assert "larger than 16 MiB" in refusal(command("read", tmp_path / "trace.json"))


def test_deep_json_beside_a_log_costs_only_what_that_file_would_have_given(tmp_path):
    folder = tmp_path / "results/system/bert"
    folder.mkdir(parents=True)
    events = [{"key": "run_start", "time_ms": 0}, {"key": "run_stop", "time_ms": 60_000}]
    lines = [f":::MLLOG {json.dumps(event | {'metadata': {'status': 'success'}})}\n" for event in events]
    (folder / "result_0.txt").write_text("".join(lines))
    for path in (folder / "scaling.json", folder.parent / "entry.json", tmp_path / "dawn.json"):
        path.write_text(DEEP)
    reading = command("read", folder, "--json").json
    assert ([row["seconds"] for row in reading["launches"]], len(reading["warnings"])) == ([60], 2)
    assert not list(mllog.parse(f":::MLLOG {DEEP}"))
    (tmp_path / "dawn.tsv").write_text("epoch\thours\ttop1Accuracy\n1\t0.5\t95\n")
    assert command("read", tmp_path / "dawn.tsv", "--json").json["hours_to_threshold"] == 0.5
