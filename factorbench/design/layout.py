"""Assigns GPUs and cores to each cell, on this host or on the nodes of a job."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from factorbench.design import factors
from factorbench.design.factors import compiler, emulation, nodes, placement, revision
from factorbench.design.factors.base import Cell
from factorbench.design.model import AUTO_BATCH, Design, Workload
from factorbench.hardware import cores, topology
from factorbench.hardware.host import Host
from factorbench.hardware.topology import Gpu
from factorbench.links.curve import Link

_MAX_CPU_THREADS, _MAX_CORES_FOR_A_GPU = 4, 8


class DeviceLayout:
    """Builds cells. All ranks get the same number of threads and cores, so that neither confounds a factor."""

    def __init__(self, design: Design, gpus: Sequence[tuple[Gpu, ...]], host: Host) -> None:
        """Work out the threads and cores for each rank. `gpus` holds the chosen GPUs of each node."""
        self._design, self._gpus, self._host = design, gpus, host
        if design.platform == "cuda":
            self.threads, self._max_devices_per_node = design.threads or 1, min(map(len, gpus))
            pools = [
                [placement.pool(level, gpu, node.cores) for gpu in node_gpus]
                for level in design.levels("placement")
                for node_gpus, node in zip(gpus, host.nodes, strict=True)
            ]
            widths = [cores.widest(level_pools) for level_pools in pools if all(level_pools)]
            self._cores_per_rank = min([max(_MAX_CORES_FOR_A_GPU, self.threads), *widths])
            return
        processors = min(sum(map(len, node.cores)) for node in host.nodes)
        self._max_devices_per_node = processors // (design.threads or 1)
        counts = [
            int(devices) // nodes.count(level, int(devices), self._max_devices_per_node)
            for devices in design.levels("devices")
            for level in design.levels("nodes") or ("1",)
        ]
        ranks = max((count for count in counts if 0 < count <= processors), default=1)
        usable = int(min(min(len(node.cores), node.cpu_quota or processors) for node in host.nodes))
        self.threads = design.threads or max(1, min(_MAX_CPU_THREADS, usable // ranks))
        # If the design varies the thread count, every cell gets enough cores for the largest count.
        asked = [int(level) for level in design.levels("env.OMP_NUM_THREADS") if level.isdecimal()]
        self._cores_per_rank = max([self.threads, *asked])
        self._pools = [cores.at_least(ranks * self._cores_per_rank, node.cores) for node in host.nodes]

    def cell(self, workload: Workload, levels: Mapping[str, str]) -> Cell:
        devices = int(levels["devices"])
        if workload.command:
            levels, batch, threads = self._levels_of_command(workload, levels), 0, 0
        else:
            levels, threads = self._levels_of_trainer(workload, levels), self.threads
            batch = int(levels["batch"]) // (
                devices if self._design.scaling == "strong" and workload.spec.trains else 1
            )
        link = self._link(levels["interconnect"]) if devices > 1 and "interconnect" in levels else None
        node_count = nodes.count(levels.get("nodes", "1"), 1 if link else devices, self._max_devices_per_node)
        cell = Cell(workload, self._design.platform, levels, batch, threads, nodes=node_count, link=link)
        for node in range(min(node_count, len(self._host.nodes))):
            cell = self._with_node_devices(cell, node)
        return cell

    def _link(self, level: str) -> Link | None:
        if level in emulation.CONTROL_LEVELS and self._design.links:
            return emulation.links_of([level], Path())[level]
        return self._design.links.get(level)

    def _with_node_devices(self, cell: Cell, node: int) -> Cell:
        host, devices = self._host.nodes[node], cell.real_devices // cell.nodes
        gpus = self._gpus[node][:devices] if cell.platform == "cuda" else ()
        if cell.platform == "cuda":
            pools = [placement.pool(cell.levels["placement"], gpu, host.cores) for gpu in gpus]
        else:
            pools = [self._pools[node]] * min(devices, len(self._pools[node]))
        return replace(
            cell,
            cores=cell.cores + cores.allot(pools, self._cores_per_rank),
            gpus=cell.gpus + gpus,
            links=cell.links + topology.between([gpu.index for gpu in gpus], host.inventory.links),
        )

    def _levels_of_command(self, workload: Workload, levels: Mapping[str, str]) -> dict[str, str]:
        """Leave out the fixed levels that no placeholder names and that are meant for the other workloads."""
        kept = {*self._design.factors, *workload.placeholders}
        kept |= {name for name in levels if factors.is_known(name) and factors.named(name).for_commands != "never"}
        return {name: level for name, level in levels.items() if name in kept}

    def _levels_of_trainer(self, workload: Workload, levels: Mapping[str, str]) -> dict[str, str]:
        """Leave out the fixed levels that are meant for commands, and fill in the workload's batch and compiler."""
        # Under `auto` the plan holds the workload's own batch, and the run multiplies it.
        given = None if levels.get("batch") == AUTO_BATCH else levels.get("batch")
        kept = {name: levels[name] for name in levels if name in self._design.factors or not _is_for_commands(name)}
        return kept | {
            "compiler": compiler.in_framework(levels["compiler"], workload.framework),
            "batch": str(given or workload.batch or workload.spec.batch[levels["size"]]),
        }

    def skip_reason(self, cell: Cell) -> str | None:
        """Return why `cell` cannot run here, or None if it can."""
        if cell.link and (reason := emulation.skip_reason(cell, self._host)):
            return reason
        if cell.link and (real_level := emulation.real_level(cell.levels["interconnect"])):
            real_cell = self.cell(cell.definition, {**cell.levels, "interconnect": real_level})
            if reason := self.skip_reason(real_cell):
                return f"its curve comes from {real_level}, which cannot run: {reason}"
        # `nodes` is checked first, since a lack of nodes would otherwise be reported as a lack of devices.
        for name in sorted(cell.levels, key=lambda name: name != "nodes"):
            factor = factors.acting_on(cell, name)
            if factor.frameworks is not None and cell.framework not in factor.frameworks:
                if not (trainers := [framework.name for framework in factor.frameworks if framework.backend]):
                    return f"the factor {name} applies only to commands"
                return f"{name} applies to {' and '.join(trainers)} only"
            if reason := factor.skip_reason(cell, self._host):
                return reason
        is_divided = self._design.scaling == "strong" and cell.trains and cell.threads
        if is_divided and int(cell.levels["batch"]) % cell.devices:
            return f"a global batch of {cell.levels['batch']} does not divide among {cell.devices} devices"
        if self._host.lacks(framework := cell.framework.name):
            return f"{framework} is not installed; `make setup` or the package's [{framework}] extra adds it"
        return self._host.unusable.get(framework) or cell.definition.spec.skip_reason(cell.platform, cell.levels)


def _is_for_commands(name: str) -> bool:
    return name == revision.NAME or not factors.is_known(name)
