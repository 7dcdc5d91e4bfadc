"""The TCP connections between the conductor and its agents.

Both ends first prove that they know the run's secret, which itself never crosses the network. After that they exchange
JSON, unencrypted. The authentication and the framing come from `multiprocessing.connection`. Its `recv` is never used,
since it unpickles what it reads, nor is its `Listener`, which waits without a limit for a peer that says nothing.
"""

import contextlib
import dataclasses
import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

SECRET_VARIABLE = "FACTORBENCH_RUN_SECRET"
_HANDSHAKE_SECONDS = 10
_MAX_MESSAGE_BYTES = 1 << 30


@contextlib.contextmanager
def messages(connection: socket.socket, timeout_seconds: float | None = None) -> Iterator[Connection]:
    """Yield a peer for `send` and `receive`, which raise `OSError` once the time is up. The socket stays open."""
    # A Connection needs a blocking socket and has no time-out, so a timer ends an exchange that takes too long.
    connection.settimeout(None)
    timer = threading.Timer(timeout_seconds or threading.TIMEOUT_MAX, _shut_down, [connection])
    timer.daemon = True
    timer.start()
    try:
        with Connection(os.dup(connection.fileno())) as peer:
            yield peer
    except EOFError as error:
        or_late = f", or did not answer within {timeout_seconds:g} s" if timeout_seconds else ""
        raise ConnectionError(f"the other side hung up{or_late}") from error
    finally:
        timer.cancel()


def authenticate(connection: socket.socket, secret: str, is_conductor: bool) -> None:
    """Prove to the peer that we know the secret, and check that it does too, or raise `OSError`.

    The agent checks the conductor as well, because it runs whatever the conductor tells it to.
    """
    # With one key for both directions, a false conductor could have one agent answer another agent's challenge.
    agent_key, conductor_key = f"agent {secret}".encode(), f"conductor {secret}".encode()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    try:
        with messages(connection, _HANDSHAKE_SECONDS) as peer:
            if is_conductor:
                deliver_challenge(peer, agent_key)
                answer_challenge(peer, conductor_key)
            else:
                answer_challenge(peer, agent_key)
                deliver_challenge(peer, conductor_key)
    except (AuthenticationError, AssertionError) as error:  # Python 3.11 asserts that a challenge is well formed.
        raise PermissionError("the two sides do not share this run's secret") from error


def send(peer: Connection, value: object) -> None:
    """Send a value as JSON, in which a dataclass becomes a dict."""
    peer.send_bytes(json.dumps(value, default=dataclasses.asdict).encode())


def receive(peer: Connection) -> Any:
    return json.loads(peer.recv_bytes(_MAX_MESSAGE_BYTES))


def relay(one: socket.socket, other: socket.socket) -> None:
    """Pass bytes both ways until each side has hung up, and close both."""

    def copy(source: socket.socket, target: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_WR)

    with one, other:
        backward = threading.Thread(target=copy, args=(other, one), daemon=True)
        backward.start()
        copy(one, other)
        backward.join()


def serve(listener: socket.socket, handle: Callable[[socket.socket], None]) -> None:
    """Handle each connection on a thread of its own until `hang_up`, so that a silent peer holds up no other."""

    def handle_or_close(connection: socket.socket) -> None:
        try:
            handle(connection)
        except OSError:
            connection.close()

    def accept() -> None:
        while listener.fileno() >= 0:
            try:
                threading.Thread(target=handle_or_close, args=(listener.accept()[0],), daemon=True).start()
            except OSError:
                time.sleep(0.05)  # The listener is closed, or the process has no free file descriptor for now.

    threading.Thread(target=accept, daemon=True).start()


def hang_up(connection: socket.socket) -> None:
    """Close a socket and wake any thread that waits on it, which closing alone would not do."""
    with connection:
        _shut_down(connection)


def _shut_down(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
