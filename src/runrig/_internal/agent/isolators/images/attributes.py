"""The owner, mode, time and extended attributes of a file in a layer."""

import errno
import os
import stat
import tarfile
from typing import NamedTuple

_PAX_PREFIX = "SCHILY.xattr."
# They would direct overlayfs, or are for the agent's machine to choose.
_NEVER_SET = (
    *("trusted.overlay.", "user.overlay."),
    *("security.selinux", "security.SMACK64", "system.nfs4_acl"),
)
# The file system lacks them, the agent is not root, or this type of file can have none.
_UNSUPPORTED_ERRNOS = (errno.ENOTSUP, errno.EPERM, errno.EACCES)
_LATEST_SECOND = 2**33


class Attributes(NamedTuple):
    """What a file has besides its content."""

    uid: int
    gid: int
    mode: int
    mtime_ns: int
    extended: dict[str, bytes]


NEW_DIRECTORY = Attributes(0, 0, 0o755, 0, {})


def of_entry(entry: tarfile.TarInfo) -> Attributes:
    extended = {
        key.removeprefix(_PAX_PREFIX): os.fsencode(value)
        for key, value in entry.pax_headers.items()
        if key.startswith(_PAX_PREFIX)
    }
    seconds = entry.mtime if 0 <= entry.mtime < _LATEST_SECOND else 0
    mtime_ns = int(seconds) * 10**9 + round(seconds % 1 * 10**6) * 1000
    return Attributes(entry.uid, entry.gid, stat.S_IMODE(entry.mode), mtime_ns, extended)


def of_file(path: str) -> Attributes:
    status = os.lstat(path)
    extended = {name: os.getxattr(path, name, follow_symlinks=False) for name in _names(path)}
    mode = stat.S_IMODE(status.st_mode)
    return Attributes(status.st_uid, status.st_gid, mode, status.st_mtime_ns, extended)


def apply(path: str, attributes: Attributes) -> None:
    """Replace a file's attributes. Without root, the agent stays the owner and keeps its access."""
    kind, is_root = os.lstat(path).st_mode, os.geteuid() == 0
    if is_root:  # First, since it clears capabilities and set-id bits.
        os.chown(path, attributes.uid, attributes.gid, follow_symlinks=False)
    changes = dict.fromkeys(_names(path)) | attributes.extended
    for name in sorted(changes, reverse=True):  # An ACL could forbid setting those in `user`.
        try:
            if (value := changes[name]) is None:
                os.removexattr(path, name, follow_symlinks=False)
            elif not name.startswith(_NEVER_SET):
                os.setxattr(path, name, value, follow_symlinks=False)
        except OSError as error:
            if error.errno not in _UNSUPPORTED_ERRNOS:
                raise
    if not stat.S_ISLNK(kind):
        own = 0 if is_root else 0o700 if stat.S_ISDIR(kind) else 0o600
        os.chmod(path, attributes.mode | own)
    os.utime(path, ns=(attributes.mtime_ns, attributes.mtime_ns), follow_symlinks=False)


def _names(path: str) -> list[str]:
    try:
        names = os.listxattr(path, follow_symlinks=False)
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return []
    return [name for name in names if not name.startswith(_NEVER_SET)]
