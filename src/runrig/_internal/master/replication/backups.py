"""Copying a cluster to a file and back: its store, its uploads and its history.

The store is in a work directory or in ZooKeeper. The rest is only ever in work directories, so a
backup reads the store first, learns from it which files should exist (`ExpectedFiles`), and then
collects them from a directory or from running masters (`FileCollector`). What cannot be found is
named in the backup as a gap.
"""

import asyncio
import contextlib
import os
import secrets
import tempfile
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from runrig._internal.auth import login as login
from runrig._internal.base.errors import StartupError
from runrig._internal.master.replication import record
from runrig._internal.master.replication.peer import DamagedCopy, Peer, SyncRequest
from runrig._internal.master.replication.record import PendingRestore, Positions, ReplicationRecord
from runrig._internal.master.replication.replica import (
    HISTORY_PART,
    UPLOAD_PART,
    HistoryPage,
    Replica,
)
from runrig._internal.net.address import ZooKeeperUrl
from runrig._internal.net.discovery import user_config
from runrig._internal.net.discovery.masters import SESSION_SECONDS
from runrig._internal.net.discovery.zookeeper import contenders
from runrig._internal.net.errors import Refused
from runrig._internal.net.http_client.asynchronous import TransferError
from runrig._internal.queue import upload_records
from runrig._internal.queue.history_store import HistoryError
from runrig._internal.queue.upload_records import CONTENT_PREFIX, RECORD_PREFIX, UploadRecord
from runrig._internal.store import archive, namespace
from runrig._internal.store.archive import BackupGap, BackupPiece
from runrig._internal.store.interface import Store, StoreError
from runrig._internal.store.locking import locked
from runrig._internal.store.sqlite import SqliteStore
from runrig._internal.store.zookeeper.acls import close_open_nodes
from runrig._internal.store.zookeeper.election import read_roster
from runrig._internal.store.zookeeper.records import ZooKeeperStore, snapshot
from runrig._internal.store.zookeeper.session import ZooKeeperSession

Place = Path | ZooKeeperUrl
MAX_CARRIED_BYTES = 64 * 2**20  # Of a backup that passes through ZooKeeper to the first leader.
_RECORD_BYTES = 2**20


def back_up(
    place: Place, file: Path, *, overwrite: bool, work_dir: Path | None = None
) -> tuple[int, list[str]]:
    """Write a snapshot to `file`, even while a master runs. Return its record count and its gaps.

    With ZooKeeper, the files come from `work_dir` if it is given, and from the running masters.
    """
    work_dir = _masters_dir(place) if isinstance(place, Path) else work_dir
    with _reading(place) as (store, peers):
        if not store.page():
            raise StoreError(f"{store} is empty; no master has run there")
        expected = ExpectedFiles()
        beside = FileCollector(work_dir, peers, file.parent).pieces(expected)
        with contextlib.closing(beside):
            return archive.write(
                file, expected.scan(_scan_and_close(store)), beside, overwrite=overwrite
            )


def restore(
    place: Place, file: Path, *, overwrite: bool, work_dir: Path | None = None
) -> tuple[archive.BackupContents, bool]:
    """Restore `file`, all or nothing. Return its contents, and whether a master must still read it.

    With ZooKeeper, the files go to `work_dir` if it is given, or else through the store if they are
    small. Either way the other masters get them from the first that has them.
    """
    contents, cluster = archive.read(file), secrets.token_hex(8)
    records = {k: v for k, v in contents.records.items() if k.split("/")[0] != record.NAMESPACE}
    if contents.parts:
        restored = PendingRestore(os.fsencode(file.absolute()), contents.made_at)
        state = ReplicationRecord(cluster, restored=None if isinstance(place, Path) else restored)
        records[record.NAMESPACE] = b"%d" % record.FORMAT_VERSION
        records[f"{record.NAMESPACE}/{record.KEY}"] = msgspec.msgpack.encode(state)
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
            _stage(Replica(work_dir), file, cluster)
        writes: Mapping[str, bytes | None] = dict.fromkeys(present) | records
        store.commit(writes)
    return contents, is_needed


def _as_records(file: Path) -> dict[str, bytes]:
    """Cut a backup into records, in which it travels through ZooKeeper."""
    data, prefix = file.read_bytes(), f"{record.NAMESPACE}/{record.BACKUP_PREFIX}"
    starts = range(0, len(data), _RECORD_BYTES)
    return {f"{prefix}{at:012d}": data[at : at + _RECORD_BYTES] for at in starts}


