"""`run`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from factorbench.cli import output, planning
from factorbench.cli.output import Json
from factorbench.errors import BadInput


def run(
    design: planning.DesignName,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The run folder. The same one again resumes.")] = None,
    blocks: planning.Blocks = None,
    schedule: planning.Schedule = None,
    platform: planning.Platform = None,
    smoke: Annotated[
        bool, typer.Option("--smoke", help="Try each cell for a few steps; estimate the duration.")
    ] = False,
    deadline: Annotated[str | None, typer.Option(metavar="8h", help="Stop at the last whole block that fits.")] = None,
    launcher: Annotated[
        str, typer.Option(metavar="local|slurm", help="With slurm, run in this job, or else submit one.")
    ] = "local",
    sbatch: Annotated[
        str | None, typer.Option(metavar="OPTIONS", help='For that job, such as "--partition=gpu --time=4:00:00".')
    ] = None,
    as_json: Json = False,
) -> None:
    """Run a design and write its report. Exits with 1 if a trial failed or was contradicted."""
    from factorbench.cli import on_slurm
    from factorbench.cli.request import Request
    from factorbench.design import values
    from factorbench.hardware.host import this_host
    from factorbench.store import writer

    seconds = None if deadline is None else output.option("--deadline", deadline, values.seconds)
    launcher = output.option("--launcher", launcher, lambda text: values.word("launcher", text, ("local", "slurm")))
    if sbatch is not None and launcher != "slurm":
        raise BadInput("--sbatch goes with --launcher slurm")
    request = Request(
        planning.read_design(design, blocks, schedule),
        planning.platform_of(platform),
        out,
        smoke,
        None if seconds is None else time.monotonic() + seconds,
        as_json,
    )
    if out is not None:
        writer.check_usable(out)
    try:
        if launcher == "local":
            raise typer.Exit(request.carry_out(this_host()))
        passed = {"--blocks": blocks, "--schedule": schedule, "--deadline": deadline}
        options = [f"{name}={value}" for name, value in passed.items() if value is not None]
        options += ["--smoke"] * smoke + ["--json"] * as_json
        raise typer.Exit(on_slurm.run(request, [*options, "--", design], sbatch))
    except KeyboardInterrupt:
        kept = f" Finished groups are kept in {request.path}, and the same command resumes." * bool(request.path)
        output.tell(f"Interrupted.{kept}")
        raise typer.Exit(130) from None
