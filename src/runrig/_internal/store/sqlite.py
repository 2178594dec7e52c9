"""A store in one SQLite file."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from runrig._internal.base import syncing
from runrig._internal.store.interface import Store, StoreError, Writes, check_format, first_page
from runrig._internal.store.locking import locked

_DATABASE_MAGIC = b"SQLite format 3\0"
_LOG_MAGICS = (b"\x37\x7f\x06\x82", b"\x37\x7f\x06\x83")
_LOG_HEADER_BYTES = 32
_KEPT_LOG_BYTES = 8 * 2**20
_BUSY_SECONDS = 30.0
# SQLite calls these only "disk I/O error".
_NO_ROOM = (sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE, sqlite3.SQLITE_IOERR_SHMOPEN)
_NO_ROOM_HINT = "; the disk may be full, or a limit on space or file size reached"


class SqliteStore(Store):
    """A store in one SQLite file, which it locks.

    `format_version` is that of the records, and is kept as SQLite's `user_version`. Without a path,
    the store is a nameless file that goes when it is closed. A `snapshot` only reads, beside the
    store's writer, and sees no later commit.
    """

    def __init__(self, path: Path | None, format_version: int, *, snapshot: bool = False) -> None:
        self._path = path
        self._format_version = format_version
        with contextlib.ExitStack() as self._resources, self._naming_the_store():
            if path and not snapshot:
                self._take_over(path)
            is_copied = snapshot and path and syncing.is_on_network(path)
            self._database = self._copy() if is_copied else self._connect(read_only=snapshot)
            self._resources.callback(self._database.close)
            if snapshot:
                self._database.execute("BEGIN")
                self._check(self._database)
            else:
                self._prepare()
            self._resources = self._resources.pop_all()

    def __str__(self) -> str:
        return str(self._path or "the temporary store")

    def page(self, prefix: str = "", after: str = "") -> dict[str, bytes]:
        query = "SELECT key, value FROM records WHERE key >= ? ORDER BY key"
        with self._naming_the_store(), contextlib.closing(self._database.cursor()) as cursor:
            rows = cursor.execute(query, (max(prefix, after),))
            return first_page(map(self._checked, rows), prefix, after)

    def commit(self, writes: Writes) -> None:
        puts = [(key, value) for key, value in writes.items() if value is not None]
        deletions = [(key,) for key, value in writes.items() if value is None]
        with self._naming_the_store(), self._database as database:
            database.executemany("DELETE FROM records WHERE key = ?", deletions)
            database.executemany("INSERT OR REPLACE INTO records VALUES (?, ?)", puts)

    def close(self) -> None:
        self._resources.close()

    def _connect(self, *, read_only: bool) -> sqlite3.Connection:
        mode = "ro" if read_only else "rw"
        uri = f"{self._path.absolute().as_uri()}?mode={mode}" if self._path else ""
        return sqlite3.connect(uri, _BUSY_SECONDS, uri=True, check_same_thread=False)

    def _copy(self) -> sqlite3.Connection:
        """Copy the store to a nameless file. Without a write-ahead log, readers block commits."""
        with contextlib.ExitStack() as stack:
            copy = sqlite3.connect("", check_same_thread=False)
            stack.callback(copy.close)
            # Only a writer can roll back what a crash has left.
            with contextlib.closing(self._connect(read_only=False)) as original:
                original.backup(copy)
            stack.pop_all()
            return copy

    def _take_over(self, path: Path) -> None:
        """Lock the store, and look it over without changing it."""
        self._resources.enter_context(locked(path))
        log = Path(f"{path}-wal")
        _check_beginnings(path, log)
        os.close(os.open(path, os.O_CREAT, 0o600))  # Records may hold secrets.
        # On closing, a writer would move a crash's log into the file, and a reader would leave one.
        with contextlib.closing(self._connect(read_only=log.exists())) as database:
            self._check(database)

    def _check(self, database: sqlite3.Connection) -> None:
        (found,) = database.execute("PRAGMA user_version").fetchone()
        check_format(str(self), found, self._format_version)
        tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        if tables != ([("records",)] if found else []):
            raise StoreError(f"{self} is not a Runrig store")
        (report,) = database.execute("PRAGMA quick_check(1)").fetchone()
        if report != "ok":
            raise StoreError(f"{self} is damaged: {report.splitlines()[-1]}")

    def _prepare(self) -> None:
        database = self._database
        syncing.choose_journal(database, self._path)
        database.execute(f"PRAGMA journal_size_limit = {_KEPT_LOG_BYTES}")
        if database.execute("PRAGMA user_version").fetchone() == (0,):
            database.executescript(
                "BEGIN; CREATE TABLE records (key TEXT PRIMARY KEY, value BLOB NOT NULL);"
                f"PRAGMA user_version = {self._format_version:d}; COMMIT"
            )

    def _checked(self, row: tuple[object, object]) -> tuple[str, bytes]:
        key, value = row
        if not isinstance(key, str) or not isinstance(value, bytes):
            raise StoreError(f"{self} is damaged at the record {key!r}")
        return key, value

    @contextlib.contextmanager
    def _naming_the_store(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            no_room = getattr(error, "sqlite_errorcode", None) in _NO_ROOM
            hint = _NO_ROOM_HINT if no_room else ""
            raise StoreError(f"cannot use {self}: {error}{hint}") from None


def _check_beginnings(path: Path, log: Path) -> None:
    """Refuse a log that is unreadable or whose file is empty: SQLite would silently drop it."""
    beginning, log_beginning = (_beginning(file) for file in (path, log))
    has_commits = len(log_beginning) > _LOG_HEADER_BYTES
    if (beginning or has_commits) and not beginning.startswith(_DATABASE_MAGIC):
        raise StoreError(f"{path} is damaged: the file is not a database")
    if has_commits and not log_beginning.startswith(_LOG_MAGICS):
        raise StoreError(f"{log} is damaged: the file is not a database's log")


def _beginning(path: Path) -> bytes:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return file.read(_LOG_HEADER_BYTES + 1)
    return b""
