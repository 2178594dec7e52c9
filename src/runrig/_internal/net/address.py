"""Parsing the address of a server, or the URL of the ZooKeeper that knows it."""

import re
from typing import NamedTuple

MASTER_PORT = 5050
ZOOKEEPER_SCHEME = "zk://"

_HTTP_PORT = 80
_ZOOKEEPER_PORT = 2181
_ADDRESS = (
    r"(?:(?P<scheme>[A-Za-z0-9+]+:)?//|master@)?"
    r"(?:\[(?P<ipv6>[0-9A-Fa-f:.]+)\]|(?P<host>[\w-]{1,63}(?:\.[\w-]{1,63})*\.?))"
    r"(?::(?P<port>[0-9]{1,5}))?(?:[/?].*)?"
)
_ZOOKEEPER_FORM = "write zk://[USER:PASSWORD@]HOST:PORT[,HOST:PORT...]/PATH"


class Address(NamedTuple):
    """A host and a TCP port."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class ZooKeeperUrl(NamedTuple):
    """The parts of a zk:// URL."""

    servers: tuple[Address, ...]
    path: str  # Empty for the root.
    credentials: str | None = None  # USER:PASSWORD

    def __repr__(self) -> str:
        """Return the URL without its credentials, so that it may be shown and logged."""
        return f"{ZOOKEEPER_SCHEME}{','.join(map(str, self.servers))}{self.path or '/'}"


def parse_address(text: str, default_port: int) -> Address:
    """Parse `host:port`, `//host:port/path` or `http[s]://host:port/path`. Raises ValueError."""
    if "@" in text.removeprefix("master@"):
        raise ValueError("an address cannot hold a password; write HOST:PORT")
    match = re.fullmatch(_ADDRESS, text.strip())
    if match and match["scheme"] and match["scheme"].lower() not in ("http:", "https:"):
        raise ValueError(f"{match['scheme']}// addresses are not supported; write HOST:PORT")
    try:
        if match and 0 < (port := int(match["port"] or default_port)) < 2**16:
            host = match["ipv6"] or match["host"]
            if match["ipv6"] or not host.isascii():  # The codec is slow to import.
                host = host.encode("idna").decode()
            return Address(host.lower(), port)
    except UnicodeError:
        pass
    raise ValueError(f"{text!r} is not an address; write HOST:PORT, as in 127.0.0.1:{default_port}")


def redirect_target(location: str) -> Address:
    """Return the server that a redirect's Location names. Raises ValueError.

    A master always gives the port. Without one it is a proxy's URL, and has HTTP's own port.
    """
    return parse_address(location, _HTTP_PORT)


def parse_addresses(text: str, default_port: int) -> tuple[Address, ...]:
    """Parse addresses that are divided by commas or line ends, and drop any repeats."""
    items = [item for item in re.split(r"[,\r\n]", text) if item.strip()] or [text]
    return tuple(dict.fromkeys(parse_address(item, default_port) for item in items))


def is_zookeeper(text: str) -> bool:
    return text.strip().lower().startswith(ZOOKEEPER_SCHEME)


def parse_zookeeper(text: str) -> ZooKeeperUrl:
    """Parse a zk:// URL. Its ValueError repeats nothing that could be part of a password."""
    if not is_zookeeper(text):
        raise ValueError(_ZOOKEEPER_FORM)
    credentials, at, place = text.strip()[len(ZOOKEEPER_SCHEME) :].rpartition("@")
    hosts, _, path = place.partition("/")
    names = [name for name in path.split("/") if name]
    if at and not all(credentials.partition(":")):
        raise ValueError(f"the user or the password is missing; {_ZOOKEEPER_FORM}")
    if not path.isprintable() or {".", ".."} & {*names}:
        raise ValueError(f"ZooKeeper does not allow this path; {_ZOOKEEPER_FORM}")
    try:
        servers = parse_addresses(hosts, _ZOOKEEPER_PORT)
    except ValueError:
        raise ValueError(_ZOOKEEPER_FORM) from None
    return ZooKeeperUrl(servers, "".join(f"/{name}" for name in names), credentials or None)


def parse_masters(text: str) -> tuple[Address, ...] | ZooKeeperUrl:
    """Parse the value of `--master` or RUNRIG_MASTER."""
    return parse_zookeeper(text) if is_zookeeper(text) else parse_addresses(text, MASTER_PORT)


def shown(masters: str) -> str:
    """Return such a value without any password."""
    return str(parse_zookeeper(masters)) if is_zookeeper(masters) else masters
