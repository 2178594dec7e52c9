"""One ZooKeeper session, which is given up as soon as ZooKeeper might have let it expire."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kazoo import exceptions, security
from kazoo.client import KazooClient, KazooState
from kazoo.interfaces import IAsyncResult

from runrig._internal.net.address import ZooKeeperUrl
from runrig._internal.net.discovery.zookeeper import new_client
from runrig._internal.store.interface import Deposed, StoreError

_POLL_SECONDS = 0.05
_CALLS_AT_ONCE = 100

_OfNode = Callable[[KazooClient, str], IAsyncResult]


class SessionOver(Deposed):
    """The session has ended. A later one may do better."""


class ZooKeeperSession:
    """A session whose calls block, and may be made from any thread.

    It lasts for `seconds` from the sending of the last request that was answered.
    """

    def __init__(self, url: ZooKeeperUrl, seconds: float) -> None:
        self.url = url
        self.seconds = seconds
        self._ended: str | None = None
        self._confirmed_at = _now()
        self._client = new_client(url, seconds)
        self._client.add_listener(self._on_state)
        self._client.start_async()
        # As in Mesos, credentials let anyone see who leads, and nobody else change anything.
        self.private_acl = security.CREATOR_ALL_ACL if url.credentials else security.OPEN_ACL_UNSAFE
        self.public_acl = [*self.private_acl, *security.READ_ACL_UNSAFE]

    def ended(self) -> str | None:
        """Return why the session is over, or None. Once over, it stays so."""
        if self._ended is None and _now() - self._confirmed_at > self.seconds:
            self.end(f"no word from {self.url} for {self.seconds:g} seconds")
        return self._ended

    def end(self, cause: str) -> SessionOver:
        """Give the session up, and return the exception that says so."""
        self._ended = self._ended or cause
        return SessionOver(self._ended)

    def close(self) -> None:
        """Close the session. Its ephemeral nodes go at once, if ZooKeeper can be reached."""
        self.end("the session was closed")
        self._client.stop()
        self._client.close()

    def call(self, request: Callable[[KazooClient], IAsyncResult]) -> Any:
        """Return a request's answer. It must be safe to repeat after a lost connection."""
        give_up_at = _now() + 2 * self.seconds
        while _now() < give_up_at:
            try:
                return self.call_once(request)
            except exceptions.ConnectionLoss:
                time.sleep(_POLL_SECONDS)
        raise self.end(f"{self.url} keeps dropping the connection; is jute.maxbuffer below 1 MB?")

    def call_once(self, request: Callable[[KazooClient], IAsyncResult]) -> Any:
        """Send a request once. Raises StoreError, or kazoo's NoNodeError or ConnectionLoss."""
        while not self._client.connected:
            self._check()
            time.sleep(_POLL_SECONDS)
        self._check()
        sent_at, result = _now(), request(self._client)
        while not result.wait(_POLL_SECONDS):
            self._check()
        self._check()
        try:
            answer = result.get()
        except (exceptions.SessionExpiredError, exceptions.SessionMovedError):
            raise self.end(f"the session with {self.url} has expired") from None
        except (exceptions.NoAuthError, exceptions.InvalidACLError, exceptions.AuthFailedError):
            raise StoreError(f"{self.url} denies access; check the URL's USER:PASSWORD@") from None
        except (exceptions.NoNodeError, exceptions.ConnectionLoss):
            raise
        except exceptions.KazooException as error:
            raise StoreError(f"cannot use {self.url}: it answers {type(error).__name__}") from None
        self._confirmed_at = max(self._confirmed_at, sent_at)
        return answer

    def children(self, path: str, watch: Callable[[object], None] | None = None) -> list[str]:
        try:
            return list(self.call(lambda client: client.get_children_async(path or "/", watch)))
        except exceptions.NoNodeError:
            return []

    def read(self, path: str) -> tuple[bytes, int] | None:
        """Return a node's data and version, or None if it is missing."""
        try:
            data, stat = self.call(lambda client: client.get_async(path))
        except exceptions.NoNodeError:
            return None
        return data or b"", stat.version

    def read_all(self, paths: Sequence[str]) -> list[bytes | None]:
        """Return the data of many nodes, with None for each that is missing."""
        answers = self.call_each(paths, lambda client, path: client.get_async(path))
        return [(answer[0] or b"") if answer else None for answer in answers]

    def call_each(self, paths: Sequence[str], request: _OfNode) -> list[Any]:
        """As `call`, without a round trip for each node. A missing one has the answer None."""
        batches = (paths[at : at + _CALLS_AT_ONCE] for at in range(0, len(paths), _CALLS_AT_ONCE))
        return [answer for batch in batches for answer in self._call_batch(batch, request)]

    def make_path(self, private_child: str | None = None) -> None:
        """Make the election's node, and perhaps a child that only the masters may list."""
        if path := self.url.path:
            self.call(lambda client: client.ensure_path_async(path, self.public_acl))
        if private_child:
            child = f"{path}/{private_child}"
            self.call(lambda client: client.ensure_path_async(child, self.private_acl))

    def _call_batch(self, paths: Sequence[str], request: _OfNode) -> Iterator[Any]:
        results: list[IAsyncResult] = []

        def request_all(client: KazooClient) -> IAsyncResult:
            results[:] = (request(client, path) for path in paths)
            return results[-1]  # Answers come in order.

        with contextlib.suppress(exceptions.NoNodeError):
            self.call(request_all)
        for path, result in zip(paths, results, strict=True):
            yield result.get() if result.successful() else self._call_alone(path, request)

    def _call_alone(self, path: str, request: _OfNode) -> Any:
        try:
            return self.call(lambda client: request(client, path))
        except exceptions.NoNodeError:
            return None

    def _check(self) -> None:
        if cause := self.ended():
            raise SessionOver(cause)

    def _on_state(self, state: str) -> None:
        if state == KazooState.LOST:
            self.end(f"the session with {self.url} has expired")


def _now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)  # It counts a suspended machine's time too.
