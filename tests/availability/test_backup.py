"""`runrig backup` and `runrig restore`."""

import contextlib
import gzip
import random

import pytest

from runrig._internal.master.replication.backups import back_up, restore
from runrig._internal.net.address import parse_zookeeper
from runrig._internal.store import archive
from runrig._internal.store.interface import StoreError
from runrig._internal.store.sqlite import SqliteStore
from tests.availability.quotas import limits, set_limit
from tests.cli.program import refusal, runrig
from tests.support.waiting import DEADLINE, FOREVER, settles
from tests.support.zookeeper import shares_zookeeper

RECORDS = {"jobs": b"1", "jobs/large": random.Random(0).randbytes(3 * 2**20), "jobs/é\n": b""}


def succeed(*arguments):
    result = runrig(*arguments)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def stop(server):
    server.process.terminate()
    assert server.process.wait(DEADLINE) == 0


@shares_zookeeper
def test_a_running_cluster_moves_to_zookeeper_and_back(ensemble, tmp_path, job):
    first, second = tmp_path / "first.gz", tmp_path / "second.gz"
    lone = ensemble.start_master()
    lone_dir, zk = f"--work_dir={lone.work_dir}", f"--zk={ensemble.url}"
    ensemble.cleanup.callback(lone.kill)
    ensemble.start_agent(master=f"localhost:{lone.port}")
    set_limit(lone, "other", 1)
    task_id = ensemble.framework(failover_timeout=FOREVER).start(job.command)

    succeed("backup", lone_dir, first)
    assert first.stat().st_mode & 0o777 == 0o600
    assert "in use by another process" in refusal("restore", lone_dir, first, "--overwrite")
    stop(lone)
    assert "Restored" in succeed("restore", zk, first)
    lone.spawn(zk=ensemble.url)
    ensemble.masters.append(lone)
    assert limits(ensemble.await_leader()) == {"other": 1}
    settles(ensemble.tasks, {task_id: "TASK_RUNNING"})

    set_limit(lone, "later", 2)
    succeed("backup", zk, second)
    assert "a master is running" in refusal("restore", zk, first, "--overwrite")
    stop(lone)
    assert "already holds a cluster" in refusal("restore", zk, first)
    assert "already holds a cluster" in refusal("restore", lone_dir, second)
    succeed("restore", lone_dir, second, "--overwrite")
    del lone.flags["zk"]
    lone.start()
    assert limits(lone) == {"other": 1, "later": 2}
    settles(ensemble.tasks, {task_id: "TASK_RUNNING"})
    assert job.alive()


@shares_zookeeper
def test_every_namespace_is_copied_and_overwriting_leaves_nothing_old(zookeeper, tmp_path):
    url, file = parse_zookeeper(zookeeper.new_url("me:secret")), tmp_path / "backup.gz"
    with pytest.raises(StoreError, match="is empty"):
        back_up(url, file, overwrite=False)
    for records in ({"jobs/old": b""}, RECORDS):
        archive.write(file, records.items(), overwrite=True)
        restore(url, file, overwrite=True)
    back_up(url, file, overwrite=True)
    restore(tmp_path / "new", file, overwrite=False)
    with contextlib.closing(SqliteStore(tmp_path / "new" / "registry.db", 1)) as store:
        assert store.load() == RECORDS


DAMAGE = [
    ("is damaged", lambda data: data[:-1]),
    ("is damaged", lambda data: data[: len(data) // 2]),
    ("is damaged", lambda data: data[:-9999] + b"x" + data[-9998:]),
    ("is not a Runrig backup", lambda data: b""),
    ("is not a Runrig backup", lambda data: b"SQLite format 3"),
    ("is not a Runrig backup", lambda data: gzip.compress(b"[" * 10**6)),
    ("format 3, from a newer release", lambda data: gzip.compress(b'{"runrig_backup": 3}\n')),
    ("has no end", lambda data: gzip.compress(gzip.decompress(data).rpartition(b'{"gaps"')[0])),
]


@pytest.mark.parametrize(("cause", "spoil"), DAMAGE)
def test_a_spoilt_backup_is_refused_by_name(tmp_path, cause, spoil):
    file = tmp_path / "backup.gz"
    archive.write(file, [("key", RECORDS["jobs/large"][:50_000])], overwrite=False)
    file.write_bytes(spoil(file.read_bytes()))
    with pytest.raises(StoreError, match=f"{file} .*{cause}"):
        archive.read(file)


def test_a_backup_that_fails_leaves_the_last_one(tmp_path):
    def failing():
        yield "key", b"new"
        raise StoreError("the store is damaged")

    file = tmp_path / "backup.gz"
    archive.write(file, [("key", b"old")], overwrite=False)
    with pytest.raises(StoreError, match="--overwrite"):
        archive.write(file, [], overwrite=False)
    with pytest.raises(StoreError, match="damaged"):
        archive.write(file, failing(), overwrite=True)
    assert (list(tmp_path.iterdir()), archive.read(file)[1]) == ([file], {"key": b"old"})


def test_mistakes_are_named_and_make_nothing(tmp_path):
    nowhere, file = f"--work_dir={tmp_path}/nowhere", tmp_path / "backup.gz"
    assert "there is no" in refusal("backup", nowhere, file)
    assert "No such file" in refusal("restore", nowhere, file)
    assert "hunter2" not in refusal("backup", "--zk=zk://me:hunter2@/path", file)
    assert list(tmp_path.iterdir()) == []
