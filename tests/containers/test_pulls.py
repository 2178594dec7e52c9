"""Tags, digests and failing registries, for one agent's cache with no cluster around it."""

import asyncio
import contextlib
import hashlib
import http.client
import http.server
import json
import os
import platform
import shutil
import subprocess
import tarfile
import threading
from pathlib import Path

import pytest

from runrig._internal.agent.isolators.config import IsolationConfig
from runrig._internal.agent.isolators.features import Features
from runrig._internal.agent.isolators.images import overlay, reference, resolver, skopeo, store
from runrig._internal.agent.isolators.interface import LaunchError
from tests.containers.registry import layer
from tests.containers.rig import needs

pytestmark = [needs("runc", "skopeo", "docker-registry"), pytest.mark.xdist_group("images")]


class Gate(http.server.ThreadingHTTPServer):
    """In front of the registry. `trouble` says what befalls a request for a path, if anything."""

    def __init__(self, registry):
        super().__init__(("127.0.0.1", 0), _Passage)
        self.registry, self.address = registry, f"127.0.0.1:{self.server_port}"
        self.trouble = lambda path: None
        self.closing = threading.Event()


class _Passage(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        trouble = self.server.trouble(self.path)
        with contextlib.closing(http.client.HTTPConnection(self.server.registry.address)) as inner:
            inner.request(
                "GET", self.path, headers={"Accept": ",".join(self.headers.get_all("Accept", ()))}
            )
            answer = inner.getresponse()
            body = answer.read()
        self.send_response(trouble if isinstance(trouble, int) else answer.status)
        self.send_header("Content-Type", answer.headers["Content-Type"])
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if trouble in ("cut", "stall") else body)
        if trouble == "stall":
            self.server.closing.wait()

    def log_message(self, *_):
        pass


class Agent:
    def __init__(self, directory, source):
        self.root, self._source = directory / "images", source
        self.store = store.ImageStore(self.root, list)
        config = IsolationConfig(docker_registry=source)
        self.tags = resolver.TagResolver(config, Features(None, set()), self.store)

    def resolve(self, name):
        return asyncio.run(self.tags.resolve(name))

    def obtain(self, name, afresh=False):
        return self.store.obtain(reference.parse(name, self._source), None, 0, afresh)

    def read(self, name, path="version", afresh=False):
        layers = self.store.layers(asyncio.run(self.obtain(name, afresh)))
        way, exists = overlay.resolve(layers, path)
        return Path(way[-1].places[0]).read_text() if exists else None


@pytest.fixture
def gate(registry):
    with Gate(registry) as gate:
        threading.Thread(target=gate.serve_forever, args=(0.01,)).start()
        yield gate
        gate.closing.set()
        gate.shutdown()


@pytest.fixture
def new_agent(tmp_path, gate, monkeypatch):
    monkeypatch.setattr(skopeo, "PULL_RETRY_DELAYS", (0, 0))
    monkeypatch.setattr(resolver, "_RETRY_DELAYS", (0,))
    with contextlib.ExitStack() as cleanup:

        def make(name="agent", source=f"http://{gate.address}"):
            cleanup.callback((agent := Agent(tmp_path / name, str(source))).store.close)
            return agent

        yield make


def version(text):
    return layer(("version", text.encode()))


def save(registry, name, archive):
    archive.unlink(missing_ok=True)
    source = f"docker://{registry.address}/{name}"
    command = ["skopeo", "copy", "--src-tls-verify=false", source, f"docker-archive:{archive}"]
    subprocess.run(command, check=True, capture_output=True)


def test_a_tag_of_several_architectures_resolves_to_its_index(registry, new_agent):
    registry.push("multi:ours", version("ours")), registry.push("multi:other", version("other"))
    ours = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
    registry.push_index("multi:1", mips64le="multi:other", **{ours: "multi:ours"})
    digest = (agent := new_agent()).resolve("multi:1").digest
    assert digest == registry.descriptors["multi:1"]["digest"]
    assert agent.read(f"multi:1@{digest}") == "ours"


def test_a_jobs_digest_leaves_what_frameworks_have_cached_alone(registry, new_agent):
    agent = new_agent()
    registry.push("shared", version("1"))
    assert agent.read("shared") == "1"
    registry.push("shared", version("2"))
    assert agent.read(f"shared@{agent.resolve('shared').digest}") == "2"
    assert (agent.read("shared"), agent.read("shared", afresh=True)) == ("1", "2")


def test_the_last_copy_stands_in_only_for_a_registry_that_is_unreachable(registry, gate, new_agent):
    digests = []
    for text in "12":
        registry.push("outage:1", version(text))
        digests.append(registry.descriptors["outage:1"]["digest"])
    agent = new_agent()
    for digest in reversed(digests):  # The older job comes last, and must not move the tag back.
        agent.read(f"outage:1@{digest}")
    gate.trouble = lambda path: 503
    answer = agent.resolve("outage:1")
    assert (answer.finding, answer.digest) == ("cached", digests[1])
    assert [agent.read(f"outage:1@{digest}") for digest in digests] == ["1", "2"]
    assert agent.resolve("outage:2").finding == "unreachable"
    for status in (403, 404):
        gate.trouble = lambda path, status=status: status if "manifests" in path else None
        assert agent.resolve("outage:1").finding == "refused"
    assert "not the name of an image" in agent.resolve("No Name").cause


