"""Calls to one endpoint of the v1 API: their encoding, and their statuses as exceptions."""

from collections.abc import Mapping
from typing import TypeVar

from runrig._internal.net.discovery.masters import Masters
from runrig._internal.net.errors import ClientError, Unreachable
from runrig._internal.net.http_client.blocking import HttpConnection
from runrig._internal.net.leader_client import ELECTION_SECONDS, ClientRequest, LeaderClient
from runrig.wire import codec
from runrig.wire._schema import WireMessage

_Message = TypeVar("_Message", bound=WireMessage)


class ApiTransport(LeaderClient):
    """Sends calls to `path` at the leading master, or at an executor's agent."""

    successful_statuses = (200, 202)  # The API has no others, so any other is some other server's.

    def __init__(self, masters: Masters, path: str, *, protobuf: bool, timeout: float) -> None:
        super().__init__(masters)
        self._path = path
        self._timeout = timeout
        self._media_type = codec.PROTOBUF if protobuf else codec.JSON
        self._headers = {"Content-Type": self._media_type, "Accept": self._media_type}

    def call(
        self, call: WireMessage, *, idempotent: bool, headers: Mapping[str, str] | None = None
    ) -> bytes:
        """Return the body of the answer. If that is lost, an idempotent call is made once more."""
        try:
            return self._read_all(self.open(call, headers))
        except Unreachable as error:
            if not (idempotent and error.outcome_unknown and error.status is None):
                raise
        self.close_idle()  # Whatever broke one kept connection has probably broken the rest.
        try:
            return self._read_all(self.open(call, headers))
        except Unreachable as error:
            error.outcome_unknown = True
            raise

    def open(self, call: WireMessage, headers: Mapping[str, str] | None = None) -> HttpConnection:
        """Return the connection of a successful call, with the body unread. `release` it."""
        body, fields = codec.encode(call, self._media_type), {**self._headers, **(headers or {})}
        return self._open(ClientRequest(self._path, fields, body, self._timeout))

    def post(self, path: str, body: bytes, timeout: float) -> bytes:
        """Send JSON to another of the leader's routes, and return the body of the answer."""
        headers: dict[str, str] = {"Content-Type": codec.JSON, "Accept": codec.JSON}
        return self._read_all(self._open(ClientRequest(path, headers, body, timeout)))

    def decode(self, message: type[_Message], data: bytes) -> _Message:
        try:
            return codec.decode(message, data, self._media_type)
        except codec.WireError as error:
            problem = f"{self._leader or self.masters} does not speak the v1 API: {error}"
            raise Unreachable(problem, outcome_unknown=True) from None

    def error_for(self, connection: HttpConnection, message: str) -> ClientError:
        response, status = connection.response, connection.response.status
        message = message or f"{status} {response.reason}"
        if status == 307:
            return Unreachable(message, status=status)
        if status >= 500 and status != 501:
            untouched = response.headers.get("retry-after")  # From a master that does not lead.
            return Unreachable(message, status=status, outcome_unknown=not untouched)
        return super().error_for(connection, message)

    def _open(self, request: ClientRequest) -> HttpConnection:
        timeout = min(request.timeout, ELECTION_SECONDS)
        return self.retry(lambda leader: self.send(leader, request), timeout)

    def _read_all(self, connection: HttpConnection) -> bytes:
        try:
            return b"".join(connection.read_body())
        finally:
            self.release(connection)
