"""Persistent volumes whose size the kernel enforces, beside those that are plain directories."""

import os
import shutil
from collections.abc import Collection
from pathlib import Path

from runrig._internal.agent.storage.images import PROGRAMS, SEARCH_PATH, Image
from runrig._internal.agent.storage.volumes import (
    Directories,
    VolumeError,
    bytes_of,
    check_fit,
    explained,
    fills_its_disk,
    make_durably,
    mode_of,
)
from runrig._internal.base.errors import StartupError
from runrig._internal.base.logs import Logger
from runrig._internal.resources import ResourceKind, Resources

SMALLEST_MEGABYTES = 8  # Below this, ext4 has no journal.
_LAYOUT = "images"
_BLOCK_BYTES = 4096

_log = Logger(__name__)


class Volumes(Directories):
    """`enforce` decides the kind of a new volume. An existing one keeps its kind."""

    def __init__(self, work_dir: Path, enforce: bool) -> None:
        super().__init__(work_dir)
        self._enforce = enforce
        if enforce:
            _check_machine()

    def directory(self, volume: ResourceKind) -> Path:
        image = self._image(volume)
        return image.data if image else super().directory(volume)

    def create(self, volume: ResourceKind) -> None:
        with explained("create", volume):
            if image := self._image(volume):
                self._restore(image, volume)
            elif self._enforce and not fills_its_disk(volume) and not self._is_plain(volume):
                size, home = _image_size(volume, volume.size), self.place(volume, _LAYOUT)
                make_durably(home, 0o755)
                Image(home).create(size, mode_of(volume))
            else:
                super().create(volume)

    def resize(self, volume: ResourceKind, size: int) -> None:
        if (image := self._image(volume)) is None:
            super().resize(volume, size)
            return
        with explained("resize", volume):
            image.mount()
            if size < volume.size:
                check_fit(volume, image.data, size)
            image.resize(_image_size(volume, size))

    def erase(self, volume: ResourceKind) -> None:
        if not fills_its_disk(volume):
            with explained("erase", volume):
                Image(self.place(volume, _LAYOUT)).erase()
        super().erase(volume)

    def mount_all(self, total: Resources, in_use: Collection[ResourceKind]) -> None:
        """At the start. It undoes a resize that a crash kept from being committed."""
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
        roots = {self.root(kind) for kind in total if not fills_its_disk(kind)}
        for home in {home for root in roots for home in root.glob(f"volumes/{_LAYOUT}/*/*")} - kept:
            try:
                Image(home).unmount()
            except OSError as error:
                _log.error("Cannot unmount the volume in {}: {}", home, error)

    def _image(self, volume: ResourceKind) -> Image | None:
        """On a MOUNT disk, whatever has that path is the volume's own data."""
        image = Image(self.place(volume, _LAYOUT))
        return image if not fills_its_disk(volume) and image.exists() else None

    def _is_plain(self, volume: ResourceKind) -> bool:
        if found := super().directory(volume).exists():
            _log.warning(
                "The size of volume {volume_id!r} is not enforced: its data is a directory",
                volume_id=volume.volume_id,
            )
        return found

    def _restore(self, image: Image, volume: ResourceKind) -> None:
        image.mount()
        if image.size != (size := _image_size(volume, volume.size)):
            image.resize(size)


def _image_size(volume: ResourceKind, thousandths: int) -> int:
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
