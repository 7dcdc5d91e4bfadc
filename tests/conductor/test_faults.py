"""Faults in live runs, at points of the run's progress that a seed chooses. `FAULT_SEEDS=50` tries more points."""

import contextlib
import json
import os
import random
import re
import shutil
import signal
import subprocess
import tempfile
import uuid
import warnings
from pathlib import Path

import psutil
import pytest

import factorbench
from factorbench.frameworks import TENSORFLOW
from factorbench.store import folder
from tests.doubles import preloaded
from tests.support import ROOT, command, until

pytestmark = pytest.mark.slow
TESTS = ROOT / "tests"
SEEDS = range(int(os.environ.get("FAULT_SEEDS", 2)))
# Real programs start slowly, so they take half of the seeds.
FEWER_SEEDS = SEEDS[::2]
CASES = [("scripted", seed) for seed in SEEDS] + [("command", seed) for seed in FEWER_SEEDS]
BLOCKS = 3
GROUPS = 2 * BLOCKS
# Each of a group's two arms is started, warmed up, given four turns and told to finish.
MIN_ACTIONS_IN_A_GROUP = 14
COMMON = f"controls: off\nsolo_blocks: 0\nblocks: {BLOCKS}\n"
TIMING = "timing: {rounds: 4, steps: 2, warm_up_seconds: 0, lead_in_seconds: 0}\n"
DESIGNS = {
    "scripted": "workloads: [resnet50:tensorflow, transformer:tensorflow]\nfactors: {interconnect: [p2p, host]}\n",
    "torch": "workloads: [ncf, allreduce]\nfactors: {interconnect: [shm, socket]}\nfixed: {size: tiny}\n",
    "command": f"""
workloads:
  - {{name: one, command: ["{{python}}", {TESTS}/doubles/steady_loop.py, "{{pause}}"]}}
  - {{name: two, command: ["{{python}}", {TESTS}/doubles/steady_loop.py, "{{pause}}"]}}
factors: {{pause: [0.001, 0.002]}}
""",
}


def abandoned_shared_memory():
    """Return the files in /dev/shm that no process maps. A pool in another test keeps named semaphores there."""
    mapped_inodes = set()
    for process_folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            lines = (process_folder / "maps").read_text().splitlines()
            mapped_inodes |= {int(line.split()[4]) for line in lines if " /dev/shm/" in line}
    return {entry.name for entry in os.scandir("/dev/shm") if entry.inode() not in mapped_inodes}


