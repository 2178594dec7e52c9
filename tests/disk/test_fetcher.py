"""The fetcher with its real worker and curl, without an agent."""

import asyncio
import contextlib
import itertools
import os
import pwd
import threading
from pathlib import Path

import psutil
import pytest
import uvloop

from runrig._internal.agent.host.users import account_for
from runrig._internal.agent.isolators.config import DiskConfig
from runrig._internal.agent.isolators.fetcher.isolator import Fetcher
from runrig._internal.agent.isolators.interface import Launch, LaunchError, VolumeMount
from runrig._internal.resources.text import parse_resources
from runrig.wire import mesos
from tests.disk.test_archives import tar_of, zip_of
from tests.support.waiting import DEADLINE, eventually
from tests.support.web import redirect_to, self_signed, serving

URI = mesos.CommandInfo.URI


class Bench:
    def __init__(self, root, trusted="", **flags):
        self.root, self._serial = root, itertools.count()
        self.fetcher = Fetcher(DiskConfig(**flags), root, trusted)

    async def start(self, *uris, resources="cpus:1", user="", volumes=()):
        sandbox = self.root / f"sandbox{next(self._serial)}"
        sandbox.mkdir()
        if account := account_for(user, True):
            os.chown(sandbox, account.uid, account.gid)
        for volume in volumes:
            (sandbox / volume.target).symlink_to(volume.source)
        launch = Launch(
            id=sandbox.name,
            volumes=volumes,
            kind="task",
            sandbox=str(sandbox),
            account=account,
            command=mesos.CommandInfo(uris),
            resources=parse_resources(resources).resources(),
        )
        await self.fetcher.prepare(launch)
        return sandbox

    def fetch(self, *uris, **options):
        return uvloop.run(self.start(*uris, **options))

    def failure(self, *uris, **options):
        with pytest.raises(LaunchError) as caught:
            self.fetch(*uris, **options)
        return str(caught.value)


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


