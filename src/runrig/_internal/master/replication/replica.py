"""One master's copy of the uploads and the history, in its work directory.

A label beside the files names their cluster. A restore makes a new cluster, whose job ids repeat
the old one's, so two clusters' histories must never mix: another cluster's is set aside as
`history-CLUSTER.db`. A restore unpacks to that same name, from which the master then adopts it.
"""

import contextlib
import os
import secrets
import time
from collections.abc import Collection
from pathlib import Path

import msgspec
from msgspec.structs import replace

from runrig._internal.base import syncing
from runrig._internal.base.logs import Logger
from runrig._internal.jobs.ids import UPLOAD_ID
from runrig._internal.master.replication.record import PendingRestore, Positions, furthest
from runrig._internal.queue import history_store, upload_records
from runrig._internal.queue.history_store import HistoryError, HistoryStore
from runrig._internal.store import archive
from runrig._internal.store.interface import StoreError, check_format

FORMAT_VERSION = 1
LABEL_NAME = "history.json"
HISTORY_PART, UPLOAD_PART = "history", "upload/"  # The names of a backup's parts.
DRAFT_SUFFIX = ".draft"
REPLICA_ERRORS = (OSError, HistoryError, StoreError)
_log = Logger(__name__)


class ReplicaLabel(msgspec.Struct, frozen=True):
    """The contents of `history.json`: whose files these are, and how complete."""

    format: int
    cluster: str
    since: float  # From when this directory has followed that cluster's list of uploads.
    identity: str = ""  # Of the history file that `copied` describes.
    copied: Positions = {}  # How much of other masters' histories is in this one.
    has_backup: bool = False  # The files of the backup that the cluster was restored from.


class HistoryPage(msgspec.Struct, frozen=True):
    """A batch of history rows, on its way from one master to another."""

    rows: bytes | None
    reached: Positions  # What whoever merges the rows then has.
    is_last: bool


