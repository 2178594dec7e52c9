"""Layers on top of each other, as OCI's layer.md describes them, seen through a real overlay."""

import bz2
import contextlib
import gzip
import itertools
import lzma
import os
import shutil
import stat
import struct
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from runrig._internal.agent.isolators.images import unpack
from runrig._internal.supervisor.linux import kernel
from tests.containers.registry import layer
from tests.containers.rig import needs

pytestmark = needs()
OPAQUE = ".wh..wh..opq"


def entry(text):
    """`a/` is a directory, `a -> b` a link, `a => b` a hard link, and `a=x` a file that holds x."""
    for sign, kind in ((" -> ", tarfile.SYMTYPE), (" => ", tarfile.LNKTYPE)):
        if sign in text:
            return text.split(sign)[0], kind, text.split(sign)[1]
    name, _, content = text.partition("=")
    return (name, tarfile.DIRTYPE, "") if name.endswith("/") else (name, content.encode())


def listing(root):
    def describe(path):
        if path.is_symlink():
            return f" -> {path.readlink()}"
        return "/" if path.is_dir() else f"={path.read_text()}".removesuffix("=")

    return sorted(
        f"{(path := Path(top, name)).relative_to(root)}{describe(path)}"
        for top, directories, files in os.walk(root)
        for name in (*directories, *files)
    )


@pytest.fixture(params=["apart", "together"])
def look(request, tmp_path):
    """Unpack each layer to a directory of its own, or all but the lowest to one."""
    numbers = itertools.count()

    def run(*layers, at=listing):
        (top := tmp_path / str(next(numbers))).mkdir()
        directories = [top / "empty"]
        directories[0].mkdir()
        for number, each in enumerate(layers):
            if not isinstance(each, bytes):
                each = layer(*(entry(e) if isinstance(e, str) else e for e in each))
            (top / "blob").write_bytes(each)
            if number < 2 or request.param == "apart":
                directories.insert(0, top / str(number))
                directories[0].mkdir()
            umask = os.umask(0o022)
            with contextlib.chdir(top), contextlib.ExitStack() as stack:
                stack.callback(os.umask, umask)
                unpack.main(f"{top}/blob", directories[0], 2**30, *map(str, directories[1:]))

        def mounted():
            kernel.unshare(kernel.NEW_MOUNTS)
            kernel.mount("", "/", kernel.SLAVE | kernel.RECURSIVE)
            os.chdir(top)
            os.mkdir("root")
            lower = ":".join(directory.name for directory in directories)
            kernel.mount("overlay", "root", 0, "overlay", f"lowerdir={lower}")
            return at(top / "root")

        with ThreadPoolExecutor(1) as thread:  # The mount goes with it.
            return thread.submit(mounted).result()

    return run


