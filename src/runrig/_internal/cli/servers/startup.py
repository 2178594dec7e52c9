"""Starting a server: gathering its flags from all sources, and setting up its log."""

import os
import subprocess
from collections.abc import Mapping
from typing import Any, TypeVar

from runrig import __version__
from runrig._internal.base import logs as logs
from runrig._internal.base.errors import StartupError
from runrig._internal.flags.catalog import Catalog, usage
from runrig._internal.flags.etc import EtcFiles
from runrig._internal.flags.fields import flags_of
from runrig._internal.flags.mesos import FlagRule
from runrig._internal.flags.parsers import IP_ADDRESS
from runrig._internal.flags.settings import libprocess_warnings
from runrig._internal.net.http_server.guard import Access
from runrig._internal.server import process
from runrig._internal.server.security import SecuredConfig

Config = TypeVar("Config", bound=SecuredConfig)

_SOURCES = (
    "Flags are Mesos's, and also come from MESOS_* variables and from /etc/mesos*."
    " One that is not listed here is warned about or refused, by name."
)


def set_up(
    server: str, config_type: type[Config], rules: Mapping[str, FlagRule], arguments: list[str]
) -> Config:
    """Return the server's configuration, and start its log.

    The command line overrides /etc/mesos*, which overrides the MESOS_* variables.
    """
    catalog = Catalog(flags_of(config_type), rules)
    exit_on_help_or_version(server, f"Run a Runrig {server}. {_SOURCES}", catalog, arguments)
    etc = EtcFiles(server, os.environ)
    values, warnings = catalog.resolve(
        [
            *etc.fallbacks(),
            *catalog.from_environment(etc.environment),
            *etc.settings(),
            *catalog.from_command_line(arguments),
        ]
    )
    warnings += libprocess_warnings(etc.environment)
    config = config_type(**with_discovered_ip(values))
    process.apply_ulimit(etc.environment.get("ULIMIT", ""))
    start_log(server, config, warnings)
    return config


def exit_on_help_or_version(
    command: str, description: str, catalog: Catalog, arguments: list[str]
) -> None:
    """Print the help or the version and exit, if the arguments ask for either."""
    if "--help" in arguments or "-h" in arguments:
        print(usage(f"runrig {command}", description, catalog.flags), flush=True)
    elif "--version" in arguments:
        print(f"runrig {__version__}", flush=True)
    else:
        return
    raise SystemExit(0)


def with_discovered_ip(values: dict[str, Any]) -> dict[str, Any]:
    """Return the flags' values, with `ip` set by any --ip_discovery_command."""
    if not (command := values.get("ip_discovery_command")):
        return values
    if "ip" in values:
        raise StartupError("give --ip or --ip_discovery_command, not both")
    try:
        output = subprocess.check_output(command, shell=True, stdin=subprocess.DEVNULL, text=True)
        return values | {"ip": IP_ADDRESS.parse(output.strip())}
    except (subprocess.CalledProcessError, ValueError):
        raise StartupError(
            "--ip_discovery_command must print one IPv4 address and exit with 0"
        ) from None


def start_log(server: str, config: SecuredConfig, warnings: list[str]) -> None:
    logs.configure(
        server,
        config.logging_level,
        quiet=config.quiet,
        directory=config.log_dir,
        style=config.log_format,
    )
    for warning in (*warnings, *config.security_warnings()):
        logs.notices.warning("{}", warning)


def say_who_is_trusted(config: SecuredConfig) -> None:
    """Warn about whatever this server lets callers do without authentication."""
    who = "every local user" if config.on_loopback else f"whoever can reach {config.ip}"
    realms = config.open_realms
    if config.tells_users_apart:
        logs.notices.warning(
            "Without credentials, only root and this server's user are trusted; any other local"
            " user is confined to their own work"
        )
    elif not config.guard.demanded:
        logs.notices.warning("Nothing is authenticated: {} is trusted, and can run any code", who)
    elif realms:
        logs.notices.warning(
            "Not all is authenticated: {} {}, for want of {}",
            who,
            "can read the state" if realms == [Access.READ] else "is trusted",
            ", ".join(f"--{realm.value}" for realm in realms),
        )
