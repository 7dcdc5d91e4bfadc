"""A program may print its environment. The values of secret variables are struck from its logs before they are kept."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from factorbench.design.factors.variable import SECRET
from factorbench.store.records import Trial

_SHORTEST = 6
"""A value such as `1` or `true` is no secret, and striking it would ruin the log."""
_STRUCK = "[secret]"


def strike(logs: Path, trials: Sequence[Trial], inherited: Mapping[str, str]) -> None:
    lines = {line for name, value in inherited.items() if SECRET.search(name) for line in value.splitlines()}
    secrets = sorted((line for line in lines if len(line) >= _SHORTEST), key=len, reverse=True)

    def struck(text: str) -> str:
        for secret in secrets:
            text = text.replace(secret, _STRUCK)
        return text

    for trial in trials:
        trial.error, trial.log_tail = trial.error and struck(trial.error), trial.log_tail and struck(trial.log_tail)
    for log in list(logs.rglob("*.log")) if secrets else ():
        clean = log.with_suffix(".clean")
        with (
            log.open(encoding="utf-8", errors="surrogateescape", newline="") as source,
            clean.open("w", encoding="utf-8", errors="surrogateescape", newline="") as target,
        ):
            target.writelines(map(struck, source))
        clean.replace(log)