@pytest.mark.parametrize(
    ("upper", "expected"),
    [
        ([".wh.a", "a/", "a/new"], ["a/", "a/new", "z"]),
        ([".wh.a", "a/b/new"], ["a/", "a/b/", "a/b/new", "z"]),
        ([f"a/{OPAQUE}", "a/b/", "a/b/new"], ["a/", "a/b/", "a/b/new", "z"]),
        ([OPAQUE, "a/b/new"], ["a/", "a/b/", "a/b/new"]),
        (["a/.wh.old", "a/old=new", "a/.wh.b"], ["a/", "a/old=new", "z"]),
        ([".wh.a", "a/.wh.old", "a/b/.wh.deep"], ["z"]),
        (["a=file", "a/.wh.old"], ["a=file", "z"]),
        ([".wh.a", ".wh.never", "absent/.wh.x", "z/.wh.x"], ["z"]),
    ],
)
def test_whiteouts_hide_only_what_is_lower_in_any_order(look, upper, expected):
    lower = ["a/", "a/old", "a/b/deep"]
    for order in itertools.permutations(upper):
        assert look(["z"], lower, order) == look(lower, ["z"], order) == expected, order


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ([["a/old"], ["a=file"], ["a/", "a/new"]], ["a/", "a/new"]),
        ([["a/old"], [".wh.a"], ["a/new"]], ["a/", "a/new"]),
        ([["a/old"], ["a=file", "a/", "a/new"]], ["a/", "a/new"]),
        ([["a=file"], ["a/new"]], ["a/", "a/new"]),
        ([["a/old", "b/old"], ["a -> b", "a/.wh.old"]], ["a -> b", "b/", "b/old"]),
        ([["a -> b", "b/old"], ["a/", "a/new"]], ["a/", "a/new", "b/", "b/old"]),
        ([["a -> b", "b/old"], [f"a/{OPAQUE}", "a/"]], ["a/", "b/", "b/old"]),
        ([["a=1", "a=2", "d/x", "d/", "./d/../b=3"]], ["a=2", "b=3", "d/", "d/x"]),
        ([["a=1"], [("a", tarfile.CHRTYPE, ""), "b => a"]], []),
        ([["a=1"], ["a=2", ".wh.b"], ["a=1"], ["b"], ["a=2", ".wh.b"]], ["a=2"]),
    ],
)
def test_an_entry_replaces_one_of_any_type(look, layers, expected):
    assert look(*layers) == expected


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        (
            [["lib -> u/l", "u/l/old"], ["lib/new"]],
            ["lib -> u/l", "u/", "u/l/", "u/l/new", "u/l/old"],
        ),
        ([["d/", "l -> /d", "l/x"]], ["d/", "d/x", "l -> /d"]),
        ([["l -> /tmp"], ["l/x"]], ["l -> /tmp", "tmp/", "tmp/x"]),
        ([["l -> ../../.."], ["l/x"]], ["l -> ../../..", "x"]),
        ([["l -> d", "d/old"], ["l/.wh.old"]], ["d/", "l -> d"]),
        ([["l -> d", "d/"], ["l/x", ".wh.l"]], ["d/", "l/", "l/x"]),
        ([["l -> d", "d/f=1"], ["g => l/f"]], ["d/", "d/f=1", "g=1", "l -> d"]),
    ],
)
def test_a_path_leads_through_links_within_the_image(look, layers, expected):
    assert look(*layers) == expected


def test_a_hard_link_reaches_a_lower_layer_and_leaves_it_as_it_was(look, tmp_path):
    def links(root):
        one, other = (root / "d/f").stat(), (root / "g").stat()
        return os.path.samestat(one, other), other.st_uid, other.st_mode, (root / "g").read_text()

    lower = [("d/f", b"inside", {"uid": 7, "mode": 0o4711})]
    assert look(lower, ["x"], ["g => /d/f"], at=links) == (True, 7, 0o104711, "inside")
    assert (tmp_path / "0/0/d/f").stat().st_nlink == 1
    assert look(["f=1"], ["g => f", "f=2"]) == ["f=2", "g=1"]
    assert look([".wh..wh.plnk/9.1=1", ".wh..wh.aufs", "a => .wh..wh.plnk/9.1"]) == ["a=1"]


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ([["f"], [".wh.f"], ["g => f"]], "'g' is a hard link to 'f', which is no file"),
        ([["d/"], ["g => d"]], "which is no file"),
        ([["a -> b", "b -> a"], ["a/x"]], "loop of links"),
        ([["f", "f/x"]], "leads through 'f', which is a file"),
        ([["d/.wh."]], "names no file"),
        ([["d/.wh..."]], "names no file"),
        ([[("f", b"", {"uid": 2**40})]], "out of range"),
    ],
)
def test_what_has_no_meaning_is_refused(look, layers, expected):
    with pytest.raises(SystemExit, match=expected):
        look(*layers)


def xattrs(**values):
    pairs = ((name.replace("_", ".", 2), value) for name, value in values.items())
    return {"pax_headers": {f"SCHILY.xattr.{name}": os.fsdecode(value) for name, value in pairs}}


