"""`effects` on what benchmark tools and experiment trackers export. The second arm always takes half as long."""

import json

import pytest

from tests.support import command

TIMES = {"old": [10.0, 10.37, 9.81], "new": [5.0, 5.185, 4.905]}


def hyperfine(times):
    results = [{"command": name, "times": [*each, 0.1], "exit_codes": [0, 0, 0, 1]} for name, each in times.items()]
    return {"results": results}


def pyperf(times):
    def runs(each):
        return [{"warmups": [[1, 99]]}, *({"values": [0.9 * time, 1.1 * time]} for time in each)]

    return {"benchmarks": [{"metadata": {"name": name}, "runs": runs(each)} for name, each in times.items()]}


def pytest_benchmark(times):
    return {"benchmarks": [{"name": name, "group": None, "stats": {"data": each}} for name, each in times.items()]}


def google_benchmark(times):
    entries = []
    for (name, each), (unit, scale) in zip(times.items(), (("ms", 1e3), ("ns", 1e9)), strict=False):
        common = {"name": name, "run_name": name, "time_unit": unit, "cpu_time": 1}
        entries += [common | {"run_type": "iteration", "real_time": scale * time} for time in each]
        entries += [
            common | {"run_type": "aggregate", "aggregate_name": kind, "real_time": 7} for kind in ("mean", "cv")
        ]
    return {"context": {}, "benchmarks": entries}


def only_effect(*arguments):
    done = command("effects", *arguments, "--json")
    (effect,) = done.json["effects"]
    return effect["ratio"], effect["n"], done.err


@pytest.mark.parametrize(
    ("tool", "one_process"), [(hyperfine, False), (pyperf, False), (pytest_benchmark, True), (google_benchmark, True)]
)
@pytest.mark.parametrize("files", [1, 2])
def test_a_benchmarks_json_needs_no_options(tmp_path, tool, one_process, files):
    documents = {"all": TIMES} if files == 1 else {name: {"step": each} for name, each in TIMES.items()}
    for name, times in documents.items():
        (tmp_path / name).write_text(json.dumps(tool(times)))
    ratio, count, warnings = only_effect(*(tmp_path / name for name in documents))
    assert (ratio, count, "not independent launches" in warnings) == (pytest.approx(0.5), 3, one_process)


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ('{"a": 1}', "JSON without results of hyperfine"),
        ('{"results": [{"command": "a"}]}', "an entry has no 'times'"),
        ('{"results": [{"command": "a", "times": ["x"]}]}', "seconds is not a number"),
        ('{"results": [{"command": "a", "times": [1], "exit_codes": [1]}]}', "no time of a benchmark that succeeded"),
        ('{"results": [{"command"', "not valid JSON"),
    ],
)
def test_json_that_cannot_be_read_gets_its_cause(tmp_path, document, cause):
    (tmp_path / "a.json").write_text(document)
    done = command("effects", tmp_path / "a.json")
    assert (done.status, cause in done.err) == (2, True)


@pytest.mark.parametrize(
    ("text", "options", "notice"),
    [
        (
            "Run ID,Duration,Status,fused\n1,1.0h,FINISHED,no\n2,1.1h,FINISHED,no\n3,2.0s,FAILED,yes\n"
            "4,30.0min,FINISHED,yes\n5,33.0min,FINISHED,yes\n",
            ["--factors", "fused"],
            "did not finish",
        ),
        (
            '"Name","State","Runtime","fused"\n"a","finished","1h 0m 2s",""\n"b","finished","1h 1m 0s",""\n'
            '"c","finished","30m 1s","true"\n"d","finished","30m 30s","true"\n"e","crashed","3s","true"\n',
            ["--factors", "fused"],
            "the level (unset)",
        ),
        (
            "Running ./bench\nname,iterations,real_time,cpu_time,time_unit,error_occurred\na,9,2,1,ms,\na,9,2.2,1,ms,\n"
            "a_mean,2,2.1,1,ms,\nb,9,1000,1,us,\nb,9,1100,1,us,\nb_BigO,,3,3,,\nc,,,,,true\n",
            [],
            "mean, median or spread",
        ),
        (",seconds\nold,2\nold,2.2\nnew,1\nnew,1.1\n", ["--factors", "Unnamed: 0", "--response", "seconds"], ""),
    ],
    ids=["MLflow", "W&B", "Google Benchmark", "a data frame's index"],
)
def test_an_exported_table(tmp_path, text, options, notice):
    (tmp_path / "runs.csv").write_text(text)
    ratio, count, warnings = only_effect(tmp_path / "runs.csv", *options)
    assert (ratio, count, notice in warnings) == (pytest.approx(0.5), 2, True)


def test_units_that_are_no_times_are_not_converted(tmp_path):
    (tmp_path / "a.csv").write_text("link,size\na,2 MB\nb,3 GB\n")
    assert "use one unit" in command("effects", tmp_path / "a.csv", "--response", "size", "--factors", "link").err


@pytest.mark.parametrize(
    ("name", "options", "ratio"),
    [
        ("google_benchmark_repetitions.csv", ["--response", "real_time", "--factors", "name"], 0.75),
        ("mlflow_runs.csv", ["--response", "Duration", "--factors", "precision"], 0.5),
        ("hyperfine.json", ["--response", "times", "--factors", "command"], 0.75),
    ],
)
def test_a_reported_file_gives_its_ratio(shared, name, options, ratio):
    assert only_effect(shared / "faults/inputs" / name, *options)[0] == pytest.approx(ratio)


@pytest.mark.parametrize(("options", "warns"), [([], True), (["--higher-is-better"], False)])
def test_a_response_that_is_named_like_a_throughput_gets_a_warning(tmp_path, options, warns):
    (tmp_path / "a.csv").write_text("link,samples_per_second\na,2\na,2.1\nb,4\nb,4.3\n")
    warnings = only_effect(tmp_path / "a.csv", "--response", "samples_per_second", "--factors", "link", *options)[2]
    assert ("add --higher-is-better" in warnings) == warns
