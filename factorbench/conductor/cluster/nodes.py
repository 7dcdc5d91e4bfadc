"""The conductor's side of a multi-node run: it starts an agent on each node, and works through them."""

import contextlib
import dataclasses
import itertools
import queue
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast, get_type_hints

from pydantic import TypeAdapter

from factorbench.conductor.cluster import wire
from factorbench.conductor.launching import failure, scratch
from factorbench.conductor.launching.node_slot import NodeSlot, SlotRequest
from factorbench.conductor.launching.processes import Workloads
from factorbench.errors import RunFailed
from factorbench.hardware.host import Host
from factorbench.hardware.topology import Gpu, Inventory
from factorbench.protocol import SOCKET_NAME

_START_SECONDS = 600
_ANSWER_SECONDS = 300
_EXIT_SECONDS = 40
# The conductor listens on every interface, because it cannot know over which one the other nodes reach it.
_LISTEN_ADDRESS = ""
_RESULTS = {
    name: TypeAdapter(get_type_hints(method)["return"])
    for name, method in vars(NodeSlot).items()
    if not name.startswith("_")
}
"""For each method of a slot, what turns its result from JSON back into the type that `NodeSlot` declares."""


class _AgentLink:
    """The conductor's connection to one agent."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.name = connection.getpeername()[0]
        self.usable = True
        self.timeout_seconds: float = _ANSWER_SECONDS

    def ask(self, method: str, *arguments: object) -> Any:
        """Call a method of the agent, and return its result.

        An error on the agent's node raises `OSError`, as it would on this node. Losing the agent raises `RunFailed`.
        """
        # After an interrupt between question and answer, the next answer would belong to the wrong question.
        usable, self.usable = self.usable, False
        try:
            if not usable:
                raise ConnectionError("its channel is closed")
            with wire.messages(self.connection, self.timeout_seconds) as agent:
                wire.send(agent, [method, *arguments])
                agent_error, answer = wire.receive(agent)
        except OSError as error:
            raise RunFailed(f"the agent on {self.name} is lost ({error}). The same command resumes.") from error
        self.usable = True
        if agent_error:
            raise OSError(agent_error)
        return answer

    def ask_to_clean_up(self, method: str, *arguments: object) -> Any:
        """Ask the agent to clean up, unless it is lost. A lost agent ends its processes by itself."""
        with contextlib.suppress(RunFailed):
            return self.ask(method, *arguments)
        return None


class _RemoteSlot:
    """A `NodeSlot` whose methods run in a node's agent."""

    def __init__(self, link: _AgentLink, number: int) -> None:
        self._link, self._number = link, number

    def __getattr__(self, method: str) -> Callable[..., Any]:
        ask = self._link.ask_to_clean_up if method == "close" else self._link.ask
        return lambda *arguments: _RESULTS[method].validate_python(ask("call_slot", self._number, method, *arguments))