def attributes_of(*names):
    def read(path):
        status = path.stat()
        extended = {name: os.getxattr(path, name) for name in os.listxattr(path)}
        extended.pop("security.selinux", None)
        return stat.S_IMODE(status.st_mode), status.st_uid, status.st_mtime, extended

    return lambda root: [read(root / name) for name in names]


def test_a_directory_keeps_its_attributes_unless_it_has_an_entry_or_is_made_anew(look):
    fields = {"mode": 0o1777, "uid": 5, "mtime": 1000} | xattrs(user_note=b"old")
    lower = [(name, tarfile.DIRTYPE, "", fields) for name in ("kept", "stated", "remade")]
    upper = ["kept/d/x", "stated/x", "stated/", "remade/x", ".wh.remade"]
    assert look(["z"], lower, upper, at=attributes_of("kept", "stated", "remade")) == [
        (0o1777, 5, 1000, {"user.note": b"old"}),
        (0o755, 0, 0, {}),
        (0o755, 0, 0, {}),
    ]


def test_extended_attributes_are_kept_but_cannot_direct_the_overlay(look):
    capability = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0)
    rules = ((1, 7, -1), (2, 5, 1234), (4, 5, -1), (16, 5, -1), (32, 5, -1))
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *rule) for rule in rules)
    of_file = xattrs(user_binary=b"\xff\0\n=", security_capability=capability) | {"uid": 3}
    of_directory = xattrs(trusted_overlay_opaque=b"y", user_overlay_opaque=b"y")
    of_directory["pax_headers"]["SCHILY.xattr.system.posix_acl_default"] = os.fsdecode(acl)
    upper = [
        ("d", tarfile.DIRTYPE, "", of_directory),
        ("d/f", b"", of_file),
        ("link", tarfile.SYMTYPE, "d", xattrs(user_impossible=b"1", unknown_space=b"1")),
    ]
    found = look(["d/old"], upper, ["d/later"], at=attributes_of("d", "d/f", "d/old", "d/later"))
    assert [extended for *_, extended in found] == [
        {"system.posix_acl_default": acl},
        {"user.binary": b"\xff\0\n=", "security.capability": capability},
        {},
        {},
    ]


def zstd(data):
    return subprocess.run(["zstd", "-1"], input=data, capture_output=True, check=True).stdout


def in_two_members(data):
    return gzip.compress(data[:300]) + gzip.compress(data[300:])


@pytest.mark.parametrize(
    "compress",
    [
        *(bytes, gzip.compress, in_two_members, bz2.compress, lzma.compress),
        pytest.param(zstd, marks=needs("zstd")),
    ],
)
def test_an_archive_may_end_without_padding_but_not_within_an_entry(look, compress):
    whole = layer(("a", b"1"), ("b", b"inside"))
    for length in (3 * 512 + 6, 3 * 512 + 100, 4 * 512, 5 * 512):
        assert look(compress(whole[:length])) == ["a=1", "b=inside"]
    assert look(["a"], compress(b""), compress(bytes(1024))) == ["a"]
    damaged = whole[:1024] + b"?" + whole[1025:]
    for archive in (whole[: 3 * 512 + 5], whole[:1100], whole[:1500], damaged):
        with pytest.raises(SystemExit, match="not a sound tar archive"):
            look(compress(archive))


@pytest.mark.skipif(not shutil.which("tar"), reason="needs tar")
@pytest.mark.parametrize("form", ["gnu", "pax"])
def test_a_sparse_file_with_a_long_name(look, tmp_path, form):
    with (tmp_path / (name := "n" * 150)).open("wb") as file:
        file.seek(2**20), file.write(b"middle"), file.truncate(2**21)
    (tmp_path / "next").write_text("1")
    command = ["tar", "-cS", f"--format={form}", name, "next"]
    archive = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout
    found = look(archive, at=lambda root: [(root / n).read_bytes() for n in (name, "next")])
    assert found == [(tmp_path / name).read_bytes(), b"1"]
