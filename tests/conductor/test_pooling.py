"""A run never pools trials of two versions of a script, or of two environments."""

import json
import sys

import pytest

from factorbench.conductor.preparing import resume
from factorbench.errors import BadInput, RunFailed
from factorbench.store.records import Software
from tests import support

FILES = {
    "a/train.py": "import model",
    "b/train.py": "from lib.layers import Block",
    "a/model.py": "",
    "b/lib/__init__.py": "",
    "b/lib/layers.py": "from . import init",
    "b/lib/init.py": "",
    "pkg/__init__.py": "",
    "pkg/__main__.py": "from pkg import core",
    "pkg/core.py": "",
    "launch": "#!/bin/sh\ncd $1\npython train.py",
    "bare": "import helper",
    "helper.py": "",
    "mine.py": "import helper\ndef build(setting): ...",
    "my runs/go.py": "",
    "big.py": "#" * (2 << 20),
    "bench": "\x7fELF\0",
    "x.yaml": "",
    "ds_config.json": "{}",
    "rows.json": "[]",
    "rows.csv": "",
    "credentials.json": "{}",
    "secrets.yaml": "",
    "model.pt": "",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    for program in ("launch", "bench"):
        (tmp_path / program).chmod(0o755)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def design(command, blocks=1):
    workload = {"name": "mine", "command": command} if isinstance(command, list) else command
    factors = {"rev": ["a", "b"]} if "{rev}" in str(command) else {}
    return json.dumps({"workloads": [workload], "factors": factors, "blocks": blocks, "platform": "cpu"})


def record(text, **inherited):
    return resume.new_record(support.planned(text), Software(factorbench="", source_sha256=""), [], inherited)


@pytest.mark.parametrize(
    ("command", "edited"),
    [
        (["{python}", "{rev}/train.py"], "b/train.py"),
        (["{python}", "{rev}/train.py"], "a/model.py"),
        (["{python}", "{rev}/train.py"], "b/lib/init.py"),
        (["{python}", "-m", "pkg"], "pkg/core.py"),
        (["{python}", "-m", "torch.distributed.run", "--nproc-per-node", "2", "bare"], "helper.py"),
        (["env", "PYTHONPATH={rev}", "python", "-m", "train"], "b/lib/layers.py"),
        (["{python}", "-c", "import helper"], "helper.py"),
        (["{python}", "bare"], "bare"),
        (["{python}", "my runs/go.py"], "my runs/go.py"),
        (["{python}", "big.py"], "big.py"),
        (["./launch", "{rev}"], "launch"),
        (["./launch", "{rev}"], "b/train.py"),
        (["./bench"], "bench"),
        (["nice", "./bench"], "bench"),
        (["{python}", "bare", "--config=x.yaml"], "x.yaml"),
        (["sh", "-c", "cd {rev} && python train.py >log"], "b/train.py"),
        ("mine.py", "helper.py"),
    ],
)
def test_an_edited_file_is_named_wherever_its_path_comes_from(project, command, edited):
    before = record(design(command))
    assert resume.differences(before, record(design(command))) == []
    with (project / edited).open("a") as file:
        file.write("\n# edited")
    assert resume.differences(before, record(design(command))) == [f"{project / edited} has changed"]


def test_a_release_is_given_scripts_and_settings_but_no_data_and_no_credentials(project):
    arguments = [
        "--deepspeed",
        "ds_config.json",
        "rows.json",
        "rows.csv",
        "credentials.json",
        "secrets.yaml",
        "model.pt",
    ]
    (workload,) = record(design(["{python}", "bare", *arguments, "--save-config", "x.yaml"])).design.workloads
    assert set(workload.sha256) == {str(project / name) for name in ("bare", "helper.py", "ds_config.json")}
    assert set(workload.unreleased_sha256) == {str(project / "rows.json")}


def test_a_run_resumes_past_what_its_command_wrote_and_not_past_an_edit(project):
    for rev in "ab":
        (project / rev / "train.py").write_text("import sys\nfor name in sys.argv[1:]: open(name, 'a').write('1')")
    command = [sys.executable, "-S", "{rev}/train.py", "rows.json", "new.json", "model.pt"]
    support.run(design(command), project / "run")
    assert support.run(design(command, blocks=2), project / "run").trials.included.sum() == 4
    (project / "b/train.py").write_text("")
    with pytest.raises(BadInput, match=r": [^;]*b/train\.py has changed$"):
        support.run(design(command, blocks=3), project / "run")


def test_a_script_that_is_edited_during_a_run_stops_it(project):
    (project / "a/train.py").write_text("open('b/train.py', 'w').write('pass')")
    with pytest.raises(RunFailed, match=r"b/train\.py changed while the run was going on"):
        support.run(design([sys.executable, "-S", "{rev}/train.py"]), project / "run", writable=project)
    assert [path.suffix for path in (project / "run/groups").iterdir()] == [".partial"]


@pytest.mark.parametrize(
    ("workload", "variable", "refused"),
    [
        (["true"], "OMP_NUM_THREADS", True),
        (["true"], "NUMEXPR_MAX_THREADS", True),
        ("ncf", "ONEDNN_MAX_CPU_ISA", True),
        ("ncf", "TORCHINDUCTOR_VEC_ISA_OK", True),
        ("ncf", "OMP_NUM_THREADS", False),
        (["true"], "CUDA_VISIBLE_DEVICES", False),
        (["true"], "TORCHINDUCTOR_CACHE_DIR", False),
        (["true"], "SLURM_JOB_ID", False),
    ],
)
def test_a_changed_variable_is_named_if_it_bears_on_speed_and_reaches_a_rank(workload, variable, refused):
    changes = resume.differences(*(record(design(workload), **{variable: value}) for value in "12"))
    assert changes == ([f"the variable {variable} was 1 and is 2"] if refused else [])


def test_a_run_is_refused_under_another_thread_count(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    support.run(design(["true"]), tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    with pytest.raises(BadInput, match="OMP_NUM_THREADS was absent and is 2"):
        support.run(design(["true"], blocks=2), tmp_path)
