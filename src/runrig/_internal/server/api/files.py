"""Reading files in directories that a task owns, and may change at any moment.

Links are resolved by name and checked, and the result is then opened without following any. So a
link that is swapped in between makes the read fail, and cannot redirect it.
"""

import contextlib
import functools
import grp
import itertools
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from runrig._internal.auth.acls import Caller
from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.base.users import user_name
from runrig.wire import mesos

MAX_READ_BYTES = 2**20
MAX_LISTED_FILES = 100_000
_DOWNLOAD_SLICE_BYTES = 256 * 2**10


class FileLocation(NamedTuple):
    """Where a requested path is. Links may lead only to `roots`, which no task can move."""

    path: Path
    roots: tuple[Path, ...]
    user: str | None = None  # Whose sandbox it is in. The server's own log has none.


class FileSlice(NamedTuple):
    """Some of a file's bytes."""

    data: bytes
    size: int  # Of the whole file.
    start: int  # Before this, a log's bytes were dropped, and read as zeros.


Locate = Callable[[str], FileLocation | None]


class Files:
    """One caller's reads of sandboxes and logs. Every method blocks on the disk.

    `locate` returns None for a path that is not served.
    """

    def __init__(self, locate: Locate, caller: Caller) -> None:
        self._caller = caller
        self._locate = locate

    def browse(self, path: str) -> list[mesos.FileInfo]:
        with self._found(path) as (handle, status):
            if not stat.S_ISDIR(status.st_mode):
                raise Refusal(f"{path!r} is not a directory")
            with os.scandir(handle) as scan:
                entries = list(itertools.islice(scan, MAX_LISTED_FILES + 1))
            if len(entries) > MAX_LISTED_FILES:
                raise Refusal(f"{path!r} has over {MAX_LISTED_FILES} files, too many to list")
            infos = []
            for entry in sorted(entries, key=lambda entry: entry.name):
                with contextlib.suppress(FileNotFoundError):
                    infos.append(_describe(path, entry))
            return infos

    def read(self, path: str, offset: int, length: int | None) -> FileSlice:
        """Return up to `length` bytes from `offset`, and at most `MAX_READ_BYTES`."""
        file, size = self._open(path)
        with file:
            count = min(size - offset, MAX_READ_BYTES, size if length is None else length)
            data = os.pread(file.fileno(), count, offset) if count > 0 else b""
            return FileSlice(data, size, _skip_dropped(file, path))

    def download(self, path: str) -> Iterator[bytes]:
        """Return the slices of what the file holds now, however it grows."""
        file, size = self._open(path)
        _skip_dropped(file, path)
        return _slices(file, size)

    def _open(self, path: str) -> tuple[BinaryIO, int]:
        with self._found(path) as (handle, status):
            if not stat.S_ISREG(status.st_mode):
                raise Refusal(f"{path!r} is not a regular file")
            return open(handle, "rb", buffering=0), status.st_size

    @contextlib.contextmanager
    def _found(self, path: str) -> Iterator[tuple[str, os.stat_result]]:
        """Yield a name that stays bound to the file. A FIFO or a device is never really opened."""
        try:
            descriptor = self._pin(path)
            try:
                yield f"/proc/self/fd/{descriptor}", os.fstat(descriptor)
            finally:
                os.close(descriptor)
        except PermissionError:
            raise Refusal(f"This server may not read {path!r}", ErrorCode.FORBIDDEN) from None
        except OSError as error:
            raise Refusal(f"Cannot read {path!r}: {error.strerror}", ErrorCode.NOT_FOUND) from None

    def _pin(self, path: str) -> int:
        """Check that the caller may read the path, and return an O_PATH descriptor of it."""
        if "\0" in path or ".." in path.split("/"):
            raise Refusal("path must not contain '..' or a null character")
        if (place := self._locate(path)) is None:
            raise Refusal(f"{path!r} is not in a directory that is served", ErrorCode.NOT_FOUND)
        self._caller.require("access_sandboxes" if place.user else "access_mesos_logs", place.user)
        try:
            target = Path(os.path.realpath(place.path))
        except RecursionError:
            raise Refusal(f"{path!r} has too many levels of links") from None
        for root in map(Path.resolve, place.roots):
            if target.is_relative_to(root):
                return _pin_beneath(root, target.relative_to(root).parts)
        raise Refusal(
            f"{path!r} is a link that leaves the sandbox and its volumes", ErrorCode.FORBIDDEN
        )


def _pin_beneath(root: Path, names: tuple[str, ...]) -> int:
    descriptor = os.open(root, os.O_PATH)
    for name in names:
        parent = descriptor
        try:
            descriptor = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
        finally:
            os.close(parent)
    return descriptor


def _skip_dropped(file: BinaryIO, path: str) -> int:
    """Seek past the hole that the cap on logs leaves at their start, and return the offset."""
    if os.path.basename(path) in ("stdout", "stderr"):
        with contextlib.suppress(OSError):  # It is empty.
            return file.seek(0, os.SEEK_DATA)
    return 0


def _slices(file: BinaryIO, size: int) -> Iterator[bytes]:
    with file:
        while data := file.read(min(max(size - file.tell(), 0), _DOWNLOAD_SLICE_BYTES)):
            yield data


def _describe(directory: str, entry: os.DirEntry[str]) -> mesos.FileInfo:
    status = entry.stat(follow_symlinks=False)
    name = os.fsencode(entry.name).decode(errors="replace")
    return mesos.FileInfo(
        f"{directory.rstrip('/')}/{name}",
        nlink=status.st_nlink,
        size=status.st_size,
        mtime=mesos.TimeInfo(status.st_mtime_ns),
        mode=status.st_mode,
        uid=_user_name(status.st_uid),
        gid=_group_name(status.st_gid),
    )


_user_name = functools.lru_cache(256)(user_name)


@functools.lru_cache(256)
def _group_name(gid: int) -> str:
    try:
        return grp.getgrgid(gid).gr_name
    except KeyError:
        return str(gid)
