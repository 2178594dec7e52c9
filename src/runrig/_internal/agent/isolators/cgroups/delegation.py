"""Whether a cgroup has been handed over to us.

Being allowed to write to a cgroup is not enough. A user may write to a terminal's scope, and root
to any, but systemd still manages those: it undoes their limits, and stops one after an OOM kill.
"""

import contextlib
import os
from pathlib import Path, PurePosixPath

from runrig._internal.agent import systemd
from runrig._internal.agent.isolators.cgroups.mounts import (
    SYSTEMD,
    UNIFIED,
    memberships,
    own_cgroups,
)

_UNITS = (".service", ".scope", ".slice")
_SIGNS = ("user.delegate", "trusted.delegate")


def is_delegated(hierarchy: Path, parent: str | None) -> bool:
    """Of `parent`, or else of this process's cgroup. One that systemd does not manage is."""
    path = PurePosixPath("/", parent) if parent else own_place()
    if (unit := _unit_around(path)) is None:
        return path != PurePosixPath("/") or not systemd.is_running()
    if unit.suffix == ".slice" or is_users_manager(unit):
        return False
    for inner in (path, *path.parents):
        if inner.is_relative_to(unit) and _bears_sign(hierarchy, inner):
            return True
    # A user's manager sets no sign, and older ones only one that needs root to be read.
    is_users = any(map(is_users_manager, unit.parents))
    name = unit.name.removeprefix("_")  # Which keeps it apart from the kernel's files.
    return systemd.property_of(name, "Delegate", is_users=is_users) == "yes"


def own_place() -> PurePosixPath:
    """This process's cgroup in the hierarchy that systemd goes by."""
    found = memberships()
    return found.get(SYSTEMD) or found.get(UNIFIED) or PurePosixPath("/")


def _unit_around(path: PurePosixPath) -> PurePosixPath | None:
    return next((each for each in (path, *path.parents) if each.suffix in _UNITS), None)


def is_users_manager(unit: PurePosixPath) -> bool:
    """That is delegated, but to the user's systemd."""
    return unit.name.startswith("user@") and unit.suffix == ".service"


def _bears_sign(hierarchy: Path, path: PurePosixPath) -> bool:
    found = own_cgroups(hierarchy, str(path))
    for directory in filter(None, map(found.get, (UNIFIED, SYSTEMD))):
        for sign in _SIGNS:
            with contextlib.suppress(OSError):
                if os.getxattr(directory, sign) == b"1":
                    return True
    return False
