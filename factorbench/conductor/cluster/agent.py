"""The agent acts for the conductor on one node: `python -m factorbench.conductor.cluster.agent PORT HOST...`.

It starts the node's ranks, and relays their connections to the conductor. It ends them all if the conductor is lost.
"""

import contextlib
import os
import signal
import socket
import sys
from collections.abc import Sequence
from typing import Any

import psutil
from pydantic import TypeAdapter

from factorbench.conductor.cluster import wire
from factorbench.conductor.launching import scratch
from factorbench.conductor.launching.node_slot import NodeSlot, SlotRequest
from factorbench.conductor.launching.processes import Launcher, Workloads
from factorbench.conductor.launching.protections import Views
from factorbench.errors import BadInput, RunFailed
from factorbench.hardware import topology
from factorbench.hardware.host import this_host
from factorbench.protocol import SOCKET_NAME, Job

# srun sets these for the agents. A user's command that inherited them would take them for its own rank and world size.
_SRUN_VARIABLES = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
_OF_A_NODE = ("name", "system", "cpu", "cores", "memory_bytes", "cpu_quota")
_CONNECT_SECONDS = 20


class Agent:
    """Each public method answers the conductor's request of the same name."""

    def __init__(self, conductor: tuple[str, int], secret: str) -> None:
        self._conductor, self._secret = conductor, secret
        self._inherited = {name: value for name, value in os.environ.items() if name not in _SRUN_VARIABLES}
        self._host, self._address = this_host(), ""
        self._launcher, self._views = Launcher({}, {}, 0), Views()
        self._slots: dict[int, tuple[NodeSlot, contextlib.ExitStack]] = {}

    def describe_host(self) -> dict[str, Any]:
        """Describe this host, with only the GPUs that the job may use."""
        inventory = self._host.inventory
        return {
            "host": {name: getattr(self._host, name) for name in _OF_A_NODE},
            "gpus": topology.visible(inventory.gpus, os.environ),
            "links": list(inventory.links.items()),
            "driver": inventory.driver,
            "fault": inventory.fault,
        }

    def set_address(self, address: str) -> None:
        """Note the IP address at which the other nodes can reach this one."""
        self._address = address
        # Gloo would go by the host's name, which many hosts resolve to loopback.
        for name, addresses in psutil.net_if_addrs().items():
            if any(entry.address == address for entry in addresses):
                self._inherited.setdefault("GLOO_SOCKET_IFNAME", name)

    def begin_run(self, interpreters: dict[str, str], workloads: Workloads, timeout_seconds: float) -> None:
        self._launcher = Launcher(interpreters, workloads, timeout_seconds)

    def begin_block(self, blocks_left: int) -> None:
        self._launcher.begin_block(blocks_left)

    def end_run(self) -> None:
        for number in list(self._slots):
            self.call_slot(number, "close")
        with self._views:
            self._launcher.close()

    def open_slot(self, number: int, request: dict[str, Any]) -> None:
        """Open a slot for one arm, with a Unix socket whose connections are relayed to the conductor."""
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(scratch.folder())
            listener = socket.socket(socket.AF_UNIX)
            stack.callback(wire.hang_up, listener)
            listener.bind(str(folder / SOCKET_NAME))
            listener.listen(socket.SOMAXCONN)
            wire.serve(listener, lambda rank: wire.relay(rank, _connect(self._conductor, self._secret, number)))
            asked = TypeAdapter(SlotRequest).validate_python(request)
            slot = NodeSlot(asked, self._launcher, self._views, self._inherited, folder, self._address)
            stack.callback(slot.close)
            self._slots[number] = slot, stack.pop_all()

    def call_slot(self, number: int, method: str, *arguments: Any) -> object:
        """Call a method of a slot, with its arguments in the form that JSON can carry."""
        if method == "close":
            slot, stack = self._slots.pop(number)
            with stack:
                return slot.close()
        if method == "start_rank":
            arguments = (Job(**arguments[0]), *arguments[1:])
        return getattr(self._slots[number][0], method)(*arguments)


def _connect(conductor: tuple[str, int], secret: str, slot: int | None) -> socket.socket:
    """Connect to the conductor on behalf of a rank in `slot`, or of the agent itself if `slot` is None."""
    connection = socket.create_connection(conductor, timeout=_CONNECT_SECONDS)
    try:
        wire.authenticate(connection, secret, is_conductor=False)
        with wire.messages(connection) as peer:
            wire.send(peer, slot)
    except OSError:
        connection.close()
        raise
    return connection


def _find_conductor(hosts: Sequence[str], port: int, secret: str) -> socket.socket:
    """Return a connection to the first of `hosts` at which the conductor answers, or exit with each one's error."""
    errors = []
    for host in dict.fromkeys(hosts):
        try:
            return _connect((socket.gethostbyname(host), port), secret, None)
        except OSError as error:
            errors.append(f"{host}: {error}")
    sys.exit(f"{socket.gethostname()} cannot reach the conductor on TCP port {port} ({'; '.join(errors)})")


def main() -> None:
    secret = os.environ.pop(wire.SECRET_VARIABLE)
    port, *hosts = sys.argv[1:]
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(1))
    scratch.sweep()
    # srun gives the address from which it reached this node.
    if launched_from := os.environ.get("SLURM_LAUNCH_NODE_IPADDR"):
        hosts.insert(0, launched_from)
    with _find_conductor(hosts, int(port), secret) as connection:
        agent = Agent(connection.getpeername(), secret)
        try:
            # The run has ended, or the conductor is lost, when the connection fails.
            with contextlib.suppress(OSError), wire.messages(connection) as conductor:
                while True:
                    method, *arguments = wire.receive(conductor)
                    try:
                        wire.send(conductor, [None, getattr(agent, method)(*arguments)])
                    except (OSError, BadInput, RunFailed) as error:
                        wire.send(conductor, [f"{socket.gethostname()}: {error}", None])
        finally:
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, signal.SIG_IGN)
            agent.end_run()


if __name__ == "__main__":
    main()
