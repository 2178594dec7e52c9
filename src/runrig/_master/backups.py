"""Copying a cluster's store to a file and back. The store is in a work directory or ZooKeeper."""

import contextlib
from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path

from runrig._discovery.address import ZooKeeperUrl
from runrig._discovery.masters import SESSION_SECONDS
from runrig._discovery.zookeeper import contenders
from runrig._store import SqliteStore, Store, StoreError, archive, namespace
from runrig._store.zookeeper.records import ZooKeeperStore, snapshot
from runrig._store.zookeeper.session import Session

Place = Path | ZooKeeperUrl


def back_up(place: Place, file: Path, *, overwrite: bool) -> int:
    """One moment's records, even while a master writes. Returns their number."""
    with _reading(place) as store:
        if not store.page():
            raise StoreError(f"{store} is empty; no master has run there")
        return archive.write(file, store.scan(), overwrite=overwrite)


def restore(place: Place, file: Path, *, overwrite: bool) -> tuple[datetime, int]:
    """All or nothing. Returns when the backup was made, and the number of its records."""
    made_at, records = archive.read(file)
    with _writing(place) as store:
        present = [key for key, _ in store.scan()]
        # A master that was only started has written the namespaces' versions, and no more.
        if not overwrite and any("/" in key for key in present):
            raise StoreError(f"{store} already holds a cluster; add --overwrite to replace it")
        writes: Mapping[str, bytes | None] = dict.fromkeys(present) | records
        store.commit(writes)
    return made_at, len(records)


@contextlib.contextmanager
def _reading(place: Place) -> Iterator[Store]:
    if isinstance(place, ZooKeeperUrl):
        with contextlib.closing(Session(place, SESSION_SECONDS)) as session:
            yield snapshot(session)
    elif (path := _database(place)).exists():
        store = SqliteStore(path, namespace.FORMAT_VERSION, snapshot=True)
        with contextlib.closing(store):
            yield store
    else:
        raise StoreError(f"there is no {path}; give a master's --work_dir, or its --zk")


@contextlib.contextmanager
def _writing(place: Place) -> Iterator[Store]:
    if isinstance(place, ZooKeeperUrl):
        with contextlib.closing(Session(place, SESSION_SECONDS)) as session:
            if contenders(session.children(place.path)):
                raise StoreError(f"a master is running at {place}; stop them all first")
            yield ZooKeeperStore(session)
    else:
        with contextlib.closing(SqliteStore(_database(place), namespace.FORMAT_VERSION)) as store:
            yield store


def _database(work_dir: Path) -> Path:
    of_local = work_dir / "master" / namespace.FILE_NAME  # Where `runrig local` has it.
    return of_local if of_local.exists() else work_dir / namespace.FILE_NAME
