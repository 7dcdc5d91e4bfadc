"""Parses the events of an MLPerf Training log, in the line formats of v0.5, v0.6 and every round since."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from factorbench.readers import json_text

_V05 = re.compile(r":::MLPv0\.5\.0 (\w+) ([\d.]+) \([^)]*\) (\w+)(?:: (.*))?")
_V06 = re.compile(r":::MLL ([\d.]+) (\w+): (.*)")


@dataclass(frozen=True)
class Event:
    key: str
    seconds: float
    value: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)
    benchmark: str | None = None
    """The name of the benchmark. Only v0.5 gives it on every line, and in later formats it is None."""

    @property
    def succeeded(self) -> bool:
        """Return whether this `run_stop` event reports success. In v0.5, an event with no value does."""
        if self.benchmark is None:
            return self.metadata.get("status") == "success"
        outcome = self.value.get("success", True) if isinstance(self.value, dict) else self.value
        return outcome is None or str(outcome).casefold() == "true"


def events(lines: Iterable[str], keys: Collection[str]) -> Iterator[Event]:
    """Yield the events with one of `keys`. A line that is truncated, garbled or nested too deeply is skipped."""
    for line in lines:
        if ":::ML" in line and any(key in line for key in keys):
            yield from (event for event in parse(line) if event.key in keys)


def parse(line: str) -> Iterator[Event]:
    """Yield the events on one line. There can be several, if ranks share a file."""
    for piece in line.split(":::ML")[1:]:
        text = f":::ML{piece}".strip()
        try:
            if text.startswith(":::MLLOG"):
                fields = json_text.value_at(text.removeprefix(":::MLLOG").lstrip())[0]
                yield _event(str(fields["key"]), fields["time_ms"] / 1000, fields)
            elif match := _V06.match(text):
                yield _event(match[2], float(match[1]), json_text.value_at(match[3])[0])
            elif match := _V05.match(text):
                yield Event(match[3], float(match[2]), match[4] and json_text.value_at(match[4])[0], benchmark=match[1])
        except (ValueError, KeyError, TypeError, AttributeError):
            continue


def _event(key: str, seconds: float, fields: dict[str, Any]) -> Event:
    return Event(key, seconds, fields.get("value"), dict(fields.get("metadata") or {}))
