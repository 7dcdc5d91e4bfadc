"""Keeps each cell's compiled kernels from one block to the next, once its compile time has been measured."""

import contextlib
import shutil
import tempfile
from pathlib import Path

from factorbench.conductor.launching import scratch
from factorbench.design import factors
from factorbench.design.factors.base import Cell
from factorbench.design.model import Design
from factorbench.store.records import Trial

_COLD_BLOCKS = 3
"""The blocks that compile from an empty cache where the compile time is estimated. Three give it an interval."""


class CompileCaches(contextlib.ExitStack):
    """Only kernels are kept. Each launch still traces and lowers its graphs, so their evidence is read afresh."""

    def __init__(self, design: Design) -> None:
        super().__init__()
        self._cold_blocks = _COLD_BLOCKS if "compiler" in design.factors else 0
        self._root: Path | None = None
        self._folders: dict[tuple[object, ...], str] = {}
        self.seen_to_compile: list[Cell] = []
        """The cells in whose steps compiled graphs ran. A script's own cache is thrown away with its other writes."""

    def for_trial(self, trial: Trial) -> str | None:
        """Return the folder for a cell that inductor compiles on this node alone, and note whether it is warm."""
        cell = trial.cell
        # XLA keeps no cache here.
        was_seen_to_compile = cell in self.seen_to_compile and cell.levels.get("compiler") != "xla"
        is_compiled = was_seen_to_compile or factors.levels_for_backend(cell).get("compiler") == "inductor"
        if cell.nodes > 1 or not is_compiled:
            return None
        key = (cell.definition.label, trial.role, *cell.levels.items())
        trial.warm_cache = key in self._folders and (trial.check or trial.block > self._cold_blocks)
        if not trial.warm_cache:
            if key in self._folders:
                shutil.rmtree(self._folders[key], ignore_errors=True)
            self._root = self._root or self.enter_context(scratch.folder())
            self._folders[key] = tempfile.mkdtemp(dir=self._root)
        return self._folders[key]
