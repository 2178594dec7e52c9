"""Telling a job's output from its scratch, in the sandbox of a task that has ended."""

import contextlib
import functools
import os
import stat
from collections.abc import Callable
from pathlib import Path

from runrig._internal.agent.isolators.job_output.tmpdir_links import link_path_for
from runrig._internal.agent.storage import trees
from runrig._internal.base import syncing
from runrig._internal.jobs import job_layout

RelativePath = tuple[str, ...]  # The names from the sandbox to something in it.

_PLACES_NAME = os.path.basename(job_layout.PLACES)
_MAX_SYNCED_ONE_BY_ONE = 200  # Beyond that it is quicker to sync the whole disk.
_MAX_LINKS = 40  # As in the kernel.


class SandboxContents:
    """What one sandbox holds. Output is the logs, the results, and all that their links lead to.

    `kept` names the output, and `inner_sandbox` is where a task in an image sees its sandbox. This
    blocks, and raises OSError if the sandbox cannot be listed, or InterruptedError once
    `keep_going` has said no.
    """

    def __init__(self, sandbox: str, inner_sandbox: str, keep_going: Callable[[], bool]) -> None:
        self.sandbox = sandbox
        self.names = _names_in(sandbox, keep_going)
        self.kept: trees.KeepTree = dict.fromkeys(job_layout.OUTPUT)
        self.kept_bytes = 0
        self._inner_sandbox = inner_sandbox
        self._keep_going = keep_going
        self._links: list[RelativePath] = []
        self._runrig_names: set[str] = set()
        if job_layout.METADATA in self.names:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                self._runrig_names = _names_in(f"{sandbox}/{job_layout.METADATA}", keep_going)
        if self.has_places:
            self.kept[job_layout.METADATA] = {_PLACES_NAME: None}
        lengths = [self._count_log(name) for name in job_layout.LOGS]
        self.log_bytes = None if None in lengths else sum(filter(None, lengths))  # None: unknown.
        self.result_files = self._count((job_layout.RESULTS,))
        self._has_links = bool(self._links)
        while self._links and keep_going():
            self._follow(self._links.pop())
        if not keep_going():
            raise InterruptedError

    @property
    def has_places(self) -> bool:
        """Whether the task has recorded output that is in its user's own files."""
        return _PLACES_NAME in self._runrig_names

    @property
    def has_output(self) -> bool:
        """Whether there is any output. A log that has gone counts, so that readers find out."""
        return self.log_bytes != 0 or self.result_files != 0 or self.has_places

    @property
    def has_scratch(self) -> bool:
        """Whether there may be scratch outside TMPDIR and the inputs. Output may link to it."""
        others = self.names.difference(
            job_layout.OUTPUT, job_layout.TRANSIENT, (job_layout.METADATA,)
        )
        return bool(others) or any(name != _PLACES_NAME for name in self._runrig_names)

    def sync_results(self) -> None:
        """Flush the results to the disk, with what their links lead to, and their parents."""
        top, entries = Path(self.sandbox), self.result_files
        if entries is None or entries > _MAX_SYNCED_ONE_BY_ONE or self._has_links:
            trees.sync_file_system(top)
            return
        trees.sync_tree(top / job_layout.RESULTS)
        for directory in (top, top.parent, top.parent.parent):
            syncing.sync(directory)

    def remove_transient(self) -> None:
        """Remove TMPDIR and the inputs, but for what links in the output lead to."""
        for name in job_layout.TRANSIENT:
            if name not in self.kept:
                trees.remove(Path(self.sandbox, name), self._keep_going)
            elif spared := self.kept[name]:
                others: trees.KeepTree = dict.fromkeys(self.names)
                trees.empty(Path(self.sandbox), self._keep_going, others | {name: spared})

    def remove_scratch(self) -> None:
        trees.empty(Path(self.sandbox), self._keep_going, self.kept)

    @functools.cached_property
    def _aliases(self) -> tuple[str, ...]:
        """The paths by which the task may have known its sandbox.

        `WORK_DIR/jobs` may be a link to another disk, and a task's `pwd` then has that path.
        """
        sandbox = self.sandbox
        return sandbox, os.path.realpath(sandbox), self._inner_sandbox, link_path_for(sandbox)

    def _path(self, parts: RelativePath) -> str:
        return "/".join((self.sandbox, *parts))

    def _count_log(self, name: str) -> int | None:
        """Add a log to `kept_bytes`, and return its length with what was lost. None if unknown."""
        with contextlib.suppress(OSError):
            if stat.S_ISREG((status := os.lstat(self._path((name,)))).st_mode):
                self.kept_bytes += trees.stored_bytes(status)
                return status.st_size + self._lost_bytes(name)
        self._count((name,))
        return None

    def _lost_bytes(self, log: str) -> int:
        mark = job_layout.LOST % log
        return (
            os.lstat(self._path((mark,))).st_size
            if os.path.basename(mark) in self._runrig_names
            else 0
        )

    def _count(self, parts: RelativePath) -> int | None:
        """Add a path to `kept_bytes`. Return how many entries it has, if that can be told."""
        try:
            status = os.lstat(path := self._path(parts))
            if stat.S_ISDIR(status.st_mode) and _is_empty(path):
                return 0
        except FileNotFoundError:
            return 0
        except OSError:
            return None
        if stat.S_ISDIR(status.st_mode):
            summary = trees.summarize(Path(path), self._keep_going)
            self.kept_bytes += summary.size
            self._links += [(*parts, *link) for link in summary.links]
            return None if summary.problem else summary.entries
        self.kept_bytes += trees.stored_bytes(status)
        if stat.S_ISLNK(status.st_mode):
            self._links.append(parts)
        return None

    def _follow(self, link: RelativePath) -> None:
        """Resolve a link as the kernel would, and keep its target and all on the way there."""
        here, pending, followed = link[:-1], [link[-1]], 0
        while pending:
            if (name := pending.pop()) in ("", "."):
                continue
            if name == "..":
                if not here:
                    return
                self._keep(here, whole=False)
                here = here[:-1]
                continue
            try:
                target = os.readlink(self._path((*here, name)))
            except (FileNotFoundError, NotADirectoryError):
                return
            except OSError:  # It is no link.
                here = (*here, name)
                continue
            self._keep((*here, name), whole=True)
            if target.startswith("/"):
                tops = (top for top in self._aliases if f"{target}/".startswith(f"{top}/"))
                if (top := next(tops, None)) is None:
                    return
                here, target = (), target[len(top) :]
            if (followed := followed + 1) > _MAX_LINKS:
                return
            pending += reversed(target.split("/"))
        everything = [(name,) for name in self.names.difference(job_layout.TRANSIENT)]
        targets = [here] if here else everything  # A link to the sandbox itself keeps all of it.
        for parts in targets:
            if self._keep(parts, whole=True):
                self._count(parts)

    def _keep(self, parts: RelativePath, whole: bool) -> bool:
        """Add a path to `kept`. Return False if all of it was kept already."""
        level = self.kept
        for name in parts[:-1]:
            if (inner := level.setdefault(name, {})) is None:
                return False
            level = inner
        if level.setdefault(parts[-1], {}) is None:
            return False
        if whole:
            level[parts[-1]] = None
        return True


def _is_empty(directory: str) -> bool:
    with os.scandir(directory) as scan:
        return next(scan, None) is None


def _names_in(directory: str, keep_going: Callable[[], bool]) -> set[str]:
    """List a directory. A link raises NotADirectoryError."""
    names = set()
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        with os.scandir(descriptor) as scan:
            for entry in scan:
                if not keep_going():
                    raise InterruptedError
                names.add(entry.name)
    finally:
        os.close(descriptor)
    return names
