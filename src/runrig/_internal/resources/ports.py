"""The ports among resources."""

from collections.abc import Iterable

from runrig._internal.resources.amounts import Ranges
from runrig._internal.resources.arithmetic import Resources
from runrig._internal.resources.kind import ResourceKind


def port_set(ports: Iterable[int]) -> Ranges:
    return Ranges.of((port, port) for port in ports)


def ports_in(resources: Resources) -> Ranges:
    """Return all the ports among the resources, under whatever reservations."""
    return Ranges.of(
        span for kind, ports in resources.items() if _is_ports(kind) for span in ports.spans
    )


def find_port(resources: Resources, port: int) -> Resources | None:
    """Return that one port, with the reservation that it has among the resources."""
    for kind, ports in resources.items():
        if _is_ports(kind) and port in ports:
            return Resources({kind: port_set([port])})
    return None


def _is_ports(kind: ResourceKind) -> bool:
    return kind.name == "ports" and kind.type == "RANGES"
