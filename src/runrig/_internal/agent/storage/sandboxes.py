"""Sandbox directories: making, finding and removing them, and their links to volumes.

Beneath the work directory a sandbox is one of these, and nested ones are in its `containers/`:

    slaves/AGENT/frameworks/F/executors/E/runs/CONTAINER   an executor's, as in Mesos
    jobs/KEY/TASK_ID                                       that of a job's task
    containers/NAME                                        a standalone container's

A task of the queue that has no `JobInfo`, as from an earlier release, has the first layout. Those
are called legacy job sandboxes here.

A task owns its sandbox, and the agent may be root. So the agent follows no link inside one.
"""

import contextlib
import itertools
import os
import re
import stat
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

from runrig._internal.agent.host.users import Account
from runrig._internal.agent.storage import trees
from runrig._internal.agent.storage.volume_owners import VolumeOwners
from runrig._internal.agent.storage.volumes import VolumeError, VolumeStorage
from runrig._internal.auth.local_users import name_of
from runrig._internal.jobs import job_layout
from runrig._internal.jobs.ids import JOB_KEY, QUEUE_FRAMEWORK
from runrig._internal.resources import ResourceKind
from runrig._internal.server.api.files import FileLocation

# Beneath the work directory: a sandbox that lies in no other, and a path in it.
_IN_A_SANDBOX = re.compile(
    r"(/slaves/[^/]+/frameworks/[^/]+/executors/[^/]+/runs/[^/]+|/containers/[^/]+"
    rf"|/{job_layout.ROOT}/{JOB_KEY.pattern}/[^/]+)(/.*)?",
    re.DOTALL,
)
# A task of the queue's without `JobInfo` is laid out as any framework's.
_LEGACY_JOB_SANDBOX = re.compile(
    rf"/[^/]+/frameworks/{QUEUE_FRAMEWORK.pattern}/executors/[^/]+/runs/[^/]+"
)
_QUEUE_TASK_PATH = re.compile(
    rf"/frameworks/({QUEUE_FRAMEWORK.pattern})/executors/([^/]+)(/runs/[^/]+)(/.*)?", re.DOTALL
)
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_RUNS_LEVELS = ("executors", None, "runs", None)  # Beneath a framework's directory. None: any name.

FindSandbox = Callable[
    [str, str], str | None
]  # From a framework's and an executor's id to a sandbox.


