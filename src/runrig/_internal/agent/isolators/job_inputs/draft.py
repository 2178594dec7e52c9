"""Writing a task's inputs to disk. All of it blocks.

The agent may be root, and other processes of the task's user can reach the sandbox. So the files
are written in a directory that only the agent can enter, through no link, and are moved to
`$RUNRIG_IN` once they are whole. That directory is in TMPDIR, so a crash leaves nothing behind.
While it is there, the task cannot have started.
"""

import contextlib
import errno
import itertools
import os
import stat
from collections.abc import Iterable, Sequence
from pathlib import Path

from runrig._internal.agent.host.users import Account
from runrig._internal.agent.isolators.disk.free_space import FreeSpace
from runrig._internal.agent.storage import trees
from runrig._internal.jobs import job_layout
from runrig._internal.jobs.output import frames
from runrig._internal.jobs.output.frames import Frame
from runrig._internal.jobs.output.trees import Cursor

_PRIVATE = f"{job_layout.INPUTS}.draft".encode()
_INPUTS = job_layout.INPUTS.encode()
_FRAMES_PER_SPACE_CHECK = 64


def is_unfinished(sandbox: str) -> bool:
    """Return whether a task's inputs were still being written, which proves that it never ran."""
    return os.path.lexists(_path_in(sandbox))


def leave_unfinished(sandbox: str) -> None:
    """Begin a draft in a new sandbox that only the agent can enter, for `is_unfinished` to find."""
    _path_in(sandbox).mkdir(parents=True)


def _path_in(sandbox: str) -> Path:
    return Path(sandbox, job_layout.TEMPORARY, os.fsdecode(_PRIVATE))


class Draft:
    """A task's inputs while they are being written. Its methods raise OSError."""

    def __init__(self, sandbox: str, account: Account | None) -> None:
        self._owner = (account.uid, account.gid) if account else (-1, -1)
        self._disk = FreeSpace(Path(sandbox))
        self._frame_numbers = itertools.count(1)  # Across tasks, whose results may be small.
        with contextlib.ExitStack() as stack:
            self._sandbox = os.open(sandbox, os.O_PATH)
            stack.callback(os.close, self._sandbox)
            temporary = stack.enter_context(Cursor(self._sandbox, job_layout.TEMPORARY.encode()))
            os.mkdir(_PRIVATE, 0o700, dir_fd=temporary.here)
            private = stack.enter_context(Cursor(temporary.here, _PRIVATE))
            self._temporary, self._private = temporary.here, private.here
            status = os.fstat(self._private)
            if status.st_uid != os.geteuid() or status.st_mode & 0o077:
                raise PermissionError(errno.EACCES, "Another process has replaced its directory")
            self._descriptors = stack.pop_all()

    def close(self) -> None:
        self._descriptors.close()

    def add(self, path: Sequence[str], entries: Iterable[Frame]) -> None:
        """Write one task's results to a new directory, at this path beneath `$RUNRIG_IN`.

        If `entries` raises, the directory is removed, so that it can be added again.
        """
        names = [_INPUTS, *map(os.fsencode, path)]
        with Cursor(self._private) as cursor:
            for name in names:
                with contextlib.suppress(FileExistsError):
                    self._make_directory(cursor.here, name, 0o755)
                cursor.enter(name)
            try:
                self._write(cursor, entries)
            except Exception:
                trees.remove(Path(f"/proc/self/fd/{self._private}", job_layout.INPUTS, *path))
                raise

    def finish(self) -> None:
        """Move all that was added to `$RUNRIG_IN`."""
        os.rename(_INPUTS, _INPUTS, src_dir_fd=self._private, dst_dir_fd=self._sandbox)
        os.rmdir(_PRIVATE, dir_fd=self._temporary)
        os.fsync(self._temporary)  # So that `is_unfinished` is right even after a power cut.

    def _write(self, cursor: Cursor, entries: Iterable[Frame]) -> None:
        """Write the entries beneath the cursor. As with `get`, their owner can always read them."""
        stream = self._while_there_is_room(entries)
        entered: list[Frame] = []
        for frame in stream:
            if frame.kind == frames.FILE:
                self._write_file(cursor.here, frame, stream)
            elif frame.kind == frames.DIRECTORY:
                self._make_directory(cursor.here, frame.data, 0o700)
                cursor.enter(frame.data)
                entered.append(frame)
            elif frame.kind == frames.LEAVE and entered:
                _stamp(cursor.here, entered.pop(), stat.S_IRWXU)
                cursor.leave()
            elif frame.kind == frames.LINK and frame.data.count(b"\0") == 1:
                name, target = frame.data.split(b"\0")
                os.symlink(target, _checked(name), dir_fd=cursor.here)
                os.chown(name, *self._owner, dir_fd=cursor.here, follow_symlinks=False)
            else:
                raise _malformed()

    def _write_file(self, directory: int, entry: Frame, stream: Iterable[Frame]) -> None:
        """Write the file that `entry` begins, taking frames up to its CLOSE."""
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with open(os.open(_checked(entry.data), flags, 0o600, dir_fd=directory), "wb") as file:
            os.fchown(file.fileno(), *self._owner)
            for frame in stream:
                if frame.kind != frames.DATA:
                    break
                file.seek(frame.number)
                file.write(frame.data)
            else:
                raise _malformed()
            if frame.kind != frames.CLOSE:
                raise _malformed()
            file.truncate(entry.number)
            _stamp(file.fileno(), entry, stat.S_IRUSR)

    def _make_directory(self, parent: int, name: bytes, mode: int) -> None:
        os.mkdir(_checked(name), mode, dir_fd=parent)
        os.chown(name, *self._owner, dir_fd=parent)

    def _while_there_is_room(self, entries: Iterable[Frame]) -> Iterable[Frame]:
        """Pass frames on, but stop short of filling the disk that running tasks write to."""
        for frame in entries:
            is_due = next(self._frame_numbers) % _FRAMES_PER_SPACE_CHECK == 0
            if is_due and self._disk.available().is_under(self._disk.watermarks.clear):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            yield frame


def _stamp(descriptor: int, entry: Frame, least_mode: int) -> None:
    os.fchmod(descriptor, entry.mode & 0o777 | least_mode)
    os.utime(descriptor, ns=(entry.modified_ns, entry.modified_ns))


def _checked(name: bytes) -> bytes:
    if name in (b"", b".", b"..") or b"/" in name or b"\0" in name:
        raise _malformed()
    return name


def _malformed() -> OSError:
    return OSError(errno.EINVAL, "The other agent's answer is not a tree of files")
