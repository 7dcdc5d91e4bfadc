"""Describes GPUs and their links, in the terms of `nvidia-smi topo -m`, and chooses the GPUs for a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations

from factorbench.errors import BadInput

Links = Mapping[tuple[int, int], str]
"""The link for each pair of GPU indices, lower index first: `NV2` for two NVLinks, or else the PCIe distance."""

PCIE_DISTANCES = ("PIX", "PXB", "PHB", "NODE", "SYS")
UNKNOWN = "unknown"


@dataclass(frozen=True)
class Gpu:
    index: int
    """The index that NVML gives it, which follows the PCI bus and ignores `CUDA_VISIBLE_DEVICES`."""
    uuid: str
    name: str
    memory_bytes: int | None = None
    capability: tuple[int, int] | None = None
    near_cores: tuple[int, ...] = ()
    power_limit_watts: float | None = None
    on_nvswitch: bool = False
    busy: bool = False
    exclusive: bool = False
    mig: bool = False
    no_peer_access: tuple[int, ...] = ()
    """The indices of the GPUs whose memory NVML says that this one cannot read directly."""


@dataclass(frozen=True)
class Inventory:
    gpus: tuple[Gpu, ...] = ()
    links: dict[tuple[int, int], str] = field(default_factory=dict)
    driver: str | None = None
    fault: str | None = None
    """The error from a driver that is installed but did not answer."""


def nvlinks(link: str) -> int:
    return int(link[2:]) if link.startswith("NV") else 0


def lack_peer_access(gpus: Sequence[Gpu]) -> bool:
    """Return whether there are several GPUs and no two of them can use P2P, as on GeForce cards."""
    return len(gpus) > 1 and all(b.index in a.no_peer_access for a, b in combinations(gpus, 2))


def beyond_default_p2p(links: Sequence[str]) -> bool:
    """Return whether GPUs without NVLink are so far apart that NCCL, by default, stages data through the host."""
    return not any(map(nvlinks, links)) and any(link not in ("PIX", "PXB") for link in links)


def between(indices: Sequence[int], links: Links) -> tuple[str, ...]:
    """Return the link between each pair of these GPUs."""
    return tuple(links.get(pair, UNKNOWN) for pair in combinations(sorted(indices), 2))


def _connection(gpus: Sequence[Gpu], links: Links) -> tuple[int, int, int]:
    """Return a sort key in which higher is better connected.

    It compares the number of pairs on NVLink, then the number of NVLinks, and then the distance over PCIe.
    """
    pair_links = between([gpu.index for gpu in gpus], links)
    distances = (*PCIE_DISTANCES, UNKNOWN)
    return (
        sum(nvlinks(link) > 0 for link in pair_links),
        sum(map(nvlinks, pair_links)),
        -sum(distances.index(link) for link in pair_links if not nvlinks(link)),
    )


def describe(pair_links: Sequence[str]) -> str:
    nvlink_pairs = sum(nvlinks(link) > 0 for link in pair_links)
    kinds = ", ".join(sorted(set(pair_links)))
    if not nvlink_pairs:
        return "links unknown" if UNKNOWN in pair_links else f"PCIe only ({kinds})"
    if nvlink_pairs == len(pair_links):
        return f"NVLink ({kinds})"
    return f"NVLink on {nvlink_pairs} of {len(pair_links)} pairs ({kinds})"


def visible(gpus: Sequence[Gpu], environment: Mapping[str, str]) -> list[Gpu]:
    """Return the GPUs that `CUDA_VISIBLE_DEVICES` allows. As in CUDA, an entry of -1 ends the list."""
    allowed = environment.get("CUDA_VISIBLE_DEVICES")
    if allowed is None:
        return list(gpus)
    visible_gpus: list[Gpu] = []
    for entry in (part.strip() for part in allowed.split(",")):
        if entry in ("", "-1", "NoDevFiles") or not gpus:
            break
        if (gpu := _named(entry, gpus, environment)) not in visible_gpus:
            visible_gpus.append(gpu)
    return visible_gpus


def _named(entry: str, gpus: Sequence[Gpu], environment: Mapping[str, str]) -> Gpu:
    where = f"CUDA_VISIBLE_DEVICES names {entry!r}"
    if entry.startswith("MIG-"):
        raise BadInput(f"{where}, a MIG slice; slices have no peer access, so give whole GPUs or --platform cpu")
    if entry.isdecimal():
        if len({gpu.name for gpu in gpus}) > 1 and environment.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
            raise BadInput(
                f"{where}, but CUDA numbers GPUs of different models in its own order; "
                "use the UUIDs from `nvidia-smi -L`, or set CUDA_DEVICE_ORDER=PCI_BUS_ID"
            )
        matches = [gpu for gpu in gpus if gpu.index == int(entry)]
    else:
        matches = [gpu for gpu in gpus if gpu.uuid.startswith(entry)]
    if len(matches) != 1:
        raise BadInput(f"{where}, which matches {len(matches)} of this host's {len(gpus)} GPUs; see `nvidia-smi -L`")
    return matches[0]


def choose(gpus: Sequence[Gpu], links: Links, count: int) -> list[Gpu]:
    """Return up to `count` GPUs of one model, preferring idle ones and then the best connected.

    A cell with fewer devices takes the first few, so each GPU in the list is the best connected to those before it.
    """
    whole = [gpu for gpu in gpus if not gpu.mig]
    models = [[gpu for gpu in whole if gpu.name == name] for name in dict.fromkeys(gpu.name for gpu in whole)]
    subsets = [subset for model in models for subset in combinations(model, min(count, len(model)))]
    if not subsets:
        return []
    best = max(
        subsets,
        key=lambda subset: (
            len(subset),
            sum(not gpu.busy for gpu in subset),
            _connection(subset, links),
            subset[0].capability or (),
        ),
    )
    ordered = list(max(combinations(best, min(2, len(best))), key=lambda pair: _connection(pair, links)))
    while rest := [gpu for gpu in best if gpu not in ordered]:
        ordered.append(max(rest, key=lambda gpu: _connection([*ordered, gpu], links)))
    return ordered
