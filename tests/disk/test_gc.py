"""Which sandboxes are collected, and in what order."""

import asyncio
import os
import time
from pathlib import Path

import pytest

from runrig._internal.agent.isolators.config import DiskConfig
from runrig._internal.agent.isolators.disk import gc
from runrig._internal.agent.isolators.interface import Launch
from runrig._internal.agent.storage.sandboxes import Sandboxes
from runrig._internal.agent.storage.volumes import DirectoryVolumes
from runrig._internal.resources import NOTHING
from tests.support.waiting import eventually

DAY = 86400


@pytest.fixture
def sandboxes(tmp_path):
    return Sandboxes(tmp_path, DirectoryVolumes(tmp_path))


def ended(sandboxes, days_ago):
    path = f"{sandboxes.root}/a{days_ago}/frameworks/f/executors/e/runs/{days_ago}"
    sandboxes.create(path, None)
    os.utime(path, (0, time.time() - days_ago * DAY))
    return path


def ages(sandboxes):
    return sorted(int(entry.name) for entry in sandboxes.executor_sandboxes())


def collect(sandboxes, until, running=(), ending=(), **flags):
    async def run():
        instance = gc.SandboxCollector(DiskConfig(**flags), sandboxes)
        await instance.recover({launch.id: launch for launch in (*running, *ending)}, None)
        for launch in ending:
            instance.destroy(launch)
        await asyncio.to_thread(eventually, until)
        await instance.close()

    asyncio.run(run())


def launch_in(sandbox, parent=None):
    return Launch(
        id=sandbox, kind="task", sandbox=sandbox, account=None, parent=parent, resources=NOTHING
    )


def test_the_oldest_go_until_the_disk_allows_the_rest_however_many_there_are(
    sandboxes, monkeypatch
):
    for days in (4, 1, 6, 2, 5, 3, 9):
        ended(sandboxes, days)
    monkeypatch.setattr(gc, "MAX_QUEUED", 2)
    # Each takes 15% of the disk. With three left, 3.15 days are allowed; with four, 2.1.
    monkeypatch.setattr(gc, "fullness", lambda _: 0.15 * len(ages(sandboxes)))
    collect(sandboxes, lambda: len(os.listdir(sandboxes.root)) <= 3)
    assert ages(sandboxes) == [1, 2, 3]


def test_a_date_in_the_future_protects_nothing(sandboxes):
    ended(sandboxes, -999)
    collect(sandboxes, lambda: not ages(sandboxes), gc_delay=0.1)
    assert not ages(sandboxes)


def test_a_nested_sandbox_goes_by_itself_if_asked_but_not_through_a_link(sandboxes, tmp_path):
    parents = [launch_in(ended(sandboxes, days)) for days in (8, 9)]
    children = [launch_in(f"{parent.sandbox}/containers/child", parent) for parent in parents]
    for parent in parents:
        sandboxes.create_nested(parent.sandbox, "child", None, "task")
    swapped = Path(parents[0].sandbox, "containers")
    swapped.symlink_to(swapped.rename(tmp_path / "elsewhere"))
    flags = {"gc_delay": 0, "gc_non_executor_container_sandboxes": True}
    collect(sandboxes, lambda: not os.path.exists(children[1].sandbox), parents, children, **flags)
    assert (tmp_path / "elsewhere/child/stdout").exists()
    assert ages(sandboxes) == [8, 9]
