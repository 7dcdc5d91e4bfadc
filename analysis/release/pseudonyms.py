"""Stable pseudonyms for what would identify a host or its user. They are numbered, since a hash could be guessed."""

import getpass
import ipaddress
import itertools
import json
import os
import platform
import re
import urllib.parse
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from factorbench.design.model import Design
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
_SYSTEM = {"bin", "sbin", "lib", "lib32", "lib64", "usr", "etc", "dev", "proc", "sys", "run"}
_HOMES = re.compile(r"home\w*|[Uu]sers")
_STORAGE = re.compile(
    r"(?:home|[Uu]sers|root|tmp|var|opt|srv|mnt|media|Volumes|net|nfs|gpfs|lustre|beegfs|ceph|fsx|efs|raid|scratch|"
    r"data|datasets|work|workspace|projects?|storage|shared?|cluster|global|local|checkpoints?|anonymous-)\d*"
)
"""The pattern of the top folders under which users keep their files. Another path may as well be a part of a URL."""
_ORDINARY = {
    "bin", "lib", "lib64", "local", "share", "src", "tmp", "shm", "conda", "envs", "venv", ".venv", ".cache", ".local",
    "data", "datasets", "checkpoints", "configs", "logs", "models", "runs", "groups", "python", "python3", ".", "..",
}  # fmt: skip
"""The names that identify nobody."""
_PUBLIC_BELOW = re.compile(r"(?:site|dist)-packages|python3\.\d+|project-\d+")
_BEFORE_A_PATH = r"(?:(?<![\w.})/-])|(?<=[\d\[]m)|(?<=\\[nt])|(?<=-[IL])|(?<=file://))"
"""A path may also follow a terminal's colour code, an escaped newline, a compiler's option or a file URL's scheme."""
_PATH = re.compile(_BEFORE_A_PATH + r"(?P<start>~|\.\.|\$\w+|\$\{\w+\})?(?P<rest>(?:/[\w.@+-]*[\w+]|/\.\.?(?=/))++)")
_OF_A_LAUNCH = {"variables", "inherited", "program", "files"}
"""The fields of a trial that hold paths which the run's own record does not."""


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


class Folders:
    """Pseudonyms for the folders of a user's project, data and environment, wherever they lie.

    A project's whole path becomes `/project-1`, so that its files keep their places in it. In any other path of the
    user's, each folder's name becomes `folder-1`. Different paths therefore stay different, and equal beginnings stay
    equal.
    """

    def __init__(self, runs: Sequence[Run], data_words: Collection[str]) -> None:
        """`data_words` are the names of the runs' workloads, levels and columns, which must not change."""
        projects = dict(enumerate(_projects([run.design for run in runs]), 1))
        self._projects = {spelling: number for number, path in projects.items() for spelling in _spellings(path)}
        self._project_pattern = _any_of(map(_pattern_of_project, _longest_first(self._projects)))
        self._numbers: dict[str, int] = {}
        self._private: set[str] = set()
        """The names of the folders that are known to be the user's. They are also replaced in a relative path."""
        self._tops: set[str] = set()
        for path in (*projects.values(), *(run.path.parent for run in runs)):
            self._learn(path.parts[1:])
        for text in {text for run in runs for text in _texts_of(run)}:
            for match in _PATH.finditer(self._project_pattern.sub(self._project, text)):
                parts = match["rest"].split("/")[1:]
                if not match["start"] and parts[0] not in _SYSTEM:
                    self._learn(parts[:-1] if _is_a_file(parts) else parts)
        # A space or a bracket would end a path, so such a name is looked for as it is.
        irregular = [part for part in _longest_first(self._private) if not _PATH.fullmatch(f"/{part}")]
        self._irregular_pattern = _any_of(rf"(?<=/){re.escape(part)}(?!\w)" for part in irregular)

        # A tracker prints the project's name, and the project may be installed as a package.
        in_data = [*data_words, *(text for run in runs for text in _words_of(run))]
        said = _folded(" ".join(word for text in in_data for word in text.split() if "/" not in word))
        names = {path.name: number for number, path in projects.items() if _is_unusual(path.name)}
        self.kept = sorted(name for name in names if _folded(name) in said)
        """The names of projects that stay outside paths, since they are also a level, an argument or a workload."""
        self._names = {_folded(name): number for name, number in names.items() if name not in self.kept}
        self._name_pattern = _any_of(map(_pattern_of_name, _longest_first(self._names)))

    def text(self, text: str) -> str:
        if "/" in text or "%2F" in text:
            text = self._project_pattern.sub(self._project, text)
            text = self._irregular_pattern.sub(lambda match: self._folder(match[0]), text)
            text = _PATH.sub(self._path, text)
        return self.name(text)

    def name(self, text: str) -> str:
        """Replace the bare names of the projects, with pseudonyms that are valid in Python."""
        return self._name_pattern.sub(lambda match: f"project_{self._names.get(_folded(match[0]), 0)}", text)

    def _learn(self, parts: Sequence[str]) -> None:
        own = list(itertools.takewhile(lambda part: not _PUBLIC_BELOW.fullmatch(part), parts))
        self._tops.update(own[:1])
        has_standard_top = own and (own[0] in _SYSTEM or _STORAGE.fullmatch(own[0]))
        self._private.update(own[1:] if has_standard_top else own)

    def _is_users(self, parts: Sequence[str]) -> bool:
        """Return whether an absolute path leads to the user's files, or to a temporary copy of them."""
        if any(part.lstrip(".").startswith("factorbench-") for part in parts):
            return True
        return parts[0] not in _SYSTEM and (parts[0] in self._tops or _STORAGE.fullmatch(parts[0]) is not None)

    def _project(self, match: re.Match[str]) -> str:
        return f"/project-{self._projects[' '.join(match[0].split())]}"

    def _folder(self, name: str) -> str:
        return f"folder-{self._numbers.setdefault(name, len(self._numbers) + 1)}"

    def _path(self, match: re.Match[str]) -> str:
        start, parts = match["start"] or "", match["rest"].split("/")[1:]
        is_users = start in ("~", "..", "$HOME", "${HOME}") if start else self._is_users(parts)
        if not start and not is_users:
            return match[0]
        folders = range(0 if start else 1, len(parts) - _is_a_file(parts)) if is_users else ()
        shown = list(parts)
        for position, (parent, part) in enumerate(itertools.pairwise(["", *parts])):
            if _PUBLIC_BELOW.fullmatch(part):
                break
            # A home folder gets the pseudonym of its user afterwards.
            if part in _ORDINARY or _HOMES.fullmatch(part) or _HOMES.fullmatch(parent):
                continue
            if part in self._private or (position in folders and len(part) > 1):
                shown[position] = self._folder(part)
        return "/".join([start, *shown])


