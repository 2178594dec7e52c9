"""The program that unpacks a layer, and the names of images."""

import asyncio
import gzip
import os
import tarfile

import pytest

from runrig._internal.agent.isolators.images import pull, reference, skopeo
from runrig._internal.agent.isolators.interface import LaunchError
from tests.containers.registry import layer

DIGEST = "@sha256:" + "0" * 64


@pytest.fixture
def unpack(tmp_path):
    def run(archive, most=2**20):
        (tmp_path / "blob").write_bytes(archive)
        (tmp_path / "files").mkdir()
        asyncio.run(pull.unpack("image", tmp_path / "blob", tmp_path / "files", most))
        return tmp_path / "files"

    (tmp_path / "outside").write_text("untouched")
    yield run
    assert sorted(os.listdir(tmp_path)) == ["blob", "files", "outside"]
    assert (tmp_path / "outside").read_text() == "untouched"
    assert (tmp_path / "outside").stat().st_nlink == 1


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ([("../outside", b"x")], "leads outside"),
        ([("a/../../planted", b"x")], "leads outside"),
        ([("hard", tarfile.LNKTYPE, "../outside")], "leads outside"),
        ([("up", tarfile.SYMTYPE, ".."), ("up/outside", b"x")], "leads through 'up'"),
        ([("up", tarfile.SYMTYPE, ".."), ("hard", tarfile.LNKTYPE, "up/outside")], "leads through"),
        ([("d/" * 300 + "f", b"")], "directories deep"),
    ],
)
def test_an_entry_that_leads_out_is_refused(unpack, entries, expected):
    with pytest.raises(LaunchError, match=expected):
        unpack(layer(*entries))


def test_links_are_kept_and_never_followed(unpack):
    files = unpack(
        layer(
            ("sh", tarfile.SYMTYPE, "/bin/busybox"),
            ("twice", tarfile.SYMTYPE, "../outside"),
            ("twice", b"replaced"),
            ("/absolute", b"inside"),
            ("disk", tarfile.BLKTYPE, ""),
        )
    )
    assert sorted(os.listdir(files)) == ["absolute", "sh", "twice"]
    assert (os.readlink(files / "sh"), (files / "twice").read_text()) == (
        "/bin/busybox",
        "replaced",
    )


@pytest.mark.parametrize(
    "entries",
    [[("zeros", bytes(2**21))], [(str(name), b"") for name in range(300)]],
    ids=["large", "many"],
)
def test_too_much_is_refused(unpack, entries):
    with pytest.raises(skopeo.ImageTooLarge):
        unpack(gzip.compress(layer(*entries)))


def test_a_cut_archive_is_refused(unpack):
    with pytest.raises(LaunchError, match="not a sound tar archive"):
        unpack(gzip.compress(layer(("noise", os.urandom(50_000))))[:20_000])


@pytest.mark.parametrize(
    ("name", "default", "expected", "is_insecure"),
    [
        ("debian", "https://registry-1.docker.io", "docker.io/library/debian:latest", False),
        (" team/app:V1.2\n", "https://hub.example/", "hub.example/team/app:V1.2", False),
        ("app", "http://hub.example:80", "hub.example:80/app:latest", True),
        (f"other.example/a:1{DIGEST}", "http://hub.example", f"other.example/a{DIGEST}", False),
        ("docker://localhost/a", "https://hub.example", "localhost/a:latest", True),
        ("app:5000", "/srv/images", "/srv/images/app:5000", False),
    ],
)
def test_names(name, default, expected, is_insecure):
    parsed = reference.parse(name, default)
    assert (str(parsed), parsed.is_insecure) == (expected, is_insecure)


@pytest.mark.parametrize(
    "name", ["", "--help", "dir:/etc", "../up", "a/../b", "App", "a" * 600, "a;b"]
)
def test_what_is_no_name(name):
    with pytest.raises(LaunchError, match="is not the name of an image"):
        reference.parse(name, "/srv/images")
