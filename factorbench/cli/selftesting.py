"""The `selftest` command."""

import math
import time
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from factorbench.cli import output, planning
from factorbench.cli.output import Json


def selftest(
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="The archive. The same one again resumes.")] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Run the checks whose names begin so. Repeat it for more.")
    ] = None,
    deadline: Annotated[str | None, typer.Option(metavar="10m", help="End within this time, and resume later.")] = None,
    platform: planning.Platform = None,
    as_json: Json = False,
) -> None:
    """Try every path that this host can run, and leave an archive for a bug report. Exits with 1 if a check fails."""
    from factorbench.conductor.options import RunOptions
    from factorbench.hardware.host import this_host
    from factorbench.selftest import running
    from factorbench.selftest.archive import Result

    options = RunOptions.read({"out": out, "deadline": deadline, "platform": platform}, as_flags=True)
    ends_at, chosen = time.monotonic() + (options.deadline or math.inf), running.checks_in_order(only or ())
    gpus = running.gpus_to_test(host := this_host(), options.platform)
    archive = running.open_archive(host, gpus, options.out, chosen)
    results, setup = archive.summary.results, archive.summary.setup
    unreached = Result(status="skipped", detail="the deadline came first; the same command goes on from here")

    def show(name: str) -> None:
        result = results.get(name, unreached)
        line = f"{result.status:8} {name}" + (f": {result.detail}" if result.detail else "")
        output.tell(line) if as_json else print(line, flush=True)

    place = " and ".join(dict.fromkeys(setup.gpus)) or f"the CPU ({setup.cpu}), which proves nothing about a GPU"
    output.tell(f"Testing on {place}. The results go to {archive.path}")
    left = [check for check in chosen if check.name not in results or results[check.name].status == "failed"]
    for check in chosen:
        if check in left:
            results.pop(check.name, None)
        else:
            show(check.name)
    try:
        running.run(host, gpus, left, archive, ends_at, show)
    except KeyboardInterrupt:
        output.tell("Interrupted. The same command goes on from here.")
        raise typer.Exit(130) from None
    for check in (check for check in chosen if check.name not in results):
        show(check.name)
    rows = [{"check": check.name, "claim": check.claim, **dict(results.get(check.name, unreached))} for check in chosen]
    counts = Counter(row["status"] for row in rows)
    if as_json:
        output.print_json({"platform": setup.platform, "archive": str(archive.path), "checks": rows})
    else:
        totals = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped"))
        print(f"\n{totals}. Archive: {archive.path}")
    raise typer.Exit(1 if counts["failed"] else 0)
