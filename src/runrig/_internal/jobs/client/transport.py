"""Requests to whichever master leads, sent again through lost connections and fail-overs."""

import time
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import TypeVar

from runrig._internal.jobs.client.connection import Connection
from runrig._internal.net.discovery.address import MASTER_PORT, Address, parse_address
from runrig._internal.net.discovery.errors import ClientError, Refused, Unreachable
from runrig._internal.net.discovery.masters import Masters

PATIENCE_SECONDS = 30.0  # Outlasts an election and the queue's start.
JSON = "application/json"
TOO_BUSY = 429  # Nothing was done, and there may soon be room.

_CONNECT_SECONDS = 5.0
_ANSWER_SECONDS = 20.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 0.5
_MAX_IDLE_CONNECTIONS = 8
_MAX_MESSAGE_CHARACTERS = 4096

T = TypeVar("T")


class OptionRefused(Refused):
    """The fault is in one option, of the job at this position in a submission."""

    def __init__(self, message: str, status: int, field: str) -> None:
        super().__init__(message, status=status)
        position, _, self.option = field.partition("/")
        self.position = int(position)


class Transport:
    """Every request must be safe to repeat. Threads and signal handlers may share one of these.

    A master that has never answered is not waited for: most likely its address is wrong.
    """

    def __init__(self, master: str | None) -> None:
        self.on_trouble: Callable[[Unreachable], None] = lambda error: None  # Once for each outage.
        self._masters = Masters(master)
        self._leader: Address | None = None
        self._has_answered = False
        self._is_watching = False
        self._idle: list[Connection] = []
        self._busy: set[Connection] = set()

    def request(
        self,
        target: str,
        body: bytes | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        wait: float = 0,
        patience: float = PATIENCE_SECONDS,
    ) -> bytes:
        """A POST if there is a body. The server may take `wait` seconds longer than usual."""
        return self.consume(target, b"".join, body, headers=headers, wait=wait, patience=patience)

    def consume(
        self,
        target: str,
        reader: Callable[[Iterator[bytes]], T],
        body: bytes | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        wait: float = 0,
        patience: float = PATIENCE_SECONDS,
    ) -> T:
        """`reader` gets the answer in slices, from the start again if the connection breaks."""
        sent = {"Accept": JSON, **_about(body), **(headers or {})}
        return self._persist(
            lambda connection: self._exchange(connection, target, sent, body, wait, reader),
            patience,
        )

    def stream(self, target: str, body: bytes) -> Generator[bytes, None, None]:
        """The answer to a POST, in slices. After Unreachable the caller decides how to go on."""

        def ask(connection: Connection) -> tuple[Connection, dict[str, str]]:
            connection.send("POST", target, _about(body), _ANSWER_SECONDS, body)
            return connection, self._accepted_head(connection)

        connection, headers = self._persist(ask, 0)
        self._busy.add(connection)
        try:
            yield from connection.read_body(headers)
        except BaseException:
            connection.close()
            raise
        finally:
            self._busy.discard(connection)
        self._release(connection)

    def upgraded(self, target: str, protocol: str) -> Connection:
        """A connection that the caller owns."""

        def upgrade(connection: Connection) -> Connection:
            headers = {"Connection": "upgrade", "Upgrade": protocol}
            connection.send("GET", target, headers, _ANSWER_SECONDS)
            self._accepted_head(connection)
            return connection

        return self._persist(upgrade, PATIENCE_SECONDS)

    def close(self) -> None:
        self._masters.close()
        self._close_idle()

    def _persist(self, attempt: Callable[[Connection], T], patience: float) -> T:
        failing_since, pause, outcome_unknown = None, _FIRST_PAUSE_SECONDS, False
        while True:
            try:
                return self._try(attempt)
            except Unreachable as error:
                self._has_answered |= error.outcome_unknown or error.status is not None
                error.outcome_unknown = outcome_unknown = outcome_unknown or error.outcome_unknown
                is_first_failure = failing_since is None
                failing_since = failing_since or time.monotonic()
                left = failing_since + patience - time.monotonic()
                if is_first_failure and error.status == 307:
                    continue
                if left <= 0 or not self._has_answered:
                    raise
                if pause < _LONGEST_PAUSE_SECONDS <= pause * 2:
                    self.on_trouble(error)
            time.sleep(min(pause, left))
            pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)

    def _try(self, attempt: Callable[[Connection], T]) -> T:
        connection = None
        try:
            self._busy.add(connection := self._acquire())
            return attempt(connection)
        except BaseException as error:
            if connection:
                connection.close()
            if isinstance(error, Unreachable) and error.status != 307:
                self._follow(None)
            raise
        finally:
            if connection:
                self._busy.discard(connection)

    def _exchange(
        self,
        connection: Connection,
        target: str,
        headers: dict[str, str],
        body: bytes | None,
        wait: float,
        reader: Callable[[Iterator[bytes]], T],
    ) -> T:
        method = "GET" if body is None else "POST"
        connection.send(method, target, headers, _ANSWER_SECONDS + wait, body or b"")
        result = reader(connection.read_body(self._accepted_head(connection)))
        self._release(connection)
        return result

    def _release(self, connection: Connection) -> None:
        if connection.address == self._leader and len(self._idle) < _MAX_IDLE_CONNECTIONS:
            self._idle.append(connection)
        else:
            connection.close()

    def _accepted_head(self, connection: Connection) -> dict[str, str]:
        status, headers = connection.read_head()
        self._has_answered = True
        if status < 300:
            return headers
        text = b"".join(connection.read_body(headers)).decode(errors="replace").strip()
        message = text[:_MAX_MESSAGE_CHARACTERS] or f"{connection.address} answered {status}"
        if status == 307:
            self._follow(_redirected(connection.address, headers.get("location", "")))
            raise Unreachable(f"{connection.address} is not the leader", status=status)
        if status == TOO_BUSY or (status >= 500 and status not in (501, 507)):
            raise Unreachable(message, status=status, outcome_unknown=status != TOO_BUSY)
        if field := headers.get("runrig-field"):
            raise OptionRefused(message, status, field)
        raise Refused(message, status=status)

    def _follow(self, leader: Address | None) -> None:
        self._leader = leader
        self._close_idle()

    def _acquire(self) -> Connection:
        while connection := self._pop_idle():
            if connection.is_idle:
                return connection
            connection.close()
        self._leader = address = self._leader or self._find_leader()
        try:
            connected, headers = self._masters.connect(address, _CONNECT_SECONDS)
        except OSError as error:
            raise Unreachable(f"cannot connect to {address}: {error.strerror or error}") from None
        return Connection(connected, address, headers)

    def _find_leader(self) -> Address:
        leader = self._masters.leader()
        if not (self._masters.only or self._is_watching):
            self._is_watching = self._has_answered = True
            self._masters.watch(self._leave_all_but)
        return leader

    def _leave_all_but(self, leader: Address | ClientError) -> None:
        """A paused leader would keep its connections open, and never answer."""
        if isinstance(leader, Address) and leader != self._leader:
            self._follow(leader)
            for connection in list(self._busy):
                if connection.address != leader:
                    connection.interrupt()

    def _close_idle(self) -> None:
        while connection := self._pop_idle():
            connection.close()

    def _pop_idle(self) -> Connection | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None


def _about(body: bytes | None) -> dict[str, str]:
    return {} if body is None else {"Content-Type": JSON, "Content-Length": str(len(body))}


def _redirected(origin: Address, location: str) -> Address:
    try:
        return parse_address(location, MASTER_PORT)
    except ValueError as error:
        raise Refused(f"cannot follow {origin}'s redirect: {error}", status=307) from None
