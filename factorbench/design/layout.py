"""Lays a workload's levels on this host's GPUs and cores."""

from collections.abc import Mapping

from factorbench.design import factors
from factorbench.design.factors import compiler, placement
from factorbench.design.factors.base import Cell
from factorbench.design.model import Design, Workload
from factorbench.hardware import cores, topology
from factorbench.hardware.host import Host
from factorbench.hardware.topology import Gpu

_MOST_CPU_THREADS, _MOST_CORES_FOR_A_GPU = 4, 8


class Layout:
    """Every rank of every cell gets the same number of threads and cores, so that neither confounds a factor."""

    def __init__(self, design: Design, gpus: tuple[Gpu, ...], host: Host) -> None:
        self._design, self._gpus, self._host = design, gpus, host
        if design.platform == "cuda":
            self.threads = design.threads or 1
            pools = [[placement.pool(level, gpu, host.cores) for gpu in gpus] for level in design.levels("placement")]
            widths = [cores.widest(each) for each in pools if all(each)]
            self._width = min([max(_MOST_CORES_FOR_A_GPU, self.threads), *widths])
            return
        processors = sum(map(len, host.cores))
        ranks = max((count for count in map(int, design.levels("devices")) if count <= processors), default=1)
        usable = int(min(len(host.cores), host.cpu_quota or processors))
        self.threads = design.threads or max(1, min(_MOST_CPU_THREADS, usable // ranks))
        # A design that varies the thread count gives every cell room for its largest.
        asked = [int(level) for level in design.levels("env.OMP_NUM_THREADS") if level.isdecimal()]
        self._width = max([self.threads, *asked])
        self._pool = cores.at_least(ranks * self._width, host.cores)

    def cell(self, workload: Workload, levels: Mapping[str, str]) -> Cell:
        devices, spec, batch = int(levels["devices"]), workload.spec, 1
        if workload.command:
            # A fixed level that no placeholder names is meant for the other workloads.
            reach = {*self._design.factors, *workload.command.placeholders, "devices", "interconnect", "placement"}
            levels = {name: level for name, level in levels.items() if name in reach or name.startswith("env.")}
        else:
            whole = int(levels.get("batch") or workload.batch or spec.batch[levels["size"]])
            batch = whole // devices if self._design.scaling == "strong" and spec.trains else whole
            levels = {
                **levels,
                "compiler": compiler.in_framework(levels["compiler"], workload.framework),
                "batch": str(whole),
            }
        gpus = self._gpus[:devices]
        if self._design.platform == "cuda":
            pools = [placement.pool(levels["placement"], gpu, self._host.cores) for gpu in gpus]
        else:
            pools = [self._pool] * min(devices, len(self._pool))
        return Cell(
            definition=workload,
            platform=self._design.platform,
            levels=levels if workload.command else self._known(levels),
            batch=batch,
            threads=self.threads,
            cores=cores.allot(pools, self._width),
            gpus=gpus,
            links=topology.between([gpu.index for gpu in gpus], self._host.inventory.links),
        )

    def _known(self, levels: Mapping[str, str]) -> dict[str, str]:
        """Without the fixed levels that are meant for commands."""
        return {name: level for name, level in levels.items() if _is_built_in(name) or name in self._design.factors}

    def obstacle(self, cell: Cell) -> str | None:
        """Why `cell` cannot run here."""
        for name in cell.levels:
            if not cell.definition.command and not _is_built_in(name):
                return f"the factor {name} reaches commands only"
            if reason := factors.of(cell, name).obstacle(cell, self._host):
                return reason
        if cell.definition.command:
            return None
        if self._design.scaling == "strong" and cell.trains and int(cell.levels["batch"]) % cell.devices:
            return f"a global batch of {cell.levels['batch']} does not divide among {cell.devices} devices"
        if cell.framework not in self._host.interpreters:
            return f"{cell.framework} is not installed; `make setup` or the package's [{cell.framework}] extra adds it"
        return cell.definition.spec.obstacle(cell.platform, cell.levels)


def _is_built_in(name: str) -> bool:
    return name in factors.BUILT_IN or name.startswith("env.")
