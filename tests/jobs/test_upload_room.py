"""How long uploads stay, and how users share the room for them."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from runrig._internal.base.errors import Refusal
from runrig._internal.net.http_server.messages import http_status
from runrig._internal.queue import uploads
from runrig._internal.queue.core.model.journal import QueueJournal

HOUR, DAY = 3600, 86400


class Desk:
    """There is room for four uploads, and each user's share is two."""

    def __init__(self, directory, monkeypatch):
        self.directory, self.now = directory, time.time()
        monkeypatch.setattr(uploads, "MAX_FILES", 4)
        monkeypatch.setattr(uploads, "SHARE_FILES", 2)
        monkeypatch.setattr(uploads, "time", SimpleNamespace(time=lambda: self.now))
        self._queue, self.records = (
            SimpleNamespace(journal=QueueJournal(), unfinished={}, ended={}),
            {},
        )
        self.uploads = uploads.Uploads(directory, self._enter, {})

    def _enter(self):
        def commit():
            if writes := self._queue.journal.begin(0):
                self.records = {k: v for k, v in (self.records | writes).items() if v}
                self._queue.journal.end(None, 0)

        asyncio.get_running_loop().call_soon(commit)
        return self._queue

    async def send(self, user, *, is_needed=False):
        upload_id = await self.uploads.begin(user)
        await self.uploads.write(upload_id, 0, b"content")
        await asyncio.gather(self.uploads.seal(upload_id), self.uploads.seal(upload_id))
        if is_needed:
            self._queue.unfinished[upload_id] = SimpleNamespace(
                spec=SimpleNamespace(send=upload_id)
            )
        self.now += 1
        return upload_id

    def end_job(self, upload_id, state):
        spec, progress = SimpleNamespace(send=upload_id), SimpleNamespace(ended_at=self.now)
        self._queue.ended[upload_id] = SimpleNamespace(spec=spec, progress=progress, state=state)

    def kept(self):
        files = {path.name.partition(".")[0] for path in self.directory.iterdir()}
        assert files == {key[7:] for key in self.records if key.startswith("upload/")}
        return files


def test_one_user_cannot_take_anothers_room(tmp_path, monkeypatch):
    async def main():
        desk = Desk(tmp_path, monkeypatch)
        for _ in range(4):
            await desk.send("greedy", is_needed=True)
        with pytest.raises(Refusal, match="already holds 4 of yours") as refusal:
            await desk.send("greedy")
        assert http_status(refusal.value.code) == 507
        for _ in range(2):
            await desk.send("modest")
        assert len(desk.kept()) == 6

    asyncio.run(main())


def test_an_unneeded_upload_stays_a_week_unless_its_user_is_over_their_share(tmp_path, monkeypatch):
    async def main():
        desk = Desk(tmp_path, monkeypatch)
        modest, needed = await desk.send("modest"), await desk.send("greedy", is_needed=True)
        _, newer = await desk.send("greedy"), await desk.send("greedy")
        desk.now += 2 * HOUR
        newest = await desk.send("greedy")
        assert desk.kept() == {modest, needed, newer, newest}
        desk.now += 8 * DAY
        last = await desk.send("other")
        assert desk.kept() == {needed, last}

    asyncio.run(main())


def test_the_week_for_a_retry_counts_from_the_jobs_end(tmp_path, monkeypatch):
    async def main():
        desk = Desk(tmp_path, monkeypatch)
        failed, succeeded = await desk.send("ann"), await desk.send("ann")
        desk.now += 8 * DAY
        desk.end_job(failed, "failed")
        desk.end_job(succeeded, "succeeded")
        desk.now += 6 * DAY
        other = await desk.send("bob")
        assert desk.kept() == {failed, other}
        desk.now += 2 * DAY
        last = await desk.send("bob")
        assert desk.kept() == {other, last}

    asyncio.run(main())
