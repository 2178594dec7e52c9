"""The job client's requests, all of which are safe to repeat through failures and fail-overs."""

from collections.abc import Callable, Generator, Iterator, Mapping
from typing import TypeVar

from runrig._internal.net.address import Address
from runrig._internal.net.discovery.masters import Masters
from runrig._internal.net.errors import ClientError, Refused, Unreachable
from runrig._internal.net.http_client.blocking import HttpConnection
from runrig._internal.net.leader_client import ClientRequest, LeaderClient

RETRY_SECONDS = 30.0  # Outlasts an election and the queue's start.
JSON = "application/json"
TOO_BUSY = 429  # Nothing was done, and there may soon be room.

_ANSWER_SECONDS = 20.0

T = TypeVar("T")


class OptionRefused(Refused):
    """A refusal whose cause is one `option` of the job at this `position` in a submission."""

    def __init__(self, message: str, status: int, field: str) -> None:
        super().__init__(message, status=status)
        position, _, self.option = field.partition("/")
        self.position = int(position)


class Transport(LeaderClient):
    """Sends JSON to the leading master. `timeout` is how long a failing request is repeated."""

    def __init__(self, master: str | Masters | None) -> None:
        super().__init__(master if isinstance(master, Masters) else Masters(master))

    def request(
        self,
        target: str,
        body: bytes | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        wait: float = 0,
        timeout: float = RETRY_SECONDS,
    ) -> bytes:
        """Return the answer to a POST of `body`, or without one to a GET.

        The server may take `wait` seconds longer than usual.
        """
        return self.consume(target, b"".join, body, headers=headers, wait=wait, timeout=timeout)

    def consume(
        self,
        target: str,
        reader: Callable[[Iterator[bytes]], T],
        body: bytes | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        wait: float = 0,
        timeout: float = RETRY_SECONDS,
    ) -> T:
        """Like `request`, but pass the answer to `reader` in slices, anew if the line breaks."""
        content_type = {} if body is None else {"Content-Type": JSON}
        fields = {"Accept": JSON, **content_type, **(headers or {})}
        request = ClientRequest(target, fields, body, _ANSWER_SECONDS + wait)

        def attempt(leader: Address) -> T:
            connection = self.send(leader, request)
            try:
                return reader(connection.read_body())
            finally:
                self.release(connection)

        return self.retry(attempt, timeout, repeatable=True)

    def stream(self, target: str, body: bytes) -> Generator[bytes, None, None]:
        """Yield the answer to a POST in slices. It is not repeated: the caller decides that."""
        request = ClientRequest(target, {"Content-Type": JSON}, body, _ANSWER_SECONDS)
        connection = self.retry(lambda leader: self.send(leader, request), 0, repeatable=True)
        try:
            yield from connection.read_body()
        finally:
            self.release(connection)

    def upgraded(self, target: str, protocol: str) -> HttpConnection:
        """Return a connection that has switched to this protocol, and that the caller owns."""
        headers = {"Connection": "upgrade", "Upgrade": protocol}
        request = ClientRequest(target, headers, None, _ANSWER_SECONDS)
        connection = self.retry(
            lambda leader: self.send(leader, request), RETRY_SECONDS, repeatable=True
        )
        self.detach(connection)
        return connection

    def error_for(self, connection: HttpConnection, message: str) -> ClientError:
        status = connection.response.status
        message = message or f"{connection.address} answered {status}"
        if status == TOO_BUSY or (status >= 500 and status not in (501, 507)):
            return Unreachable(message, status=status, outcome_unknown=status != TOO_BUSY)
        if field := connection.response.headers.get("runrig-field"):
            return OptionRefused(message, status, field)
        return super().error_for(connection, message)
