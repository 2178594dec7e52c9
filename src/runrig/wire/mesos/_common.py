"""Ids, times, values, labels and other small parts."""

from __future__ import annotations

from typing import Annotated, Literal

from runrig.wire._schema import Enum, Int32, Int64, UInt64, WireMessage

ValueType = Annotated[Literal["SCALAR", "RANGES", "SET", "TEXT"], Enum("Value.Type")]
SecretType = Annotated[Literal["UNKNOWN", "REFERENCE", "VALUE"], Enum("Secret.Type")]


class FrameworkID(WireMessage, frozen=True):
    value: Annotated[str, 1]


class OfferID(WireMessage, frozen=True):
    value: Annotated[str, 1]


class AgentID(WireMessage, frozen=True):
    value: Annotated[str, 1]


class TaskID(WireMessage, frozen=True):
    value: Annotated[str, 1]


class ExecutorID(WireMessage, frozen=True):
    value: Annotated[str, 1]


class ContainerID(WireMessage, frozen=True):
    value: Annotated[str, 1]
    parent: Annotated[ContainerID | None, 2] = None


class ResourceProviderID(WireMessage, frozen=True):
    value: Annotated[str, 1]


class OperationID(WireMessage, frozen=True):
    value: Annotated[str, 1]


class TimeInfo(WireMessage, frozen=True):
    nanoseconds: Annotated[Int64, 1]


class DurationInfo(WireMessage, frozen=True):
    nanoseconds: Annotated[Int64, 1]


class Address(WireMessage, frozen=True):
    port: Annotated[Int32, 3]
    hostname: Annotated[str | None, 1] = None
    ip: Annotated[str | None, 2] = None


class URL(WireMessage, frozen=True):
    scheme: Annotated[str, 1]
    address: Annotated[Address, 2]
    path: Annotated[str | None, 3] = None
    query: Annotated[tuple[Parameter, ...], 4] = ()
    fragment: Annotated[str | None, 5] = None


class Unavailability(WireMessage, frozen=True):
    start: Annotated[TimeInfo, 1]
    duration: Annotated[DurationInfo | None, 2] = None


class DomainInfo(WireMessage, frozen=True):
    class FaultDomain(WireMessage, frozen=True):
        class RegionInfo(WireMessage, frozen=True):
            name: Annotated[str, 1]

        class ZoneInfo(WireMessage, frozen=True):
            name: Annotated[str, 1]

        region: Annotated[DomainInfo.FaultDomain.RegionInfo, 1]
        zone: Annotated[DomainInfo.FaultDomain.ZoneInfo, 2]

    fault_domain: Annotated[DomainInfo.FaultDomain | None, 1] = None


class Value(WireMessage, frozen=True):
    class Scalar(WireMessage, frozen=True):
        value: Annotated[float, 1]

    class Range(WireMessage, frozen=True):
        begin: Annotated[UInt64, 1]
        end: Annotated[UInt64, 2]

    class Ranges(WireMessage, frozen=True):
        range: Annotated[tuple[Value.Range, ...], 1] = ()

    class Set(WireMessage, frozen=True):
        item: Annotated[tuple[str, ...], 1] = ()

    class Text(WireMessage, frozen=True):
        value: Annotated[str, 1]

    type: Annotated[ValueType, 1]
    scalar: Annotated[Value.Scalar | None, 2] = None
    ranges: Annotated[Value.Ranges | None, 3] = None
    set: Annotated[Value.Set | None, 4] = None
    text: Annotated[Value.Text | None, 5] = None


class Attribute(WireMessage, frozen=True):
    name: Annotated[str, 1]
    type: Annotated[ValueType, 2]
    scalar: Annotated[Value.Scalar | None, 3] = None
    ranges: Annotated[Value.Ranges | None, 4] = None
    set: Annotated[Value.Set | None, 6] = None
    text: Annotated[Value.Text | None, 5] = None


class UUID(WireMessage, frozen=True):
    value: Annotated[bytes, 1]


class Parameter(WireMessage, frozen=True):
    key: Annotated[str, 1]
    value: Annotated[str, 2]


class Parameters(WireMessage, frozen=True):
    parameter: Annotated[tuple[Parameter, ...], 1] = ()


class Credential(WireMessage, frozen=True):
    principal: Annotated[str, 1]
    secret: Annotated[str | None, 2] = None


class Credentials(WireMessage, frozen=True):
    credentials: Annotated[tuple[Credential, ...], 1] = ()


class Secret(WireMessage, frozen=True):
    class Reference(WireMessage, frozen=True):
        name: Annotated[str, 1]
        key: Annotated[str | None, 2] = None

    class Value(WireMessage, frozen=True):
        data: Annotated[bytes, 1]

    type: Annotated[SecretType | None, 1] = None
    reference: Annotated[Secret.Reference | None, 2] = None
    value: Annotated[Secret.Value | None, 3] = None


class Labels(WireMessage, frozen=True):
    labels: Annotated[tuple[Label, ...], 1] = ()


class Label(WireMessage, frozen=True):
    key: Annotated[str, 1]
    value: Annotated[str | None, 2] = None
