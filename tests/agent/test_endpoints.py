"""An agent's files and reads."""

import os
import urllib.parse
from pathlib import Path

import pytest

from runrig._internal.auth.acls import ANYONE
from runrig._internal.base.errors import Refusal
from runrig._internal.net.http_server.messages import http_status
from runrig._internal.server.api import files
from tests.support.builders import duration, ident
from tests.support.waiting import settles


@pytest.fixture
def sandbox(tmp_path):
    (tmp_path / "private").write_text("private")
    (tmp_path / "sandbox/sub").mkdir(parents=True)
    (tmp_path / "sandbox/sub/private").write_text("public")
    return tmp_path / "sandbox"


def served(sandbox):
    return files.Files(lambda path: files.FileLocation(sandbox / path, (sandbox,)), ANYONE)


def refusal(action, *arguments):
    with pytest.raises(Refusal) as caught:
        action(*arguments)
    return http_status(caught.value.code)


def test_links_are_followed_only_while_they_stay_inside(sandbox):
    links = {"near": "sub", "absolute": sandbox / "sub", "out": "..", "loop": "loop"}
    for name, target in links.items():
        (sandbox / name).symlink_to(target)
    read = served(sandbox).read
    assert read("near/private", 0, None) == read("absolute/private", 0, None) == (b"public", 6, 0)
    assert refusal(read, "out/private", 0, None) == refusal(served(sandbox).browse, "out") == 403
    assert refusal(read, "loop/private", 0, None) == 404


def test_a_link_swapped_in_after_the_check_is_not_followed(sandbox, monkeypatch):
    resolve = os.path.realpath

    def resolve_then_swap(path, **options):
        resolved = resolve(path, **options)
        if path == sandbox / "sub/private":
            (sandbox / "sub").rename(sandbox / "moved")
            (sandbox / "sub").symlink_to("..")
        return resolved

    monkeypatch.setattr(os.path, "realpath", resolve_then_swap)
    assert refusal(served(sandbox).read, "sub/private", 0, None) == 404


def test_a_fifo_is_refused_and_not_waited_for(sandbox):
    os.mkfifo(sandbox / "pipe")
    assert refusal(served(sandbox).download, "pipe") == 400


def test_reads_and_downloads_are_bounded(sandbox):
    size = files.MAX_READ_BYTES + 5
    (sandbox / "log").write_bytes(bytes(size))
    assert served(sandbox).read("log", 0, 2**62) == (bytes(files.MAX_READ_BYTES), size, 0)
    assert served(sandbox).read("log", 2**62, None) == (b"", size, 0)
    slices = served(sandbox).download("log")
    os.truncate(sandbox / "log", 2 * size)
    assert sum(map(len, slices)) == size


def test_a_tasks_files_are_served_as_data_whatever_they_hold(cluster, framework):
    agent, task = (
        cluster.agent,
        framework.run(r"""printf '<b>\377' > "$(printf 'a\r\n"b.html')" """),
    )
    Path(cluster.sandbox(task), os.fsdecode(b"\xff")).touch()
    folder = f"/frameworks/{framework.id}/executors/{task}/runs/latest"
    names = [Path(entry["path"]).name for entry in agent.get("/files/browse", path=folder)]
    assert names == ['a\r\n"b.html', "stderr", "stdout", "\ufffd"]
    path = f"{folder}/{names[0]}"
    assert agent.get("/slave(1)/files/read", path=path, offset=0)["data"] == "<b>\ufffd"
    download = agent.request("GET", "/files/download?path=" + urllib.parse.quote(path))
    assert download.body == b"<b>\xff"
    assert download.headers["Content-Disposition"].endswith("''a%0D%0A%22b.html")
    assert download.headers["X-Content-Type-Options"] == "nosniff"
    for hidden in ("meta/agent.sqlite", "slaves"):
        assert agent.call("LIST_FILES", path=f"{agent.work_dir}/{hidden}").status == 404


def test_bad_queries_and_unsupported_calls_are_refused_by_name(cluster):
    agent = cluster.start().agent
    for query, named in {
        "/files/read?path=/x&offset=soon": b"offset",
        "/files/read?path=/x&length=-2": b"length",
        "/files/browse?path=%00": b"path",
        "/logging/toggle?level=1": b"duration",
        "/logging/toggle?level=1&duration=5": b"unit",
    }.items():
        response = agent.request("GET", query)
        assert (response.status, named in response.body) == (400, True), query
    response = agent.call("MARK_RESOURCE_PROVIDER_GONE", resource_provider_id=ident("x"))
    assert (response.status, response.body) == (
        501,
        b"MARK_RESOURCE_PROVIDER_GONE is not supported\n",
    )
    assert agent.ok("GET_RESOURCE_PROVIDERS") == {"resource_providers": []}


def test_the_logging_level_goes_back_by_itself(cluster):
    agent = cluster.start().agent
    assert agent.request("GET", "/logging/toggle?level=2&duration=1hrs").status == 200
    assert agent.ok("GET_LOGGING_LEVEL") == {"level": 2}
    agent.ok("SET_LOGGING_LEVEL", level=1, duration=duration(0.1))
    settles(lambda: agent.ok("GET_LOGGING_LEVEL"), {"level": 0})
