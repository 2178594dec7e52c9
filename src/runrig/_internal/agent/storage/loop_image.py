"""An ext4 file system in a file, mounted through a loop device.

Resizing ext4 in place is safe through a crash only when the kernel grows it while it is mounted.
Otherwise the data is copied to a new image, and one rename decides which of the two counts.
"""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from runrig._internal.agent.storage import trees
from runrig._internal.base import syncing

PROGRAMS = ("mkfs.ext4", "resize2fs", "mount", "umount", "losetup", "findmnt", "cp", "sync")
SEARCH_PATH = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
_CAP_SYS_RESOURCE = 24


class LoopImage:
    """One image. `home` holds its file and its mount point. Methods block, and raise OSError."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._file, self._mount_point = home / "image", home / "mount"
        self._draft, self._draft_mount_point = home / "draft", home / "draft-mount"
        # Not the mount point itself, so that nothing can be written here while it is unmounted.
        self.data = self._mount_point / "data"

    def exists(self) -> bool:
        return os.path.exists(self._file)

    @property
    def size(self) -> int:
        return self._file.stat().st_size

    def create(self, size: int, mode: int) -> None:
        with self._drafting(size) as data:
            data.mkdir()
            data.chmod(mode)

    def mount(self) -> None:
        """Mount it if it is not mounted, and discard any draft that a crash has left."""
        self._discard_draft()
        if not _is_mounted(self._mount_point):
            _mount(self._file, self._mount_point)

    def unmount(self) -> None:
        self._discard_draft()
        _unmount(self._mount_point)

    def resize(self, size: int) -> None:
        """Change its size, in bytes. Nothing may be writing to it."""
        self.mount()
        if size >= self.size and _may_grow_in_place():
            self._grow_in_place(size)
            return
        with self._drafting(size) as data:
            _run("cp", "--archive", "--no-target-directory", self.data, data)

    def erase(self) -> None:
        self.unmount()
        if self._home.exists():
            trees.remove(self._home)
            syncing.sync(self._home.parent)

    def _grow_in_place(self, size: int) -> None:
        device = _run("findmnt", "--noheadings", "--output=SOURCE", self._mount_point).strip()
        before = self.size
        self._check_free_space(size - before)
        try:
            _allocate(self._file, size)
        except OSError:
            os.truncate(self._file, before)
            raise
        _run("losetup", "--set-capacity", device)
        _run("resize2fs", device)

    @contextlib.contextmanager
    def _drafting(self, size: int) -> Iterator[Path]:
        """Yield where the data goes in a new image, which then takes this one's place."""
        self._discard_draft()
        self._check_free_space(size)
        try:
            self._draft.touch(0o600)
            os.truncate(self._draft, size)
            _run("mkfs.ext4", "-q", "-F", "-m0", "-b4096", "-Elazy_itable_init=0", self._draft)
            _allocate(self._draft, size)  # Only now, as mkfs frees a file's blocks.
            _mount(self._draft, self._draft_mount_point)
            yield self._draft_mount_point / self.data.name
            _run("sync", "--file-system", self._draft_mount_point)
            _unmount(self._draft_mount_point)
            syncing.sync(self._draft)
            _unmount(self._mount_point)  # First, so that a replaced image is never found mounted.
            self._draft.replace(self._file)
            syncing.sync(self._home)
        finally:
            self._discard_draft()
            if self.exists():
                self.mount()

    def _check_free_space(self, size: int) -> None:
        """Raise OSError unless the disk has that much free. Allocating to see could fill it."""
        if size > (free := shutil.disk_usage(self._home).free):
            raise OSError(f"that needs {size >> 20} MB on the disk, which has {free >> 20} MB free")

    def _discard_draft(self) -> None:
        _unmount(self._draft_mount_point)
        self._draft.unlink(missing_ok=True)


def _may_grow_in_place() -> bool:
    """Whether the agent has CAP_SYS_RESOURCE, which growing a mounted ext4 needs."""
    capabilities = Path("/proc/self/status").read_bytes().partition(b"CapEff:")[2].split()[0]
    return bool(int(capabilities, 16) >> _CAP_SYS_RESOURCE & 1)


def _allocate(file: Path, size: int) -> None:
    """Give a file all its blocks, so that no write to the volume fails because the disk is full."""
    with file.open("r+b") as opened:
        os.posix_fallocate(opened.fileno(), 0, size)
        os.fsync(opened.fileno())


def _is_mounted(point: Path) -> bool:
    return point.exists() and trees.is_mount_point(point)


def _mount(file: Path, point: Path) -> None:
    """Mount an image through a loop device, which is freed with the mount."""
    point.mkdir(0o700, exist_ok=True)
    _run("mount", "--types=ext4", "--options=loop,nosuid,nodev", file, point)


def _unmount(point: Path) -> None:
    while _is_mounted(point):
        _run("umount", "--lazy", point)  # Someone may be reading a file.
    with contextlib.suppress(FileNotFoundError):
        point.rmdir()


def _run(*argv: str | Path) -> str:
    done = subprocess.run(
        argv,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        env={"PATH": SEARCH_PATH},
        encoding="utf-8",
        errors="replace",
        check=False,
    )
    if done.returncode:
        cause = done.stderr.strip().partition("\n")[0]
        raise OSError(f"{argv[0]} failed: {cause}")
    return done.stdout
