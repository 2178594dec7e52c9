"""Moving through a tree of any depth, which another process may be changing, by no link."""

import errno
import os
import stat
from collections.abc import Iterator
from typing import Literal, Self

BLOCK_BYTES = 256 * 2**10
_ZEROS = bytes(BLOCK_BYTES)
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_MAX_OPEN = 16

# With the entry's name. The cursor is inside the directory after "enter", and outside it after
# "leave". "other" is all that is not a directory.
Step = tuple[Literal["enter", "leave", "other"], bytes, os.stat_result]
Failure = tuple[Literal["failure"], bytes, OSError]


class Cursor:
    """A current directory, at or beneath `name` in `parent`. It holds only a few descriptors."""

    def __init__(self, parent: int, name: bytes = b".") -> None:
        self.names: list[bytes] = []
        self._open = [os.open(name, _DIRECTORY, dir_fd=parent)]
        self._closed: list[os.stat_result] = []  # The directories above the open ones.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def here(self) -> int:
        """A descriptor of the current directory."""
        return self._open[-1]

    def path_of(self, name: bytes) -> str:
        return os.fsdecode(b"/".join([*self.names, name]))

    def enter(self, name: bytes) -> None:
        self._open.append(os.open(name, _DIRECTORY, dir_fd=self.here))
        self.names.append(name)
        if len(self._open) > _MAX_OPEN:
            self._closed.append(os.fstat(self._open[0]))
            os.close(self._open.pop(0))

    def leave(self) -> None:
        """Go up to the parent directory. After an OSError only `close` is of use."""
        if len(self._open) == 1:
            self._open.insert(0, os.open(b"..", _DIRECTORY, dir_fd=self.here))
            if not os.path.samestat(os.fstat(self._open[0]), self._closed.pop()):
                raise OSError(errno.ESTALE, "A directory was moved while it was in use")
        os.close(self._open.pop())
        self.names.pop()

    def close(self) -> None:
        while self._open:
            os.close(self._open.pop())

    def walk(self) -> Iterator[Step | Failure]:
        """Yield a step for each entry beneath. Only directories yet to be entered are in memory."""
        entered: list[tuple[bytes, os.stat_result]] = []
        waiting: list[list[bytes]] = [[]]
        yield from self._scan(waiting[-1])
        while waiting[-1] or entered:
            if not waiting[-1]:
                waiting.pop()
                self.leave()
                yield "leave", *entered.pop()
                continue
            name = waiting[-1].pop()
            try:
                self.enter(name)
            except OSError as error:
                yield "failure", name, error
                continue
            entered.append((name, os.fstat(self.here)))
            yield "enter", *entered[-1]
            waiting.append([])
            yield from self._scan(waiting[-1])

    def _scan(self, directories: list[bytes]) -> Iterator[Step | Failure]:
        """Yield the current directory's other entries, and add its directories to the list."""
        try:
            with os.scandir(self.here) as scan:
                for entry in scan:
                    name = os.fsencode(entry.name)
                    try:
                        status = os.lstat(name, dir_fd=self.here)
                    except OSError as error:
                        yield "failure", name, error
                        continue
                    if stat.S_ISDIR(status.st_mode):
                        directories.append(name)
                    else:
                        yield "other", name, status
        except OSError as error:
            yield "failure", b".", error


def pin(name: bytes, directory: int) -> int:
    """Return an O_PATH descriptor, which stays bound to the entry and opens no pipe or device."""
    return os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=directory)


def open_pinned(pinned: int) -> int:
    """Open a pinned entry for reading. Raises OSError unless it is a regular file."""
    mode = os.fstat(pinned).st_mode
    if not stat.S_ISREG(mode):
        kinds = {stat.S_IFIFO: "a pipe", stat.S_IFSOCK: "a socket", stat.S_IFDIR: "a directory"}
        kind = (kinds | {stat.S_IFLNK: "a link"}).get(stat.S_IFMT(mode), "a device")
        raise OSError(errno.EINVAL, f"It is {kind}, not a regular file")
    return os.open(f"/proc/self/fd/{pinned}", os.O_RDONLY | os.O_NONBLOCK)


def read_exactly(file: int, size: int, offset: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := os.pread(file, size - len(data), offset + len(data))):
            raise OSError(errno.ESTALE, "It was cut short while it was read")
        data += more
    return data


def blocks(file: int, size: int) -> Iterator[tuple[int, bytes]]:
    """Yield a file's aligned blocks with their offsets.

    One of zeros is empty; a hole is skipped.
    """
    offset = 0
    while offset < size:
        data = read_exactly(file, min(BLOCK_BYTES, size - offset), offset)
        is_zeros = _ZEROS.startswith(data)
        yield offset, b"" if is_zeros else data
        offset += BLOCK_BYTES
        if is_zeros:
            offset = _next_data(file, offset, size) // BLOCK_BYTES * BLOCK_BYTES


def _next_data(file: int, offset: int, size: int) -> int:
    try:
        return os.lseek(file, offset, os.SEEK_DATA)
    except OSError as error:
        # With only a hole left, the last block is still read, to see that the file has not shrunk.
        return max(offset, size - 1) if error.errno == errno.ENXIO else offset
