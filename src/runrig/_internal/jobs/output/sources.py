"""The frames of a log or of results, read from this machine's disk. All of it blocks.

Output is either in the task's sandbox (`SandboxReader`) or in files that its user named
(`read_external`). The task controls both, so a file is pinned before it is opened, and links in a
sandbox or in results are followed only within the task's own places. Attempts may append to one
file of the user's, so a log there is a span of it, with a checksum that shows a later change.
Trouble becomes a PROBLEM frame, so that the rest is still delivered.
"""

import contextlib
import errno
import json
import os
import stat
import zlib
from collections.abc import Generator, Iterator
from typing import NamedTuple

from runrig._internal.jobs import job_layout
from runrig._internal.jobs.output import frames, trees
from runrig._internal.jobs.output.frames import Frame, problem
from runrig._internal.jobs.output.links import LinkResolver, Names, names_of

_MAX_NESTED_LINKS = 8
MAX_RECORD_BYTES = 64 * 2**10


class ExternalOutput(NamedTuple):
    """A log or results on the user's own file system, to be read with that user's rights."""

    part: str
    path: str
    offset: int = 0  # In the attempt's log, which is the file from `start` to `end`.
    start: int = 0
    end: int | None = None
    key: str = ""  # The job's.
    sandbox: str | None = None  # Links in the results may lead there too.
    check: tuple[int, int] | None = None  # A place in the file, and the CRC-32 from it to `end`.
    result_files: int = 0  # The task left at least so many entries.
    record: str | None = None  # The file that will give `end`, once the attempt has ended.


def read_external(place: ExternalOutput) -> Iterator[Frame]:
    """Yield the frames of a log or of results in the user's own files, up to END."""
    try:
        size = yield from (_external_results if place.part == frames.RESULTS else _external_log)(
            place
        )
    except OSError as error:
        yield problem(f"cannot read {place.path} ({error.strerror})")
        size = 0
    yield Frame(frames.END, number=size)


def results_job_key(results: str) -> str | None:
    """Return the key of the job whose results are in `DIR/INDEX`, from `DIR/.runrig/INDEX`."""
    parent, index = os.path.split(results.rstrip("/"))
    try:
        with _opened(os.open(os.path.join(parent, job_layout.METADATA, index), os.O_PATH)) as file:
            return os.read(file, 256).decode(errors="replace").strip()
    except OSError:
        return None


def _external_log(place: ExternalOutput) -> Generator[Frame, None, int]:
    """Yield a log's frames, with a problem if it was cut or changed since. Return its size."""
    with _opened(os.open(place.path, os.O_PATH)) as file:
        size = os.fstat(file).st_size
        if place.end is None:
            # Only after the size: if the attempt had not ended by then, no later one has appended.
            place = place._replace(end=_recorded_end(place))
        end = size if place.end is None else min(size, place.end)
        yield Frame(frames.START, number=place.start)
        (checked_from, expected), crc = place.check or (end, 0), 0
        for frame in _log_data(file, place.start, place.offset, end - place.start):
            crc = zlib.crc32(frame.data[max(checked_from - place.start - frame.number, 0) :], crc)
            yield frame
        if size < (written := max(place.start, place.end or 0)):
            yield problem(f"{place.path} has been cut from {written} bytes to {size}")
        elif place.start + place.offset <= checked_from and crc != expected:
            yield problem(f"{place.path} has been changed since the task wrote it")
        return max(end - place.start, 0)


def _recorded_end(place: ExternalOutput) -> int | None:
    """Return where the attempt's log ends in the user's file, or None while it runs."""
    if place.record is None:
        return None
    try:
        with _opened(os.open(place.record, os.O_PATH)) as file:
            end = json.loads(os.read(file, MAX_RECORD_BYTES))[place.part]["end"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):  # The task can edit it.
        return None
    return end if isinstance(end, int) and 0 <= end <= 2**62 else None


def _external_results(place: ExternalOutput) -> Generator[Frame, None, int]:
    if results_job_key(place.path) not in (place.key, None):
        raise OSError(errno.EEXIST, "It now holds another job's results")
    real = os.path.realpath(place.path)
    links = LinkResolver([real, place.sandbox] if place.sandbox else [real], {place.path: real})
    count = yield from _ResultsReader(links, None).frames(*links.follow(names_of(real), b"."))
    if count < (recorded := place.result_files):
        yield problem(f"only {count} of its {recorded} files and directories are left in {real}")
    return count


class SandboxReader:
    """Reads one sandbox's logs and results as frames.

    `owner` is the task's user, if it is not ours: we may then have rights that it had not.
    """

    def __init__(self, path: str, links: LinkResolver, owner: int | None) -> None:
        self._names, self._links, self._owner = names_of(path), links, owner

    def open(self, name: str) -> contextlib.AbstractContextManager[int]:
        return _opened(self._links.follow(self._names, name.encode())[1], self._owner)

    def log(self, name: str, offset: int, *, is_capped: bool) -> Iterator[Frame]:
        """Yield the frames of stdout or stderr from `offset`, up to END."""
        size = 0
        try:
            with self.open(name) as file:
                size = os.fstat(file).st_size
                yield from _log_data(file, 0, offset, size, is_capped=is_capped)
        except FileNotFoundError:
            yield Frame(frames.MISSING)
        except OSError as error:
            yield problem(f"cannot read {name} ({error.strerror})")
        yield Frame(frames.END, number=size)

    def results(self, name: str) -> Iterator[Frame]:
        """Yield the frames of the directory of results, up to END."""
        count = 0
        try:
            found = self._links.follow(self._names, name.encode())
            count = yield from _ResultsReader(self._links, self._owner).frames(*found)
        except FileNotFoundError:
            yield Frame(frames.MISSING)
        except OSError as error:
            yield problem(f"cannot read $RUNRIG_OUT ({error.strerror})")
        yield Frame(frames.END, number=count)


