"""Users' files and commands, and training to a target."""

import json
import os

import pytest

import factorbench
from factorbench.analysis import findings, main_effects
from factorbench.design import parse
from factorbench.errors import BadInput
from factorbench.protocol import CONTROL_VARIABLE, Finish, Observed, Turn
from factorbench.worker import own_loop
from tests import support
from tests.commands import CPU, python, with_argument
from tests.doubles import arm_clock
from tests.support import BRIEF, DOUBLES, ROOT, run, until

EXAMPLES = ROOT / "examples"
SLEEPER = DOUBLES / "sleeper.py"


def test_outside_a_run_steps_does_nothing():
    batches = [1, 2]
    assert factorbench.steps(batches) is batches


class Device:
    """Stands in for a GPU, whose queued work moves the clock at `sync`, and for a conductor that asks for two turns."""

    def __init__(self, *_):
        self.now, self.queued, self.sent = 0.0, 0.0, []
        self.requests, self.connection = [Turn(4, lead_in_steps=1), Turn(3), Finish()], self

    def connect(self, _):
        pass

    def sync(self):
        self.now, self.queued = self.now + self.queued, 0.0

    def receive(self):
        self.now += 1000
        return self.requests.pop(0)

    def send(self, message):
        self.sent.append(message)


@pytest.mark.parametrize("queued", [False, True])
def test_steps_times_its_turns_alone_across_epochs_and_queues(monkeypatch, queued):
    device = Device()
    monkeypatch.setenv(CONTROL_VARIABLE, "")
    monkeypatch.setattr(own_loop, "_marked_loop", own_loop._MarkedLoop())
    monkeypatch.setattr(own_loop, "Channel", lambda connection: connection.close() or device)
    monkeypatch.setattr(own_loop.time, "perf_counter", lambda: device.now)

    def train():
        while True:
            for _ in factorbench.steps(["ab"] * 3, sync=device.sync, units=len):
                device.queued += 1.1
                if not queued:
                    device.sync()
            device.queued += 50

    with pytest.raises(SystemExit):
        train()
    _, _, first, second, last = device.sent
    assert [first.seconds, first.lead_in_seconds, second.seconds] == pytest.approx([4.4, 1.1, 3.3])
    assert (first.units, second.units, type(last)) == (8, 6, Observed)


@pytest.mark.parametrize(
    ("mode", "measure", "unit_seconds"), [("plain", "wall_time", 5), ("queued", "step_time", 1 / 3)]
)
@pytest.mark.slow
def test_a_script_is_measured_by_its_steps_if_it_marks_them_and_else_by_the_wall(tmp_path, mode, measure, unit_seconds):
    design = f"workloads: [{{name: mine, command: ['{{python}}', {SLEEPER}, {{seconds}}, {mode}, 2]}}]\n"
    done = run(design + "factors: {seconds: [0.01, 0.02]}\n" + CPU + BRIEF.replace("rounds: 3", "rounds: 30"), tmp_path)
    assert done.trials.included.all()
    assert (done.trials.seconds_per_unit >= unit_seconds * done.trials["factor.seconds"].astype(float)).all()
    assert main_effects(done)[["factor", "measure", "evidence"]].values.tolist() == [["seconds", measure, "unknown"]]
    assert support.command("report", tmp_path).status == 0


@pytest.mark.parametrize(("higher_is_better", "ratio"), [(False, 1.1), (True, 1 / 1.1)])
def test_a_pattern_takes_the_last_match(tmp_path, higher_is_better, ratio):
    design = python("print('took 9 s; took {t} s')", pattern=r"took ([\d,.]+) s", higher_is_better=higher_is_better)
    effects = main_effects(run(design + "factors: {t: ['1,000', 1100]}\n" + CPU, tmp_path))
    assert effects.ratio[0] == pytest.approx(ratio)


def test_mllog_events_time_a_command_and_an_aborted_run_fails(tmp_path):
    lines = [
        '0: :::MLLOG {"key": "run_start", "time_ms": 1000}',
        '0: :::MLLOG {"key": "run_stop", "time_ms": 61000, "metadata": {"status": "{status}"}}',
    ]
    design = python("import sys; print(*sys.argv[1:], sep='\\n')", *lines, measure="mllog")
    trials = run(design + "factors: {status: [success, aborted]}\n" + CPU, tmp_path).trials.set_index("factor.status")
    assert trials.seconds["success"].tolist() == [60, 60]
    assert trials.error["aborted"].str.contains("missed its target").all()


