"""The graph compiler. The level `on` is whichever one the workload's framework has."""

from factorbench.design import values
from factorbench.design.factors.base import Cell, Evidence, Factor, Seen, verified_if
from factorbench.hardware.host import Host

OWN = {"torch": "inductor", "tensorflow": "xla"}
_ALIASES = dict.fromkeys(values.OFF, "none") | dict.fromkeys(values.ON, "on") | {"eager": "none"}


def in_framework(level: str, framework: str) -> str:
    return OWN[framework] if level == "on" else level


class Compiler(Factor):
    name = "compiler"
    summary = "XLA for TensorFlow, inductor for torch"
    levels = ("none", "xla", "inductor", "on")

    def parse(self, text: str) -> str:
        return values.word(self.name, text, self.levels, _ALIASES)

    def obstacle(self, cell: Cell, host: Host) -> str | None:
        level = cell.levels[self.name]
        if level == "none":
            return None
        if not cell.trains:
            return "a bare kernel has no graph to compile"
        if level != OWN[cell.framework]:
            return f"{cell.framework} compiles with {OWN[cell.framework]}, not {level}"
        if level == "inductor" and not host.has_compiler:
            return "inductor needs a C++ compiler, and none is on the path"
        return None

    def judge(self, cell: Cell, seen: Seen) -> Evidence:
        if not cell.trains:
            return Evidence("not_applicable", "a bare kernel has no graph")
        graphs = [rank.compiled_graphs for rank in seen.ranks]
        if cell.levels[self.name] == "none":
            return verified_if(max(graphs) == 0, f"{max(graphs)} graphs compiled")
        return verified_if(min(graphs) > 0, f"{min(graphs)} graphs compiled")
