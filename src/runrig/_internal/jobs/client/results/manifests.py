"""What `get` has put in a DIR/INDEX, so that it can tell its own files from anybody else's.

A manifest is `DIR/.runrig-get/INDEX`. Its first line names the job and the attempt, and each other
line is a digest of one entry's path and content. A line is written before its entry appears, so
the manifest covers all that an interrupted copy has left.
"""

import contextlib
import hashlib
import os
import stat
from collections.abc import Iterator

from runrig._internal.jobs.output import trees

DIRECTORY = ".runrig-get"


class Digest:
    """A hash of an entry's name, type and content.

    `parent` is the digest of its directory, and thus stands for the path.
    """

    def __init__(self, parent: bytes, name: bytes, kind: int, about: bytes = b"") -> None:
        self._hash = hashlib.sha256(b"%b/%b/%o/%b\0" % (parent, name, kind, about))

    def add(self, offset: int, block: bytes) -> None:
        """Add a file's block, as `trees.blocks` gives it. Zeros and holes count alike."""
        if block:
            self._hash.update(b"%d:" % offset)
            self._hash.update(block)

    @property
    def value(self) -> bytes:
        return self._hash.hexdigest()[:32].encode()


def digest_on_disk(directory: int, parent: bytes, name: bytes) -> bytes:
    """Return the digest of an entry of a directory, following no link."""
    pinned = trees.pin(name, directory)
    try:
        status = os.fstat(pinned)
        kind = stat.S_IFMT(status.st_mode)
        if kind == stat.S_IFLNK:
            return Digest(parent, name, kind, os.readlink(b"", dir_fd=pinned)).value
        if kind != stat.S_IFREG:
            return Digest(parent, name, kind).value
        digest = Digest(parent, name, kind, b"%d" % status.st_size)
        with open(trees.open_pinned(pinned), "rb", buffering=0) as file:
            for offset, block in trees.blocks(file.fileno(), status.st_size):
                digest.add(offset, block)
        return digest.value
    finally:
        os.close(pinned)


def digest_of_bytes(name: bytes, data: bytes) -> bytes:
    """Return what `digest_on_disk` would give for a text file at the top."""
    digest = Digest(b"", name, stat.S_IFREG, b"%d" % len(data))
    for offset in range(0, len(data), trees.BLOCK_BYTES):
        digest.add(offset, data[offset : offset + trees.BLOCK_BYTES])
    return digest.value


class ManifestDirectory:
    """The files in `DIR/.runrig-get`, which is made only when the first is written."""

    def __init__(self, top: int) -> None:
        self._top = top
        self._descriptor: int | None = None

    @property
    def directory(self) -> int:
        if self._descriptor is None:
            with contextlib.suppress(FileExistsError):
                os.mkdir(DIRECTORY, dir_fd=self._top)
        return self._opened()

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)

    def read(self, name: str) -> bytes:
        """Return a file's content, which is empty if there is no such file."""
        try:
            file = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=self._opened())
        except FileNotFoundError:
            return b""
        with open(file, "rb") as stream:
            return stream.read()

    def open(self, name: str, flags: int, mode: int = 0o666) -> int:
        flags |= os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW
        return os.open(name, flags, mode, dir_fd=self.directory)

    def create(self, name: str, mode: int = 0o666) -> int:
        """Open a new file, in place of any that has the name."""
        try:
            return self.open(name, os.O_EXCL, mode)
        except FileExistsError:
            self.discard(name)
            return self.open(name, os.O_EXCL, mode)

    def discard(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self.directory)

    def write(self, name: str, data: bytes, directory: int | None = None) -> None:
        """Write a file whole or not at all, here or in another directory."""
        draft = f"{name}.new"
        with open(self.create(draft), "wb") as file:
            file.write(data)
        target = self.directory if directory is None else directory
        os.rename(draft, name, src_dir_fd=self.directory, dst_dir_fd=target)

    def _opened(self) -> int:
        if self._descriptor is None:
            flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
            self._descriptor = os.open(DIRECTORY, flags, dir_fd=self._top)
        return self._descriptor


class Manifest:
    """The digests of all that `get` has put in one DIR/INDEX.

    Another job's manifest reads as empty. `is_final` means that the attempt had ended when it was
    copied.
    """

    def __init__(self, records: ManifestDirectory, key: str, index: int) -> None:
        self._records, self._key, self._name = records, key, str(index)
        self._journal: int | None = None
        head, *lines = records.read(self._name).split(b"\n")
        words = head.decode(errors="replace").split()
        is_ours = len(words) == 3 and words[0] == key
        self.attempt = words[1] if is_ours else None
        self.is_final = is_ours and words[2] == "ended"
        self.digests = set(lines) if is_ours else set()

    def replace(self, attempt: str, is_final: bool, digests: set[bytes]) -> None:
        self.close()
        head = f"{self._key} {attempt} {'ended' if is_final else 'running'}".encode()
        self._records.write(self._name, b"\n".join([head, *digests]))
        self.attempt, self.is_final, self.digests = attempt, is_final, set(digests)

    def add(self, digest: bytes) -> None:
        """Record an entry, which must not appear before this returns."""
        if digest not in self.digests:
            if self._journal is None:
                self._journal = self._records.open(self._name, os.O_APPEND)
            write_all(self._journal, b"\n" + digest)
            self.digests.add(digest)

    def close(self) -> None:
        if (journal := self._journal) is not None:
            self._journal = None
            os.close(journal)


def write_all(file: int, data: bytes) -> None:
    while data:
        data = data[os.write(file, data) :]


def with_digests(cursor: trees.Cursor, parent: bytes) -> Iterator[tuple[str, bytes, bytes | None]]:
    """Yield each step of a walk, with the entry's name and its digest (None if unreadable)."""
    parents = [parent]
    for step, name, _ in cursor.walk():
        digest = None
        if step == "enter":
            parents.append(digest := Digest(parents[-1], name, stat.S_IFDIR).value)
        elif step == "leave":
            digest = parents.pop()
        elif step == "other":
            with contextlib.suppress(OSError):
                digest = digest_on_disk(cursor.here, parents[-1], name)
        yield step, name, digest
