"""Frameworks, their offers and the operations on them."""

from __future__ import annotations

from typing import Annotated, Literal

from runrig.wire import _constraints
from runrig.wire._schema import Default, Enum, Int32, UInt32, WireMessage
from runrig.wire.mesos._common import (
    URL,
    UUID,
    AgentID,
    Attribute,
    DomainInfo,
    ExecutorID,
    FrameworkID,
    Labels,
    OfferID,
    OperationID,
    ResourceProviderID,
    TaskID,
    Unavailability,
    Value,
)
from runrig.wire.mesos._resources import DiskSourceType, Resource, VolumeOwnership
from runrig.wire.mesos._tasks import ExecutorInfo, TaskGroupInfo, TaskInfo

OperationState = Annotated[
    Literal[
        "OPERATION_UNSUPPORTED",
        "OPERATION_PENDING",
        "OPERATION_FINISHED",
        "OPERATION_FAILED",
        "OPERATION_ERROR",
        "OPERATION_DROPPED",
        "OPERATION_UNREACHABLE",
        "OPERATION_GONE_BY_OPERATOR",
        "OPERATION_RECOVERING",
        "OPERATION_UNKNOWN",
    ],
    Enum("OperationState"),
]
FrameworkCapabilityType = Annotated[
    Literal[
        "UNKNOWN",
        "REVOCABLE_RESOURCES",
        "TASK_KILLING_STATE",
        "GPU_RESOURCES",
        "SHARED_RESOURCES",
        "PARTITION_AWARE",
        "MULTI_ROLE",
        "RESERVATION_REFINEMENT",
        "REGION_AWARE",
        "PREEMPTION_AWARE",
        "DEMAND_DRIVEN",
    ],
    Enum("FrameworkInfo.Capability.Type", PREEMPTION_AWARE=1000),
]
OperationType = Annotated[
    Literal[
        "UNKNOWN",
        "LAUNCH",
        "RESERVE",
        "UNRESERVE",
        "CREATE",
        "DESTROY",
        "LAUNCH_GROUP",
        "GROW_VOLUME",
        "SHRINK_VOLUME",
        "CREATE_DISK",
        "DESTROY_DISK",
    ],
    Enum("Offer.Operation.Type", GROW_VOLUME=11),
]


class FrameworkInfo(WireMessage, frozen=True):
    class Capability(WireMessage, frozen=True):
        type: Annotated[FrameworkCapabilityType | None, 1] = None

    user: Annotated[str, 1]
    name: Annotated[str, 2]
    id: Annotated[FrameworkID | None, 3] = None
    failover_timeout: Annotated[float | None, 4, Default(0.0)] = None
    checkpoint: Annotated[bool | None, 5, Default(False)] = None
    role: Annotated[str | None, 6, Default("*")] = None
    roles: Annotated[tuple[str, ...], 12] = ()
    hostname: Annotated[str | None, 7] = None
    principal: Annotated[str | None, 8] = None
    webui_url: Annotated[str | None, 9] = None
    capabilities: Annotated[tuple[FrameworkInfo.Capability, ...], 10] = ()
    labels: Annotated[Labels | None, 11] = None
    offer_filters: Annotated[dict[str, OfferFilters] | None, 13] = None


class OfferFilters(WireMessage, frozen=True):
    class ResourceQuantities(WireMessage, frozen=True):
        quantities: Annotated[dict[str, Value.Scalar] | None, 1] = None

    class MinAllocatableResources(WireMessage, frozen=True):
        quantities: Annotated[tuple[OfferFilters.ResourceQuantities, ...], 1] = ()

    min_allocatable_resources: Annotated[OfferFilters.MinAllocatableResources | None, 1] = None


class Request(WireMessage, frozen=True):
    agent_id: Annotated[AgentID | None, 1] = None
    resources: Annotated[tuple[Resource, ...], 2] = ()
    count: Annotated[UInt32 | None, 1000, Default(1)] = None
    role: Annotated[str | None, 1001] = None
    gang: Annotated[bool | None, 1002] = None
    distinct_agents: Annotated[bool | None, 1003] = None
    constraints: Annotated[tuple[_constraints.AttributeConstraint, ...], 1004] = ()
    priority: Annotated[Int32 | None, 1005] = None
    avoided_agents: Annotated[tuple[AgentID, ...], 1006] = ()
    user: Annotated[str | None, 1007] = None  # Whose job it is for. Only the queue may set it.
    priority_by_operator: Annotated[bool | None, 1008] = None  # Read only from the queue.
    gpu_models: Annotated[tuple[str, ...], 1009] = ()
    gpu_mem: Annotated[UInt32 | None, 1010] = None  # In megabytes.
    gpu_margin: Annotated[bool | None, 1011] = None
    # Running tasks that have submitted some of the waiting jobs. Read only from the queue.
    parents: Annotated[tuple[TaskID, ...], 1012] = ()


