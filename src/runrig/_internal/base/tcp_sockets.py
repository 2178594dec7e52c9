"""Asking the kernel about the TCP sockets in the calling thread's network namespace.

It is asked through sock_diag(7), or where that is missing through the far slower /proc/net/tcp.
"""

import contextlib
import socket
import struct
import sys
from collections.abc import Generator, Iterator
from typing import NamedTuple

Endpoint = tuple[str, int]

_NETLINK_SOCK_DIAG = 4
_NLMSG_DONE, _SOCK_DIAG_BY_FAMILY = 3, 20
_NLM_F_REQUEST, _NLM_F_DUMP = 1, 0x300
_LOOPBACK_INTERFACE = 1
_ALL_BITS = 2**32 - 1  # Every state, or no cookie.
_LISTEN = 10
_REQUEST = struct.Struct("=IHH8x BBxxI 2s2s16s16sIII")  # nlmsghdr, inet_diag_req_v2
_HEADER = struct.Struct("=IH10x")  # nlmsghdr's length and type
_RESPONSE = struct.Struct("=BB2x 2s2x16s28x 12xII")  # inet_diag_msg, as far as `TcpSocket` has it
_MOST_ANSWER_BYTES = 2**16
_MAPPED_PREFIX = bytes(10) + b"\xff\xff"  # An IPv6 socket, as Java's, can have an IPv4 address.


class TcpSocket(NamedTuple):
    """What the kernel says of one socket. An IPv4 address is given as such, even if mapped."""

    address: str
    port: int
    state: int
    uid: int
    inode: int


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def find(source: Endpoint, destination: Endpoint) -> TcpSocket | None:
    """Return the socket at the source of a connection on this machine."""
    try:
        return _find_by_netlink(source, destination)
    except OSError:
        return _find_in_proc(source, destination)


def listeners() -> list[TcpSocket]:
    """Return all the sockets that listen."""
    try:
        return [*_listeners_by_netlink(socket.AF_INET), *_listeners_by_netlink(socket.AF_INET6)]
    except OSError:
        found = (_from_row(row) for table in ("tcp", "tcp6") for row in _rows(table, " 0A "))
        return [each for each in found if each.state == _LISTEN]


def _find_by_netlink(source: Endpoint, destination: Endpoint) -> TcpSocket | None:
    ends = (source, destination)
    request = _REQUEST.pack(
        *(_REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST),
        *(family_of(source[0]), socket.IPPROTO_TCP, _ALL_BITS),
        *(end[1].to_bytes(2, "big") for end in ends),
        *(_packed(end[0]) for end in ends),
        *(_LOOPBACK_INTERFACE, _ALL_BITS, _ALL_BITS),
    )
    with contextlib.closing(_ask(request)) as answers:
        return next(answers, None)


def _listeners_by_netlink(family: socket.AddressFamily) -> Iterator[TcpSocket]:
    request = _REQUEST.pack(
        *(_REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST | _NLM_F_DUMP),
        *(family, socket.IPPROTO_TCP, 1 << _LISTEN),
        *(b"", b"", b"", b"", 0, _ALL_BITS, _ALL_BITS),
    )
    return _ask(request)


def _ask(request: bytes) -> Generator[TcpSocket, None, None]:
    """Yield the sockets in the kernel's answer, which it makes during `send` and `recvfrom`."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.connect((0, 0))
        kernel.send(request)
        while True:
            answer, (sender, _) = kernel.recvfrom(_MOST_ANSWER_BYTES, socket.MSG_DONTWAIT)
            offset = 0
            while offset < len(answer):
                length, kind = _HEADER.unpack_from(answer, offset)
                body = answer[offset + _HEADER.size : offset + length]
                if sender == 0 and kind == _NLMSG_DONE and not any(body[:4]):  # Or it has an errno.
                    return
                if sender != 0 or kind != _SOCK_DIAG_BY_FAMILY:
                    raise OSError("the kernel has no such socket, or no tcp_diag")
                family, state, port, address, uid, inode = _RESPONSE.unpack_from(body)
                address = address[:4] if family == socket.AF_INET else address
                yield TcpSocket(_unpacked(address), int.from_bytes(port), state, uid, inode)
                offset += length + -length % 4


def _find_in_proc(source: Endpoint, destination: Endpoint) -> TcpSocket | None:
    is_ipv4 = family_of(source[0]) == socket.AF_INET
    for table, prefix in (("tcp", b""), ("tcp6", _MAPPED_PREFIX if is_ipv4 else b"")):
        ends = (
            f"{_in_host_order(prefix + _packed(end[0])).hex().upper()}:{end[1]:04X}"
            for end in (source, destination)
        )
        for row in _rows(table, f": {' '.join(ends)} "):
            return _from_row(row)
    return None


def _rows(table: str, containing: str) -> Iterator[str]:
    with contextlib.suppress(FileNotFoundError), open(f"/proc/thread-self/net/{table}") as rows:
        yield from (row for row in rows if containing in row)


def _from_row(row: str) -> TcpSocket:
    fields = row.split()
    address, _, port = fields[1].partition(":")
    text = _unpacked(_in_host_order(bytes.fromhex(address)))
    return TcpSocket(text, int(port, 16), int(fields[3], 16), int(fields[7]), int(fields[9]))


def _in_host_order(address: bytes) -> bytes:
    """Convert an address to or from /proc's form, which prints each four bytes as a number."""
    words = (address[at : at + 4] for at in range(0, len(address), 4))
    return b"".join(int.from_bytes(word, sys.byteorder).to_bytes(4) for word in words)


def _packed(address: str) -> bytes:
    return socket.inet_pton(family_of(address), address)


def _unpacked(address: bytes) -> str:
    address = address.removeprefix(_MAPPED_PREFIX)
    return socket.inet_ntop(socket.AF_INET if len(address) == 4 else socket.AF_INET6, address)
