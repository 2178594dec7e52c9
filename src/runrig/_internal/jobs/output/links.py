"""Following a task's links, but only to the places that are the task's own.

The reader may be root, and the task may swap any entry at any moment. So the kernel follows no
link here: each is read, and its target is opened name by name from a root that no task can move.
"""

import errno
import os
import stat
from collections.abc import Mapping, Sequence

from runrig._internal.jobs.output.trees import pin

Names = tuple[bytes, ...]  # An absolute path.

_MAX_STEPS = 512


class LinkResolver:
    """Resolves paths as the kernel would, but never to anything outside its `roots`.

    Those are real paths. `aliases` map other paths, by which the task knew them, to those.
    """

    def __init__(self, roots: Sequence[str], aliases: Mapping[str, str]) -> None:
        self._roots = sorted(map(names_of, roots), key=len)  # One in another may be moved.
        self._aliases = {names_of(alias): names_of(root) for alias, root in aliases.items()}

    def follow(self, directory: Names, path: bytes) -> tuple[Names, int]:
        """Return where `path` leads from `directory`, and an O_PATH descriptor of that.

        Raises OSError if it leads outside the roots, or nowhere.
        """
        names, pending = directory, list[bytes]()
        target: bytes | None = path
        for _ in range(_MAX_STEPS):
            if target is not None:
                names = () if target.startswith(b"/") else names
                pending += [
                    name for name in reversed(target.split(b"/")) if name not in (b"", b".")
                ]
                target = None
            if not pending:
                return names, self._pin(names)
            if (name := pending.pop()) == b"..":
                names = names[:-1]
                continue
            names = (*names, name)
            names = self._aliases.get(names, names)
            if self._root_of(names) and (target := self._target_of(names)) is not None:
                names = names[:-1]
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))

    def _target_of(self, names: Names) -> bytes | None:
        pinned = self._pin(names)
        try:
            is_link = stat.S_ISLNK(os.fstat(pinned).st_mode)
            return os.readlink(b"", dir_fd=pinned) if is_link else None
        finally:
            os.close(pinned)

    def _root_of(self, names: Names) -> Names | None:
        return next((root for root in self._roots if names[: len(root)] == root), None)

    def _pin(self, names: Names) -> int:
        if (root := self._root_of(names)) is None:
            raise OSError(errno.EXDEV, "It is a link that leaves the sandbox")
        pinned = os.open(b"/" + b"/".join(root), os.O_PATH)
        for name in names[len(root) :]:
            parent = pinned
            try:
                pinned = pin(name, parent)
            finally:
                os.close(parent)
        return pinned


def names_of(path: str) -> Names:
    """Split an absolute path into its names."""
    return tuple(name for name in os.fsencode(path).split(b"/") if name)