class Study:
    """One run folder, and the conductors that a test starts in it."""

    def __init__(self, kind, seed, home, scratch, scripted, start_process):
        self.random = random.Random(f"{kind} {seed}")
        self.out = home / "run"
        self.design = home / "study.yaml"
        self.design.write_text(DESIGNS[kind] + COMMON + TIMING)
        self.seconds_of_finished_groups = {}
        self.conductors = []
        self._scratch, self._start_process = scratch, start_process
        self._platform = "cuda" if kind == "scripted" else "cpu"
        self.environment = os.environ | {
            TENSORFLOW.interpreter_variable: scripted,
            "SCRIPT": '{"*": {"sleep": 0.005}}',
            "TMPDIR": scratch,
            # Every process that a conductor starts inherits this, and is recognised by it.
            "MARK": uuid.uuid4().hex,
        }
        self._older_shared_memory = set(os.listdir("/dev/shm"))

    def start(self, out=None, pauses=None):
        arguments = ["run", self.design, "--out", out or self.out, "--platform", self._platform]
        environment = self.environment | {"PAUSES": json.dumps(pauses or {})}
        error_file = self.design.with_name(f"errors{len(self.conductors)}.log")
        self.conductor = self._start_process("tests.doubles.pausing_run", arguments, environment, error_file)
        self.conductors.append(self.conductor)
        return self.conductor

    def processes(self):
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("MARK") == self.environment["MARK"]
        ]

    def ranks(self):
        """Return the conductor's live descendants that have started no process and do not exist to fork ranks."""
        try:
            descendants = psutil.Process(self.conductor.pid).children(recursive=True)
            parents = {process.ppid() for process in descendants}
            return [
                process
                for process in sorted(descendants, key=lambda process: process.pid)
                if process.pid not in parents
                and process.cmdline()
                and not re.search("janitor|keeper", " ".join(process.cmdline()))
                and not ("rank:forking_parent" in process.cmdline() and process.ppid() == self.conductor.pid)
            ]
        except psutil.NoSuchProcess:
            return []

    def run_to_a_random_pause(self, files=False, pauses=1):
        """Start a conductor, and return once it has paused after the first group and before the last."""
        group = self.random.randint(2, GROUPS - 2)
        actions = self.random.sample(range(2 * MIN_ACTIONS_IN_A_GROUP), pauses)
        self.start(pauses={"group": group, "actions": actions, "files": files})
        self.wait_for_pause()
        self.note_finished_groups()
        assert self.seconds_of_finished_groups

    def wait_for_pause(self):
        process = psutil.Process(self.conductor.pid)
        until(lambda: process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE), 600)
        assert self.conductor.poll() is None, self.conductor.errors_at_exit()

    def go_on(self):
        self.conductor.send_signal(signal.SIGCONT)

    def signal_a_rank(self, number):
        self.random.choice(until(self.ranks)).send_signal(number)

    def note_finished_groups(self):
        for attempt in folder.read_attempts(self.out)[0]:
            if attempt.sound == len(attempt.trials):
                self.seconds_of_finished_groups[attempt.folder.name] = [trial.seconds for trial in attempt.trials]

    def wait_for_end(self):
        """Return the conductor's standard error, once no process and no shared memory of the run is left."""
        errors = self.conductor.errors_at_exit()
        assert "Traceback" not in errors
        until(lambda: not self.processes())
        until(lambda: abandoned_shared_memory() <= self._older_shared_memory)
        return errors

    def assert_resumes_whole(self):
        """Resume the run, and check that it has each trial once and that the finished groups did not run again."""
        self.start()
        errors = self.wait_for_end()
        assert self.conductor.returncode == 0, errors
        assert [*Path(self._scratch).glob("factorbench*"), *self.out.rglob("*.partial")] == []
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*groups/.* is damaged")
            run = factorbench.load(self.out)
        counted = run.trials[run.trials.included]
        assert counted.groupby(["block", "workload", *run.factors]).size().tolist() == [1] * (2 * GROUPS)
        seconds = counted.groupby(counted.trial.str.partition("/")[0]).seconds.agg(list).to_dict()
        assert {name: seconds.get(name) for name in self.seconds_of_finished_groups} == self.seconds_of_finished_groups
        assert run.turns.groupby("trial").size()[counted.trial].tolist() == [4] * len(counted)
        assert (self.out / "design.yaml").read_text() == self.design.read_text()


@pytest.fixture(scope="module")
def start_process(stub_folder):
    # The search path for libraries is read only when an interpreter starts.
    libraries = f"{stub_folder}:{os.environ.get('LD_LIBRARY_PATH', '')}"
    with preloaded.server(cwd=ROOT, env=os.environ | {"LD_LIBRARY_PATH": libraries}) as start:
        yield start


@pytest.fixture
def new_study(tmp_path, scripted, stub_nvml, start_process):
    studies = []

    def make(kind, seed=0):
        studies.append(Study(kind, seed, tmp_path, scratch, scripted, start_process))
        return studies[-1]

    # A socket's path must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        yield make
        for study in studies:
            for process in (*study.conductors, *study.processes()):
                with contextlib.suppress(psutil.Error):
                    process.kill()


@pytest.mark.parametrize(("kind", "seed"), CASES)
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_a_killed_or_stopped_rank_costs_its_own_group_at_most(new_study, number, kind, seed):
    study = new_study(kind, seed)
    if number == signal.SIGSTOP:
        study.environment["TIME_OUT_STOPPED_RANKS"] = "1"
    study.run_to_a_random_pause()
    study.signal_a_rank(number)
    study.go_on()
    study.wait_for_end()
    study.note_finished_groups()
    # A rank that had already given its evidence costs nothing.
    assert len(study.seconds_of_finished_groups) >= GROUPS - 1
    study.assert_resumes_whole()


