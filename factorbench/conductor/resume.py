"""Whether a run may go on in a folder, and which folder that is when none is named."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from factorbench.conductor.group import now
from factorbench.design.plan import Plan
from factorbench.errors import BadInput
from factorbench.hardware import topology
from factorbench.store import folder
from factorbench.store.records import Machine, RunRecord, Software

RUNS = Path("runs")
_FREE_TO_CHANGE = {"blocks", "timeout_seconds", "question"}


def record_of(plan: Plan, software: Software, warnings: list[str]) -> RunRecord:
    host = plan.host
    return RunRecord(
        started=now(),
        design=plan.design,
        blocks=plan.design.blocks,
        groups={name: len(entries) for name, entries in plan.groups.items()},
        machine=Machine(
            name=host.name,
            system=host.system,
            cpu=host.cpu,
            processors=sum(map(len, host.cores)),
            memory_bytes=host.memory_bytes,
            driver=host.inventory.driver,
            gpus=plan.gpus,
            links=topology.between([gpu.index for gpu in plan.gpus], host.inventory.links),
        ),
        software=software,
        notes=plan.notes,
        warnings=tuple(warnings),
        skipped=plan.skipped,
    )


def differences(old: RunRecord, new: RunRecord) -> list[str]:
    """What forbids resuming. The host's name may change, since a batch system gives whichever node is free."""
    before, after = dict(_identity(old)), dict(_identity(new))
    return [
        f"{name} was {before.get(name, 'absent')} and is {after.get(name, 'absent')}"
        for name in before | after
        if before.get(name) != after.get(name)
    ]


def _identity(record: RunRecord) -> Iterator[tuple[str, str]]:
    for name, value in record.design.model_dump(mode="json", exclude=_FREE_TO_CHANGE).items():
        if isinstance(value, dict):
            yield from ((f"{name}.{key}", str(each)) for key, each in value.items())
        else:
            yield name, str(value)
    yield "the trials in each group", str(dict(sorted(record.groups.items())))
    yield "factorbench's source", record.software.source_sha256[:12]
    for framework, versions in record.software.frameworks.items():
        yield from ((name if name == framework else f"{framework}'s {name}", each) for name, each in versions.items())
    yield "the CPU", f"{record.machine.cpu} with {record.machine.processors} processors"
    if record.machine.gpus:
        yield "the GPUs", f"{len(record.machine.gpus)} {record.machine.gpus[0].name}"
        yield "the links", ", ".join(sorted(record.machine.links))
        yield "the driver", str(record.machine.driver)


def default_folder(plan: Plan, record: RunRecord) -> Path:
    """The latest run of this design if it is unfinished, or else a new folder."""
    numbered = numbered_folders(RUNS, f"{plan.design.name.replace(' ', '-')}-{plan.design.platform}")
    *earlier, fresh = numbered
    for path in reversed(earlier):
        try:
            old = folder.read_record(path)
        except BadInput:
            continue
        if not differences(old, record) and old.blocks == record.blocks:
            done = folder.counted(folder.read_attempts(path)[0])
            whole = all((group.block, group.name) in done for group in itertools.chain.from_iterable(plan.blocks()))
            return fresh if whole else path
    return fresh


def numbered_folders(parent: Path, stem: str) -> list[Path]:
    """Those named `stem-NNN`, in order, and then the next, which does not exist yet."""
    ends = [path.name.removeprefix(f"{stem}-") for path in parent.glob(f"{stem}-*")]
    numbers = sorted(int(end) for end in ends if end.isdecimal())
    return [parent / f"{stem}-{number:03d}" for number in [*numbers, max(numbers, default=0) + 1]]
