"""Copying a cluster to a file and back: its store, its uploads and its history.

The store is in a work directory or in ZooKeeper. The rest is only ever in work directories.
"""

import contextlib
import os
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from runrig._internal.auth import login as login
from runrig._internal.master.copies import ledger
from runrig._internal.master.copies.gathering import Gathering, Wanted
from runrig._internal.master.copies.holdings import Holdings
from runrig._internal.master.copies.ledger import Ledger, Restored
from runrig._internal.master.copies.peer import Peer
from runrig._internal.net.discovery.address import ZooKeeperUrl
from runrig._internal.net.discovery.masters import SESSION_SECONDS
from runrig._internal.net.discovery.zookeeper import contenders
from runrig._internal.queue.history_store import HistoryError
from runrig._internal.store import SqliteStore, Store, StoreError, archive, namespace
from runrig._internal.store.locking import locked
from runrig._internal.store.zookeeper.closing import close_open_nodes
from runrig._internal.store.zookeeper.election import read_roster
from runrig._internal.store.zookeeper.records import ZooKeeperStore, snapshot
from runrig._internal.store.zookeeper.session import Session

Place = Path | ZooKeeperUrl
MAX_CARRIED_BYTES = 64 * 2**20  # Of a backup that passes through ZooKeeper to the first leader.
_PIECE_BYTES = 2**20


def back_up(
    place: Place, file: Path, *, overwrite: bool, work_dir: Path | None = None
) -> tuple[int, list[str]]:
    """One moment's records, even while a master writes. Returns their number, and what is lacking.

    With ZooKeeper, the files come from `work_dir` if it is given, and from the running masters.
    """
    work_dir = _masters_dir(place) if isinstance(place, Path) else work_dir
    with _reading(place) as (store, peers):
        if not store.page():
            raise StoreError(f"{store} is empty; no master has run there")
        wanted = Wanted()
        beside = Gathering(work_dir, peers, file.parent).pieces(wanted)
        with contextlib.closing(beside):
            return archive.write(
                file, wanted.noting(_scan_and_close(store)), beside, overwrite=overwrite
            )


def restore(
    place: Place, file: Path, *, overwrite: bool, work_dir: Path | None = None
) -> tuple[archive.Contents, bool]:
    """All or nothing. Also returns whether a master has yet to read the files from `file`.

    With ZooKeeper, the files go to `work_dir` if it is given, or else through the store if they are
    small. Either way the other masters get them from the first that has them.
    """
    contents, cluster = archive.read(file), secrets.token_hex(8)
    records = {k: v for k, v in contents.records.items() if k.split("/")[0] != ledger.NAMESPACE}
    if contents.parts:
        restored = Restored(os.fsencode(file.absolute()), contents.made_at)
        book = Ledger(cluster, restored=None if isinstance(place, Path) else restored)
        records[ledger.NAMESPACE] = b"%d" % ledger.FORMAT_VERSION
        records[f"{ledger.NAMESPACE}/{ledger.KEY}"] = msgspec.msgpack.encode(book)
    is_needed = bool(contents.parts) and not (work_dir or isinstance(place, Path))
    if is_needed and file.stat().st_size <= MAX_CARRIED_BYTES:
        records, is_needed = records | _as_records(file), False
    with _writing(place) as store, contextlib.ExitStack() as stack:
        present = [key for key, _ in store.scan()]
        # A master that was only started has written the namespaces' versions, and no more.
        if not overwrite and any("/" in key for key in present):
            raise StoreError(f"{store} already holds a cluster; add --overwrite to replace it")
        if isinstance(place, Path):
            work_dir = _masters_dir(place)
        elif work_dir:
            stack.enter_context(locked(work_dir / namespace.FILE_NAME))
        if work_dir and contents.parts:
            _stage(Holdings(work_dir), file, cluster)
        writes: Mapping[str, bytes | None] = dict.fromkeys(present) | records
        store.commit(writes)
    return contents, is_needed


def _as_records(file: Path) -> dict[str, bytes]:
    data, prefix = file.read_bytes(), f"{ledger.NAMESPACE}/{ledger.BACKUP_PREFIX}"
    starts = range(0, len(data), _PIECE_BYTES)
    return {f"{prefix}{at:012d}": data[at : at + _PIECE_BYTES] for at in starts}


def _scan_and_close(store: Store) -> Iterator[tuple[str, bytes]]:
    """The files may take long, and SQLite's log grows for as long as a snapshot is open."""
    yield from store.scan()
    store.close()


def _stage(holdings: Holdings, file: Path, cluster: str) -> None:
    try:
        holdings.stage(file, cluster)
    except (OSError, HistoryError) as error:
        holdings.unstage(cluster)
        raise StoreError(f"cannot unpack the uploads and the history: {error}") from None


@contextlib.contextmanager
def _reading(place: Place) -> Iterator[tuple[Store, list[Peer]]]:
    if isinstance(place, ZooKeeperUrl):
        with contextlib.closing(Session(place, SESSION_SECONDS)) as session:
            store, (members, secret) = snapshot(session), read_roster(session)
            keepers = [member for member in members if member.keeps_copies]
            yield store, [Peer(member, secret or "", _own_tls()) for member in keepers]
    elif (path := _masters_dir(place) / namespace.FILE_NAME).exists():
        store = SqliteStore(path, namespace.FORMAT_VERSION, snapshot=True)
        with contextlib.closing(store):
            yield store, []
    else:
        raise StoreError(f"there is no {path}; give a master's --work_dir, or its --zk")


def _own_tls() -> dict[str, str]:
    """It may name a certificate, for masters that demand one."""
    try:
        path = os.environ.get("RUNRIG_CREDENTIAL")
        return login.read_credential(path).tls if path else {}
    except ValueError:  # Other masters need none, and these will say so.
        return {}


@contextlib.contextmanager
def _writing(place: Place) -> Iterator[Store]:
    if isinstance(place, ZooKeeperUrl):
        with contextlib.closing(Session(place, SESSION_SECONDS)) as session:
            if contenders(session.children(place.path)):
                raise StoreError(f"a master is running at {place}; stop them all first")
            close_open_nodes(session)
            yield ZooKeeperStore(session)
    else:
        path = _masters_dir(place) / namespace.FILE_NAME
        with contextlib.closing(SqliteStore(path, namespace.FORMAT_VERSION)) as store:
            yield store


def _masters_dir(work_dir: Path) -> Path:
    of_local = work_dir / "master"  # Where `runrig local` has it.
    return of_local if (of_local / namespace.FILE_NAME).exists() else work_dir
