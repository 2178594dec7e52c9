"""A private directory for each container that needs more than a cgroup.

All that must be undone after a container is recorded there, so a restarted agent finds it.
"""

import asyncio
import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from runrig._internal.agent.isolators.interface import Isolator, Launch, OnLimitation, Waiting
from runrig._internal.agent.storage import trees
from runrig._internal.base.logs import Logger
from runrig._internal.supervisor.linux import kernel

_MAX_NAME_BYTES = 120
_MOUNT_POINTS = ("net", "ipc", "shm")
_log = Logger(__name__)


def file_name(container_id: str) -> str:
    """Return a container's id as the name of a file, hashed if it is too long for one."""
    if len(os.fsencode(container_id)) <= _MAX_NAME_BYTES:
        return container_id
    return hashlib.sha256(os.fsencode(container_id)).hexdigest()


def write_atomically(path: Path, content: bytes) -> None:
    """Replace a file atomically, so that a crash of the agent leaves the old content or the new."""
    draft = path.with_name(f"{path.name}.new")
    draft.write_bytes(content)
    draft.replace(path)


class Workspaces(Isolator):
    """Makes each container's workspace when it is first needed, and removes it at the end."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._made: set[str] = set()
        if root.is_dir():
            self._made.update(os.listdir(root))

    def of(self, launch: Launch) -> Path:
        """Return a container's workspace, making it if need be."""
        path = self.root / file_name(launch.id)
        if path.name not in self._made:
            self.root.mkdir(0o700, exist_ok=True)
            path.mkdir(exist_ok=True)
            self._made.add(path.name)
        return path

    def find(self, launch: Launch, name: str) -> Path | None:
        """Return a file in a container's workspace, if it exists.

        A plain task costs no system call.
        """
        if (directory := file_name(launch.id)) not in self._made:
            return None
        path = self.root / directory / name
        return path if os.path.lexists(path) else None

    def every(self, name: str) -> Iterator[Path]:
        """Yield the file of this name from each workspace that has one."""
        paths = (self.root / directory / name for directory in list(self._made))
        return filter(os.path.lexists, paths)

    def abandoned(self, running: Mapping[str, Launch]) -> list[Path]:
        """Return the workspaces of the containers that no longer run."""
        return [self.root / name for name in self._made - set(map(file_name, running))]

    def disown(self) -> None:
        """Remove them all, and undo nothing that they record, since it is another agent's."""
        while self._made:
            trees.remove(self.root / self._made.pop())

    async def recover(self, running: Mapping[str, Launch], report: OnLimitation) -> None:
        for path in self.abandoned(running):
            self._made.remove(path.name)
            await asyncio.to_thread(_remove, path)

    def destroy(self, launch: Launch) -> Waiting:
        if (name := file_name(launch.id)) not in self._made:
            return None
        self._made.remove(name)
        return asyncio.to_thread(_remove, self.root / name)


def _remove(workspace: Path) -> None:
    for name in _MOUNT_POINTS:
        kernel.detach(str(workspace / name))
    try:
        trees.remove(workspace)
    except OSError as error:
        _log.error(
            "Cannot remove the workspace of container {container_id}: {}",
            error,
            container_id=workspace.name,
        )
