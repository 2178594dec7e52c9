"""Mesos's election: each master has an ephemeral, numbered node, and the lowest leads."""

import contextlib
import json
import logging
import threading
from collections.abc import Iterator

from kazoo import exceptions

from runrig._discovery.zookeeper import CONTENDER_PREFIX, contenders
from runrig._store.interface import StoreError
from runrig._store.zookeeper.nodes import Nodes
from runrig._store.zookeeper.session import Session
from runrig.wire import codec, mesos

_MARK = "runrig"  # A field that Mesos's masters lack, and that its clients ignore.
_LONGEST_CHECK_SECONDS = 1.0
_log = logging.getLogger(__name__)


class Candidacy:
    """One session's part in the election. Its methods block."""

    def __init__(self, session: Session, info: mesos.MasterInfo) -> None:
        self.session = session
        self.info = info
        self.node: str | None = None
        self._path = session.url.path
        self._data = json.dumps(json.loads(codec.encode(info)) | {_MARK: True}).encode()
        self._news = threading.Event()
        self._known: dict[str, mesos.MasterInfo | None] = {}  # None for a master of Mesos's.

    def leaders(self, earlier: "Candidacy | None") -> Iterator[mesos.MasterInfo]:
        """Join, and yield each leader in turn. It ends only by StoreError, as a rule SessionOver.

        `earlier` is this process's last, whose node may have outlived it.
        """
        self._join(earlier)
        leader = None
        while True:
            self._news.clear()
            self._look()
            if self.info not in self._known.values():
                raise self.session.end(f"this master's node in {self.session.url} has gone")
            if (first := next(iter(self._known.values()))) is None:
                raise _shared_with_mesos(self.session)
            if first != leader:
                yield (leader := first)
            self._news.wait(min(self.session.seconds / 5, _LONGEST_CHECK_SECONDS))

    def withdraw(self) -> None:
        """From any thread: make `leaders` end."""
        self.session.end("this master has withdrawn")
        self._news.set()

    def _join(self, earlier: "Candidacy | None") -> None:
        session = self.session
        Nodes(session, None)  # A master that could not use the store should say so now.
        self._look()
        if None in self._known.values():
            raise _shared_with_mesos(session)
        for name, info in self._known.items():
            if earlier and info == earlier.info:
                self._delete(name)
        session.make_path(self._path)
        try:
            self.node = session.call_once(
                lambda client: client.create_async(
                    f"{self._path}/{CONTENDER_PREFIX}",
                    self._data,
                    session.public_acl,
                    ephemeral=True,
                    sequence=True,
                )
            )
        except (exceptions.ConnectionLoss, exceptions.NoNodeError):
            raise session.end(f"{session.url} did not confirm this master's node") from None

    def _delete(self, name: str) -> None:
        with contextlib.suppress(exceptions.NoNodeError):
            self.session.call(lambda client: client.delete_async(f"{self._path}/{name}"))

    def _look(self) -> None:
        """Every answer also renews the session."""
        known = {}
        for name in contenders(self.session.children(self._path, self._on_change)):
            if name in self._known:
                known[name] = self._known[name]
            elif found := self.session.read(f"{self._path}/{name}"):
                known[name] = _runrig_master(found[0])
                if known[name] is None and self.node:
                    _log.error("%s", _shared_with_mesos(self.session))
        self._known = known

    def _on_change(self, _: object) -> None:
        self._news.set()


def _shared_with_mesos(session: Session) -> StoreError:
    return StoreError(
        f"a master that is not Runrig's is running at {session.url};"
        " stop Mesos's masters, or give each cluster a path of its own"
    )


def _runrig_master(data: bytes) -> mesos.MasterInfo | None:
    try:
        return codec.decode(mesos.MasterInfo, data) if json.loads(data)[_MARK] else None
    except (ValueError, LookupError, TypeError):
        return None
