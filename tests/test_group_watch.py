"""Following users' Unix groups."""

import asyncio
import os

from runrig._internal.base import group_watch


def test_primary_groups_count_and_a_change_is_found_unasked(monkeypatch):
    async def follow():
        reports = asyncio.Queue()
        watch = group_watch.GroupWatch(lambda: ["root", "no one", "\0"], reports.put_nowait)
        await watch.look_up(["root"])
        assert reports.empty()
        watch.follow(frozenset({"root", "no group"}))
        assert await reports.get() == {"root": {"root"}, "no one": set(), "\0": set()}
        monkeypatch.setattr(os, "getgrouplist", lambda user, group: [])
        while (await reports.get())["root"]:
            pass
        watch.close()

    monkeypatch.setattr(group_watch, "_REFRESH_SECONDS", 0.01)
    asyncio.run(asyncio.wait_for(follow(), 30))