@pytest.mark.parametrize(("kind", "seed"), CASES)
def test_a_killed_conductor_takes_its_ranks_along(new_study, kind, seed):
    study = new_study(kind, seed)
    study.run_to_a_random_pause(files=True)
    study.conductor.kill()
    study.wait_for_end()
    study.note_finished_groups()
    assert len(study.seconds_of_finished_groups) < GROUPS
    study.assert_resumes_whole()


@pytest.mark.framework
@pytest.mark.parametrize("seed", FEWER_SEEDS)
@pytest.mark.long
def test_real_ranks_that_share_memory_leave_nothing_when_one_and_then_the_conductor_is_killed(new_study, seed):
    study = new_study("torch", seed)
    study.run_to_a_random_pause(pauses=2)
    study.signal_a_rank(signal.SIGKILL)
    study.go_on()
    study.wait_for_pause()
    study.conductor.kill()
    study.wait_for_end()
    study.note_finished_groups()
    study.assert_resumes_whole()


@pytest.fixture
def small_disk(tmp_path):
    """Yield a disk of 4 MB. It is mounted in a private namespace, and reached through the process that holds that."""
    (tmp_path / "disk").mkdir()
    if not shutil.which("unshare"):
        pytest.skip("a disk of its own needs unshare")
    line = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=4m none "$0" && echo && read _', tmp_path / "disk"]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this host forbids private mounts")
        yield Path(f"/proc/{holder.pid}/root{tmp_path}/disk")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_full_disk_ends_the_run_in_plain_words(new_study, small_disk, seed):
    study = new_study("scripted", seed)
    study.out = small_disk / "run"
    study.run_to_a_random_pause(files=True)
    with (small_disk / "filler").open("wb", buffering=0) as filler:
        filler.write(bytes(5 << 20))
        # A few pages are left, so that the disk fills in the middle of any of a group's files.
        filler.truncate(filler.tell() - 4096 * study.random.randrange(6))
    study.go_on()
    assert "No space left on device. Finished groups are kept" in study.wait_for_end()
    assert study.conductor.returncode == 1
    study.note_finished_groups()
    (small_disk / "filler").unlink()
    study.assert_resumes_whole()


@pytest.mark.parametrize("seed", FEWER_SEEDS)
def test_whichever_file_is_truncated_only_its_own_group_runs_again(new_study, seed):
    study = new_study("scripted", seed)
    study.run_to_a_random_pause(files=True)
    study.conductor.kill()
    study.wait_for_end()
    patterns = ["run.json", "run.spare.json", "design.yaml", "trials.json", "*.csv", "*.log"]
    study.random.shuffle(patterns)
    for pattern in patterns:
        study.note_finished_groups()
        groups = [study.out / "groups" / name for name in study.seconds_of_finished_groups]
        in_groups = [path for group in groups for path in sorted(group.rglob(pattern))]
        path = study.random.choice([*study.out.glob(pattern), *in_groups])
        os.truncate(path, study.random.randrange(path.stat().st_size - 1))
        if path.parent in groups:
            del study.seconds_of_finished_groups[path.parent.name]
        study.assert_resumes_whole()


def test_a_truncated_record_is_read_from_its_copy_with_a_warning(new_study):
    study = new_study("scripted")
    study.start()
    study.wait_for_end()
    os.truncate(study.out / "run.json", 100)
    outcome = command("effects", study.out, "--json")
    assert outcome.json["effects"][0]["n"] == BLOCKS
    assert "run.json is damaged" in outcome.err


@pytest.mark.parametrize(("kind", "device"), [("scripted", "on GPU 0"), ("command", "on processor")])
def test_a_second_conductor_on_the_same_devices_or_folder_is_refused(new_study, tmp_path, kind, device):
    study = new_study(kind)
    study.run_to_a_random_pause()
    first = study.conductor

    errors = study.start(tmp_path / "other").errors_at_exit()
    assert f"another factorbench is running (process {first.pid}) {device}" in errors
    assert study.conductor.returncode == 2
    assert not (tmp_path / "other").exists()
    # In another scope, a conductor is like one on another host: it shares the folder but not the devices.
    study.environment["FACTORBENCH_CLAIM_SCOPE"] = uuid.uuid4().hex
    assert "another factorbench is running in this folder" in study.start().errors_at_exit()

    study.conductor = first
    study.go_on()
    study.wait_for_end()
    study.assert_resumes_whole()
