"""Commands that print too much or print odd bytes, supervisors that are killed, and output that cannot be written."""

import json
import os
import subprocess
import sys

import psutil
import pytest

import factorbench
from factorbench.conductor.launching import command_output
from tests import support
from tests.support import DOUBLES

CPU = "platform: cpu\ncontrols: off\nblocks: 1\n"
LIMIT_BYTES = 1 << 16
CHATTER = "yes 'step 123 took 7 ms' | head -n 40000"
"""Twelve times the limit of these tests."""


def design(script, **more):
    return "workloads: " + json.dumps([{"name": "a", "command": ["sh", "-c", script], **more}]) + "\n" + CPU


def event(key, seconds):
    return f"""echo ':::MLLOG {{"key": "{key}", "time_ms": {seconds}000, "metadata": {{"status": "success"}}}}'"""


@pytest.fixture
def trial_of(tmp_path, monkeypatch):
    monkeypatch.setattr(command_output, "LIMIT_BYTES", LIMIT_BYTES)

    def run(text):
        trial = support.run(text, tmp_path / "run").trials.iloc[0]
        return trial, (tmp_path / "run/groups" / trial.trial / "output.log").read_bytes()

    return run


@pytest.mark.parametrize("endless", ["yes", "yes | tr -d '\\n'"])
def test_a_command_that_prints_without_end_keeps_a_bounded_log_that_says_so(trial_of, endless):
    # After 5 MB the supervisor gets the signal that a time-out would send, while the command still prints.
    trial, log = trial_of(design(f"echo first; {endless} | head -c 5000000; kill $PPID; {endless}"))
    assert trial.status == "failed"
    assert len(log) <= LIMIT_BYTES
    assert log.startswith(b"first\n")
    assert log.count(b"factorbench truncated the middle of this log") == 1


def test_a_log_within_the_limit_is_whole(trial_of):
    assert trial_of(design("seq 10000"))[1].split() == [b"%d" % number for number in range(1, 10001)]


def test_a_cut_log_keeps_whole_lines_from_both_ends_and_gives_the_last_match(trial_of):
    trial, log = trial_of(design(f"echo total 1 s; {CHATTER}; echo total 42 s", pattern=r"total (\d+) s"))
    assert trial.seconds == 42
    assert set(log.decode().splitlines()) == {
        "total 1 s",
        "step 123 took 7 ms",
        "[factorbench truncated the middle of this log: the command printed more than 0 MiB]",
        "total 42 s",
    }


def test_an_earlier_match_never_stands_in_for_one_that_was_cut(trial_of):
    trial, _ = trial_of(design(f"echo took 1 s; {CHATTER}; echo took 42 s; {CHATTER}", pattern=r"(\d+) [sM]\w*\b"))
    assert (trial.status, "no line after that part matches" in trial.error) == ("failed", True)


def test_mllog_events_in_the_part_that_was_cut_still_count(trial_of):
    script = "; ".join([CHATTER, event("run_start", 100), CHATTER, event("run_stop", 160), CHATTER])
    assert trial_of(design(script, measure="mllog"))[0].seconds == 60


def test_more_mllog_events_than_a_cut_log_can_keep_give_an_error(trial_of):
    many = f"for i in $(seq 500); do {event('run_start', 100)}; done"
    trial, _ = trial_of(design("; ".join([CHATTER, many, CHATTER, event("run_stop", 160)]), measure="mllog"))
    assert "too many MLLOG" in trial.error


@pytest.mark.parametrize("start", [r"\377\376", r"\376\377", r"\037\213"])
def test_output_that_begins_like_utf_16_or_gzip_is_still_text(trial_of, start):
    assert trial_of(design(f"printf '{start}'; echo took 2.5 s", pattern=r"took ([\d.]+) s"))[0].seconds == 2.5


KILLS_ITS_SUPERVISOR = """
import os, signal, subprocess, sys, time
daemon = subprocess.Popen(["/bin/sleep", "99"], start_new_session=True, env={} if sys.argv[2] == "bare" else None)
print(daemon.pid, file=open(sys.argv[1], "w"), flush=True)
inner = os.getppid()
outer = int(open(f"/proc/{inner}/stat").read().rpartition(")")[2].split()[1])
victims = [{"inner": inner, "outer": outer}[name] for name in sys.argv[3:]]
for number in (signal.SIGSTOP, signal.SIGKILL):
    for victim in victims:
        os.kill(victim, number)
time.sleep(99)
"""


@pytest.mark.parametrize("how", ["bare inner", "bare outer", "inherited inner outer"])
def test_a_daemon_does_not_outlive_a_killed_supervisor(tmp_path, how):
    (tmp_path / "kill.py").write_text(KILLS_ITS_SUPERVISOR)
    line = [sys.executable, "-S", str(tmp_path / "kill.py"), str(tmp_path / "pid"), *how.split()]
    run = support.run(
        f"workloads: {json.dumps([{'name': 'a', 'command': line}])}\n{CPU}", tmp_path / "run", writable=tmp_path
    )
    assert run.trials.error.tolist() == ["the command was ended by signal 9"]
    daemon = int((tmp_path / "pid").read_text())
    living = [process.pid for process in psutil.process_iter(["status"]) if process.info["status"] != "zombie"]
    assert daemon not in living


@pytest.mark.parametrize("edited", ["blocks: 1\n# more\n", "blocks: 2\n", "blocks: 1\nquestion: Why?\n"])
def test_the_design_stays_as_first_written_when_an_edited_one_resumes(tmp_path, edited):
    first = design("true").removesuffix("\n")
    support.run(first, tmp_path)
    support.run(first.replace("blocks: 1", edited), tmp_path)
    assert (tmp_path / "design.yaml").read_text() == first


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


def test_a_run_whose_reader_has_gone_measures_everything(tmp_path, closed_pipe):
    (tmp_path / "study.yaml").write_text(design("true"))
    line = [sys.executable, DOUBLES / "bare_run.py", "run", tmp_path / "study.yaml", "--blocks=2"]
    done = subprocess.run([*line, "--out", tmp_path / "run"], stdout=closed_pipe, stderr=closed_pipe)
    assert (done.returncode, factorbench.load(tmp_path / "run").trials.included.sum()) == (0, 2)


def test_a_full_disk_under_standard_output_is_an_error_and_a_closed_pipe_is_none(closed_pipe):
    line = [sys.executable, "-m", "factorbench", "--help"]
    with open("/dev/full", "w") as full:
        done = subprocess.run(line, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert done.stderr == "error: standard output could not be written (No space left on device); all files are kept\n"
    done = subprocess.run(line, stdout=closed_pipe, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (0, "")
