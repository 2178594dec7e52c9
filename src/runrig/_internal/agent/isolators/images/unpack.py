"""The program that applies one layer to those beneath it, as OCI's layer.md says.

Its arguments are the archive, the directory, the most bytes to write, and the lower layers'
directories, topmost first. It prints how many bytes it wrote. The directory may hold earlier
layers already. It ends up with what overlayfs needs on top of the lower ones: whatever is new or
changed, and a whiteout for each name that is gone. No directory is made opaque, since overlayfs
ignores that for the root, and the mark differs with and without root.

The kernel follows no link here. Links are resolved within the image, so no entry can lead out.
"""

import contextlib
import errno
import os
import posixpath
import shutil
import stat
import sys
import tarfile
from collections.abc import Iterator
from typing import IO, Literal, NamedTuple

from runrig._internal.agent.isolators.images import archive, attributes, overlay
from runrig._internal.agent.isolators.images.attributes import Attributes
from runrig._internal.agent.isolators.images.overlay import ImageEntry

TOO_LARGE, MACHINE_FAULT = 3, 4  # Exit statuses.

_BLOCK = 4096  # What the least entry is counted as, so that empty files are bounded too.
_MAX_DEPTH = 200
_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
_AUFS_PREFIX = ".wh..wh."  # Its bookkeeping, which has the originals of some hard links.
_DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.EPERM, errno.EACCES)


class _BadEntry(Exception):
    """An entry cannot be applied. The text follows its name in a sentence."""


class _Place(NamedTuple):
    """A path in the image that leads through no link."""

    path: str  # Relative to the directory being filled, which is the current one.
    lower: ImageEntry | None  # What the lower layers have there, whether or not this one hides it.
    parent: "_Place | None"

    def child(self, name: str) -> "_Place":
        return _Place(f"{self.path}/{name}", overlay.child(self.lower, name), self)

    def upper(self) -> os.stat_result | None:
        """Return what the directory being filled has there."""
        try:
            return os.lstat(self.path)
        except FileNotFoundError:
            return None

    def visible(self) -> ImageEntry | None:
        """Return what the image has there so far, in any layer."""
        if status := self.upper():
            return None if overlay.is_whiteout(status) else ImageEntry((self.path,), status)
        return self.lower


