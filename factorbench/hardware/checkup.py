"""Finds the settings in a host's snapshot that would spoil an experiment, or make two identical hosts differ."""

import re
from collections.abc import Iterator

from factorbench.hardware.snapshot import HostFacts

_MIN_SHM_MIB = 1024
_HARMLESS = ("NCCL_DEBUG", "NCCL_VERSION", "NCCL_HOME", "NCCL_ROOT", "NCCL_LIB", "NCCL_INCLUDE")


def concerns(facts: HostFacts) -> list[dict[str, str]]:
    return [{"fact": key, "value": str(facts[key]), "why": why} for key, why in _find_concerns(facts)]


def _find_concerns(facts: HostFacts) -> Iterator[tuple[str, str]]:
    def fact(key: str) -> str:
        return facts.get(key) or ""

    if facts.get("gpu.count", "") is None:
        yield "driver", "the NVIDIA driver does not answer"
    if "DMA" in fact("iommu"):
        yield (
            "iommu",
            "the IOMMU translates DMA, which can slow or hang PCIe peer-to-peer; `iommu=pt` passes it through",
        )
    if fact("cpu.governor") not in ("", "performance"):
        yield "cpu.governor", "clocks follow the load, so a rank that launches kernels may run slowly and unevenly"
    if fact("cpu.c_states") and not re.search(r"C[2-9]", fact("cpu.c_states")):
        yield "cpu.c_states", "idle cores cannot sleep deeply, which can keep the busy ones from their turbo clocks"
    elif fact("cpu.max_cstate") == "1":
        yield "cpu.max_cstate", "idle cores stop at C1, which can keep the busy ones from their turbo clocks"
    if fact("numa.balancing") not in ("", "0") and fact("numa.nodes") not in ("", "1"):
        yield "numa.balancing", "the kernel moves pages between NUMA nodes while a job runs"
    if fact("shm.mib") and int(fact("shm.mib")) < _MIN_SHM_MIB:
        yield "shm.mib", "/dev/shm is too small for NCCL's shared-memory transport; give Docker --shm-size=1g"
    if fact("load") and float(fact("load")) > max(1, int(fact("cpu.processors") or 1) / 4):
        yield "load", "other programs are busy on this host"
    for key, value in facts.items():
        if key == "env.NCCL_NVLS_DISABLE":
            yield key, "no release of NCCL reads this; the real variable is NCCL_NVLS_ENABLE=0"
        elif key.startswith("env.NCCL_") and not key[4:].startswith(_HARMLESS):
            yield key, "set in the environment or in an nccl.conf, and so in every NCCL job here"
        elif value and re.fullmatch(r"gpu\d+\.\w+", key) and (why := _of_gpu(facts, key, value)):
            yield key, why


def _of_gpu(facts: HostFacts, key: str, value: str) -> str | None:
    gpu, _, name = key.partition(".")
    usual_watts = facts.get(f"{gpu}.default_power_limit_watts") or "0"
    max_width = facts.get(f"{gpu}.pcie_max_width") or "0"
    if name == "power_limit_watts" and float(value) < float(usual_watts):
        return f"capped below its default of {usual_watts} W"
    if name == "pcie_width" and value.isdecimal() and max_width.isdecimal() and int(value) < int(max_width):
        return f"its PCIe link has {value} of its {max_width} lanes"
    if name == "nvlinks_up" and len(set(counts := value.split(" of "))) > 1:
        if counts[0] == "0":
            return "no NVLink is up, which is normal only for a card without a bridge"
        return "NVLinks are down"
    if name == "placement" and value == "far":
        return "none of this job's cores lie on the GPU's NUMA node"
    return "another program is using it" if name == "busy" and value == "yes" else None