def _projects(designs: Sequence[Design]) -> list[Path]:
    """Return the checkouts, the working folders and the scripts' folders, without those inside another."""
    candidates = [
        Path(path) for design in designs for workload in design.workloads for path in workload.project_folders
    ]
    own = [path for path in dict.fromkeys(candidates) if path.is_absolute() and not _is_shared(path)]
    return [path for path in own if not any(parent in own for parent in path.parents)]


def _is_shared(path: Path) -> bool:
    """Return whether a folder holds much besides one project, as a home folder, /tmp and a folder of programs do."""
    is_standard = len(path.parts) <= 2 and path.name in ("", "tmp", *_SYSTEM)
    is_installed = path.name == "bin" or "site-packages" in path.parts
    return is_standard or is_installed or path == Path.home() or _HOMES.fullmatch(path.parent.name) is not None


def _spellings(project: Path) -> Iterator[str]:
    """Yield the path as a program may print it: with its links resolved, and in JSON, a URL or a shell."""
    for path in (str(project), os.path.realpath(project)):
        quoted = (urllib.parse.quote(path, safe, errors="replace") for safe in ("/", ""))
        for spelling in (path, json.dumps(path)[1:-1], path.replace(" ", "\\ "), path.replace("/", "\\/"), *quoted):
            yield " ".join(spelling.split())


def _pattern_of_project(spelling: str) -> str:
    # A short path such as /app also ends many others. A longer one is replaced behind any prefix.
    before = _BEFORE_A_PATH if spelling.count("/") == 1 else ""
    # YAML may break a line at any space.
    return before + r"\s+".join(map(re.escape, spelling.split(" "))) + r"(?![\w-]|\.\w)"


def _pattern_of_name(name: str) -> str:
    """Return the pattern of a name in any letter case and with either separator, as a package may spell it."""
    return rf"(?i:(?<![^\W_]){'[-_]'.join(map(re.escape, name.split('-')))}(?![^\W_]))"


def _is_a_file(parts: Sequence[str]) -> bool:
    return PurePosixPath(parts[-1]).suffix[1:2].isalpha() or ".so." in parts[-1] or "bin" in parts[-2:-1]


def _texts_of(run: Run) -> Iterator[str]:
    """Yield the strings of a run's records that may name the user's paths."""
    yield from _strings(record_of(run).model_dump(include={"design", "variables", "written_files"}))
    for attempt in attempts_of(run):
        for trial in attempt.trials:
            yield from _strings(trial.model_dump(include=_OF_A_LAUNCH))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from _strings([*value, *value.values()])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item)
    elif isinstance(value, str) and "/" in value:
        yield value


def _words_of(run: Run) -> Iterator[str]:
    """Yield the commands, the levels and the words that say what was measured."""
    design = run.design
    commands = (workload.arguments for workload in design.workloads)
    yield from itertools.chain(*commands, *design.factors.values(), design.fixed.values(), [design.measure])
    yield from {*run.trials.measure, *run.trials.unit, *run.trials.evidence}


def _is_unusual(name: str) -> bool:
    """Return False for a name such as `train` or `project`, which is also a word of ordinary text and code."""
    return len(name) >= 6 and re.fullmatch(r"[A-Z]?[a-z]+|[\d._-]+|project-\d+", name) is None


def _folded(name: str) -> str:
    return name.lower().replace("_", "-")


def _longest_first(texts: Iterable[str]) -> list[str]:
    return sorted(texts, key=len, reverse=True)


def _any_of(patterns: Iterator[str]) -> re.Pattern[str]:
    return re.compile("|".join(patterns) or "(?!)")
