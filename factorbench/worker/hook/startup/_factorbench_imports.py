"""Calls a function when a module has been imported. It runs at the start of the user's Python, which may be 3.8."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def after_import(actions: Mapping[str, Callable[[Any], None]]) -> None:
    """Give each module to the action under its name: now if it is imported already, and otherwise once it is."""
    sys.meta_path.insert(0, _Finder(actions))
    for name in actions.keys() & sys.modules.keys():
        actions[name](sys.modules[name])


def found_by_others(own: Any, name: str, path: Sequence[str] | None, target: ModuleType | None) -> ModuleSpec | None:
    """Let the finders that come after `own` search for a module."""
    later = sys.meta_path[sys.meta_path.index(own) + 1 :]
    found = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
    return next(filter(None, found), None)


class _Finder:
    def __init__(self, actions: Mapping[str, Callable[[Any], None]]) -> None:
        self._actions = actions

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = found_by_others(self, name, path, target) if name in self._actions else None
        loader: Any = spec and spec.loader
        if execute := getattr(loader, "exec_module", None):

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # One loader serves all the modules of a zip file.
                    self._actions[name](module)

            loader.exec_module = execute_and_act
        return spec