def test_a_level_is_one_argument_and_no_shell_reads_it(tmp_path):
    level = "a b; $(touch x) `y` > z"
    design = python(
        "import os, sys; print(sys.argv[1:], os.environ['FACTORBENCH_NOTE'])", "{note}", "{{note}}", "${HOME}"
    )
    run(design + f"fixed: {{note: {json.dumps(level)}}}\n" + CPU, tmp_path)
    assert (tmp_path / "groups/0001-mine-1/1/output.log").read_text() == f"{[level, '{note}', '${HOME}']} {level}\n"


def test_a_commands_nccl_log_is_evidence_too(stub_nvml, tmp_path):
    code = "import os; open(os.environ['NCCL_DEBUG_FILE'], 'w').write('NCCL INFO 0[0] -> 1[1] via SHM/direct')"
    trials = run(python(code) + "factors: {interconnect: [p2p, host]}\nblocks: 1", tmp_path / "run").trials
    assert dict(zip(trials.interconnect, trials["evidence.interconnect"], strict=True)) == {
        "p2p": "contradicted",
        "host": "verified",
    }


# The child sleeps for as long as the argument says, and the test finds both processes by that argument.
ESCAPE = (
    "import subprocess, sys, time; subprocess.Popen(['sleep', sys.argv[1]], start_new_session=True); time.sleep({wait})"
)


@pytest.mark.parametrize(("wait", "status"), [(0, "finished"), (300, "failed")])
def test_a_child_in_its_own_session_ends_with_its_command(tmp_path, wait, status):
    seconds = f"300.1{os.getpid()}"
    # The command that waits is timed out once its child exists.
    with arm_clock.installed(lambda _: wait and len(with_argument(seconds)) == 2):
        done = run(python(ESCAPE, seconds) + f"fixed: {{wait: {wait}}}\nplatform: cpu\nblocks: 1", tmp_path)
    assert (done.trials.status.tolist(), with_argument(seconds)) == ([status], [])


def test_a_child_in_its_own_session_ends_with_a_killed_conductor(tmp_path):
    seconds = f"300.2{os.getpid()}"
    (tmp_path / "study.yaml").write_text(python(ESCAPE, seconds) + "fixed: {wait: 300}\n" + CPU)
    with support.started("run", tmp_path / "study.yaml", "--out", tmp_path / "run") as conductor:
        try:
            until(lambda: len(with_argument(seconds)) == 2 or conductor.poll() is not None)
            assert conductor.poll() is None, conductor.stderr.read()
        finally:
            conductor.kill()
    until(lambda: not with_argument(seconds))


def example(name, tmp_path):
    """Run one block of a design in examples/, and return its trials."""
    (tmp_path / "study.yaml").write_text((EXAMPLES / name).read_text().replace("[256, 512]", "[32]") + BRIEF)
    for script in EXAMPLES.glob("*.py"):
        (tmp_path / script.name).write_text(script.read_text())
    done = support.command(
        "run", tmp_path / "study.yaml", "--blocks", 1, "--platform", "cpu", "--out", tmp_path / "run"
    )
    assert done.status == 0, done.err
    return factorbench.load(tmp_path / "run").trials


@pytest.mark.framework
@pytest.mark.usefixtures("blank_figures")
def test_the_example_file_runs_with_evidence_and_does_not_resume_once_edited(tmp_path):
    trials = example("own.yaml", tmp_path)
    assert set(zip(trials.unit, trials.units, trials.evidence, strict=True)) == {("points", 6 * 256, "verified")}
    (tmp_path / "own_file.py").write_text((EXAMPLES / "own_file.py").read_text().replace("3e-3", "1e-3"))
    resumed = support.command("run", tmp_path / "study.yaml", "--platform", "cpu", "--out", tmp_path / "run")
    assert "holds another run" in resumed.err


@pytest.mark.framework
@pytest.mark.usefixtures("blank_figures")
def test_the_torchrun_and_jax_examples_take_turns(tmp_path):
    trials = example("commands.yaml", tmp_path).set_index("workload")
    assert trials.units.to_dict() == {"ddp": 2 * 6 * 128, "jax": 6 * 128}
    assert set(zip(trials.measure, trials.schedule, strict=True)) == {("step_time", "turns")}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (python("", "{widht}") + "factors: {width: [1, 2]}", "unknown placeholder 'widht'; did you mean 'width'?"),
        (python("", "|", "tee"), "a command does not run in a shell"),
        (python("", pattern="took .* s"), "exactly one group"),
        ("workloads: [{name: x, command: [no-such-program]}]", "'no-such-program' is not found"),
        ("workloads: absent.py", "absent.py: No such file"),
        (f"workloads: {EXAMPLES}/jax_script.py", "defines no `build(setting)`"),
        ("workloads: ncf\nmeasure: quality", "give ncf `data: PATH`"),
        ("workloads: gemm\nmeasure: quality", "gemm has no quality target"),
        ("workloads: resnet18\nmeasure: quality\ndata: digits\nquality: {target: 94}", "did you mean 94%?"),
    ],
)
def test_a_wrong_workload_is_refused_with_its_cause(text, message):
    with pytest.raises(BadInput) as raised:
        support.planned(text)
    assert message in str(raised.value)


