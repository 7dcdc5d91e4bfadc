"""The factors. What one does inside a framework belongs to that framework's backend."""

import re

from factorbench.design.factors.base import Cell, Evidence, Factor, Seen
from factorbench.design.factors.compiler import Compiler
from factorbench.design.factors.interconnect import Interconnect
from factorbench.design.factors.placement import Placement
from factorbench.design.factors.precision import Precision
from factorbench.design.factors.shape import Batch, Devices, Size
from factorbench.design.factors.variable import Variable
from factorbench.errors import unknown

BUILT_IN: dict[str, Factor] = {
    factor.name: factor for factor in (Interconnect(), Precision(), Compiler(), Devices(), Batch(), Size(), Placement())
}


def named(name: str) -> Factor:
    if name.startswith("env."):
        return Variable(name)
    if name not in BUILT_IN:
        if re.match(r"(nccl|omp|cuda|tf|torch|xla)_", name):
            raise ValueError(f"unknown factor {name!r}; did you mean 'env.{name.upper()}'?")
        if name in ("xla", "gpus", "amp"):
            meant = {"xla": "compiler", "gpus": "devices", "amp": "precision"}[name]
            raise ValueError(f"unknown factor {name!r}; did you mean {meant!r}?")
        raise ValueError(unknown("factor", name, [*BUILT_IN, "env.NAME"]))
    return BUILT_IN[name]


def variables(cell: Cell) -> dict[str, str]:
    """What a cell's levels set. Where two factors set one variable, the design's own `env.NAME` wins."""
    ordered = sorted(cell.levels, key=lambda name: name.startswith("env."))
    return {variable: value for name in ordered for variable, value in named(name).variables(cell).items()}


def judge(cell: Cell, seen: Seen) -> dict[str, Evidence]:
    return {name: named(name).judge(cell, seen) for name in cell.levels}
