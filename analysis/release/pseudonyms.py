"""Stable pseudonyms for what would identify a host or its user. They are numbered, since a hash could be guessed."""

import getpass
import ipaddress
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from factorbench.analysis.release.folders import Folders
from factorbench.store.reader import Run, attempts_of, record_of

_SHAPES = {
    "home": r"/(?:[\w.-]++/){0,20}?(?:home\w*|[Uu]sers)/[\w.@-]+",
    "uuid": r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b",
    "mail": r"\b[\w.+-]{1,200}+@[a-zA-Z][\w-]*(?:\.[a-zA-Z][\w-]*)+",
    "mac": r"\b[0-9a-fA-F]{2}(?::[0-9a-fA-F]{2}){5}\b",
    "address": r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\.?\w)|"
    r"(?<![\w:])[0-9a-fA-F]{1,4}(?::[0-9a-fA-F]{0,4}){2,7}(?![\w:])",
    "host": r"(?<![a-zA-Z])[a-zA-Z][\w.-]{0,253}+(?=:\d+:\d+ \[\d+\] NCCL )",
}
"""The pattern of each kind of name. Repetitions are bounded, or one very long word would take quadratic time."""
_VERSIONS = ("versions", "frameworks", "driver")
"""The keys whose values stay as they are, because a version of four numbers looks like an address."""


class Pseudonyms:
    def __init__(self, runs: Sequence[Run]) -> None:
        hosts = {platform.node(), *(host for run in runs for host in (record_of(run).machine.name, *run.trials.host))}
        trials = (trial for run in runs for attempt in attempts_of(run) for trial in attempt.trials)
        hosts |= {rank.host for trial in trials for rank in trial.ranks if rank.host}
        hosts |= {name for run in runs for name in record_of(run).machine.others}
        names = {"host": hosts | {host.partition(".")[0] for host in hosts}, "user": {getpass.getuser()}}
        for run in runs:
            homes = re.findall(_SHAPES["home"], (run.path / "run.json").read_text("utf-8"))
            names["user"] |= {home.rpartition("/")[2] for home in homes}
        # Replacing a name that is also a workload, a level or a column would change the data.
        words = {
            word
            for run in runs
            for word in (
                *run.trials.columns,
                *run.trials[["workload", "group", "role", "platform", "status", "schedule", *run.factors]]
                .astype(str)
                .to_numpy()
                .ravel(),
            )
        }
        self._folders = Folders(runs, set(map(str, words)))
        self.kept = sorted({*(words & set().union(*names.values())), *self._folders.kept})
        shapes = dict(_SHAPES)
        if len(home := str(Path.home())) > 1:
            shapes["home"] += rf"|{re.escape(home)}(?![\w-])"
        for kind, kind_names in names.items():
            if listed := sorted(filter(None, kind_names - words), key=len, reverse=True):
                shapes[kind] = "|".join(
                    filter(None, [rf"(?<![^\W_])(?:{'|'.join(map(re.escape, listed))})(?![^\W_])", shapes.get(kind)])
                )
        self._pattern = re.compile("|".join(f"(?P<{kind}>{shape})" for kind, shape in shapes.items()))
        self._given: dict[str, dict[str, int]] = {}

    def text(self, text: str) -> str:
        return self._pattern.sub(self._pseudonym, self._folders.text(text))

    def tree(self, value: Any, key: str = "") -> Any:
        """Replace the names in a JSON value's strings, and in those of its keys that are paths."""
        if key in _VERSIONS or key.startswith("software."):
            # A project that is installed is among the packages.
            return {self._folders.name(name): item for name, item in value.items()} if key == "versions" else value
        if isinstance(value, dict):
            return {self.text(name) if "/" in name else name: self.tree(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [self.tree(item) for item in value]
        return self.text(value) if isinstance(value, str) else value

    def _pseudonym(self, match: re.Match[str]) -> str:
        kind, text = str(match.lastgroup), match[0]
        if kind == "address":
            try:
                if (address := ipaddress.ip_address(text)).is_loopback or address.is_unspecified:
                    return text
            except ValueError:
                return text
        given = self._given.setdefault(kind, {})
        number = given.setdefault(text.partition(".")[0] if kind == "host" else text, len(given) + 1)
        return {"uuid": f"00000000-0000-0000-0000-{number:012d}", "home": f"/anonymous-{number}"}.get(
            kind, f"{kind}-{number}"
        )
