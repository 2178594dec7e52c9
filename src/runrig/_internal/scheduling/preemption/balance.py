"""Claims beyond guarantees, toward weighted fair shares."""

from collections.abc import Callable, Iterator

from runrig._internal.resources import Quantities, quantities
from runrig._internal.scheduling.model import Offer, ResourceRequest
from runrig._internal.scheduling.offers.sorter import precedence
from runrig._internal.scheduling.preemption.snapshot import Occupant, Snapshot
from runrig._internal.scheduling.preemption.view import ClusterView
from runrig._internal.scheduling.preemption.workload import Work
from runrig._internal.scheduling.roles import Role


def within_ideal(
    view: ClusterView, requests: list[ResourceRequest]
) -> Iterator[tuple[ResourceRequest, int]]:
    """The uncovered units with which a role would still be within its ideal share."""
    left: dict[Role, Quantities] = {}
    for request in requests:
        role = request.framework_role.role
        if role not in left:
            left[role] = quantities.excess(view.standing_of(role).ideal, _consumed(role))
        covered = quantities.times(request.need.resources.scalars, view.coverage.units(request))
        left[role] = quantities.excess(left[role], covered)
    for request in sorted(requests, key=lambda r: (precedence(r.framework_role), -r.need.priority)):
        role, scalars = request.framework_role.role, request.need.resources.scalars
        uncovered = request.count - view.coverage.units(request)
        units = min([uncovered, *(left[role].get(name, 0) // n for name, n in scalars.items())])
        if units and scalars and (units == uncovered or not request.need.gang):
            left[role] = quantities.excess(left[role], quantities.times(scalars, units))
            yield request, units


def restricted(
    room: Snapshot, allowed: Callable[[Occupant, list[Occupant]], bool]
) -> Callable[[Occupant, list[Occupant]], bool]:
    """Only from a role that has a debt, and only while it stays at or above its ideal share."""

    def still_allowed(source: Occupant, chosen: list[Occupant]) -> bool:
        if isinstance(source, Offer):
            return allowed(source, chosen)
        role = source.framework_role.role
        debt = room.view.standing_of(role).debt
        same_role = [
            other.scalars
            for other in chosen
            if isinstance(other, Work) and other.framework_role.role is role
        ]
        going = quantities.total(room.given_up.get(role, {}), source.scalars, *same_role)
        owed = debt.keys() & source.scalars
        return (
            bool(owed)
            and all(going[name] <= debt[name] for name in owed)
            and allowed(source, chosen)
        )

    return still_allowed


def _consumed(role: Role) -> Quantities:
    """By the role's own frameworks."""
    return quantities.excess(
        role.consumed, quantities.total(*(c.consumed for c in role.children.values()))
    )
