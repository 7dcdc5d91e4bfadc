"""Makes one result of the ranks' results of a turn, and summarizes a trial's losses."""

import dataclasses
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from factorbench.conductor.measuring.meter import TurnReadings
from factorbench.protocol import Turn, TurnDone
from factorbench.store.records import LossWindow


@dataclasses.dataclass(frozen=True)
class FinishedTurn:
    """A turn that every rank has finished. It counts only once it is given to `LiveTrial.keep`."""

    turn: Turn
    started: float
    done: TurnDone
    readings: TurnReadings

    @property
    def mean_step_seconds(self) -> float:
        return self.done.seconds / self.turn.steps


def combined(ranks: Sequence[TurnDone]) -> TurnDone:
    """Return the arm's result: the slowest rank's times, the mean of the losses, and the sums of what was counted."""
    waits = [rank.input_wait_seconds for rank in ranks if rank.input_wait_seconds is not None]
    return TurnDone(
        seconds=max(rank.seconds for rank in ranks),
        lead_in_seconds=max(rank.lead_in_seconds for rank in ranks),
        units=sum(rank.units for rank in ranks),
        step_seconds=list(map(max, zip(*(rank.step_seconds for rank in ranks), strict=True))),
        losses=_means(rank.losses for rank in ranks),
        skipped_steps=max(rank.skipped_steps for rank in ranks),
        compiled_graphs=max(rank.compiled_graphs for rank in ranks),
        socket_bytes=total([rank.socket_bytes for rank in ranks]),
        shm_bytes=sum(rank.shm_bytes for rank in ranks),
        input_wait_seconds=max(waits, default=None),
        at_work=next((rank.at_work for rank in ranks if rank.at_work), None),
        units_are_steps=all(rank.units_are_steps for rank in ranks),
        counters={name: sum(rank.counters.get(name, 0) for rank in ranks) for name in ranks[0].counters},
        lead_in_losses=_means(rank.lead_in_losses for rank in ranks),
        cores=[core for rank in ranks for core in rank.cores],
    )


def _means(by_rank: Iterable[list[float]]) -> list[float]:
    """Return each step's mean over the ranks that have a loss. In a pipeline, only the last one has."""
    return [sum(losses) / len(losses) for losses in zip(*filter(None, by_rank), strict=True)]


def total(readings: Sequence[Any]) -> Any:
    """Return the sum of the readings, or None if any of them is missing."""
    return None if None in readings else sum(readings)


def without_interrupted(done: Sequence[TurnDone]) -> list[TurnDone]:
    """Leave out each step that was interrupted on any rank, since the others wait for one that saves a checkpoint."""
    dropped = {index for share in done for index in share.interrupted_steps}
    if not dropped:
        return list(done)

    def kept(values: list[float]) -> list[float]:
        return [value for index, value in enumerate(values) if index not in dropped]

    return [
        dataclasses.replace(
            share,
            seconds=math.fsum(kept(share.step_seconds)),
            units=len(kept(share.step_seconds)),
            step_seconds=kept(share.step_seconds),
            losses=kept(share.losses),
        )
        for share in done
    ]


def loss_windows(losses: Sequence[float]) -> tuple[LossWindow, ...]:
    """Summarize the losses in windows that end at steps 4, 8, 12, 16, 24, 32, 48 and so on, the same in every arm."""
    ends = sorted({4, *(size << power for size in (8, 12) for power in range(len(losses).bit_length()))})
    windows = []
    for start, end in zip([0, *ends], ends, strict=False):
        if end > len(losses):
            break
        window = losses[start:end]
        if all(map(math.isfinite, window)):
            error = statistics.stdev(window) / math.sqrt(len(window))
            windows.append(LossWindow(step=end, mean=statistics.fmean(window), error=error))
        else:
            windows.append(LossWindow(step=end, mean=None))
    return tuple(windows)
