"""A run under Slurm: outside a job it submits itself, and inside one it measures until the job's time is up."""

import contextlib
import dataclasses
import math
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType

from factorbench.conductor import progress
from factorbench.conductor.cluster import nodes
from factorbench.conductor.conducting import Conductor
from factorbench.conductor.preparing import resume
from factorbench.design.model import Design
from factorbench.design.parse import DesignFile
from factorbench.errors import BadInput, RunFailed
from factorbench.hardware.host import this_host
from factorbench.store import writer
from factorbench.store.redaction import Redactor
from factorbench.store.writer import JOB_LOGS, JOB_STATUS

_SIGNAL_WAIT_SECONDS = 60
_PROCESSORS_PER_GPU = 4
_MAX_PAUSE_SECONDS = 15
_FINAL_STATES = (
    "COMPLETED",
    "FAILED",
    "CANCELLED",
    "TIMEOUT",
    "PREEMPTED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "BOOT_FAIL",
    "DEADLINE",
)
_STATES_TO_RESUBMIT = ("PREEMPTED", "NODE_FAIL")
_OVERRIDDEN_BY = {
    "--nodes": r"-N|--nodes[= ]",
    # `--gres` asks for disks and licences too, and `--gres-flags` asks for nothing.
    "--gpus-per-node": r"-G|--gpus(-per-\w+)?[= ]|--(gres|tres-per-task)[= ](\S*,)?(gres[/:])?gpu\b",
    "--cpus-per-task": r"-c|--cpus-per-\w+[= ]|--tres-per-task[= ](\S*,)?cpu\b",
}
# This much of a job's time is kept back for ending the ranks and requeueing the job.
_RESERVE_SHARE = 0.15
_MAX_RESERVE_SECONDS = 60


def call(*arguments: str, stdin: str = "") -> str:
    """Run one of Slurm's commands and return its output, or raise `RunFailed`."""
    try:
        done = subprocess.run(arguments, input=stdin, capture_output=True, text=True, check=False)
    except OSError as error:
        raise RunFailed(f"--launcher slurm needs Slurm's {arguments[0]} on the PATH ({error.strerror})") from error
    if done.returncode:
        raise RunFailed(f"{arguments[0]} failed: {done.stderr.strip()}")
    return done.stdout


def seconds_of(text: str) -> float:
    """Convert squeue's `[days-][hours:]minutes:seconds` to seconds. A word such as UNLIMITED gives infinity."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text.strip())):
        return math.inf
    return sum(int(part or 0) * size for part, size in zip(match.groups(), (86_400, 3600, 60, 1), strict=True))


class TimeIsUp(BaseException):
    """The job is about to reach its time limit."""


@dataclasses.dataclass(frozen=True)
class Allocation:
    """One stay of a Slurm job on its nodes. A job that is requeued gets a new one."""

    job: str
    restarts: int
    nodes: int
    processors: int
    """The smallest number of processors that the job has on any of its nodes."""
    deadline: float
    """The time on the monotonic clock at which measuring must stop, shortly before the job's time limit."""

    @property
    def name(self) -> str:
        return f"{self.job}.{self.restarts}"

    def srun_prefix(self) -> list[str]:
        """Return the srun command that starts one task on each node, with all the resources that the job has there."""
        return [
            "srun",
            f"--nodes={self.nodes}",
            f"--ntasks={self.nodes}",
            "--ntasks-per-node=1",
            f"--cpus-per-task={self.processors}",
            "--cpu-bind=none",
            "--overlap",
            "--export=ALL",
            "--mpi=none",
            "--kill-on-bad-exit=1",
            "--job-name=agents",
        ]

    @contextlib.contextmanager
    def time_limit(self) -> Iterator[None]:
        """Raise `TimeIsUp` at the deadline. Slurm's own signal at the limit would come too late to requeue the job."""

        def on_alarm(number: int, frame: FrameType | None) -> None:
            raise TimeIsUp

        previous_handler = signal.signal(signal.SIGALRM, on_alarm)
        if math.isfinite(self.deadline):
            signal.alarm(max(1, math.ceil(self.deadline - time.monotonic())))
        try:
            yield
        finally:
            signal.alarm(0)
            signal.signal(signal.SIGALRM, previous_handler)

    def requeue(self) -> None:
        try:
            call("scontrol", "requeue", self.job)
        except RunFailed as error:
            raise RunFailed(f"{error}. Finished blocks are kept: submit the same job again to resume.") from error


