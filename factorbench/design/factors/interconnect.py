"""The way by which ranks sum their gradients."""

import re
from collections.abc import Mapping

from factorbench.design import values
from factorbench.design.factors import emulation, transport_evidence
from factorbench.design.factors.base import Cell, Evidence, Factor, TrialReadings, verified_if
from factorbench.errors import UnknownName
from factorbench.frameworks import TORCH
from factorbench.hardware import topology
from factorbench.hardware.host import Host
from factorbench.links import choosing
from factorbench.links.named import NAMED
from factorbench.protocol import EMULATED, LINK_COUNTERS, NO_STAND_IN

_SWITCHES = ("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NCCL_NVLS_ENABLE", "NCCL_NET_DISABLE_INTRA")
# NVLS survives the loss of P2P, and NCCL then prefers a fast adapter to shared memory: so each level sets all four.
_POSITIONS = {"p2p": "0001", "nvls": "0011", "host": "1001", "socket": "1100"}
_PLATFORMS = {"p2p": "cuda", "nvls": "cuda", "host": "cuda", "shm": "cpu"}
_RATE = re.compile(r"(\d+\.?\d*)\s*([kmg])(?:bit(?:/s)?|bps)")
_BITS = {"g": 10**9, "m": 10**6, "k": 10**3}
_PLAIN_LEVELS = ("inherited", "p2p", "nvls", "host", "socket", "shm")
_MISNOMERS = {name: f"'{EMULATED}{name}' emulates that link" for name in NAMED if name not in _PLAIN_LEVELS} | {
    "nvlink": "use 'p2p', which takes NVLink wherever the GPUs have it, or 'emulated@nvlink' on one GPU",
    "pcie": "no setting gives PCIe P2P between NVLinked GPUs; 'host' stages through host memory, and "
    "'emulated@pcie' emulates it",
    "emulated": "name the link, as in 'emulated@nvlink' or 'emulated@100gbit'",
}


def bits_per_second(level: str) -> int | None:
    """Return the limit of a `socket@RATE` level, or None for any other level."""
    kind, _, rate = level.partition("@")
    match = _RATE.fullmatch(rate.strip()) if kind.strip() == "socket" else None
    return round(float(match[1]) * _BITS[match[2]]) if match else None


