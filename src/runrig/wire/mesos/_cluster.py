"""What operators read about masters, agents and roles."""

from __future__ import annotations

from typing import Annotated, Literal

from runrig.wire._schema import Default, Enum, Int32, UInt32, UInt64, WireMessage
from runrig.wire.mesos._common import (
    Address,
    AgentID,
    Attribute,
    DomainInfo,
    DurationInfo,
    FrameworkID,
    TimeInfo,
    Unavailability,
)
from runrig.wire.mesos._resources import Resource

DrainState = Annotated[Literal["UNKNOWN", "DRAINING", "DRAINED"], Enum("DrainState")]
MachineMode = Annotated[Literal["UP", "DRAINING", "DOWN"], Enum("MachineInfo.Mode", UP=1)]
MasterCapabilityType = Annotated[
    Literal["UNKNOWN", "AGENT_UPDATE", "AGENT_DRAINING", "QUOTA_V2"],
    Enum("MasterInfo.Capability.Type"),
]
AgentCapabilityType = Annotated[
    Literal[
        "UNKNOWN",
        "MULTI_ROLE",
        "HIERARCHICAL_ROLE",
        "RESERVATION_REFINEMENT",
        "RESOURCE_PROVIDER",
        "RESIZE_VOLUME",
        "AGENT_OPERATION_FEEDBACK",
        "AGENT_DRAINING",
        "TASK_RESOURCE_LIMITS",
    ],
    Enum("AgentInfo.Capability.Type"),
]


class MachineID(WireMessage, frozen=True):
    hostname: Annotated[str | None, 1] = None
    ip: Annotated[str | None, 2] = None


class MachineInfo(WireMessage, frozen=True):
    id: Annotated[MachineID, 1]
    mode: Annotated[MachineMode | None, 2] = None
    unavailability: Annotated[Unavailability | None, 3] = None


class MasterInfo(WireMessage, frozen=True):
    class Capability(WireMessage, frozen=True):
        type: Annotated[MasterCapabilityType | None, 1] = None

    id: Annotated[str, 1]
    ip: Annotated[UInt32, 2]
    port: Annotated[UInt32, 3, Default(5050)]
    pid: Annotated[str | None, 4] = None
    hostname: Annotated[str | None, 5] = None
    version: Annotated[str | None, 6] = None
    address: Annotated[Address | None, 7] = None
    domain: Annotated[DomainInfo | None, 8] = None
    capabilities: Annotated[tuple[MasterInfo.Capability, ...], 9] = ()


class AgentInfo(WireMessage, frozen=True):
    class Capability(WireMessage, frozen=True):
        type: Annotated[AgentCapabilityType | None, 1] = None

    hostname: Annotated[str, 1]
    port: Annotated[Int32 | None, 8, Default(5051)] = None
    resources: Annotated[tuple[Resource, ...], 3] = ()
    attributes: Annotated[tuple[Attribute, ...], 5] = ()
    id: Annotated[AgentID | None, 6] = None
    domain: Annotated[DomainInfo | None, 10] = None


class RateLimit(WireMessage, frozen=True):
    principal: Annotated[str, 2]
    qps: Annotated[float | None, 1] = None
    capacity: Annotated[UInt64 | None, 3] = None


class RateLimits(WireMessage, frozen=True):
    limits: Annotated[tuple[RateLimit, ...], 1] = ()
    aggregate_default_qps: Annotated[float | None, 2] = None
    aggregate_default_capacity: Annotated[UInt64 | None, 3] = None


class WeightInfo(WireMessage, frozen=True):
    weight: Annotated[float, 1]
    role: Annotated[str | None, 2] = None


class VersionInfo(WireMessage, frozen=True):
    version: Annotated[str, 1]
    build_date: Annotated[str | None, 2] = None
    build_time: Annotated[float | None, 3] = None
    build_user: Annotated[str | None, 4] = None
    git_sha: Annotated[str | None, 5] = None
    git_branch: Annotated[str | None, 6] = None
    git_tag: Annotated[str | None, 7] = None


class Flag(WireMessage, frozen=True):
    name: Annotated[str, 1]
    value: Annotated[str | None, 2] = None


class Role(WireMessage, frozen=True):
    name: Annotated[str, 1]
    weight: Annotated[float, 2]
    frameworks: Annotated[tuple[FrameworkID, ...], 3] = ()
    resources: Annotated[tuple[Resource, ...], 4] = ()


class Metric(WireMessage, frozen=True):
    name: Annotated[str, 1]
    value: Annotated[float | None, 2] = None


class FileInfo(WireMessage, frozen=True):
    path: Annotated[str, 1]
    nlink: Annotated[Int32 | None, 2] = None
    size: Annotated[UInt64 | None, 3] = None
    mtime: Annotated[TimeInfo | None, 4] = None
    mode: Annotated[UInt32 | None, 5] = None
    uid: Annotated[str | None, 6] = None
    gid: Annotated[str | None, 7] = None


class DrainConfig(WireMessage, frozen=True):
    max_grace_period: Annotated[DurationInfo | None, 1] = None
    mark_gone: Annotated[bool | None, 2, Default(False)] = None


class DrainInfo(WireMessage, frozen=True):
    state: Annotated[DrainState, 1]
    config: Annotated[DrainConfig, 2]
