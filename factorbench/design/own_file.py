"""Reads the settings in a user's workload file. It is only parsed, since running it would import its framework."""

import ast
import contextlib
import hashlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from factorbench import frameworks
from factorbench.design.model import Workload
from factorbench.workloads.contract import Quality

_FRAMEWORKS = {package: name for name, record in frameworks.WITH_BACKEND.items() for package in record.packages}
_CONSTANTS: dict[str, type | tuple[type, ...]] = {
    "BATCH": int,
    "UNIT": str,
    "FRAMEWORK": str,
    "METRIC": str,
    "TARGET": (int, float),
    "HIGHER_IS_BETTER": bool,
}


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read(path: Path) -> tuple[Workload, Quality]:
    """Return what a workload file declares, with NaN for a missing target. Raise `ValueError` if it cannot be used."""
    try:
        tree = ast.parse(path.read_bytes(), str(path))
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from None
    except SyntaxError as error:
        raise ValueError(f"{path}:{error.lineno}: {error.msg}") from None
    imported, names = [], set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = [node.module or ""] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            imported += [_FRAMEWORKS[top] for module in modules if (top := module.split(".")[0]) in _FRAMEWORKS]
            names |= {alias.asname or alias.name for alias in node.names}
        names |= {getattr(node, "name", None) or getattr(node, "id", "")}
    if "build" not in names:
        raise ValueError(f"{path} defines no `build(setting)`; to run it as it is, use {{name: ..., command: [...]}}")

    constants: dict[str, Any] = {}
    for name, node in _assignments(tree):
        if name in _CONSTANTS:
            constants[name] = None
            with contextlib.suppress(ValueError):
                constants[name] = ast.literal_eval(node)
            if not isinstance(constants[name], _CONSTANTS[name]) or (name == "BATCH" and constants[name] < 1):
                raise ValueError(
                    f"{path}:{node.lineno}: {name} must be a plain value, since the file is read without running it"
                )
    framework = constants.get("FRAMEWORK", imported[0] if imported else frameworks.DEFAULT.name)
    if framework not in _FRAMEWORKS:
        raise ValueError(f"{path}: FRAMEWORK is {' or '.join(frameworks.WITH_BACKEND)}; run any other as a command")
    batch, unit = constants.get("BATCH"), constants.get("UNIT")
    workload = Workload(name=path.stem, framework=_FRAMEWORKS[framework], file=str(path), batch=batch, unit=unit)
    target = constants.get("TARGET", math.nan)
    return workload, Quality(constants.get("METRIC", "quality"), target, constants.get("HIGHER_IS_BETTER", True))


def _assignments(tree: ast.Module) -> Iterator[tuple[str, ast.expr]]:
    for statement in tree.body:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value is not None:
            for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
                names = getattr(target, "elts", [target])
                values = getattr(statement.value, "elts", []) if len(names) > 1 else []
                yield from zip(
                    (getattr(name, "id", "") for name in names), values or [statement.value] * len(names), strict=False
                )
