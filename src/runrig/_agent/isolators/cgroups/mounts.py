"""Where this process's own cgroups are."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

UNIFIED = ""  # Stands for v2 among the names of v1's controllers.


class _Mount(NamedTuple):
    root: str  # The cgroup that is seen at the mount point.
    point: str
    controllers: list[str]


def own_cgroups(hierarchy: Path, instead: str | None = None) -> dict[str, str]:
    """Their directories by controller, of those that are mounted beneath `hierarchy`."""
    memberships: dict[str, PurePosixPath] = {}
    for line in _lines("/proc/self/cgroup"):
        _, controllers, path = line.split(":", 2)
        memberships |= dict.fromkeys(controllers.split(","), PurePosixPath("/", instead or path))
    return {
        name: str(Path(mount.point, memberships[name].relative_to(mount.root)))
        for mount in _mounts()
        for name in mount.controllers
        if name in memberships
        and Path(mount.point).is_relative_to(hierarchy)
        and memberships[name].is_relative_to(mount.root)
    }


def path_within_mount(directory: str) -> str:
    point = next(path for path in (Path(directory), *Path(directory).parents) if path.is_mount())
    return os.path.normpath(f"/{os.path.relpath(directory, point)}")


def _mounts() -> Iterator[_Mount]:
    for line in _lines("/proc/self/mountinfo"):
        place, _, source = line.partition(" - ")
        if source.startswith(("cgroup ", "cgroup2 ")):
            root, point = place.split()[3:5]
            is_unified = source.startswith("cgroup2")
            yield _Mount(root, point, [UNIFIED] if is_unified else source.split()[-1].split(","))


def _lines(path: str) -> list[str]:
    return os.fsdecode(Path(path).read_bytes()).splitlines() if os.path.exists(path) else []
