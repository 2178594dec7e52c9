"""The mount table, as proc_pid_mountinfo(5) describes it.

The supervisor imports this module, so it imports only `os`.
"""

from __future__ import annotations

import os

from runrig._internal.base.text_files import read_kernel_text

_TABLE = "/proc/{}/mountinfo"


class MountEntry:
    """One line of the table."""

    __slots__ = ("device", "id", "options", "point", "propagation", "root", "type")

    def __init__(self, line: str) -> None:
        before, _, after = line.partition(" - ")
        mount, file_system = before.split(" "), after.split(" ")
        self.id = int(mount[0])
        self.device = os.makedev(*map(int, mount[2].split(":")))  # As in `st_dev`.
        self.root = _unescape(mount[3])  # What of the file system is seen at the mount point.
        self.point = _unescape(mount[4])
        self.propagation = mount[6:]  # Such as "shared:1".
        self.type = file_system[0]
        self.options = file_system[-1].split(",")  # The file system's, not the mount's.


def read_mounts(pid: int | str = "self") -> list[MountEntry]:
    """Return the mounts that a process sees, in the kernel's order. Raises OSError."""
    return [MountEntry(line) for line in read_kernel_text(_TABLE.format(pid)).split("\n") if line]


def _unescape(path: str) -> str:
    """Decode a path, in which a space, tab, newline or backslash is three octal digits."""
    first, *rest = path.split("\\")
    return first + "".join(chr(int(part[:3], 8)) + part[3:] for part in rest)
