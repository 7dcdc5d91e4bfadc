"""Which form of a design runs on this host, and on which GPUs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from factorbench.design.model import Design
from factorbench.design.parse import DesignFile
from factorbench.errors import BadInput, RunFailed
from factorbench.hardware import selection, topology
from factorbench.hardware.host import Host
from factorbench.hardware.topology import Gpu


@dataclass(frozen=True)
class Fit:
    design: Design
    gpus: tuple[Gpu, ...]
    notes: tuple[str, ...]
    """What differs from the design as written, the weightiest first."""
    other_gpus: tuple[tuple[Gpu, ...], ...] = ()
    """Those of each further node."""


def fit(file: DesignFile, host: Host, environment: Mapping[str, str], platform: str | None = None) -> Fit:
    if platform is not None and platform in file.refusals:
        raise BadInput(file.refusals[platform])
    if platform == "cpu" or "cuda" not in file.forms:
        return Fit(file.forms["cpu"], (), (_rehearsal("This runs on the CPU"),))
    if host.inventory.fault:
        raise RunFailed(f"the NVIDIA driver does not answer ({host.inventory.fault}); mend it, or pass --platform cpu")

    design = file.forms["cuda"]
    allowed = selection.visible(host.inventory.gpus, environment)
    gpus = selection.choose(allowed, host.inventory.links, design.most_devices_on_a_node)
    if allowed and not gpus:
        raise RunFailed("every visible GPU is split by MIG; give whole GPUs, or pass --platform cpu")
    if design.most_nodes != 1 and gpus:
        # Cells that do not fit are skipped one by one: fewer GPUs would change what `nodes` means.
        others = tuple(_alike(node, gpus, host) for node in host.others)
        return replace(_on_gpus(design, tuple(gpus), host), other_gpus=others)
    needed = min(2, design.most_devices)
    if "devices" in design.factors:
        needed = max(needed, min(map(int, design.factors["devices"])))
    if len(gpus) >= needed:
        return _on_gpus(design, tuple(gpus), host)
    shortage = f"{needed} GPU{'s' * (needed > 1)} and {len(gpus) or 'none'} {'are' if len(gpus) > 1 else 'is'} visible"
    if platform == "cuda" or "cpu" not in file.forms:
        mend = f" ({file.refusals['cpu']})" if "cpu" in file.refusals else "; --platform cpu runs the CPU analogue"
        raise BadInput(f"{file.place}: on CUDA the design needs {shortage}{mend}")
    return Fit(file.forms["cpu"], (), (_rehearsal(f"The CUDA form needs {shortage}, so this is the CPU analogue"),))


def _alike(node: Host, gpus: Sequence[Gpu], first: Host) -> tuple[Gpu, ...]:
    """A further node's inventory holds only the GPUs that the job may use."""
    same = [gpu for gpu in node.inventory.gpus if gpu.name == gpus[0].name]
    if len(chosen := selection.choose(same, node.inventory.links, len(gpus))) < len(gpus):
        fault = f" ({node.inventory.fault})" if node.inventory.fault else ""
        raise RunFailed(
            f"{first.name} gives {len(gpus)} {gpus[0].name} and {node.name} gives {len(chosen)}{fault}; "
            "ask for nodes that are alike, with --gpus-per-node and --constraint"
        )
    return tuple(chosen)


def _rehearsal(start: str) -> str:
    return f"{start}: real training, but it says nothing about GPUs or NVLink."


def _on_gpus(design: Design, gpus: tuple[Gpu, ...], host: Host) -> Fit:
    notes = []
    if design.most_nodes == 1 and "devices" in design.fixed and len(gpus) < design.most_devices:
        notes.append(f"The design asks for {design.most_devices} GPUs; it runs on the {len(gpus)} that are visible.")
        design = design.model_copy(update={"fixed": design.fixed | {"devices": str(len(gpus))}})
    links = topology.between([gpu.index for gpu in gpus], host.inventory.links)
    if links and "interconnect" in design.factors and not all(map(topology.nvlinks, links)):
        notes.append(f"These GPUs have {topology.describe(links)}: where a pair has no NVLink, p2p means PCIe.")
    if design.schedule == "turns" and any(gpu.exclusive for gpu in gpus):
        notes.append("A GPU in exclusive-process mode cannot hold waiting arms, so trials run solo.")
        design = design.model_copy(update={"schedule": "solo"})
    return Fit(design, gpus, tuple(notes))
