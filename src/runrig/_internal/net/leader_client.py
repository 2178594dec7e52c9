"""Blocking requests to whichever master leads: the one place that follows it and retries.

The client remembers the master that last answered, and keeps connections to it for reuse. Given
one address, it follows that master's redirects. Given several, or a ZooKeeper, it asks `Masters`
who leads, and a thread watches the elections: a paused leader keeps its connections open and never
answers, so they are closed once another leads.

A failure makes it forget the leader. Whether `retry` then tries again depends on the request. One
that is safe to repeat is sent until it succeeds or time is up, unless no master has ever answered,
when most likely the address is wrong. Any other is sent again only if it cannot have taken effect,
and only to wait out an election.

`runrig.client` and the job client each subclass it, to say what a status means to them.
"""

import threading
import time
from collections.abc import Callable, Container, Mapping
from typing import NamedTuple, TypeVar

from runrig._internal.base.backoff import Backoff
from runrig._internal.net.address import Address, redirect_target
from runrig._internal.net.discovery.masters import Masters
from runrig._internal.net.errors import ClientError, Refused, Unreachable
from runrig._internal.net.http_client.blocking import HttpConnection

ELECTION_SECONDS = 15.0  # How long a call waits for a leader, while there are masters.
MAX_REDIRECTS = 5

_CONNECT_SECONDS = 5.0
_MAX_IDLE_CONNECTIONS = 8
_FIRST_DELAY_SECONDS, _LONGEST_DELAY_SECONDS, _LONGEST_ELECTION_DELAY_SECONDS = 0.02, 0.5, 0.2
_FAILURES_BEFORE_TROUBLE = 4

T = TypeVar("T")


class ClientRequest(NamedTuple):
    """A POST if it has a body, or else a GET. `timeout` is for each silence of the server."""

    target: str
    headers: Mapping[str, str]
    body: bytes | None
    timeout: float


