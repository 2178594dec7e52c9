"""Where persistent volumes keep their data."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from runrig._internal.agent.storage import trees
from runrig._internal.base import syncing
from runrig._internal.base.errors import StartupError
from runrig._internal.resources import ResourceKind, Resources
from runrig._internal.resources.amounts import scalar_text


class VolumeError(Exception):
    """The text names the volume and the cause."""


class VolumeRefused(VolumeError):
    """It is another user's, so trying again is of no use."""


class VolumeStorage(Protocol):
    """A change may block, is durable when it returns, and may be repeated after a crash."""

    def directory(self, volume: ResourceKind) -> Path: ...

    def create(self, volume: ResourceKind) -> None:
        """Data that is already there is kept."""

    def resize(self, volume: ResourceKind, size: int) -> None:
        """To thousandths of a MB. Raises VolumeError if the data would not fit."""

    def erase(self, volume: ResourceKind) -> None: ...


class Directories:
    """Plain directories, laid out as in Mesos. Their sizes are counted and not enforced."""

    def __init__(self, work_dir: Path) -> None:
        self._work_dir = work_dir

    def check_disks(self, resources: Resources) -> None:
        """DESTROY empties a MOUNT disk, so nothing else may live on one."""
        roots = {disk.source: self.root(disk).resolve() for disk in resources if disk.source}
        for source, root in roots.items():
            if source.type != "MOUNT":
                continue
            if not root.is_dir():
                raise StartupError(f"the MOUNT disk {root} in --resources is not a directory")
            others = [self._work_dir, *(path for key, path in roots.items() if key != source)]
            if inside := next((path for path in others if path.is_relative_to(root)), None):
                raise StartupError(
                    f"{inside} is on the MOUNT disk {root}, which destroying a volume empties; "
                    "make that a PATH disk in --resources"
                )

    def directory(self, volume: ResourceKind) -> Path:
        return self.root(volume) if fills_its_disk(volume) else self.place(volume, "roles")

    def place(self, volume: ResourceKind, layout: str) -> Path:
        role = str(volume.role).replace("/", " ")
        return self.root(volume) / "volumes" / layout / role / str(volume.volume_id)

    def create(self, volume: ResourceKind) -> None:
        with explained("create", volume):
            make_durably(self.directory(volume), mode_of(volume))

    def resize(self, volume: ResourceKind, size: int) -> None:
        if size < volume.size:
            check_fit(volume, self.directory(volume), size)

    def erase(self, volume: ResourceKind) -> None:
        directory = self.directory(volume)
        with explained("erase", volume):
            if not directory.exists() and not fills_its_disk(volume):
                return
            trees.empty(directory.resolve())
            if fills_its_disk(volume):
                syncing.sync(directory)
            else:
                trees.remove(directory)
                syncing.sync(directory.parent)

    def root(self, disk: ResourceKind) -> Path:
        place = (disk.source.mount or disk.source.path) if disk.source else None
        return self._work_dir / (place.root if place and place.root else "")


def fills_its_disk(volume: ResourceKind) -> bool:
    return bool(volume.source and volume.source.type == "MOUNT")


def bytes_of(thousandths_of_a_megabyte: int) -> int:
    return thousandths_of_a_megabyte * 2**20 // 1000


def mode_of(volume: ResourceKind) -> int:
    return 0o755 if volume.shared else 0o700


def make_durably(directory: Path, mode: int) -> None:
    missing = [path for path in (directory, *directory.parents) if not path.is_dir()]
    for path in reversed(missing):
        path.mkdir()
        path.chmod(mode if path == directory else 0o755)
        syncing.sync(path.parent)


def check_fit(volume: ResourceKind, directory: Path, size: int) -> None:
    with explained("measure", volume):
        held_bytes, problem = trees.measure(directory.resolve())
        if problem:
            raise problem
    if (held := -(-held_bytes * 1000 // 2**20)) > size:
        raise VolumeError(
            f"Volume {volume.volume_id!r} holds {scalar_text(held)} MB, "
            f"so it cannot shrink to {scalar_text(size)} MB"
        )


@contextlib.contextmanager
def explained(verb: str, volume: ResourceKind) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise VolumeError(f"Cannot {verb} volume {volume.volume_id!r}: {error}") from None
