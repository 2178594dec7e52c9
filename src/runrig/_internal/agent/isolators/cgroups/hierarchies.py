"""Where this process's cgroups are mounted, and whether they have been delegated to it.

Being allowed to write to a cgroup is not enough. A user may write to a terminal's scope, and root
to any, but systemd still manages those: it undoes their limits, and stops one after an OOM kill.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from runrig._internal.agent.host import systemd
from runrig._internal.agent.host.cgroup_membership import UNIFIED, memberships
from runrig._internal.base.mounts import read_mounts

SYSTEMD = "name=systemd"  # Under v1, the hierarchy in which systemd tracks its units.


class _Mount(NamedTuple):
    """A mounted cgroup hierarchy."""

    root: str  # The cgroup that is seen at the mount point.
    point: str
    controllers: list[str]


def own_cgroups(hierarchy: Path, instead: str | None = None) -> dict[str, str]:
    """Return the directories of this process's cgroups beneath `hierarchy`, by controller.

    With `instead`, those of the cgroup that has this path in each hierarchy.
    """
    paths = {name: PurePosixPath("/", instead or path) for name, path in memberships().items()}
    return {
        name: str(Path(mount.point, paths[name].relative_to(mount.root)))
        for mount in _mounts()
        for name in mount.controllers
        if name in paths
        and Path(mount.point).is_relative_to(hierarchy)
        and paths[name].is_relative_to(mount.root)
    }


def path_within_mount(directory: str) -> str:
    """Return a cgroup directory's path from the top of its mount."""
    point = next(path for path in (Path(directory), *Path(directory).parents) if path.is_mount())
    return os.path.normpath(f"/{os.path.relpath(directory, point)}")


def _mounts() -> Iterator[_Mount]:
    with contextlib.suppress(FileNotFoundError):
        for mount in read_mounts():
            if mount.type in ("cgroup", "cgroup2"):
                controllers = [UNIFIED] if mount.type == "cgroup2" else mount.options
                yield _Mount(mount.root, mount.point, controllers)


_UNITS = (".service", ".scope", ".slice")
_DELEGATE_ATTRIBUTES = ("user.delegate", "trusted.delegate")


def is_delegated(hierarchy: Path, parent: str | None) -> bool:
    """Whether `parent`, or else our own cgroup, is delegated, or not systemd's at all."""
    path = PurePosixPath("/", parent) if parent else systemd_cgroup()
    if (unit := _enclosing_unit(path)) is None:
        return path != PurePosixPath("/") or not systemd.is_running()
    if unit.suffix == ".slice" or is_users_manager(unit):
        return False
    for inner in (path, *path.parents):
        if inner.is_relative_to(unit) and _is_marked_delegated(hierarchy, inner):
            return True
    # A user's manager sets no attribute, and older ones only one that needs root to be read.
    is_users = any(map(is_users_manager, unit.parents))
    name = unit.name.removeprefix("_")  # Which keeps it apart from the kernel's files.
    return systemd.property_of(name, "Delegate", is_users=is_users) == "yes"


def systemd_cgroup() -> PurePosixPath:
    """Return this process's cgroup in the hierarchy that systemd goes by."""
    found = memberships()
    return found.get(SYSTEMD) or found.get(UNIFIED) or PurePosixPath("/")


def _enclosing_unit(path: PurePosixPath) -> PurePosixPath | None:
    return next((each for each in (path, *path.parents) if each.suffix in _UNITS), None)


def is_users_manager(unit: PurePosixPath) -> bool:
    """Whether this is user@UID.service, which is delegated, but to the user's systemd."""
    return unit.name.startswith("user@") and unit.suffix == ".service"


def _is_marked_delegated(hierarchy: Path, path: PurePosixPath) -> bool:
    found = own_cgroups(hierarchy, str(path))
    for directory in filter(None, map(found.get, (UNIFIED, SYSTEMD))):
        for attribute in _DELEGATE_ATTRIBUTES:
            with contextlib.suppress(OSError):
                if os.getxattr(directory, attribute) == b"1":
                    return True
    return False
