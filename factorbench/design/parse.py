"""From a design's YAML to its form on each platform. Every error names its line."""

import math
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from factorbench import workloads
from factorbench.design import factors, source, values
from factorbench.design.model import DEFAULT_TIMING, MOST_TRIALS, Design, Timing, Workload
from factorbench.design.source import Node
from factorbench.errors import BadInput, unknown
from factorbench.readers.text import encoding_of

_LARGEST_BYTES = 1 << 18
_FRAMEWORKS = {"tf": "tensorflow", "keras": "tensorflow", "pytorch": "torch"}


def platform_of(text: str) -> str:
    return values.word("platform", text, ("cpu", "cuda"), {"gpu": "cuda"})


def schedule_of(text: str) -> str:
    return values.word("schedule", text, ("turns", "solo"))


def _name(text: str) -> str:
    text = unicodedata.normalize("NFC", text)
    if not re.fullmatch(r"\w[\w .+-]{0,79}", text):
        raise ValueError(f"{text!r} will name a folder, so use up to 80 letters, digits, spaces and . _ + -")
    return text


_SCALARS: dict[str, Callable[[str], object]] = {
    "name": _name,
    "question": str,
    "blocks": values.whole,
    "solo_blocks": lambda text: values.whole(text, least=0),
    "seed": lambda text: values.whole(text, least=0, most=2**63),
    "margin": values.margin,
    "schedule": schedule_of,
    "scaling": lambda text: values.word("scaling", text, ("weak", "strong")),
    "threads": lambda text: values.whole(text, most=4096),
    "timeout": values.seconds,
}
_TIMING: dict[str, Callable[[str], object]] = {
    "seconds": values.seconds,
    "turn_seconds": values.seconds,
    "lead_in_seconds": lambda text: values.seconds(text, zero=True),
    "warm_up_seconds": lambda text: values.seconds(text, zero=True),
    "rounds": lambda text: values.whole(text, most=100_000),
    "steps": lambda text: values.whole(text, most=1_000_000),
}
_KEYS = ("workloads", "factors", "fixed", "controls", "timing", *_SCALARS)


@dataclass(frozen=True)
class DesignFile:
    place: str
    text: str
    forms: Mapping[str, Design]
    """By platform."""
    refusals: Mapping[str, str]
    """For a platform on which the design has no form, why."""


def bundled() -> dict[str, Path]:
    folder = Path(str(resources.files("factorbench"))) / "experiments"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read(name: str) -> DesignFile:
    """`name` is a file or a bundled design."""
    path = Path(name).expanduser()
    if not path.is_file():
        if name in bundled():
            return parse(bundled()[name].read_text("utf-8"), f"{name}.yaml")
        if path.is_dir():
            raise BadInput(f"{name}: a folder, not a design file")
        raise BadInput(f"{name}: no such file" if path.suffix or "/" in name else unknown("design", name, bundled()))
    try:
        if path.stat().st_size > _LARGEST_BYTES:
            raise BadInput(f"{name}: over {_LARGEST_BYTES >> 10} KiB, too large to be a design")
        data = path.read_bytes()
    except OSError as error:
        raise BadInput(f"{name}: {error.strerror}") from error
    try:
        return parse(data.decode(encoding_of(data)), name)
    except UnicodeDecodeError:
        return parse(data.decode("cp1252", errors="replace"), name)


