"""Takes a snapshot of this host without root, and finds what in it would spoil an experiment.

A value that cannot be read is None.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from importlib import metadata
from pathlib import Path

from factorbench import frameworks
from factorbench.files import system_text
from factorbench.hardware import gpus, topology
from factorbench.hardware.host import Host

HostFacts = dict[str, str | None]
SNAPSHOT_FORMAT = 1
_CPU = "sys/devices/system/cpu"
_MIN_SHM_MIB = 1024
_HARMLESS = ("NCCL_DEBUG", "NCCL_VERSION", "NCCL_HOME", "NCCL_ROOT", "NCCL_LIB", "NCCL_INCLUDE")


def _distinct(paths: Iterable[Path]) -> str:
    return ", ".join(sorted({text for path in paths if (text := system_text(path))}))


def take(host: Host, variables: Mapping[str, str], root: Path = Path("/"), home: Path | None = None) -> HostFacts:
    """Return the host's snapshot. Pass only `variables` that are safe to record."""
    facts: HostFacts = {
        "system": host.system,
        "cpu.model": host.cpu,
        "cpu.processors": str(sum(map(len, host.cores))),
        "memory.gib": str(round(host.memory_bytes / 2**30)),
        "driver": host.inventory.driver or host.inventory.fault or "none",
        "gpu.count": None if host.inventory.fault else str(len(host.inventory.gpus)),
    }
    for package in frameworks.WITH_BACKEND:
        with contextlib.suppress(metadata.PackageNotFoundError):
            facts[f"software.{package}"] = metadata.version(package)
    facts |= _kernel(root) | _gpus(host, root) | {f"env.{name}": value for name, value in variables.items()}
    files = [root / "etc/nccl.conf", Path(variables.get("NCCL_CONF_FILE") or (home or Path.home()) / ".nccl.conf")]
    for file in files:
        # The environment wins over the user's file, and that over the system's.
        for name, value in re.findall(r"^\s*(NCCL_\w+)\s*=\s*(.*?)\s*$", system_text(file), re.MULTILINE):
            facts[f"env.{name}"] = variables.get(name, value)
    return facts


def _kernel(root: Path) -> HostFacts:
    groups = root / "sys/kernel/iommu_groups"
    states = sorted(root.glob(f"{_CPU}/cpu0/cpuidle/state*"))
    enabled = [system_text(state / "name") or "?" for state in states if system_text(state / "disable") != "1"]
    load, shm = system_text(root / "proc/loadavg"), None
    with contextlib.suppress(OSError):
        size = os.statvfs(root / "dev/shm")
        shm = str(size.f_blocks * size.f_frsize >> 20)
    return {
        "iommu": _distinct(groups.glob("*/type")) or ("off" if groups.is_dir() and not any(groups.iterdir()) else None),
        "cpu.governor": _distinct(root.glob(f"{_CPU}/cpu*/cpufreq/scaling_governor")) or None,
        "cpu.c_states": ", ".join(enabled) if states else None,
        "cpu.max_cstate": system_text(root / "sys/module/intel_idle/parameters/max_cstate") or None,
        "numa.nodes": str(len(list(root.glob("sys/devices/system/node/node[0-9]*"))) or "") or None,
        "numa.balancing": system_text(root / "proc/sys/kernel/numa_balancing") or None,
        "shm.mib": shm,
        "load": load.split()[0] if load else None,
    }


def _gpus(host: Host, root: Path) -> HostFacts:
    facts: HostFacts = {}
    if len(indices := [gpu.index for gpu in host.inventory.gpus]) > 1:
        facts["gpu.links"] = topology.describe(topology.between(indices, host.inventory.links))
    for gpu in host.inventory.gpus:
        settings = gpus.Sensors(gpu.uuid).settings()
        # NVML's bus ids are upper case with an eight-digit domain; those of sysfs are lower case with four.
        device = root / "sys/bus/pci/devices" / (settings.get("bus_id") or "unknown").lower()[-12:]
        near = any(core[0] in gpu.near_cores for core in host.cores)
        gpu_facts = {
            "name": gpu.name,
            "power_limit_watts": gpu.power_limit_watts and f"{gpu.power_limit_watts:.0f}",
            "default_power_limit_watts": settings.get("default_power_limit_watts"),
            "nvlinks_up": settings.get("nvlinks_up"),
            "pcie_width": system_text(device / "current_link_width"),
            "pcie_max_width": system_text(device / "max_link_width"),
            "numa_node": system_text(device / "numa_node"),
            "placement": ("near" if near else "far") if gpu.near_cores else None,
            "busy": "yes" if gpu.busy else "no",
        }
        facts |= {f"gpu{gpu.index}.{name}": value or None for name, value in gpu_facts.items()}
    return facts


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
