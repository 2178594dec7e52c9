"""Where persistent volumes keep their data.

A volume is a plain directory, as in Mesos, whose size is only counted. With `--enforce_volume_size`
a new one is a file system of its own (`loop_image`), whose size the kernel enforces. On a MOUNT
disk it is the whole disk. Sizes are in thousandths of a MB, as resources are, unless their names
say bytes.
"""

import contextlib
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Protocol

from runrig._internal.agent.storage import trees
from runrig._internal.agent.storage.loop_image import PROGRAMS, SEARCH_PATH, LoopImage
from runrig._internal.base import syncing
from runrig._internal.base.errors import StartupError
from runrig._internal.base.logs import Logger
from runrig._internal.resources import ResourceKind, Resources
from runrig._internal.resources.amounts import scalar_text


class VolumeError(Exception):
    """A volume cannot be made, changed or used. The text names it and the cause."""


class VolumeRefused(VolumeError):
    """The volume is another user's, so trying again is of no use."""


class VolumeStorage(Protocol):
    """Keeps the data of persistent volumes.

    A change may block, is durable when it returns, and may be repeated after a crash.
    """

    def directory(self, volume: ResourceKind) -> Path: ...

    def create(self, volume: ResourceKind) -> None:
        """Make a volume. Data that is already there is kept."""

    def resize(self, volume: ResourceKind, size: int) -> None:
        """Change a volume's size. Raises VolumeError if its data would not fit."""

    def erase(self, volume: ResourceKind) -> None: ...


class DirectoryVolumes:
    """Plain directories, laid out as in Mesos. Their sizes are counted and not enforced."""

    def __init__(self, work_dir: Path) -> None:
        self._work_dir = work_dir

    def check_disks(self, resources: Resources) -> None:
        """Raise StartupError if anything else lives on a MOUNT disk, since DESTROY empties it."""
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
        return self.root(volume) if is_mount_disk(volume) else self.place(volume, "roles")

    def place(self, volume: ResourceKind, layout: str) -> Path:
        """Return the volume's path in a layout: `volumes/LAYOUT/ROLE/ID` on its disk."""
        role = str(volume.role).replace("/", " ")
        return self.root(volume) / "volumes" / layout / role / str(volume.volume_id)

    def create(self, volume: ResourceKind) -> None:
        with as_volume_error("create", volume):
            make_durably(self.directory(volume), mode_of(volume))

    def resize(self, volume: ResourceKind, size: int) -> None:
        if size < volume.size:
            check_fit(volume, self.directory(volume), size)

    def erase(self, volume: ResourceKind) -> None:
        directory = self.directory(volume)
        with as_volume_error("erase", volume):
            if not directory.exists() and not is_mount_disk(volume):
                return
            trees.empty(directory.resolve())
            if is_mount_disk(volume):
                syncing.sync(directory)
            else:
                trees.remove(directory)
                syncing.sync(directory.parent)

    def root(self, disk: ResourceKind) -> Path:
        """Return the top directory of a disk resource, which by default is the work directory."""
        place = (disk.source.mount or disk.source.path) if disk.source else None
        return self._work_dir / (place.root if place and place.root else "")


def is_mount_disk(volume: ResourceKind) -> bool:
    return bool(volume.source and volume.source.type == "MOUNT")


def bytes_of(thousandths_of_a_megabyte: int) -> int:
    """Return an amount of disk or mem in bytes."""
    return thousandths_of_a_megabyte * 2**20 // 1000


def mode_of(volume: ResourceKind) -> int:
    return 0o755 if volume.shared else 0o700


def make_durably(directory: Path, mode: int) -> None:
    """Make a directory and its missing parents, so that they survive a loss of power."""
    missing = [path for path in (directory, *directory.parents) if not path.is_dir()]
    for path in reversed(missing):
        path.mkdir()
        path.chmod(mode if path == directory else 0o755)
        syncing.sync(path.parent)


