"""The files on one disk that a process has open for writing.

A `stat` of a file on NFS waits for its server, and for all that is still to be written there. So
/proc alone says which file system a file is on, and no other is touched.
"""

import contextlib
import os
import stat
from pathlib import Path

from runrig._internal.base.mounts import read_mounts
from runrig._internal.supervisor.tree import read_proc


class OpenFiles:
    """Good for one round of looks, since the ids of mounts are used again."""

    def __init__(self, disk: Path) -> None:
        self._file_systems: dict[bytes, int | None] = {}  # By the id of a mount.
        pinned = os.open(disk, os.O_PATH)
        try:
            self._device = os.fstat(pinned).st_dev
            self._own = self._file_system_of(os.getpid(), str(pinned))
        finally:
            os.close(pinned)

    def written_by(self, pid: int) -> list[os.stat_result]:
        files = []
        with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as scan:
            for entry in scan:
                with contextlib.suppress(OSError):
                    # The link's own mode is the one that the file was opened with.
                    is_written = entry.stat(follow_symlinks=False).st_mode & stat.S_IWUSR
                    if is_written and self._file_system_of(pid, entry.name) == self._own:
                        files.append(os.stat(entry.path))
        return [
            each for each in files if stat.S_ISREG(each.st_mode) and each.st_dev == self._device
        ]

    def _file_system_of(self, pid: int, descriptor: str) -> int | None:
        """None if no mount of it is listed, as for a pipe."""
        details = read_proc(pid, f"fdinfo/{descriptor}")
        mount = details.partition(b"\nmnt_id:\t")[2].partition(b"\n")[0]
        if mount not in self._file_systems:
            listed = {b"%d" % each.id: each.device for each in read_mounts(pid)}
            self._file_systems |= {mount: None} | listed
        return self._file_systems[mount]
