"""What stands in for an all-reduce on an emulated link: a kernel on a GPU, and a thread on the CPU."""

import queue
import socket
import threading
import time
from typing import Protocol

import torch
from torch import Tensor
from torch.futures import Future

from factorbench.links.curve import Link, ring_share
from factorbench.protocol import LINK_COUNTERS

_PACKET_BYTES = 1 << 15
"""A real receiver wakes for each packet, and waking costs more processor time than copying. Linux joins TCP segments
into packets of up to 64 KiB, and the acknowledgements wake the sender too."""


class StandIn(Protocol):
    def start(self, message: Tensor, is_last: bool) -> Future[Tensor]:
        """Begin to stand in for an all-reduce of `message`, which keeps its values. A step waits for its last one."""

    def take_counters(self) -> dict[str, float]:
        """Return the `LINK_COUNTERS` since the last call. This may wait for the device."""


def on_device(device: torch.device, link: Link, devices: int) -> StandIn:
    if device.type == "cuda":
        # Only torch's CUDA builds bring Triton along.
        from factorbench.worker.torch_backend.stand_in_kernel import KernelStandIn

        return KernelStandIn(link, devices, device)
    return ThreadStandIn(link, devices)


class Loopback:
    """Does the work that Gloo does for one rank: it sends bytes over TCP, receives as many, and adds half of them."""

    def __init__(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._sender = socket.create_connection(listener.getsockname())
            self._receiver, _ = listener.accept()
        self._sender.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._sender.setblocking(False)
        self._received = bytearray(_PACKET_BYTES)
        self._sums = torch.zeros(_PACKET_BYTES // 2, dtype=torch.uint8)
        self._addends = torch.frombuffer(self._received, dtype=torch.uint8)[: len(self._sums)]

    def move(self, message: memoryview, total_bytes: int, begin: float, end: float) -> int:
        """Send `total_bytes` from `message`, evenly between two moments, and return how many there was time for."""
        moved_bytes = 0
        while moved_bytes < total_bytes and (now := time.perf_counter()) < end:
            if (ahead_seconds := begin + (end - begin) * moved_bytes / total_bytes - now) > 0:
                time.sleep(ahead_seconds)
            offset = moved_bytes % len(message)
            count = self._sender.send(message[offset : offset + min(_PACKET_BYTES, total_bytes - moved_bytes)])
            self._receiver.recv_into(self._received, count, socket.MSG_WAITALL)
            self._sums.add_(self._addends)
            moved_bytes += count
        return moved_bytes

    def close(self) -> None:
        self._sender.close()
        self._receiver.close()


def as_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().reshape(-1).view(torch.uint8).numpy().data


class ThreadStandIn:
    """A thread that passes a ring's bytes through a socket, at the pace of the link."""

    def __init__(self, link: Link, devices: int) -> None:
        self._link, self._devices = link, devices
        self._loopback = Loopback()
        self._totals = [0.0] * len(LINK_COUNTERS)
        self._finished_at = 0.0
        self._queue: queue.SimpleQueue[tuple[Tensor, bool, float, Future[Tensor]]] = queue.SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    def start(self, message: Tensor, is_last: bool) -> Future[Tensor]:
        future: Future[Tensor] = Future()
        self._queue.put((message, is_last, time.perf_counter(), future))
        return future

    def take_counters(self) -> dict[str, float]:
        totals, self._totals = self._totals, [0.0] * len(LINK_COUNTERS)
        return dict(zip(LINK_COUNTERS, totals, strict=True))

    def _work(self) -> None:
        while True:
            message, is_last, queued_at, future = self._queue.get()
            try:
                self._stand_in(message, is_last, queued_at)
            except Exception as error:
                future.set_exception(error)  # type: ignore[arg-type]
            else:
                future.set_result(message)

    def _stand_in(self, message: Tensor, is_last: bool, queued_at: float) -> None:
        asked_seconds = self._link.seconds(message.nbytes, self._devices)
        # As under Gloo, a transfer cannot begin until its thread has taken the core from the backward pass.
        begin = time.perf_counter()
        end = begin + asked_seconds
        ring_bytes = int(ring_share(self._devices) * message.nbytes)
        moved_bytes = self._loopback.move(as_bytes(message), ring_bytes, begin, end)
        if (left_seconds := end - time.perf_counter()) > 0:
            time.sleep(left_seconds)
        now = time.perf_counter()
        seconds, self._finished_at = now - max(queued_at, self._finished_at), now
        counts = (message.nbytes, moved_bytes, asked_seconds, seconds, now - end if is_last else 0)
        self._totals = [total + count for total, count in zip(self._totals, counts, strict=True)]
