"""This module submits a run from a login node as a batch job, and follows the job to its end."""

import re
import shlex
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from factorbench.conductor import progress
from factorbench.conductor.cluster import slurm
from factorbench.conductor.preparing import resume
from factorbench.design.model import Design
from factorbench.design.parse import DesignFile
from factorbench.errors import BadInput, RunFailed
from factorbench.store.writer import JOB_LOGS, JOB_STATUS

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


def choose_form(file: DesignFile, platform: str | None) -> Design:
    """Return the design's CUDA or CPU form. A login node has no GPUs, so `sinfo` says whether the cluster has any."""
    if platform is None:
        has_gpus = "gpu" in slurm.call("sinfo", "--noheader", "--format=%G")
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


def submit(design: Design, arguments: Sequence[str], sbatch_options: Sequence[str], path: Path) -> int:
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
        job = slurm.call("sbatch", *options, stdin=script).split()[-1].partition(";")[0]
        progress.say(
            f"Submitted job {job}. Ctrl-C cancels it; if this shell is lost, it goes on and writes to {logs[1]}"
        )
        try:
            state, status = _follow(job, shown_bytes)
        except KeyboardInterrupt:
            slurm.call("scancel", job)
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
            fields = dict(re.findall(r"(\w+)=(\S*)", slurm.call("scontrol", "show", "job", job))[::-1])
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
