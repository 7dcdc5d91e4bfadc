"""The base class of the torch steppers, which connects the request loop to the rank's device and its peers."""

from collections.abc import Sequence

from factorbench.protocol import Job, TurnDone
from factorbench.store.readings import GpusTraced
from factorbench.worker.loop import Steps
from factorbench.worker.stepper import Feeder, Stepper
from factorbench.worker.torch_backend.peers import Peers


class OnDevice(Stepper):
    def __init__(self, job: Job, peers: Peers, feeders: Sequence[Feeder] = ()) -> None:
        super().__init__(job, feeders)
        self.peers = peers

    def synchronize(self) -> None:
        self.peers.synchronize()

    def barrier(self) -> None:
        self.peers.barrier()

    def mark(self) -> None:
        self.peers.mark()

    def take_counts(self) -> TurnDone:
        peers = self.peers
        return TurnDone(
            step_seconds=peers.take_step_seconds(), shm_bytes=peers.take_shm_bytes(), counters=peers.take_counters()
        )

    def trace_gpus(self, steps: int) -> Steps[GpusTraced]:
        return self.peers.trace(steps)

    def close(self) -> None:
        self.peers.close()
