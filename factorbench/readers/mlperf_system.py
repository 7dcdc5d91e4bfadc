"""Reads the description of an MLPerf system, in the format of any round."""

import ast
import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from factorbench import files
from factorbench.errors import BadInput
from factorbench.readers import json_text

SystemDescription = dict[str, str | None]
"""The text under each key of a system file. It is None where the file has the key but states nothing."""
_UNSTATED = ("", "n/a", "na", "-", "-1", "tbd")
_CURRENT_KEYS = {
    "num_nodes": "number_of_nodes",
    "num_accelerators": "accelerators_per_node",
    "accelerator": "accelerator_model_name",
    "cpu": "host_processor_model_name",
    "interconnect": "host_networking",
    "os": "operating_system",
}


def read(folder: Path) -> SystemDescription:
    """Return the description of the system whose results are in this folder. It is empty if there is none."""
    places = (folder / "entry.json", folder.parent.parent / "systems" / f"{folder.name}.json")
    if (path := next(filter(Path.is_file, places), None)) is None:
        return {}
    text = files.decode(json_text.read_bytes(path))
    try:
        tree = json_text.loads(text, strict=False)
    except ValueError as error:
        # In v0.6 a file may be lines of `key: {json}`, with Python literals inside.
        tree = {}
        for key, fields in re.findall(r"^(\w+): (\{.*\})\s*$", text, re.MULTILINE):
            with contextlib.suppress(ValueError, KeyError, TypeError):
                tree[key] = json_text.loads(fields)["value"]
        if not tree:
            raise BadInput(f"{path}: not a system description ({error})") from None
    description = {_CURRENT_KEYS.get(key, key): value for key, value in _flatten("", tree)}
    if watts := re.search(r"\s*\(?(\d{3,4}) ?W\b\)?", description.get("accelerator_model_name") or ""):
        description["accelerator_model_name"] = watts.string.replace(watts[0], "")
    description["accelerator_power_limit"] = f"{watts[1]} W" if watts else None
    return description


def _flatten(key: str, value: Any) -> Iterator[tuple[str, str | None]]:
    if isinstance(value, str) and value.startswith("{") and len(value) < 20_000:
        # literal_eval accepts only literals, so nothing in the file is executed.
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            value = ast.literal_eval(value)
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flatten(str(name).strip().casefold().replace(" ", "_"), inner)
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        yield from _flatten(key, value[0])
    else:
        text = " ".join(str("" if value is None else value).split())
        yield key, None if text.casefold() in _UNSTATED else text