class _Layer:
    """Applies one archive to the current directory."""

    def __init__(self, blob: str, max_bytes: int, lower: tuple[str, ...]) -> None:
        self.size = 0
        self._blob, self._max_bytes = blob, max_bytes
        self._root = _Place(".", overlay.root_of(lower), None)
        self._own: set[str] = set()  # What this layer adds, with the directories above it.
        self._stated: set[str] = set()  # Those of them that have an entry.
        self._devices: set[str] = set()
        self._directories: dict[str, Attributes] = {}  # Given last, since filling changes them.
        self._all_names: set[str] | None = None  # Of its entries, once it has looked ahead.
        self._last: tuple[list[str], _Place] | None = None  # Most entries share the last's parent.

    def apply(self) -> None:
        for entry, content in archive.entries(self._blob):
            self._count(entry.size)
            with _exit_on_bad_entry(entry.name):
                if not (parts := _parts(entry.name)):
                    continue
                if not _is_whiteout(parts):
                    self._add(parts, entry, content)
                elif self._all_names is None:
                    self._apply_whiteout(parts)
        for name in os.listdir():
            if name.startswith(_AUFS_PREFIX):
                self._remove(f"./{name}")
        for path, given in self._directories.items():
            with _exit_on_bad_entry(path):
                attributes.apply(path, given)

    def _count(self, size: int) -> None:
        """Add an entry to the layer's size, and exit if that passes the limit."""
        self.size += max(size, _BLOCK)
        if self.size > self._max_bytes:
            sys.exit(TOO_LARGE)

    # Whiteouts

    def _apply_whiteout(self, parts: list[str]) -> None:
        if (directory := self._find(parts[:-1], "whiteout")) is None:
            return
        if parts[-1] == _OPAQUE:
            self._hide_within(directory)
        else:
            self._hide(directory.child(parts[-1].removeprefix(_WHITEOUT)))

    def _look_ahead(self) -> None:
        """Apply all whiteouts now, since they decide whether a link is still there to follow.

        This reads the archive a second time, which few layers need.
        """
        names, whiteouts, size = set(), [], 0
        for entry, _ in archive.entries(self._blob):
            if (size := size + max(entry.size, _BLOCK)) > self._max_bytes:
                sys.exit(TOO_LARGE)
            with _exit_on_bad_entry(entry.name):
                names.add("/".join([".", *(parts := _parts(entry.name))]))
                if parts and _is_whiteout(parts):
                    whiteouts.append(parts)
        self._all_names = names
        for parts in sorted(whiteouts, key=len):
            self._apply_whiteout(parts)

    def _hide(self, place: _Place) -> None:
        """Take away what earlier layers have there, and leave what this one has."""
        if not (node := place.visible()):
            return
        if place.path not in self._own:
            self._delete(place)
        elif node.is_directory:
            self._hide_within(place)
            if place.path not in self._stated:
                self._directories[place.path] = attributes.NEW_DIRECTORY

    def _hide_within(self, directory: _Place) -> None:
        here = os.listdir(directory.path) if directory.upper() else ()
        for name in overlay.names_in(directory.lower).union(here):
            self._hide(directory.child(name))

    def _delete(self, place: _Place) -> None:
        self._clear(place)
        if place.lower:
            os.mknod(place.path, stat.S_IFCHR)

    # Other entries

    def _add(self, parts: list[str], entry: tarfile.TarInfo, content: IO[bytes] | None) -> None:
        """Apply an entry that is no whiteout."""
        if not (self._last and self._last[0] == parts[:-1]):
            directory = self._find(parts[:-1], "entry")
            assert directory
            self._last = parts[:-1], directory
        place = self._last[1].child(parts[-1])
        if entry.isdir():
            self._make_directory(place)
            self._directories[place.path] = attributes.of_entry(entry)
        elif entry.islnk():
            self._link(place, entry.linkname)
        elif entry.ischr() or entry.isblk():  # runc makes the devices that a container may have.
            self._delete(place)
            self._devices.add(place.path)
        else:
            self._clear(place)
            if content:
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                with open(os.open(place.path, flags, 0o600), "wb") as file:
                    shutil.copyfileobj(content, file, 2**20)
            elif entry.issym():
                os.symlink(entry.linkname, place.path)
            else:
                os.mkfifo(place.path)
            attributes.apply(place.path, attributes.of_entry(entry))
        self._stated.add(place.path)
        above: _Place | None = place
        while above and above.path not in self._own:
            self._own.add(above.path)
            above = above.parent

    def _link(self, place: _Place, target: str) -> None:
        """Make a hard link. An original in a lower layer is first copied into this one."""
        *parents, name = _parts(target) or ["."]
        directory = self._find(parents, "original")
        original = directory.child(name) if directory else None
        node = original.visible() if original else None
        if original and not node and original.path in self._devices:
            self._delete(place)
            return
        if not (original and node) or node.is_directory:
            raise _BadEntry(f"is a hard link to {target[:200]!r}, which is no file in the image")
        if original.path.startswith(f"{place.path}/"):
            raise _BadEntry("is a hard link to a file that it replaces")
        if not original.upper():  # A link to the lower file would alter other images.
            self._count(node.status.st_size)
            self._clear(original)
            if stat.S_ISFIFO(node.status.st_mode):
                os.mkfifo(original.path)
            else:
                shutil.copyfile(node.places[0], original.path, follow_symlinks=False)
            attributes.apply(original.path, attributes.of_file(node.places[0]))
        if original.path != place.path:
            self._clear(place)
            os.link(original.path, place.path, follow_symlinks=False)

    # Paths

    def _find(
        self, names: list[str], purpose: Literal["entry", "whiteout", "original"]
    ) -> _Place | None:
        """Return the directory with this path, following links. Only for an entry is one made."""
        place, pending, links = self._root, names[::-1], 0
        while pending:
            if (name := pending.pop()) in ("", "."):
                continue
            if name == "..":
                place = place.parent or place
                continue
            inner = place.child(name)
            node = inner.visible()
            if node and stat.S_ISLNK(node.status.st_mode):
                if self._all_names is None and (
                    purpose == "whiteout" or inner.path not in self._own
                ):
                    self._look_ahead()
                    return self._find(names, purpose)
                if purpose == "whiteout" and inner.path in (self._all_names or ()):
                    return None  # It is about the directory that is, or was, in the link's place.
                if (links := links + 1) > overlay.MAX_LINKS:
                    raise _BadEntry("leads through a loop of links")
                target = os.readlink(node.places[0])
                if inner.path in self._own and self._aims_at_the_host(place, target):
                    raise _BadEntry(f"leads through {name[:200]!r}, a link out of the image")
                pending += target.split("/")[::-1]
                place = self._root if target.startswith("/") else place
                continue
            if not (node and node.is_directory):
                if purpose != "entry":
                    return None
                if node and inner.path in self._own:
                    raise _BadEntry(f"leads through {name[:200]!r}, which is a file")
                self._count(0)
                self._make_directory(inner)
            place = inner
        return place

    def _aims_at_the_host(self, directory: _Place, target: str) -> bool:
        """Whether a link there climbs above the root, or has an absolute target that is missing."""
        if not target.startswith("/"):
            return f"{posixpath.normpath(f'{directory.path}/{target}')}/".startswith("../")
        lower = self._root.lower.places if self._root.lower else ()
        return not overlay.resolve((".", *lower), target)[1]

    def _make_directory(self, place: _Place) -> None:
        """Make a directory in this layer. One that is there keeps its content and attributes."""
        if place.path in self._directories or not place.parent:
            return
        if place.path.count("/") > _MAX_DEPTH:
            raise _BadEntry(f"is more than {_MAX_DEPTH} directories deep")
        self._make_directory(place.parent)
        if (node := place.visible()) and node.is_directory:
            self._directories[place.path] = attributes.of_file(node.places[0])
            if not place.upper():
                os.mkdir(place.path)
            return
        self._clear(place)
        os.mkdir(place.path)
        self._directories[place.path] = attributes.NEW_DIRECTORY
        for name in overlay.names_in(place.lower):  # Or overlayfs would show them again.
            os.mknod(f"{place.path}/{name}", stat.S_IFCHR)

    def _clear(self, place: _Place) -> None:
        """Remove what this layer has there, and make sure that its parent exists."""
        assert place.parent
        self._make_directory(place.parent)
        if place.upper():
            self._remove(place.path)
        elif not place.lower:
            return
        self._last = None

    def _remove(self, path: str) -> None:
        if stat.S_ISDIR(os.lstat(path).st_mode):
            for name in os.listdir(path):
                self._remove(f"{path}/{name}")
            os.rmdir(path)
        else:
            os.unlink(path)
        self._own.discard(path)
        self._stated.discard(path)
        self._directories.pop(path, None)


