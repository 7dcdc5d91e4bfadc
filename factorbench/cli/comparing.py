"""The `compare` command, which makes a design from its arguments and runs it."""

import dataclasses
import os
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from factorbench.cli import analysing, planning, running
from factorbench.cli.output import Json
from factorbench.errors import read_option

_PAIR_OPTIONS = ("--parameter-list", "-L")
_MAX_BLOCKS = 1000
_DEFAULT_DEADLINE_SECONDS = 300


class WithPairs(TyperCommand):
    """Joins the two values of hyperfine's `--parameter-list NAME A,B`, since typer cannot repeat such an option."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        joined, words = [], iter(args)
        for word in words:
            joined.append(word)
            if word in _PAIR_OPTIONS:
                name = next(words, "")
                joined.append(name if "=" in name else f"{name}={next(words, '')}")
        return super().parse_args(ctx, joined)


def compare(
    context: typer.Context,
    commands: Annotated[
        list[str],
        typer.Argument(metavar="COMMAND...", help="Shell commands, each in quotes. The first is the baseline."),
    ],
    revision: Annotated[
        list[str] | None,
        typer.Option(metavar="REV", help="Run the command at this git revision. Give it twice or more."),
    ] = None,
    parameter_list: Annotated[
        list[str] | None,
        typer.Option(*_PAIR_OPTIONS, metavar="NAME A,B", help="Run the command with {NAME} replaced by each value."),
    ] = None,
    measure: Annotated[
        str, typer.Option(metavar="steps|wall", help="Time optimizer steps where there are any, or whole runs.")
    ] = "steps",
    devices: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The GPUs that a command sees. The default is all.")
    ] = None,
    margin: analysing.Margin = None,
    out: running.Out = None,
    blocks: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Launch each arm this often, however long it takes.")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="2%", help="Stop once the 95% intervals are this narrow. The default is 2%.")
    ] = None,
    schedule: planning.Schedule = None,
    platform: planning.Platform = None,
    smoke: running.Smoke = False,
    deadline: Annotated[
        str | None,
        typer.Option(metavar="5m", help="End within this time, with the blocks that fit. The default is 5m."),
    ] = None,
    launcher: running.Launcher = "local",
    sbatch: running.Sbatch = None,
    writable: running.Writable = None,
    protection: running.Protection = None,
    as_json: Json = False,
    markdown: analysing.Markdown = False,
    fail_if: analysing.FailIf = None,
) -> None:
    """Is my change faster? Compare the step times of unchanged training scripts.

    \b
    factorbench compare 'python train.py' 'python train.py --fused'
    factorbench compare 'python train.py' --revision main --revision HEAD --fail-if slower
    factorbench compare 'python train.py --workers {n}' --parameter-list n 0,2,4
    """
    from factorbench.conductor.options import RunOptions
    from factorbench.design import comparison, parse, values
    from factorbench.design.model import DEFAULT_MARGIN

    presentation = analysing.Presentation.of_options(as_json, markdown, fail_if)
    options = RunOptions.read(context.params, as_flags=True)
    measure = read_option("--measure", measure, lambda text: values.word("measure", text, ("steps", "wall")))
    share = DEFAULT_MARGIN if margin is None else read_option("--margin", margin, values.margin)
    design = comparison.design(commands, revision or [], parameter_list or [], measure)
    design["margin"] = f"{100 * share:g}%"
    if blocks is None:
        # An interval as wide as the margin would often fail to show that identical arms are equivalent.
        default_until = f"{50 * share:g}%" if presentation.fail_if == "not-equivalent" else "2%"
        design |= {"blocks": _MAX_BLOCKS, "until": until or default_until}
        options = dataclasses.replace(options, deadline=options.deadline or _DEFAULT_DEADLINE_SECONDS)
    else:
        design |= {"blocks": blocks, "until": until or "off"}
    gpus = 0 if options.platform == "cpu" else _visible_gpus()
    if (count := devices or gpus) > 1 and "devices" not in design["factors"]:
        design["fixed"] = {"devices": count}
    file = parse.from_values(design, "compare")
    running.run_and_show(context, commands, file, options, presentation, resumes_after_deadline=False)


def _visible_gpus() -> int:
    from factorbench.hardware import gpus, topology

    inventory = gpus.inventory()
    visible = topology.visible(inventory.gpus, os.environ)
    return len(topology.choose(visible, inventory.links, len(visible)))
