"""A machine is a host name and an address. Every agent that has both is on it."""

import ipaddress
from collections.abc import Iterable

from runrig._internal.base.errors import Refusal
from runrig.wire import mesos


def machine_of(hostname: str | None, ip: str | None) -> mesos.MachineID:
    return mesos.MachineID(hostname.lower() if hostname else None, ip or None)


def checked_machines(given: Iterable[mesos.MachineID], field: str) -> dict[mesos.MachineID, None]:
    machines: dict[mesos.MachineID, None] = {}
    for machine in (machine_of(entry.hostname, entry.ip) for entry in given):
        if not (machine.hostname or machine.ip):
            raise Refusal(f"{field}: a machine needs a hostname or an ip")
        try:
            ipaddress.IPv4Address(machine.ip or 0)
        except ValueError:
            raise Refusal(f"{field}: {machine.ip!r} is not an IPv4 address") from None
        if machine in machines:
            raise Refusal(f"{field}: {describe(machine)} appears twice")
        machines[machine] = None
    return machines


def describe(machine: mesos.MachineID) -> str:
    return f"the machine with hostname {machine.hostname!r} and ip {machine.ip!r}"
