"""Sandbox directories, and the links in them to volumes.

A task owns its sandbox, and the agent may be root. So the agent follows no link inside one.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from runrig.agent.users import Account
from runrig.agent.volumes import VolumeError, VolumeStorage
from runrig.resources import Kind
from runrig.server.files import Place

_IN_A_SANDBOX = re.compile(r"(/[^/]+/frameworks/[^/]+/executors/[^/]+/runs/[^/]+)(/.*)?", re.DOTALL)


class Sandboxes:
    def __init__(self, work_dir: Path, storage: VolumeStorage) -> None:
        self.root = work_dir / "slaves"
        self._storage = storage
        self._links: dict[str, dict[PurePosixPath, Path]] = {}

    def create(self, directory: str, account: Account | None) -> None:
        runs, name = os.path.split(directory)
        _make_way_to(runs)
        os.mkdir(directory, 0o750)
        for stream in ("stdout", "stderr"):
            path = f"{directory}/{stream}"
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o644))
            if account:
                os.chown(path, account.uid, account.gid)
        if account:
            os.chown(directory, account.uid, account.gid)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{runs}/latest")
        os.symlink(name, f"{runs}/latest")

    def link(self, sandbox: str, volumes: tuple[Kind, ...], account: Account | None) -> None:
        for volume in volumes:
            place, target = _place_of(volume), self._storage.directory(volume)
            if self._links.get(sandbox, {}).get(place) == target:
                continue
            try:
                self._hand_over(target, account)
                with _directory_in(sandbox, place.parent, account, create=True) as parent:
                    os.symlink(target, place.name, dir_fd=parent)
            except OSError as error:
                raise VolumeError(
                    f"Cannot link volume {volume.volume_id!r}, which is in {target}, "
                    f"to {str(place)!r} in the sandbox: {error.strerror}"
                ) from None
            self._links[sandbox] = self._links.get(sandbox, {}) | {place: target}

    def unlink(self, sandbox: str, keep: tuple[Kind, ...]) -> None:
        links, wanted = self._links.pop(sandbox, {}), set(map(_place_of, keep))
        for place in links.keys() - wanted:
            # The task may have moved the link, or put something of its own there.
            with contextlib.suppress(OSError), _directory_in(sandbox, place.parent) as parent:
                if os.readlink(place.name, dir_fd=parent) == str(links[place]):
                    os.unlink(place.name, dir_fd=parent)
        if kept := {place: target for place, target in links.items() if place in wanted}:
            self._links[sandbox] = kept

    def locate(self, path: str, agent_id: str) -> Place | None:
        """Mesos also serves a sandbox as /frameworks/F/executors/E/runs/latest."""
        if path.startswith("/frameworks/"):
            path = f"{self.root}/{agent_id}{path}"
        if not path.startswith(f"{self.root}/"):
            return None
        normal = os.path.normpath(path)
        if not (match := _IN_A_SANDBOX.fullmatch(normal.removeprefix(str(self.root)))):
            return None
        sandbox = Path(f"{self.root}{match[1]}")
        if sandbox.name == "latest" and os.path.islink(sandbox):
            sandbox = sandbox.with_name(os.readlink(sandbox))
        volumes = self._links.get(str(sandbox), {}).values()
        return Place(Path(f"{sandbox}{match[2] or ''}"), (sandbox, *volumes))

    def _hand_over(self, volume: Path, account: Account | None) -> None:
        """A shared volume stays with the user who is using it."""
        owner = volume.stat().st_uid
        uid, gid = (account.uid, account.gid) if account else (os.geteuid(), os.getegid())
        in_use = any(volume in links.values() for links in self._links.values())
        if owner != uid and os.geteuid() == 0 and not in_use:
            os.chown(volume, uid, gid)


def _make_way_to(directory: str) -> None:
    """Tasks of all users must be able to pass, whatever the agent's umask."""
    try:
        os.mkdir(directory)
    except FileExistsError:
        return
    except FileNotFoundError:
        _make_way_to(os.path.dirname(directory))
        os.mkdir(directory)
    os.chmod(directory, 0o755)


def _place_of(volume: Kind) -> PurePosixPath:
    assert volume.disk and volume.disk.volume
    return PurePosixPath(volume.disk.volume.container_path)


@contextlib.contextmanager
def _directory_in(
    sandbox: str, path: PurePosixPath, account: Account | None = None, create: bool = False
) -> Iterator[int]:
    flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    with contextlib.ExitStack() as opened:
        descriptor = os.open(sandbox, flags)
        opened.callback(os.close, descriptor)
        for name in path.parts:
            made = create and _make_directory(name, descriptor)
            descriptor = os.open(name, flags, dir_fd=descriptor)
            opened.callback(os.close, descriptor)
            if made and account:
                os.fchown(descriptor, account.uid, account.gid)
        yield descriptor


def _make_directory(name: str, parent: int) -> bool:
    try:
        os.mkdir(name, dir_fd=parent)
    except FileExistsError:
        return False
    return True
