"""Which work and which requests a guarantee protects.

A role's guarantee, less what its children are given, is filled with reservations, then with tasks
and requests by falling priority. What does not fit is tried against the parent's.
"""

import bisect
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from runrig.allocation.demand import Request
from runrig.allocation.roles import Role
from runrig.preemption.workload import Work, Workload, age_order
from runrig.resources import Quantities, quantities
from runrig.resources.summary import unreserved


@dataclass(slots=True)
class _Unplaced:
    reserved: Quantities = field(default_factory=dict)
    work: dict[int, list[Work]] = field(default_factory=dict)  # By priority, oldest first.
    requests: list[tuple[Request, int]] = field(default_factory=list)


class Coverage:
    """Worked out for one top-level role at a time, and only when asked."""

    def __init__(self, workload: Workload, requests_of: Callable[[Role], list[Request]]) -> None:
        self._workload = workload
        self._requests_of = requests_of
        self._uncovered: dict[Role, set[Work]] = {}
        self._units: dict[Request, int] = {}
        self._charges: list[tuple[Role, Request, int, Quantities]] = []

    def is_covered(self, work: Work) -> bool:
        top = work.bidder.role.lineage[-2]
        return bool(top.guarantees) and work not in self._uncovered_under(top)

    def uncovered_in(self, role: Role, bucket: dict[Work, None]) -> list[Work]:
        top = role.lineage[-2]
        if not top.guarantees:
            return list(bucket)
        return list(filter(self._uncovered_under(top).__contains__, bucket))

    def units(self, request: Request) -> int:
        if (top := request.bidder.role.lineage[-2]).guarantees:
            self._uncovered_under(top)
        return self._units.get(request, 0)

    def wanted(self) -> dict[Role, Quantities]:
        """The covered demand that is neither offered nor claimed, by its guarantor."""
        wanted: dict[Role, Quantities] = {}
        with_room: dict[Request, int] = {}
        for role, request, units, charge in self._charges:
            claimed = request.earmark.count if request.earmark and request.earmark.is_claim else 0
            served = with_room.get(request, request.offered + claimed)
            with_room[request] = max(0, served - units)
            if units > served and charge:
                amounts = {name: amount * (units - served) for name, amount in charge.items()}
                quantities.add(wanted.setdefault(role, {}), amounts)
        return wanted

    def _uncovered_under(self, top: Role) -> set[Work]:
        if (uncovered := self._uncovered.get(top)) is None:
            uncovered = self._uncovered[top] = set().union(*self._fill(top).work.values())
        return uncovered

    def _fill(self, role: Role) -> _Unplaced:
        left = _Unplaced(
            dict(role.reserved), {p: list(b) for p, b in self._workload.buckets(role).items()}
        )
        left.requests = [(request, request.count) for request in self._requests_of(role)]
        pool, mixed = dict(role.guarantees), set()
        for child in role.children.values():
            below = self._fill(child)
            left.reserved = quantities.total(
                quantities.excess(left.reserved, child.reserved), below.reserved
            )
            left.requests += below.requests
            for priority, works in below.work.items():
                mixed.add(priority)
                left.work.setdefault(priority, []).extend(works)
            for name, amount in child.guarantees.items():
                pool[name] -= amount
        if not pool:
            return left
        for priority in mixed:
            left.work[priority].sort(key=age_order)
        left.reserved, pool = (
            quantities.excess(left.reserved, pool),
            {name: max(0, room - left.reserved.get(name, 0)) for name, room in pool.items()},
        )
        requests = sorted(
            left.requests, key=lambda entry: (-entry[0].need.priority, entry[0].made_at)
        )[::-1]
        left.requests = []
        for priority in sorted({*left.work, *(r.need.priority for r, _ in requests)}, reverse=True):
            if priority in left.work:
                left.work[priority] = _fill_with_work(pool, left.work[priority])
            while requests and requests[-1][0].need.priority == priority:
                request, count = requests.pop()
                if rest := count - self._fill_with_request(role, pool, request, count):
                    left.requests.append((request, rest))
        return left

    def _fill_with_request(self, role: Role, pool: Quantities, request: Request, count: int) -> int:
        resources = request.need.resources
        if pool.keys().isdisjoint(resources.scalars):
            return 0
        charge = {name: n for name, n in unreserved(resources).scalars.items() if name in pool}
        units = min([count, *(pool[name] // amount for name, amount in charge.items())])
        if not units or (request.need.gang and units < count):
            return 0
        self._units[request] = self._units.get(request, 0) + units
        self._charges.append((role, request, units, charge))
        for name, amount in charge.items():
            pool[name] -= amount * units
        return units


def _fill_with_work(pool: Quantities, works: list[Work]) -> list[Work]:
    """Take from `pool` for each that fits, in order, and return the others."""
    columns = {name: [work.charge.get(name, 0) for work in works] for name in pool}
    # Running sums find the oldest that all fit, which are most, without a step for each.
    sums = {name: [0, *itertools.accumulate(column)] for name, column in columns.items()}
    fitting = min(bisect.bisect_right(sums[name], room) - 1 for name, room in pool.items())
    for name in pool:
        pool[name] -= sums[name][fitting]
    if any(map(all, columns.values())):  # Each uses something that the guarantee names.
        uncovered = []
    else:
        uncovered = [work for work in works[:fitting] if pool.keys().isdisjoint(work.scalars)]
    rest = works[fitting:]
    if rest and any(min(column[fitting:]) > pool[name] for name, column in columns.items()):
        return uncovered + rest
    for work in rest:
        charge = work.charge
        for name, room in pool.items():
            if charge.get(name, 0) > room:
                uncovered.append(work)
                break
        else:
            if pool.keys().isdisjoint(work.scalars):
                uncovered.append(work)
            for name in pool:
                pool[name] -= charge.get(name, 0)
    return uncovered