def present_allocation(environment: Mapping[str, str]) -> Allocation | None:
    """Return the allocation that this process runs in, or None outside a Slurm job."""
    if not (job := environment.get("SLURM_JOB_ID")):
        return None
    if "SLURMD_NODENAME" not in environment:
        raise BadInput(
            f"this shell holds Slurm job {job} but is on none of its nodes; "
            "leave it, and the same command submits a job of its own"
        )
    # An array's first job shares its id with the whole array, so each line names the job that it describes.
    lines = call("squeue", "--noheader", f"--jobs={job}", "--format=%A %L").splitlines()
    seconds_left = min((seconds_of(line.split()[-1]) for line in lines if line.split()[:1] == [job]), default=math.inf)
    processor_counts = re.findall(r"(?:^|,)(\d+)", environment.get("SLURM_JOB_CPUS_PER_NODE", ""))
    return Allocation(
        job,
        restarts=int(environment.get("SLURM_RESTART_COUNT", 0)),
        nodes=int(environment.get("SLURM_JOB_NUM_NODES", 1)),
        processors=min(map(int, processor_counts), default=1),
        deadline=time.monotonic() + seconds_left - min(_MAX_RESERVE_SECONDS, _RESERVE_SHARE * seconds_left),
    )


@dataclasses.dataclass(frozen=True)
class CommandLine:
    """The command that makes a submitted job do what this process was asked to do."""

    command: str
    arguments: Sequence[str]
    flags: Mapping[str, object]
    """The value of each flag, by its name without the dashes. The run's options are added to these."""


def submit(conductor: Conductor, line: CommandLine) -> int:
    """Submit the run as a job, wait for it, and return its exit status."""
    options = conductor.options
    form = choose_form(conductor.file, options.platform)
    redactor = Redactor.of_design(form, os.environ)
    path = options.out or resume.folder_for_job(form, redactor, conductor.resumes_after_deadline)
    conductor.path = None if options.smoke else path
    in_job = dataclasses.replace(options, out=path, platform=form.platform, sbatch=None)
    flags = [
        f"--{name}" if value is True else f"--{name}={value}"
        for name, given in {**line.flags, **vars(in_job)}.items()
        for value in (given if isinstance(given, list | tuple) else [given])
        if value is not None and value is not False
    ]
    status = _submit_and_follow(form, [line.command, *flags, "--", *line.arguments], options.sbatch or [], path)
    if options.smoke:
        conductor.path = next(reversed(resume.numbered_folders(path, writer.SMOKE)[:-1]), None)
    return status


def measure(conductor: Conductor, allocation: Allocation, deadline: float | None) -> None:
    """Measure inside this job. If its time runs out first, requeue the job and end this process."""
    host = dataclasses.replace(this_host(), allocation=allocation.name)
    forms = [form for platform, form in conductor.file.forms.items() if conductor.options.platform in (None, platform)]
    spans_nodes = allocation.nodes > 1 and any(form.max_nodes != 1 for form in forms)
    if allocation.nodes > 1 and not spans_nodes:
        progress.warn(
            f"the design has no `nodes`, so {allocation.nodes - 1} of the job's {allocation.nodes} nodes idle"
        )
    limited_by_job = deadline is None or allocation.deadline < deadline
    with contextlib.suppress(TimeIsUp):
        with contextlib.ExitStack() as stack, allocation.time_limit():
            open_pool = None
            if spans_nodes:
                pool = stack.enter_context(
                    nodes.start_agents(allocation.srun_prefix(), allocation.nodes, host, os.environ)
                )
                host, open_pool = pool.host, pool.for_run
            finished = conductor.measure(host, allocation.deadline if limited_by_job else deadline, open_pool)
        if finished or not limited_by_job:
            return
    # Without a whole block, the next allocation would get no further.
    if conductor.loop is None or not conductor.loop.blocks_done:
        raise RunFailed("the job's time limit is too short for one block; ask for more, with sbatch's --time")
    progress.say(f"Job {allocation.job} is near its time limit, and goes back into the queue to resume.")
    allocation.requeue()
    # Slurm now signals this process. If the process ended first, Slurm would take the job for finished.
    with contextlib.suppress(KeyboardInterrupt):
        time.sleep(_SIGNAL_WAIT_SECONDS)
    raise SystemExit(0)


def choose_form(file: DesignFile, platform: str | None) -> Design:
    """Return the design's CUDA or CPU form. A login node has no GPUs, so `sinfo` says whether the cluster has any."""
    if platform is None:
        has_gpus = "gpu" in call("sinfo", "--noheader", "--format=%G")
        platform = "cuda" if "cuda" in file.forms and (has_gpus or "cpu" not in file.forms) else "cpu"
    if platform in file.refusals:
        raise BadInput(file.refusals[platform])
    return file.forms[platform]


