"""Resources and their providers."""

from __future__ import annotations

from typing import Annotated, Literal

from runrig.wire._schema import Default, Enum, WireMessage
from runrig.wire.mesos._common import Attribute, Labels, ResourceProviderID, Value, ValueType
from runrig.wire.mesos._containers import CommandInfo, ContainerInfo, Volume

CSIPluginContainerService = Annotated[
    Literal["UNKNOWN", "CONTROLLER_SERVICE", "NODE_SERVICE"], Enum("CSIPluginContainerInfo.Service")
]
ReservationType = Annotated[
    Literal["UNKNOWN", "STATIC", "DYNAMIC"], Enum("Resource.ReservationInfo.Type")
]
DiskSourceType = Annotated[
    Literal["UNKNOWN", "PATH", "MOUNT", "BLOCK", "RAW"], Enum("Resource.DiskInfo.Source.Type")
]


class CSIPluginContainerInfo(WireMessage, frozen=True):
    services: Annotated[tuple[CSIPluginContainerService, ...], 1] = ()
    command: Annotated[CommandInfo | None, 2] = None
    resources: Annotated[tuple[Resource, ...], 3] = ()
    container: Annotated[ContainerInfo | None, 4] = None


class CSIPluginEndpoint(WireMessage, frozen=True):
    csi_service: Annotated[CSIPluginContainerService, 1]
    endpoint: Annotated[str, 2]


class CSIPluginInfo(WireMessage, frozen=True):
    type: Annotated[str, 1]
    name: Annotated[str | None, 2, Default("default")] = None
    containers: Annotated[tuple[CSIPluginContainerInfo, ...], 3] = ()
    endpoints: Annotated[tuple[CSIPluginEndpoint, ...], 4] = ()
    target_path_root: Annotated[str | None, 5] = None
    target_path_exists: Annotated[bool | None, 6] = None


class ResourceProviderInfo(WireMessage, frozen=True):
    class Storage(WireMessage, frozen=True):
        plugin: Annotated[CSIPluginInfo, 1]
        reconciliation_interval_seconds: Annotated[float | None, 2] = None

    type: Annotated[str, 3]
    name: Annotated[str, 4]
    id: Annotated[ResourceProviderID | None, 1] = None
    attributes: Annotated[tuple[Attribute, ...], 2] = ()
    default_reservations: Annotated[tuple[Resource.ReservationInfo, ...], 5] = ()
    storage: Annotated[ResourceProviderInfo.Storage | None, 6] = None


class VolumeOwnership(WireMessage, frozen=True):
    """Who owns a volume, which Mesos does not say. With neither field, its first task's user."""

    user: Annotated[str | None, 1] = None
    for_role: Annotated[bool | None, 2] = None


class Resource(WireMessage, frozen=True):
    class AllocationInfo(WireMessage, frozen=True):
        role: Annotated[str | None, 1] = None

    class ReservationInfo(WireMessage, frozen=True):
        type: Annotated[ReservationType | None, 4] = None
        role: Annotated[str | None, 3] = None
        principal: Annotated[str | None, 1] = None
        labels: Annotated[Labels | None, 2] = None

    class DiskInfo(WireMessage, frozen=True):
        class Persistence(WireMessage, frozen=True):
            id: Annotated[str, 1]
            principal: Annotated[str | None, 2] = None

        class Source(WireMessage, frozen=True):
            class Path(WireMessage, frozen=True):
                root: Annotated[str | None, 1] = None

            class Mount(WireMessage, frozen=True):
                root: Annotated[str | None, 1] = None

            type: Annotated[DiskSourceType, 1]
            path: Annotated[Resource.DiskInfo.Source.Path | None, 2] = None
            mount: Annotated[Resource.DiskInfo.Source.Mount | None, 3] = None
            vendor: Annotated[str | None, 7] = None
            id: Annotated[str | None, 4] = None
            metadata: Annotated[Labels | None, 5] = None
            profile: Annotated[str | None, 6] = None

        persistence: Annotated[Resource.DiskInfo.Persistence | None, 1] = None
        volume: Annotated[Volume | None, 2] = None
        source: Annotated[Resource.DiskInfo.Source | None, 3] = None

    class RevocableInfo(WireMessage, frozen=True):
        pass

    class SharedInfo(WireMessage, frozen=True):
        pass

    name: Annotated[str, 1]
    type: Annotated[ValueType, 2]
    provider_id: Annotated[ResourceProviderID | None, 12] = None
    scalar: Annotated[Value.Scalar | None, 3] = None
    ranges: Annotated[Value.Ranges | None, 4] = None
    set: Annotated[Value.Set | None, 5] = None
    role: Annotated[str | None, 6, Default("*")] = None
    allocation_info: Annotated[Resource.AllocationInfo | None, 11] = None
    reservation: Annotated[Resource.ReservationInfo | None, 8] = None
    reservations: Annotated[tuple[Resource.ReservationInfo, ...], 13] = ()
    disk: Annotated[Resource.DiskInfo | None, 7] = None
    revocable: Annotated[Resource.RevocableInfo | None, 9] = None
    shared: Annotated[Resource.SharedInfo | None, 10] = None