def test_a_built_in_name_in_a_placeholder_takes_the_users_own_levels():
    design = parse.parse(python("", "{precision}") + "factors: {precision: [O0, O2]}", "study.yaml").forms["cpu"]
    assert design.factors == {"precision": ("O0", "O2")}


CAP_SECONDS = 300
# By the rank's clock each step takes half a second longer than it really does. So the cap comes after 600 steps or a
# few less, however busy the machine is.
SLOW_CLOCK = """
import time

real_clock, real_loss, steps_taken = time.perf_counter, nn.functional.cross_entropy, []
time.perf_counter = lambda: real_clock() + 0.5 * len(steps_taken)

def counted_loss(output, target):
    steps_taken.append(1)
    return real_loss(output, target)

nn.functional.cross_entropy = counted_loss
"""


@pytest.fixture(scope="module")
def to_quality(tmp_path_factory):
    """Return a run to a target. At batch 1 the model sees the same point in every step, so it cannot learn."""
    root = tmp_path_factory.mktemp("quality")
    source = (EXAMPLES / "own_file.py").read_text().replace("range(1, 21)", "range(1, 2 + min(20, setting.batch - 1))")
    (root / "ball.py").write_text(source + SLOW_CLOCK)
    design = f"workloads: {root}/ball.py\nmeasure: quality\nquality: {{target: 0.9, every: 20, cap: {CAP_SECONDS}s}}\n"
    return run(design + "factors: {batch: [128, 1, 256]}\n" + CPU, root / "run")


@pytest.mark.framework
def test_a_trial_that_misses_its_target_counts_at_the_cap(to_quality):
    trials = to_quality.trials.groupby("batch")
    assert trials.reached.sum().to_dict() == {1: 0, 128: 2, 256: 2}
    missed = main_effects(to_quality).iloc[0]
    assert (missed.measure, missed.reached, missed.trials, missed.baseline_reached) == (
        "restricted_mean_time_to_quality",
        0,
        2,
        2,
    )
    assert missed.ratio == pytest.approx(CAP_SECONDS / trials.quality_seconds.mean()[128])


@pytest.mark.framework
def test_the_split_multiplies_to_the_effect_and_is_no_finer_than_the_evaluations(to_quality):
    tables = findings.of_run(to_quality).tables
    steps, step_time = tables["split"].query("level == '256'").itertuples()
    assert steps.ratio * step_time.ratio == pytest.approx(tables["effects"].ratio[1])
    fewest = to_quality.trials.query("batch > 1").groupby("batch").quality_steps.mean().min()
    assert steps.high / steps.ratio >= 0.999 * fewest / max(1, fewest - 20)
    assert support.command("report", to_quality.path).status == 0


@pytest.mark.framework
def test_mlperf_logging_parses_the_mllog(to_quality):
    from mlperf_logging.compliance_checker import mlp_parser

    for trial in to_quality.trials.itertuples():
        lines, errors = mlp_parser.parse_file(str(to_quality.path / "groups" / trial.trial / "mllog.log"), "4.0.0")
        events = {line.key: line.value for line in lines}
        assert (errors, events["eval_accuracy"]["value"]) == ([], trial.quality)
        assert events["run_stop"]["metadata"]["status"] == ("success" if trial.reached else "aborted")


@pytest.mark.framework
@pytest.mark.usefixtures("blank_figures")
def test_the_bundled_quality_design_needs_no_download(tmp_path):
    done = support.command("run", "quality", "--platform", "cpu", "--blocks", 1, "--out", tmp_path, "--json").json
    assert [(effect["reached"], effect["baseline_reached"]) for effect in done["effects"]] == [(1, 1)]


@pytest.mark.parametrize("line", ["BATCH = 7", "BATCH: int = 7", "UNIT, BATCH = 'rows', 7", "SIZE = BATCH = 7"])
def test_a_files_constant_is_read_however_it_is_assigned(tmp_path, line):
    (tmp_path / "mine.py").write_text(f"{line}\ndef build(setting): ...")
    assert support.planned(f"workloads: {tmp_path}/mine.py").entries[0].cell.batch == 7
