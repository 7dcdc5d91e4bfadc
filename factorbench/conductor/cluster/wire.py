"""The TCP side of the control channel. Nothing is read from a peer until it has shown that it knows the run's secret.

The secret itself never crosses the network. What follows the handshake is not encrypted.
"""

import contextlib
import hmac
import json
import secrets
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

SECRET_VARIABLE = "FACTORBENCH_RUN_SECRET"
_HANDSHAKE_SECONDS, _NONCE_BYTES, _PROOF_BYTES = 10, 32, 32


def _exactly(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := connection.recv(size - len(data))):
            raise ConnectionError("the other side hung up")
        data += more
    return data


def greet(connection: socket.socket, secret: str, listening: bool) -> None:
    """Each side proves itself to the other, since an agent runs what it is told to. Raises `OSError`."""
    connection.settimeout(_HANDSHAKE_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    own = secrets.token_bytes(_NONCE_BYTES)
    connection.sendall(own)
    other = _exactly(connection, _NONCE_BYTES)

    def proof(by_listener: bool) -> bytes:
        # The side is part of the proof, so that one cannot be reflected.
        nonces = own + other if listening else other + own
        return hmac.digest(secret.encode(), bytes([by_listener]) + nonces, "sha256")

    if not listening:
        connection.sendall(proof(False))
    if not hmac.compare_digest(_exactly(connection, _PROOF_BYTES), proof(not listening)):
        raise PermissionError("the other side does not know this run's secret")
    if listening:
        connection.sendall(proof(True))
    connection.settimeout(None)


def send(connection: socket.socket, value: object) -> None:
    data = json.dumps(value).encode()
    connection.sendall(len(data).to_bytes(4) + data)


def receive(connection: socket.socket) -> Any:
    return json.loads(_exactly(connection, int.from_bytes(_exactly(connection, 4))))


def relay(one: socket.socket, other: socket.socket) -> None:
    """Pass bytes both ways until each side has hung up, and close both."""

    def copy(source: socket.socket, target: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_WR)

    with one, other:
        back = threading.Thread(target=copy, args=(other, one), daemon=True)
        back.start()
        copy(one, other)
        back.join()


def serve(listener: socket.socket, handle: Callable[[socket.socket], None]) -> None:
    """Handle each connection on a thread of its own until `hang_up`, so that a silent one holds up no other."""

    def guarded(connection: socket.socket) -> None:
        try:
            handle(connection)
        except OSError:
            connection.close()

    def accept() -> None:
        while listener.fileno() >= 0:
            try:
                threading.Thread(target=guarded, args=(listener.accept()[0],), daemon=True).start()
            except OSError:
                time.sleep(0.05)  # Closed, or out of descriptors for now.

    threading.Thread(target=accept, daemon=True).start()


def hang_up(connection: socket.socket) -> None:
    """Closing alone would not wake a thread that waits on it."""
    with connection, contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