class Sandboxes:
    """All the sandboxes in a work directory, and which volumes are linked into each."""

    def __init__(self, work_dir: Path, storage: VolumeStorage) -> None:
        self.root = work_dir / "slaves"
        self.jobs_root = work_dir / job_layout.ROOT
        self.volume_owners = VolumeOwners(work_dir, storage)
        self._work_dir = str(work_dir)
        self._storage = storage
        self._links: dict[str, dict[PurePosixPath, Path]] = {}

    @property
    def disk(self) -> Path:
        """A directory on the file system that holds the sandboxes of executors."""
        return self.root if self.root.is_dir() else self.root.parent

    @property
    def jobs_disk(self) -> Path:
        """A directory on the file system that holds the sandboxes of jobs."""
        return self.jobs_root if self.jobs_root.is_dir() else self.jobs_root.parent

    def is_job_sandbox(self, sandbox: str) -> bool:
        """Whether this is the sandbox of a job's task, in either layout."""
        if os.path.dirname(os.path.dirname(sandbox)) == str(self.jobs_root):
            return True
        return bool(_LEGACY_JOB_SANDBOX.fullmatch(sandbox.removeprefix(str(self.root))))

    def create(self, directory: str, account: Account | None) -> None:
        """Make the sandbox of an executor, a job's task or a standalone container."""
        runs, name = os.path.split(directory)
        _make_parents(runs)
        parent = os.open(runs, os.O_PATH)
        try:
            if runs.startswith(f"{self.jobs_root}/"):
                _make_job_sandbox(name, parent, account)
                return
            _make_sandbox(name, parent, account, is_private=self.is_job_sandbox(directory))
            if runs.startswith(f"{self._work_dir}/slaves/"):
                _replace_link("latest", name, parent)
        finally:
            os.close(parent)

    def create_nested(
        self, parent_directory: str, name: str, account: Account | None, task_id: str | None
    ) -> None:
        """Make `containers/NAME`, and for a task the link `tasks/TASK_ID` to it."""
        with self.opened(f"{parent_directory}/containers", create=True) as parent:
            _make_sandbox(name, parent, account)
        if task_id:
            with self.opened(f"{parent_directory}/tasks", create=True) as tasks:
                _replace_link(task_id, f"../containers/{name}", tasks)

    def make_directory(self, sandbox: str, relative: str, account: Account | None) -> None:
        with self.opened(f"{sandbox}/{relative}", account, create=True):
            pass

    def remove(self, sandbox: str, keep_going: Callable[[], bool] = lambda: True) -> None:
        """Remove as much of a sandbox as can be, and then raise the first failure. This blocks."""
        outer, name = os.path.split(sandbox)
        with contextlib.suppress(FileNotFoundError), self.opened(outer) as parent:
            pinned = f"/proc/self/fd/{parent}"
            try:
                trees.remove(Path(pinned, name), keep_going)
            except OSError as error:
                where = str(error.filename).replace(pinned, outer, 1)
                raise OSError(error.errno, error.strerror, where) from None

    def remove_empty_parents(self, sandbox: str) -> None:
        """Remove the directories that led only to a removed sandbox. Never while `create` runs."""
        runs, name = os.path.split(sandbox)
        if self._split(runs) or not runs.startswith(f"{self.root}/"):
            return
        with contextlib.suppress(OSError):
            if os.readlink(f"{runs}/latest") == name:
                os.unlink(f"{runs}/latest")
        with contextlib.suppress(OSError):
            while runs != str(self.root):
                os.rmdir(runs)
                runs = os.path.dirname(runs)

    def frameworks(self) -> Iterator[os.DirEntry[str]]:
        """Yield each framework's directory under each agent id. This blocks."""
        return _directories_at(str(self.root), (None, "frameworks", None))

    def executor_sandboxes(self) -> Iterator[os.DirEntry[str]]:
        """Yield the sandboxes of all frameworks but the queue, under any agent id. This blocks."""
        for framework in self.frameworks():
            if not QUEUE_FRAMEWORK.fullmatch(framework.name):
                yield from _directories_at(framework.path, _RUNS_LEVELS)

    def job_sandboxes(self) -> Iterator[os.DirEntry[str]]:
        """Yield the sandboxes in `jobs_root`. This blocks."""
        return _directories_at(str(self.jobs_root), (None, None))

    def legacy_job_sandboxes(self) -> Iterator[os.DirEntry[str]]:
        """Yield the queue's sandboxes that are laid out as a framework's. This blocks."""
        for framework in self.frameworks():
            if QUEUE_FRAMEWORK.fullmatch(framework.name):
                yield from _directories_at(framework.path, _RUNS_LEVELS)

    def opened(
        self, directory: str, account: Account | None = None, create: bool = False
    ) -> contextlib.AbstractContextManager[int]:
        """Open a directory in a sandbox, through no link that a task could have made."""
        outermost, rest = self._split(directory) or (directory, "")
        return _directory_in(outermost, PurePosixPath(rest.lstrip("/")), account, create)

    def adopt(self, sandbox: str, volumes: tuple[ResourceKind, ...]) -> None:
        """Take note of the links of a container that has outlived the last agent."""
        if volumes:
            self._links[sandbox] = {_container_path(v): self._storage.directory(v) for v in volumes}

    def link(
        self, sandbox: str, volumes: tuple[ResourceKind, ...], user: str, account: Account | None
    ) -> None:
        """Link volumes into a sandbox, and give them to its user. Raises VolumeError.

        One with an absolute container path gets no link: an isolator mounts it.
        """
        if not volumes:
            return
        owners, is_job = self.volume_owners, self.is_job_sandbox(sandbox)
        admitted = [v for v in volumes if owners.admit(v, user, account, is_job=is_job)]
        for volume in volumes:
            place, target = _container_path(volume), self._storage.directory(volume)
            if self._links.get(sandbox, {}).get(place) == target:
                continue
            try:
                owners.claim(volume, user, is_job=is_job)
                # A shared volume stays with the user who is using it.
                is_in_use = any(target in links.values() for links in self._links.values())
                if volume in admitted and not is_in_use:
                    owners.hand_over(volume, account)
                if not place.is_absolute():
                    with self.opened(f"{sandbox}/{place.parent}", account, create=True) as parent:
                        os.symlink(target, place.name, dir_fd=parent)
            except OSError as error:
                raise VolumeError(
                    f"Cannot link volume {volume.volume_id!r}, which is in {target}, "
                    f"to {str(place)!r} in the sandbox: {error.strerror}"
                ) from None
            self._links[sandbox] = self._links.get(sandbox, {}) | {place: target}

    def unlink(self, sandbox: str, keep: tuple[ResourceKind, ...]) -> None:
        """Remove the sandbox's links to all volumes but those in `keep`."""
        links, wanted = self._links.pop(sandbox, {}), set(map(_container_path, keep))
        for place in links.keys() - wanted:
            # The task may have moved the link, or put something of its own there.
            with contextlib.suppress(OSError), self.opened(f"{sandbox}/{place.parent}") as parent:
                if os.readlink(place.name, dir_fd=parent) == str(links[place]):
                    os.unlink(place.name, dir_fd=parent)
        if kept := {place: target for place, target in links.items() if place in wanted}:
            self._links[sandbox] = kept

    def locate(
        self, path: str, agent_id: str, listed: FindSandbox = lambda *_: None
    ) -> FileLocation | None:
        """Return the real place of a path in the files API, or None if it is in no sandbox.

        A sandbox is also served as /frameworks/F/executors/E/runs/latest, as in Mesos, and a job's
        as /jobs/KEY/TASK_ID.
        """
        if match := _QUEUE_TASK_PATH.fullmatch(os.path.normpath(path)):
            framework_id, task_id, run, rest = match.groups("")
            known = listed(framework_id, task_id) if run == "/runs/latest" else None
            relative = f"frameworks/{framework_id}/executors/{task_id}{run}"
            path = (known or self._under_any_id(relative, agent_id)) + rest
        elif path.startswith("/frameworks/"):
            path = f"{self.root}/{agent_id}{path}"
        elif path.startswith(f"/{job_layout.ROOT}/") and not self._split(path):
            path = self._work_dir + path
        if not (parts := self._split(os.path.normpath(path))):
            return None
        sandbox = Path(parts[0])
        if sandbox.name == "latest" and os.path.islink(sandbox):
            sandbox = sandbox.with_name(os.readlink(sandbox))
        volumes = [
            volume
            for holder, links in list(self._links.items())
            if f"{holder}/".startswith(f"{sandbox}/")
            for volume in links.values()
        ]
        return FileLocation(Path(f"{sandbox}{parts[1]}"), (sandbox, *volumes))

    def _under_any_id(self, relative: str, agent_id: str) -> str:
        """Return the path under the first agent id that has it, trying the present one first."""
        former = (agent.path for agent in _directories_at(str(self.root), (None,)))
        places = (
            f"{top}/{relative}" for top in itertools.chain([f"{self.root}/{agent_id}"], former)
        )
        return next(filter(os.path.isdir, places), f"{self.root}/{agent_id}/{relative}")

    def _split(self, path: str) -> tuple[str, str] | None:
        """Split a path into the outermost sandbox that holds it, and the rest."""
        if not path.startswith(f"{self._work_dir}/"):
            return None
        match = _IN_A_SANDBOX.fullmatch(path, len(self._work_dir))
        return (self._work_dir + match[1], match[2] or "") if match else None