def check_fit(volume: ResourceKind, directory: Path, size: int) -> None:
    """Raise VolumeError if the volume's data is larger than `size`."""
    with as_volume_error("measure", volume):
        held_bytes, problem = trees.measure(directory.resolve())
        if problem:
            raise problem
    if (held := -(-held_bytes * 1000 // 2**20)) > size:
        raise VolumeError(
            f"Volume {volume.volume_id!r} holds {scalar_text(held)} MB, "
            f"so it cannot shrink to {scalar_text(size)} MB"
        )


@contextlib.contextmanager
def as_volume_error(verb: str, volume: ResourceKind) -> Iterator[None]:
    """Turn an OSError into a VolumeError that says what could not be done to which volume."""
    try:
        yield
    except OSError as error:
        raise VolumeError(f"Cannot {verb} volume {volume.volume_id!r}: {error}") from None


SMALLEST_MEGABYTES = 8  # Below this, ext4 has no journal.
_LAYOUT = "images"
_BLOCK_BYTES = 4096

_log = Logger(__name__)


class PersistentVolumes(DirectoryVolumes):
    """Volumes of both kinds: plain directories, and loop images.

    `enforce` decides the kind of a new volume. An existing one keeps its kind.
    """

    def __init__(self, work_dir: Path, enforce: bool) -> None:
        super().__init__(work_dir)
        self._enforce = enforce
        if enforce:
            _check_machine()

    def directory(self, volume: ResourceKind) -> Path:
        image = self._image(volume)
        return image.data if image else super().directory(volume)

    def create(self, volume: ResourceKind) -> None:
        with as_volume_error("create", volume):
            if image := self._image(volume):
                self._restore(image, volume)
            elif self._enforce and not is_mount_disk(volume) and not self._is_plain(volume):
                size, home = _image_size(volume, volume.size), self.place(volume, _LAYOUT)
                make_durably(home, 0o755)
                LoopImage(home).create(size, mode_of(volume))
            else:
                super().create(volume)

    def resize(self, volume: ResourceKind, size: int) -> None:
        if (image := self._image(volume)) is None:
            super().resize(volume, size)
            return
        with as_volume_error("resize", volume):
            image.mount()
            if size < volume.size:
                check_fit(volume, image.data, size)
            image.resize(_image_size(volume, size))

    def erase(self, volume: ResourceKind) -> None:
        if not is_mount_disk(volume):
            with as_volume_error("erase", volume):
                LoopImage(self.place(volume, _LAYOUT)).erase()
        super().erase(volume)

    def mount_all(self, total: Resources, in_use: Collection[ResourceKind]) -> None:
        """Mount every image at the agent's start, undoing any resize that was never committed."""
        known = [kind for kind in total if kind.volume_id]
        self.unmount_all(total, known)
        busy = {self.place(volume, _LAYOUT) for volume in in_use}
        for volume in known:
            try:
                if (image := self._image(volume)) and self.place(volume, _LAYOUT) in busy:
                    image.mount()  # Its task may turn out to have ended in a reboot.
                elif image:
                    self._restore(image, volume)
            except (OSError, VolumeError) as error:
                _log.error(
                    "Cannot restore volume {volume_id!r}: {}", error, volume_id=volume.volume_id
                )

    def unmount_all(self, total: Resources, keep: Collection[ResourceKind]) -> None:
        kept = {self.place(volume, _LAYOUT) for volume in keep}
        roots = {self.root(kind) for kind in total if not is_mount_disk(kind)}
        for home in {home for root in roots for home in root.glob(f"volumes/{_LAYOUT}/*/*")} - kept:
            try:
                LoopImage(home).unmount()
            except OSError as error:
                _log.error("Cannot unmount the volume in {}: {}", home, error)

    def _image(self, volume: ResourceKind) -> LoopImage | None:
        """Return the volume's image, if it has one.

        On a MOUNT disk that path is the user's data.
        """
        image = LoopImage(self.place(volume, _LAYOUT))
        return image if not is_mount_disk(volume) and image.exists() else None

    def _is_plain(self, volume: ResourceKind) -> bool:
        if found := super().directory(volume).exists():
            _log.warning(
                "The size of volume {volume_id!r} is not enforced: its data is a directory",
                volume_id=volume.volume_id,
            )
        return found

    def _restore(self, image: LoopImage, volume: ResourceKind) -> None:
        """Mount an image, and give it the size that the volume has on record."""
        image.mount()
        if image.size != (size := _image_size(volume, volume.size)):
            image.resize(size)


def _image_size(volume: ResourceKind, thousandths: int) -> int:
    """Return the bytes of an image for a volume of this size. Raises VolumeError if too small."""
    if thousandths < SMALLEST_MEGABYTES * 1000:
        raise VolumeError(
            f"Volume {volume.volume_id!r} needs at least {SMALLEST_MEGABYTES} MB, "
            "because this agent gives it a file system of its own"
        )
    return bytes_of(thousandths) // _BLOCK_BYTES * _BLOCK_BYTES


def _check_machine() -> None:
    if os.geteuid() != 0 or not os.access("/dev/loop-control", os.W_OK):
        raise StartupError("--enforce_volume_size needs root, and loop devices")
    for program in PROGRAMS:
        if not shutil.which(program, path=SEARCH_PATH):
            raise StartupError(f"--enforce_volume_size needs the program {program}")