@pytest.mark.parametrize(
    ("part", "trouble"), [("manifests", 502), ("blobs", 503), ("layer", "cut"), ("layer", "stall")]
)
def test_a_pull_is_tried_again(registry, gate, new_agent, monkeypatch, part, trouble):
    if trouble == "stall":
        monkeypatch.setattr(skopeo, "_STALL_TIMEOUT", 0.3)
        monkeypatch.setattr(
            skopeo, "PULL_RETRY_DELAYS", [0] * 100
        )  # A busy machine looks stalled too.
    registry.push("flaky", content := version("1"), compress=bytes)
    part = hashlib.sha256(content).hexdigest() if part == "layer" else part
    troubles = [trouble] * 2
    gate.trouble = lambda path: troubles.pop() if part in path and troubles else None
    assert (new_agent().read("flaky"), troubles) == ("1", [])


def test_tasks_share_a_failed_pull_and_a_missing_image_is_asked_for_once(gate, new_agent):
    agent, asked = new_agent(), []

    async def failures(count):
        tasks = (agent.obtain("absent") for _ in range(count))
        return await asyncio.gather(*tasks, return_exceptions=True)

    gate.trouble = lambda path: asked.append(path) or 503 if "manifests" in path else None
    assert [error.machine_fault for error in asyncio.run(failures(5))] == [True] * 5
    assert len(asked) == 3
    gate.trouble = lambda path: asked.append(path) if "manifests" in path else None
    (error,) = asyncio.run(failures(1))
    assert ("manifest unknown" in str(error), error.machine_fault, len(asked)) == (True, False, 4)


def test_an_archive_is_known_by_its_image_id(registry, new_agent, tmp_path):
    first, second = new_agent("first", tmp_path), new_agent("second", tmp_path)
    assert first.resolve("app").finding == "unable"
    registry.push("archived", version("1")), save(registry, "archived", tmp_path / "app.tar")
    old = first.resolve("app").digest
    with tarfile.open(tmp_path / "app.tar") as archive:
        assert f"{old.removeprefix('sha256:')}.json" in archive.getnames()
    assert first.read(f"app@{old}") == "1"
    registry.push("archived", version("2")), save(registry, "archived", tmp_path / "app.tar")
    new = first.resolve("app").digest
    assert (first.read(f"app@{new}"), first.read(f"app@{old}")) == ("2", "1")
    with pytest.raises(LaunchError, match=f"holds the image {new}, not {old}") as raised:
        second.read(f"app@{old}")
    assert raised.value.machine_fault
    (tmp_path / "app.tar").unlink()
    assert (first.resolve("app").finding, first.resolve("app").digest) == ("cached", new)


def test_layers_may_be_none_repeated_or_more_than_can_be_mounted(registry, new_agent, monkeypatch):
    monkeypatch.setattr(store, "MAX_DIRECTORIES", 3)
    link = layer(("first", tarfile.LNKTYPE, "version"))
    registry.push("tall", version("1"), link, version("2"), layer(), version("1"), version("3"))
    registry.push("other", version("other"), link)
    registry.push("bare")
    agent = new_agent()
    assert (agent.read("tall"), agent.read("tall", "first")) == ("3", "1")
    assert len(asyncio.run(agent.obtain("tall")).directories) == 3
    assert (agent.read("other", "first"), agent.read("bare")) == ("other", None)


def test_layers_of_format_1_are_made_again_without_the_registry(gate, new_agent):
    agent, name = new_agent(), f"{gate.address}/old:latest"
    archives = {"a/new": layer((".wh.a", b""), ("a/new", b"")), "a/old": layer(("a/old", b""))}
    blobs = [hashlib.sha256(archive).hexdigest() for archive in archives.values()]
    record = {"name": name, "blobs": blobs, "size": 8192, "runtime": {}}
    key = hashlib.sha256(f"{name}\0".encode()).hexdigest()
    files = {"format": b"runrig images 1\n", f"images/{key}": json.dumps(record).encode()}
    for blob, (path, archive) in zip(blobs, archives.items(), strict=True):
        files |= {f"blobs/sha256/{blob}": archive, f"layers/{blob[:20]}/files/{path}": b""}
    for path, content in files.items():
        (agent.root / path).parent.mkdir(parents=True, exist_ok=True)
        (agent.root / path).write_bytes(content)
    gate.trouble = lambda path: 503
    asyncio.run(agent.store.open())
    assert (agent.root / "format").read_bytes() == store.FORMAT
    for wanted in (f"old@{agent.resolve('old').digest}", "old"):
        assert (agent.read(wanted, "a/new"), agent.read(wanted, "a/old")) == ("", None)
    asyncio.run(agent.store.prune({name}, until=lambda: False))
    assert {blob[:20] for blob in blobs}.isdisjoint(os.listdir(agent.root / "layers"))
    assert agent.read("old", "a/new") == ""


def test_the_sample_of_format_1_is_still_usable_with_neither_blob_nor_archive(new_agent):
    agent = new_agent(source="/tmp/runrig-sample-images")
    shutil.copytree(Path(__file__).parents[1] / "formats/samples/1/images", agent.root)
    assert agent.read("sample", "note") == "kept\n"
