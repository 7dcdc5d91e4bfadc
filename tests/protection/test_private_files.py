"""Under each kind of protection, a launch sees the files as they were before the run, and changes none of them."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import threading

import pytest

from factorbench.analysis import findings
from factorbench.analysis.presenting import words
from factorbench.conductor.launching import protections
from factorbench.conductor.launching.command_arm import CommandArm
from tests import support
from tests.protected import PYTHON
from tests.repositories import commit

pytestmark = pytest.mark.slow
LOOP = "import factorbench, itertools, os, time\nfor step in factorbench.steps(itertools.count()):\n"


def test_checkpoints_that_a_script_deletes_and_overwrites_are_as_they_were_and_the_result_lists_them(project):
    line = (
        "cd checkpoints; rm step90000.pt; echo new > last.pt; echo row >> log.csv; chmod 600 step100000.pt; ls; cat l*"
    )
    assert project.output(line).split("\n") == ["last.pt", "log.csv", "step100000.pt", "new", "the real log.csvrow"]
    assert words.headline(findings.of_run(project.done))[-1] == (
        "Your files are as they were. The changes to `checkpoints/last.pt`, `checkpoints/log.csv`, "
        "`checkpoints/step100000.pt`, `checkpoints/step90000.pt` were thrown away; `--writable PATH` keeps them."
    )


def test_an_interrupt_in_the_middle_of_a_save_leaves_the_checkpoint_whole(project, monkeypatch):
    def interrupt_once_saving(arm, meanwhile):
        support.until(lambda: "saving" in arm.log(0).read_text())
        raise KeyboardInterrupt

    monkeypatch.setattr(CommandArm, "wait_ready", interrupt_once_saving)
    before = project.state()
    with pytest.raises(KeyboardInterrupt):
        project.run("exec 3> checkpoints/last.pt && echo saving; sleep 99")
    assert project.state() == before


def test_no_launch_sees_what_another_wrote(project):
    line = "for f in cache ~/cache ../cache ${{TMPDIR}}/c$0; do [ -f $f ] || echo {s} > $f; cat $f; done"
    trials = project.run(line.replace("${{TMPDIR}}", "${TMPDIR:-/tmp}"), "factors: {s: [3, 6]}", blocks=2)
    assert [project.log(trial).split() for trial in trials] == [[trial.cell.levels["s"]] * 4 for trial in trials]
    assert trials[0].files.thrown_away[:2] == ["cache", "~/cache"]


def test_a_script_that_asks_before_overwriting_finds_no_folder_and_one_that_does_ask_is_told_why_it_failed(project):
    project.write("ask.py", "import os, sys\nif os.path.isdir(sys.argv[1]): input('Reuse it?')\nos.mkdir(sys.argv[1])")
    assert [trial.status for trial in project.run(f"{PYTHON} -S ask.py new", blocks=2)] == ["finished"] * 2
    assert "asked a question. Its input is closed" in project.run(f"{PYTHON} -S ask.py checkpoints")[0].error


def test_clearing_the_folder_of_runs_loses_no_result(project, monkeypatch):
    # This is where the private files lie when the temporary folder is on another disk.
    monkeypatch.setattr(protections, "_scratch_parents", lambda *_: [str(project.folder / "runs")])
    project.output("true")
    earlier = project.done
    assert (
        project.python("import os, shutil; shutil.rmtree('runs'); os.mkdir('runs'); print(os.listdir('runs'))") == "[]"
    )
    assert len(type(earlier)(earlier.path).trials) == len(project.done.trials) == 1


def test_a_folder_that_was_there_can_be_renamed_and_made_anew(project):
    code = (
        "import os, tempfile; os.rename('checkpoints', 'old'); os.mkdir('checkpoints')\n"
        "os.replace(tempfile.mkstemp()[1], 'checkpoints/a'); os.rename('old/last.pt', 'checkpoints/b')\n"
        "print(sorted(os.listdir('checkpoints')), open('checkpoints/b').read(), len(os.listdir('old')), os.getuid())"
    )
    assert project.python(code) == f"['a', 'b'] the real last.pt 3 {os.getuid()}"


def test_a_large_folder_can_be_changed_walked_and_cleared(project):
    for number in range(700):
        project.write(f"data/class{number % 2}/{number}", "")
    count = "print(sum(len(names) for *_, names in os.walk('data')))"
    assert project.python(f"import os; open('data/cache', 'w'); {count}") == "701"
    assert project.output("test -w data && mv data moved && ls moved/class0 | wc -l") == "350"
    assert project.output("cd data; exec 3< class0/0; echo new > class0/0; cat class0/0") == "new"
    assert project.output("find data/ -name '1*' -delete; ls data/class1 | wc -l") == "294"
    assert project.python(f"import os, shutil; shutil.rmtree('data'); {count}") == "0"


def test_links_lead_to_private_files_too(project):
    (project.folder / "absolute").symlink_to(project.elsewhere)
    (project.folder / "relative").symlink_to("../elsewhere/data.txt")
    assert project.output("echo 1 >> absolute/data.txt; cat relative; echo 2 > relative; cat absolute/*") == "rows1\n2"


@pytest.mark.parametrize("harm", ["echo new > $f", "rm $f", "mv $f here", "truncate -s 0 $f", "chmod 0 $f", "touch $f"])
def test_an_absolute_path_is_private_or_is_refused_by_name(project, harm):
    path = project.elsewhere / "data.txt"
    (trial,) = project.run(f"f={path}; {harm}")
    if project.is_mirror:
        assert trial.error.endswith(
            f"it may not change {path}, which lies outside its private view; --writable {path} lets every launch "
            "change the real file"
        )
    else:
        assert (trial.status, str(path) in trial.files.thrown_away) == ("finished", True)


@pytest.mark.parametrize("project", ["mirror"], indirect=True)
def test_a_refused_path_in_the_working_folder_comes_with_the_advice_to_make_it_relative(project):
    (trial,) = project.run(f"rm '{project.folder}/checkpoints/last.pt'")
    assert "as the relative path checkpoints/last.pt it would be private" in trial.error


def test_a_script_may_resolve_the_paths_that_it_writes(project):
    for number in range(700):
        project.write(f"many/{number}", "")
    project.write("large.pt", "weights" * 10_000)
    paths = "'many/0', 'many/new', 'large.pt', 'checkpoints/last.pt'"
    code = f"from pathlib import Path\nfor p in map(Path, [{paths}]): p.resolve().write_text('7'); print(p.read_text())"
    assert project.python(code).split() == ["7"] * 4


def test_a_script_may_ask_git_about_its_checkout(project):
    head = commit(project.folder, {"train.py": "", ".gitignore": "checkpoints\nruns", "settings.yaml": "a: 1"})
    assert project.output("git status --short; git describe --always --dirty --abbrev=40; git diff") == head


def test_prepared_data_sets_do_not_pile_up_in_the_real_cache(project):
    (cache := project.home / ".cache/huggingface/datasets").mkdir(parents=True)
    project.run("mkdir -p ~/.cache/huggingface/datasets/$(pwd -P | cksum | tr -d ' ')", blocks=2, harmless=False)
    assert len(list(cache.iterdir())) == (0 if project.is_mirror else 1)


def test_a_revision_writes_to_the_real_writable_folders(project):
    for version in "12":
        commit(project.folder, {"logs/.gitkeep": "", "version": version})
    line = "for folder in logs lr0.2 new.dir; do touch $folder/$(cat version); done; touch private"
    more = "factors: {revision: [HEAD~1, HEAD]}"
    project.run(line, more, writable=["logs", "lr0.2", "new.dir/"], harmless=False)
    for folder in ("logs", "lr0.2", "new.dir"):
        assert sorted(path.name for path in project.folder.glob(f"{folder}/[0-9]")) == ["1", "2"]
    assert words.headline(findings.of_run(project.done))[-1].startswith(f"Outside `{project.folder}/logs`, ")


def test_a_refusal_that_the_script_ignores_is_a_warning(project):
    project.output(f"rm {project.elsewhere}/data.txt; true")
    warned = any("was not allowed to change" in warning for warning in findings.of_run(project.done).warnings)
    assert warned == project.is_mirror


def test_writable_paths_and_only_those_are_written(project):
    line = f"echo 1 >> out/log; echo 2 > t; mv t result.csv; echo 3 > {project.elsewhere}/new; rm checkpoints/*"
    project.output(line, more=f"writable: [out, {project.elsewhere}]", writable="result.csv", harmless=False)
    written = (project.folder / "out/log", project.folder / "result.csv", project.elsewhere / "new")
    assert [path.read_text() for path in written] == ["1\n", "2\n", "3\n"]
    assert len(list((project.folder / "checkpoints").iterdir())) == 4


@pytest.mark.parametrize("cache", ["huggingface/hub", "uv"])
def test_a_download_happens_once_and_no_script_deletes_it(project, cache):
    line = f"d=~/.cache/{cache}/model; [ -f $d/weights ] || {{ mkdir -p $d; echo $$ > $d/weights; }}; cat $d/*"
    logs = [project.log(trial) for trial in project.run(line, blocks=2, harmless=False)]
    assert logs == [(project.home / ".cache" / cache / "model/weights").read_text()] * 2
    assert project.output("rm -r ~/.cache ~/.settings; ls -A ~") == ""


def test_a_data_set_of_a_terabyte_costs_nothing(project):
    with (project.folder / "data.bin").open("wb") as file:
        file.truncate(1 << 40)
    assert (
        project.python("import os; print(os.path.getsize('data.bin') >> 40, open('data.bin').read(1) == chr(0))")
        == "1 True"
    )
    assert project.run("true")[0].files.copied_bytes == 0


def test_the_copy_of_a_file_that_is_opened_for_writing_is_not_timed(project):
    (project.folder / "data.bin").write_bytes(bytes(50 << 20))
    line = f"{PYTHON} -S -c \"open('data.bin', 'r+b').write(b'x')\""
    started = []
    with pytest.MonkeyPatch.context() as patch:
        new = protections.Views.new
        patch.setattr(protections.Views, "new", lambda *given: started.append(given[1].preparations) or new(*given))
        trials = project.run(line, blocks=2)
    asked = [("copy_first", str(project.folder / "data.bin"))]
    assert started == [[], asked, asked]
    assert [(trial.status, trial.files.copied) for trial in trials] == [("finished", ["data.bin"])] * 2


@pytest.fixture
def small_disk(tmp_path, monkeypatch):
    (folder := tmp_path / "small").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", folder], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    monkeypatch.setenv(protections.SCRATCH_VARIABLE, str(folder))
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_full_disk_ends_the_launch_with_its_cause_and_another_disk_is_mentioned(project, small_disk):
    (trial,) = project.run("head -c 9000000 /dev/zero > big; sleep 100")
    assert f"what it wrote (big) filled the disk of {small_disk}" in trial.error
    (project.folder / "data.bin").write_bytes(bytes(9 << 20))
    assert "it opens data.bin for writing or moves it" in project.run("echo >> data.bin; sleep 100")[0].error
    project.output("touch new")
    assert "on another file system than the working folder" in words.headline(findings.of_run(project.done))[-1]
    assert list(small_disk.iterdir()) == []
    assert shutil.disk_usage(small_disk).free == 8 << 20


def test_a_mount_below_the_working_folder_is_read_and_protected(project, small_disk, monkeypatch):
    monkeypatch.delenv(protections.SCRATCH_VARIABLE)
    (project.folder / "data").mkdir()
    (project.folder / "large.pt").write_bytes(bytes(1 << 20))
    subprocess.run(["mount", "--bind", small_disk, project.folder / "data"], check=True)
    try:
        project.write("data/rows", "rows")
        line = "cat data/rows; rm data/rows; mv checkpoints old; echo new > large.pt; cat large.pt; ls old data | wc -l"
        assert project.output(line) == "rowsnew\n7"
    finally:
        subprocess.run(["umount", "--lazy", project.folder / "data"], check=True)


@pytest.mark.skipif(os.getuid() != 0, reason="giving files to another group needs root")
def test_files_of_a_shared_group_can_be_changed(project):
    subprocess.run(["chgrp", "-R", "4242", project.folder, project.elsewhere], check=True)
    line = "cd checkpoints; echo 1 >> log.csv; echo 2 > last.pt; echo 3 > ../../elsewhere/new; cat l* ../../e*/new"
    assert project.output(line) == "2\nthe real log.csv1\n3"


def test_sockets_and_shared_memory_work_and_leave_nothing(project, tmp_path):
    name = f"/dev/shm/test-{os.getpid()}"
    code = (
        "import mmap, os, socket; s = socket.socket(1); s.connect('../socket'); print(s.recv(9).decode())\n"
        f"file = open('{name}', 'x+b'); file.truncate(1); shared = mmap.mmap(file.fileno(), 1)\n"
        f"os.system('printf 7 1<> {name}'); print(shared[:].decode())"
    )
    with socket.socket(socket.AF_UNIX) as server:
        os.symlink(tmp_path, short := f"/tmp/test-{os.getpid()}")
        try:
            server.bind(f"{short}/socket")
            server.listen()
            threading.Thread(target=lambda: server.accept()[0].send(b"hello"), daemon=True).start()
            assert project.python(code) == "hello\n7"
        finally:
            os.unlink(short)
    assert not os.path.exists(name)


@pytest.mark.parametrize("line", ["{train} && {next}", "{train}; {next}", "({train} | cat) || {next}; {next}"])
def test_a_launch_that_is_cut_short_never_runs_what_follows(project, line):
    project.write("train.py", LOOP + " pass")
    project.output(line.format(train=f"{PYTHON} train.py", next="touch out/done"), writable="out", harmless=False)
    assert list((project.folder / "out").iterdir()) == []


SAVES_IN_THE_BACKGROUND = """
import factorbench, itertools, threading, time
def save(path):
    with open(path, "w") as file:
        time.sleep(0.2)
        file.write("whole")
