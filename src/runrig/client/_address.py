"""Where a server is."""

import os
from typing import NamedTuple
from urllib.parse import urlsplit

DEFAULT_MASTER = "127.0.0.1:5050"


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def master_address(master: str | None) -> Address:
    if master is None:  # An empty one, as from `--master=$UNSET`, is not to mean another cluster.
        master = os.environ.get("RUNRIG_MASTER") or DEFAULT_MASTER
    return parse_address(master, 5050)


def parse_address(text: str, default_port: int) -> Address:
    """Reads `host:port`, `//host:port/path` or `http://host:port/path`."""
    problem = ValueError(f"{text!r} is not an address; write HOST:PORT, as in {DEFAULT_MASTER}")
    try:
        url = urlsplit(text if "//" in text else f"//{text}", scheme="http")
        port = url.port
        host = (url.hostname or "").encode("idna").decode()
    except ValueError:
        raise problem from None
    if url.scheme != "http":
        raise ValueError(f"{url.scheme}:// addresses are not supported; write HOST:PORT")
    if url.password is not None:
        raise ValueError("an address cannot hold a password; write HOST:PORT")
    if not host or " " in host or not host.isprintable():
        raise problem
    return Address(host, default_port if port is None else port)
