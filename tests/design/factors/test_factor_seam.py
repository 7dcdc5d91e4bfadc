"""A level reaches its rank by its factor's name, and is either applied or refused. `bucket` is the example."""

import json
import shutil

import pytest

from factorbench.design import factors
from factorbench.errors import BadInput
from tests import support
from tests.design.factors.test_evidence import status
from tests.store.test_formats import RUN
from tests.support import BRIEF, command, host, planned

MIB = 2**20


@pytest.mark.parametrize(
    ("typed", "level"),
    [
        ("25MB", "25MB"),
        ("25", "25MB"),
        ("25 MiB", "25MB"),
        ("512kb", "0.5MB"),
        ("1G", "1024MB"),
        ("1KB", "0.0009765625MB"),
    ],
)
def test_a_bucket_size_has_one_spelling(typed, level):
    assert factors.named("bucket").parse(typed) == level == factors.named("bucket").parse(level)


@pytest.mark.parametrize("typed", ["0", "-1MB", "big", "26214400", "25 MB/s", "nan"])
def test_a_bucket_size_that_cannot_be_meant_is_refused(typed):
    with pytest.raises(BadInput, match="from 1KB to 100GB"):
        planned(f"workloads: ncf\nfixed: {{bucket: {typed}}}")


@pytest.mark.parametrize(
    ("level", "buckets", "expected"),
    [
        ("1MB", [(1.2, 0.5), (3, 2.5), (0.1, 0.1)], "verified"),
        ("25MB", [(4.3, 2.5)], "verified"),
        # DDP's own default is a first bucket of 1 MB and then buckets of 25 MB, which is neither level.
        ("1MB", [(1.2, 0.5), (4, 2.5)], "contradicted"),
        ("25MB", [(1.2, 0.5), (4, 2.5)], "contradicted"),
        ("25MB", [], "unknown"),
    ],
)
def test_bucket_is_judged_by_ddps_own_list(level, buckets, expected):
    listed = [{"bytes": size * MIB, "largest_gradient_bytes": most * MIB, "dtype": "float32"} for size, most in buckets]
    assert status("bucket", level, rank={"readings": {"bucket": listed}}) == expected


def test_bucket_takes_two_devices_and_is_skipped_where_there_is_no_ddp():
    design = "workloads: [gpt, resnet50:tensorflow]\nfactors: {bucket: [25MB, 1MB], parallelism: [data, sharded]}"
    plan = planned(design, host(2))
    assert {(entry.cell.devices, entry.cell.levels["parallelism"]) for entry in plan.entries} == {(2, "data")}
    assert {skipped.reason for skipped in plan.skipped if skipped.levels["parallelism"] == "data"} == {
        "bucket applies to torch only"
    }


@pytest.mark.framework
@pytest.mark.framework
def test_real_ranks_make_more_buckets_at_a_smaller_size(tmp_path):
    design = "workloads: transformer\nfactors: {bucket: [25MB, 16KB]}\nfixed: {size: tiny}\ncontrols: off\nblocks: 1\n"
    done = support.run(design + BRIEF, tmp_path, platform="cpu")
    assert done.trials["evidence.bucket"].tolist() == ["verified"] * 2
    trials = json.loads(next(tmp_path.glob("groups/*/trials.json")).read_text())["trials"]
    lists = {trial["cell"]["levels"]["bucket"]: trial["ranks"][0]["readings"]["bucket"] for trial in trials}
    assert len(lists["25MB"]) == 1 < len(lists["0.015625MB"])
    assert {sum(bucket["bytes"] for bucket in buckets) for buckets in lists.values()} == set(done.trials.gradient_bytes)


@pytest.mark.framework
@pytest.mark.parametrize(
    ("framework", "workload", "levels"),
    [
        ("torch", "ncf", {"dropout": "0.5"}),
        ("torch", "ncf", {"precision": "fp4"}),
        ("torch", "ncf", {"compiler": "xla"}),
        ("torch", "gemm", {"bucket": "1MB"}),
        ("tensorflow", "resnet50", {"bucket": "1MB"}),
        ("tensorflow", "resnet50", {"compiler": "inductor"}),
    ],
)
@pytest.mark.framework
def test_a_level_that_the_backend_does_not_apply_is_an_error(tmp_path, framework, workload, levels):
    from factorbench.worker import building

    pytest.importorskip(framework)
    job = support.job(workload, framework, 1, levels=levels, scratch=str(tmp_path))
    with pytest.raises(BadInput, match=f"cannot apply {'='.join(*levels.items())} to {workload}"):
        building.import_backend(framework).start(job)


def test_every_level_of_a_cell_goes_to_the_rank_unless_the_conductor_applies_it():
    design = "workloads: gpt\nfixed: {bucket: 1MB, parallelism: data, batch: 2, nodes: 1, env.A: b}"
    (entry,) = planned(design, host(2)).entries
    left_out = entry.cell.levels.keys() - factors.levels_for_backend(entry.cell).keys()
    assert left_out == {"devices", "nodes", "batch", "placement", "env.A"}


def test_a_run_opens_without_the_workloads_that_it_names(tmp_path):
    run = shutil.copytree(RUN.parents[4] / "data/raw/characterize-cuda-001", tmp_path / "run")
    for path in (run / "run.json", *run.glob("groups/*/trials.json")):
        path.write_text(
            path.read_text().replace('"name": "ssd"', '"name": "retired"').replace('"name":"ssd"', '"name":"retired"')
        )
    assert "retired" in {cell["workload"] for cell in command("effects", run, "--json").json["cells"]}
    assert command("release", run, "--out", tmp_path / "release").status == 0
    assert command("verify", tmp_path / "release").status == 0
