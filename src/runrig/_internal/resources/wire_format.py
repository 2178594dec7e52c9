"""`Resource` messages, in both reservation formats, to `Resources` and back."""

import enum
import functools
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from runrig._internal.resources.amounts import Items, Ranges, ResourceError, to_thousandths
from runrig._internal.resources.arithmetic import Resources
from runrig._internal.resources.kind import Reservations, ResourceKind
from runrig._internal.resources.names import id_problem, is_within, role_problem
from runrig.wire import mesos

Messages = tuple[mesos.Resource, ...]
_Reservation = mesos.Resource.ReservationInfo

_CACHED_VALUES = 4096
_LARGEST_CACHED = 16  # Messages in a value.


class Format(enum.IntFlag):
    """How reservations are written in a `Resource` message."""

    LEGACY = 1  # `role` and `reservation`, which cannot say more than one reservation.
    REFINED = 2  # `reservations`
    ENDPOINT = 3  # Both, as the operator API and the v0 endpoints have it.


def from_wire(messages: Messages) -> Resources:
    """Return the sum of these messages, or raise `ResourceError` if one is invalid.

    `allocation_info` is left to the caller.
    """
    try:
        return _parse_cached(messages) if len(messages) <= _LARGEST_CACHED else _parse(messages)
    except TypeError:  # Only disk.volume.source can hold a map, which has no hash. It is refused.
        return _parse(messages)


@functools.lru_cache(_CACHED_VALUES)
def to_wire(
    resources: Resources, form: Format = Format.REFINED, role: str | None = None
) -> Messages:
    """Return a message for each kind. With `role`, each has that as its `allocation_info`."""
    stamp = mesos.Resource.AllocationInfo(role) if role else None
    return tuple([_message(kind, amount, form, stamp) for kind, amount in resources.items()])


def restyle(messages: Messages, form: Format, role: str | None) -> Messages:
    """Return valid messages again, as `to_wire` would write them."""
    return to_wire(from_wire(messages), form, role)


def _parse(messages: Messages) -> Resources:
    parts: dict[ResourceKind, list[Any]] = {}
    types: dict[str, str] = {}
    for message in messages:
        try:
            amount = _amount(message)
            kind = _kind(message, amount)
        except ResourceError as error:
            raise ResourceError(f"resource {message.name!r}: {error}") from None
        if types.setdefault(kind.name, kind.type) != kind.type:
            raise ResourceError(f"resource {kind.name!r} is given with two types")
        if amount:
            parts.setdefault(kind, []).append(amount)
    return Resources({kind: _total(kind, amounts) for kind, amounts in parts.items()})


_parse_cached = functools.lru_cache(_CACHED_VALUES)(_parse)


def _total(kind: ResourceKind, amounts: list[Any]) -> Any:
    """Add up the amounts of one kind. A shared volume that is listed twice counts once."""
    if kind.type == "RANGES":
        return Ranges.of(span for ranges in amounts for span in ranges.spans)
    if kind.type == "SET":
        return Items(frozenset().union(*(items.members for items in amounts)))
    return kind.size if kind.shared else sum(amounts)


def _amount(message: mesos.Resource) -> Any:
    scalar, ranges, items = message.scalar, message.ranges, message.set
    if message.type == "SCALAR" and scalar and not (ranges or items):
        return to_thousandths(scalar.value, "scalar.value")
    if message.type == "RANGES" and ranges and not (scalar or items):
        return _checked_ranges([(span.begin, span.end) for span in ranges.range])
    if message.type == "SET" and items and not (scalar or ranges):
        if len(members := frozenset(items.item)) < len(items.item):
            raise ResourceError("set.item has a member twice")
        return Items(members)
    if message.type == "TEXT":
        raise ResourceError("type must be SCALAR, RANGES or SET")
    raise ResourceError(f"type {message.type} needs {message.type.lower()!r} and no other value")


def _checked_ranges(spans: Iterable[tuple[int, int]]) -> Ranges:
    previous_end = -1
    for begin, end in (ordered := sorted(spans)):
        if begin > end:
            raise ResourceError(f"the range {begin}-{end} ends before it begins")
        if begin <= previous_end:
            raise ResourceError(f"the range {begin}-{end} overlaps another")
        previous_end = end
    return Ranges.of(ordered)


