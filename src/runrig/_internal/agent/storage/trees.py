"""Measuring, syncing and removing directories that a task has filled, and may still be changing.

A walk follows no link and enters no mount, not even a bind mount of the same file system. It keeps
one directory open, so neither depth nor the length of a path limits it. Each function takes a
`keep_going`, which it calls at every step, so that another thread can stop it.

`jobs.output.trees` has a walker too, for copying. That one crosses mounts, since a user's results
may span them, and never changes a mode. This one deletes, often as root, so it must stop at mounts,
and without root it must unlock directories before it can open them.
"""

import contextlib
import errno
import itertools
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeAlias

from runrig._internal.base import syncing
from runrig._internal.supervisor.linux import kernel

Visit = Callable[[int, str, bool], None]  # Takes a directory, a name, and whether that is one too.
KeepTree: TypeAlias = (
    "dict[str, KeepTree | None]"  # By name: all of it if None, or else those parts.
)

_PINNED = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW


class DiskUsage(NamedTuple):
    """The blocks that a tree takes, in bytes."""

    size: int
    problem: OSError | None  # With one, the size may be too low.


class TreeSummary(NamedTuple):
    """What a tree holds."""

    size: int  # The files' lengths, less their holes.
    entries: int
    links: list[tuple[str, ...]]  # The way to each symbolic link.
    problem: OSError | None


class StepLimit:
    """A `keep_going` that ends a walk after so many steps, for a walk on the event loop."""

    def __init__(self, steps: int) -> None:
        self._left = steps

    def __call__(self) -> bool:
        self._left -= 1
        return not self.is_spent

    @property
    def is_spent(self) -> bool:
        return self._left < 0


def measure(directory: Path, keep_going: Callable[[], bool] = lambda: True) -> DiskUsage:
    """Return a tree's size as `du` counts it: blocks in use, and each file once."""
    return measure_and_count(directory, keep_going)[0]


def measure_and_count(directory: Path, keep_going: Callable[[], bool]) -> tuple[DiskUsage, int]:
    """Return what `measure` does, and the number of entries."""
    size, entries, linked = 0, 0, set()

    def count(parent: int, name: str, is_directory: bool) -> None:
        nonlocal size, entries
        status = os.lstat(name, dir_fd=parent)
        entries += 1
        if (identity := (status.st_dev, status.st_ino)) not in linked:
            size += status.st_blocks * 512
        if status.st_nlink > 1 and not is_directory:
            linked.add(identity)

    problem = _Walk(directory, count, keep_going, unlock=False).run()
    return DiskUsage(size, problem), entries


def summarize(directory: Path, keep_going: Callable[[], bool] = lambda: True) -> TreeSummary:
    """Return the size of a tree's files, the number of its entries, and where its links are."""
    size, entries, links = 0, 0, []

    def visit(parent: int, name: str, is_directory: bool) -> None:
        nonlocal size, entries
        entries += 1
        if is_directory:
            return
        status = os.lstat(name, dir_fd=parent)
        size += stored_bytes(status)
        if stat.S_ISLNK(status.st_mode):
            links.append((*walk.path_from_root(), name))

    walk = _Walk(directory, visit, keep_going, unlock=False)
    problem = walk.run()
    return TreeSummary(size, entries, links, problem)


def has_changed(directory: Path, since_ns: int, keep_going: Callable[[], bool]) -> bool:
    """Whether anything in it was made, written or removed after then, or that cannot be told."""
    newest = directory.lstat().st_ctime_ns

    def visit(parent: int, name: str, is_directory: bool) -> None:
        nonlocal newest
        newest = max(newest, os.lstat(name, dir_fd=parent).st_ctime_ns)

    walk = _Walk(directory, visit, lambda: newest <= since_ns and keep_going(), unlock=False)
    return walk.run() is not None or newest > since_ns


def stored_bytes(status: os.stat_result) -> int:
    """Return a file's length, less its holes."""
    return min(status.st_size, status.st_blocks * 512)


def empty(
    directory: Path, keep_going: Callable[[], bool] = lambda: True, kept: "KeepTree | None" = None
) -> None:
    """Remove all in a directory that is not `kept`. Go on past failures, and raise the first."""

    def delete(parent: int, name: str, is_directory: bool) -> None:
        (os.rmdir if is_directory else os.unlink)(name, dir_fd=parent)

    if problem := _Walk(directory, delete, keep_going, unlock=os.geteuid() != 0).run(kept):
        raise problem


