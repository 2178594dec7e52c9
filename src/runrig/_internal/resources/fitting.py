"""How many tasks of one size fit in some resources, and which part of those they take.

Offers, preemption, EXPLAIN and the job queue all decide it here.

When nothing that is wanted names a reservation, a scalar is met from any reservation that the taker
may use, and from unreserved resources last, since others can use those. Anything else (ports, a
volume, a MOUNT disk, a named reservation) must be there exactly. What cannot be divided or
multiplied, such as a given port, serves one unit only.
"""

from collections.abc import Callable

from runrig._internal.resources.arithmetic import Resources
from runrig._internal.resources.kind import ResourceKind
from runrig._internal.resources.names import is_within

# Whether the taker may use resources of a kind. It must accept every unreserved kind.
MayUse = Callable[[ResourceKind], bool]


def is_open_to(role: str, kind: ResourceKind) -> bool:
    """Return whether `kind` is unreserved, or reserved for `role` or one of its ancestors."""
    return not kind.role or is_within(role, kind.role)


def units_in(free: Resources, wanted: Resources, may_use: MayUse) -> int:
    """Return how many times `wanted` fits in `free`."""
    most = 2**62
    for kind, amount in wanted.items():
        if kind.type != "SCALAR" or kind.size:
            units = int(may_use(kind) and free.contains(Resources({kind: amount})))
        elif free.plain:
            units = free.amount(kind) // amount
        else:
            units = sum(map(free.amount, _sources(free, wanted, kind, may_use))) // amount
        if units < most:
            if not units:
                return 0
            most = units
    return most


def part_for(free: Resources, wanted: Resources, may_use: MayUse, units: int = 1) -> Resources:
    """Return the part of `free` that `units` of `wanted` take, or as much of it as is there."""
    if units == 1 and free.plain and free.contains(wanted):
        return wanted
    taken: dict[ResourceKind, object] = {}
    for kind, amount in wanted.items():
        if kind.type != "SCALAR" or kind.size:
            whole = Resources({kind: amount})
            absent = whole.without(free)
            taken.update(whole.without(absent).items())
            continue
        missing = amount * units
        for source in _sources(free, wanted, kind, may_use):
            if part := min(missing, free.amount(source)):
                taken[source] = part
                missing -= part
    return Resources(taken)


def _sources(
    free: Resources, wanted: Resources, scalar: ResourceKind, may_use: MayUse
) -> list[ResourceKind]:
    """Return the kinds that can meet one scalar of `wanted`, in the order of taking."""
    if scalar.role or scalar.disk or not wanted.plain:
        return [scalar] if may_use(scalar) else []
    reserved = [
        kind
        for kind in free
        if kind.role and kind.name == scalar.name and kind.type == "SCALAR" and not kind.disk
    ]
    return [*filter(may_use, reserved), scalar]
