"""Readings taken from outside the ranks, and credited to the arm whose turn it is."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from factorbench.hardware.nvml import optional
from factorbench.hardware.sensors import Sensors
from factorbench.hardware.topology import Gpu
from factorbench.store.records import TelemetryRow


@dataclass(frozen=True)
class Readings:
    rows: list[TelemetryRow]
    nvlink_bytes: float | None

    def mean(self, metric: str) -> float | None:
        found = [row.value for row in self.rows if row.metric == metric]
        return statistics.fmean(found) if found else None


class Meter:
    def __init__(self, gpus: Sequence[Gpu]) -> None:
        opened = {f"gpu{gpu.index}": optional(lambda gpu=gpu: Sensors(gpu.uuid)) for gpu in gpus}  # type: ignore[misc]
        self._sensors = {device: sensors for device, sensors in opened.items() if sensors is not None}
        self._devices = len(gpus)
        self._begun = 0.0
        self._before: dict[str, dict[str, float]] = {}
        self._samples: list[tuple[float, str, dict[str, float]]] = []

    def begin(self) -> None:
        self._before = {device: sensors.counters() for device, sensors in self._sensors.items()}
        self._samples = []
        self._begun = time.monotonic()

    def sample(self) -> None:
        for device, sensors in self._sensors.items():
            self._samples.append((time.monotonic() - self._begun, device, sensors.gauges()))

    def end(self, trial: str, turn: int, lead_in_seconds: float) -> Readings:
        if not any(at >= lead_in_seconds for at, _, _ in self._samples):
            self.sample()
        sent = []
        for device, sensors in self._sensors.items():
            before, after = self._before[device], sensors.counters()
            # A counter that has gone back was reset, and says nothing.
            grown = {
                name: after[name] - before[name] for name in after if after[name] >= before.get(name, float("inf"))
            }
            self._samples.append((time.monotonic() - self._begun, device, grown))
            sent += [grown["nvlink_sent_bytes"]] if "nvlink_sent_bytes" in grown else []
        rows = [
            TelemetryRow(trial, turn, round(at - lead_in_seconds, 4), device, metric, value)
            for at, device, readings in self._samples
            for metric, value in readings.items()
            if at >= lead_in_seconds
        ]
        return Readings(rows, sum(sent) if sent and len(sent) == self._devices else None)
