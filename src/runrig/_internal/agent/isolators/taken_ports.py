"""Keeping jobs off the ports that other programs on the machine have taken.

The master knows only which ports it has allocated. So the agent watches for those that are in use
all the same, and tells the queue in its condition. A port can be taken between two looks, so each
launch tries its own as well. One that is taken fails the launch, which the queue repeats for free.
"""

import asyncio
import errno
import itertools
import socket
from collections.abc import Iterator, Mapping

from runrig._internal.agent.isolators.interface import Isolator, Launch, LaunchError, OnLimitation
from runrig._internal.base import tcp_sockets
from runrig._internal.base.logs import Logger
from runrig._internal.jobs.constants import RENDEZVOUS_PORTS
from runrig._internal.resources import Ranges, Resources
from runrig._internal.resources.ports import port_set, ports_in

_INTERVAL_SECONDS = 2.0
_MOST_TRIED = 2000  # At one time.
_LAST_PORT = 2**16 - 1

_log = Logger(__name__)


class TakenPorts(Isolator):
    """Refuses a job's launch on a port that is in use, and keeps `taken_ports` up to date."""

    def __init__(self, resources: Resources) -> None:
        self._offered = ports_in(resources)
        self._handed_out = self._offered + Ranges.of([RENDEZVOUS_PORTS])
        self._given: dict[str, list[int]] = {}  # To each job's task that has any.
        self._refused: set[int] = set()  # In use, though no look shows that, as for UDP.
        self._timer: asyncio.TimerHandle | None = None

    async def recover(self, running: Mapping[str, Launch], report: OnLimitation) -> None:
        self._given = {name: ports for name, each in running.items() if (ports := _ports_of(each))}
        self._watch()

    def prepare(self, launch: Launch) -> None:
        if not (ports := _ports_of(launch)):
            return
        if taken := [port for port in ports if _is_in_use(port)]:
            self._look()
            if unseen := [port for port in taken if port not in self.taken_ports]:
                self._refused.update(unseen, self._try_the_rest())
                self._look()
            raise LaunchError(
                f"Another program has taken port {taken[0]}",
                machine_fault=True,
                errno=errno.EADDRINUSE,
            )
        self._given[launch.id] = ports

    def destroy(self, launch: Launch) -> None:
        self._given.pop(launch.id, None)

    async def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _watch(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_INTERVAL_SECONDS, self._watch)
        self._refused = set(filter(_is_in_use, self._refused))
        self._look()

    def _try_the_rest(self) -> Iterator[int]:
        """Find more ports that are in use unseen, or each would cost a launch of its own."""
        given = port_set(itertools.chain(*self._given.values()))
        rest = _each_of(self._offered - given - self.taken_ports)
        return filter(_is_in_use, itertools.islice(rest, _MOST_TRIED))

    def _look(self) -> None:
        """Find the taken ports. Those of jobs are left out, or each service would be news."""
        try:
            listening = {each.port for each in tcp_sockets.listeners()}
        except OSError as error:
            _log.warning("Cannot tell which ports are in use: {}", error)
            listening = set()
        found = listening.difference(*self._given.values()) | self._refused
        taken = port_set(port for port in found if port in self._handed_out)
        if taken != self.taken_ports:
            self.taken_ports = taken
            self.on_condition()


def _ports_of(launch: Launch) -> list[int]:
    """Return the ports of the machine's network on which a job's task is to listen."""
    if launch.job is None or launch.network_namespace:
        return []
    ports = list(_each_of(ports_in(launch.resources)))
    return [*ports, launch.job.rendezvous_port] if launch.job.rendezvous_port else ports


def _each_of(ports: Ranges) -> Iterator[int]:
    return (port for first, last in ports.spans for port in range(first, min(last, _LAST_PORT) + 1))


def _is_in_use(port: int) -> bool:
    """Return whether a server could not bind the port, on some address, for TCP or for UDP."""
    for family in (socket.AF_INET, socket.AF_INET6):
        for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
            try:
                with socket.socket(family, kind) as trial:
                    if kind == socket.SOCK_STREAM:  # As servers do, to pass closed connections.
                        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                    trial.bind(("", port))
            except OSError as error:  # Any other, such as a lack of IPv6, says nothing.
                if error.errno == errno.EADDRINUSE:
                    return True
    return False