def make_private(sandbox: str) -> None:
    """Take all rights to a job's sandbox from the group and others.

    No task can put a link in its place, since the directory above is the agent's.
    """
    if (mode := stat.S_IMODE(os.stat(sandbox).st_mode)) & 0o077:
        os.chmod(sandbox, mode & ~0o077)


def _make_job_sandbox(name: str, parent: int, account: Account | None) -> None:
    """Make the sandbox of a job's task, moving aside any that has its name.

    A queue that was restored from a backup can give a task's id out again.
    """
    try:
        _make_sandbox(name, parent, account, job_layout.TEMPORARY, is_private=True)
    except FileExistsError:
        names = (f"{name}~{number}" for number in itertools.count(1))
        unused = next(one for one in names if not os.access(one, os.F_OK, dir_fd=parent))
        os.rename(name, unused, src_dir_fd=parent, dst_dir_fd=parent)
        _make_sandbox(name, parent, account, job_layout.TEMPORARY, is_private=True)


def _make_sandbox(
    name: str, parent: int, account: Account | None, temporary: str = "", is_private: bool = False
) -> None:
    """Make a sandbox with empty logs, and with a directory `temporary` if that is named.

    As in Mesos, all but private ones admit the group.
    """
    os.mkdir(name, 0o700 if is_private else 0o750, dir_fd=parent)
    sandbox = os.open(name, _DIRECTORY, dir_fd=parent)
    try:
        for stream in job_layout.LOGS:
            file = os.open(
                stream, os.O_CREAT | os.O_EXCL, 0o600 if is_private else 0o644, dir_fd=sandbox
            )
            try:
                if account:
                    os.fchown(file, account.uid, account.gid)
            finally:
                os.close(file)
        if temporary:
            os.mkdir(temporary, 0o700, dir_fd=sandbox)
            if account:
                os.chown(temporary, account.uid, account.gid, dir_fd=sandbox, follow_symlinks=False)
        if account:
            os.fchown(sandbox, account.uid, account.gid)
    finally:
        os.close(sandbox)


