"""Giving a task's first process, and so all that it starts, its own /dev/shm and IPC objects."""

from __future__ import annotations

import os
import stat
from contextlib import suppress

from runrig._internal.supervisor.linux import kernel
from runrig._internal.supervisor.linux.privileges import acting_as, doing

TYPE_CHECKING = False
if TYPE_CHECKING:
    from runrig._internal.supervisor.messages import Account

SHM = "/dev/shm"


def make_own(named: tuple[str, ...], account: Account | None) -> None:
    """Mount a new /dev/shm, with the size and the flags of the machine's, and unshare IPC.

    It runs as root, in the sandbox. What the machine's holds of the sandbox and the `named` paths
    stays in view. A task that names /dev/shm itself keeps the machine's, as does any where root may
    make no namespace.
    """
    try:
        paths = _within(named, account)
        if SHM in paths:
            return
        paths.append(os.getcwd())
        kernel.unshare(kernel.NEW_MOUNTS | kernel.NEW_IPC)
        # All other mounts propagate as before, so the task still sees what an automounter adds.
        kernel.mount("", SHM, kernel.SLAVE)
        machines = os.open(SHM, os.O_PATH)
        usual = os.statvfs(machines)
        options = f"mode=1777,size={usual.f_blocks * usual.f_frsize}"
        kernel.mount("shm", SHM, usual.f_flag & kernel.RESTRICTIONS, "tmpfs", options)
    except OSError:
        return
    for name in {path.split("/")[3] for path in paths if path.startswith(f"{SHM}/")}:
        with doing(f"show {SHM}/{name[:200]}"):
            _show(name, machines)
    os.close(machines)


def _within(named: tuple[str, ...], account: Account | None) -> list[str]:
    """Return the paths that may lead into /dev/shm, as written and without links.

    The rest cost one `stat` each.
    """
    device = os.stat(SHM).st_dev
    paths: list[str] = []
    for path in named:
        with suppress(OSError):
            if SHM not in path and os.stat(path).st_dev != device:
                continue
        with acting_as(account):
            paths += (os.path.normpath(path), os.path.realpath(path))
    return paths


def _show(name: str, machines: int) -> None:
    """Bind an entry of the machine's /dev/shm into ours, if it is there.

    A link is copied, since root must not follow a user's.
    """
    source = None
    with suppress(OSError):
        source = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=machines)
    if source is None:
        return
    place, status = f"{SHM}/{name}", os.fstat(source)
    if stat.S_ISLNK(status.st_mode):
        os.symlink(os.readlink("", dir_fd=source), place)
        os.lchown(place, status.st_uid, status.st_gid)
    else:
        (os.mkdir if stat.S_ISDIR(status.st_mode) else os.mknod)(place)
        kernel.mount(f"/proc/self/fd/{source}", place, kernel.BIND | kernel.RECURSIVE)
    os.close(source)
