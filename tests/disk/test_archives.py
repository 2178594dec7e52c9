"""Unpacking, without the worker around it."""

import gzip
import io
import os
import stat
import subprocess
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

from runrig._internal.agent.isolators.fetcher import archives
from runrig._internal.agent.isolators.fetcher.messages import FetchError

KINDS = {
    "file": tarfile.REGTYPE,
    "dir": tarfile.DIRTYPE,
    "link": tarfile.SYMTYPE,
    "hard": tarfile.LNKTYPE,
    "pipe": tarfile.FIFOTYPE,
}


def tar_of(*entries, compression="", mode=0o644):
    """An entry is a kind, a name, and its content or target."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as tar:
        for kind, name, content in entries:
            member = tarfile.TarInfo(name)
            member.type, member.mode, member.mtime = KINDS[kind], mode, 10**9
            if kind == "file":
                member.size = len(content)
            else:
                member.linkname = content
            tar.addfile(member, io.BytesIO(content.encode()))
    return buffer.getvalue()


def zip_of(*entries, mode=0o644):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zipped:
        for kind, name, content in entries:
            member = zipfile.ZipInfo(name + "/" * (kind == "dir"))
            member.external_attr = (mode | (stat.S_IFLNK if kind == "link" else 0)) << 16
            zipped.writestr(member, content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def unpack(name, data, max_bytes=2**20):
    return archives.unpack(io.BytesIO(data), name, max_bytes, "too large")


@pytest.fixture(autouse=True)
def _in_a_sandbox(tmp_path, monkeypatch):
    (tmp_path / "sandbox").mkdir()
    (tmp_path / "outside").write_text("private")
    monkeypatch.chdir(tmp_path / "sandbox")


TREE = [
    ("dir", "./", ""),
    ("file", "./app/bin/run", "code"),
    ("link", "current", "app"),
    ("link", "app/start", "../current/bin/run"),
    ("file", "current/größe 1", "1"),
]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        *[(f"a.{end}", tar_of(*TREE, mode=0o4755)) for end in ("tar", "tar.gz")],
        *[(f"a.{end}", tar_of(*TREE, compression="gz", mode=0o4755)) for end in ("tgz", "TAR.GZ")],
        *[(f"a.{e}", tar_of(*TREE, compression="bz2", mode=0o4755)) for e in ("tbz2", "tar.bz2")],
        *[(f"a.{end}", tar_of(*TREE, compression="xz", mode=0o4755)) for end in ("txz", "tar.xz")],
        ("a.zip", zip_of(*TREE, mode=0o4755)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_format_gives_the_same_tree(name, data):
    assert archives.is_archive(name)
    unpack(name, data)
    assert Path("app/start").read_text() == "code"
    assert Path("app/größe 1").read_text() == "1"
    assert os.stat("app/bin/run").st_mode & 0o7700 == 0o700


def test_a_gzipped_file_loses_its_suffix_and_lands_at_the_top():
    unpack("sub/words.txt.gz", gzip.compress(b"one") + gzip.compress(b" two"))
    assert Path("words.txt").read_text() == "one two"


def test_hard_links_and_times_are_kept():
    unpack("a.tar", tar_of(("file", "a", "text"), ("hard", "sub/b", "a")))
    assert os.path.samefile("a", "sub/b")
    assert os.stat("a").st_mtime == 10**9


def test_links_that_loop_are_kept_as_they_are():
    links = {"x": "x", "a": "b", "b": "a", "sub/into": "../a/deeper"}
    unpack("a.tar", tar_of(*(("link", *link) for link in links.items()), ("file", "last", "text")))
    assert {name: os.readlink(name) for name in links} == links
    assert Path("last").read_text() == "text"


ESCAPES = {
    "parent": [("file", "../outside", "x")],
    "parent within": [("file", "a/../../outside", "x")],
    "absolute": [("file", "{top}/outside", "x")],
    "absolute link": [("link", "out", "{top}"), ("file", "out/outside", "x")],
    "relative link": [("link", "a/out", "../.."), ("file", "a/out/outside", "x")],
    "directory": [("link", "out", "{top}"), ("dir", "out/new", "")],
    "link put outside": [("link", "out", "{top}"), ("link", "out/outside", "x")],
    "through a link": [("link", "up", ".."), ("file", "up/outside", "x")],
    "link under a link": [("link", "here", "."), ("link", "here/up", ".."), ("dir", "up/new", "")],
    "link turned later": [("link", "up", "here/.."), ("link", "here", "."), ("dir", "up/new", "")],
    "turned and used": [("link", "up", "a/.."), ("link", "a", "."), ("file", "up/outside", "x")],
    "loop": [("link", "a", "b"), ("link", "b", "a"), ("file", "a/x", "x")],
}


@pytest.mark.parametrize(("name", "build"), [("a.tar", tar_of), ("a.zip", zip_of)])
@pytest.mark.parametrize("case", ESCAPES)
def test_what_leads_outside_is_refused(tmp_path, name, build, case):
    entries = [[part.format(top=tmp_path) for part in entry] for entry in ESCAPES[case]]
    with pytest.raises(FetchError, match="leads outside the sandbox"):
        unpack(name, build(*entries))
    assert (tmp_path / "outside").read_text() == "private"
    assert sorted(os.listdir(tmp_path)) == ["outside", "sandbox"]


@pytest.mark.parametrize(("name", "build"), [("a.tar", tar_of), ("a.zip", zip_of)])
def test_a_link_may_point_anywhere_and_what_it_points_to_is_left_alone(tmp_path, name, build):
    links = {"top": str(tmp_path), "a/out": "../../outside", "dangling": "/nowhere"}
    replaced = ("link", "file", f"{tmp_path}/outside"), ("file", "./file", "new")
    tmp_path.chmod(0o711)
    before = [path.stat() for path in (tmp_path, tmp_path / "outside")]
    unpack(name, build(*(("link", *link) for link in links.items()), *replaced, ("dir", "top", "")))
    assert {name: os.readlink(name) for name in links} == links
    assert Path("file").read_text() == "new"
    assert [path.stat() for path in (tmp_path, tmp_path / "outside")] == before


def test_a_hard_link_never_reaches_a_file_outside_by_a_symbolic_one(tmp_path):
    unpack("a.tar", tar_of(("link", "soft", f"{tmp_path}/outside"), ("hard", "hard", "soft")))
    assert os.readlink("hard") == f"{tmp_path}/outside"
    with pytest.raises(FetchError, match="'a' leads outside"):
        unpack("a.tar", tar_of(("link", "up", ".."), ("hard", "a", "up/outside")))
    assert (tmp_path / "outside").stat().st_nlink == 1


def test_a_virtual_environment_runs_where_it_is_unpacked(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    packed = subprocess.check_output(["tar", "-C", tmp_path, "-cz", "env"])
    unpack("env.tgz", packed)
    prefix = subprocess.check_output(["env/bin/python", "-c", "import sys; print(sys.prefix)"])
    assert prefix.decode() == f"{Path.cwd()}/env\n"


def test_a_hard_link_to_the_outside_and_a_pipe_are_refused():
    with pytest.raises(FetchError, match="'a' leads outside"):
        unpack("a.tar", tar_of(("hard", "a", "../outside")))
    with pytest.raises(FetchError, match="'a' is a device or a pipe"):
        unpack("a.tar", tar_of(("pipe", "a", "")))


def test_nothing_is_written_through_a_link_that_was_there(tmp_path):
    Path("volume").symlink_to(tmp_path)
    Path("file").symlink_to(tmp_path / "outside")
    unpack("a.tar", tar_of(("file", "file", "new")))
    with pytest.raises(FetchError, match="leads outside"):
        unpack("a.tar", tar_of(("file", "volume/outside", "new")))
    assert (tmp_path / "outside").read_text() == "private"


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.tgz", tar_of(("file", "a", "0" * 2**21), compression="gz")),
        ("a.zip", zip_of(("file", "a", "0" * 2**21))),
        ("a.gz", gzip.compress(bytes(2**21))),
        ("many.zip", zip_of(*[("file", f"{n}", "") for n in range(300)])),
    ],
    ids=["tar", "zip", "gz", "many"],
)
def test_unpacking_stops_at_the_limit(name, data):
    with pytest.raises(FetchError, match="too large"):
        unpack(name, data, max_bytes=2**16)
    assert sum(path.stat().st_size for path in Path().iterdir()) <= 2**16


@pytest.mark.parametrize("name", ["a.tar", "a.tgz", "a.zip", "a.gz"])
def test_what_is_no_archive_is_named(name):
    with pytest.raises(FetchError, match="damaged, or not what its name says"):
        unpack(name, b"<html>Sign in</html>")


@pytest.mark.parametrize("compression", ["", "gz", "bz2", "xz"])
def test_an_archive_that_was_cut_short_is_refused(compression):
    data = tar_of(("file", "a", "".join(map(str, range(9999)))), compression=compression)
    with pytest.raises(FetchError, match="damaged"):
        unpack("a.tar", data[: len(data) // 2])


def test_damage_in_a_later_header_or_beneath_the_checksum_is_noticed():
    entries = ("file", "first", ""), ("file", "second", "")
    with pytest.raises(FetchError, match="damaged"):
        unpack("a.tar", tar_of(*entries).replace(b"second", b"sekond"))
    with pytest.raises(FetchError, match="damaged"):
        unpack("a.tgz", gzip.compress(tar_of(("file", "a", "text")), 0).replace(b"text", b"test"))


def test_zip_files_from_windows_and_from_unix_tools_keep_their_names():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zipped:
        member = zipfile.ZipInfo("sub\\from windows")
        member.create_system = 0
        zipped.writestr(member, "")
        zipped.writestr("sub/gr__n", "")
    unpack("a.zip", buffer.getvalue().replace(b"gr__n", "grün".encode()))
    assert sorted(os.listdir("sub")) == ["from windows", "grün"]