class AgentPool:
    """The `NodePool` of a multi-node run. A cell on one node goes through an agent too, so all cells run alike."""

    def __init__(self, secret: str) -> None:
        self._secret = secret
        self._arrived: queue.SimpleQueue[socket.socket] = queue.SimpleQueue()
        self._links: list[_AgentLink] = []
        self._control_folders: dict[int, Path] = {}
        self._slot_numbers = itertools.count()
        self.host: Host

    def admit(self, connection: socket.socket) -> None:
        """Authenticate a new connection. Keep it if it is an agent's, and relay it to its arm if it is a rank's."""
        wire.authenticate(connection, self._secret, is_conductor=True)
        with wire.messages(connection) as peer:
            slot = wire.receive(peer)
        if slot is None:
            return self._arrived.put(connection)
        with socket.socket(socket.AF_UNIX) as arm:
            if (control := self._control_folders.get(slot)) is None:
                raise ConnectionError("its arm has ended")
            arm.connect(str(control / SOCKET_NAME))
            return wire.relay(connection, arm)

    def wait_for_agents(self, count: int, starter: "subprocess.Popen[bytes]", log: Path, conductor_host: Host) -> None:
        """Wait until `count` agents have connected, and set `host` from what they say about their nodes."""
        deadline = time.monotonic() + _START_SECONDS
        while len(self._links) < count:
            if starter.poll() is not None or time.monotonic() > deadline:
                raise RunFailed(f"only {len(self._links)} of {count} nodes answered:\n{failure.tail(log)}")
            with contextlib.suppress(queue.Empty):
                self._links.append(_AgentLink(self._arrived.get(timeout=0.1)))
        try:
            hosts = {link: _described_host(link.ask("describe_host"), conductor_host) for link in self._links}
        except OSError as error:
            raise RunFailed(str(error)) from error
        if conductor_host.name not in {host.name for host in hosts.values()}:
            raise RunFailed(f"the conductor runs on {conductor_host.name}, which is none of the job's nodes")
        self._links.sort(key=lambda link: (hosts[link].name != conductor_host.name, hosts[link].name))
        first, *others = self._links
        # The first agent may have come over loopback, so its address is the one at which another reached us.
        first.ask("set_address", others[0].connection.getsockname()[0])
        for link in others:
            link.ask("set_address", link.connection.getpeername()[0])
        for link in self._links:
            link.name = hosts[link].name
        self.host = dataclasses.replace(hosts[first], others=tuple(hosts[link] for link in others))

    def for_run(self, workloads: Workloads, timeout_seconds: float) -> "AgentPool":
        """Prepare the agents for a run, and return this pool."""
        for link in self._links:
            link.timeout_seconds = timeout_seconds + _ANSWER_SECONDS
            link.ask("begin_run", self.host.interpreters, dict(workloads), timeout_seconds)
        return self

    def begin_block(self, blocks_left: int) -> None:
        self._control_folders.clear()
        for link in self._links:
            link.ask("begin_block", blocks_left)

    def slot(self, node: int, request: SlotRequest, control: Path) -> NodeSlot:
        self._control_folders[number := next(self._slot_numbers)] = control
        self._links[node].ask("open_slot", number, request)
        return cast(NodeSlot, _RemoteSlot(self._links[node], number))

    def close(self) -> None:
        for link in self._links:
            link.ask_to_clean_up("end_run")

    def disconnect(self) -> None:
        for link in self._links:
            wire.hang_up(link.connection)


def _described_host(description: Mapping[str, Any], conductor_host: Host) -> Host:
    """Return the host that an agent describes. Its software is the conductor's, since they share one environment."""
    gpus = TypeAdapter(tuple[Gpu, ...]).validate_python(description["gpus"])
    links = {tuple(pair): link for pair, link in description["links"]}
    inventory = Inventory(gpus, links, description["driver"], description["fault"])
    fields = description["host"] | {"cores": tuple(map(tuple, description["host"]["cores"]))}
    return dataclasses.replace(conductor_host, **fields, inventory=inventory)


@contextlib.contextmanager
def start_agents(
    prefix: Sequence[str], count: int, conductor_host: Host, environment: Mapping[str, str]
) -> Iterator[AgentPool]:
    """Start an agent on each of `count` nodes, this one among them, and yield their pool.

    `prefix` is a command such as `srun`, which runs its arguments once on each node and passes its environment on.
    """
    secret = secrets.token_hex(32)
    pool = AgentPool(secret)
    listener = socket.create_server((_LISTEN_ADDRESS, 0), backlog=socket.SOMAXCONN)
    with contextlib.ExitStack() as stack:
        stack.callback(wire.hang_up, listener)
        wire.serve(listener, pool.admit)
        folder = stack.enter_context(scratch.folder())
        log = stack.enter_context((folder / "agents.log").open("wb"))
        port = listener.getsockname()[1]
        agent = [sys.executable, "-P", "-m", f"{__package__}.agent", str(port), conductor_host.name]
        # The secret travels in the environment, since any user can read a command line.
        starter = subprocess.Popen(
            [*prefix, *agent],
            env={**environment, wire.SECRET_VARIABLE: secret},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        stack.callback(_wait_or_kill, starter)
        stack.callback(pool.disconnect)
        pool.wait_for_agents(count, starter, Path(log.name), conductor_host)
        yield pool


def _wait_or_kill(starter: "subprocess.Popen[bytes]") -> None:
    """Give the agents time to exit, then send their starter SIGTERM, and at last SIGKILL."""
    for end in (starter.terminate, starter.kill):
        with contextlib.suppress(subprocess.TimeoutExpired):
            starter.wait(_EXIT_SECONDS)
        end()
    starter.wait()
