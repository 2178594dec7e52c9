"""The archive that `send` uploads: a directory, less what git would ignore."""

import errno
import gzip
import io
import os
import stat
import tarfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from runrig._internal.jobs.client.listing import entries
from runrig._internal.jobs.client.options import OptionError
from runrig._internal.jobs.constants import MAX_UPLOAD_BYTES, UPLOAD_ROOT

MAX_FILES = 100_000
_ARCHIVE_ROOT = Path(UPLOAD_ROOT)


class Snapshot:
    """Raises OptionError if the directory cannot be read, or is too large."""

    def __init__(self, directory: str) -> None:
        self._root = Path(os.path.realpath(directory))
        self._paths: list[Path] = []
        self.size = 0
        self.left_out: list[str] = []  # Warnings, mostly of what a task could not use.
        try:
            self._survey()
        except OSError as error:
            raise _unreadable(error) from None

    def pack(self, advance: Callable[[int], object]) -> bytes:
        """A .tar.gz, which is the same for the same files. `advance` is told of each one's size."""
        packed = io.BytesIO()
        try:
            with (
                gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=1, mtime=0) as compressed,
                tarfile.open(fileobj=compressed, mode="w") as archive,
            ):
                for path in (self._root, *self._paths):
                    advance(self._add(archive, path))
        except OSError as error:
            raise _unreadable(error) from None
        return packed.getvalue()

    def _survey(self) -> None:
        sizes: Counter[str] = Counter()
        for path, status in entries(self._root, self.left_out.append):
            name = path.relative_to(self._root)
            if problem := self._why_unusable(path, status.st_mode):
                self.left_out.append(f"{name} is not sent: it is {problem}")
                continue
            self._paths.append(path)
            size = status.st_size if stat.S_ISREG(status.st_mode) else 0
            sizes[name.parts[0]] += size
            self.size += size
            if self.size > MAX_UPLOAD_BYTES:
                ((largest, _),) = sizes.most_common(1)
                raise _too_much(f"{MAX_UPLOAD_BYTES >> 20}M, much of it in {largest!r}")
            if len(self._paths) > MAX_FILES:
                raise _too_much(f"{MAX_FILES:,} files")

    def _why_unusable(self, path: Path, mode: int) -> str | None:
        if stat.S_ISLNK(mode):
            if _loops(path):
                return "a link that leads round in a loop"
            inside = Path(os.path.realpath(path)).is_relative_to(self._root)
            return None if inside else "a link that leaves the directory"
        return None if stat.S_ISREG(mode) or stat.S_ISDIR(mode) else "not a plain file"

    def _add(self, archive: tarfile.TarFile, path: Path) -> int:
        status = path.lstat()
        member = tarfile.TarInfo(str(_ARCHIVE_ROOT / path.relative_to(self._root)))
        member.mode, member.mtime = status.st_mode & 0o777, int(status.st_mtime)
        if stat.S_ISREG(status.st_mode):
            member.size = status.st_size
            with path.open("rb") as file:
                archive.addfile(member, file)
            return member.size
        if stat.S_ISLNK(status.st_mode):
            member.type = tarfile.SYMTYPE
            member.linkname = os.path.relpath(os.path.realpath(path), path.parent)
        else:
            member.type = tarfile.DIRTYPE
        archive.addfile(member)
        return 0


def _loops(link: Path) -> bool:
    try:
        link.stat()
    except OSError as error:
        return error.errno == errno.ELOOP
    return False


def _too_much(limit: str) -> OptionError:
    problem = f"it is over the limit of {limit}; name what tasks do not need in .gitignore"
    return OptionError("send", problem)


def _unreadable(error: OSError) -> OptionError:
    return OptionError(
        "send", f"cannot read {error.filename or 'a file'} ({error.strerror or error})"
    )
