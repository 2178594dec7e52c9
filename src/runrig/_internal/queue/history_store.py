"""The records of ended jobs and tasks, in a SQLite file on each master.

The queue moves records here from its store when it has too many to hold, and reads them back when
asked. Masters copy them from one another with `changes_since` and `merge`. Each row has a version
and the highest wins, so copies agree whatever the order in which they meet.
"""

import contextlib
import secrets
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from runrig._internal.base import syncing
from runrig._internal.queue.core.model.history_rows import (
    JOB,
    ORDER,
    REMOVED,
    TASK,
    HistoryFilter,
    HistoryRow,
    JobSummary,
)

FORMAT_VERSION = 1
FILE_NAME = "history.db"  # In a master's work directory.
_PAGE_ROWS, _PAGE_BYTES = 5000, 4 * 2**20
_BUSY_SECONDS = 30.0
# `rows` is what masters exchange. The other tables are derived from it, to search by.
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS identity (name TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS rows (
    position INTEGER PRIMARY KEY AUTOINCREMENT,
    job INTEGER NOT NULL, kind INTEGER NOT NULL, item TEXT NOT NULL,
    version INTEGER NOT NULL, value BLOB, UNIQUE (job, kind, item));
CREATE INDEX IF NOT EXISTS tasks_by_change ON rows (job, version) WHERE kind = {TASK};
CREATE INDEX IF NOT EXISTS orders ON rows (item) WHERE kind = {ORDER} AND value IS NOT NULL;
CREATE TABLE IF NOT EXISTS jobs (
    id INTEGER PRIMARY KEY, name TEXT, user TEXT, role TEXT, state TEXT,
    ended_at REAL, kept_bytes INTEGER);
CREATE INDEX IF NOT EXISTS jobs_by_name ON jobs (name);
CREATE INDEX IF NOT EXISTS jobs_by_user ON jobs (user, role, kept_bytes);
CREATE INDEX IF NOT EXISTS jobs_by_end ON jobs (role, ended_at);
CREATE TABLE IF NOT EXISTS awaits (
    awaited INTEGER, job INTEGER, PRIMARY KEY (awaited, job)) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS awaits_by_job ON awaits (job);
PRAGMA user_version = {FORMAT_VERSION};
"""


class HistoryError(Exception):
    """The history's file cannot be used. The text names the file and the cause."""


class HistoryStore:
    """A connection to the history. Several may share a file.

    Every method blocks, and is for one thread at a time.
    """

    def __init__(self, path: Path | None) -> None:
        """Open the file, making it if need be. Without a path the history is in memory."""
        self._name = str(path or ":memory:")
        with self._errors():
            if path:
                path.touch(0o600)  # Specs hold the values of variables.
            self._db = sqlite3.connect(
                self._name, _BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
            if (found := self._one("PRAGMA user_version")) > FORMAT_VERSION:
                raise HistoryError(
                    f"{path} has format {found}, from a newer release;"
                    f" this one reads format {FORMAT_VERSION}"
                )
            try:
                syncing.choose_journal(self._db, path)
            except sqlite3.OperationalError:
                if not found:  # Otherwise it is in use, and works as it is until its next opening.
                    raise
            if not found:
                self._db.executescript(
                    f"BEGIN IMMEDIATE; {_SCHEMA} INSERT INTO identity SELECT"
                    f" '{secrets.token_hex(8)}' WHERE NOT EXISTS (SELECT * FROM identity); COMMIT"
                )
            # Positions mean something only in the file that has this identity.
            self.identity: str = self._one("SELECT name FROM identity")

    def close(self) -> None:
        self._db.close()

    # Writing, and copying among masters

    def write(self, rows: Iterable[HistoryRow]) -> None:
        """Write rows durably, all or none. A row that is no newer than the one here is ignored."""
        with self._errors(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            for row in rows:
                self._write(row)

    def position(self) -> int:
        """Return the position of the latest change."""
        return int(self._one("SELECT max(position) FROM rows") or 0)

    def changes_since(self, position: int) -> tuple[bytes | None, int]:
        """Return a few MiB of rows for `merge`, or None at the end, and the next position."""
        query = "SELECT * FROM rows WHERE position > ? ORDER BY position LIMIT ?"
        rows, size = [], 0
        with self._errors(), contextlib.closing(self._db.cursor()) as cursor:
            for found in cursor.execute(query, (position, _PAGE_ROWS)):
                position, row = found[0], HistoryRow(*found[1:])
                rows.append(row)
                if (size := size + len(row.value or b"")) > _PAGE_BYTES:
                    break
        return msgspec.msgpack.encode(rows) if rows else None, position

    def merge(self, page: bytes) -> None:
        """Write a page that another master's `changes_since` returned."""
        with self._errors():
            self.write(msgspec.msgpack.decode(page, type=list[HistoryRow]))

    def _write(self, row: HistoryRow) -> None:
        execute = self._db.execute
        if row.kind != ORDER and self.value(row.job, REMOVED):
            return
        query = "SELECT version FROM rows WHERE job = ? AND kind = ? AND item = ?"
        if (version := self._one(query, *row[:3])) is not None and version >= row.version:
            return
        if row.kind == REMOVED:
            execute("DELETE FROM rows WHERE job = ? AND kind != ?", (row.job, ORDER))
        if row.kind in (REMOVED, JOB):
            execute("DELETE FROM jobs WHERE id = ?", (row.job,))
            execute("DELETE FROM awaits WHERE job = ?", (row.job,))
        execute("INSERT OR REPLACE INTO rows VALUES (NULL, ?, ?, ?, ?, ?)", row)
        if row.kind == JOB and row.value:
            *columns, awaits = msgspec.msgpack.decode(row.value, type=JobSummary)
            execute("INSERT INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?)", (row.job, *columns))
            pairs = [(awaited, row.job) for awaited in awaits]
            self._db.executemany("INSERT OR IGNORE INTO awaits VALUES (?, ?)", pairs)

    # What the queue's core reads. `HistoryReader` describes these.

    def value(self, job: int, kind: int, item: str = "") -> bytes | None:
        query = "SELECT value FROM rows WHERE job = ? AND kind = ? AND item = ?"
        found: bytes | None = self._one(query, job, kind, item)
        return found

    def last_job(self) -> int:
        return int(self._one("SELECT max(job) FROM rows") or 0)

    def users(self) -> list[str]:
        return self._distinct("user")

    def roles(self) -> list[str]:
        return self._distinct("role")

    def changed_tasks(self, job: int, cursor: int, limit: int) -> list[tuple[int, int]]:
        query = f"""SELECT version, CAST(item AS INTEGER) FROM rows
            WHERE job = ? AND kind = {TASK} AND version > ? ORDER BY version LIMIT ?"""
        return self._all(query, job, cursor, limit)

    def job_ids(
        self, wanted: HistoryFilter, limit: int, *, newest_first: bool = False
    ) -> list[int]:
        where, arguments = self._where(wanted)
        query = f"SELECT id FROM jobs {where} ORDER BY id {'DESC' * newest_first} LIMIT ?"
        return [job for (job,) in self._all(query, *arguments, limit)]

    def count_jobs(self, wanted: HistoryFilter) -> int:
        where, arguments = self._where(wanted)
        return int(self._one(f"SELECT count(*) FROM jobs {where}", *arguments))

    def totals(self, excluded: Iterable[int]) -> list[tuple[str, str, int, int]]:
        where, arguments = self._where(HistoryFilter(excluded=tuple(excluded)))
        query = f"SELECT user, role, count(*), sum(kept_bytes) FROM jobs {where} GROUP BY 1, 2"
        return self._all(query, *arguments)

    def dependents(self, job: int) -> list[int]:
        return [each for (each,) in self._all("SELECT job FROM awaits WHERE awaited = ?", job)]

    def agents_with_orders(self) -> list[str]:
        query = f"SELECT DISTINCT item FROM rows WHERE kind = {ORDER} AND value IS NOT NULL"
        return [agent for (agent,) in self._all(query)]

    def orders(self, agent_id: str, limit: int) -> list[HistoryRow]:
        query = f"""SELECT job, kind, item, version, value FROM rows
            WHERE kind = {ORDER} AND value IS NOT NULL AND item = ? LIMIT ?"""
        return [HistoryRow(*found) for found in self._all(query, agent_id, limit)]

    def _where(self, wanted: HistoryFilter) -> tuple[str, list[object]]:
        """Return the WHERE clause for a filter, and its arguments."""

        def listed(values: Iterable[object]) -> str | None:
            return msgspec.json.encode(list(values)).decode() if values else None

        if is_name := wanted.is_name:  # SQLite's own GLOB has another syntax than `fnmatch`.
            self._db.create_function("is_name", 1, lambda name: bool(is_name(name)))
        among = "IN (SELECT value FROM json_each(?))"
        terms = {
            "name = ?": wanted.name,
            "user = ?": wanted.user,
            "role = ?": wanted.role,
            "instr(role || '/', ? || '/') = 1": wanted.within,
            "id >= ?": wanted.first_id,
            "ended_at <= ?": wanted.ended_by,
            "ended_at >= ?": wanted.ended_since,
            f"state {among}": listed(wanted.states),
            f"user NOT {among}": listed(wanted.hidden),
            f"id NOT {among}": listed(wanted.excluded),
            "is_name(name) = ?": True if is_name else None,
        }
        given: dict[str, object] = {
            term: value for term, value in terms.items() if value is not None
        }
        return f"WHERE {' AND '.join(given)}" if given else "", list(given.values())

    def _distinct(self, column: str) -> list[str]:
        """Return a column's values, by one look-up for each. DISTINCT would read all jobs."""
        found = [""]
        while each := self._one(f"SELECT min({column}) FROM jobs WHERE {column} > ?", found[-1]):
            found.append(each)
        return found[1:]

    def _all(self, query: str, *arguments: object) -> list[Any]:
        with self._errors():
            return self._db.execute(query, arguments).fetchall()

    def _one(self, query: str, *arguments: object) -> Any:
        rows = self._all(query, *arguments)
        return rows[0][0] if rows else None

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, msgspec.DecodeError) as error:
            raise HistoryError(f"cannot use {self._name}: {error}") from None
