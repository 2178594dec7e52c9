"""Where persistent volumes keep their data."""

import contextlib
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from runrig.errors import StartupError
from runrig.resources import Kind, Resources
from runrig.resources.amounts import scalar_text


class VolumeError(Exception):
    """The text names the volume and the cause."""


class VolumeStorage(Protocol):
    """A change may block, is durable when it returns, and may be repeated after a crash."""

    def directory(self, volume: Kind) -> Path: ...

    def create(self, volume: Kind) -> None:
        """Data that is already there is kept."""

    def resize(self, volume: Kind, size: int) -> None:
        """To thousandths of a MB. Raises VolumeError if the data would not fit."""

    def erase(self, volume: Kind) -> None: ...


class Directories:
    """Plain directories, laid out as in Mesos. Their sizes are counted and not enforced."""

    def __init__(self, work_dir: Path) -> None:
        self._work_dir = work_dir

    def check_disks(self, resources: Resources) -> None:
        """DESTROY empties a MOUNT disk, so nothing else may live on one."""
        roots = {disk.source: self._root(disk).resolve() for disk in resources if disk.source}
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

    def directory(self, volume: Kind) -> Path:
        if _fills_its_disk(volume):
            return self._root(volume)
        role = str(volume.role).replace("/", " ")
        return self._root(volume) / "volumes" / "roles" / role / str(volume.volume_id)

    def create(self, volume: Kind) -> None:
        directory = self.directory(volume)
        with _explained("create", volume):
            missing = [path for path in (directory, *directory.parents) if not path.is_dir()]
            for path in reversed(missing):
                path.mkdir()
                path.chmod(0o700 if path == directory and not volume.shared else 0o755)
                _sync(path.parent)

    def resize(self, volume: Kind, size: int) -> None:
        if size >= volume.size:
            return
        with _explained("measure", volume):
            held = -(-_bytes_held(self.directory(volume)) * 1000 // 2**20)
        if held > size:
            raise VolumeError(
                f"Volume {volume.volume_id!r} holds {scalar_text(held)} MB, "
                f"so it cannot shrink to {scalar_text(size)} MB"
            )

    def erase(self, volume: Kind) -> None:
        directory = self.directory(volume)
        with _explained("erase", volume):
            if _fills_its_disk(volume):
                _empty(directory)
                _sync(directory)
            elif directory.exists():
                _empty(directory)
                directory.rmdir()
                _sync(directory.parent)

    def _root(self, disk: Kind) -> Path:
        place = (disk.source.mount or disk.source.path) if disk.source else None
        return self._work_dir / (place.root if place and place.root else "")


def _fills_its_disk(volume: Kind) -> bool:
    return bool(volume.source and volume.source.type == "MOUNT")


@contextlib.contextmanager
def _explained(verb: str, volume: Kind) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise VolumeError(f"Cannot {verb} volume {volume.volume_id!r}: {error}") from None
    except RecursionError:
        raise VolumeError(
            f"Cannot {verb} volume {volume.volume_id!r}: its directories are nested too deeply"
        ) from None


def _sync(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _bytes_held(directory: Path) -> int:
    """As `du` counts: blocks in use, each file once, and no link followed."""
    blocks, linked = 0, set()
    for _, directories, files, descriptor in os.fwalk(directory, onerror=_raise):
        for name in (*directories, *files):
            status = os.lstat(name, dir_fd=descriptor)
            if (status.st_dev, status.st_ino) not in linked:
                blocks += status.st_blocks
            if status.st_nlink > 1:
                linked.add((status.st_dev, status.st_ino))
    return blocks * 512


def _raise(error: OSError) -> None:
    raise error


def _empty(directory: Path) -> None:
    if os.geteuid():
        _make_writable(directory)
    for entry in directory.iterdir():
        if stat.S_ISDIR(entry.lstat().st_mode):
            shutil.rmtree(entry)
        else:
            entry.unlink()


def _make_writable(directory: Path) -> None:
    """Only root can empty a read-only directory."""
    if not os.access(directory, os.R_OK | os.W_OK | os.X_OK):
        directory.chmod(0o700)
    with os.scandir(directory) as scan:
        inner = [Path(entry) for entry in scan if entry.is_dir(follow_symlinks=False)]
    for path in inner:
        _make_writable(path)
