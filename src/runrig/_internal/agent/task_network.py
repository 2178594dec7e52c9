"""Sockets in a task's network, and connections to the ports on which that task listens.

Most tasks share the machine's network, where a port's number says nothing of whose it is. So a
listener counts as the task's only while one of the task's processes has it open.
"""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable, Iterable, Iterator

from runrig._internal.agent.host.namespaces import in_network, socket_in
from runrig._internal.agent.isolators.interface import Launch
from runrig._internal.base import tcp_sockets
from runrig._internal.base.tcp_sockets import TcpSocket, family_of
from runrig._internal.supervisor.linux.markers import ProcessScan, markers_of
from runrig._internal.supervisor.linux.processes import open_file_of, process_tree

_ANY_IPV4, _ANY_IPV6 = "0.0.0.0", "::"
# Where to dial a listener on every address. A machine may have IPv6 sockets, and yet no ::1.
_LOOPBACK = {_ANY_IPV4: ["127.0.0.1"], _ANY_IPV6: ["::1", "127.0.0.1"]}


class NotListening(Exception):
    """A connection to the port would not, or might not, reach the task."""


def socket_of(launch: Launch, family: socket.AddressFamily) -> socket.socket:
    """Return a new socket in the task's network.

    It belongs to the task's user, since a server on loopback may ask the kernel who is calling.
    """
    made = socket_in(launch.network_namespace, family)
    try:
        if launch.account:
            os.fchown(made.fileno(), launch.account.uid, launch.account.gid)
    except OSError:
        made.close()
        raise
    return made


class TaskListeners:
    """The listening sockets of one running task. Each question is put to the kernel anew.

    `exec_pids` gives the first process of each `runrig exec` in it, and is called from any thread.
    """

    def __init__(self, launch: Launch, pid: int, exec_pids: Callable[[], list[int]] = list) -> None:
        self._launch, self._pid, self._exec_pids = launch, pid, exec_pids
        self._uid = launch.account.uid if launch.account else os.geteuid()
        self._strays: set[int] = set()  # As last found, since that takes all of /proc.

    async def ports(self) -> tuple[set[int], set[int]]:
        """Return the ports on which the task listens, and those on which only others do."""

        def look() -> tuple[set[int], set[int]]:
            found = self._listeners()
            own = {each.port for each in self._own(found)}
            return own, {each.port for each in found} - own

        return await asyncio.to_thread(look)

    async def dial(self, port: int) -> socket.socket:
        """Connect to the task's listener on a port, as its user. Raises NotListening or OSError."""
        connection, own = await asyncio.to_thread(self._prepare, port)
        try:
            address = connection.getsockname()[0]
            await asyncio.get_running_loop().sock_connect(connection, (address, port))
            ends = (address, port), connection.getsockname()
            await asyncio.to_thread(self._confirm, own, *ends)
        except BaseException:
            connection.close()
            raise
        return connection

    def _prepare(self, port: int) -> tuple[socket.socket, set[TcpSocket]]:
        """Return the task's listeners on a port, and a socket on an address that only they have."""
        found = self._listeners(port)
        own = self._own(found)
        if not own:
            whose = "a process that is not the task's" if found else "nothing"
            raise NotListening(f"{whose} listens on port {port}")
        failure: Exception = _shared(port)
        for listening in sorted({each.address for each in own}):
            for address in _LOOPBACK.get(listening, [listening]):
                if not _could_serve(found - own, address, listening):
                    try:
                        return self._bound_to(address), own
                    except OSError as error:
                        failure = error
        raise failure

    def _bound_to(self, address: str) -> socket.socket:
        """Return a socket on that address, which proves it local: a listener's need not be."""
        connection = socket_of(self._launch, family_of(address))
        try:
            connection.bind((address, 0))
        except OSError:
            connection.close()
            raise
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    def _confirm(
        self, own: set[TcpSocket], server: tcp_sockets.Endpoint, client: tcp_sockets.Endpoint
    ) -> None:
        """Refuse a connection if the port may have changed hands while it was being made."""
        address, port = server
        found = self._listeners(port)
        if new := found - own:
            foreign = new - self._own(new)
            if any(_could_serve(foreign, address, each.address) for each in own):
                raise _shared(port)
        if own - found:  # A server for one connection stops listening as soon as it has that.
            accepted = in_network(
                self._launch.network_namespace, lambda: tcp_sockets.find(server, client)
            )
            if accepted and accepted.inode and accepted.uid not in {each.uid for each in own}:
                raise _shared(port)

    def _listeners(self, port: int | None = None) -> set[TcpSocket]:
        found = in_network(self._launch.network_namespace, tcp_sockets.listeners)
        return {each for each in found if port in (None, each.port)}

    def _own(self, listeners: set[TcpSocket]) -> set[TcpSocket]:
        """Return those that a process of the task has open.

        A process that has left the task's tree is known by its markers. Another user could copy
        some of those, so its socket must be of the task's user too.
        """
        roots = (self._pid, *self._exec_pids())
        own = _held_by((pid for root in roots for pid in process_tree(root)), listeners)
        rest = {each for each in listeners - own if each.uid == self._uid}
        return own | _held_by(self._find_strays(), rest)

    def _find_strays(self) -> Iterator[int]:
        markers: set[int | str] = {self._launch.id, self._pid}
        yield from (pid for pid in self._strays if markers_of(pid) & markers)
        self._strays = ProcessScan().processes_with(markers)
        yield from self._strays


def _held_by(pids: Iterable[int], sockets: set[TcpSocket]) -> set[TcpSocket]:
    """Return the sockets that these processes have open. It looks no further than it must."""
    missing = {f"socket:[{each.inode}]": each for each in sockets}
    files = (file for pid in pids for file in _open_files(pid))
    while missing and (file := next(files, None)) is not None:
        missing.pop(file, None)
    return sockets.difference(missing.values())


def _open_files(pid: int) -> Iterator[str]:
    with contextlib.suppress(OSError):
        yield from (open_file_of(pid, int(name)) for name in os.listdir(f"/proc/{pid}/fd"))


def _could_serve(others: set[TcpSocket], address: str, listening: str) -> bool:
    """Return whether one of the others could get a connection that is meant for `listening`.

    SO_REUSEPORT lets sockets share an address, and the kernel then chooses among them.
    """
    wildcard = _ANY_IPV6 if family_of(address) == socket.AF_INET6 else _ANY_IPV4
    return any(each.address in (address, listening, wildcard) for each in others)


def _shared(port: int) -> NotListening:
    return NotListening(f"a process that is not the task's also listens on port {port}")