def _scan_and_close(store: Store) -> Iterator[tuple[str, bytes]]:
    """Yield the records, and then close the store.

    The files may take long, and SQLite's log grows for as long as a snapshot is open.
    """
    yield from store.scan()
    store.close()


def _stage(replica: Replica, file: Path, cluster: str) -> None:
    try:
        replica.stage(file, cluster)
    except (OSError, HistoryError) as error:
        replica.unstage(cluster)
        raise StoreError(f"cannot unpack the uploads and the history: {error}") from None


@contextlib.contextmanager
def _reading(place: Place) -> Iterator[tuple[Store, list[Peer]]]:
    """Open a snapshot of the store, with a client for each running master that keeps files."""
    if isinstance(place, ZooKeeperUrl):
        with contextlib.closing(ZooKeeperSession(place, SESSION_SECONDS)) as session:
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
    """Return the caller's TLS settings, for masters that demand a client certificate."""
    try:
        path = os.environ.get("RUNRIG_CREDENTIAL")
        credential = login.read_credential(path) if path else user_config.load().read_credential()
        return credential.tls if credential else {}
    except (ValueError, Refused):  # Other masters need none, and these will say so.
        return {}


@contextlib.contextmanager
def _writing(place: Place) -> Iterator[Store]:
    """Open the store for a restore, which no master may be using."""
    if isinstance(place, ZooKeeperUrl):
        with contextlib.closing(ZooKeeperSession(place, SESSION_SECONDS)) as session:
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


_PIECE_BYTES = 4 * 2**20
_MAX_NAMED = 5


class _OldPlan(msgspec.Struct):
    """The part of a first-release job's record that names its upload."""

    send: str | None = None


class _OldProgress(msgspec.Struct):
    """The part of a first-release job's record that says whether it has ended."""

    ended_at: float | None = None


class ExpectedFiles:
    """The uploads and the history that should exist, according to the store's records."""

    def __init__(self) -> None:
        self.state: ReplicationRecord | None = None
        self._entries: dict[str, UploadRecord] = {}
        self._in_store: set[str] = set()
        self._has_no_list = False  # The first release wrote it, so its jobs must be asked.
        self._sent_by_job: dict[str, str] = {}
        self._ended_jobs: set[str] = set()

    def scan(self, records: Iterable[tuple[str, bytes]]) -> Iterator[tuple[str, bytes]]:
        """Yield the records unchanged, and learn from them. They must be in the order of keys."""
        for key, value in records:
            try:
                self._note(key, value)
            except (ValueError, StartupError) as error:
                raise StoreError(f"the record {key!r} is damaged: {error}") from None
            yield key, value

    def uploads(self) -> dict[str, UploadRecord]:
        jobs = self._sent_by_job.keys() - self._ended_jobs
        return {self._sent_by_job[job]: UploadRecord(0) for job in jobs} | self._entries

    def is_in_store(self, upload_id: str) -> bool:
        return upload_id in self._in_store

    def _note(self, key: str, value: bytes) -> None:
        namespace, _, name = key.partition("/")
        if (namespace, name) == (record.NAMESPACE, record.KEY):
            self.state = record.decode(value)
        elif namespace != "jobs":
            return
        elif not name:
            self._has_no_list = value == b"1"
        elif name.startswith(RECORD_PREFIX):
            self._entries |= upload_records.records_in({name: value})
        elif name.startswith(CONTENT_PREFIX):
            self._in_store.add(name.removeprefix(CONTENT_PREFIX))
        elif self._has_no_list:
            kind, _, job = name.partition("/")
            if kind == "plan" and (sent := msgspec.msgpack.decode(value, type=_OldPlan).send):
                self._sent_by_job[job] = sent
            elif kind == "progress" and msgspec.msgpack.decode(value, type=_OldProgress).ended_at:
                self._ended_jobs.add(job)


