"""NVIDIA's peak rates, from second-hand copies of its data sheets. FLOP/s are dense."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class DataSheet:
    teraflops: dict[str, float]
    memory_gigabytes_per_second: float


def _sheet(fp32: float, tf32: float, sixteen_bit: float, memory: float) -> DataSheet:
    ampere = {"tf32": tf32, "bf16": sixteen_bit} if tf32 else {}
    return DataSheet({"fp32": fp32, "fp16": sixteen_bit, **ampere}, memory)


_SHEETS = {
    r"\bV100\b.*SXM2": _sheet(15.7, 0, 125, 900),
    r"\bV100\b.*PCIE": _sheet(14, 0, 112, 900),
    r"\bA100\b.*40GB": _sheet(19.5, 156, 312, 1555),
    r"\bA100\b.*SXM.*80GB": _sheet(19.5, 156, 312, 2039),
    r"\bA100\b.*(80GB.*PCIE|PCIE.*80GB)": _sheet(19.5, 156, 312, 1935),
    r"\bH100\b.*PCIE": _sheet(51.2, 378, 756, 2000),
    r"\bH100\b.*(SXM|80GB HBM3)": _sheet(66.9, 494.7, 989.4, 3350),
    r"\bH200\b(?!.*NVL)": _sheet(66.9, 494.7, 989.4, 4800),
    r"\bB200\b": _sheet(75, 1100, 2250, 7700),
}


def of(name: str) -> DataSheet | None:
    return next((sheet for pattern, sheet in _SHEETS.items() if re.search(pattern, name.upper())), None)
