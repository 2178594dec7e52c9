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
_MAX_LINKS = 40
_MAX_PATH_BYTES = 4096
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
    """Whether a path, with its links followed, stays beneath the current directory."""
    return _resolved(path) is not None


def unpack(archive: BinaryIO, name: str, max_bytes: int, too_large: str) -> int:
    """Unpack an archive, and return its bytes. Past `max_bytes`, fail with the text `too_large`."""
    extractor = _Extractor(max_bytes, too_large)
    try:
        if name.lower().endswith(_TAR_SUFFIXES):
            _unpack_tar(archive, extractor)
        elif name.lower().endswith(".zip"):
            _unpack_zip(archive, extractor)
        else:
            extractor.add_file(
                os.path.basename(name)[:-3], gzip.GzipFile(fileobj=archive), 0o644, None
            )
    except _UNREADABLE as error:
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise FetchError(f"the archive is damaged, or not what its name says ({cause})") from None
    return extractor.size


def _unpack_tar(archive: BinaryIO, extractor: "_Extractor") -> None:
    with tarfile.open(fileobj=archive, tarinfo=_Header) as tar:
        for member in _members(tar):
            if member.isdir():
                extractor.add_directory(member.name, member.mode)
            elif member.issym():
                extractor.add_link(member.name, member.linkname)
            elif member.islnk():
                extractor.add_hard_link(member.name, member.linkname)
            elif member.isreg() and (content := tar.extractfile(member)):
                extractor.add_file(member.name, content, member.mode, member.mtime)
            else:
                raise FetchError(f"the archive's {member.name[:200]!r} is a device or a pipe")


def _members(tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    while member := tar.next():
        tar.members.clear()  # type: ignore[attr-defined]  # It would keep them all.
        yield member
    assert tar.fileobj
    tar.fileobj.read(SLICE_BYTES)  # Past the padding, to the checksum of a compressed archive.


class _Header(tarfile.TarInfo):
    """A tar header that does not let damage pass."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Self:
        """Raise an error for a damaged header, which the library takes for the archive's end."""
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if type(error).__name__ in ("InvalidHeaderError", "TruncatedHeaderError"):
                raise tarfile.ReadError(error) from None
            raise


def _unpack_zip(archive: BinaryIO, extractor: "_Extractor") -> None:
    with zipfile.ZipFile(archive) as zipped:
        for member in zipped.infolist():
            name, mode = _name_in_zip(member), member.external_attr >> 16
            if name.endswith("/"):
                extractor.add_directory(name, mode or 0o755)
                continue
            with zipped.open(member) as content:
                if stat.S_ISLNK(mode):
                    extractor.add_link(name, os.fsdecode(content.read(_MAX_PATH_BYTES)))
                else:
                    modified = time.mktime((*member.date_time, 0, 0, -1))
                    extractor.add_file(name, content, mode & 0o777 or 0o644, modified)


def _name_in_zip(member: zipfile.ZipInfo) -> str:
    """Return a name as `unzip` reads it: Windows may use backslashes, and Unix unmarked UTF-8."""
    if member.create_system != _ZIP_FROM_UNIX:
        return member.filename.replace("\\", "/")
    if member.flag_bits & _ZIP_NAME_IS_UTF8:
        return member.filename
    return os.fsdecode(member.orig_filename.encode("cp437"))


class _Extractor:
    """Writes an archive's entries beneath the current directory, and counts their size."""

    def __init__(self, max_bytes: int, too_large: str) -> None:
        self.size = 0
        self._max_bytes, self._too_large = max_bytes, too_large

    def add_directory(self, name: str, mode: int) -> None:
        if (path := self._prepare_path(name)) != "." and not os.path.islink(path):
            self._make_directories(path)
            os.chmod(path, mode & 0o755 | stat.S_IRWXU)

    def add_file(
        self, name: str, content: IO[bytes] | gzip.GzipFile, mode: int, modified: float | None
    ) -> None:
        with create(path := self._prepare_path(name), mode & 0o777) as file:
            try:
                while data := content.read(SLICE_BYTES):
                    self._count(len(data))
                    file.write(data)
            except BaseException:
                os.unlink(path)
                raise
        if modified is not None:
            os.utime(path, (modified, modified))

    def add_link(self, name: str, target: str) -> None:
        path = self._prepare_path(name)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        os.symlink(target, path)

    def add_hard_link(self, name: str, target: str) -> None:
        """Add a hard link. One to a symbolic link names that link, and not what it points to."""
        path, (directory, last) = self._prepare_path(name), os.path.split(target)
        if (parent := _resolved(directory)) is None or last == "..":
            raise _leads_outside(name)
        if (source := os.path.normpath(os.path.join(parent, last))) != path:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            os.link(source, path, follow_symlinks=False)

    def _prepare_path(self, name: str) -> str:
        """Return where an entry goes. Its directory then exists, and has no link in its path."""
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
        if self.size > self._max_bytes:
            raise FetchError(self._too_large)


def _resolved(path: str) -> str | None:
    """Return the path without links, or None if it loops, or leaves the current directory."""
    done: list[str] = []
    to_do = path.split("/")[::-1]
    links = 0
    if path.startswith("/") or len(path) >= _MAX_PATH_BYTES:
        return None
    while to_do:
        name = to_do.pop()
        if name == "..":
            if not done:
                return None
            done.pop()
        elif name in ("", "."):
            continue
        elif (target := _link_target("/".join((*done, name)))) is None:
            done.append(name)
        elif target.startswith("/") or (links := links + 1) > _MAX_LINKS:
            return None
        else:
            to_do += target.split("/")[::-1]
    return "/".join(done) or "."


def _link_target(path: str) -> str | None:
    """Return a link's target, or None. `os.path.islink` would say no if its path is too long."""
    try:
        return os.readlink(path) if stat.S_ISLNK(os.lstat(path).st_mode) else None
    except (FileNotFoundError, NotADirectoryError):
        return None


def _leads_outside(name: str) -> FetchError:
    return FetchError(f"the archive's {name[:200]!r} leads outside the sandbox")
