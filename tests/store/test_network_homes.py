"""On a network file system, which a table of mounts stands in for, SQLite keeps no WAL."""

import os
import sqlite3
from contextlib import closing

import pytest

from runrig._internal.base import mounts
from runrig._internal.queue.history_store import HistoryStore
from runrig._internal.store.sqlite import SqliteStore
from tests.store.test_sqlite import read, write_and_crash


@pytest.fixture
def mount_as(tmp_path, monkeypatch):
    device, table = tmp_path.stat().st_dev, tmp_path / "mountinfo"
    monkeypatch.setattr(mounts, "_TABLE", str(table))
    row = f"2 1 {os.major(device)}:{os.minor(device)} / /home rw shared:1 - %s server:/home rw\n"
    return lambda kind: table.write_text("1 1 999:999 / /mnt rw - nfs other:/ rw\n" + row % kind)


def logs_in(directory):
    return sorted(path.name for path in directory.iterdir() if path.name[-4:] in ("-wal", "-shm"))


@pytest.mark.parametrize(
    ("kind", "has_log"), [("nfs4", False), ("lustre", False), ("fuse.sshfs", False), ("ext4", True)]
)
def test_only_a_local_disk_has_a_write_ahead_log(kind, has_log, mount_as, tmp_path):
    mount_as(kind)
    with (
        closing(SqliteStore(tmp_path / "store.db", 1)) as store,
        closing(HistoryStore(tmp_path / "history.db")),
    ):
        store.commit({"key": b"value"})
        assert len(logs_in(tmp_path)) == 4 * has_log


def test_files_that_have_a_log_are_converted_and_lose_nothing(mount_as, tmp_path):
    write_and_crash(path := tmp_path / "store.db")
    with closing(HistoryStore(tmp_path / "history.db")) as first:
        mount_as("nfs")
        HistoryStore(tmp_path / "history.db").close()  # It is in use, so not yet.
    assert logs_in(tmp_path) == ["store.db-shm", "store.db-wal"]
    with closing(HistoryStore(tmp_path / "history.db")) as history:
        assert (history.identity, read(path)) == (first.identity, {"key": b"value"})
        assert not logs_in(tmp_path)
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA journal_mode").fetchone() == ("delete",)


def test_a_snapshot_holds_up_no_commit_and_sees_none(mount_as, tmp_path):
    mount_as("nfs")
    with closing(SqliteStore(path := tmp_path / "store.db", 1)) as store:
        store.commit({"key": b"old"})
        with closing(SqliteStore(path, 1, snapshot=True)) as snapshot:
            store.commit({"key": b"new"})
            assert snapshot.load() == {"key": b"old"}
