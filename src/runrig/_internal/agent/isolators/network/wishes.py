"""The networks that a ContainerInfo asks for."""

from msgspec.structs import replace

from runrig._internal.agent.isolators.interface import Launch, LaunchError
from runrig.wire import mesos

BRIDGE = "bridge"


def networks_of(launch: Launch) -> list[mesos.NetworkInfo] | None:
    """None for its parent's or the agent's. With an empty list it has only a loopback."""
    named = (
        [info for info in launch.container.network_infos if info.name] if launch.container else []
    )
    if not (docker := launch.docker):
        return named or None
    if docker.network in (None, "HOST", "NONE"):
        return [] if docker.network == "NONE" else None
    info = named[0] if docker.network == "USER" else mesos.NetworkInfo(name=BRIDGE)
    mappings = tuple(
        mesos.NetworkInfo.PortMapping(one.host_port, one.container_port, one.protocol)
        for one in docker.port_mappings
    )
    return [replace(info, port_mappings=(*info.port_mappings, *mappings))]


def check_ports(launch: Launch, info: mesos.NetworkInfo) -> None:
    """An executor may map ports for tasks that are still to come."""
    spans = [
        span
        for kind, amount in launch.resources.items()
        if kind.name == "ports"
        for span in getattr(amount, "spans", ())
    ]
    for mapping in info.port_mappings if launch.kind == "task" else ():
        if not any(begin <= mapping.host_port <= end for begin, end in spans):
            raise LaunchError(f"The host_port {mapping.host_port} is not among the task's ports")


def capabilities_of(info: mesos.NetworkInfo) -> dict[str, object]:
    """As CNI's conventions name them."""
    return {
        "ips": [address.ip_address for address in info.ip_addresses if address.ip_address],
        "portMappings": [
            {
                "hostPort": mapping.host_port,
                "containerPort": mapping.container_port,
                "protocol": (mapping.protocol or "tcp").lower(),
            }
            for mapping in info.port_mappings
        ],
    }
