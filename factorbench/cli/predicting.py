"""The `predict` command."""

from pathlib import Path
from typing import Annotated

import typer

from factorbench.cli import output
from factorbench.cli.output import Json


def predict(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run on one device, with `profile: on`.")],
    devices: Annotated[list[str] | None, typer.Option(metavar="2,4,8", help="The numbers of devices.")] = None,
    link: Annotated[
        list[str] | None,
        typer.Option(
            metavar="LINKS", help="Names, rates such as 100gbit, or nccl-tests' output. All names by default."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Predict step times on several devices from a run on one, and find the slowest link that is fast enough."""
    from factorbench.analysis import findings
    from factorbench.analysis.analyses import predictions as analysis
    from factorbench.analysis.predicting import predictions, steps
    from factorbench.links.named import NAMED
    from factorbench.store import shown
    from factorbench.store.reader import damage_of

    counts = predictions.device_counts(_split(devices), "--devices") if devices else predictions.DEVICES
    links = _split(link) if link else list(NAMED)
    loaded = shown.open_run(run)
    tables = {
        "predictions": predictions.predict(loaded, counts, links),
        "slowest_links": predictions.slowest_links(loaded, counts),
    }
    source = f"Predicted from one device. {findings.provenance(loaded)}"
    notes = [*analysis.notes(loaded, steps.on_one_device(loaded))]
    notes += [f"{chosen.name} stands for {chosen.description}." for chosen in predictions.choose_links(links)]
    warnings = [*damage_of(loaded), *analysis.left_out(loaded, tables["predictions"])]
    output.warn(warnings)
    if as_json:
        rows = {key: findings.records(table) for key, table in tables.items()}
        return output.print_json({"source": source, **rows, "notes": notes, "warnings": warnings})
    print(f"{source}.")
    for view in analysis.views(tables):
        output.print_table(
            f"{view.title}. {view.explanation}", list(view.shown.columns), view.shown.to_numpy().tolist()
        )
    return print("", *notes, sep="\n")


def _split(options: list[str]) -> list[str]:
    """Split at commas, except in the name of a file."""
    parts = (part for option in options for part in ([option] if Path(option).is_file() else option.split(",")))
    return [part.strip() for part in parts if part.strip()]
