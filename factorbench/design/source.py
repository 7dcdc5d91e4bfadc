"""A YAML file as a tree in which every value is text and knows its line.

YAML's own types would turn `on` into true, `1e-3` into text and `010` into 8. Each key reads its text as it needs.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TypeVar

import yaml

from factorbench.design.model import folded
from factorbench.errors import BadInput, unknown

T = TypeVar("T")
MOST_VALUES = 20_000
_DEEPEST = 20


@dataclass(frozen=True)
class Node:
    place: str
    """`file:line`; for the value of a key, the key's line."""
    value: "str | list[Node] | dict[str, Node] | None"

    def error(self, cause: str) -> BadInput:
        return BadInput(f"{self.place}: {cause}")

    def read(self, what: str, parse: Callable[[str], T]) -> T:
        if self.value is None:
            raise self.error(f"{what} has no value")
        if not isinstance(self.value, str):
            raise self.error(f"{what} takes a single value")
        try:
            return parse(self.value)
        except ValueError as error:
            raise self.error(str(error) if str(error).startswith("unknown ") else f"{what}: {error}") from None

    def items(self, what: str) -> "list[Node]":
        """A list; a single value is a list of one."""
        if not self.value:
            raise self.error(f"{what} is empty")
        return self.value if isinstance(self.value, list) else [self]

    def listed(self, what: str) -> "list[Node]":
        """A list, also where it was typed without its brackets."""
        if isinstance(self.value, str) and re.search(r",(?!\d{3}\b)", self.value):
            return [Node(self.place, part.strip()) for part in self.value.split(",")]
        return self.items(what)

    def known(self, what: str, keys: Collection[str]) -> "dict[str, Node]":
        for key, value in self.entries(what).items():
            if key not in keys:
                raise value.error(unknown("key", key, keys))
        return dict(self.entries(what))

    def entries(self, what: str) -> "dict[str, Node]":
        if self.value is not None and not isinstance(self.value, dict):
            raise self.error(f"{what} takes lines of the form `key: value`")
        return self.value or {}


def load(text: str, file: str) -> Node:
    try:
        # Text copied from a web page holds no-break spaces.
        root = yaml.compose(text.replace("\u00a0", " "), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        hint = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        cause = " ".join(filter(None, [error.context and f"{error.context},", error.problem]))
        raise BadInput(f"{file}:{mark.line + 1 if mark else 1}: not valid YAML: {cause}{hint}") from None
    except yaml.YAMLError as error:
        raise BadInput(f"{file}: not a YAML text file: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise BadInput(f"{file}: nested too deeply to be a design") from None
    if root is None:
        raise BadInput(f"{file}:1: the design is empty")
    return _Expansion(file).convert(root, root, depth=0)


class _Expansion:
    """Follows aliases within a budget, so that a few lines cannot grow into a billion values."""

    def __init__(self, file: str) -> None:
        self._file, self._left = file, MOST_VALUES

    def convert(self, node: yaml.Node, at: yaml.Node, depth: int) -> Node:
        place = f"{self._file}:{at.start_mark.line + 1}"
        self._left -= 1
        if self._left < 0 or depth > _DEEPEST:
            raise BadInput(
                f"{place}: the design expands to more than {MOST_VALUES:,} values or {_DEEPEST} levels; "
                "look for aliases that repeat each other"
            )
        if not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
            raise BadInput(f"{place}: a design takes no tags such as {node.tag!r}")
        if isinstance(node, yaml.SequenceNode):
            return Node(place, [self.convert(item, item, depth + 1) for item in node.value])
        if isinstance(node, yaml.MappingNode):
            return Node(place, self._mapping(node, depth + 1))
        return Node(place, None if node.tag.endswith(":null") else node.value)

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Node]:
        merged: dict[str, Node] = {}
        own: dict[str, Node] = {}
        for key_node, value_node in node.value:
            key = folded(self.convert(key_node, key_node, depth).read("a key", str))
            value = self.convert(value_node, key_node, depth)
            if key == "<<":
                for each in value.items("<<"):
                    merged = each.entries("<<") | merged
            elif key in own:
                raise value.error(f"duplicate key {key!r}, first on line {own[key].place.rpartition(':')[2]}")
            else:
                own[key] = value
        return merged | own
