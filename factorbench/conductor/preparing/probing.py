"""Runs `doctor --probe`, which is a few launches of short measurements under the host's own settings."""

from collections.abc import Mapping

from factorbench.conductor.preparing import device_locks, preflight
from factorbench.errors import RunFailed
from factorbench.frameworks import TORCH
from factorbench.hardware import selection
from factorbench.hardware.host import Host
from factorbench.protocol import LOOPBACK

LAUNCHES = 4


def probe(host: Host, inherited: Mapping[str, str]) -> dict[str, list[float]]:
    """Return each measured rate in each launch, by the name of the measurement."""
    if TORCH.name not in host.interpreters:
        raise RunFailed("--probe needs torch; `make setup` or the package's [torch] extra adds it")
    gpus = selection.visible(host.inventory.gpus, inherited)
    variables = {"GLOO_SOCKET_IFNAME": LOOPBACK, **inherited}
    variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.uuid for gpu in gpus)
    rates: dict[str, list[float]] = {}
    with device_locks.lock_devices(gpus, (processor for core in host.cores for processor in core)):
        for _ in range(LAUNCHES):
            answer, tail = preflight.ask(
                host.interpreters[TORCH.name],
                "torch_backend.host_probes",
                [f"gpu{gpu.index}" for gpu in gpus],
                variables,
            )
            if answer is None:
                raise RunFailed(f"the probe failed:\n{tail}")
            for part, rate in answer.items():
                rates.setdefault(part, []).append(rate)
    return rates
