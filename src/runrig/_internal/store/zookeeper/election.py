"""Mesos's election: each master has an ephemeral, numbered node, and the lowest leads."""

import contextlib
import json
import secrets
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kazoo import exceptions

from runrig._internal.base.logs import Logger
from runrig._internal.net.discovery.zookeeper import CONTENDER_PREFIX, contenders
from runrig._internal.store.interface import StoreError
from runrig._internal.store.zookeeper.nodes import PARENT, StoreNodes
from runrig._internal.store.zookeeper.session import ZooKeeperSession
from runrig.wire import codec, mesos

_MARK = "runrig"  # A field that Mesos's masters lack, and that its clients ignore.
_COPIES = "runrig_copies"  # Likewise. The first release's masters lack it.
SECRET_NODE = f"{PARENT}/runrig-secret"
_LONGEST_CHECK_SECONDS = 1.0
_log = Logger(__name__)


class Contender(NamedTuple):
    """A master, as its node describes it."""

    info: mesos.MasterInfo
    keeps_copies: bool = False  # Of the uploads and the history.
    certificate: str | None = None  # By which the others know it, if it speaks TLS.


class Roster(NamedTuple):
    """The masters that are in the election, and the secret that they share."""

    members: tuple[Contender, ...] = ()  # The first leads.
    secret: str | None = None  # Whoever can read the store can read this, and show it to a master.


def read_roster(session: ZooKeeperSession) -> Roster:
    """Return the roster, without joining the election."""
    path = session.url.path
    nodes = session.read_all([f"{path}/{name}" for name in contenders(session.children(path))])
    members = (_runrig_master(data) for data in nodes if data)
    return Roster(tuple(filter(None, members)), _read_secret(session))


def replace_secret(session: ZooKeeperSession) -> None:
    """Give the masters a new secret. They notice within a second."""
    path = f"{session.url.path}/{SECRET_NODE}"
    session.call(lambda client: client.set_async(path, _new_secret()))


class Candidacy:
    """One session's part in the election. Its methods block, and call `on_roster` with changes."""

    def __init__(
        self, session: ZooKeeperSession, own: Contender, on_roster: Callable[[Roster], None]
    ) -> None:
        self.session = session
        self.info = own.info
        self.node: str | None = None
        self._path = session.url.path
        copies = {_COPIES: {"certificate": own.certificate}} if own.keeps_copies else {}
        fields = json.loads(codec.encode(own.info)) | {_MARK: True} | copies
        self._data = json.dumps(fields).encode()
        self._on_roster = on_roster
        self._changed = threading.Event()
        self._known: dict[str, Contender | None] = {}  # None for a master of Mesos's.

    def leaders(self, earlier: "Candidacy | None") -> Iterator[mesos.MasterInfo]:
        """Join, and yield each leader in turn. It ends only by StoreError, as a rule SessionOver.

        `earlier` is this process's last, whose node may have outlived it.
        """
        self._join(earlier)
        roster, leader = Roster(), None
        while True:
            self._changed.clear()
            self._read_contenders()
            members = tuple(filter(None, self._known.values()))
            if all(member.info != self.info for member in members):
                raise self.session.end(f"this master's node in {self.session.url} has gone")
            if (first := next(iter(self._known.values()))) is None:
                raise _shared_with_mesos(self.session)
            before, roster = roster, Roster(members, self._shared_secret())
            if roster != before:
                self._on_roster(roster)
            if first.info != leader:
                yield (leader := first.info)
            self._changed.wait(min(self.session.seconds / 5, _LONGEST_CHECK_SECONDS))

    def still_leads(self, leader: mesos.MasterInfo) -> bool:
        """From any thread: ask ZooKeeper whether the last leader's node is still first."""
        names = contenders(self.session.children(self._path))
        first = self._known.get(names[0]) if names else None
        return first is not None and first.info == leader

    def withdraw(self) -> None:
        """From any thread: make `leaders` end."""
        self.session.end("this master has withdrawn")
        self._changed.set()

    def _join(self, earlier: "Candidacy | None") -> None:
        session = self.session
        StoreNodes(session, None)  # A master that could not use the store should say so now.
        self._read_contenders()
        if None in self._known.values():
            raise _shared_with_mesos(session)
        for name, member in self._known.items():
            if earlier and member and member.info == earlier.info:
                self._delete(name)
        session.make_path()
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

    def _shared_secret(self) -> str:
        """Return the masters' secret. The first to come makes it; a leader replaces an open one."""
        session, path = self.session, f"{self._path}/{SECRET_NODE}"
        while (secret := _read_secret(session)) is None:
            session.make_path(PARENT)
            try:
                session.call(
                    lambda client: client.create_async(path, _new_secret(), session.private_acl)
                )
            except (StoreError, exceptions.NoNodeError):
                if _read_secret(session) is None:
                    raise session.end(f"{session.url} did not take {path}") from None
        return secret

    def _delete(self, name: str) -> None:
        with contextlib.suppress(exceptions.NoNodeError):
            self.session.call(lambda client: client.delete_async(f"{self._path}/{name}"))

    def _read_contenders(self) -> None:
        """Bring the known masters up to date. Every answer also renews the session."""
        known = {}
        for name in contenders(self.session.children(self._path, self._on_change)):
            if name in self._known:
                known[name] = self._known[name]
            elif found := self.session.read(f"{self._path}/{name}"):
                known[name] = _runrig_master(found[0])
                if known[name] is None and self.node:
                    _log.error("{}", _shared_with_mesos(self.session))
        self._known = known

    def _on_change(self, _: object) -> None:
        self._changed.set()


def _shared_with_mesos(session: ZooKeeperSession) -> StoreError:
    return StoreError(
        f"a master that is not Runrig's is running at {session.url};"
        " stop Mesos's masters, or give each cluster a path of its own"
    )


def _new_secret() -> bytes:
    return secrets.token_hex(32).encode()


def _read_secret(session: ZooKeeperSession) -> str | None:
    found = session.read(f"{session.url.path}/{SECRET_NODE}")
    return found[0].decode(errors="replace") if found else None


def _runrig_master(data: bytes) -> Contender | None:
    """Return the master that a node describes, or None if it is not Runrig's."""
    try:
        if not (fields := json.loads(data))[_MARK]:
            return None
        certificate = fields[_COPIES]["certificate"] if _COPIES in fields else None
        return Contender(codec.decode(mesos.MasterInfo, data), _COPIES in fields, certificate)
    except (ValueError, LookupError, TypeError):
        return None