def parse(text: str, file: str) -> DesignFile:
    root = source.load(text, file)
    keys = _known(root, "a design", (*_KEYS, "platform", "cpu"))
    only = keys.pop("platform").read("platform", platform_of) if "platform" in keys else None
    on_cpu = _known(keys.pop("cpu"), "cpu", _KEYS) if "cpu" in keys else None
    stem = re.sub(r"[^\w.+-]+", "-", Path(file).stem).strip("-.") or "design"

    forms: dict[str, Design] = {}
    refusals: dict[str, str] = {}
    for platform, chosen in (("cuda", keys), ("cpu", keys | (on_cpu or {}))):
        design, foreign = _form(root, chosen, platform, stem)
        if only not in (None, platform):
            refusals[platform] = f"{file}: the design says `platform: {only}`"
        elif foreign is None:
            forms[platform] = design
        elif only or (platform == "cpu" and on_cpu is not None):
            raise foreign
        else:
            refusals[platform] = str(foreign)
    if not forms:
        raise BadInput(f"{refusals['cuda']}\n{refusals['cpu']}")
    return DesignFile(file, text, forms, refusals)


def _known(node: Node, what: str, keys: Collection[str]) -> dict[str, Node]:
    entries = dict(node.entries(what))
    for key, value in entries.items():
        if key not in keys:
            is_factor = "factors" in keys and (key in factors.BUILT_IN or key.startswith("env."))
            raise value.error(f"{key!r} belongs under `factors` or `fixed`" if is_factor else unknown("key", key, keys))
    return entries


def _form(root: Node, keys: Mapping[str, Node], platform: str, stem: str) -> tuple[Design, BadInput | None]:
    """The design on `platform`, and the first of its levels that belongs to the other one."""
    if "workloads" not in keys:
        raise root.error("the design has no `workloads`; add a line such as `workloads: [ncf]`")
    nothing = Node(root.place, None)
    varied_nodes = keys.get("factors", nothing).entries("factors")
    fixed_nodes = dict(keys.get("fixed", nothing).entries("fixed"))
    if "scaling" in fixed_nodes:
        keys = {**keys, "scaling": fixed_nodes.pop("scaling")}
    levels = {name: _levels(name, node) for name, node in varied_nodes.items()}
    for name, node in fixed_nodes.items():
        if name in levels:
            raise node.error(f"{name!r} is both a factor and fixed; remove one")
        levels[name] = _levels(name, node)
        if len(levels[name]) > 1:
            raise node.error(f"{name!r} is fixed, so it takes one level; move it under `factors` to vary it")
    varied = {name: each for name, each in levels.items() if len(each) > 1}
    if "devices" in varied and "scaling" not in keys:
        raise varied_nodes["devices"].error(
            "varying `devices` needs `scaling: weak` (the same batch on each device) or `strong` (the same in all)"
        )

    fields: dict[str, Any] = {key: keys[key].read(key, read) for key, read in _SCALARS.items() if key in keys}
    if "timeout" in fields:
        fields["timeout_seconds"] = fields.pop("timeout")
    fields.setdefault("solo_blocks", 3 if platform == "cuda" and varied else 0)
    listed = _workloads(keys["workloads"], batch_is_set="batch" in levels)
    design = Design.model_validate(
        {"name": stem}
        | fields
        | {
            "platform": platform,
            "workloads": listed,
            "factors": varied,
            "fixed": _fixed(levels, platform),
            "controls": _controls(keys.get("controls"), listed, bool(varied)),
            "timing": _timing(keys.get("timing", nothing), platform),
        }
    )
    check_size(design, keys.get("blocks", keys.get("factors", root)).place)

    for name, node in (varied_nodes | fixed_nodes).items():
        for level in levels[name]:
            if (home := factors.named(name).platform(level)) not in (None, platform):
                mend = "; give the CPU's levels under `cpu:`" if platform == "cpu" else ""
                return design, node.error(f"{name} {level!r} exists on {home} only, not on {platform}{mend}")
    return design, None


def check_size(design: Design, place: str) -> None:
    cells = len(design.workloads) * math.prod(map(len, design.factors.values()))
    if (trials := cells * design.blocks) > MOST_TRIALS or cells * design.solo_blocks > MOST_TRIALS:
        raise BadInput(
            f"{place}: {cells:,} cells in {max(design.blocks, design.solo_blocks):,} blocks make "
            f"{max(trials, cells * design.solo_blocks):,} trials, and the most is {MOST_TRIALS:,}"
        )


