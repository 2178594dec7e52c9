"""A work directory that was copied, as with a machine image."""

import contextlib
import shutil
import sqlite3

import pytest
from msgspec.structs import replace

from runrig._internal.agent.identity import WorkDirLocation
from tests.cli.jobs.user import User, sh
from tests.support.server import Server
from tests.support.waiting import DEADLINE


@pytest.mark.parametrize(
    ("change", "is_copy"),
    [
        ({}, False),
        ({"hostname": "renamed"}, False),
        ({"inode": 3}, False),
        ({"boot": "next", "device": 9}, False),
        ({"inode": 3, "path": "copy"}, True),
        ({"inode": 3, "hostname": "container"}, True),
        ({"boot": "other", "hostname": "node2"}, True),
        ({"boot": "other", "machine": "clone"}, True),
    ],
)
def test_what_counts_as_a_copy(tmp_path, monkeypatch, change, is_copy):
    monkeypatch.chdir(tmp_path)
    for name in ("first", "copy"):
        (tmp_path / name / "meta").mkdir(parents=True)
    first = WorkDirLocation("machine", "node1", "first", "boot", device=1, inode=2)
    assert replace(first, **change).is_copy_of(first) == is_copy


def test_a_directory_that_has_left_its_place_is_no_copy(tmp_path):
    (tmp_path / "new/meta").mkdir(parents=True)
    first = WorkDirLocation("machine", "node1", str(tmp_path / "old"), "boot", device=1, inode=2)
    moved = replace(first, path=str(tmp_path / "new"), device=7)
    assert not moved.is_copy_of(first)
    (tmp_path / "old").symlink_to("new")
    assert not moved.is_copy_of(first)


def test_a_copy_of_a_running_agent_joins_as_a_new_one_and_leaves_its_task_alone(cluster, job):
    user, original = User(cluster.start()), cluster.agent
    running = user.submit("--mem=64M", *sh(job.command))
    user.until(running, "running")
    first = job.pid()
    flags = {name: original.flags[name] for name in ("master", "resources", "hostname")}
    cluster.agents.append(copy := Server(cluster, "copy", "agent", flags))
    ignored = shutil.ignore_patterns("socket", "*-shm")
    shutil.copytree(original.work_dir, copy.work_dir, True, ignored, dirs_exist_ok=True)
    copy.start()
    cluster.wait_registered(copy)
    assert copy.id != original.id and cluster.agent_entry(original)["active"]
    copy.restart()
    assert job.alive() and job.pid() == first
    job.finish()
    user.until(running, "succeeded")
    assert len(user.tasks(running)[0]["attempts"]) == 1


def test_a_copy_from_the_first_release_is_sent_away_and_returns_under_its_own_id(cluster):
    original = cluster.start().agent
    cluster.framework(checkpoint=True).run("true")  # By then its id is on disk.
    flags = {name: original.flags[name] for name in ("master", "resources")}
    cluster.agents.append(copy := Server(cluster, "copy", "agent", flags | {"hostname": "copy"}))
    (copy.work_dir / "meta").mkdir()
    original.kill()
    for path in original.work_dir.glob("meta/agent.sqlite*"):
        shutil.copy(path, copy.work_dir / "meta")
    with contextlib.closing(sqlite3.connect(copy.work_dir / "meta/agent.sqlite")) as store:
        store.executescript("DELETE FROM records WHERE key = 'origin'")
    original.start()
    cluster.wait_registered(original)
    copy.spawn()
    assert copy.process.wait(DEADLINE) != 0
    assert "has a copy" in copy.log.read_text() and "Traceback" not in copy.log.read_text()
    copy.start()
    cluster.wait_registered(copy)
    assert copy.id != original.id and cluster.agent_entry(original)["active"]
