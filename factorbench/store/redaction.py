"""Replaces secrets in logs, scripts, designs and records.

A secret of the design becomes `REDACTED-1`, `REDACTED-2` and so on, in the order in which the design names them. The
same design therefore always gives the same record, and levels that differ only by a secret stay different. Any other
secret becomes `[secret]`.
"""

import contextlib
import itertools
import json
import re
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel

from factorbench.design.model import Design, Workload
from factorbench.store import secret_rules
from factorbench.store.secret_rules import MARK, NUMBERED_MARK, Span

Record = TypeVar("Record", bound=BaseModel)

_MIN_SECRET_LENGTH = 6
"""The length from which a secret is replaced everywhere.

A shorter one is replaced only beside its name, since replacing every `abc` would ruin a log.
"""
_BLOCK_BYTES = 1 << 20
_OF_THE_DESIGN = {"arguments", "factors", "fixed", "levels", "exclude", "variables"}
_FREE_TEXT = {
    "question",
    "data",
    "notes",
    "warnings",
    "reason",
    "schedule_reason",
    "error",
    "log_tail",
    "detail",
    "inherited",
    "snapshot",
    "shortfall",
    "capture_errors",
    "trace_error",
    "written_files",
    "writable",
    "files",
    "thrown_away",
    "refused",
    "copied",
}
"""The keys of a record that are redacted besides `_OF_THE_DESIGN`. Others, such as names, must stay to be matched."""