class Replica:
    """The files in one work directory.

    Every method blocks, is for one thread at a time, and may raise one of `REPLICA_ERRORS`.
    """

    def __init__(self, work_dir: Path) -> None:
        self.uploads = work_dir / upload_records.DIRECTORY_NAME
        self.label = ReplicaLabel(FORMAT_VERSION, "", 0)  # Until `adopt` or `inspect`.
        self._work_dir = work_dir
        self._path = work_dir / history_store.FILE_NAME
        self._store: HistoryStore | None = None
        self._tried: PendingRestore | None = None

    def close(self) -> None:
        if store := self._store:
            self._store = None
            store.close()

    # Which cluster the files belong to

    def adopt(self, cluster: str, restored: PendingRestore | None = None) -> None:
        """Make these the files of `cluster`, and unpack a `restored` backup if they lack it.

        Another cluster's history is set aside, and this one's is brought back if it was set aside.
        """
        if self.label.cluster != cluster:
            self.close()
            label = self._read_label()
            if label and label.cluster != cluster and self._path.exists():
                _move_database(self._path, aside := self._aside(label.cluster))
                _log.warning("The history was another cluster's, and is set aside as {}", aside)
            if label is None or label.cluster != cluster:
                is_staged = self._aside(cluster).exists()
                label = ReplicaLabel(FORMAT_VERSION, cluster, time.time(), has_backup=is_staged)
                self._write_label(label)
            if self._aside(cluster).exists():
                if self._path.exists():
                    _move_database(self._path, self._aside(secrets.token_hex(8)))
                _move_database(self._aside(cluster), self._path)
            for draft in self.uploads.glob(f"*{DRAFT_SUFFIX}"):
                draft.unlink(missing_ok=True)
            self.label = label
        if restored and not self.label.has_backup and self._tried is None:
            self._tried = restored
            self.take_from(Path(os.fsdecode(restored.path)), restored)

    def inspect(self, cluster: str) -> bool:
        """Prepare to read, even beside a running master. Return whether there is history."""
        label = self._read_label()
        if label and label.cluster == cluster:
            self.label = label
        if self._aside(cluster).exists():
            self._path = self._aside(cluster)
            self.label = ReplicaLabel(FORMAT_VERSION, cluster, 0, has_backup=True)
        elif label and label.cluster != cluster:
            return False
        return self._path.exists()

    def stage(self, backup: Path, cluster: str) -> None:
        """Unpack a backup's files, to be adopted with that cluster. Nothing here is replaced."""
        self._work_dir.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(HistoryStore(self._aside(cluster))) as history:
            self._unpack(backup, history)
        if os.geteuid() == 0:  # The master may run as another user.
            owner = self._work_dir.stat()
            for path in (self._aside(cluster), self.uploads, *self.uploads.glob("*")):
                with contextlib.suppress(FileNotFoundError):
                    os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)
        syncing.sync(self._work_dir)

    def unstage(self, cluster: str) -> None:
        """Delete the history that `stage` unpacked."""
        for ending in ("", "-wal", "-shm", "-journal"):
            Path(f"{self._aside(cluster)}{ending}").unlink(missing_ok=True)

    def take_from(self, backup: Path, restored: PendingRestore) -> None:
        """Add a backup's files to these. A failure is only logged: another master may do it."""
        try:
            if archive.read(backup).made_at != restored.made_at:
                raise StoreError(f"{backup} is now another backup")
            self._unpack(backup, self._history())
        except REPLICA_ERRORS as error:
            _log.warning("Cannot take the restored uploads and history from the backup: {}", error)
        else:
            self._relabel(replace(self.label, has_backup=True))
            _log.info("Took the restored uploads and history from {}", backup)

    def _unpack(self, backup: Path, history: HistoryStore) -> None:
        for name, pieces in archive.parts(backup):
            if name == HISTORY_PART:
                for page in pieces:
                    history.merge(page)
            elif UPLOAD_ID.fullmatch(upload_id := name.removeprefix(UPLOAD_PART)):
                draft = new_draft(self.uploads)
                try:
                    with draft.open("wb") as file:
                        file.writelines(pieces)
                    whole = upload_records.file_of(self.uploads, upload_id)
                    upload_records.put_in_place(draft, whole)
                finally:
                    draft.unlink(missing_ok=True)

    def _aside(self, cluster: str) -> Path:
        """Return where the history of `cluster` lies while it is not the adopted one."""
        return self._work_dir / f"history-{cluster}.db"

    def _read_label(self) -> ReplicaLabel | None:
        path = self._work_dir / LABEL_NAME
        try:
            label = msgspec.json.decode(path.read_bytes(), type=ReplicaLabel)
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise StoreError(f"{path} is damaged: {error}") from None
        check_format(str(path), label.format, FORMAT_VERSION)
        return label

    def _write_label(self, label: ReplicaLabel) -> None:
        draft = self._work_dir / f"{LABEL_NAME}{DRAFT_SUFFIX}"
        draft.write_bytes(msgspec.json.encode(label))
        upload_records.put_in_place(draft, self._work_dir / LABEL_NAME)

    def _relabel(self, label: ReplicaLabel) -> None:
        if label != self.label:
            self._write_label(label)
            self.label = label

    # The history

    def own_position(self) -> Positions:
        """Return how far this master's own history file goes; nothing while it is empty."""
        history = self._history()
        return {history.identity: position} if (position := history.position()) else {}

    def positions(self) -> Positions:
        """Return all that this history is known to hold, its copies of others included."""
        is_same_file = self.label.identity == self._history().identity
        return (self.label.copied if is_same_file else {}) | self.own_position()

    def page(self, held: Positions) -> HistoryPage:
        """Return the next rows for a master that has `held`."""
        history, everything = self._history(), self.positions()
        rows, position = history.changes_since(held.get(history.identity, 0))
        is_last = position >= everything.get(history.identity, 0)
        reached = {history.identity: position} if rows else {}
        return HistoryPage(rows, everything | reached if is_last else reached, is_last)

    def merge(self, cluster: str, page: HistoryPage) -> bool:
        """Add the page's rows, unless it is another cluster's. Return whether any was new."""
        if cluster != self.label.cluster:
            return False
        history = self._history()
        before = history.position()
        if page.rows:
            history.merge(page.rows)
        copied = furthest(self.positions(), page.reached)
        copied.pop(history.identity, None)
        self._relabel(replace(self.label, identity=history.identity, copied=copied))
        return history.position() != before

    def _history(self) -> HistoryStore:
        self._store = self._store or HistoryStore(self._path)
        return self._store

    # The uploads

    def missing(self, upload_ids: Collection[str]) -> set[str]:
        """Return those of the uploads that have no file here."""
        file_of = upload_records.file_of
        return {each for each in upload_ids if not file_of(self.uploads, each).exists()}

    def drop(self, upload_ids: Collection[str]) -> None:
        for upload_id in upload_ids:
            upload_records.file_of(self.uploads, upload_id).unlink(missing_ok=True)

    def drop_all_but(self, listed: Collection[str]) -> None:
        """Delete the uploads that are not listed.

        A file from before this replica followed the list may be one that the list has yet to learn
        of, so it is kept for a while.
        """
        since = self.label.since
        had_time = time.time() - since > upload_records.KEPT_SECONDS
        files = upload_records.files_in(self.uploads)
        unlisted = files.keys() - listed
        self.drop([each for each in unlisted if had_time or files[each].st_mtime > since])


def new_draft(directory: Path) -> Path:
    """Create an empty private file in `directory`, to be filled and then renamed."""
    directory.mkdir(0o700, parents=True, exist_ok=True)
    draft = directory / f"{secrets.token_hex(8)}{DRAFT_SUFFIX}"
    draft.touch(0o600)
    return draft


def _move_database(old: Path, new: Path) -> None:
    """Rename a SQLite database. Its log goes first, so that an interrupted move can be repeated."""
    for log in ("-wal", "-journal"):
        with contextlib.suppress(FileNotFoundError):
            Path(f"{old}{log}").replace(f"{new}{log}")
    Path(f"{old}-shm").unlink(missing_ok=True)
    old.replace(new)
    syncing.sync(new.parent)
