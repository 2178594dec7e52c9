"""The SQLite store, on real files."""

import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from runrig._internal.store.interface import StoreError
from runrig._internal.store.sqlite import SqliteStore


@pytest.fixture
def path(tmp_path):
    return tmp_path / "records.db"


def write(path, writes, format_version=1):
    with closing(SqliteStore(path, format_version)) as store:
        store.commit(writes)


def read(path):
    with closing(SqliteStore(path, 1)) as store:
        return store.load()


def assert_refused_and_untouched(path, cause):
    def contents():
        files = (path, path.with_name(f"{path.name}-wal"))
        return [file.read_bytes() for file in files if file.exists()]

    before = contents()
    with pytest.raises(StoreError, match=cause) as refusal:
        read(path)
    assert str(path) in str(refusal.value)
    assert contents() == before


def test_a_new_store_has_its_format_version_and_is_private(tmp_path):
    path = tmp_path / "made" / "on" / "demand.db"
    with closing(SqliteStore(path, 7)) as store:
        store.commit({"secret": b"s"})
        assert {file.stat().st_mode & 0o777 for file in path.parent.iterdir()} == {0o600}
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (7,)


def write_and_crash(path, format_version=1):
    script = f"""
import os, pathlib
from runrig._internal.store.sqlite import SqliteStore
store = SqliteStore(pathlib.Path({str(path)!r}), {format_version})
store.commit({{"key": b"value"}})
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL


def test_a_commit_outlives_a_crash_and_the_lock_does_not(path):
    write_and_crash(path)
    assert read(path) == {"key": b"value"}


@pytest.mark.parametrize(
    ("suffix", "content"), [("", b""), ("", b"garbage" * 99), ("-wal", bytes(9999))]
)
def test_damage_beside_a_crashs_log_is_refused(path, suffix, content):
    write_and_crash(path)
    path.with_name(path.name + suffix).write_bytes(content)
    assert_refused_and_untouched(path, "is damaged")


def test_a_newer_format_in_a_crashs_log_is_refused(path):
    write_and_crash(path, format_version=2)
    assert_refused_and_untouched(path, "format 2, from a newer release")


def test_a_damaged_page_is_found_before_anything_reads_it(path):
    write(path, {f"key{n}": bytes(1000) for n in range(100)})
    with path.open("r+b") as file:
        file.seek(10 * 4096)
        file.write(bytes(4096))
    with pytest.raises(StoreError, match=r"damaged|malformed"):
        SqliteStore(path, 1)


def test_a_snapshot_sees_no_later_commit(path):
    with closing(SqliteStore(path, 1)) as store:
        store.commit({"key": b"old"})
        with closing(SqliteStore(path, 1, snapshot=True)) as snapshot:
            store.commit({"key": b"new", "later": b""})
            assert snapshot.load() == {"key": b"old"}


def test_a_failed_commit_writes_nothing(path):
    with closing(SqliteStore(path, 1)) as store:
        with pytest.raises(StoreError):
            store.commit({"good": b"1", "bad": object()})
        store.commit({"later": b"2"})
    assert read(path) == {"later": b"2"}


def test_a_store_has_one_user_at_a_time(path):
    with closing(SqliteStore(path, 1)) as first:
        with pytest.raises(StoreError, match="in use by another process"):
            read(path)
        first.commit({"key": b"value"})
    assert read(path) == {"key": b"value"}


def test_a_newer_format_is_refused(path):
    write(path, {"key": b"value"}, format_version=2)
    assert_refused_and_untouched(path, "format 2, from a newer release")


@pytest.mark.parametrize("user_version", [0, 1])
def test_a_database_of_another_program_is_refused(path, user_version):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(f"CREATE TABLE songs (title); PRAGMA user_version = {user_version}")
    assert_refused_and_untouched(path, "not a Runrig store")


def test_a_file_that_is_no_database_is_refused(path):
    path.write_text("Notes that somebody would miss.\n" * 20)
    assert_refused_and_untouched(path, "not a database")


def test_a_truncated_store_is_refused(path):
    write(path, {f"key{n}": bytes(1000) for n in range(100)})
    path.write_bytes(path.read_bytes()[:20_000])
    assert_refused_and_untouched(path, "malformed")


def test_a_place_that_cannot_hold_a_store_is_named(path):
    path.touch()
    with pytest.raises(StoreError, match=f"cannot use {path}/inner.db"):
        read(path / "inner.db")
