"""Judges whether the gradients took the transport that the level of `interconnect` names."""

from factorbench.design.factors.base import Cell, Evidence, TrialReadings, verified_if
from factorbench.design.factors.gradients import summed_bytes
from factorbench.hardware import topology
from factorbench.links.curve import ring_share
from factorbench.protocol import EXCHANGED_BYTES
from factorbench.readers.nccl_log import NcclLog

_STRAY_SHARE = 0.05
"""The share of the gradients' bytes that an idle link may still carry, for barriers and for other programs."""
_STRAY_BYTES = 50e6
"""The bytes that an idle link may carry for a command, where the size of the gradients is unknown."""
_RATE_SLACK = 1.1
"""The factor by which a measured rate may exceed its limit, since a token bucket lets its first burst through."""


def ring_bytes(cell: Cell, readings: TrialReadings) -> float:
    """Return the bytes that all ranks together must send during the trial.

    In a ring all-reduce, each of n ranks sends 2(n−1)/n of the gradients in each step.
    """
    in_a_ring = cell.devices * ring_share(cell.devices) * summed_bytes(cell, readings)
    return (readings.ranks[0].least_sent_bytes or in_a_ring) * readings.steps + readings.counters.get(
        EXCHANGED_BYTES, 0
    )


def forces_nvls(cell: Cell) -> bool:
    """Return whether the level `nvls` leaves NCCL no other algorithm for an all-reduce.

    NVLS cannot average, or take the maximum of float32, and NCCL fails if no allowed algorithm can. A command may do
    both, and may bring an NCCL that knows only a plain list. There the evidence shows whether NVLS was chosen.
    """
    return cell.definition.command is None


def on_cuda(level: str, cell: Cell, readings: TrialReadings) -> Evidence:
    log, nvlink_bytes = readings.nccl, readings.nvlink_bytes
    nvls_used = log is not None and log.nvls_used
    if log is None or not (log.connections or nvls_used):
        return Evidence("unknown", "NCCL's log has no channel line")
    detail = "NCCL connected via " + ", ".join(sorted([*log.connections, "NVLS"] if nvls_used else log.connections))
    if log.nvls_channels:
        detail += f", with {log.nvls_channels} NVLS channels"
    detail += f"; {topology.describe(cell.links)}" if cell.links else ""
    if any(map(topology.nvlinks, cell.links)):
        detail += (
            "; NVLink counters unreadable" if nvlink_bytes is None else f"; {nvlink_bytes / 1e6:,.0f} MB on NVLink"
        )
    on_nvlink = (
        None if nvlink_bytes is None else nvlink_bytes > (_STRAY_SHARE * ring_bytes(cell, readings) or _STRAY_BYTES)
    )

    if level == "inherited":
        return Evidence("verified", detail)
    # Traffic between nodes always uses the network, so the other levels describe the transport inside each node.
    within_node = [transport for transport in log.transports if cell.nodes == 1 or transport != "net"]
    if nvls_used:
        if level != "nvls":
            return Evidence("contradicted", detail)
        within_node.append("p2p")
    if level != "socket" and cell.nodes == cell.devices:
        return verified_if(log.transports == ["net"], detail)
    if level in ("host", "socket"):
        tcp = all(via.startswith("NET/Socket") for via in log.connections)
        is_only_transport = within_node == ["shm"] if level == "host" else tcp
        return verified_if(is_only_transport and not log.nvls_channels and not on_nvlink, detail)

    # GPUs without NVLink may be too far apart for P2P, and NCCL is then right to stage their data through the host.
    allowed = {"p2p"} if all(map(topology.nvlinks, cell.links)) else {"p2p", "shm"}
    if "p2p" not in within_node or not allowed.issuperset(within_node):
        return Evidence("contradicted", detail)
    if bool(log.nvls_channels) != (level == "nvls"):
        return Evidence("contradicted", detail + ("" if log.nvls_channels else "; no NVLS channel"))
    if level == "nvls" and not nvls_used:
        return Evidence("contradicted", detail + "; NVLS was available, but no collective used it")
    if level == "nvls" and not forces_nvls(cell) and _connects_at_start(log):
        return Evidence("unknown", detail + "; this NCCL prepares NVLS whether or not a collective uses it")
    if topology.UNKNOWN in cell.links or (on_nvlink is False and any(map(topology.nvlinks, cell.links))):
        # `via P2P` covers NVLink and PCIe alike, and some GPUs' counters stay at zero.
        return Evidence("unknown", detail)
    return Evidence("verified", detail)


def _connects_at_start(log: NcclLog) -> bool:
    """Return whether NCCL sets up every algorithm when it starts, as it did before 2.22, and not on its first use."""
    is_old = log.version is not None and tuple(map(int, log.version.split(".")[:2])) < (2, 22)
    return is_old or "0" in (log.settings.get("NCCL_RUNTIME_CONNECT"), log.settings.get("NCCL_CUMEM_ENABLE"))


def on_cpu(level: str, bits_per_second: int | None, cell: Cell, readings: TrialReadings) -> Evidence:
    if cell.devices_share_a_process and cell.nodes == 1:
        return Evidence("not_applicable", "TensorFlow's CPU devices share one process")
    if not readings.ranks[0].gradient_bytes:
        return Evidence("not_applicable", "the program chooses its own way between ranks")
    if readings.socket_bytes is None:
        return Evidence("unknown", "this system does not count a socket's bytes")
    expected = ring_bytes(cell, readings)
    detail = (
        f"{readings.socket_bytes / 1e6:,.1f} MB on sockets and {readings.shm_bytes / 1e6:,.1f} MB through shared "
        f"memory, where the steps need {expected / 1e6:,.1f} MB"
    )
    if level == "shm":
        summed = cell.devices * summed_bytes(cell, readings) * readings.steps
        return verified_if(readings.shm_bytes >= summed and readings.socket_bytes < _STRAY_SHARE * expected, detail)
    over_socket = readings.socket_bytes >= (1 - _STRAY_SHARE) * expected and not readings.shm_bytes
    if level == "inherited":
        return Evidence("verified", detail)
    if bits_per_second is None:
        return verified_if(over_socket, detail)
    rate = 8 * readings.socket_bytes / cell.devices / readings.seconds
    detail += f"; {rate / 1e6:,.0f} Mbit/s for each rank, over whole steps"
    return verified_if(over_socket and rate <= _RATE_SLACK * bits_per_second, detail)