def _log_data(
    file: int, start: int, offset: int, size: int, *, is_capped: bool = False
) -> Iterator[Frame]:
    while offset < size:
        data = trees.read_exactly(file, min(trees.BLOCK_BYTES, size - offset), start + offset)
        # The cap frees a log's first blocks, perhaps as they are read. They then read as zeros.
        if is_capped and data[0] == 0 and (kept := _first_data_offset(file)) > offset:
            offset, size = kept, max(size, kept + 1)
            continue
        yield Frame(frames.DATA, data, offset)
        offset += len(data)


def _first_data_offset(file: int) -> int:
    try:
        return os.lseek(file, 0, os.SEEK_DATA)
    except OSError:
        return 0


@contextlib.contextmanager
def _opened(pinned: int, owner: int | None = None) -> Iterator[int]:
    """Open a pinned file for reading, and close `pinned`.

    A hard link to a file that `owner` could not have read is refused.
    """
    try:
        file = trees.open_pinned(pinned)
    finally:
        os.close(pinned)
    try:
        status = os.fstat(file)
        is_private = owner not in (None, status.st_uid) and not status.st_mode & stat.S_IROTH
        if is_private and status.st_nlink > 1:
            raise PermissionError(errno.EACCES, "It is a hard link to another user's private file")
        yield file
    finally:
        os.close(file)


class _ResultsReader:
    """Reads a directory of results as frames, and decides what becomes of its links.

    A link to a file within the roots becomes a copy, and so does one to a directory that would
    otherwise be left out. One to a directory of the copy leads there. Any other stays as it is.
    """

    def __init__(self, links: LinkResolver, owner: int | None) -> None:
        self._links, self._owner = links, owner
        self._copied: dict[Names, Names] = {}  # Each tree's real path, and its path in the copy.

    def frames(
        self, real: Names, pinned: int, at: Names = (), nesting: int = 0
    ) -> Generator[Frame, None, int]:
        """Yield what a directory holds, and return the number of its entries. Closes `pinned`."""
        try:
            cursor = trees.Cursor(pinned)
        finally:
            os.close(pinned)
        self._copied[real], count = at, 0
        with cursor:
            for step, name, found in cursor.walk():
                count += step != "leave"
                try:
                    if isinstance(found, OSError):
                        raise found
                    if step == "enter":
                        yield _entry(frames.DIRECTORY, name, found)
                    elif step == "leave":
                        yield Frame(frames.LEAVE)
                    elif stat.S_ISLNK(found.st_mode):
                        target = os.readlink(name, dir_fd=cursor.here)
                        here = tuple(cursor.names)
                        yield from self._link(real + here, (*at, *here, name), target, nesting)
                    else:
                        yield from self._file(name, trees.pin(name, cursor.here))
                except OSError as error:
                    path = os.fsdecode(b"/".join([*at, *cursor.names, name]))
                    frame = problem(f"{path} was not copied ({error.strerror})")
                    is_special = not isinstance(found, OSError) and _is_special(found.st_mode)
                    yield frame._replace(number=frames.NO_DATA) if is_special else frame
        return count

    def _file(self, name: bytes, pinned: int) -> Iterator[Frame]:
        with _opened(pinned, self._owner) as file:
            status = os.fstat(file)
            yield _entry(frames.FILE, name, status)
            for offset, data in trees.blocks(file, status.st_size):
                yield Frame(frames.DATA, data, offset)
        yield Frame(frames.CLOSE)

    def _link(self, directory: Names, at: Names, target: bytes, nesting: int) -> Iterator[Frame]:
        name = at[-1]
        try:
            real, pinned = self._links.follow(directory, target)
        except OSError:
            yield Frame(frames.LINK, b"%b\0%b" % (name, target))
            return
        status = os.fstat(pinned)
        if stat.S_ISREG(status.st_mode):
            yield from self._file(name, pinned)
            return
        if (copy := self._copy_of(real)) is not None:
            target = os.path.relpath(b"/" + b"/".join(copy), b"/" + b"/".join(at[:-1]))
        elif stat.S_ISDIR(status.st_mode) and directory[: len(real)] != real:
            yield from self._linked_directory(real, pinned, at, nesting + 1)
            return
        os.close(pinned)
        yield Frame(frames.LINK, b"%b\0%b" % (name, target))

    def _linked_directory(
        self, real: Names, pinned: int, at: Names, nesting: int
    ) -> Iterator[Frame]:
        try:
            if nesting > _MAX_NESTED_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
            yield _entry(frames.DIRECTORY, at[-1], os.fstat(pinned))
            depth = 1
            try:
                for frame in self.frames(real, os.dup(pinned), at, nesting):
                    depth += (frame.kind == frames.DIRECTORY) - (frame.kind == frames.LEAVE)
                    yield frame
            except OSError:
                yield from [Frame(frames.LEAVE)] * depth
                raise
            yield Frame(frames.LEAVE)
        finally:
            os.close(pinned)

    def _copy_of(self, real: Names) -> Names | None:
        """Return the path in the copy of a real path, if it lies in a tree that is being copied."""
        for length in range(len(real), 0, -1):
            if (at := self._copied.get(real[:length])) is not None:
                return at + real[length:]
        return None


def _is_special(mode: int) -> bool:
    return stat.S_IFMT(mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)


def _entry(kind: int, name: bytes, status: os.stat_result) -> Frame:
    return Frame(kind, name, status.st_size, status.st_mode & 0o777, status.st_mtime_ns)