try:
    for step in factorbench.steps(itertools.count()):
        for path in ("out/last.pt", "checkpoints/last.pt") if step == 3 else ():
            threading.Thread(target=save, args=[path]).start()
except SystemExit as exit:
    print(exit.code)
    raise
"""


def test_a_launch_that_is_cut_short_exits_with_a_failure_and_its_background_save_is_whole(project):
    assert project.python(SAVES_IN_THE_BACKGROUND, writable="out", harmless=False) == "143"
    assert (project.folder / "out/last.pt").read_text() == "whole"
    assert (project.folder / "checkpoints/last.pt").read_text() == "the real last.pt"


@pytest.mark.parametrize("clear", ["rm -r out", f"{PYTHON} -c 'import shutil; shutil.rmtree(\"out\")'"])
def test_a_writable_folder_stays_writable_when_a_script_makes_it_anew(project, clear):
    project.output(f"{clear} && mkdir out && echo new > out/log", writable="out", harmless=False)
    assert (project.folder / "out/log").read_text() == "new\n"


def test_a_tracker_is_offline_whatever_the_user_has_set(project, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "online")
    project.write("wandb/sdk/wandb_init.py", "def init(mode=None, dir=None, settings=None): print(mode)")
    code = "from wandb.sdk.wandb_init import init; init(mode='online')"
    assert project.output(f"echo $WANDB_MODE; {PYTHON} -c {shlex.quote(code)}") == "offline\noffline"


@pytest.mark.parametrize(
    "words_", ["--ckpt-dir checkpoints", "--output-dir=checkpoints/out --data checkpoints/last.pt"]
)
def test_a_revision_reads_untracked_files_and_changes_neither_them_nor_the_repository(project, words_):
    script = "import shutil, os; print(open('checkpoints/last.pt').read()); shutil.rmtree('checkpoints') # {}"
    for version in (1, 2):
        commit(project.folder, {"train.py": script.format(version)})
    trials = project.run(f"{PYTHON} train.py {words_}", "factors: {revision: [HEAD~1, HEAD]}")
    seen = [(project.log(trial), trial.evidence["revision"].status) for trial in trials]
    assert seen == [("the real last.pt\n", "verified")] * 2


WORKLOAD = """
import os, pathlib, torch, factorbench

