"""Measuring and removing directories that a task has filled, and may still be changing.

A walk follows no link and enters no mount, not even a bind mount of the same file system. It keeps
one directory open, so neither depth nor the length of a path limits it.
"""

import contextlib
import errno
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

Visit = Callable[[int, str, bool], None]  # Takes a directory, a name, and whether that is one too.

_PINNED = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW


class Measure(NamedTuple):
    size: int
    problem: OSError | None  # With one, the size may be too low.


def measure(directory: Path, keep_going: Callable[[], bool] = lambda: True) -> Measure:
    """As `du` counts: blocks in use, and each file once."""
    size, linked = 0, set()

    def count(parent: int, name: str, is_directory: bool) -> None:
        nonlocal size
        status = os.lstat(name, dir_fd=parent)
        if (identity := (status.st_dev, status.st_ino)) not in linked:
            size += status.st_blocks * 512
        if status.st_nlink > 1 and not is_directory:
            linked.add(identity)

    problem = _Walk(directory, count, keep_going, unlock=False).run()
    return Measure(size, problem)


def empty(directory: Path, keep_going: Callable[[], bool] = lambda: True) -> None:
    """Remove all that can be removed, and then raise the first failure."""

    def delete(parent: int, name: str, is_directory: bool) -> None:
        (os.rmdir if is_directory else os.unlink)(name, dir_fd=parent)

    if problem := _Walk(directory, delete, keep_going, unlock=os.geteuid() != 0).run():
        raise problem


def remove(directory: Path, keep_going: Callable[[], bool] = lambda: True) -> None:
    """It may be gone already."""
    with contextlib.suppress(FileNotFoundError):
        if directory.is_symlink():
            directory.unlink()
            return
        if is_mount_point(directory):
            raise OSError(errno.EBUSY, "Something is mounted there", str(directory))
        empty(directory, keep_going)
        directory.rmdir()


def is_mount_point(directory: Path) -> bool:
    with _opened(directory, _PINNED) as inner, _opened("..", _PINNED, inner) as outer:
        return _mount_of(inner) != _mount_of(outer)


def sync(path: Path) -> None:
    with _opened(path, os.O_RDONLY) as descriptor:
        os.fsync(descriptor)


@contextlib.contextmanager
def _opened(path: Path | str, flags: int, parent: int | None = None) -> Iterator[int]:
    descriptor = os.open(path, flags, dir_fd=parent)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _mount_of(descriptor: int) -> bytes:
    with _opened(f"/proc/self/fdinfo/{descriptor}", os.O_RDONLY) as info:
        return os.read(info, 512).partition(b"mnt_id:")[2].split()[0]


def _identity(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino


class _Level(NamedTuple):
    name: str
    identity: tuple[int, int]
    directories: list[str]  # Those that are still to be walked.


class _Walk:
    """Visits each entry, a directory after what it holds."""

    def __init__(
        self, root: Path, visit: Visit, keep_going: Callable[[], bool], *, unlock: bool
    ) -> None:
        self._root, self._visit, self._keep_going = root, visit, keep_going
        self._unlock = unlock  # Only root can empty a read-only directory.
        self._levels: list[_Level] = []
        self._problem: OSError | None = None
        self._here = -1
        self._mount = b""

    def run(self) -> OSError | None:
        """Return the first failure."""
        try:
            self._here = os.open(self._root, _PINNED)
        except OSError as error:
            return error
        try:
            self._mount = _mount_of(self._here)
            self._list("")
            while len(self._levels) > 1 or self._levels[0].directories:
                self._step()
        except OSError as error:
            self._problem = self._problem or error
        finally:
            os.close(self._here)
        return self._problem

    def _step(self) -> None:
        if not self._keep_going():
            raise InterruptedError(errno.EINTR, "Interrupted", str(self._root))
        if directories := self._levels[-1].directories:
            name = directories.pop()
            with self._noting_failure(name):
                self._go_down(name)
            return
        name = self._levels.pop().name
        self._move_to(os.open("..", _PINNED, dir_fd=self._here))
        if _identity(self._here) != self._levels[-1].identity:
            raise OSError(errno.ESTALE, "A directory was moved meanwhile", str(self._root))
        with self._noting_failure(name):
            self._visit(self._here, name, True)

    def _go_down(self, name: str) -> None:
        with _opened(name, _PINNED, self._here) as inner:
            if _mount_of(inner) != self._mount:
                raise OSError(errno.EBUSY, "Something is mounted there")
            if self._unlock:
                _unlock(inner)
            os.close(os.open("..", _PINNED, dir_fd=inner))  # Raises if there is no way back.
            self._move_to(os.dup(inner))
        self._list(name)

    def _list(self, name: str) -> None:
        level = _Level(name, _identity(self._here), [])
        self._levels.append(level)
        if self._unlock and not name:
            _unlock(self._here)
        with (
            self._noting_failure(""),
            _opened(".", os.O_RDONLY, self._here) as readable,
            os.scandir(readable) as scan,
        ):
            for entry in itertools.takewhile(lambda _: self._keep_going(), scan):
                if entry.is_dir(follow_symlinks=False):
                    level.directories.append(entry.name)
                else:
                    with self._noting_failure(entry.name):
                        self._visit(self._here, entry.name, False)

    def _move_to(self, descriptor: int) -> None:
        os.close(self._here)
        self._here = descriptor

    @contextlib.contextmanager
    def _noting_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            pass
        except OSError as error:
            if self._problem is None:
                path = self._root.joinpath(*(level.name for level in self._levels), name)
                self._problem = OSError(error.errno, error.strerror, str(path)[:1000])


def _unlock(directory: int) -> None:
    if os.fstat(directory).st_mode & 0o700 != 0o700:
        os.chmod(f"/proc/self/fd/{directory}", 0o700)
