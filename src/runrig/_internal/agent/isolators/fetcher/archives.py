"""Unpacking archives into the current directory, and nowhere else.

The libraries only read. Their own extraction follows links, and `tarfile`'s filters are missing
from the Python 3.11 of Debian 12.

A link may point anywhere, as a virtual environment's does to its Python. Nothing is written through
one that leads outside.
"""

import contextlib
import gzip
import lzma
import os
import stat
import tarfile
import time
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, BinaryIO, Self

from runrig._internal.agent.isolators.fetcher.messages import FetchError
from runrig._internal.agent.isolators.fetcher.sources import SLICE_BYTES, create

_TAR_SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tbz2", ".tar.bz2", ".txz", ".tar.xz")
_ENTRY_BYTES = 512  # What even an empty entry counts for, so that their number is bounded too.
_MOST_LINKS_IN_A_PATH = 40
_LONGEST_PATH = 4096
_ZIP_FROM_UNIX, _ZIP_NAME_IS_UTF8 = 3, 0x800
_UNREADABLE = (
    tarfile.TarError,
    zipfile.BadZipFile,
    gzip.BadGzipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    RuntimeError,  # An encrypted zip file, or an unknown compression.
    ValueError,
    OverflowError,
    MemoryError,
)


def is_archive(name: str) -> bool:
    return name.lower().endswith((*_TAR_SUFFIXES, ".zip", ".gz"))


def stays_inside(path: str) -> bool:
    return _resolved(path) is not None


def unpack(archive: BinaryIO, name: str, room: int, too_large: str) -> int:
    """Return how many bytes it held. Past `room`, fail with `too_large`."""
    tree = _Tree(room, too_large)
    try:
        if name.lower().endswith(_TAR_SUFFIXES):
            _unpack_tar(archive, tree)
        elif name.lower().endswith(".zip"):
            _unpack_zip(archive, tree)
        else:
            tree.add_file(os.path.basename(name)[:-3], gzip.GzipFile(fileobj=archive), 0o644, None)
    except _UNREADABLE as error:
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise FetchError(f"the archive is damaged, or not what its name says ({cause})") from None
    return tree.size


def _unpack_tar(archive: BinaryIO, tree: "_Tree") -> None:
    with tarfile.open(fileobj=archive, tarinfo=_Header) as tar:
        for member in _members(tar):
            if member.isdir():
                tree.add_directory(member.name, member.mode)
            elif member.issym():
                tree.add_link(member.name, member.linkname)
            elif member.islnk():
                tree.add_hard_link(member.name, member.linkname)
            elif member.isreg() and (content := tar.extractfile(member)):
                tree.add_file(member.name, content, member.mode, member.mtime)
            else:
                raise FetchError(f"the archive's {member.name[:200]!r} is a device or a pipe")


def _members(tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    while member := tar.next():
        tar.members.clear()  # type: ignore[attr-defined]  # It would keep them all.
        yield member
    assert tar.fileobj
    tar.fileobj.read(SLICE_BYTES)  # Past the padding, to the checksum of a compressed archive.


class _Header(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Self:
        """By itself, the library takes a damaged header for the archive's end."""
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if type(error).__name__ in ("InvalidHeaderError", "TruncatedHeaderError"):
                raise tarfile.ReadError(error) from None
            raise


def _unpack_zip(archive: BinaryIO, tree: "_Tree") -> None:
    with zipfile.ZipFile(archive) as zipped:
        for member in zipped.infolist():
            name, mode = _name_in_zip(member), member.external_attr >> 16
            if name.endswith("/"):
                tree.add_directory(name, mode or 0o755)
                continue
            with zipped.open(member) as content:
                if stat.S_ISLNK(mode):
                    tree.add_link(name, os.fsdecode(content.read(_LONGEST_PATH)))
                else:
                    changed = time.mktime((*member.date_time, 0, 0, -1))
                    tree.add_file(name, content, mode & 0o777 or 0o644, changed)


def _name_in_zip(member: zipfile.ZipInfo) -> str:
    """As `unzip` reads it: Windows may use backslashes, and Unix does not mark its UTF-8."""
    if member.create_system != _ZIP_FROM_UNIX:
        return member.filename.replace("\\", "/")
    if member.flag_bits & _ZIP_NAME_IS_UTF8:
        return member.filename
    return os.fsdecode(member.orig_filename.encode("cp437"))


class _Tree:
    def __init__(self, room: int, too_large: str) -> None:
        self.size = 0
        self._room, self._too_large = room, too_large

    def add_directory(self, name: str, mode: int) -> None:
        if (path := self._admit(name)) != "." and not os.path.islink(path):
            self._make_directories(path)
            os.chmod(path, mode & 0o755 | stat.S_IRWXU)

    def add_file(
        self, name: str, content: IO[bytes] | gzip.GzipFile, mode: int, changed: float | None
    ) -> None:
        with create(path := self._admit(name), mode & 0o777) as file:
            try:
                while data := content.read(SLICE_BYTES):
                    self._count(len(data))
                    file.write(data)
            except BaseException:
                os.unlink(path)
                raise
        if changed is not None:
            os.utime(path, (changed, changed))

    def add_link(self, name: str, target: str) -> None:
        path = self._admit(name)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        os.symlink(target, path)

    def add_hard_link(self, name: str, target: str) -> None:
        """One to a symbolic link is another name for that link, and not for what it points to."""
        path, (directory, last) = self._admit(name), os.path.split(target)
        if (parent := _resolved(directory)) is None or last == "..":
            raise _leads_outside(name)
        if (source := os.path.normpath(os.path.join(parent, last))) != path:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            os.link(source, path, follow_symlinks=False)

    def _admit(self, name: str) -> str:
        """Where the entry goes. Its directory then exists, and has no link in its path."""
        self._count(_ENTRY_BYTES)
        directory, last = os.path.split(name.rstrip("/") or name)
        parent = _resolved(directory)
        if parent is None or ".." in name.split("/"):
            raise _leads_outside(name)
        self._make_directories(parent)
        return os.path.normpath(os.path.join(parent, last))

    def _make_directories(self, path: str) -> None:
        missing = []
        while path and not os.path.isdir(path):
            missing.append(path)
            path = os.path.dirname(path)
        for directory in reversed(missing):
            self._count(_ENTRY_BYTES)
            os.mkdir(directory)

    def _count(self, size: int) -> None:
        self.size += size
        if self.size > self._room:
            raise FetchError(self._too_large)


def _resolved(path: str) -> str | None:
    """The path without links, or None if it loops, or leaves the current directory on the way."""
    done: list[str] = []
    to_do = path.split("/")[::-1]
    links = 0
    if path.startswith("/") or len(path) >= _LONGEST_PATH:
        return None
    while to_do:
        name = to_do.pop()
        if name == "..":
            if not done:
                return None
            done.pop()
        elif name in ("", "."):
            continue
        elif (target := _target_of("/".join((*done, name)))) is None:
            done.append(name)
        elif target.startswith("/") or (links := links + 1) > _MOST_LINKS_IN_A_PATH:
            return None
        else:
            to_do += target.split("/")[::-1]
    return "/".join(done) or "."


def _target_of(path: str) -> str | None:
    """Not `os.path.islink`, which says no to a link whose path is too long to look at."""
    try:
        return os.readlink(path) if stat.S_ISLNK(os.lstat(path).st_mode) else None
    except (FileNotFoundError, NotADirectoryError):
        return None


def _leads_outside(name: str) -> FetchError:
    return FetchError(f"the archive's {name[:200]!r} leads outside the sandbox")
