"""The flags that both servers have, and the addresses that follow from them."""

import functools
import socket
from dataclasses import dataclass
from pathlib import Path

from runrig._internal.base.errors import StartupError
from runrig._internal.flags import flag, parsers, required_flag
from runrig._internal.flags.fields import flags_of
from runrig._internal.net.address import Address
from runrig._internal.server import addresses
from runrig.wire import mesos


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    """The flags of a server's directory, addresses and log."""

    work_dir: Path = required_flag(parsers.PATH, "Where the server keeps its state.")
    ip: str = flag("127.0.0.1", parsers.IP_ADDRESS, "The address to listen on.")
    ip_discovery_command: str | None = flag(
        None, parsers.TEXT, "A shell command that prints the address to listen on, instead of --ip."
    )
    port: int = flag(0, parsers.PORT, "The port to listen on; 0 takes a free one.")
    advertise_ip: str | None = flag(
        None, parsers.IP_ADDRESS, "The address that others are told to use, if not --ip."
    )
    advertise_port: int | None = flag(
        None, parsers.integer(1, 65535), "The port that others are told to use, if not --port."
    )
    hostname: str | None = flag(None, parsers.TEXT, "The name that the server goes by.")
    hostname_lookup: bool = flag(
        True, parsers.BOOLEAN, "Without --hostname, go by the address's name and not its number."
    )
    domain: mesos.DomainInfo | None = flag(
        None, parsers.json_message(mesos.DomainInfo), "The server's region and zone, as DomainInfo."
    )
    log_dir: Path | None = flag(None, parsers.PATH, "Write the log to a file there as well.")
    logging_level: str = flag(
        "INFO", parsers.choice("INFO", "WARNING", "ERROR"), "Log nothing below this level."
    )
    log_format: str = flag(
        "text", parsers.choice("text", "json"), "Write each line of the log as text, or as JSON."
    )
    quiet: bool = flag(False, parsers.BOOLEAN, "Log only errors to stderr.")

    def __post_init__(self) -> None:
        if self.domain and not self.domain.fault_domain:
            raise StartupError("--domain needs a fault_domain, with a region and a zone")

    @property
    def on_loopback(self) -> bool:
        return addresses.is_loopback(self.ip)

    @property
    def peers(self) -> tuple[Address, ...]:
        """The servers that this one dials."""
        return ()

    @functools.cached_property
    def advertised_ip(self) -> str:
        """The address that others are told to use.

        It is on loopback only if all of the cluster seems to be, or if a flag says so.
        """
        if self.advertise_ip:
            return self.advertise_ip
        if self.on_loopback:  # An agent's tasks may listen elsewhere.
            return addresses.toward(self.peers) or self.ip
        if self.ip != "0.0.0.0":
            return self.ip
        found = addresses.of_own_name() or addresses.toward(self.peers)
        return found or addresses.of_first_interface() or "127.0.0.1"

    def advertised_port(self, bound_port: int) -> int:
        return self.advertise_port or bound_port

    @functools.cached_property
    def effective_hostname(self) -> str:
        """The name that the server goes by: --hostname, or that of its address."""
        if self.hostname or not self.hostname_lookup:
            return self.hostname or self.advertised_ip
        ip = self.advertised_ip
        is_given = ip in (self.advertise_ip, self.ip)
        if is_given and addresses.is_loopback(ip):  # DNS can take many seconds.
            return "localhost" if ip == "127.0.0.1" else ip
        if is_given or ip == addresses.of_own_name():
            return socket.getfqdn(ip)
        return ip if (name := socket.gethostname()).startswith("localhost") else name

    def shown_flags(self) -> dict[str, str]:
        """Return what `/flags` shows: each flag that has a value, as it would be written."""
        return {
            name: declared.parser.show(value)
            for name, declared in sorted(flags_of(self).items())
            if (value := getattr(self, name)) is not None
        }
