"""A cluster's masters, given as one address, a list or a ZooKeeper URL, and which of them leads."""

import os
import socket
import threading
from collections.abc import Callable
from typing import Protocol, cast

from runrig._internal.auth import login as login
from runrig._internal.auth import task_login
from runrig._internal.net.address import Address, ZooKeeperUrl, parse_masters
from runrig._internal.net.discovery import user_config
from runrig._internal.net.errors import ClientError, Refused, Unreachable
from runrig._internal.net.http_client.blocking import HttpConnection

DEFAULT_MASTER = "127.0.0.1:5050"
SESSION_SECONDS = 10.0
# While none leads, a standby answers 503 with this header, which tells it from a proxy's 503.
NO_LEADER_HEADER = "Runrig-No-Leader"
# The body of that answer, as in Mesos. It is all that the first release's masters send.
NO_LEADER_BODY = "No leader elected"

_WATCH_SECONDS = 1.0


class _Finder(Protocol):
    """A way to learn who leads."""

    def leader(self) -> Address: ...

    def close(self) -> None: ...


def default_master() -> str:
    """Return the master for a client that is given none. Raises Refused for a bad config.toml."""
    return os.environ.get("RUNRIG_MASTER") or user_config.load().master or DEFAULT_MASTER


class Masters:
    """Finds the leader, and connects to a master with the right credentials.

    `text` is as in `--master`, and None means the default. A mistake in it raises ValueError.
    Without `find_login`, it shows `credential` or else the user's own, as `login.find` says.
    Within a job's task it shows the task's token, which is of no use to one that `is_framework`.
    Nothing is asked until it is needed, and with one master, which is then `only`, nothing ever is.
    """

    def __init__(
        self,
        text: str | None,
        find_login: Callable[[str, int], login.Login] | None = None,
        session_seconds: float = SESSION_SECONDS,
        *,
        credential: login.Credential | None = None,
        is_framework: bool = False,
    ) -> None:
        if text is None:  # An empty one, as from `--master=$UNSET`, is not to mean another cluster.
            text = default_master()
        self._text, self._credential = text, credential
        self._is_framework = is_framework
        self._given = given = parse_masters(text)
        self.listed = () if isinstance(given, ZooKeeperUrl) else given
        self.only = self.listed[0] if len(self.listed) == 1 else None
        self._https = "https://" in text.lower()
        self._find_login = find_login or self._users_login
        self._session_seconds = session_seconds
        self._finder: _Finder | None = None
        self._finder_lock = threading.Lock()
        self._changed = threading.Event()
        self._closed = threading.Event()

    def __str__(self) -> str:
        given = self._given
        return str(given) if isinstance(given, ZooKeeperUrl) else ",".join(map(str, given))

    def login_at(self, address: Address) -> login.Login:
        """Return the credentials and TLS for a master. Raises Refused if their file is wrong."""
        try:
            found = self._find_login(*address)
        except ValueError as error:
            raise Refused(str(error)) from None
        if self._https and not found.tls:
            found.tls = login.tls_context(None)
        return found

    def connect(self, address: Address, seconds: float) -> HttpConnection:
        """Connect to a master, in TLS and with credentials if need be. Raises OSError."""
        found = self.login_at(address)
        host = cast(str, address.host.encode())  # A str would import the slow idna codec.
        connection = socket.create_connection((host, address.port), seconds)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if found.tls:
            connection = found.tls.wrap_socket(connection, server_hostname=address.host)
        return HttpConnection(connection, address, found.headers)

    def leader(self) -> Address:
        """Return the leader's address.

        Raises Unreachable, with the status 503 if there are masters but none leads.
        """
        if self.only:
            return self.only
        try:
            with self._finder_lock:
                if self._closed.is_set():
                    raise Unreachable("the client is closed")
                self._finder = self._finder or self._new_finder()
                return self._finder.leader()
        finally:
            if self._closed.is_set():
                self.close()

    def watch(self, report: Callable[[Address | ClientError], None]) -> None:
        """Until `close`, report the leader from another thread, at least every second.

        A paused leader keeps its connections open, so this is how to learn to leave them.
        """
        if not self.only:
            threading.Thread(target=self._watch, args=(report,), daemon=True).start()

    def close(self) -> None:
        """Stop watching, without waiting: a thread that is still asking finishes the closing."""
        self._closed.set()
        self._changed.set()
        if self._finder_lock.acquire(blocking=False):
            finder, self._finder = self._finder, None
            self._finder_lock.release()
            if finder:
                finder.close()

    def _users_login(self, host: str, port: int) -> login.Login:
        def usual() -> login.Login:
            stored = self._stored_credential
            return login.find(host, port, credential=self._credential, stored=stored)

        if self._credential or self._is_framework:
            return usual()
        return task_login.find(str(Address(host, port)), usual)

    def _stored_credential(self) -> login.Credential | None:
        """Return the credential that `runrig login` saved, if it is for these masters."""
        config = user_config.load()
        if not config.is_for(self._text):
            return None
        self._https |= "https://" in (config.master or "").lower()
        return config.read_credential()

    def _watch(self, report: Callable[[Address | ClientError], None]) -> None:
        while not self._closed.is_set():
            found: Address | ClientError
            try:
                found = self.leader()
            except ClientError as error:
                found = error
            if not self._closed.is_set():
                report(found)
                self._changed.wait(_WATCH_SECONDS)
                self._changed.clear()

    def _new_finder(self) -> _Finder:
        if isinstance(self._given, ZooKeeperUrl):
            from runrig._internal.net.discovery.zookeeper import ZooKeeperFinder

            return ZooKeeperFinder(self._given, self._session_seconds, self._changed.set)
        from runrig._internal.net.discovery.master_list import ListFinder

        return ListFinder(self._given, self.connect)
