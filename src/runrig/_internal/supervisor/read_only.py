"""Making a mount read-only, with all the mounts beneath it."""

import errno
import os

from runrig._internal.base.mounts import read_mounts
from runrig._internal.supervisor import kernel


def make_read_only(path: str) -> None:
    try:
        kernel.set_read_only_recursively(path)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.EPERM):  # Before Linux 5.12, or under seccomp.
            raise
        _remount_each(os.path.realpath(path))


def _remount_each(top: str) -> None:
    """A mount that another covers has no path, so it is out of the task's reach too."""
    points = {mount.point for mount in read_mounts()}
    for point in sorted(each for each in points if f"{each}/".startswith(f"{top}/")):
        try:
            kept = os.statvfs(point).f_flag & kernel.RESTRICTIONS
            kernel.mount("", point, kernel.BIND | kernel.REMOUNT | kernel.READ_ONLY | kept)
        except OSError as error:
            if point == top or error.errno not in (errno.ENOENT, errno.EINVAL):
                raise
