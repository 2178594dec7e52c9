"""Where the watermarks lie on disks of any size, and what the fetcher's cache gives up."""

import asyncio
import os
import subprocess
from types import SimpleNamespace

import pytest

from runrig._internal.agent.isolators.disk.free_space import FreeSpace
from runrig._internal.agent.isolators.disk.writers import OpenFiles
from runrig._internal.agent.isolators.fetcher.cache import FetcherCache

MB = 2**20


@pytest.mark.parametrize(
    ("megabytes", "free", "free_inodes", "has_room"),
    [
        (200, 18, 900, True),
        (200, 2, 900, False),
        (200, 100, 10, False),
        (10**7, 10**4, 900, True),
        (10**7, 100, 900, False),
        (0, 0, 900, True),  # A file system that gives no size.
    ],
)
def test_the_floor_is_small_on_any_disk(
    tmp_path, monkeypatch, megabytes, free, free_inodes, has_room
):
    status = SimpleNamespace(
        f_frsize=MB, f_blocks=megabytes, f_bavail=free, f_files=10_000, f_favail=free_inodes
    )
    monkeypatch.setattr(os, "statvfs", lambda _: status)
    disk = FreeSpace(tmp_path)
    assert disk.available().is_under(disk.watermarks.floor) != has_room


def test_only_files_on_the_disk_are_looked_at_since_others_may_hang(tmp_path, monkeypatch):
    looked_at, real_stat = [], os.stat

    def stat(path, **options):
        looked_at.append(os.readlink(path))
        return real_stat(path, **options)

    (tmp_path / "read").touch()
    with (
        open(tmp_path / "read") as read,
        open(tmp_path / "written", "w") as written,
        open(os.memfd_create("elsewhere"), "w") as elsewhere,
        subprocess.Popen(["sleep", "600"], stdin=read, stdout=written, stderr=elsewhere) as task,
        monkeypatch.context() as patch,
    ):
        patch.setattr(os, "stat", stat)
        try:
            found = OpenFiles(tmp_path).written_by(task.pid)
        finally:
            task.kill()
        assert [status.st_ino for status in found] == [os.fstat(written.fileno()).st_ino]
    assert looked_at == [written.name]


def test_the_cache_gives_up_its_oldest_files_until_there_is_room(tmp_path):
    def kept():
        return {path.read_text() for path in tmp_path.glob("*/*")}

    async def run():
        cache = FetcherCache(tmp_path, tmp_path, MB)
        for name in "abc":
            async with cache.slot((None, name)) as slot:
                os.write(slot.descriptor, name.encode())
                slot.mode = 0o644
        await cache.reclaim(lambda: len(kept()) < 3)
        return cache.size

    assert (asyncio.run(run()), kept()) == (2, {"b", "c"})
