"""A backup holds the uploads and the history, or says that it does not."""

import os
import shutil

import pytest

from runrig._internal.store import archive as archives
from runrig._internal.store.sqlite import SqliteStore
from tests.availability.sending import (
    NOWHERE,
    add_history,
    download,
    ended,
    file_of,
    has_history,
    send,
)
from tests.availability.test_backup import stop, succeed
from tests.cli.program import refusal, runrig
from tests.formats.test_samples import SAMPLES
from tests.support.waiting import settles
from tests.support.zookeeper import shares_zookeeper


def fill(master):
    send(master, 10, **NOWHERE)
    rows = add_history(master, 6000)
    return rows, *send(master, 5 * 2**20)


def lacks(*arguments):
    result = runrig("backup", "--overwrite", *arguments)
    assert result.returncode == 1 and "the backup is not whole" in result.stderr, result
    return result.stderr


def test_a_lone_master_is_restored_with_both_and_without_what_came_later(cluster, tmp_path):
    master, file = cluster.start_master(), tmp_path / "backup.gz"
    place = f"--work_dir={master.work_dir}"
    rows, job, upload, _ = fill(master)
    succeed("backup", place, file)
    later = add_history(master)
    stop(master)
    shutil.rmtree(master.work_dir / "snapshots")

    (cut := tmp_path / "cut.gz").write_bytes(file.read_bytes()[:-100])
    assert "is damaged" in refusal("restore", place, cut, "--overwrite")
    assert has_history(master, later) and not file_of(master, upload).exists()

    succeed("restore", place, file, "--overwrite")
    succeed("backup", place, file, "--overwrite")  # Before any master has started there.
    shutil.rmtree(master.work_dir)
    succeed("restore", place, file)
    file.unlink()
    master.start()
    cluster.start_agent()
    assert ended(master, job)["state"] == "succeeded"
    assert has_history(master, rows) and not has_history(master, later)


def test_a_backup_names_what_is_missing_or_damaged(cluster, tmp_path):
    master, file = cluster.start_master(), tmp_path / "backup.gz"
    _, _, upload, archive = fill(master)
    stop(master)
    file_of(master, upload).write_bytes(archive[::-1])
    for path in master.work_dir.glob("history.db*"):
        path.unlink()
    said = lacks(f"--work_dir={master.work_dir}", file)
    assert "records of ended jobs" in said and f"{upload}.tar.gz is damaged" in said
    restored = runrig("restore", f"--work_dir={tmp_path / 'new'}", file)
    assert (restored.returncode, restored.stderr.count("was not whole")) == (0, 2)


@shares_zookeeper
@pytest.mark.parametrize("names_a_work_dir", [False, True])
def test_zookeepers_cluster_is_restored_with_both(ensemble, zookeeper, tmp_path, names_a_work_dir):
    master, file = ensemble.start_masters(1), tmp_path / "backup.gz"
    old, new = f"--zk={ensemble.url}", zookeeper.new_url()
    place = [f"--work_dir={master.work_dir}"] * names_a_work_dir
    rows, _, upload, archive = fill(master)
    if names_a_work_dir:
        stop(master)
        assert "add --work_dir" in lacks(old, file)
    succeed("backup", old, *place, file, "--overwrite")
    master.kill()
    shutil.rmtree(master.work_dir)

    succeed("restore", f"--zk={new}", *place, file)
    file.unlink()
    master.start(zk=new)
    ensemble.await_leader()
    settles(lambda: download(master, upload).body, archive)
    master.get("/jobs/usage")  # The queue answers once the history is in place.
    assert has_history(master, rows)

    def stored():
        succeed("backup", f"--zk={new}", file, "--overwrite")
        return [key for key in archives.read(file).records if key.startswith("masters/")]

    settles(stored, ["masters/copies"])


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_what_root_restores_belongs_to_the_owner_of_the_work_directory(tmp_path):
    (work_dir := tmp_path / "master").mkdir()
    shutil.chown(work_dir, "nobody")
    succeed("restore", f"--work_dir={work_dir}", SAMPLES / "2/backup.gz")
    files = [*work_dir.glob("history*"), *work_dir.glob("snapshots"), *work_dir.glob("*/*.gz")]
    assert [path.owner() for path in files] == ["nobody"] * 3


def test_the_first_releases_uploads_are_backed_up_and_its_format_is_raised(cluster, tmp_path):
    old, upload = shutil.copytree(SAMPLES / "1/master", tmp_path / "old"), "a" * 32
    (old / "snapshots").mkdir()
    (old / "snapshots" / f"{upload}.tar.gz").write_bytes(b"sent before")
    succeed("backup", f"--work_dir={old}", tmp_path / "backup.gz")
    succeed("restore", f"--work_dir={tmp_path / 'new'}", tmp_path / "backup.gz")
    master = cluster.start_master(work_dir=tmp_path / "new")
    job = {"command": ["true"], "send": upload}
    assert master.request("POST", "/jobs/submit", {"jobs": [job], "force": True}).status == 200
    assert download(master, upload).body == b"sent before"
    stop(master)
    store = SqliteStore(tmp_path / "new" / "registry.db", 1)
    assert store.page("jobs")["jobs"] == b"2"
    store.close()
