"""Describes GPUs and the links between them, in the terms of `nvidia-smi topo -m`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations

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


@dataclass(frozen=True)
class GpuSettings:
    """The settings of a GPU that `doctor` shows beyond its inventory. A value that could not be read is None."""

    bus_id: str | None = None
    default_power_limit_watts: float | None = None
    links_up: list[bool] | None = None
    """For each NVLink that the GPU has, whether it is up."""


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


def quality(indices: Sequence[int], links: Links) -> tuple[int, int, int]:
    """Return a sort key in which higher is better connected.

    It compares the number of pairs on NVLink, then the number of NVLinks, and then the distance over PCIe.
    """
    pair_links = between(indices, links)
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
