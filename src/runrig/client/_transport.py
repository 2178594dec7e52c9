"""Calls to one endpoint: kept-alive connections, redirects, and statuses as exceptions."""

import contextlib
import http.client
import threading
from collections.abc import Mapping
from typing import TypeVar

from runrig.client._address import Address, parse_address
from runrig.client._connection import Connection
from runrig.client._errors import Refused, Unreachable
from runrig.wire import codec
from runrig.wire._schema import WireMessage

MAX_REDIRECTS = 5
_MAX_IDLE_CONNECTIONS = 8
_MAX_MESSAGE_CHARACTERS = 4096

_Message = TypeVar("_Message", bound=WireMessage)


class Transport:
    """Each call in progress has a connection to itself, so threads do not wait for each other."""

    def __init__(self, address: Address, path: str, *, protobuf: bool, timeout: float) -> None:
        self.closed = threading.Event()
        self._given = self._leader = address
        self._path = path
        self._timeout = timeout
        self._media_type = codec.PROTOBUF if protobuf else codec.JSON
        self._headers = {"Content-Type": self._media_type, "Accept": self._media_type}
        self._idle: list[Connection] = []
        self._busy: set[Connection] = set()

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
    ) -> tuple[Connection, http.client.HTTPResponse]:
        """A successful answer with its body unread. The caller must `release` the connection."""
        body, headers = codec.encode(call, self._media_type), {**self._headers, **(headers or {})}
        if (leader := self._leader) != self._given:
            try:
                return self._post_following_redirects(leader, body, headers)
            except Unreachable as error:
                self._leader = self._given
                if error.outcome_unknown:
                    raise
        return self._post_following_redirects(self._given, body, headers)

    def decode(self, message: type[_Message], data: bytes) -> _Message:
        try:
            return codec.decode(message, data, self._media_type)
        except codec.WireError as error:
            problem = f"{self._leader} does not speak the v1 API: {error}"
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
        self.close_idle()
        for connection in list(self._busy):
            connection.close()

    def _call_once(self, call: WireMessage, headers: Mapping[str, str] | None) -> bytes:
        return self._finish(*self.open(call, headers))

    def _post_following_redirects(
        self, address: Address, body: bytes, headers: Mapping[str, str]
    ) -> tuple[Connection, http.client.HTTPResponse]:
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
            address = _redirected(address, response)
        problem = f"{self._given} has no leader: gave up after {MAX_REDIRECTS} redirects"
        raise Unreachable(problem, status=307)

    def _finish(self, connection: Connection, response: http.client.HTTPResponse) -> bytes:
        try:
            return connection.read_all(response)
        finally:
            self.release(connection)

    def _acquire(self, address: Address) -> Connection:
        self._check_open()
        while connection := self._pop_idle():
            if connection.address == address and not connection.has_ended():
                break
            connection.close()
        connection = connection or Connection(address, self._timeout)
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


def _redirected(origin: Address, response: http.client.HTTPResponse) -> Address:
    location = response.getheader("Location", "")
    try:
        return parse_address(location, 80)
    except ValueError as error:
        raise Unreachable(f"cannot follow {origin}'s redirect: {error}", status=307) from None


def _failure(response: http.client.HTTPResponse, text: str) -> Refused | Unreachable:
    message = text or f"{response.status} {response.reason}"
    if response.status >= 500 and response.status != 501:
        return Unreachable(message, status=response.status, outcome_unknown=True)
    return Refused(message, status=response.status)
