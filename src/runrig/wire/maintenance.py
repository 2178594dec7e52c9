"""Maintenance schedules."""

from __future__ import annotations

from typing import Annotated

from runrig.wire import allocator, mesos
from runrig.wire._schema import WireMessage


class Window(WireMessage, frozen=True):
    unavailability: Annotated[mesos.Unavailability, 2]
    machine_ids: Annotated[tuple[mesos.MachineID, ...], 1] = ()


class Schedule(WireMessage, frozen=True):
    windows: Annotated[tuple[Window, ...], 1] = ()


class ClusterStatus(WireMessage, frozen=True):
    class DrainingMachine(WireMessage, frozen=True):
        id: Annotated[mesos.MachineID, 1]
        statuses: Annotated[tuple[allocator.InverseOfferStatus, ...], 2] = ()

    draining_machines: Annotated[tuple[ClusterStatus.DrainingMachine, ...], 1] = ()
    down_machines: Annotated[tuple[mesos.MachineID, ...], 2] = ()
