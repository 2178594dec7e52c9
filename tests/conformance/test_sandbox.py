"""Reading sandboxes and fetching files into them."""

import base64
import functools
import io
import tarfile
import urllib.parse

import pytest

from tests.support.web import serving


@pytest.fixture
def web(tmp_path):
    with serving(tmp_path) as server:
        yield server


def write_archive(path, name, content):
    with tarfile.open(path, "w:gz") as archive:
        member = tarfile.TarInfo(name)
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))


def test_stdout_and_stderr_are_readable_after_the_task_ends(cluster, framework):
    sandbox = cluster.sandbox(framework.run("echo out$((1 + 1)); echo err$((1 + 2)) >&2"))
    read = functools.partial(cluster.agent.get, "/files/read", offset=0)
    assert "out2\n" in read(path=f"{sandbox}/stdout")["data"]
    assert "err3\n" in read(path=f"{sandbox}/stderr")["data"]
    assert "err3\n" not in read(path=f"{sandbox}/stdout")["data"]


def test_files_endpoints_browse_page_and_download(cluster, framework):
    agent = cluster.agent
    folder = cluster.sandbox(framework.run("mkdir sub; printf 0123456789 > sub/digits")) + "/sub"
    path = f"{folder}/digits"
    (entry,) = agent.get("/files/browse", path=folder)
    assert (entry["path"], entry["size"], entry["mode"][0]) == (path, 10, "-")
    assert agent.get("/files/read", path=path, offset=2, length=3) == {"data": "234", "offset": 2}
    assert agent.get("/files/read", path=path, offset=-1) == {"data": "", "offset": 10}
    download = agent.request("GET", "/files/download?path=" + urllib.parse.quote(path))
    assert download.body == b"0123456789"
    (info,) = agent.ok("LIST_FILES", path=folder)["file_infos"]
    assert (info["path"], info["size"]) == (path, 10)
    answer = agent.ok("READ_FILE", path=path, offset=7)
    assert (answer["size"], base64.b64decode(answer["data"])) == (10, b"789")


def test_files_endpoints_serve_only_what_is_in_a_sandbox(cluster, framework, tmp_path):
    outside = tmp_path / "outside"
    outside.write_text("private")
    sandbox = cluster.sandbox(framework.run("true"))

    def status(path):
        query = urllib.parse.urlencode({"path": path, "offset": 0})
        return cluster.agent.request("GET", f"/files/read?{query}").status

    assert status(f"{sandbox}/stdout") == 200
    assert status(f"{sandbox}/missing") == 404
    assert status(outside) == 404
    assert status(sandbox + "/.." * sandbox.count("/") + str(outside)) in (400, 403, 404)
    assert cluster.agent.request("GET", "/files/read").status == 400


def test_fetcher_copies_renames_and_marks_local_files_executable(framework, tmp_path):
    (tmp_path / "input").write_text("payload")
    (tmp_path / "tool").write_text(f"#!/bin/sh\ncat input conf/renamed > {tmp_path}/out\n")
    uris = [
        {"value": f"{tmp_path}/input"},
        {"value": f"file://{tmp_path}/input", "output_file": "conf/renamed"},
        {"value": f"{tmp_path}/tool", "executable": True},
    ]
    framework.run({"value": "./tool", "uris": uris})
    assert (tmp_path / "out").read_text() == "payloadpayload"


def test_fetcher_downloads_archives_and_extracts_them_unless_told_not_to(framework, web, tmp_path):
    write_archive(tmp_path / "open.tar.gz", "app/greeting", b"hello")
    write_archive(tmp_path / "shut.tar.gz", "hidden", b"")
    uris = [
        {"value": f"{web.url}/open.tar.gz"},
        {"value": f"{web.url}/shut.tar.gz", "extract": False},
    ]
    command = f"cp app/greeting {tmp_path}/out && test -f shut.tar.gz && test ! -e hidden"
    framework.run({"value": command, "uris": uris})
    assert (tmp_path / "out").read_text() == "hello"


def test_cached_uri_is_downloaded_once(framework, web, tmp_path):
    (tmp_path / "big").write_text("content")
    command = {"value": "grep content big", "uris": [{"value": f"{web.url}/big", "cache": True}]}
    framework.run(command)
    framework.run(command)
    assert web.hits == ["/big"]


def test_failed_download_fails_the_task_before_its_command_runs(framework, web, tmp_path):
    uris = [{"value": f"{web.url}/missing"}]
    task = framework.launch({"value": f"touch {tmp_path}/ran", "uris": uris})
    status = framework.status(task, "TASK_FAILED")
    assert (status["source"], status["reason"]) == (
        "SOURCE_AGENT",
        "REASON_CONTAINER_LAUNCH_FAILED",
    )
    assert not (tmp_path / "ran").exists()
