"""`runrig emulate`: pose as many agents, to test a master."""

from dataclasses import dataclass

from runrig._internal.base import logs as logs
from runrig._internal.cli.servers import startup
from runrig._internal.flags import flag, parsers, required_flag
from runrig._internal.flags.catalog import Catalog
from runrig._internal.flags.discovery import MASTERS
from runrig._internal.flags.fields import flags_of
from runrig._internal.flags.resources import ATTRIBUTES, RESOURCES
from runrig._internal.resources.text import DeclaredResources, parse_resources
from runrig._internal.server import process
from runrig._internal.simulation.emulator import emulate
from runrig.wire import mesos

_DESCRIPTION = (
    "Pose as many agents, each with its own connection. No process is started: a task whose"
    " command is 'sleep S' runs for S seconds."
)
_DEFAULT_RESOURCES = parse_resources("cpus:32;mem:131072;disk:1000000;ports:[31000-32000]")


@dataclass(frozen=True, kw_only=True)
class _Config:
    """The command's flags."""

    master: str = required_flag(MASTERS, "The master to join, all masters, or their ZooKeeper.")
    count: int = flag(1, parsers.integer(1, 10**6), "How many agents.")
    resources: DeclaredResources = flag(_DEFAULT_RESOURCES, RESOURCES, "What each agent has.")
    attributes: tuple[mesos.Attribute, ...] = flag((), ATTRIBUTES, "Each agent's attributes.")


def main(arguments: list[str]) -> int:
    catalog = Catalog(flags_of(_Config), {})
    startup.exit_on_help_or_version("emulate", _DESCRIPTION, catalog, arguments)
    values, warnings = catalog.resolve(catalog.from_command_line(arguments))
    config = _Config(**values)
    logs.configure("emulate", "WARNING")
    for warning in warnings:
        logs.notices.warning("{}", warning)
    process.run_until_signalled(
        emulate(config.master, config.count, config.resources.resources(), config.attributes)
    )
    return 0
