"""The commands `release` and `verify`."""

from pathlib import Path
from typing import Annotated

import typer

from factorbench.cli import output
from factorbench.errors import RunFailed

_MAX_FAULTS = 20


def release(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    anonymize: Annotated[bool, typer.Option("--anonymize", help="Give hosts, users and folders pseudonyms.")] = False,
    author: Annotated[list[str] | None, typer.Option(metavar="NAME", help="For CITATION.cff; may be repeated.")] = None,
) -> None:
    """Write raw data, tidy tables, a data package and checksums, for peer review."""
    from factorbench.analysis.release import write

    first_line, *warnings = write.write(runs, out, anonymize, author or [])
    output.warn(warnings)
    print(f"{first_line}\n{out.absolute()}")


def verify(folder: Annotated[Path, typer.Argument(metavar="DIR", help="A release.")]) -> None:
    """Check a release's sums, and derive its evidence, tables and statements again from its raw data."""
    from factorbench.analysis.release import verify as checking

    if faults := checking.faults(folder):
        raise RunFailed("\n  ".join([f"{folder} does not verify ({len(faults)} faults):", *faults[:_MAX_FAULTS]]))
    print(f"{folder} verifies: its sums hold, and its evidence, tables and statements follow from its raw data.")
