"""Rules for the devices that a container may use, which cgroups and runc enforce."""

import os
import stat
from typing import NamedTuple

from runrig._internal.base.errors import StartupError
from runrig.wire import mesos

ANY = -1


class DeviceRule(NamedTuple):
    """Allows or denies some access to a device, as a line of a v1 devices cgroup does."""

    type: str  # "c", "b", or "a" for every device.
    major: int
    minor: int
    access: str = "rwm"
    allow: bool = True


EVERY_DEVICE = DeviceRule("a", ANY, ANY)
USUAL_DEVICES = (
    DeviceRule("c", ANY, ANY, "m"),
    DeviceRule("b", ANY, ANY, "m"),
    *(DeviceRule("c", 1, minor) for minor in (3, 5, 7, 8, 9)),  # null zero full random urandom
    *(DeviceRule("c", 4, minor) for minor in (0, 1)),  # tty0 tty1
    *(DeviceRule("c", 5, minor) for minor in (0, 1, 2)),  # tty console ptmx
    DeviceRule("c", 136, ANY),  # pts
    DeviceRule("c", 10, 200),  # tun
)


def rule_for(path: str, access: str = "rwm") -> DeviceRule:
    """Return the rule that allows the device at `path`. Raises OSError if there is none."""
    status = os.stat(path)
    if not (stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode)):
        raise OSError(0, "Not a device", path)
    kind = "c" if stat.S_ISCHR(status.st_mode) else "b"
    return DeviceRule(kind, os.major(status.st_rdev), os.minor(status.st_rdev), access)


def allowed_devices(whitelist: mesos.DeviceWhitelist | None) -> dict[str, DeviceRule]:
    """Return the rules of `--allowed_devices`, by path. Raises StartupError."""
    if whitelist is None:
        return {}
    rules = {}
    for entry in whitelist.allowed_devices:
        path, may = entry.device.path, entry.access
        access = "r" * bool(may.read) + "w" * bool(may.write) + "m" * bool(may.mknod)
        if not (path and access):
            raise StartupError("--allowed_devices needs a path and some access for each device")
        try:
            rules[path] = rule_for(path, access)
        except OSError as error:
            raise StartupError(f"--allowed_devices names {path}: {error.strerror}") from None
    return rules
