"""Parses the values that people write in designs and flags. A `ValueError` says what was expected."""

import contextlib
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from decimal import Decimal

from factorbench.errors import UnknownName, unknown

ON, OFF = ("on", "true", "yes"), ("off", "false", "no")
_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60}
_SECONDS |= {"h": 3600, "hr": 3600, "hour": 3600, "d": 86_400, "day": 86_400}
_SPAN = re.compile(r"(\d+\.?\d*(?:e-?\d+)?|\.\d+)\s*([a-z]*)\s*")


def whole(text: str, minimum: int = 1, maximum: int = 10**9) -> int:
    try:
        value = Decimal(text)
        if minimum <= value <= maximum and value == value.to_integral_value():
            return int(value)
    except ArithmeticError:
        pass
    raise ValueError(f"expected a whole number from {minimum} to {maximum:,}, not {text!r}")


def switch(text: str) -> bool:
    if text.casefold() not in ON + OFF:
        raise ValueError(f"expected on or off, not {text!r}")
    return text.casefold() in ON


def margin(text: str) -> float:
    if not 0 < (value := real(text)) < 1:
        raise ValueError(f"expected a margin such as 2% or 0.02, not {text!r}")
    return value


def until(text: str) -> float | None:
    """Read the half-width at which a workload stops, such as `1%` or `±1%`. `off` gives None."""
    if text.strip().casefold() in (*OFF, "none"):
        return None
    with contextlib.suppress(ValueError):
        if 0 < (value := real(text.strip().removeprefix("±").removeprefix("+-").removeprefix("+/-"))) < 1:
            return value
    raise ValueError(f"expected a precision such as 1% or 0.01, or off, not {text!r}")


def resolution(text: str) -> int | None:
    """Read a fraction's resolution, which textbooks write in Roman numerals. `full` gives None."""
    numbers = {"3": 3, "iii": 3, "4": 4, "iv": 4, "5": 5, "v": 5} | dict.fromkeys((*OFF, "none", "full"))
    if text.strip().casefold() not in numbers:
        raise ValueError(f"expected 3, 4 or 5, or full for every combination, not {text!r}")
    return numbers[text.strip().casefold()]


def seconds(text: str, zero: bool = False) -> float:
    """Parse a duration such as `90`, `90s`, `15 min`, `1h30m` or Slurm's `08:00:00`. `zero` says whether 0 is valid."""
    folded = text.strip().casefold()
    total = math.nan
    if clock := re.fullmatch(r"(\d+):(\d\d):(\d\d)", folded):
        total = 3600 * int(clock[1]) + 60 * int(clock[2]) + int(clock[3])
    elif (spans := _SPAN.findall(folded)) and not _SPAN.sub("", folded):
        bare = 1 if len(spans) == 1 else math.nan
        units = {"": bare, **{name + "s": size for name, size in _SECONDS.items() if len(name) > 1}, **_SECONDS}
        total = sum(float(number) * units.get(unit, math.nan) for number, unit in spans)
    if not (0 < total < math.inf or (zero and total == 0)):
        raise ValueError(f"expected a duration such as 90s, 15m or 8h, not {text!r}")
    return total


def word(kind: str, text: str, choices: Iterable[str], aliases: Mapping[str, str] | None = None) -> str:
    choices = list(choices)
    folded = text.strip().casefold()
    folded = (aliases or {}).get(folded, folded)
    if folded not in choices:
        raise UnknownName(unknown(kind, text, choices))
    return folded


def real(text: str) -> float:
    try:
        value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"expected a number, not {text!r}")
    return value


def measure(text: str) -> str:
    return word("measure", text, ("step_time", "quality"), {"steps": "step_time", "time_to_quality": "quality"})


def folder_name(text: str) -> str:
    text = unicodedata.normalize("NFC", text.strip())
    if not re.fullmatch(r"\w[\w .+-]{0,79}", text):
        raise ValueError(f"{text!r} will name a folder, so use up to 80 letters, digits, spaces and . _ + -")
    return text


def regular_expression(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise ValueError(f"not a regular expression ({error})") from None
