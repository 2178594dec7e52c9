"""The archive that `send` uploads: a directory, less what git would ignore.

In a repository, git itself lists the files, so that all of its rules hold. Elsewhere the directory
is walked, and `.gitignore` files are applied here.
"""

import errno
import gzip
import io
import os
import re
import stat
import subprocess
import tarfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from runrig._internal.base.text_files import read_user_text
from runrig._internal.jobs.client.specs import OptionError, Warn
from runrig._internal.jobs.constants import MAX_UPLOAD_BYTES, UPLOAD_ROOT

MAX_FILES = 100_000
_ARCHIVE_ROOT = Path(UPLOAD_ROOT)


# A repository's own config must not make us run a program, or fetch.
_GIT = "git --no-pager -c core.fsmonitor= -c core.hooksPath=/dev/null -c protocol.allow=never"
_LIST = ("ls-files", "-z", "--cached", "--others", "--exclude-standard")
# These would make git look at some other repository than the one that holds the directory.
_REDIRECTING = {"GIT_DIR", "GIT_WORK_TREE", "GIT_COMMON_DIR", "GIT_INDEX_FILE"}
_REDIRECTING |= {"GIT_OBJECT_DIRECTORY", "GIT_CEILING_DIRECTORIES"}
_SETTINGS = {"GIT_OPTIONAL_LOCKS": "0", "GIT_DISCOVERY_ACROSS_FILESYSTEM": "1"}

_File = tuple[Path, os.stat_result]


class DirectoryArchive:
    """The files of a directory that are to be sent, listed at once and packed on demand.

    Raises OptionError if the directory cannot be read, or is too large.
    """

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
        """Return a .tar.gz, the same for the same files. `advance` gets each file's size."""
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
        """List the files, and check them against the limits."""
        sizes: Counter[str] = Counter()
        for path, status in _files_to_send(self._root, self.left_out.append):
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
        """Return what this file is, if a task could make no use of it."""
        if stat.S_ISLNK(mode):
            if _loops(path):
                return "a link that leads round in a loop"
            inside = Path(os.path.realpath(path)).is_relative_to(self._root)
            return None if inside else "a link that leaves the directory"
        return None if stat.S_ISREG(mode) or stat.S_ISDIR(mode) else "not a plain file"

    def _add(self, archive: tarfile.TarFile, path: Path) -> int:
        """Add one entry with no owner, and with any link made relative. Return its size."""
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
    """Return whether a symbolic link leads round in a loop."""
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


class _Rules(NamedTuple):
    """The patterns of one .gitignore, and the directory that they are relative to."""

    directory: Path
    patterns: GitIgnoreSpec


def _files_to_send(root: Path, warn: Warn) -> Iterator[_File]:
    """Yield what is sent of `root`, each directory before what it holds.

    `root` must have no link in its path.
    """
    holds_something = bool(set(os.listdir(root)) - {".git"})
    if not any(map(_is_repository, (root, *root.parents))):
        return _walked(root, warn)
    names = _git(root, warn, *_LIST) or _listed_though_ignored(root, warn)
    if holds_something and not names:
        raise OptionError("send", f"git lists no file in {root}, so nothing would be sent")
    return _listed(root, names, warn)


def _is_repository(directory: Path) -> bool:
    """Return whether this is the top of a repository.

    In a worktree or a submodule, `.git` is a file.
    """
    marker = directory / ".git"
    if os.path.isdir(marker) and os.access(marker, os.X_OK):
        return os.path.lexists(marker / "objects")
    return os.path.lexists(marker)


def _listed(top: Path, names: bytes, warn: Warn) -> Iterator[_File]:
    """Yield the files that git has listed, and their directories.

    Git names a submodule or a nested repository but not what is in it, so each is asked in turn.
    """
    directories = {top}
    for name in sorted(set(names.split(b"\0")) - {b""}):
        path = top
        for part in os.fsdecode(name).rstrip("/").split("/"):
            if path not in directories:  # A file or a link has taken a tracked directory's place.
                break
            if (path := path / part) in directories:
                continue
            try:
                status = path.lstat()
            except FileNotFoundError:  # It is tracked, but deleted.
                break
            is_whole_name = path == top / os.fsdecode(name)
            if stat.S_ISDIR(status.st_mode):
                directories.add(path)
                yield path, status
                if is_whole_name and _is_repository(path):
                    yield from _listed(path, _git(path, warn, *_LIST), warn)
            elif is_whole_name:
                yield path, status


def _listed_though_ignored(root: Path, warn: Warn) -> bytes:
    """Return git's listing of an ignored directory that was asked for by name.

    It is listed as a work tree of its own. That lifts the rules of the directories above it, but
    not its own, the user's or info/exclude.
    """
    if _is_repository(root) or not _git(root, warn, "check-ignore", ".", also_fine=1):
        return b""
    warn(f"git ignores {root}, which is sent only because it was asked for by name")
    repository = os.fsdecode(_git(root, warn, "rev-parse", "--absolute-git-dir")[:-1])
    return _git(root, warn, f"--git-dir={repository}", "--work-tree=.", *_LIST)


def _git(directory: Path, warn: Warn, *arguments: str, also_fine: int = 0) -> bytes:
    """Run git in a directory, and return its output. The exit code `also_fine` is no error."""
    variables = {name: value for name, value in os.environ.items() if name not in _REDIRECTING}
    unknown = f"cannot tell what git ignores in {directory}"
    try:
        done = subprocess.run(
            [*_GIT.split(), "-C", directory, *arguments],
            env=variables | _SETTINGS,
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
    except OSError as error:
        raise OptionError("send", f"{unknown}: cannot run git ({error.strerror})") from None
    said = " ".join(done.stderr.decode(errors="replace").split())
    if done.returncode not in (0, also_fine):
        raise OptionError("send", f"{unknown}: {said or f'git exited with {done.returncode}'}")
    if said:
        warn(f"git: {said}")
    return done.stdout


def _walked(root: Path, warn: Warn) -> Iterator[_File]:
    """Yield the files of a directory outside any repository, less what .gitignore files name."""
    pending = [(root, list[_Rules]())]
    while pending:
        directory, rules = pending.pop()
        if _is_repository(directory):
            found = _listed(directory, _git(directory, warn, *_LIST), warn)
            yield from (entry for entry in found if not _is_ignored(entry, rules))
            continue
        paths = sorted(directory.iterdir())
        rules = [*rules, *_rules_in(directory)]
        for path in paths:
            entry = path, path.lstat()
            if path.name != ".git" and not _is_ignored(entry, rules):
                yield entry
                if stat.S_ISDIR(entry[1].st_mode):
                    pending.append((path, rules))


def _rules_in(directory: Path) -> list[_Rules]:
    file = directory / ".gitignore"
    if not file.is_file():
        return []
    lines = read_user_text(file, errors="surrogateescape").split("\n")
    try:
        return [_Rules(directory, GitIgnoreSpec.from_lines(lines))]
    except (ValueError, re.error) as error:
        raise OptionError("send", f"{file} has a line that is not a pattern: {error}") from None


def _is_ignored(entry: _File, rules: list[_Rules]) -> bool:
    """Return whether the rules ignore a file. The deepest .gitignore that matches it decides."""
    path, status = entry
    for directory, patterns in reversed(rules):
        name = f"{path.relative_to(directory)}{'/' if stat.S_ISDIR(status.st_mode) else ''}"
        if (is_ignored := patterns.check_file(name).include) is not None:
            return is_ignored
    return False
