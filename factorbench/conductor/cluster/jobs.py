"""A run under Slurm: outside a job it submits itself, and inside one it measures until the job's time is up."""

import contextlib
import dataclasses
import os
import shlex
import time
from collections.abc import Mapping, Sequence

from factorbench.conductor import progress
from factorbench.conductor.cluster import nodes, slurm, submission
from factorbench.conductor.cluster.slurm import Allocation
from factorbench.conductor.preparing import resume
from factorbench.conductor.request import Request
from factorbench.errors import RunFailed, read_option
from factorbench.hardware.host import this_host
from factorbench.store import writer
from factorbench.store.redaction import Redactor

_SIGNAL_WAIT_SECONDS = 60


def submit(request: Request, arguments: Sequence[str], options: Mapping[str, object], sbatch: str | None) -> int:
    """Submit `run` or `compare` with these arguments and options as a job, wait for it, and return its exit status."""
    form = submission.choose_form(request.file, request.platform)
    path = request.out or resume.folder_for_job(form, Redactor.of_design(form, os.environ), request.is_comparison)
    request.path = None if request.smoke else path
    options = {"launcher": "slurm", "platform": form.platform, "out": path, "smoke": request.smoke, **options}
    flags = [
        f"--{name}" if value is True else f"--{name}={value}"
        for name, given in options.items()
        for value in (given if isinstance(given, list | tuple) else [given])
        if value is not None and value is not False
    ]
    sbatch_options = read_option("--sbatch", sbatch or "", shlex.split)
    line = ["compare" if request.is_comparison else "run", *flags, "--", *arguments]
    status = submission.submit(form, line, sbatch_options, path)
    if request.smoke:
        request.path = next(reversed(resume.numbered_folders(path, writer.SMOKE)[:-1]), None)
    return status


def measure(request: Request, allocation: Allocation, deadline: float | None) -> None:
    """Measure inside this job. If its time runs out first, requeue the job and end this process."""
    host = dataclasses.replace(this_host(), allocation=allocation.name)
    forms = [form for platform, form in request.file.forms.items() if request.platform in (None, platform)]
    spans_nodes = allocation.nodes > 1 and any(form.max_nodes != 1 for form in forms)
    if allocation.nodes > 1 and not spans_nodes:
        progress.warn(
            f"the design has no `nodes`, so {allocation.nodes - 1} of the job's {allocation.nodes} nodes idle"
        )
    limited_by_job = deadline is None or allocation.deadline < deadline
    with contextlib.suppress(slurm.TimeIsUp):
        with contextlib.ExitStack() as stack, allocation.time_limit():
            open_pool = None
            if spans_nodes:
                pool = stack.enter_context(
                    nodes.start_agents(allocation.srun_prefix(), allocation.nodes, host, os.environ)
                )
                host, open_pool = pool.host, pool.for_run
            finished = request.measure(host, allocation.deadline if limited_by_job else deadline, open_pool)
        if finished or not limited_by_job:
            return
    # Without a whole block, the next allocation would get no further.
    if not request.blocks_done:
        raise RunFailed("the job's time limit is too short for one block; ask for more, with sbatch's --time")
    progress.say(f"Job {allocation.job} is near its time limit, and goes back into the queue to resume.")
    allocation.requeue()
    # Slurm now signals this process. If the process ended first, Slurm would take the job for finished.
    with contextlib.suppress(KeyboardInterrupt):
        time.sleep(_SIGNAL_WAIT_SECONDS)
    raise SystemExit(0)
