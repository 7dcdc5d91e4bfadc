"""Keeps each cell's compiled kernels from one block to the next, once its compile time has been measured."""

import contextlib
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from factorbench.conductor.launching import scratch
from factorbench.design import factors
from factorbench.design.factors.base import Cell
from factorbench.design.model import Design
from factorbench.design.plan import Entry, Group

_COLD_BLOCKS = 3
"""The blocks that compile from an empty cache where the compile time is estimated. Three give it an interval."""


@dataclass(frozen=True)
class CompileCache:
    folder: str
    is_warm: bool


class CompileCaches(contextlib.ExitStack):
    """Only kernels are kept. Each launch still traces and lowers its graphs, so their evidence is read afresh."""

    def __init__(self, design: Design) -> None:
        super().__init__()
        self._cold_blocks = _COLD_BLOCKS if "compiler" in design.factors else 0
        self._root: Path | None = None
        self._folders: dict[tuple[object, ...], str] = {}
        self.seen_to_compile: list[Cell] = []
        """The cells in whose steps compiled graphs ran. A script's own cache is thrown away with its other writes."""

    def for_trial(self, entry: Entry, group: Group) -> CompileCache | None:
        """Return the cache of a cell that inductor compiles on this node alone, and None for any other."""
        cell = entry.cell
        # XLA keeps no cache here.
        was_seen_to_compile = cell in self.seen_to_compile and cell.levels.get("compiler") != "xla"
        if cell.nodes > 1 or not (
            was_seen_to_compile or factors.levels_for_backend(cell).get("compiler") == "inductor"
        ):
            return None
        key = (entry.workload, entry.role, *cell.levels.items())
        if key in self._folders:
            if group.check or group.block > self._cold_blocks:
                return CompileCache(self._folders[key], is_warm=True)
            shutil.rmtree(self._folders[key], ignore_errors=True)
        self._root = self._root or self.enter_context(scratch.folder())
        self._folders[key] = tempfile.mkdtemp(dir=self._root)
        return CompileCache(self._folders[key], is_warm=False)