def _replace_link(name: str, target: str, parent: int) -> None:
    try:
        os.symlink(target, name, dir_fd=parent)
    except FileExistsError:
        os.unlink(name, dir_fd=parent)
        os.symlink(target, name, dir_fd=parent)


def _directories_at(top: str, levels: tuple[str | None, ...]) -> Iterator[os.DirEntry[str]]:
    """Yield the directories `len(levels)` beneath `top`. Each level is a name, or None for any."""
    with contextlib.suppress(OSError), os.scandir(top) as scan:
        for entry in scan:
            if levels[0] in (None, entry.name) and entry.is_dir(follow_symlinks=False):
                yield from _directories_at(entry.path, levels[1:]) if levels[1:] else (entry,)


def _make_parents(directory: str) -> None:
    """Make a directory and its parents, which all users may pass, whatever the agent's umask."""
    try:
        os.mkdir(directory)
    except FileExistsError:
        return
    except FileNotFoundError:
        _make_parents(os.path.dirname(directory))
        os.mkdir(directory)
    os.chmod(directory, 0o755)


def _container_path(volume: ResourceKind) -> PurePosixPath:
    assert volume.disk and volume.disk.volume
    return PurePosixPath(volume.disk.volume.container_path)


@contextlib.contextmanager
def _directory_in(
    sandbox: str, path: PurePosixPath, account: Account | None = None, create: bool = False
) -> Iterator[int]:
    """Open a directory beneath a sandbox name by name, refusing links."""
    with contextlib.ExitStack() as opened:
        descriptor = os.open(sandbox, os.O_RDONLY | os.O_DIRECTORY)
        opened.callback(os.close, descriptor)
        for name in path.parts:
            made = create and _make_directory(name, descriptor)
            descriptor = os.open(name, _DIRECTORY, dir_fd=descriptor)
            opened.callback(os.close, descriptor)
            if made:
                os.fchmod(descriptor, 0o755)
            if made and account:
                os.fchown(descriptor, account.uid, account.gid)
        yield descriptor


def _make_directory(name: str, parent: int) -> bool:
    try:
        os.mkdir(name, dir_fd=parent)
    except FileExistsError:
        return False
    return True


_OWNER_ATTRIBUTE = "user.runrig.user"


def record_owner(sandbox: str, user: str) -> None:
    """Record a sandbox's user on its directory, which outlasts the agent's memory of it.

    It is for an agent that does not switch users, where the directory's owner does not tell.
    """
    with contextlib.suppress(OSError):
        os.setxattr(sandbox, _OWNER_ATTRIBUTE, user.encode())


def sandbox_owner(sandbox: Path) -> str:
    """Return the name of a sandbox's user. Raises OSError if the sandbox is gone."""
    with contextlib.suppress(OSError):
        return os.getxattr(sandbox, _OWNER_ATTRIBUTE).decode(errors="replace")
    return name_of(sandbox.stat().st_uid)
