"""The GPUs that a command is given, and the evidence that it trained on those."""

import pytest

from factorbench.conductor.launching import environment
from factorbench.design import warnings
from factorbench.design.factors.base import TrialReadings
from factorbench.store import migration
from factorbench.store.readings import Observed
from tests import support
from tests.support import BRIEF, ROOT, host, main_cells, planned


def planned_command(line, visible="2,3"):
    design = f"workloads: [{{name: mine, command: [sh, -c, '{line}']}}]\nfixed: {{devices: 2}}"
    return planned(design, host(4), {"CUDA_VISIBLE_DEVICES": visible})


@pytest.mark.parametrize("visible", ["2,3", "GPU-2abc,GPU-3abc"])
def test_a_command_gets_its_gpus_as_the_numbers_that_deepspeeds_launcher_needs(visible):
    (cell,) = main_cells(planned_command("deepspeed train.py", visible))
    given = environment.for_rank(cell, {"CUDA_DEVICE_ORDER": "FASTEST_FIRST"})
    assert (given["CUDA_VISIBLE_DEVICES"], given["CUDA_DEVICE_ORDER"]) == ("2,3", "PCI_BUS_ID")


@pytest.mark.parametrize(
    ("line", "option"),
    [
        ("deepspeed --num_gpus {devices} train.py", "--num_gpus"),
        ("deepspeed --master_port 1 --include=localhost:0 train.py", "--include"),
        ("accelerate launch --gpu_ids 0,1 train.py", "--gpu_ids"),
        ("CUDA_VISIBLE_DEVICES=0 python train.py", "CUDA_VISIBLE_DEVICES"),
        ("deepspeed train.py --num_gpus 2", None),
    ],
)
def test_a_command_that_would_choose_its_own_gpus_is_warned_of(line, option):
    found = [warning for warning in warnings.about(planned_command(line), {}) if "its own GPUs" in warning]
    assert [warning.partition(",")[0] for warning in found] == ([f"with {option}"] if option else [])


@pytest.mark.parametrize(
    ("opened", "rules", "expected"),
    [
        ([["3abc"], ["2abc"]], 4, "verified"),
        ([["0abc"], ["1abc"]], 4, "contradicted"),
        ([["2abc", "0abc"]], 4, "contradicted"),
        ([["2abc"], ["2abc"]], 4, "unknown"),
        ([[], []], 4, "unknown"),
        ([["cuda:0"], ["cuda:1"]], 4, "unknown"),
        ([["0abc"], ["1abc"]], 3, "verified"),
    ],
)
def test_a_commands_devices_are_judged_by_the_gpus_that_its_ranks_opened(opened, rules, expected):
    (cell,) = main_cells(planned_command("deepspeed train.py"))
    ranks = tuple(Observed(len(opened), 0, 0, gpu_uuids=uuids) for uuids in opened)
    assert migration.judge(cell, TrialReadings(ranks, steps=1, seconds=1), rules)["devices"].status == expected


LOOP_ON_ONE_GPU = """
import itertools, sys, types
import factorbench
sys.modules["torch"] = types.SimpleNamespace(cuda=types.SimpleNamespace(
    is_initialized=lambda: True, synchronize=lambda: None, device_count=lambda: 4,
    memory_reserved=lambda index: index == int(sys.argv[1]),
    get_device_properties=lambda index: types.SimpleNamespace(uuid=f"stub-{index}"),
))
for _ in factorbench.steps(itertools.count()):
    pass
"""


@pytest.mark.usefixtures("stub_nvml")
def test_a_loop_that_calls_steps_on_a_gpu_that_it_was_not_given_is_contradicted(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    (tmp_path / "loop.py").write_text(LOOP_ON_ONE_GPU)
    design = f"workloads: [{{name: mine, command: ['{{python}}', -S, {tmp_path}/loop.py, '{{takes}}']}}]\n"
    design += "factors: {takes: [0, 2]}\nblocks: 1\nsolo_blocks: 0\ncontrols: off\n" + BRIEF
    trials = support.run(design, tmp_path / "run").trials
    assert dict(zip(trials.takes.map(int), trials.included, strict=True)) == {0: False, 2: True}
    assert "GPUs that it was not given (stub-0)" in trials.excluded_because.dropna().item()
