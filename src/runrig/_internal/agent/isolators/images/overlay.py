"""An image's files as overlayfs will show them, read from its layers without mounting them.

Links are resolved here, within the image. The kernel is never given a path that leads through one.
"""

import errno
import os
import stat
from collections.abc import Sequence
from typing import NamedTuple

MAX_LINKS = 40  # In one path, as in the kernel.


class ImageEntry(NamedTuple):
    """A file or directory of the merged image."""

    places: tuple[str, ...]  # Topmost first. Only a directory can be in several layers.
    status: os.stat_result

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.status.st_mode)


def root_of(layers: Sequence[str]) -> ImageEntry | None:
    return ImageEntry(tuple(layers), os.stat(layers[0])) if layers else None


def is_whiteout(status: os.stat_result) -> bool:
    return stat.S_ISCHR(status.st_mode)  # Layers are unpacked without their devices.


def child(directory: ImageEntry | None, name: str) -> ImageEntry | None:
    """Return an entry of a merged directory, or None if it is missing or whited out."""
    if not (directory and directory.is_directory):
        return None
    found = None
    for place in directory.places:
        try:
            status = os.lstat(path := f"{place}/{name}")
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENAMETOOLONG):
                continue
            raise
        if not stat.S_ISDIR(status.st_mode):
            return found or (None if is_whiteout(status) else ImageEntry((path,), status))
        found = (
            ImageEntry((*found.places, path), found.status)
            if found
            else ImageEntry((path,), status)
        )
    return found


def names_in(directory: ImageEntry | None) -> set[str]:
    """Return the names that are visible in a merged directory."""
    places = directory.places if directory and directory.is_directory else ()
    names = {name for place in places for name in os.listdir(place)}
    return {name for name in names if child(directory, name)}


def resolve(layers: Sequence[str], path: str) -> tuple[list[ImageEntry], bool]:
    """Follow a path through the merged image, with its links.

    Return the entries on the way that are not links, and whether the last is the path's own.
    """
    root = root_of(layers)
    assert root
    ancestors, passed, pending, links = [root], [root], path.split("/")[::-1], 0
    while pending:
        if (name := pending.pop()) == "..":
            ancestors = ancestors[:-1] or ancestors
        elif name in ("", "."):
            continue
        elif (node := child(ancestors[-1], name)) is None or links > MAX_LINKS:
            return passed, False
        elif stat.S_ISLNK(node.status.st_mode):
            target, links = os.readlink(node.places[0]), links + 1
            pending += target.split("/")[::-1]
            ancestors = ancestors[:1] if target.startswith("/") else ancestors
        else:
            ancestors.append(node)
        passed.append(ancestors[-1])
    return passed, True