def _parts(path: str) -> list[str]:
    """Split an entry's name. A leading slash stands for the image's root."""
    parts = [part for part in posixpath.normpath(path.lstrip("/")).split("/") if part != "."]
    if ".." in parts:
        raise _BadEntry("leads outside the image")
    if len(parts) > _MAX_DEPTH:
        raise _BadEntry(f"is more than {_MAX_DEPTH} directories deep")
    return parts


def _is_whiteout(parts: list[str]) -> bool:
    if parts[-1] in (".wh.", ".wh..", ".wh..."):
        raise _BadEntry("is a whiteout that names no file")
    is_aufs = parts[0].startswith(_AUFS_PREFIX) and parts[-1] != _OPAQUE
    return parts[-1].startswith(_WHITEOUT) and not is_aufs


@contextlib.contextmanager
def _exit_on_bad_entry(name: str) -> Iterator[None]:
    try:
        yield
    except _BadEntry as refusal:
        sys.exit(f"its entry {name[:200]!r} {refusal}")
    except OverflowError:
        sys.exit(f"its entry {name[:200]!r} has a number that is out of range")
    except OSError as error:
        if error.errno in (None, *_DISK_ERRNOS):
            raise
        sys.exit(f"its entry {name[:200]!r} cannot be made: {error.strerror}")


def main(blob: str, directory: str, max_bytes: str, *lower: str) -> None:
    os.umask(0o022)
    try:
        os.chdir(directory)
        (layer := _Layer(blob, int(max_bytes), lower)).apply()
    except archive.DAMAGE:
        sys.exit("it is not a sound tar archive")
    except archive.LacksZstd:
        print("it is compressed with zstd, which is not installed on the agent", file=sys.stderr)
        sys.exit(MACHINE_FAULT)
    except OSError as error:
        print(error, file=sys.stderr)
        sys.exit(MACHINE_FAULT if error.errno else 1)
    print(layer.size)
