"""`factorbench.run`, the one way in which the command line, scripts and notebooks start an experiment."""

import contextlib
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from factorbench.conductor import progress
from factorbench.conductor.cluster import jobs, slurm
from factorbench.conductor.preparing import resume
from factorbench.conductor.request import Request
from factorbench.design import parse, values
from factorbench.design.stopping import Convergence
from factorbench.errors import BadInput, RunFailed, read_option
from factorbench.hardware.host import this_host
from factorbench.store import writer
from factorbench.store.records import RUN_FILE
from factorbench.store.redaction import Redactor

if TYPE_CHECKING:
    from factorbench.store.reader import Run


def run(
    design: str | os.PathLike[str] | Mapping[str, Any],
    out: str | os.PathLike[str] | None = None,
    *,
    blocks: int | None = None,
    until: float | str | None = None,
    schedule: str | None = None,
    platform: str | None = None,
    smoke: bool = False,
    deadline: float | str | None = None,
    launcher: str = "local",
    sbatch: str | None = None,
    writable: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] = (),
    protection: str | None = None,
) -> "Run":
    """Run a design, show its progress, and return the run.

    >>> nap = {"name": "nap", "command": ["sleep", "{s}"]}
    >>> run = factorbench.run({"workloads": [nap], "factors": {"s": [0.2, 0.3]}, "blocks": 3})   # doctest: +SKIP
    >>> factorbench.analysis.main_effects(run)   # doctest: +SKIP

    A trial that fails raises nothing: `run.trials` marks it, with its error. After an interrupt no rank is left, and
    the same call resumes.

    Args:
        design: The path of a YAML file, the name of a bundled design, or a dict with the keys of such a file. A
            dict's paths are relative to the working directory.
        out: The run folder. Without it, the latest unfinished run of this design in `runs/` resumes, or a new one
            starts there.
        blocks: Replaces the design's number of blocks, which under `until` is the most.
        until: A precision such as "1%" or 0.01, at which each workload stops. "off" runs every block.
        schedule: Replaces the design's schedule, with "turns" or "solo".
        platform: "cpu" or "cuda". Without it the design runs on GPUs if the host has enough of them.
        smoke: Try each cell for a few steps, and estimate how long the whole design would take.
        deadline: Seconds, or a duration such as "8h". The run ends by then, and starts no block that would overrun it.
        launcher: With "slurm", run in the present Slurm job, or else submit one and wait for it.
        sbatch: Options for the job that is submitted, such as "--partition=gpu --time=4:00:00".
        writable: Paths at which your own workloads change the real files. All their other writes are thrown away.
        protection: How those writes are kept private: "auto", "overlay" or "mirror". "none" lets all of them through.

    Raises:
        ValueError: The design or an argument cannot be used.
        RuntimeError: This host could not carry out the run.
    """
    deadline_time = deadline_of(deadline)
    launcher = read_option("launcher", launcher, launcher_of)
    if sbatch is not None and launcher != "slurm":
        raise BadInput('`sbatch` goes with launcher="slurm"')
    paths = [writable] if isinstance(writable, str | os.PathLike) else list(writable)
    request = new_request(design, out, blocks, until, schedule, platform, smoke, protection, paths)
    if launcher == "local" or slurm.allocation(os.environ):
        return carry_out(request, deadline_time, launcher, sbatch)
    with telling_how_to_resume(request):
        options = {"blocks": blocks, "until": until, "schedule": schedule, "deadline": deadline}
        _submit(request, design, {**options, "protection": protection, "writable": paths}, sbatch)
    return _loaded(request)


def deadline_of(deadline: float | str | None, name: str = "deadline") -> float | None:
    """Return the time on the monotonic clock at which a run that starts now has to end."""
    return None if deadline is None else time.monotonic() + read_option(name, deadline, values.seconds)


def carry_out(request: Request, deadline: float | None, launcher: str, sbatch: str | None) -> "Run":
    """Measure on this host, or in the present Slurm job."""
    with telling_how_to_resume(request):
        if launcher == "local" or (allocation := slurm.allocation(os.environ)) is None:
            request.measure(this_host(), deadline)
        elif sbatch is None:
            jobs.measure(request, allocation, deadline)
        else:
            raise BadInput(f"sbatch's options are for submitting, and this already runs in job {allocation.job}")
    if request.awaited:
        stop = f"the deadline passed while the run was waiting for {request.awaited}"
        if request.smoke or not resume.has_results(request.path):
            raise RunFailed(f"{stop}. Nothing was measured; a longer --deadline gives it more time.")
        progress.say(f"The run stops, since {stop}.")
    return _loaded(request)


def _loaded(request: Request) -> "Run":
    # pandas is imported only now, so that the first trial starts sooner.
    from factorbench.store.reader import load

    assert request.path is not None
    return load(request.path)


def launcher_of(text: str) -> str:
    return values.word("launcher", text, ("local", "slurm"))


def new_request(
    design: object,
    out: str | os.PathLike[str] | None,
    blocks: int | None,
    until: float | str | None,
    schedule: str | None,
    platform: str | None,
    smoke: bool,
    protection: str | None,
    writable: Iterable[str | os.PathLike[str]],
) -> Request:
    """Check the arguments of `run` that say what is to run, and read the design."""
    if isinstance(design, Mapping):
        file = parse.from_values(design)
    elif isinstance(design, str | os.PathLike):
        file = parse.read(os.fspath(design))
    else:
        raise BadInput(f"a design is a path, the name of a bundled design or a dict, not a {type(design).__name__}")
    file = file.overriding(
        None if blocks is None else read_option("blocks", blocks, values.whole),
        None if schedule is None else read_option("schedule", schedule, parse.schedule_of),
        None if until is None else str(until),
        None if protection is None else read_option("protection", protection, parse.protection_of),
        [read_option("writable", path, parse.writable_path) for path in writable],
    )
    folder = None if out is None else Path(out).expanduser()
    if folder is not None:
        writer.check_usable(folder)
    platform = None if platform is None else read_option("platform", platform, parse.platform_of)
    return Request(file, platform, folder, smoke, _assess)


def _assess(path: Path) -> Mapping[str, Convergence]:
    """Give the conductor the intervals that `effects` would print, so that one rule stops a run and reports it."""
    from factorbench.analysis.estimating import precision
    from factorbench.store.reader import Run

    return precision.of_run(Run(path))


@contextlib.contextmanager
def telling_how_to_resume(request: Request) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        progress.say(f"Interrupted.{resume.advice(request.path)}")
        raise
    except (BadInput, RunFailed) as error:
        for design in request.file.forms.values():
            error.args = (Redactor.of_design(design, os.environ).message(str(error)),)
        raise


def _submit(request: Request, design: object, options: Mapping[str, object], sbatch: str | None) -> None:
    if not isinstance(design, str | os.PathLike):
        raise BadInput("a submitted job reads its design from a file, so save the dict as YAML and pass that path")
    status = jobs.submit(request, [os.fspath(design)], options, sbatch)
    # Status 1 also stands for a finished run in which some trial failed.
    if status > 1 or request.path is None or not (request.path / RUN_FILE).exists():
        raise RunFailed(f"the job ended with status {status}; its output above gives the cause")