class Interconnect(Factor):
    name = "interconnect"
    summary = "how ranks sum their gradients"
    levels = (*_PLAIN_LEVELS, "socket@RATE", "emulated@LINK")
    default_level = "inherited"
    for_commands = "unless_placeholder"
    needs_several_devices = True
    default_devices = 2

    def parse(self, text: str) -> str:
        folded = text.casefold()
        if folded in _MISNOMERS:
            raise UnknownName(f"unknown interconnect {text!r}; {_MISNOMERS[folded]}")
        kind, at_sign, link = text.partition("@")
        if not at_sign:
            return values.word("interconnect", text, _PLAIN_LEVELS)
        if values.word("interconnect", kind.strip() + at_sign, ("socket@", EMULATED)) == EMULATED:
            return EMULATED + self._parse_link(link.strip())
        bits = bits_per_second(folded)
        if bits is None or not 10**6 <= bits <= 10**11:
            raise ValueError(f"expected a rate from 1mbit to 100gbit, such as socket@250mbit, not {text!r}")
        prefix = "g" if bits >= 10**9 else "m"
        return f"socket@{bits / _BITS[prefix]:g}{prefix}bit"

    def _parse_link(self, text: str) -> str:
        if not text.casefold().startswith(emulation.LIKE):
            return "none" if text.casefold() == "none" else choosing.spelling(text)
        real_level = self.parse(text[len(emulation.LIKE) :].strip())
        if emulation.is_emulated(real_level):
            raise ValueError(f"'{emulation.LIKE}' takes a real level, as in '{EMULATED}{emulation.LIKE}p2p'")
        return emulation.LIKE + real_level

    def platform(self, level: str) -> str | None:
        level = emulation.real_level(level) or level
        return "cpu" if bits_per_second(level) else _PLATFORMS.get(level)

    def skip_reason(self, cell: Cell, host: Host) -> str | None:
        level = cell.levels[self.name]
        if cell.devices == 1 or level == "inherited" or cell.link:
            return None
        if cell.nodes > 1 and (level == "shm" or "@" in level):
            return f"{level} exists inside one host only; use socket"
        if cell.platform == "cpu" and cell.devices_share_a_process and cell.nodes == 1:
            return "TensorFlow's CPU devices share one process, so no interconnect lies between them"
        if level == "p2p" and topology.lack_peer_access(cell.gpus[cell.on_node(0)]):
            return "NVML says that these GPUs have no peer-to-peer access"
        if level == "nvls":
            return _nvls_skip_reason(cell, host)
        return host.why_no_namespaces() if "@" in level else None

    def variables(self, cell: Cell) -> Mapping[str, str]:
        level = cell.levels[self.name]
        if cell.platform == "cpu" or level == "inherited" or emulation.is_emulated(level):
            return {}
        # Unsetting a variable would let nccl.conf supply it, so every switch is given a value.
        switches = dict(zip(_SWITCHES, _POSITIONS[level], strict=True)) | {"NCCL_MNNVL_ENABLE": "0"}
        if level == "socket":
            switches["NCCL_NET"] = "Socket"
        if level == "p2p" and topology.beyond_default_p2p(cell.links):
            switches["NCCL_P2P_LEVEL"] = "SYS"
        if level == "nvls" and cell.devices > cell.nodes:
            switches["NCCL_ALGO"] = _nvls_algorithms(cell)
        return switches

    def reaches_command(self, cell: Cell) -> bool:
        """NCCL is steered by variables, while the CPU's levels need a hook inside the program."""
        return cell.platform == "cuda" or cell.levels[self.name] == "inherited"

    def judge(self, cell: Cell, readings: TrialReadings) -> Evidence:
        level = cell.levels[self.name]
        if cell.devices == 1:
            return Evidence("not_applicable", "one device sends nothing")
        if not cell.trains and not readings.ranks[0].gradient_bytes:
            return Evidence("not_applicable", "this kernel sends nothing")
        if level == NO_STAND_IN:
            has_stand_in = any(name in readings.counters for name in LINK_COUNTERS)
            return verified_if(
                not has_stand_in, f"DDP ran on one rank {'with' if has_stand_in else 'without'} a stand-in"
            )
        if cell.link:
            return emulation.judge(cell, cell.link, readings)
        if cell.platform == "cuda":
            return transport_evidence.on_cuda(level, cell, readings)
        return transport_evidence.on_cpu(level, bits_per_second(level), cell, readings)


def _nvls_algorithms(cell: Cell) -> str:
    nvls = "nvls" if cell.nodes == 1 else "nvlstree"
    # Left alone, NCCL's tuner takes the ring on a few GPUs. NVLS has no broadcast, so the others keep theirs.
    return f"ring,tree;allreduce:{nvls}" if transport_evidence.forces_nvls(cell) else f"ring,{nvls}"


def _nvls_skip_reason(cell: Cell, host: Host) -> str | None:
    if not all(gpu.on_nvswitch and (gpu.capability or (0, 0)) >= (9, 0) for gpu in cell.gpus):
        return "NVLink SHARP needs Hopper or later GPUs on an NVSwitch"
    if cell.devices == cell.nodes:
        return "NVLink SHARP works among the GPUs of one node, and each node has only one"
    if cell.levels.get("parallelism") in ("sharded", "pipeline", "expert", "tables"):
        return f"nvls applies to all-reduces, and {cell.levels['parallelism']} parallelism moves its data otherwise"
    version = host.torch_nccl_version() if cell.framework is TORCH else None
    if version is not None and version < (2, 24):
        return f"NCCL {version[0]}.{version[1]} cannot force only the all-reduces onto NVLink SHARP; 2.24 can"
    if version is not None and version < (2, 28) and cell.devices == 2 * cell.nodes:
        return f"NCCL {version[0]}.{version[1]} uses NVLink SHARP on three GPUs or more; 2.28 does on two"
    return None


FACTOR = Interconnect()
