"""The archive that `send` uploads: a directory, less what git would ignore."""

import gzip
import io
import os
import re
import stat
import tarfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from runrig.jobs._client.options import OptionError

MAX_BYTES = 256 * 2**20
MAX_FILES = 100_000
_ARCHIVE_ROOT = Path("work")


class _Rules(NamedTuple):
    directory: Path
    patterns: GitIgnoreSpec


class Snapshot:
    """Raises OptionError if the directory cannot be read, or is too large."""

    def __init__(self, directory: str) -> None:
        self._root = Path(os.path.realpath(directory))
        self._paths: list[Path] = []
        self.size = 0
        self.left_out: list[str] = []  # What a task could not use, with the reason.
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
        for path, status in _kept(self._root, _inherited_rules(self._root)):
            name = path.relative_to(self._root)
            if problem := self._why_unusable(path, status.st_mode):
                self.left_out.append(f"{name} is not sent: it is {problem}")
                continue
            self._paths.append(path)
            size = status.st_size if stat.S_ISREG(status.st_mode) else 0
            sizes[name.parts[0]] += size
            self.size += size
            if self.size > MAX_BYTES:
                ((largest, _),) = sizes.most_common(1)
                raise _too_much(f"{MAX_BYTES >> 20}M, much of it in {largest!r}")
            if len(self._paths) > MAX_FILES:
                raise _too_much(f"{MAX_FILES:,} files")

    def _why_unusable(self, path: Path, mode: int) -> str | None:
        if stat.S_ISLNK(mode):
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


def _kept(root: Path, inherited: list[_Rules]) -> Iterator[tuple[Path, os.stat_result]]:
    """A directory comes before what it holds."""
    pending = [(root, inherited)]
    while pending:
        directory, rules = pending.pop()
        paths = sorted(directory.iterdir())
        rules = [*rules, *_rules_in(directory)]
        for path in paths:
            status = path.lstat()
            is_directory = stat.S_ISDIR(status.st_mode)
            if path.name != ".git" and not _is_ignored(path, is_directory, rules):
                yield path, status
                if is_directory:
                    pending.append((path, rules))


def _inherited_rules(root: Path) -> list[_Rules]:
    """Those above `root` in its repository, unless they name `root`, which was asked for."""
    rules: list[_Rules] = []
    for directory in (root, *root.parents):
        if directory != root:
            rules[:0] = _rules_in(directory)
        if os.path.exists(directory / ".git"):
            return [] if _is_ignored(root, True, rules) else rules
    return []


def _rules_in(directory: Path) -> list[_Rules]:
    file = directory / ".gitignore"
    if not file.is_file():
        return []
    lines = file.read_text("utf-8-sig", "surrogateescape").split("\n")
    try:
        return [_Rules(directory, GitIgnoreSpec.from_lines(lines))]
    except (ValueError, re.error) as error:
        raise OptionError("send", f"{file} has a line that is not a pattern: {error}") from None


def _is_ignored(path: Path, is_directory: bool, rules: list[_Rules]) -> bool:
    for directory, patterns in reversed(rules):
        name = f"{path.relative_to(directory)}{'/' if is_directory else ''}"
        if (verdict := patterns.check_file(name).include) is not None:
            return verdict
    return False


def _too_much(limit: str) -> OptionError:
    problem = f"it is over the limit of {limit}; name what tasks do not need in .gitignore"
    return OptionError("send", problem)


def _unreadable(error: OSError) -> OptionError:
    return OptionError(
        "send", f"cannot read {error.filename or 'a file'} ({error.strerror or error})"
    )