class FileCollector:
    """Finds a backup's files: in the work directory first, and then at each master.

    Downloads pass through `scratch`.
    """

    def __init__(self, work_dir: Path | None, peers: Sequence[Peer], scratch: Path) -> None:
        self._replica = Replica(work_dir) if work_dir else None
        self._peers, self._scratch = list(peers), scratch
        self._runner = asyncio.Runner()
        self._problems: list[str] = []
        if not (work_dir or peers):
            self._problems.append(
                "no master that keeps copies is running; add --work_dir, on a master's machine"
            )

    def pieces(self, expected: ExpectedFiles) -> Generator[BackupPiece | BackupGap, None, None]:
        """Yield the history and the uploads, and a `BackupGap` for what cannot be found.

        Call it after the store has been read, because records move from there to the history.
        """
        try:
            with self._runner:
                if expected.state:
                    yield from self._history(expected.state)
                yield from self._uploads(expected)
        except HistoryError as error:
            raise StoreError(str(error)) from None
        except OSError as error:
            raise StoreError(
                f"cannot use {error.filename or self._scratch}: {error.strerror}"
            ) from None
        finally:
            if self._replica:
                self._replica.close()

    def _history(self, state: ReplicationRecord) -> Iterator[BackupPiece | BackupGap]:
        held: Positions = {}
        has_backup = state.restored is None
        sources: list[Replica | Peer] = [self._replica] if self._replica else []
        for number, source in enumerate([*sources, *self._peers]):
            if number and has_backup and not record.missing(held, state.written):
                break
            while found := self._page(source, state.cluster, held):
                page, source_has_backup = found
                if page.rows:
                    yield BackupPiece(HISTORY_PART, page.rows)
                held = record.furthest(held, page.reached)
                if page.is_last:
                    has_backup = has_backup or source_has_backup
                    break
        if record.missing(held, state.written):
            yield self._gap("records of ended jobs")
        if state.restored and not has_backup:
            yield self._gap(f"the history that is still in {os.fsdecode(state.restored.path)}")

    def _page(
        self, source: Replica | Peer, cluster: str, held: Positions
    ) -> tuple[HistoryPage, bool] | None:
        """Return the source's next page, and whether it has the last restored backup's files."""
        if isinstance(source, Replica):
            return (source.page(held), source.label.has_backup) if source.inspect(cluster) else None
        with self._asking(source):
            response = self._runner.run(source.ask(SyncRequest(cluster=cluster, held=held)))
            return (response.page, response.has_backup) if response.page else None
        return None

    def _uploads(self, expected: ExpectedFiles) -> Iterator[BackupPiece | BackupGap]:
        entries, missing = expected.uploads(), []
        # Those that the first release keeps for a retry are in no list.
        files = upload_records.files_in(self._replica.uploads) if self._replica else {}
        for upload_id, entry in (dict.fromkeys(files, UploadRecord(0)) | entries).items():
            with tempfile.TemporaryDirectory(".part", ".upload.", self._scratch) as directory:
                if (path := self._find(upload_id, entry, Path(directory))) is None:
                    if upload_id in entries and not expected.is_in_store(upload_id):
                        missing.append(f"{upload_id[:8]}...")
                    continue
                with path.open("rb") as file:
                    yield BackupPiece(UPLOAD_PART + upload_id, file.read(_PIECE_BYTES))
                    while data := file.read(_PIECE_BYTES):
                        yield BackupPiece(UPLOAD_PART + upload_id, data)
        if missing:
            yield self._gap(f"{len(missing)} of the uploads ({', '.join(missing[:_MAX_NAMED])})")

    def _find(self, upload_id: str, entry: UploadRecord, directory: Path) -> Path | None:
        """Return an undamaged copy of the upload, downloaded to `directory` if need be."""
        if self._replica:
            path = upload_records.file_of(self._replica.uploads, upload_id)
            with contextlib.suppress(FileNotFoundError):
                if entry.sha256 in (None, upload_records.digest_of(path)):
                    return path
                self._problems.append(f"{path} is damaged")
        for peer in list(self._peers):
            with self._asking(peer):
                if self._runner.run(peer.fetch(upload_id, entry, directory)):
                    return upload_records.file_of(directory, upload_id)
        return None

    @contextlib.contextmanager
    def _asking(self, peer: Peer) -> Iterator[None]:
        """Note a failure of `peer` instead of raising it, and drop a peer that does not answer."""
        try:
            yield
        except DamagedCopy as error:
            self._problems.append(str(error))
        except TransferError as error:
            self._problems.append(f"the master at {peer.address} failed: {error}")
            self._peers.remove(peer)

    def _gap(self, what: str) -> BackupGap:
        causes = "; ".join(self._problems[:_MAX_NAMED]) or "no copy was found"
        return BackupGap(f"{what}: {causes}")