def resources(design: Design, sbatch_options: Sequence[str]) -> list[str]:
    """Return sbatch's options for the resources that the design needs and that the user has not asked for."""

    def given(option: str) -> bool:
        return re.search(rf"(^| )({_OVERRIDDEN_BY[option]})", " ".join(sbatch_options)) is not None

    on_gpus, devices = design.platform == "cuda", design.max_devices_on_a_node
    device_option = "--gpus-per-node" if on_gpus else "--cpus-per-task"
    if design.max_nodes is None and not (given("--nodes") and given(device_option)):
        raise BadInput(
            f'`nodes: auto` fills the nodes that it is given: name them, as in --sbatch "--nodes=2 {device_option}=4"'
        )
    if design.max_nodes is None and on_gpus:
        counts = re.findall(
            r"(?:--gpus-per-node[= ]|--gres[= ](?:\S*,)?gpu:)(?:[^\s,]*:)?(\d+)", " ".join(sbatch_options)
        )
        devices = int(counts[-1]) if counts else 1
    processors_per_device = max(design.threads or 1, _PROCESSORS_PER_GPU if on_gpus else 1)
    needs = {
        "--nodes": design.max_nodes,
        "--cpus-per-task": devices * processors_per_device,
        "--gpus-per-node": devices if on_gpus else None,
    }
    return [f"{option}={count}" for option, count in needs.items() if count and not given(option)]


def _submit_and_follow(design: Design, arguments: Sequence[str], sbatch_options: Sequence[str], path: Path) -> int:
    """Run `factorbench ARGUMENTS` in a job, show its output and keep it in `path`, and return its exit status."""
    options = [f"--job-name={design.name}", "--ntasks-per-node=1", "--requeue", *resources(design, sbatch_options)]
    options += sbatch_options
    logs = [path.absolute() / name for name in JOB_LOGS]
    options += ["--parsable", "--open-mode=append"]
    options += [f"--{name}={str(log).replace('%', '%%')}" for name, log in zip(("output", "error"), logs, strict=True)]
    script = f"#!/bin/sh\nexec {shlex.join([sys.executable, '-m', 'factorbench', *arguments])}\n"
    # Losing the connection to the login node should end this process without cancelling the job.
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        path.mkdir(parents=True, exist_ok=True)
        for log in logs:
            log.touch()
    except OSError as error:
        raise BadInput(f"{error.filename}: cannot be written ({error.strerror})") from error
    shown_bytes = {log: log.stat().st_size for log in logs}
    while True:
        (path / JOB_STATUS).unlink(missing_ok=True)
        job = call("sbatch", *options, stdin=script).split()[-1].partition(";")[0]
        progress.say(
            f"Submitted job {job}. Ctrl-C cancels it; if this shell is lost, it goes on and writes to {logs[1]}"
        )
        try:
            state, status = _follow(job, shown_bytes)
        except KeyboardInterrupt:
            call("scancel", job)
            raise
        if state not in _STATES_TO_RESUBMIT:
            break
        progress.say(f"Job {job} ended as {state}, so another resumes the run.")
    if state == "OUT_OF_MEMORY" and (path / JOB_STATUS).exists():
        # Slurm reports this state if any process of the job was killed for memory, even if the run went on without it.
        return int((path / JOB_STATUS).read_text())
    if state not in ("COMPLETED", "FAILED"):
        raise RunFailed(f"job {job} ended as {state}.{resume.advice(path)}")
    return status if state == "COMPLETED" else status or 1


def _follow(job: str, shown_bytes: dict[Path, int]) -> tuple[str, int]:
    """Show the job's output until it ends, and return its final state and its exit status.

    This asks `scontrol`, because `sacct` works only on clusters that have accounting.
    """
    pause_seconds, waiting_for = 0.2, None
    while True:
        try:
            fields = dict(re.findall(r"(\w+)=(\S*)", call("scontrol", "show", "job", job))[::-1])
        except RunFailed as error:
            # scontrol exits with status 1 for every error, so only its text tells that Slurm has forgotten the job.
            if "Invalid job id" in str(error):
                raise
            fields = {}  # A busy controller answers next time.
        for (log, size), stream in zip(shown_bytes.items(), (sys.stdout, sys.stderr), strict=True):
            # The log is opened anew each time, since NFS shows another host's writes only then.
            with log.open("rb") as file:
                file.seek(size)
                stream.write((more := file.read()).decode(errors="replace"))
                stream.flush()
            shown_bytes[log] += len(more)
        if (state := fields.get("JobState")) in _FINAL_STATES:
            return str(state), int(fields.get("ExitCode", "1").partition(":")[0])
        if state == "PENDING" and fields.get("Reason") not in (waiting_for, "None"):
            waiting_for = fields.get("Reason")
            progress.say(f"Job {job} waits in the queue ({waiting_for}).")
        pause_seconds = min(_MAX_PAUSE_SECONDS, 1.1 * pause_seconds)
        time.sleep(pause_seconds)