def build(setting):
    here = pathlib.Path(__file__).resolve().parent
    (here / "checkpoints/last.pt").write_text("new")
    (pathlib.Path.home() / ".settings").write_text(os.environ["WANDB_MODE"])
    assert open("checkpoints/last.pt").read() in ("new", "") and os.environ["WANDB_MODE"] == "offline"
    return factorbench.Training(
        model=torch.nn.Linear(4, 1),
        batches=lambda rank: [(torch.ones(setting.batch, 4), torch.ones(setting.batch, 1))],
        loss=torch.nn.functional.mse_loss,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1),
    )
"""


@pytest.mark.framework
def test_the_ranks_of_a_workload_file_share_one_private_view(project):
    project.write("mine.py", WORKLOAD)
    (trial,) = project.run(["mine.py"], "fixed: {devices: 2}")
    assert (trial.error, trial.files.thrown_away) == (None, ["checkpoints/last.pt", "~/.settings"])


RESUMES = """
import itertools, os, sys, torch
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.AdamW(model.parameters(), fused="--fused" in sys.argv)
if os.path.exists("last.pt"):
    optimizer.load_state_dict(torch.load("last.pt"))
print(optimizer.param_groups[0]["fused"])
loader = torch.utils.data.DataLoader(torch.ones(10_000, 8), 4, num_workers=1)
for batch in 1000 * list(itertools.islice(loader, 2)):
    model(batch).sum().backward()
    optimizer.step()
    if not os.path.exists("checkpoints/done"):
        torch.save(optimizer.state_dict(), "last.pt")
        torch.save(model.state_dict(), "checkpoints/last.pt")
        os.rename("checkpoints/step90000.pt", "checkpoints/done")
"""


@pytest.mark.framework
@pytest.mark.parametrize("project", ["overlay_without_root", "mirror"], indirect=True)
def test_an_unchanged_torch_script_never_resumes_from_the_other_arm(project):
    project.write("train.py", RESUMES)
    script = {"name": "mine", "command": ["sh", "-c", f"{PYTHON} train.py {{flag}} && touch done"], "measure": "steps"}
    trials = project.run([script], f"factors: {json.dumps({'flag': ['--plain', '--fused']})}")
    seen = {trial.cell.levels["flag"]: (trial.measure, project.log(trial).split()[0]) for trial in trials}
    assert seen == {"--plain": ("step_time", "False"), "--fused": ("step_time", "True")}
