"""Reads the matrix of links that `nvidia-smi topo -m`, `rocm-smi --showtopo` or `amd-smi topology` prints."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from factorbench.errors import BadInput
from factorbench.readers import text
from factorbench.readers.reading import Reading

_BUS_ID = r"[0-9a-fA-F]{4}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}\.\d"
_GPU = re.compile(rf"GPU\d+|{_BUS_ID}")
_START = re.compile(rf"GPU0[\s|]+(?:GPU1|X|0|NIC\d+|CPU|mlx\w+)\b|{_BUS_ID}\s+(?:{_BUS_ID}|SELF)")
_HINTS = (r"GPU\d", r"X(?<=\sX)(?!\S)", r"\.\d(?<=:\w\w\.\d)\s")
_NVIDIA_ROW = re.compile(r"\s*(GPU\d+|NIC\d+|[a-z]\w+)((?:\s+(?:X|NV\d+|PIX|PXB|PHB|NODE|SYS|SOC|C2C)(?!\S))+)")
_AMD_ROW = re.compile(rf"\s*(GPU\d+|{_BUS_ID})((?:\s+(?:0|SELF|PCIE|XGMI|N/A)(?!\S))+)\s*$")
_PEER_ACCESS = re.compile(r"\s(?:OK|CNS|GNS|TNS|NS|DR|U)(?!\S)")
_ITSELF = ("X", "0", "SELF")


@dataclass
class _Matrix:
    gpus_in_header: int = 0
    rows: dict[str, list[str]] = field(default_factory=dict)

    @property
    def gpus(self) -> list[list[str]]:
        return [cells for name, cells in self.rows.items() if _GPU.fullmatch(name)]

    @property
    def is_whole(self) -> bool:
        gpus = self.gpus
        # Only GPUs have NVLinks or XGMI, so one beyond the last GPU's column belongs to a row that is missing.
        return len(gpus) >= self.gpus_in_header and all(
            len(cells) >= len(gpus)
            and cells[index] in _ITSELF
            and not re.search("NV|XGMI|PCIE", " ".join(cells[len(gpus) :]))
            for index, cells in enumerate(gpus)
        )

    @property
    def links(self) -> dict[tuple[int, int], str]:
        gpus = self.gpus
        return {(a, b): gpus[a][b] for a in range(len(gpus)) for b in range(a + 1, len(gpus))}

    @property
    def summary(self) -> dict[str, Any]:
        count = len(self.gpus)
        return {"gpus": count, "nics": len(self.rows) - count, "pairs": dict(Counter(self.links.values()))}


def _may_hold_rows(block: str) -> bool:
    return any(word in block for word in ("GPU", "SELF", " X "))


def _matrices(path: Path) -> Iterator[_Matrix]:
    """Yield each matrix when it begins. Those of weights, hops and peer access stay without rows."""
    open_matrices: dict[str, _Matrix] = {}
    for line in text.table_lines(path, _START, _HINTS, _may_hold_rows):
        own = line.text.replace("|", " ")
        words = own.split()
        if len(words) > 1 and all(map(_GPU.fullmatch, words[:2])):
            open_matrices[line.source] = _Matrix(sum(bool(_GPU.fullmatch(word)) for word in words))
            yield open_matrices[line.source]
            continue
        row = _NVIDIA_ROW.match(own) or (_AMD_ROW.match(own) if "PCIE" in own or "XGMI" in own else None)
        if row is None or _PEER_ACCESS.search(own):
            continue
        name, cells, matrix = row[1], row[2].replace("SOC", "SYS").split(), open_matrices.get(line.source)
        if cells[0] in _ITSELF and _GPU.fullmatch(name) and (matrix is None or matrix.rows):
            matrix = open_matrices[line.source] = _Matrix()
            yield matrix
        if matrix is not None and (_GPU.fullmatch(name) or len(cells) > len(matrix.gpus) > 0):
            matrix.rows.setdefault(name, cells)


def read(path: Path) -> Reading | None:
    found = [matrix for matrix in list(_matrices(path)) if matrix.rows]
    if not found:
        return None
    if not (whole := [matrix for matrix in found if matrix.is_whole]):
        raise BadInput("the topology matrix is truncated: a GPU's row is missing, short or out of place")
    first, warnings = whole[0], []
    tables = {"links": [{"gpu": a, "other": b, "link": link} for (a, b), link in first.links.items()]}
    if len(whole) < len(found):
        warnings.append(f"{len(found) - len(whole)} of its topology matrices are truncated, and are left out")
    if len(whole) > 1:
        agreement = "agree" if all(matrix.links == first.links for matrix in whole) else "differ"
        warnings.append(f"it holds {len(whole)} topology matrices, which {agreement}; the links are those of the first")
        tables["topologies"] = [{"matrix": place, **matrix.summary} for place, matrix in enumerate(whole, 1)]
    return Reading(["topology"], first.summary, tables, warnings)