@pytest.fixture
def stalled(web):
    """A URI that brings one byte, and no more."""
    over = threading.Event()

    def answer(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n1")
        over.wait(2 * DEADLINE)

    web.routes["/stalled"] = answer
    yield URI(f"{web.url}/stalled")
    over.set()


@pytest.mark.parametrize(
    ("uri", "cause"),
    [
        (URI("/a", output_file="../a"), "is not a file in the sandbox"),
        (URI("/a", output_file="/a"), "is not a file in the sandbox"),
        (URI("/a\nb"), "control character"),
        (URI("{top}/"), "give output_file"),
        (URI("{top}"), "not a regular file"),
        (URI("/dev/zero"), "not a regular file"),
        (URI("{top}/missing"), "No such file or directory"),
        (URI("relative"), "--frameworks_home"),
        (URI("file://relative/path"), "needs an absolute path"),
    ],
)
def test_a_bad_uri_fails_with_its_cause(bench, uri, cause):
    uri = URI(uri.value.format(top=bench.root), output_file=uri.output_file)
    assert cause in bench.failure(uri)


def test_a_download_goes_into_a_volume_but_through_no_link_that_an_archive_left(bench):
    for name in ("volume", "elsewhere"):
        (bench.root / name).mkdir()
    links = [("link", name, f"{bench.root}/elsewhere") for name in ("conf", "data")]
    (path := bench.root / "links.tar").write_bytes(tar_of(*links))
    volumes = (VolumeMount(f"{bench.root}/volume", "data"),)
    bench.fetch(URI(__file__, output_file="data/sub/copy"), volumes=volumes)
    assert (bench.root / "volume/sub/copy").is_file()
    for name in ("conf/copy", "data/sub/copy"):
        uris = URI(str(path)), URI(__file__, output_file=name)
        assert "leads outside the sandbox" in bench.failure(*uris, volumes=volumes)
    assert not os.listdir(bench.root / "elsewhere")


def test_a_relative_path_starts_in_the_frameworks_home_and_keeps_its_mode(tmp_path):
    (tmp_path / "a b$(c)").write_text("tool")
    (tmp_path / "a b$(c)").chmod(0o755)
    sandbox = Bench(tmp_path, frameworks_home=str(tmp_path)).fetch(URI(" a b$(c)"))
    assert os.access(sandbox / "a b$(c)", os.X_OK)


def test_redirects_are_followed_but_not_to_a_local_file(bench, web):
    (bench.root / "a [1]").write_text("found")
    web.routes = {"/moved": redirect_to("/a%20[1]"), "/sly": redirect_to(f"file://{__file__}")}
    sandbox = bench.fetch(URI(f"{web.url}/moved"), URI(f"{web.url}/a [1]"))
    assert [path.read_text() for path in sandbox.iterdir()] == ["found", "found"]
    assert '"file"' in bench.failure(URI(f"{web.url}/sly"))


def test_https_needs_a_known_authority_such_as_the_clusters(bench):
    (bench.root / "a").write_text("found")
    tls, certificate = self_signed(bench.root)
    with serving(bench.root, tls) as web:
        uri = URI(f"{web.url}/a")
        assert "certificate" in bench.failure(uri)
        bench.fetcher = Bench(bench.root, certificate).fetcher
        user = "" if os.geteuid() else "nobody"
        assert (bench.fetch(uri, user=user) / "a").read_text() == "found"


def test_a_failure_names_the_uri_without_its_secrets(bench, web):
    message = bench.failure(URI(web.url.replace("//", "//me:secret@") + "/gone?token=secret"))
    assert "/gone" in message
    assert "404" in message
    assert "secret" not in message


def test_a_download_that_is_cut_short_fails_and_is_not_cached(bench, web):
    (bench.root / "a").write_text("whole")
    short = b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nwh"
    web.routes["/a"] = lambda handler: handler.wfile.write(short)
    uri = URI(f"{web.url}/a", cache=True)
    assert "3 bytes" in bench.failure(uri)
    web.routes.clear()
    assert (bench.fetch(uri) / "a").read_text() == "whole"


def test_a_stalled_download_fails(tmp_path, stalled):
    assert "stalled for 300ms" in Bench(tmp_path, fetcher_stall_timeout=0.3).failure(stalled)


def working_in(directory):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            found += [process] if Path(process.cwd()).is_relative_to(directory) else []
    return found


def test_a_cancelled_fetch_leaves_no_process(bench, web, stalled):
    async def cancel():
        fetch = asyncio.create_task(bench.start(stalled))
        await asyncio.to_thread(eventually, lambda: web.hits)
        assert working_in(bench.root)
        fetch.cancel()
        await asyncio.wait([fetch])

    uvloop.run(cancel())
    eventually(lambda: not working_in(bench.root))


def test_tasks_that_start_together_share_one_download(bench, web):
    (bench.root / "a.tar").write_bytes(tar_of(("file", "inner", "text")))
    uri = URI(f"{web.url}/a.tar", cache=True)

    async def together():
        return await asyncio.gather(*(bench.start(uri) for _ in range(3)))

    assert [os.listdir(sandbox) for sandbox in uvloop.run(together())] == [["inner"]] * 3
    assert web.hits == ["/a.tar"]


def test_the_cache_drops_what_was_used_longest_ago_and_skips_what_cannot_fit(tmp_path, web):
    bench = Bench(tmp_path, fetcher_cache_size=250)
    for name, size in {"a": 100, "b": 100, "c": 100, "X": 251}.items():
        (tmp_path / name).write_bytes(bytes(size))
    bench.fetch(*(URI(f"{web.url}/{name}", cache=True) for name in "abacXXab"))
    assert "".join(web.hits) == "/a/b/c/X/X/b"
    assert [path.stat().st_size for path in tmp_path.glob("fetch/*/*")] == [100, 100]
    uvloop.run(bench.fetcher.recover({}, None))
    assert list(tmp_path.glob("fetch/*")) == []


def test_archives_together_must_fit_the_tasks_disk(bench):
    for name in "ab":
        (bench.root / f"{name}.zip").write_bytes(zip_of(("file", name, "0" * 600_000)))
    uris = [URI(f"{bench.root}/{name}.zip") for name in "ab"]
    message = bench.failure(*uris, resources="disk:1")
    assert "b.zip" in message
    assert "more than the task's disk of 1 MB" in message


def test_with_quotas_enforced_a_plain_file_must_fit_too(tmp_path):
    (tmp_path / "big").write_bytes(bytes(2**21))
    bench = Bench(tmp_path, enforce_container_disk_quota=True)
    assert "larger than the 1.0 MB" in bench.failure(URI(f"{tmp_path}/big"), resources="disk:1")


@pytest.mark.usefixtures("as_root")
def test_it_has_the_rights_and_the_cache_of_the_tasks_user(bench, web):
    (bench.root / "a.txz").write_bytes(tar_of(("file", "sub/a", "text"), compression="xz"))
    (bench.root / "b.zip").write_bytes(zip_of(("file", "b", "text")))
    private = URI(f"{bench.root}/a.txz", cache=True)
    (bench.root / "a.txz").chmod(0o600)
    bench.fetch(private)
    assert "Permission denied" in bench.failure(private, user="nobody")
    uris = URI(f"{web.url}/a.txz", cache=True), URI(f"{web.url}/b.zip", output_file="in/b.zip")
    files = list(bench.fetch(*uris, user="nobody").rglob("*"))
    assert len(files) == 5
    assert {file.stat().st_uid for file in files} == {pwd.getpwnam("nobody").pw_uid}


def test_other_schemes_go_to_hadoop(tmp_path):
    bench, uri = Bench(tmp_path, hadoop_home=str(tmp_path)), URI("s3a://bucket/a;b")
    assert "--hadoop_home" in bench.failure(uri)
    (hadoop := tmp_path / "bin/hadoop").parent.mkdir()
    hadoop.write_text('#!/bin/sh\necho "$1 $2 $3" > "$4"\n')
    hadoop.chmod(0o755)
    assert (bench.fetch(uri) / "a;b").read_text() == "fs -copyToLocal s3a://bucket/a;b\n"
    hadoop.write_text("#!/bin/sh\necho Access denied >&2; exit 1\n")
    assert "hadoop exited with 1: Access denied" in bench.failure(uri)
