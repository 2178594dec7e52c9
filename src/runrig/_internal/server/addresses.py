"""Finding the address at which other machines reach this one."""

import contextlib
import ipaddress
import socket
from collections.abc import Iterable, Iterator

from runrig._internal.base.text_files import read_kernel_text
from runrig._internal.net.address import Address


def is_loopback(ip: str) -> bool:
    return ipaddress.IPv4Address(ip).is_loopback


def of_own_name() -> str | None:
    """Return the address of this host's name, unless it is on loopback, as on Debian."""
    with contextlib.suppress(OSError, UnicodeError):
        if not is_loopback(ip := socket.gethostbyname(socket.gethostname())):
            return ip
    return None


def toward(peers: Iterable[Address]) -> str | None:
    """Return the source address of the route to the first peer that is beyond loopback."""
    for peer in peers:
        with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect(peer)  # This sends nothing.
            if not is_loopback(ip := probe.getsockname()[0]):
                return str(ip)
    return None


def of_first_interface() -> str | None:
    """Return the address of the default route's interface, or else of any that is up."""
    import psutil  # Few servers come this far.

    addresses, states = psutil.net_if_addrs(), psutil.net_if_stats()
    for name in (*_default_interfaces(), *addresses):
        if name not in states or not states[name].isup:
            continue
        for each in addresses.get(name, ()):
            if each.family == socket.AF_INET and not is_loopback(each.address):
                return str(each.address)
    return None


def _default_interfaces() -> Iterator[str]:
    for route in read_kernel_text("/proc/net/route").splitlines()[1:]:
        name, destination, *_ = route.split()
        if destination == "00000000":
            yield name
