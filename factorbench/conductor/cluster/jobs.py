"""A run under Slurm: outside a job it submits itself, and inside one it measures until the job's time is up."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Mapping, Sequence

from factorbench.conductor import progress
from factorbench.conductor.cluster import nodes, slurm, submission
from factorbench.conductor.cluster.slurm import Allocation
from factorbench.conductor.conducting import Conductor
from factorbench.conductor.preparing import resume
from factorbench.errors import RunFailed
from factorbench.hardware.host import this_host
from factorbench.store import writer
from factorbench.store.redaction import Redactor

_SIGNAL_WAIT_SECONDS = 60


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
    form = submission.choose_form(conductor.file, options.platform)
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
    status = submission.submit(form, [line.command, *flags, "--", *line.arguments], options.sbatch or [], path)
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
    with contextlib.suppress(slurm.TimeIsUp):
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
    if not conductor.blocks_done:
        raise RunFailed("the job's time limit is too short for one block; ask for more, with sbatch's --time")
    progress.say(f"Job {allocation.job} is near its time limit, and goes back into the queue to resume.")
    allocation.requeue()
    # Slurm now signals this process. If the process ended first, Slurm would take the job for finished.
    with contextlib.suppress(KeyboardInterrupt):
        time.sleep(_SIGNAL_WAIT_SECONDS)
    raise SystemExit(0)
