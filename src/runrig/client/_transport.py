"""Calls to one endpoint: kept-alive connections, redirects, and statuses as exceptions."""

import contextlib
import threading
from collections.abc import Mapping
from typing import TypeVar

from runrig._internal.net.discovery.address import Address, parse_address
from runrig._internal.net.discovery.errors import ClientError, Refused, Unreachable
from runrig._internal.net.discovery.masters import ELECTION_SECONDS, Masters
from runrig.client._connection import Connection, Response
from runrig.wire import codec
from runrig.wire._schema import WireMessage

MAX_REDIRECTS = 5
_MAX_IDLE_CONNECTIONS = 8
_MAX_MESSAGE_CHARACTERS = 4096

_Message = TypeVar("_Message", bound=WireMessage)


class Transport:
    """Each call in progress has a connection to itself, so threads do not wait for each other."""

    def __init__(self, masters: Masters, path: str, *, protobuf: bool, timeout: float) -> None:
        self.closed = threading.Event()
        self._masters = masters
        self._leader: Address | None = None  # The last that answered.
        self._path = path
        self._timeout = timeout
        self._media_type = codec.PROTOBUF if protobuf else codec.JSON
        self._headers = {"Content-Type": self._media_type, "Accept": self._media_type}
        self._idle: list[Connection] = []
        self._busy: set[Connection] = set()
        self._watching = False

    def call(
        self, call: WireMessage, *, idempotent: bool, headers: Mapping[str, str] | None = None
    ) -> bytes:
        """The body of the answer. Only an idempotent call is tried again, and only once."""
        try:
            return self._call_once(call, headers)
        except Unreachable as error:
            if not (idempotent and error.outcome_unknown and error.status is None):
                raise
        self.close_idle()  # Whatever broke one kept connection has probably broken the rest.
        try:
            return self._call_once(call, headers)
        except Unreachable as error:
            error.outcome_unknown = True
            raise

    def open(
        self, call: WireMessage, headers: Mapping[str, str] | None = None
    ) -> tuple[Connection, Response]:
        """A successful answer with its body unread. The caller must `release` the connection."""
        return self._open(
            codec.encode(call, self._media_type), {**self._headers, **(headers or {})}
        )

    def post(self, path: str, body: bytes, timeout: float) -> bytes:
        """Send JSON to another of the leader's routes, on a connection of its own."""
        other = Transport(self._masters, path, protobuf=False, timeout=timeout)
        other._leader, other._watching = self._leader, True
        try:
            return other._finish(*other._open(body, other._headers))
        finally:
            other.close_idle()

    def _open(self, body: bytes, headers: Mapping[str, str]) -> tuple[Connection, Response]:
        if (leader := self._leader) and leader != self._masters.only:
            try:
                return self._post_following_redirects(leader, body, headers)
            except Unreachable as error:
                self._leader = None
                if error.outcome_unknown:
                    raise
        return self._masters.reach(
            lambda address: self._post_following_redirects(address, body, headers),
            min(self._timeout, ELECTION_SECONDS),
        )

    def decode(self, message: type[_Message], data: bytes) -> _Message:
        try:
            return codec.decode(message, data, self._media_type)
        except codec.WireError as error:
            problem = f"{self._leader or self._masters} does not speak the v1 API: {error}"
            raise Unreachable(problem, outcome_unknown=True) from None

    def release(self, connection: Connection) -> None:
        self._busy.discard(connection)
        if connection.closed or len(self._idle) >= _MAX_IDLE_CONNECTIONS:
            connection.close()
        else:
            self._idle.append(connection)
        if self.closed.is_set():
            self.close_idle()

    def close_idle(self) -> None:
        while connection := self._pop_idle():
            connection.close()

    def close(self) -> None:
        self.closed.set()
        self._masters.close()
        self.close_idle()
        for connection in list(self._busy):
            connection.close()

    def _leave_all_but(self, leader: Address | ClientError) -> None:
        if isinstance(leader, Address):
            self._leader = leader
            for connection in list(self._busy):
                if connection.address != leader:
                    connection.close()

    def _call_once(self, call: WireMessage, headers: Mapping[str, str] | None) -> bytes:
        return self._finish(*self.open(call, headers))

    def _post_following_redirects(
        self, address: Address, body: bytes, headers: Mapping[str, str]
    ) -> tuple[Connection, Response]:
        for _ in range(MAX_REDIRECTS + 1):
            connection = self._acquire(address)
            try:
                response = connection.post(self._path, body, headers)
            except BaseException:
                self.release(connection)
                raise
            if response.status in (200, 202):
                self._leader = address
                return connection, response
            text = self._finish(connection, response).decode(errors="replace").strip()
            if response.status != 307:
                raise _failure(response, text[:_MAX_MESSAGE_CHARACTERS])
            if not self._masters.only:  # The leader keeps one name, for `_leave_all_but`.
                raise Unreachable(f"{address} does not lead", status=307)
            address = _redirected(address, response)
        problem = f"{self._masters} has no leader: gave up after {MAX_REDIRECTS} redirects"
        raise Unreachable(problem, status=307)

    def _finish(self, connection: Connection, response: Response) -> bytes:
        try:
            return connection.read_all(response)
        finally:
            self.release(connection)

    def _acquire(self, address: Address) -> Connection:
        self._check_open()
        if not self._watching:
            self._watching = True
            self._masters.watch(self._leave_all_but)
        while connection := self._pop_idle():
            if connection.address == address and not connection.has_ended():
                break
            connection.close()
        connection = connection or Connection(self._masters, address, self._timeout)
        self._busy.add(connection)
        if self.closed.is_set():  # `close` may have looked at `_busy` just too early.
            self.release(connection)
            self._check_open()
        return connection

    def _check_open(self) -> None:
        if self.closed.is_set():
            raise Unreachable("the client is closed")

    def _pop_idle(self) -> Connection | None:
        with contextlib.suppress(IndexError):
            return self._idle.pop()
        return None


def _redirected(origin: Address, response: Response) -> Address:
    location = response.headers.get("location", "")
    try:
        return parse_address(location, 80)
    except ValueError as error:
        raise Unreachable(f"cannot follow {origin}'s redirect: {error}", status=307) from None


def _failure(response: Response, text: str) -> Refused | Unreachable:
    message = text or f"{response.status} {response.reason}"
    if response.status >= 500 and response.status != 501:
        untouched = response.headers.get("retry-after")  # From a master that does not lead.
        return Unreachable(message, status=response.status, outcome_unknown=not untouched)
    return Refused(message, status=response.status)
