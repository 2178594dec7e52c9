"""Which user holds the other end of a TCP connection on this machine, as the kernel has it.

The kernel is asked through sock_diag(7), or where that is missing through /proc/net/tcp.
"""

import contextlib
import functools
import os
import socket
import struct
import sys
import time
from typing import NamedTuple

from runrig._internal.base.text_files import read_kernel_text
from runrig._internal.base.users import user_name

_Endpoint = tuple[str, int]

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_LOOPBACK_INTERFACE = 1
_ALL_BITS = 2**32 - 1  # Every state; no cookie; as many ids as there are.
_DIAG_REQUEST = struct.Struct("=IHH8x BBxxI 2s2s16s16sIII")  # nlmsghdr, inet_diag_req_v2
_DIAG_RESPONSE = struct.Struct(
    "=4xH10x xB62xII"
)  # nlmsghdr's type; inet_diag_msg's state, uid and inode
_CONNECTED = (1, 4, 5)  # ESTABLISHED, and FIN_WAIT1 and FIN_WAIT2 once it has stopped sending.
_MAPPED_PREFIX = bytes(10) + b"\xff\xff"  # An IPv6 socket, as Java's, can have an IPv4 address.


class _Socket(NamedTuple):
    """What the kernel says of one TCP socket."""

    state: int
    uid: int
    inode: int


def uid_at_other_end(connection: socket.socket) -> int | None:
    """Return the uid of the process at the other end of a connection.

    None unless it is in this network namespace, under a uid that is known here.
    """
    found: _Socket | None
    try:
        ours, theirs = connection.getsockname(), connection.getpeername()
        try:
            found = _from_netlink(theirs, ours)
        except OSError:
            found = _from_proc(theirs, ours)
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


def _from_netlink(source: _Endpoint, destination: _Endpoint) -> _Socket:
    request = _DIAG_REQUEST.pack(
        *(_DIAG_REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST),
        *(socket.AF_INET, socket.IPPROTO_TCP, _ALL_BITS),
        *(port.to_bytes(2, "big") for _, port in (source, destination)),
        *(socket.inet_aton(host) for host, _ in (source, destination)),
        *(_LOOPBACK_INTERFACE, _ALL_BITS, _ALL_BITS),
    )
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.connect((0, 0))
        kernel.send(request)
        answer, (sender, _) = kernel.recvfrom(1024, socket.MSG_DONTWAIT)  # It answers in `send`.
    kind, *fields = _DIAG_RESPONSE.unpack_from(answer.ljust(_DIAG_RESPONSE.size, b"\0"))
    if sender != 0 or kind != _SOCK_DIAG_BY_FAMILY:
        raise OSError("the kernel has no such socket, or no tcp_diag")
    return _Socket(*fields)


def _from_proc(source: _Endpoint, destination: _Endpoint) -> _Socket | None:
    for table, prefix in (("tcp", b""), ("tcp6", _MAPPED_PREFIX)):
        wanted = f": {_in_hex(source, prefix)} {_in_hex(destination, prefix)} "
        with contextlib.suppress(FileNotFoundError), open(f"/proc/self/net/{table}") as rows:
            for fields in (row.split() for row in rows if wanted in row):
                return _Socket(int(fields[3], 16), int(fields[7]), int(fields[9]))
    return None


def _in_hex(address: _Endpoint, prefix: bytes) -> str:
    packed = prefix + socket.inet_aton(address[0])
    words = (int.from_bytes(packed[at : at + 4], sys.byteorder) for at in range(0, len(packed), 4))
    return "".join(f"{word:08X}" for word in words) + f":{address[1]:04X}"


@functools.cache
def _overflow_uid() -> int | None:
    """Return the id that all users from outside this user namespace appear with, if any do."""
    if not os.path.exists("/proc/self/uid_map"):
        return None
    if sum(map(int, read_kernel_text("/proc/self/uid_map").split()[2::3])) == _ALL_BITS:
        return None
    with contextlib.suppress(OSError):
        return int(read_kernel_text("/proc/sys/kernel/overflowuid"))
    return 65534
