"""What makes a launch cheap: forked ranks, models built on the device, and kernels kept between blocks."""

import contextlib
import gc
import json
import os
import sys
import types
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

from factorbench import frameworks, workloads
from factorbench.analysis.analyses import costs
from factorbench.conductor.launching import processes
from factorbench.conductor.launching.processes import Launcher
from factorbench.conductor.launching.scratch import CompileCaches
from factorbench.protocol import Job
from factorbench.store.reader import WARM_CACHE
from factorbench.worker import building
from tests.support import ROOT, planned

# The real forking parent, with a framework that imports nothing and a rank that prints its parent and its variables.
INTERPRETER = """#!{python}
import json, os, sys, types
sys.path.insert(0, {root!r})
from factorbench.worker import building, rank

def open_cuda():
    assert not os.environ.get("DRIVER_OPENED")

def report(job):
    print(json.dumps([os.getppid(), dict(os.environ)]), flush=True)
    os._exit(0)

building.import_backend = lambda _: types.SimpleNamespace(import_before_forking=lambda: None, open_cuda=open_cuda)
rank.main = report
(rank.forking_parent if sys.argv[-2] == "rank:forking_parent" else report)(sys.argv[-1])
"""


def launch(tmp_path, environments):
    interpreter = tmp_path / "python"
    interpreter.write_text(INTERPRETER.format(python=sys.executable, root=str(ROOT)))
    interpreter.chmod(0o755)
    launcher, reports = Launcher({"torch": str(interpreter)}, {}, 120), []
    try:
        for number, environment in enumerate(environments):
            log = tmp_path / f"{number}.log"
            processes.wait([launcher.start(Job("ncf", "torch", "cuda", 1, 1, 0), environment, log)], 120)
            reports.append(json.loads(log.read_text()))
    finally:
        launcher.close()
    return reports


def test_cuda_ranks_that_differ_in_nccls_variables_share_a_parent_and_each_get_their_own(tmp_path):
    first = {"NCCL_P2P_DISABLE": "1", "NCCL_ALGO": "ring", "CUDA_VISIBLE_DEVICES": "GPU-0,GPU-1"}
    second = {"NCCL_P2P_DISABLE": "0", "CUDA_VISIBLE_DEVICES": "GPU-0"}
    reports = launch(tmp_path, [first, second, second | {"OMP_NUM_THREADS": "2"}])
    parents = [parent for parent, _ in reports]
    assert os.getpid() != parents[0] == parents[1] != parents[2]
    for (_, seen), given in zip(reports, (first, second), strict=False):
        assert {name: value for name, value in seen.items() if name.startswith(("NCCL_", "CUDA_"))} == given


def test_ranks_start_afresh_where_a_child_of_the_parent_cannot_open_cuda(tmp_path):
    assert [parent for parent, _ in launch(tmp_path, [{"DRIVER_OPENED": "1"}] * 2)] == [os.getpid()] * 2


@pytest.mark.parametrize(
    ("design", "warm"),
    [
        ("factors: {compiler: [none, inductor]}", [False, False, False, True, True]),
        ("fixed: {compiler: inductor}", [False, True, True, True, True]),
    ],
)
def test_a_cell_compiles_from_a_cold_cache_only_as_often_as_its_compile_time_needs(design, warm):
    plan = planned(f"workloads: ncf\nblocks: 5\ncontrols: off\n{design}")
    with CompileCaches(plan.design) as caches:
        trials = [
            SimpleNamespace(cell=entry.cell, role=entry.role, block=group.block, check=False, warm_cache=False)
            for (group,) in plan.blocks()
            for entry in group.entries
        ]
        given = [(folder, trial.warm_cache) for trial in trials if (folder := caches.for_trial(trial))]
        assert [is_warm for _, is_warm in given] == warm
        assert len({folder for folder, _ in given}) == warm.count(False)
    assert not any(Path(folder).exists() for folder, _ in given)


def test_the_compile_time_comes_from_the_cold_launches_alone():
    trials = pd.DataFrame(
        {
            "workload": "ncf",
            "block": [1, 1, 2, 2, 3, 3],
            "compiler": ["none", "inductor"] * 3,
            "step_seconds": [1.0, 0.5] * 3,
            "first_steps_seconds": [2, 21, 2, 23, 2, 4],
            WARM_CACHE: [None] * 5 + [True],
        }
    )
    (row,) = costs.compilation(trials, ["compiler"]).itertuples()
    assert (row.compile_seconds, row.n) == (21, 3)


@pytest.mark.framework
@pytest.mark.parametrize("name", [name for name in workloads.NAMES if workloads.spec(name).builds_on_device])
def test_a_workload_builds_with_another_default_device_and_keeps_its_batches_on_the_host(name):
    import torch

    from factorbench.workloads.contract import Setting, Training

    with torch.device("meta"):
        built = workloads.implementation(name, "torch").build(Setting("tiny", workloads.spec(name).batch["tiny"], 1))
    if isinstance(built, Training):
        assert all(parameter.is_meta for parameter in built.model.parameters())
        assert all(torch.as_tensor(part).is_cpu for part in next(iter(built.batches(0))))
    else:
        assert built.units > 0


@pytest.mark.parametrize("imported", ["json", "no_such_module"])
def test_garbage_is_collected_again_after_a_frameworks_import(imported, monkeypatch):
    monkeypatch.setitem(frameworks.WITH_BACKEND, "other", types.SimpleNamespace(backend=imported))
    with contextlib.suppress(ModuleNotFoundError):
        building.import_backend("other")
    assert gc.isenabled()