class LeaderClient:
    """A pool of connections to the leading master, with the rules for retrying.

    Each request in progress has a connection to itself, so threads do not wait for each other. It
    holds no lock between requests, so a signal handler may make one too.
    """

    successful_statuses: Container[int] = range(300)  # With 101, for an upgrade.

    def __init__(self, masters: Masters) -> None:
        self.masters = masters
        self.on_trouble: Callable[[Unreachable], None] = lambda error: None  # Once for each outage.
        self.aborted = threading.Event()
        self._leader: Address | None = None
        self._has_answered = self._is_watching = False
        self._idle: list[HttpConnection] = []
        self._busy: set[HttpConnection] = set()

    def retry(
        self,
        attempt: Callable[[Address], T],
        timeout: float = ELECTION_SECONDS,
        *,
        repeatable: bool = False,
    ) -> T:
        """Call `attempt` with the leader's address, and again while it raises Unreachable.

        `timeout` counts from the first failure. The last error is raised, with `outcome_unknown`
        if any attempt may have taken effect.
        """
        longest = _LONGEST_DELAY_SECONDS if repeatable else _LONGEST_ELECTION_DELAY_SECONDS
        backoff, only = Backoff(_FIRST_DELAY_SECONDS, longest), self.masters.only
        deadline, outcome_unknown = None, False
        while True:
            address = None
            try:
                address = self._leader or self._find_leader()
                return attempt(address)
            except Unreachable as error:
                self._leader = None
                self.close_idle()  # Whatever broke one connection has probably broken the rest.
                self._has_answered |= error.outcome_unknown or error.status is not None
                error.outcome_unknown = outcome_unknown = outcome_unknown or error.outcome_unknown
                is_first_failure = deadline is None
                deadline = deadline or time.monotonic() + timeout
                if is_first_failure and not outcome_unknown and address not in (None, only):
                    continue  # What was known of the leader may just have been out of date.
                if repeatable:
                    is_worth_it = self._has_answered
                else:
                    there_are_masters = address is not None or error.status is not None
                    is_worth_it = there_are_masters and not only and not outcome_unknown
                left = deadline - time.monotonic()
                if not is_worth_it or left <= 0 or self.aborted.is_set():
                    raise
                if backoff.failures == _FAILURES_BEFORE_TROUBLE:
                    self.on_trouble(error)
            time.sleep(min(backoff.next_delay(), left))

    def send(self, address: Address, request: ClientRequest) -> HttpConnection:
        """Make one attempt, following redirects, and return a connection with a successful head.

        The caller reads the body, and must `release` or `detach` the connection.
        """
        method = "GET" if request.body is None else "POST"
        for _ in range(MAX_REDIRECTS + 1):
            connection = self._acquire(address, request.timeout)
            try:
                connection.send(
                    method, request.target, request.headers, request.timeout, request.body
                )
                response = connection.read_head()
                self._has_answered = True
                if response.status != 307:
                    self._leader = address
                if response.status in self.successful_statuses:
                    return connection
                message = connection.read_message()
            except BaseException:
                connection.close()
                self.release(connection)
                raise
            self.release(connection)
            if response.status != 307:
                raise self.error_for(connection, message)
            if not self.masters.only:  # The leader keeps one name, for `_leave_all_but`.
                raise Unreachable(f"{address} does not lead", status=307)
            try:
                address = redirect_target(response.headers.get("location", ""))
            except ValueError as error:
                message = f"cannot follow {address}'s redirect: {error}"
                raise self.error_for(connection, message) from None
        problem = f"{self.masters} has no leader: gave up after {MAX_REDIRECTS} redirects"
        raise Unreachable(problem, status=307)

    def error_for(self, connection: HttpConnection, message: str) -> ClientError:
        """Return the exception for the connection's failed response. `message` may be empty."""
        return Refused(message, status=connection.response.status)

    def release(self, connection: HttpConnection) -> None:
        """Take back a connection, to be used again if its response arrived whole."""
        self.detach(connection)
        is_reusable = connection.response.keep_alive and not connection.closed
        if is_reusable and len(self._idle) < _MAX_IDLE_CONNECTIONS:
            self._idle.append(connection)
        else:
            connection.close()
        if self.aborted.is_set():
            self.close_idle()

    def detach(self, connection: HttpConnection) -> None:
        """Leave a connection to the caller for good."""
        self._busy.discard(connection)

    def close_idle(self) -> None:
        while connection := self._pop_idle():
            connection.close()

    def close(self) -> None:
        """Stop watching the elections, and close the connections that are not in use."""
        self.masters.close()
        self.close_idle()

    def abort(self) -> None:
        """Close, fail the requests in progress, and refuse any more."""
        self.aborted.set()
        self.close()
        for connection in list(self._busy):
            connection.close()

    def _find_leader(self) -> Address:
        leader = self.masters.leader()
        if not (self.masters.only or self._is_watching):
            self._is_watching = self._has_answered = True
            self.masters.watch(self._leave_all_but)
        return leader

    def _leave_all_but(self, leader: Address | ClientError) -> None:
        if isinstance(leader, Address):
            self._leader = leader
            for connection in list(self._busy):
                if connection.address != leader:
                    connection.close()

    def _acquire(self, address: Address, timeout: float) -> HttpConnection:
        self._check_not_aborted()
        while connection := self._pop_idle():
            if connection.address == address and not connection.has_ended():
                break
            connection.close()
        try:
            connection = connection or self.masters.connect(address, min(timeout, _CONNECT_SECONDS))
        except OSError as error:
            raise Unreachable(f"cannot connect to {address}: {error.strerror or error}") from None
        self._busy.add(connection)
        if self.aborted.is_set():  # `abort` may have looked at `_busy` just too early.
            self.release(connection)
            self._check_not_aborted()
        return connection

    def _check_not_aborted(self) -> None:
        if self.aborted.is_set():
            raise Unreachable("the client is closed")

    def _pop_idle(self) -> HttpConnection | None:
        try:
            return self._idle.pop()  # In one step, since other threads take from the list too.
        except IndexError:
            return None
