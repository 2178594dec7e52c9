"""A store's nodes: the head, which every write replaces, and the immutable blobs beneath it."""

import itertools
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
from kazoo import exceptions
from kazoo.client import KazooClient

from runrig._internal.store.interface import StoreError, check_format
from runrig._internal.store.zookeeper.session import SessionOver, ZooKeeperSession

FORMAT_VERSION = 1
PARENT = "log_replicas"  # The one name that Mesos's clients pass over when they look for a leader.
HEAD_NODE = f"{PARENT}/runrig"
CHUNK_BYTES = 900_000  # A request must stay below 1 MiB.

_DELETIONS_AT_ONCE = 200

T = TypeVar("T")
NodeCache = dict[str, bytes]  # Of children, by name.


class Blob(msgspec.Struct, frozen=True, array_like=True):
    """A reference to a value in the store's nodes.

    The value is MessagePack, compressed by zlib and cut into the nodes `NAME.0`, `NAME.1` and so
    on.
    """

    name: str
    chunks: int = 1

    def nodes(self) -> Iterator[str]:
        return (f"{self.name}.{number}" for number in range(self.chunks))


class _Versioned(msgspec.Struct, frozen=True):
    format: int


class Head(_Versioned, frozen=True):
    """The store's root: its index of pages, and the range of log entries since."""

    cluster: str
    epoch: int
    index: Blob | None = None
    log_start: int = 0
    log_end: int = 0


class Superseded(SessionOver):
    """A blob has gone because another has moved the head on."""


class StoreNodes:
    """Reads and writes the head and the blobs.

    Every write is one transaction, conditional on the head's version and on the node `fence`. So
    nothing is written by a deposed leader, and nothing twice when a request is repeated. With
    `copies`, all nodes are fetched at once and kept there.
    """

    def __init__(
        self, session: ZooKeeperSession, fence: str | None, copies: NodeCache | None = None
    ) -> None:
        self._session = session
        self._fence = fence
        self._path = f"{session.url.path}/{HEAD_NODE}"
        self._numbers = itertools.count()
        data, version = session.read(self._path) or (None, None)
        self._version: int | None = version
        found = Head(FORMAT_VERSION, uuid.uuid4().hex, 0) if data is None else self._decode(data)
        # By the clock, epochs go on rising even if ZooKeeper is put back to an older state.
        epoch = max(found.epoch + 1, time.time_ns() // 10**6)
        self.head = msgspec.structs.replace(found, epoch=epoch)
        self._copies = copies
        if copies is not None:
            self._fetch(session.children(self._path))

    def __str__(self) -> str:
        return f"the store at {self._session.url}"

    def load(self, blob: Blob, kind: type[T]) -> T:
        return next(self.load_all([blob], kind))

    def load_all(self, blobs: Sequence[Blob], kind: type[T]) -> Iterator[T]:
        children = self._fetch([name for blob in blobs for name in blob.nodes()])
        for blob in blobs:
            try:
                data = zlib.decompress(b"".join(children[name] for name in blob.nodes()))
                value = msgspec.msgpack.decode(data, type=kind)
            except KeyError as missing:
                raise self._missing(missing.args[0]) from None
            except (zlib.error, ValueError) as error:
                where = f"{self._path}/{blob.name}.*"
                raise StoreError(f"{self} is damaged at {where}: {error}") from None
            yield value

    def save(self, value: object) -> Blob:
        """Store a value as a new blob, which is garbage until the head leads to it."""
        data = pack(value)
        blob = Blob(f"{self.head.epoch}-{next(self._numbers)}", -(-len(data) // CHUNK_BYTES))
        for number, name in enumerate(blob.nodes()):
            self.write(self.head, {name: data[number * CHUNK_BYTES : (number + 1) * CHUNK_BYTES]})
        return blob

    def keep_only(self, blobs: Iterable[Blob]) -> None:
        """Delete every blob but these."""
        kept = {name for blob in blobs for name in blob.nodes()}
        garbage = [name for name in self._session.children(self._path) if name not in kept]
        for start in range(0, len(garbage), _DELETIONS_AT_ONCE):
            self.write(self.head, dict.fromkeys(garbage[start : start + _DELETIONS_AT_ONCE]))

    def write(self, head: Head, children: Mapping[str, bytes | None]) -> None:
        """Replace the head, and create or (with None) delete children, all or nothing."""
        data = msgspec.json.encode(head)
        version = 0 if self._version is None else _next_version(self._version)
        if self._version is None:
            self._session.make_path(PARENT)
        results = self._session.call(lambda client: self._transact(client, data, children))
        # If the head is what this write makes it, an attempt whose answer was lost got through.
        if (failure := _failure(results)) and self._session.read(self._path) != (data, version):
            raise self._refusal(failure)
        self.head, self._version = head, version

    def _fetch(self, names: Sequence[str]) -> NodeCache:
        """Return the data of at least those of these children that exist."""
        children = {} if self._copies is None else self._copies
        wanted = [name for name in names if name not in children]
        found = self._session.read_all([f"{self._path}/{name}" for name in wanted])
        children |= {n: data for n, data in zip(wanted, found, strict=True) if data is not None}
        return children

    def _missing(self, name: str) -> StoreError:
        if (head := self._session.read(self._path)) and head[1] != self._version:
            return Superseded(f"{self} changed while it was read")
        return StoreError(f"{self} is damaged: {self._path}/{name} is missing")

    def _transact(
        self, client: KazooClient, head: bytes, children: Mapping[str, bytes | None]
    ) -> Any:
        transaction, acl = client.transaction(), self._session.private_acl
        if self._fence:
            transaction.check(self._fence, -1)
        if self._version is None:
            transaction.create(self._path, head, acl)
        else:
            transaction.set_data(self._path, head, self._version)
        for name, data in children.items():
            if data is None:
                transaction.delete(f"{self._path}/{name}")
            else:
                transaction.create(f"{self._path}/{name}", data, acl)
        return transaction.commit_async()

    def _refusal(self, failure: Exception) -> StoreError:
        overtaken = (exceptions.BadVersionError, exceptions.NoNodeError, exceptions.NodeExistsError)
        if isinstance(failure, overtaken):
            return self._session.end(f"another master has taken over {self}")
        return StoreError(f"cannot write to {self}: ZooKeeper answers {type(failure).__name__}")

    def _decode(self, data: bytes) -> Head:
        try:
            found = msgspec.json.decode(data, type=_Versioned).format
            check_format(str(self), found, FORMAT_VERSION)
            return msgspec.json.decode(data, type=Head)
        except ValueError as error:
            raise StoreError(f"{self} is damaged at {self._path}: {error}") from None


def pack(value: object) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(value), 1)


def _next_version(version: int) -> int:
    """Return a node's next version. ZooKeeper counts in 32 bits with a sign."""
    return (version + 1 + 2**31) % 2**32 - 2**31


def _failure(results: Sequence[object]) -> Exception | None:
    """Return the error that failed a transaction, if any. kazoo gives its other steps some too."""
    bystanders = (exceptions.RolledBackError, exceptions.RuntimeInconsistency)
    errors = (result for result in results if isinstance(result, Exception))
    return next((error for error in errors if not isinstance(error, bystanders)), None)
