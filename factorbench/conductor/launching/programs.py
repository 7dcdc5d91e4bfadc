"""Records what a user's command ran: its commit, its interpreter and that interpreter's packages."""

import ast
import contextlib
import os
import re
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from factorbench import git
from factorbench.store.readings import Program

_STAGES = ("python", "torch", "unsupported", "step")
"""The events that show how far a process got, with the furthest last."""


class _Event(NamedTuple):
    """One line that `sitecustomize` wrote."""

    kind: str
    detail: str
    interpreter: str
    python_version: str
    script: str
    search_path: list[str]


def read(events_file: Path, folder: str) -> Program:
    """Read and remove the events of a command that ran in `folder`."""
    events = []
    for line in events_file.read_text("ascii", "replace").splitlines() if events_file.exists() else ():
        # A process that was killed may have left half a line.
        with contextlib.suppress(SyntaxError, TypeError, ValueError):
            events.append(_Event(*ast.literal_eval(line)))
    events_file.unlink(missing_ok=True)
    if not (stages := [event for event in events if event.kind in _STAGES]):
        return Program(commit=git.describe(folder))
    main = max(stages, key=lambda event: _STAGES.index(event.kind))
    is_own_script = (
        main.script
        and "site-packages" not in main.script
        and os.path.dirname(main.interpreter) != os.path.dirname(main.script)
    )
    reached: Any = main.kind
    return Program(
        reached=reached,
        unsupported=main.detail or None,
        commit=git.describe(os.path.dirname(main.script) if is_own_script else folder),
        interpreter=main.interpreter,
        versions={"python": main.python_version, **_packages(main.search_path)},
        ran_revision=any(event.kind == "from_revision" for event in events),
        checkouts_script=next((event.detail for event in events if event.kind == "checkouts_script"), None),
        modules_from_elsewhere=tuple(sorted({event.detail for event in events if event.kind == "from_elsewhere"})),
    )


def _packages(search_path: list[str]) -> dict[str, str]:
    """Return each package's version. Of two copies, the one that comes first on the path counts."""
    versions: dict[str, str] = {}
    for distribution in metadata.distributions(path=[entry for entry in search_path if os.path.isabs(entry)]):
        # Parsing each package's whole description would take a second in a large environment.
        header = (distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or "").partition("\n\n")[0]
        fields = dict(re.findall(r"^(Name|Version): *(\S+)", header, re.MULTILINE))
        if len(fields) == 2:
            versions.setdefault(re.sub(r"[-_.]+", "-", fields["Name"]).lower(), fields["Version"])
    return dict(sorted(versions.items()))