def _kind(message: mesos.Resource, amount: Any) -> ResourceKind:
    if not message.name:
        raise ResourceError("name is empty")
    if message.provider_id:
        raise ResourceError("provider_id is set, but resource providers are not supported")
    reservations = _reservations(message)
    if message.disk:
        _check_disk(message, message.disk, reservations)
    if message.shared and not (message.disk and message.disk.persistence):
        raise ResourceError("only a persistent volume can be shared")
    return ResourceKind.of(
        message.name,
        message.type,
        reservations,
        message.disk,
        amount,
        shared=bool(message.shared),
        revocable=bool(message.revocable),
    )


def _check_disk(
    message: mesos.Resource, disk: mesos.Resource.DiskInfo, reservations: Reservations
) -> None:
    if (message.name, message.type) != ("disk", "SCALAR"):
        raise ResourceError("only the scalar resource 'disk' may have the field disk")
    if disk.source and disk.source.type not in ("PATH", "MOUNT"):
        raise ResourceError(f"disk.source.type {disk.source.type} is not supported")
    if disk.volume and disk.volume.source:
        raise ResourceError("disk.volume.source is not supported")
    if disk.persistence:
        if problem := id_problem(disk.persistence.id, "disk.persistence.id"):
            raise ResourceError(problem)
        if not reservations:
            raise ResourceError("a persistent volume must be made of reserved disk")
    elif disk.volume or not disk.source:
        raise ResourceError("disk needs persistence, or a source and no volume")


def _reservations(message: mesos.Resource) -> Reservations:
    """Return the stack of reservations, from either format, or from both if they agree."""
    role, legacy = message.role, message.reservation
    if stack := message.reservations:
        _check_stack(stack)
        if role is not None and (len(stack) > 1 or role != stack[0].role):
            raise ResourceError(f"role {role!r} disagrees with reservations")
        if legacy and (len(stack) > 1 or _dynamic(legacy, stack[0].role) != stack[0]):
            raise ResourceError("reservation disagrees with reservations")
        return stack
    if role is None or role == "*":
        if legacy:
            raise ResourceError("a reservation needs a role other than '*'")
        return ()
    if legacy and (legacy.type or legacy.role):
        raise ResourceError("reservation.type and reservation.role belong in reservations")
    stack = (_dynamic(legacy, role) if legacy else _Reservation("STATIC", role),)
    _check_stack(stack)
    return stack


def _dynamic(legacy: _Reservation, role: str | None) -> _Reservation:
    """Return a reservation in the old format as an entry of `reservations`."""
    return replace(legacy, type="DYNAMIC", role=role)


def _check_stack(stack: Reservations) -> None:
    """Check that each reservation after the first is dynamic, and for a sub-role of the last."""
    parent = None
    for reservation in stack:
        role = reservation.role
        if reservation.type not in ("STATIC", "DYNAMIC") or role is None or role == "*":
            raise ResourceError("each of reservations needs a type, and a role other than '*'")
        if problem := role_problem(role):
            raise ResourceError(problem)
        if parent and (
            reservation.type == "STATIC" or role == parent or not is_within(role, parent)
        ):
            raise ResourceError(
                f"the reservation for {role!r} must be DYNAMIC, and for a sub-role of {parent!r}"
            )
        parent = role


def _message(
    kind: ResourceKind, amount: Any, form: Format, stamp: mesos.Resource.AllocationInfo | None
) -> mesos.Resource:
    stack = kind.reservations
    legacy = form is not Format.REFINED and len(stack) <= 1
    dynamic = legacy and stack and stack[0].type == "DYNAMIC"
    scalar = ranges = items = None
    if kind.type == "SCALAR":
        scalar = mesos.Value.Scalar((kind.size if kind.shared else amount) / 1000)
    elif kind.type == "RANGES":
        ranges = mesos.Value.Ranges(tuple([mesos.Value.Range(*span) for span in amount.spans]))
    else:
        items = mesos.Value.Set(tuple(sorted(amount.members)))
    return mesos.Resource(
        kind.name,
        kind.type,
        scalar=scalar,
        ranges=ranges,
        set=items,
        role=(kind.role or "*") if legacy else None,
        allocation_info=stamp,
        reservation=replace(stack[0], type=None, role=None) if dynamic else None,
        reservations=() if legacy and form is Format.LEGACY else stack,
        disk=kind.disk,
        revocable=mesos.Resource.RevocableInfo() if kind.revocable else None,
        shared=mesos.Resource.SharedInfo() if kind.shared else None,
    )