class Offer(WireMessage, frozen=True):
    class Operation(WireMessage, frozen=True):
        class Launch(WireMessage, frozen=True):
            task_infos: Annotated[tuple[TaskInfo, ...], 1] = ()

        class LaunchGroup(WireMessage, frozen=True):
            executor: Annotated[ExecutorInfo, 1]
            task_group: Annotated[TaskGroupInfo, 2]

        class Reserve(WireMessage, frozen=True):
            source: Annotated[tuple[Resource, ...], 2] = ()
            resources: Annotated[tuple[Resource, ...], 1] = ()

        class Unreserve(WireMessage, frozen=True):
            resources: Annotated[tuple[Resource, ...], 1] = ()

        class Create(WireMessage, frozen=True):
            volumes: Annotated[tuple[Resource, ...], 1] = ()
            ownership: Annotated[VolumeOwnership | None, 1000] = None

        class Destroy(WireMessage, frozen=True):
            volumes: Annotated[tuple[Resource, ...], 1] = ()

        class GrowVolume(WireMessage, frozen=True):
            volume: Annotated[Resource, 1]
            addition: Annotated[Resource | None, 2] = None
            target: Annotated[Resource | None, 1000] = None

        class ShrinkVolume(WireMessage, frozen=True):
            volume: Annotated[Resource, 1]
            subtract: Annotated[Value.Scalar | None, 2] = None
            target: Annotated[Resource | None, 1000] = None

        class CreateDisk(WireMessage, frozen=True):
            source: Annotated[Resource, 1]
            target_type: Annotated[DiskSourceType, 2]
            target_profile: Annotated[str | None, 3] = None

        class DestroyDisk(WireMessage, frozen=True):
            source: Annotated[Resource, 1]

        type: Annotated[OperationType | None, 1] = None
        id: Annotated[OperationID | None, 12] = None
        launch: Annotated[Offer.Operation.Launch | None, 2] = None
        launch_group: Annotated[Offer.Operation.LaunchGroup | None, 7] = None
        reserve: Annotated[Offer.Operation.Reserve | None, 3] = None
        unreserve: Annotated[Offer.Operation.Unreserve | None, 4] = None
        create: Annotated[Offer.Operation.Create | None, 5] = None
        destroy: Annotated[Offer.Operation.Destroy | None, 6] = None
        grow_volume: Annotated[Offer.Operation.GrowVolume | None, 13] = None
        shrink_volume: Annotated[Offer.Operation.ShrinkVolume | None, 14] = None
        create_disk: Annotated[Offer.Operation.CreateDisk | None, 15] = None
        destroy_disk: Annotated[Offer.Operation.DestroyDisk | None, 16] = None

    id: Annotated[OfferID, 1]
    framework_id: Annotated[FrameworkID, 2]
    agent_id: Annotated[AgentID, 3]
    hostname: Annotated[str, 4]
    url: Annotated[URL | None, 8] = None
    domain: Annotated[DomainInfo | None, 11] = None
    resources: Annotated[tuple[Resource, ...], 5] = ()
    attributes: Annotated[tuple[Attribute, ...], 7] = ()
    executor_ids: Annotated[tuple[ExecutorID, ...], 6] = ()
    unavailability: Annotated[Unavailability | None, 9] = None
    allocation_info: Annotated[Resource.AllocationInfo | None, 10] = None
    # These two are only for the queue.
    user: Annotated[str | None, 1000] = None  # Whose priority displaced their own tasks for it.
    claimed: Annotated[bool | None, 1001] = None  # Tasks may have been preempted for it.


class InverseOffer(WireMessage, frozen=True):
    id: Annotated[OfferID, 1]
    framework_id: Annotated[FrameworkID, 3]
    unavailability: Annotated[Unavailability, 5]
    url: Annotated[URL | None, 2] = None
    agent_id: Annotated[AgentID | None, 4] = None
    resources: Annotated[tuple[Resource, ...], 6] = ()


class Operation(WireMessage, frozen=True):
    info: Annotated[Offer.Operation, 3]
    latest_status: Annotated[OperationStatus, 4]
    uuid: Annotated[UUID, 6]
    framework_id: Annotated[FrameworkID | None, 1] = None
    agent_id: Annotated[AgentID | None, 2] = None
    statuses: Annotated[tuple[OperationStatus, ...], 5] = ()


class OperationStatus(WireMessage, frozen=True):
    state: Annotated[OperationState, 2]
    operation_id: Annotated[OperationID | None, 1] = None
    message: Annotated[str | None, 3] = None
    converted_resources: Annotated[tuple[Resource, ...], 4] = ()
    uuid: Annotated[UUID | None, 5] = None
    agent_id: Annotated[AgentID | None, 6] = None
    resource_provider_id: Annotated[ResourceProviderID | None, 7] = None


class Filters(WireMessage, frozen=True):
    refuse_seconds: Annotated[float | None, 1, Default(5.0)] = None