def _listed(node: Node, what: str, commas: bool = True) -> list[Node]:
    """A list, also where it was typed without its brackets."""
    if commas and isinstance(node.value, str) and re.search(r",(?!\d{3}\b)", node.value):
        return [Node(node.place, part.strip()) for part in node.value.split(",")]
    return node.items(what)


def _levels(name: str, node: Node) -> tuple[str, ...]:
    try:
        factor = factors.named(name)
    except ValueError as error:
        raise node.error(str(error)) from None
    found: dict[str, None] = {}
    # A variable's value may hold commas of its own.
    for item in _listed(node, name, commas=not name.startswith("env.")):
        if (level := item.read(name, factor.parse)) in found:
            raise item.error(f"{name} lists {level!r} twice")
        found[level] = None
    if name == "compiler" and "on" in found and found.keys() & {"xla", "inductor"}:
        raise node.error("compiler 'on' already means xla for TensorFlow and inductor for torch")
    return tuple(found)


def _fixed(levels: Mapping[str, tuple[str, ...]], platform: str) -> dict[str, str]:
    defaults = {
        "interconnect": "inherited",
        "precision": "fp32",
        "compiler": "none",
        "devices": "2" if "interconnect" in levels else "1",
        "size": "full" if platform == "cuda" else "small",
        "placement": "auto",
    }
    given = {name: each[0] for name, each in levels.items() if len(each) == 1}
    return {name: level for name, level in defaults.items() if name not in levels} | given


def _workload(text: str) -> Workload:
    given, _, named_framework = text.partition(":")
    name = values.word("workload", given, workloads.NAMES, {"resnet-50": "resnet50", "all-reduce": "allreduce"})
    framework = values.word("framework", named_framework or "torch", workloads.FRAMEWORKS, _FRAMEWORKS)
    if framework not in workloads.spec(name).frameworks:
        raise ValueError(f"{name} has no {framework} form; it has {' and '.join(workloads.spec(name).frameworks)}")
    return Workload(name=name, framework=framework)


def _workloads(node: Node, batch_is_set: bool) -> tuple[Workload, ...]:
    found: dict[str, Workload] = {}
    for item in _listed(node, "workloads"):
        if isinstance(item.value, dict) and item.value.keys() & set(workloads.NAMES) and len(item.value) == 1:
            # `resnet50: tensorflow`, with a space, is a mapping to YAML.
            ((name, framework),) = item.value.items()
            item = Node(item.place, f"{name}:{framework.read(name, str)}")
        if isinstance(item.value, dict):
            keys = _known(item, "a workload", ("name", "batch"))
            workload = keys.get("name", Node(item.place, None)).read("a workload's name", _workload)
            if "batch" in keys:
                if batch_is_set:
                    raise keys["batch"].error("the design also sets `batch` for all workloads; remove one")
                workload = workload.model_copy(update={"batch": keys["batch"].read("batch", values.whole)})
        else:
            workload = item.read("workloads", _workload)
        if workload.label in found:
            raise item.error(f"workloads lists {workload.label!r} twice")
        found[workload.label] = workload
    return tuple(found.values())


def _controls(node: Node | None, listed: tuple[Workload, ...], by_default: bool) -> str | None:
    def read(text: str) -> str | None:
        if text.casefold() in (*values.ON, *values.OFF, "none"):
            return listed[-1].label if text.casefold() in values.ON else None
        if (label := _workload(text).label) not in [workload.label for workload in listed]:
            raise ValueError(f"{label!r} is not among the design's workloads")
        return label

    return read("on" if by_default else "off") if node is None else node.read("controls", read)


def _timing(node: Node, platform: str) -> Timing:
    given = {key: value.read(key, _TIMING[key]) for key, value in _known(node, "timing", _TIMING).items()}
    return DEFAULT_TIMING[platform].model_copy(update=given)
