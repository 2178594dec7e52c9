"""The agent's fetch of a job's upload, from a master that fails in each way."""

import asyncio
import itertools
import os

import pytest
import uvloop

from runrig._internal.agent.isolators.config import DiskConfig
from runrig._internal.agent.isolators.fetcher import uploads
from runrig._internal.agent.isolators.fetcher.isolator import Fetcher
from runrig._internal.agent.isolators.interface import Launch, LaunchError
from runrig._internal.auth.login import Login
from runrig._internal.net.address import Address
from runrig._internal.net.discovery.masters import Masters
from runrig._internal.net.link.leader_watcher import LeaderWatcher
from runrig._internal.resources.text import parse_resources
from runrig.wire import mesos
from tests.availability.sending import archive_of
from tests.support.transport import HOST
from tests.support.web import serving

UPLOAD, DATA = "a" * 32, os.urandom(100_000)
PATH, ARCHIVE = uploads.path_of(UPLOAD), archive_of(DATA)


def answer(status, body=b"", length=None, **headers):
    def send(handler):
        handler.send_response(status)
        for name, value in {"Content-Length": length or len(body), **headers}.items():
            handler.send_header(name, value)
        handler.end_headers()
        handler.wfile.write(body)

    return send


WHOLE, CUT = answer(200, ARCHIVE), answer(200, ARCHIVE[:50_000], len(ARCHIVE))


@pytest.fixture
def master(tmp_path):
    """It gives `answers` in turn, and the last for ever."""
    with serving(tmp_path) as server:
        server.routes[PATH] = lambda handler: server.answers[: len(server.hits)][-1](handler)
        yield server


class Agent:
    def __init__(self, root, port, **flags):
        self.root, self._serial = root, itertools.count()
        self.leader = LeaderWatcher(Masters(f"{HOST}:{port}", lambda *_: Login()))
        self._fetcher = Fetcher(DiskConfig(**flags), root, "", self.leader)

    async def start(self):
        (sandbox := self.root / f"sandbox{next(self._serial)}").mkdir()
        launch = Launch(
            id=sandbox.name,
            kind="task",
            sandbox=str(sandbox),
            account=None,
            resources=parse_resources("cpus:1").resources(),
            job=mesos.JobInfo("1-a", upload=UPLOAD),
        )
        await self._fetcher.prepare(launch)
        assert os.listdir(sandbox) == ["work"]
        return (sandbox / "work/data").read_bytes()


def fetch(root, master, tasks=1, **flags):
    async def main():
        agent = Agent(root, master.server_port, **flags)
        return await asyncio.gather(*(agent.start() for _ in range(tasks)))

    return uvloop.run(main())


def test_the_clusters_failures_are_waited_out_and_tasks_share_one_download(tmp_path, master):
    redirect = answer(307, Location=f"//{HOST}:{master.server_port}{PATH}")
    master.answers = [lambda handler: None, answer(503), CUT, redirect, WHOLE]
    assert fetch(tmp_path, master, tasks=3) == [DATA] * 3
    assert len(master.hits) == len(master.answers)


@pytest.mark.parametrize("size", [0, 1000])
def test_an_upload_need_not_fit_in_the_cache(tmp_path, master, size):
    master.answers = [WHOLE]
    assert fetch(tmp_path, master, tasks=2, fetcher_cache_size=size) == [DATA] * 2


def test_a_fetch_moves_to_the_new_leader(tmp_path, master, cluster):
    async def main():
        agent = Agent(tmp_path, cluster.free_port())
        starting = asyncio.create_task(agent.start())
        await asyncio.sleep(0)
        agent.leader.address = Address(HOST, master.server_port)
        return await starting

    master.answers = [WHOLE]
    assert uvloop.run(main()) == DATA


@pytest.mark.parametrize(
    ("given", "reason", "cause"),
    [
        (CUT, "REASON_AGENT_DISCONNECTED", "closed before the answer's end"),
        (answer(503, b"No leader"), "REASON_AGENT_DISCONNECTED", "503: No leader"),
        (answer(404, b"It is gone"), "REASON_CONTAINER_LAUNCH_FAILED", "404: It is gone"),
        (answer(200, b"junk"), "REASON_CONTAINER_LAUNCH_FAILED", "the archive is damaged"),
    ],
)
def test_only_an_upload_that_is_gone_or_bad_is_the_tasks_failure(
    tmp_path, master, monkeypatch, given, reason, cause
):
    monkeypatch.setattr(uploads, "RETRY_TIMEOUT", 0.3)
    master.answers = [given]
    with pytest.raises(LaunchError, match=cause) as caught:
        fetch(tmp_path, master)
    assert caught.value.reason == reason
    assert not os.listdir(tmp_path / "sandbox0")
