"""Parses JSON that anyone may have written, within the limits on its size and its nesting."""

import json
from pathlib import Path
from typing import Any

from factorbench import files
from factorbench.errors import BadInput
from factorbench.readers.reading import DEEPEST_JSON, LARGEST_JSON_BYTES

_DECODER = json.JSONDecoder(strict=False)


class TooDeep(ValueError):
    """The JSON is nested past the limit. Like the error for any other unreadable JSON, this is a `ValueError`."""

    def __init__(self) -> None:
        super().__init__(f"its JSON is nested more than {DEEPEST_JSON} deep, which is the limit")


def is_json(path: Path) -> bool:
    """Return whether a path is a file that starts as a JSON object does."""
    if not path.is_file():
        return False
    with files.open_text(path) as file:
        return "".join(file.read(4096).split())[:2] in ('{"', "{}")


def read_bytes(path: Path, decompress: bool = False) -> bytes:
    """Return a JSON file's bytes, or raise `BadInput` if the file is past the size limit."""
    with files.open_bytes(path) if decompress else path.open("rb") as file:
        data = file.read(LARGEST_JSON_BYTES + 1)
    if len(data) > LARGEST_JSON_BYTES:
        raise BadInput(f"{path}: larger than {LARGEST_JSON_BYTES >> 20} MiB, which is the limit for a JSON file")
    return data


def loads(text: str | bytes, strict: bool = True) -> Any:
    """Parse as `json.loads` does, but raise `TooDeep` if the nesting passes the limit."""
    try:
        value = json.loads(text, strict=strict)
    except RecursionError:
        raise TooDeep from None
    _check_depth(value)
    return value


def value_at(text: str, start: int = 0) -> tuple[Any, int]:
    """Decode the one value that begins at `start`. Return it with the position after its end."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise TooDeep from None
    # A log can have millions of events, and counting brackets is much cheaper than walking through each value.
    if text.count("[", start, end) + text.count("{", start, end) > DEEPEST_JSON:
        _check_depth(value)
    return value, end


def _check_depth(value: object) -> None:
    containers = [value] if isinstance(value, dict | list) else []
    for _ in range(DEEPEST_JSON):
        containers = [
            inner
            for outer in containers
            for inner in (outer.values() if isinstance(outer, dict) else outer)
            if isinstance(inner, dict | list)
        ]
    if containers:
        raise TooDeep
