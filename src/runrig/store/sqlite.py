"""A store in one SQLite file."""

import contextlib
import fcntl
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from runrig.store.interface import StoreError, Writes


class SqliteStore:
    """`format_version` is that of the records. It is kept as SQLite's `user_version`."""

    def __init__(self, path: Path, format_version: int) -> None:
        self._path = path
        with contextlib.ExitStack() as self._resources, self._naming_the_store():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._lock()
            os.close(os.open(path, os.O_CREAT, 0o600))  # Records may hold secrets.
            self._database = sqlite3.connect(path, check_same_thread=False)
            self._resources.callback(self._database.close)
            self._prepare(format_version)
            self._resources = self._resources.pop_all()

    def load(self) -> dict[str, bytes]:
        with self._naming_the_store():
            return dict(self._database.execute("SELECT key, value FROM records ORDER BY key"))

    def commit(self, writes: Writes) -> None:
        puts = [(key, value) for key, value in writes.items() if value is not None]
        deletions = [(key,) for key, value in writes.items() if value is None]
        with self._naming_the_store(), self._database as database:
            database.executemany("INSERT OR REPLACE INTO records VALUES (?, ?)", puts)
            database.executemany("DELETE FROM records WHERE key = ?", deletions)

    def close(self) -> None:
        self._resources.close()

    def _lock(self) -> None:
        descriptor = os.open(self._path.with_suffix(".lock"), os.O_CREAT | os.O_RDWR, 0o600)
        self._resources.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StoreError(f"{self._path} is in use by another process") from None

    def _prepare(self, format_version: int) -> None:
        database = self._database
        (found,) = database.execute("PRAGMA user_version").fetchone()
        tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        if found > format_version:
            raise StoreError(
                f"{self._path} has format {found}, from a newer release; "
                f"this one reads format {format_version}"
            )
        if tables != ([("records",)] if found else []):
            raise StoreError(f"{self._path} is not a Runrig store")
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("PRAGMA synchronous = FULL")
        if not found:
            database.executescript(
                "BEGIN; CREATE TABLE records (key TEXT PRIMARY KEY, value BLOB NOT NULL);"
                f"PRAGMA user_version = {format_version:d}; COMMIT"
            )

    @contextlib.contextmanager
    def _naming_the_store(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"cannot use {self._path}: {error}") from None