def remove(directory: Path, keep_going: Callable[[], bool] = lambda: True) -> None:
    """Remove a tree. It may be gone already, or be a link or a file."""
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISDIR(directory.lstat().st_mode):
            directory.unlink()
            return
        if is_mount_point(directory):
            raise OSError(errno.EBUSY, "Something is mounted there", str(directory))
        empty(directory, keep_going)
        directory.rmdir()


def is_mount_point(directory: Path) -> bool:
    with _opened(directory, _PINNED) as inner, _opened("..", _PINNED, inner) as outer:
        return _mount_of(inner) != _mount_of(outer)


def sync_tree(directory: Path) -> None:
    """Flush a directory and all that it holds to the disk."""

    def flush(parent: int, name: str, is_directory: bool) -> None:
        with _opened(name, os.O_PATH | os.O_NOFOLLOW, parent) as pinned:
            if is_directory or stat.S_ISREG(os.fstat(pinned).st_mode):  # No pipe or device.
                syncing.sync(Path(f"/proc/self/fd/{pinned}"))

    if problem := _Walk(directory, flush, lambda: True, unlock=False).run():
        raise problem
    with _opened(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW) as descriptor:
        os.fsync(descriptor)


def sync_file_system(path: Path) -> None:
    with _opened(path, os.O_RDONLY) as descriptor:
        kernel.sync_file_system(descriptor)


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
    """A directory between the root and the current one."""

    name: str
    identity: tuple[int, int]
    directories: list[str]  # Those that are still to be walked.
    kept: KeepTree


class _Walk:
    """Visits each entry, a directory after what it holds."""

    def __init__(
        self, root: Path, visit: Visit, keep_going: Callable[[], bool], *, unlock: bool
    ) -> None:
        self._root, self._visit, self._keep_going = root, visit, keep_going
        self._unlock = unlock  # Only root can empty a read-only directory.
        self._levels: list[_Level] = []
        self._problem: OSError | None = None
        self._current = -1
        self._mount = b""

    def path_from_root(self) -> list[str]:
        """Return the names from the root to the directory whose entries are being visited."""
        return [level.name for level in self._levels[1:]]

    def run(self, kept: "KeepTree | None" = None) -> OSError | None:
        """Walk the tree, and return the first failure.

        Nothing `kept` is visited, nor its parents.
        """
        try:
            self._current = os.open(self._root, _PINNED)
        except OSError as error:
            return error
        try:
            self._mount = _mount_of(self._current)
            self._list("", kept or {})
            while len(self._levels) > 1 or self._levels[0].directories:
                self._step()
        except OSError as error:
            self._problem = self._problem or error
        finally:
            os.close(self._current)
        return self._problem

    def _step(self) -> None:
        """Enter the next directory, or else go up, and visit the one that was left."""
        if not self._keep_going():
            raise InterruptedError(errno.EINTR, "Interrupted", str(self._root))
        if directories := self._levels[-1].directories:
            name = directories.pop()
            with self._recording_failure(name):
                self._go_down(name)
            return
        name = self._levels.pop().name
        self._move_to(os.open("..", _PINNED, dir_fd=self._current))
        if _identity(self._current) != self._levels[-1].identity:
            raise OSError(errno.ESTALE, "A directory was moved meanwhile", str(self._root))
        if name not in self._levels[-1].kept:
            with self._recording_failure(name):
                self._visit(self._current, name, True)

    def _go_down(self, name: str) -> None:
        with _opened(name, _PINNED, self._current) as inner:
            if _mount_of(inner) != self._mount:
                raise OSError(errno.EBUSY, "Something is mounted there")
            if self._unlock:
                _unlock(inner)
            os.close(os.open("..", _PINNED, dir_fd=inner))  # Raises if there is no way back.
            self._move_to(os.dup(inner))
        self._list(name, self._levels[-1].kept.get(name) or {})

    def _list(self, name: str, kept: KeepTree) -> None:
        """Visit the files of the directory just entered, and queue its directories."""
        level = _Level(name, _identity(self._current), [], kept)
        self._levels.append(level)
        if self._unlock and not name:
            _unlock(self._current)
        with (
            self._recording_failure(""),
            _opened(".", os.O_RDONLY, self._current) as readable,
            os.scandir(readable) as scan,
        ):
            for entry in itertools.takewhile(lambda _: self._keep_going(), scan):
                if entry.is_dir(follow_symlinks=False):
                    if kept.get(entry.name, {}) is not None:
                        level.directories.append(entry.name)
                elif entry.name not in kept:
                    with self._recording_failure(entry.name):
                        self._visit(self._current, entry.name, False)

    def _move_to(self, descriptor: int) -> None:
        os.close(self._current)
        self._current = descriptor

    @contextlib.contextmanager
    def _recording_failure(self, name: str) -> Iterator[None]:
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
