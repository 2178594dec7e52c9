"""The program that unpacks one layer into a directory for overlayfs.

Its arguments are the archive, the directory and the most bytes to write. It prints how many it
wrote. It follows no link, so no entry can lead it out of the directory.
"""

import contextlib
import ctypes
import os
import shutil
import stat
import subprocess
import sys
import tarfile
import zlib
from collections.abc import Iterator

TOO_LARGE = 3  # An exit status.

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_BLOCK = 4096  # What the least entry is counted as, so that empty files are bounded too.
_DEEPEST = 200
_XATTR = "SCHILY.xattr."
_OPEN_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class _Refused(Exception):
    pass


class _Layer:
    def __init__(self, directory: str) -> None:
        self._root = os.open(directory, _OPEN_DIRECTORY)
        self._is_root = os.geteuid() == 0

    def add(self, archive: tarfile.TarFile, entry: tarfile.TarInfo) -> None:
        *parents, name = _parts(entry.name) or ["."]
        with self._opened(parents) as parent:
            if name == ".wh..wh..opq":
                space = "trusted" if self._is_root else "user"
                os.setxattr(parent, f"{space}.overlay.opaque", b"y")
            elif name.startswith(".wh."):
                _white_out(name.removeprefix(".wh."), parent)
            elif name != "." and not (entry.ischr() or entry.isblk()):  # runc makes the devices.
                self._create(archive, entry, name, parent)

    def _create(
        self, archive: tarfile.TarFile, entry: tarfile.TarInfo, name: str, parent: int
    ) -> None:
        is_there = _make_room(name, parent, keep_directory=entry.isdir())
        if entry.islnk():
            *way, original = _parts(entry.linkname) or ["."]
            with self._opened(way) as source:
                os.link(original, name, src_dir_fd=source, dst_dir_fd=parent, follow_symlinks=False)
            return
        if entry.issym():
            os.symlink(entry.linkname, name, dir_fd=parent)
        elif entry.isfifo():
            os.mkfifo(name, dir_fd=parent)
        elif entry.isdir():
            if not is_there:
                os.mkdir(name, dir_fd=parent)
        elif content := archive.extractfile(entry):
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with open(os.open(name, flags, 0o600, dir_fd=parent), "wb") as file:
                shutil.copyfileobj(content, file, 2**20)
        self._set_attributes(entry, f"/proc/self/fd/{parent}/{name}")

    def _set_attributes(self, entry: tarfile.TarInfo, path: str) -> None:
        if self._is_root:
            os.chown(path, entry.uid, entry.gid, follow_symlinks=False)
        if not entry.issym():
            own = 0 if self._is_root else 0o700 if entry.isdir() else 0o600
            os.chmod(path, stat.S_IMODE(entry.mode) | own)
            capabilities = entry.pax_headers.get(f"{_XATTR}security.capability")
            if capabilities and self._is_root:
                os.setxattr(path, "security.capability", os.fsencode(capabilities))
        os.utime(path, (entry.mtime, entry.mtime), follow_symlinks=False)

    @contextlib.contextmanager
    def _opened(self, names: list[str]) -> Iterator[int]:
        descriptor = os.dup(self._root)
        try:
            for name in names:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, dir_fd=descriptor)
                try:
                    inner = os.open(name, _OPEN_DIRECTORY, dir_fd=descriptor)
                except NotADirectoryError:
                    raise _Refused(f"leads through {name!r}, which is a link or a file") from None
                os.close(descriptor)
                descriptor = inner
            yield descriptor
        finally:
            os.close(descriptor)


def _parts(path: str) -> list[str]:
    """A leading slash stands for the image's root."""
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if ".." in parts or ".wh..." in parts:
        raise _Refused("leads outside the image")
    if len(parts) > _DEEPEST:
        raise _Refused(f"is more than {_DEEPEST} directories deep")
    return parts


def _white_out(name: str, parent: int) -> None:
    with contextlib.suppress(FileExistsError):  # It hides only what lower layers have.
        os.mknod(name, stat.S_IFCHR, 0, dir_fd=parent)


def _make_room(name: str, parent: int, keep_directory: bool) -> bool:
    """Say whether a directory was kept."""
    try:
        is_directory = stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode)
    except FileNotFoundError:
        return False
    if not is_directory:
        os.unlink(name, dir_fd=parent)
    elif not keep_directory:
        shutil.rmtree(name, dir_fd=parent)
    return is_directory and keep_directory


@contextlib.contextmanager
def _reading(blob: str) -> Iterator[tarfile.TarFile]:
    with open(blob, "rb", 0) as file:
        if os.pread(file.fileno(), 4, 0) != _ZSTD_MAGIC:
            yield tarfile.open(fileobj=file, mode="r:*")  # noqa: SIM115
            return
        if not shutil.which("zstd"):
            raise _Refused("it is compressed with zstd, which is not installed on the agent")
        with subprocess.Popen(["zstd", "-dcq"], stdin=file, stdout=subprocess.PIPE) as zstd:
            yield tarfile.open(fileobj=zstd.stdout, mode="r|")  # noqa: SIM115


def _unpack(blob: str, directory: str, most: int) -> int:
    layer, size = _Layer(directory), 0
    with _reading(blob) as archive:
        for entry in archive:
            size += max(entry.size, _BLOCK)
            if size > most:
                sys.exit(TOO_LARGE)
            try:
                layer.add(archive, entry)
            except _Refused as refusal:
                raise _Refused(f"its entry {entry.name[:200]!r} {refusal}") from None
    return size


def main(blob: str, directory: str, most: str) -> None:
    os.umask(0o022)
    try:
        size = _unpack(blob, directory, int(most))
    except _Refused as refusal:
        sys.exit(str(refusal))
    except (tarfile.TarError, zlib.error, EOFError, OverflowError, ValueError):
        sys.exit("it is not a sound tar archive")
    except OSError as error:
        sys.exit(str(error))
    ctypes.CDLL(None).syncfs(os.open(directory, os.O_RDONLY))  # A power cut must leave no half.
    print(size)


if __name__ == "__main__":
    main(*sys.argv[1:])
