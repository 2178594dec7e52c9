"""One task's DIR/INDEX: whether it holds only what `get` put there, and bringing it up to date.

Every name is opened within its directory and through no link, so nothing is written outside it.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterator

from runrig._internal.jobs import job_layout
from runrig._internal.jobs.client.queue import Document
from runrig._internal.jobs.client.reader import failure_of, may_have_left_output
from runrig._internal.jobs.client.results.manifests import (
    Digest,
    Manifest,
    ManifestDirectory,
    digest_on_disk,
    with_digests,
    write_all,
)
from runrig._internal.jobs.output import frames
from runrig._internal.jobs.output.frames import Frame
from runrig._internal.jobs.output.sources import results_job_key
from runrig._internal.jobs.output.trees import Cursor
from runrig._internal.net.errors import ClientError, Refused

_TOP = b""  # Stands for the digest of DIR/INDEX itself.
_NOT_OURS = "It was not copied from this job, or has been changed since"


class ResultsCopy:
    """The copy of one task's results, in DIR/INDEX.

    `top` is a descriptor of DIR, and `shown` is how the user named it.
    """

    def __init__(
        self,
        top: int,
        shown: str,
        records: ManifestDirectory,
        key: str,
        index: int,
        *,
        overwrite: bool,
    ) -> None:
        self.files: list[str] = []  # Those that were copied, and links.
        self._key = key
        self._top, self.records, self._overwrite = top, records, overwrite
        self._name, self.shown = b"%d" % index, os.path.join(shown, str(index))
        self.draft = f"{index}.draft"
        self.manifest = Manifest(records, key, index)
        self.delivered: set[bytes] = set()
        self.failures: list[ClientError] = []

    def first_foreign_path(self) -> str | None:
        """Return the path of something that is not as `get` left it, if there is any."""
        try:
            cursor = Cursor(self._top, self._name)
        except FileNotFoundError:
            return None
        except OSError:
            return self.shown
        with cursor:
            if self._is_claimed_by_another():
                return self.shown
            for step, name, digest in with_digests(cursor, _TOP):
                if digest not in self.manifest.digests:
                    path = cursor.path_of(b"" if step == "enter" else name)
                    return os.path.join(self.shown, path)
        return None

    def clear(self) -> None:
        """Empty it for a task that has not run, unless that has just begun its --results here."""
        if _exists(self._top, self._name) and results_job_key(self.shown) != self._key:
            self._begin("none", is_final=False)

    def receive(
        self, attempt: Document, source: Iterator[Frame], advance: Callable[[int], object]
    ) -> list[ClientError]:
        """Bring the copy up to date from an agent's frames, and return why it is not whole.

        What is there stays, unless the results prove to be readable.
        """
        try:
            with contextlib.closing(self.manifest):
                while not self._receive(attempt, source, advance):
                    self.files, self.delivered, self.failures = [], set(), []
        except OSError as error:
            self.failures.append(Refused(f"cannot write {self.shown} ({error.strerror})"))
            for _ in source:
                pass
        return self.failures

    def _receive(
        self, attempt: Document, source: Iterator[Frame], advance: Callable[[int], object]
    ) -> bool:
        """Take the frames up to their END. Return False if the source starts over before that."""
        number, is_final = str(attempt["number"]), attempt["ended_at"] is not None
        recorded = attempt["result_files"]
        with contextlib.ExitStack() as stack:
            writer = None
            for frame in source:
                if frame.kind == frames.AGAIN:
                    return False
                if frame.kind == frames.END:
                    break
                if frame.kind in (frames.PROBLEM, frames.AWAY):
                    self.failures.append(failure_of(frame))
                    if writer:
                        writer.drop_file()
                elif frame.kind == frames.MISSING:
                    if may_have_left_output(attempt):
                        self.failures.append(Refused("its results are gone"))
                else:
                    if writer is None:
                        self._check_apart(attempt)
                        self._begin(number, is_final=is_final)
                        cursor = stack.enter_context(Cursor(self._top, self._name))
                        writer = stack.enter_context(contextlib.closing(_Writer(self, cursor)))
                    writer.take(frame)
                    advance(len(frame.data) if frame.kind == frames.DATA else 0)
        if not self.failures and frame.number < (recorded or 0):
            text = f"only {frame.number} of its {recorded} files and directories are left"
            self.failures.append(Refused(text))
        if not self.failures:
            if writer is None:
                self._check_apart(attempt)
                self._begin(number, is_final=is_final)
            if not self.manifest.is_final:  # The running task may have removed some since.
                self._prune(self.delivered)
                self.manifest.replace(number, is_final, self.delivered)
        return True

    def _check_apart(self, attempt: Document) -> None:
        """Raise FileExistsError if the copy would be written over its own source."""
        source = attempt["results_path"]
        is_here = source and os.path.realpath(source) == os.path.realpath(self.shown)
        if is_here and results_job_key(self.shown) == self._key and _exists(self._top, self._name):
            raise FileExistsError(
                errno.EEXIST, "The task has just begun to write its results there"
            )

    def _begin(self, attempt: str, *, is_final: bool) -> None:
        """Make the directory ready, leaving in it only what came from this attempt."""
        is_same = self.manifest.attempt == attempt
        try:
            os.mkdir(self._name, dir_fd=self._top)
        except FileExistsError:
            if not stat.S_ISDIR(os.lstat(self._name, dir_fd=self._top).st_mode):
                self.require_ours(None)
                os.unlink(self._name, dir_fd=self._top)
                os.mkdir(self._name, dir_fd=self._top)
            elif self._overwrite or not is_same:
                self._prune(self.manifest.digests if is_same else set())
        if not is_same:
            if self._is_claimed_by_another():  # That job must not take the copy for its results.
                with Cursor(self._top, job_layout.METADATA.encode()) as claims:
                    self.records.write(self._name.decode(), b"", claims.here)
            self.manifest.replace(attempt, is_final, set())

    def _is_claimed_by_another(self) -> bool:
        """Return whether this is where another job's --results go."""
        return results_job_key(self.shown) not in (None, "", self._key)

    def _prune(self, kept: set[bytes]) -> None:
        with Cursor(self._top, self._name) as cursor:
            self.remove_beneath(cursor, _TOP, kept)

    def remove_beneath(self, cursor: Cursor, parent: bytes, kept: set[bytes]) -> None:
        """Remove all beneath the cursor whose digest is not `kept`. `parent` is the cursor's."""
        _make_writable(cursor.here)
        for step, name, digest in with_digests(cursor, parent):
            if step == "enter":
                _make_writable(cursor.here)
            elif digest not in kept:
                self.require_ours(digest)
                (os.rmdir if step == "leave" else os.unlink)(name, dir_fd=cursor.here)

    def require_ours(self, digest: bytes | None) -> None:
        """Raise FileExistsError unless the entry with this digest may be replaced."""
        if not (self._overwrite or digest in self.manifest.digests):
            raise FileExistsError(errno.EEXIST, _NOT_OURS)


