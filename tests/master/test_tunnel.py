"""An agent's endpoints, through the master's port alone."""

import contextlib
import http.client
import os
import socket
import urllib.parse
from pathlib import Path

import psutil
import pytest

from tests.support.builders import tagged
from tests.support.transport import HOST, send
from tests.support.waiting import eventually

GIB = 2**30


@pytest.fixture(scope="module")
def running(new_cluster):
    with new_cluster() as cluster:
        framework = cluster.start().framework()
        task = framework.launch(f"echo hello; truncate -s {GIB} large")
        framework.status(task, "TASK_FINISHED")
        yield cluster, Path(cluster.sandbox(task))


def download(cluster, path):
    target = f"/agents/{cluster.agent.id}/files/download?path={urllib.parse.quote(str(path))}"
    return contextlib.closing(send(cluster.master.port, "GET", target, None, None))


def test_calls_and_refusals_pass_unchanged(running):
    cluster, sandbox = running
    base = f"/agents/{cluster.agent.id}"
    assert cluster.master.get(f"{base}/files/read", path=sandbox / "stdout", offset=0)[
        "data"
    ].endswith("hello\n")
    answer = cluster.master.request("POST", f"{base}/api/v1", tagged("GET_AGENT"))
    assert answer.json()["get_agent"]["agent_info"]["id"]["value"] == cluster.agent.id
    assert cluster.master.request("GET", f"{base}/files/read?path=/none&offset=0").status == 404
    unknown = cluster.master.request("GET", "/agents/nobody/state")
    assert (unknown.status, unknown.body) == (404, b"No agent has the id 'nobody'\n")


def test_a_download_arrives_whole(running):
    cluster, sandbox = running
    (sandbox / "random").write_bytes(content := os.urandom(5_000_001))
    with download(cluster, sandbox / "random") as connection:
        response = connection.getresponse()
        assert response.headers["Content-Disposition"].startswith("attachment")
        assert response.read() == content


def test_a_reader_who_stalls_costs_no_memory_and_holds_up_no_one(running):
    cluster, sandbox = running
    servers = [psutil.Process(server.process.pid) for server in cluster.servers]
    before = sum(server.memory_info().rss for server in servers)
    with download(cluster, sandbox / "large") as connection:
        assert connection.getresponse().read(10) == bytes(10)
        for _ in range(200):
            assert cluster.master.get(f"/agents/{cluster.agent.id}/version")["version"]
        assert sum(server.memory_info().rss for server in servers) - before < 32 * 2**20
    eventually(lambda: all("large" not in file.path for file in servers[1].open_files()))


def test_after_an_upgrade_the_caller_speaks_with_the_agent(running):
    cluster, _ = running
    with (
        socket.create_connection((HOST, cluster.master.port)) as peer,
        peer.makefile("rb") as answers,
    ):
        upgrade = "Connection: upgrade\r\nUpgrade: runrig-tunnel"
        peer.sendall(f"GET /agents/{cluster.agent.id} HTTP/1.1\r\n{upgrade}\r\n\r\n".encode())
        assert answers.readline().startswith(b"HTTP/1.1 101")
        peer.sendall(b"GET /state HTTP/1.1\r\nConnection: close\r\n\r\n")
        assert cluster.agent.hostname.encode() in answers.read()


def test_a_lost_agent_cuts_its_downloads_short_and_is_then_refused(cluster, framework):
    task = framework.launch(f"truncate -s {GIB} large")
    framework.status(task, "TASK_FINISHED")
    with download(cluster, f"{cluster.sandbox(task)}/large") as connection:
        response = connection.getresponse()
        cluster.agent.kill()
        with pytest.raises((ConnectionError, http.client.IncompleteRead)):
            response.read()
    refused = cluster.master.request("GET", f"/agents/{cluster.agent.id}/state")
    assert (refused.status, b"disconnected" in refused.body) == (503, True)


def test_a_connection_outlasts_its_downloads(running):
    cluster, sandbox = running
    target = f"/agents/{cluster.agent.id}/files/download?path={sandbox}/stdout"
    with contextlib.closing(http.client.HTTPConnection(HOST, cluster.master.port)) as connection:
        for _ in range(40):
            connection.request("GET", target)
            answer = connection.getresponse()
            assert (answer.status, answer.will_close) == (200, False)
            assert answer.read().endswith(b"hello\n")
