"""Reading the leader from ZooKeeper, where each master has a node in Mesos's format."""

import json
import logging
from collections.abc import Callable, Iterable

from kazoo.client import KazooClient
from kazoo.exceptions import KazooException, NoAuthError, NoNodeError
from kazoo.handlers.threading import KazooTimeoutError

from runrig._internal.net.address import Address, ZooKeeperUrl
from runrig._internal.net.errors import Unreachable

CONTENDER_PREFIX = "json.info_"

_ANSWER_SECONDS = 5.0
_kazoo_log = logging.getLogger("runrig.kazoo")
_kazoo_log.setLevel(logging.CRITICAL)  # It would log every attempt to connect.


def new_client(url: ZooKeeperUrl, session_seconds: float) -> KazooClient:
    """Return a client that, once started, reconnects for ever and replaces an expired session."""
    return KazooClient(
        ",".join(map(str, url.servers)),
        timeout=session_seconds,
        auth_data=[("digest", url.credentials)] if url.credentials else None,
        connection_retry={"max_tries": -1, "delay": 0.05, "max_delay": 0.5},
        logger=_kazoo_log,
    )


def contenders(children: Iterable[str]) -> list[str]:
    """Return the names of the masters' nodes, in order. The first leads."""
    return sorted(name for name in children if name.startswith(CONTENDER_PREFIX))


class ZooKeeperFinder:
    """Finds the leader in ZooKeeper, and remembers it until ZooKeeper tells of a change.

    `on_change` is then called, from kazoo's thread.
    """

    def __init__(
        self, url: ZooKeeperUrl, session_seconds: float, on_change: Callable[[], None]
    ) -> None:
        self._url = url
        self._on_change = on_change
        self._stale = True
        self._session_seconds = session_seconds
        self._start()

    def leader(self) -> Address:
        if self._stale:
            self._stale = False
            try:
                self._leader = self._read()
            except BaseException:
                self._stale = True
                raise
        return self._leader

    def close(self) -> None:
        self._client.stop()
        self._client.close()

    def _start(self) -> None:
        self._client = new_client(self._url, self._session_seconds)
        self._client.add_listener(self._changed)
        self._connected = self._client.start_async()

    def _changed(self, _: object) -> None:
        self._stale = True
        self._on_change()

    def _read(self) -> Address:
        if not self._connected.wait(_ANSWER_SECONDS):
            # A rebuilt ZooKeeper turns away for ever a client that has seen a later change.
            self.close()
            self._start()
            raise Unreachable(f"cannot connect to {self._url}")
        try:
            address = json.loads(self._first_contender())["address"]
            return Address(str(address["ip"]), int(address["port"]))
        except (ValueError, LookupError, TypeError):
            raise Unreachable(f"the leader's node in {self._url} is not a master's") from None
        except NoAuthError:
            raise Unreachable(f"{self._url} needs the right USER:PASSWORD@ to be read") from None
        except (KazooException, KazooTimeoutError):
            raise Unreachable(f"{self._url} did not answer", status=503) from None

    def _first_contender(self) -> bytes:
        client, path = self._client, self._url.path
        try:
            children = client.get_children_async(path or "/", self._changed)
            names = contenders(children.get(timeout=_ANSWER_SECONDS))
        except NoNodeError:
            names = []
        for name in names:
            try:
                return client.get_async(f"{path}/{name}").get(timeout=_ANSWER_SECONDS)[0] or b""
            except NoNodeError:
                continue
        raise Unreachable(f"no master is running at {self._url}")