class Redactor:
    """Knows the secrets of an environment and of a design, and finds others by the rules in `secret_rules`."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._known: set[str] = set()
        """The values that are replaced wherever they appear."""
        self._marks: dict[str, str] = {}
        self._next_number = 1
        self._of_design: dict[str, str] = {}
        """The redacted form of each argument and level of the design that holds a secret."""
        self._texts: dict[str, str] = {}
        for name, value in environment.items():
            if secret_rules.is_secret(name, value):
                self._learn(value)
            for start, end in secret_rules.find(value):
                self._learn(value[start:end])

    @classmethod
    def of_design(cls, design: Design, environment: Mapping[str, str]) -> "Redactor":
        redactor = cls(environment)
        levels = {name: design.levels(name) for name in (*design.factors, *design.fixed)}
        redactor.learn_design(design.workloads, levels)
        return redactor

    @property
    def design_secrets(self) -> list[str]:
        """The values that have a numbered mark, in the order of their numbers."""
        return list(self._marks)

    def learn_design(self, workloads: Sequence[Workload], levels: Mapping[str, Sequence[str]]) -> None:
        """Find the secrets in the commands, the levels and the workloads' scripts."""
        all_levels = [level for factor_levels in levels.values() for level in factor_levels]
        all_arguments = [argument for workload in workloads for argument in workload.arguments]
        # A run that was redacted before keeps its numbers.
        taken = NUMBERED_MARK.findall(" ".join([*all_levels, *all_arguments]))
        self._next_number = max(map(int, taken), default=0) + 1

        spans: dict[str, list[Span]] = {text: [] for text in (*all_levels, *all_arguments)}
        for name, factor_levels in levels.items():
            for level in factor_levels:
                spans[level] += [(0, len(level))] if secret_rules.is_secret(name, level) else secret_rules.find(level)
        for workload in workloads:
            for previous, argument in itertools.pairwise(["", *workload.arguments]):
                spans[argument] += _in_argument(previous, argument)
            # In `--token {mine}`, it is the command that shows the levels of `mine` to be secrets.
            for name in sorted(workload.placeholders & levels.keys()):
                unfilled = {other: f"{{{other}}}" for other in workload.placeholders}
                for level in levels[name]:
                    for previous, argument in itertools.pairwise(["", *workload.filled(unfilled | {name: level})]):
                        secrets = [argument[start:end] for start, end in _in_argument(previous, argument)]
                        if any(level in (secret, *secret_rules.parts_of_url(secret)) for secret in secrets):
                            spans[level].append((0, len(level)))
        for text, text_spans in spans.items():
            for start, end in text_spans:
                self._learn(text[start:end])
        for text, text_spans in spans.items():
            if text_spans := [*text_spans, *self._known_in(text, only_distinctive=True)]:
                self._of_design[text] = self._replaced(text, text_spans, number=True)

        for workload in workloads:
            for file in workload.sha256:
                self.learn_file(Path(file))

    def learn_file(self, path: Path) -> None:
        """Find the secrets in a script or a settings file, since they may be printed with no name beside them."""
        with contextlib.suppress(OSError):
            for block in _blocks(path) if path.is_file() else ():
                for start, end in secret_rules.find(block, python=path.suffix == ".py"):
                    if _is_distinctive(block[start:end]):
                        self._learn(block[start:end])

    def text(self, text: str, python: bool = False) -> str:
        return self._replaced(text, [*secret_rules.find(text, python), *self._known_in(text)])

    def learn_arguments(self, arguments: Sequence[str]) -> None:
        """Find the secrets in a command line, so that they are replaced in a message that quotes a part of it."""
        for previous, argument in itertools.pairwise(["", *arguments]):
            for start, end in _in_argument(previous, argument):
                self._learn(argument[start:end])

    def level(self, level: str) -> str:
        """Return a level or an argument of the design as the records show it."""
        return self._of_design.get(level, level)

    def message(self, text: str) -> str:
        """Redact one of our own sentences, in which a word that follows `HF_TOKEN:` is more likely prose than a key."""
        named = [(start, end) for start, end in secret_rules.find(text) if _is_not_prose(text[start:end])]
        return self._replaced(text, [*named, *secret_rules.by_shape(text), *self._known_in(text)])

    def design_text(self, text: str) -> str:
        """Redact a design's YAML, so that it stays valid and keeps its comments and layout."""
        pieces, position = [], 0
        with contextlib.suppress(yaml.YAMLError):
            for token in yaml.scan(text, yaml.SafeLoader):
                if isinstance(token, yaml.ScalarToken) and token.value in self._of_design and token.style != "|":
                    redacted = self._of_design[token.value]
                    is_plain = token.plain and re.fullmatch(r"[\w=/@.:-]+", redacted)
                    written = text[token.start_mark.index : token.end_mark.index]
                    pieces += [text[position : token.start_mark.index], redacted if is_plain else json.dumps(redacted)]
                    position = token.start_mark.index + len(written.rstrip())
        text = "".join([*pieces, text[position:]])
        spans = [*secret_rules.find(text), *self._known_in(text, only_distinctive=True)]
        return self._replaced(text, spans, number=True)

    def record(self, record: Record) -> Record:
        """Return the record itself if it holds no secret, and otherwise a redacted copy."""
        fields = record.model_dump()
        redacted = self.tree(fields)
        return record if redacted == fields else type(record).model_validate(redacted)

    def tree(self, value: Any, key: str = "", under: str = "") -> Any:
        """Redact a record that is given as JSON. `under` is the innermost enclosing key that selects a rule."""
        under = key if key in _OF_THE_DESIGN or (key in _FREE_TEXT and under not in _OF_THE_DESIGN) else under
        if isinstance(value, dict):
            return {name: self.tree(item, name, under) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(self.tree(item, "", under) for item in value)
        if not isinstance(value, str) or not under:
            return value
        if under in _OF_THE_DESIGN and (value in self._of_design or under != "variables"):
            return self.level(value)
        if under in ("variables", "inherited", "snapshot") and secret_rules.is_secret(key, value):
            return MARK
        if value not in self._texts:
            self._texts[value] = self.text(value)
        return self._texts[value]

    def copy(self, source: Path, target: Path) -> bool:
        """Copy a file with its secrets replaced and all other bytes unchanged. Return whether it held any."""
        changed = False
        with target.open("wb") as file:
            for block in _blocks(source):
                redacted = self.text(block, python=source.suffix == ".py")
                changed |= redacted != block
                file.write(redacted.encode(errors="surrogateescape"))
        return changed

    def lines_with_secrets(self, path: Path) -> list[int]:
        """Return the numbers of the lines that still hold a secret, in a file that has been through redaction."""
        numbers, first_line = set(), 1
        for block in _blocks(path):
            # UTF-16, and colours in the middle of a word, hide a secret from redaction but not from a reader.
            plain = re.sub(r"\x00|\x1b\[[\d;]*m", "", block)
            spans = [*secret_rules.by_shape(plain), *self._known_in(plain, only_distinctive=True)]
            spans += secret_rules.find(plain, python=path.suffix == ".py") if "\0" in block else []
            line, position = first_line, 0
            for start, _ in sorted(spans):
                line, position = line + plain.count("\n", position, start), start
                numbers.add(line)
            first_line += block.count("\n")
        return sorted(numbers)

    def _learn(self, secret: str) -> None:
        for line in (*secret.splitlines(), *secret_rules.parts_of_url(secret)):
            # A program may print the value inside JSON, a repr or a URL.
            quoted = urllib.parse.quote(line, safe="", errors="replace")
            forms = (line, json.dumps(line)[1:-1], repr(line)[1:-1], quoted, urllib.parse.unquote(line))
            self._known.update(
                form for form in forms if len(form.strip()) >= _MIN_SECRET_LENGTH and "-----" not in form
            )

    def _known_in(self, text: str, only_distinctive: bool = False) -> Iterator[Span]:
        for secret in self._known:
            if secret in text and (_is_distinctive(secret) or not only_distinctive):
                yield from (match.span() for match in re.finditer(re.escape(secret), text))

    def _replaced(self, text: str, spans: Sequence[Span], number: bool = False) -> str:
        """Replace the spans with marks. With `number`, a secret that has no numbered mark yet is given one."""
        merged: list[Span] = []
        for start, end in sorted(spans):
            if merged and start < merged[-1][1]:
                merged[-1] = merged[-1][0], max(end, merged[-1][1])
            else:
                merged.append((start, end))
        pieces, position = [], 0
        for start, end in merged:
            secret = text[start:end]
            if number and secret not in self._marks:
                self._marks[secret] = f"REDACTED-{self._next_number}"
                self._next_number += 1
            # Later lines keep their numbers.
            pieces += [text[position:start], self._marks.get(secret, MARK), "\n" * secret.count("\n")]
            position = end
        return "".join([*pieces, text[position:]])


def holds_own_text(design: Design) -> bool:
    """Return False for a design of built-in workloads and factors alone, which has no place for a secret."""
    return any(workload.is_own or workload.data for workload in design.workloads) or any(
        name.startswith("env.") for name in (*design.factors, *design.fixed)
    )


def _is_not_prose(value: str) -> bool:
    return "://" in value or secret_rules.looks_random(value)


def _is_distinctive(secret: str) -> bool:
    """Return False for a password such as `postgres` or `123456`, which may also occur as ordinary text or data."""
    return not secret.isdecimal() and not (secret.isalpha() and secret.islower() and len(secret) < 16)


def _in_argument(previous: str, argument: str) -> list[Span]:
    """Return the secrets in one argument. No shell splits it, so a value may hold spaces and quotes."""
    spans = secret_rules.find(argument, python=previous == "-c" and "(" in argument and "$(" not in argument)
    if re.fullmatch(r"--?[\w.-]+", previous) and not argument.startswith("--"):
        name, value = previous, argument
    else:
        name, _, value = argument.partition("=")
    is_script = re.fullmatch(r"-[a-z]*c", previous) is not None and name != previous
    start = len(argument) - len(value)
    if placeholder := re.search(r"\{[A-Za-z_][\w.-]*\}", value):
        # A placeholder must stay, but a URL may have its key before it.
        value = value[: placeholder.start()] if "://" in value else ""
    if re.fullmatch(r"[+\w.-]+", name) and not is_script and secret_rules.is_secret(name, value):
        spans.append((start, start + len(value)))
    return spans


def _blocks(path: Path) -> Iterator[str]:
    """Yield a file's text in whole lines, about a megabyte at a time, without splitting a private key."""
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            block += file.readline()
            if block.rfind(b"-----BEGIN ") > block.rfind(b"-----END "):
                block += file.read(secret_rules.MAX_PRIVATE_KEY_LENGTH) + file.readline()
            yield block.decode(errors="surrogateescape")
