"""Which user holds the other end of a TCP connection on this machine, as the kernel has it."""

import contextlib
import functools
import os
import socket
import time

from runrig._internal.base import tcp_sockets
from runrig._internal.base.text_files import read_kernel_text
from runrig._internal.base.users import user_name

_ALL_IDS = 2**32 - 1
_CONNECTED = (1, 4, 5)  # ESTABLISHED, and FIN_WAIT1 and FIN_WAIT2 once it has stopped sending.


def uid_at_other_end(connection: socket.socket) -> int | None:
    """Return the uid of the process at the other end of a connection.

    None unless it is in this network namespace, under a uid that is known here.
    """
    try:
        found = tcp_sockets.find(connection.getpeername(), connection.getsockname())
        connection.getpeername()  # This fails after a reset, when another may have the addresses.
    except OSError:
        return None
    # A socket that was closed has no inode, and may show uid 0.
    if found is None or found.state not in _CONNECTED or not found.inode:
        return None
    return None if found.uid == _overflow_uid() else found.uid


def name_of(uid: int) -> str:
    """Return the user's name, or the number itself if no user has it."""
    return _name_of(uid, int(time.monotonic()))


@functools.lru_cache(64)
def _name_of(uid: int, second: int) -> str:
    """Return a user's name. It is cached for that `second`, as a directory service may be slow."""
    return user_name(uid)


@functools.cache
def _overflow_uid() -> int | None:
    """Return the id that all users from outside this user namespace appear with, if any do."""
    if not os.path.exists("/proc/self/uid_map"):
        return None
    if sum(map(int, read_kernel_text("/proc/self/uid_map").split()[2::3])) == _ALL_IDS:
        return None
    with contextlib.suppress(OSError):
        return int(read_kernel_text("/proc/sys/kernel/overflowuid"))
    return 65534