class _Writer:
    """A writer of the entries that frames describe. One that cannot be written stops no other.

    A file is written as a draft beside the manifests, and renamed into place once it is whole.
    """

    def __init__(self, copy: ResultsCopy, cursor: Cursor) -> None:
        self._copy, self._cursor = copy, cursor
        self._directories: list[tuple[Frame, bytes]] = []  # Those entered, with their digests.
        self._skipped_levels = 0  # Beneath a directory that could not be made.
        self._file: tuple[Frame, Digest, int] | None = None

    def take(self, frame: Frame) -> None:
        if self._skipped_levels:
            self._skipped_levels += (frame.kind == frames.DIRECTORY) - (frame.kind == frames.LEAVE)
            return
        if frame.kind == frames.LEAVE:
            self._leave()
            return
        name = self._file[0].data if self._file else frame.data.partition(b"\0")[0]
        try:
            if frame.kind in (frames.DATA, frames.CLOSE):
                self._continue_file(frame)
            elif name in (b"", b".", b"..") or b"/" in name:
                raise OSError(errno.EINVAL, "The agent sent a name that no file can have")
            elif frame.kind == frames.DIRECTORY:
                self._enter(name, frame)
            elif frame.kind == frames.LINK:
                self._link(name, frame.data[len(name) + 1 :])
            else:
                digest = Digest(self._parent, name, stat.S_IFREG, b"%d" % frame.number)
                self._file = frame, digest, self._copy.records.create(self._copy.draft, 0o600)
        except OSError as error:
            self.drop_file()
            self._skipped_levels = int(frame.kind == frames.DIRECTORY)
            path = os.path.join(self._copy.shown, self._cursor.path_of(name))
            self._copy.failures.append(Refused(f"cannot write {path} ({error.strerror})"))

    def drop_file(self) -> None:
        """Give up the file that is being written, if there is one."""
        if self._file:
            file, self._file = self._file[2], None
            with contextlib.suppress(OSError):
                os.close(file)
            self._copy.records.discard(self._copy.draft)

    close = drop_file

    @property
    def _parent(self) -> bytes:
        return self._directories[-1][1] if self._directories else _TOP

    def _enter(self, name: bytes, frame: Frame) -> None:
        digest, here = Digest(self._parent, name, stat.S_IFDIR).value, self._cursor.here
        self._record(digest)
        try:
            os.mkdir(name, 0o700, dir_fd=here)
        except FileExistsError:
            if not stat.S_ISDIR(os.lstat(name, dir_fd=here).st_mode):
                self._make_way(name)
                os.mkdir(name, 0o700, dir_fd=here)
        self._cursor.enter(name)
        self._directories.append((frame, digest))

    def _leave(self) -> None:
        if not self._directories:
            raise OSError(errno.EINVAL, "The agent's answer leaves the results")
        _stamp(self._cursor.here, self._directories.pop()[0], stat.S_IRWXU)
        self._cursor.leave()

    def _link(self, name: bytes, target: bytes) -> None:
        if b"\0" in target:
            raise OSError(errno.EINVAL, "The agent sent a link that no file system can hold")
        self._make_way(name)
        self._record(Digest(self._parent, name, stat.S_IFLNK, target).value)
        os.symlink(target, name, dir_fd=self._cursor.here)
        self._copy.files.append(self._cursor.path_of(name))

    def _continue_file(self, frame: Frame) -> None:
        """Add DATA to the open file, or on CLOSE put it in its place."""
        if self._file is None:  # It has failed.
            return
        (entry, digest, file), copy = self._file, self._copy
        if frame.kind == frames.DATA:
            if frame.data:
                os.lseek(file, frame.number, os.SEEK_SET)
                write_all(file, frame.data)
                digest.add(frame.number, frame.data)
            return
        os.ftruncate(file, entry.number)
        _stamp(file, entry, stat.S_IRUSR)
        os.close(os.dup(file))  # A network file system reports a failed write only now.
        is_there = self._make_way(entry.data, (digest.value, os.fstat(file)))
        self._record(digest.value)
        if is_there:
            self.drop_file()
        else:
            drafts = copy.records.directory
            os.rename(copy.draft, entry.data, src_dir_fd=drafts, dst_dir_fd=self._cursor.here)
            self._file = None
            os.close(file)
        copy.files.append(self._cursor.path_of(entry.data))

    def _record(self, digest: bytes) -> None:
        self._copy.manifest.add(digest)
        self._copy.delivered.add(digest)

    def _make_way(self, name: bytes, draft: tuple[bytes, os.stat_result] | None = None) -> bool:
        """Clear a name for a new entry. Return True if a file just like the draft is there already.

        Any other file is left for a draft to replace. What is there is checked again, since it may
        have been edited while others were copied.
        """
        here = self._cursor.here
        if not _exists(here, name):
            return False
        digest, status = digest_on_disk(here, self._parent, name), os.lstat(name, dir_fd=here)
        self._copy.require_ours(digest)
        if stat.S_ISDIR(status.st_mode):
            with Cursor(here, name) as cursor:
                self._copy.remove_beneath(cursor, digest, set())
            os.rmdir(name, dir_fd=here)
        elif draft:
            return digest == draft[0] and _stamp_of(status) == _stamp_of(draft[1])
        else:
            os.unlink(name, dir_fd=here)
        return False


def _stamp_of(status: os.stat_result) -> tuple[int, int]:
    return status.st_mode, status.st_mtime_ns


def _exists(directory: int, name: bytes) -> bool:
    try:
        os.lstat(name, dir_fd=directory)
    except FileNotFoundError:
        return False
    return True


def _make_writable(directory: int) -> None:
    if ~(mode := os.fstat(directory).st_mode) & stat.S_IRWXU:
        os.fchmod(directory, stat.S_IMODE(mode) | stat.S_IRWXU)


def _stamp(descriptor: int, entry: Frame, least_mode: int) -> None:
    """Give an entry its mode and time, where the file system has them.

    `least_mode` lets a later `get` check and replace it.
    """
    with contextlib.suppress(OSError):
        os.fchmod(descriptor, entry.mode & 0o777 | least_mode)
    with contextlib.suppress(OSError):
        os.utime(descriptor, ns=(entry.modified_ns, entry.modified_ns))
