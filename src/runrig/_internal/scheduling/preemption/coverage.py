"""Which work and which requests a guarantee protects.

A role's guarantee, less what its children are given, is filled with reservations and the work of
spared frameworks, then with tasks and requests by falling priority. What does not fit is tried
against the parent's.
"""

import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from runrig._internal.resources import Quantities, quantities, unreserved
from runrig._internal.scheduling.model import ResourceRequest
from runrig._internal.scheduling.preemption.workload import Bucket, Work, Workload, age_order
from runrig._internal.scheduling.roles import Role


@dataclass(slots=True)
class _Unplaced:
    reserved: Quantities = field(default_factory=dict)  # With the work of spared frameworks.
    # By priority: whole buckets, and what is left of those that a guarantee has reached into.
    buckets: dict[int, list[Bucket]] = field(default_factory=dict)
    work: dict[int, list[Work]] = field(default_factory=dict)
    requests: list[tuple[ResourceRequest, int]] = field(default_factory=list)


class _Charge(NamedTuple):
    guarantor: Role
    request: ResourceRequest
    units: int
    each: Quantities


class Coverage:
    """Worked out for one top-level role at a time, and only when asked."""

    def __init__(
        self, workload: Workload, requests_of: Callable[[Role], list[ResourceRequest]]
    ) -> None:
        self._workload = workload
        self._requests_of = requests_of
        self._filled: set[Role] = set()
        self._uncovered: set[Bucket | Work] = set()
        self._units: dict[ResourceRequest, int] = {}
        self._charges: list[_Charge] = []

    def is_covered(self, work: Work) -> bool:
        uncovered = self._uncovered
        return (
            self._prepare(work.framework_role.role)
            and work.bucket not in uncovered
            and work not in uncovered
        )

    def uncovered_in(self, role: Role, bucket: Bucket) -> Iterator[Work]:
        """Youngest first."""
        if not self._prepare(role) or bucket in self._uncovered:
            return reversed(bucket.works)
        return filter(self._uncovered.__contains__, reversed(bucket.works))

    def units(self, request: ResourceRequest) -> int:
        self._prepare(request.framework_role.role)
        return self._units.get(request, 0)

    def wanted(self, in_offers: Mapping[ResourceRequest, int]) -> dict[Role, Quantities]:
        """The covered demand that is neither offered nor claimed, by its guarantor."""
        wanted: dict[Role, Quantities] = {}
        with_room: dict[ResourceRequest, int] = {}
        for role, request, units, charge in self._charges:
            claimed = request.earmark.count if request.earmark and request.earmark.is_claim else 0
            offered = max(request.offered, in_offers.get(request, 0))
            served = with_room.get(request, offered + claimed)
            with_room[request] = max(0, served - units)
            if units > served and charge:
                amounts = quantities.times(charge, units - served)
                quantities.add(wanted.setdefault(role, {}), amounts)
        return wanted

    def _prepare(self, role: Role) -> bool:
        """Return whether any guarantee bears on the role."""
        top = role.lineage[-2]
        if top.guarantees and top not in self._filled:
            self._filled.add(top)
            first = len(self._charges)
            left = self._fill(top)
            self._uncovered.update(*left.buckets.values(), *left.work.values())
            self._charges[first:] = self._within_limits(self._charges[first:], left)
        return bool(top.guarantees)

    def _within_limits(self, charges: list[_Charge], uncovered: _Unplaced) -> list[_Charge]:
        """What a limit would forbid even with all uncovered work gone is no demand."""
        rooms: dict[Role, Quantities] = {}
        allowed = []
        for charge in charges:
            request, units = charge.request, charge.units
            limited = [role for role in request.framework_role.role.lineage if role.limits]
            for role in limited:
                if role not in rooms:
                    rooms[role] = _room_under_limits(role, uncovered)
                units = _units_in(rooms[role], _against_limits(request, role), units)
            if request.need.gang and units < charge.units:
                units = 0
            for role in limited:
                _take(rooms[role], _against_limits(request, role), units)
            self._units[request] -= charge.units - units
            allowed.append(charge._replace(units=units))
        return allowed

    def _fill(self, role: Role) -> _Unplaced:
        left, pool = self._gather(role)
        if not pool:
            return left
        reserved, left.reserved = left.reserved, quantities.excess(left.reserved, pool)
        pool = {name: max(0, room - reserved.get(name, 0)) for name, room in pool.items()}
        requests = sorted(
            left.requests, key=lambda entry: (-entry[0].need.priority, entry[0].made_at)
        )
        requests.reverse()
        left.requests = []
        priorities = {
            *left.buckets,
            *left.work,
            *(request.need.priority for request, _ in requests),
        }
        for priority in sorted(priorities, reverse=True):
            buckets, works = left.buckets.get(priority, []), left.work.get(priority, [])
            left.buckets[priority], left.work[priority] = _fill_with_work(pool, buckets, works)
            while requests and requests[-1][0].need.priority == priority:
                request, count = requests.pop()
                if rest := count - self._fill_with_request(role, pool, request, count):
                    left.requests.append((request, rest))
        return left

    def _gather(self, role: Role) -> tuple[_Unplaced, Quantities]:
        """The role's own, and what its children's guarantees leave. Also the guarantee for that."""
        buckets = {priority: [bucket] for priority, bucket in self._workload.buckets(role).items()}
        requests = [(request, request.count) for request in self._requests_of(role)]
        reserved = quantities.total(role.reserved, self._workload.spared.get(role, {}))
        left, pool = _Unplaced(reserved, buckets, {}, requests), dict(role.guarantees)
        for child in role.children.values():
            below = self._fill(child)
            left.reserved = quantities.total(
                quantities.excess(left.reserved, child.reserved), below.reserved
            )
            left.requests += below.requests
            for priority, whole in below.buckets.items():
                left.buckets.setdefault(priority, []).extend(whole)
            for priority, works in below.work.items():
                left.work.setdefault(priority, []).extend(works)
            for name, amount in child.guarantees.items():
                pool[name] -= amount
        return left, pool

    def _fill_with_request(
        self, role: Role, pool: Quantities, request: ResourceRequest, count: int
    ) -> int:
        resources = request.need.resources
        if pool.keys().isdisjoint(resources.scalars):
            return 0
        charge = {name: n for name, n in unreserved(resources).scalars.items() if name in pool}
        units = _units_in(pool, charge, count)
        if not units or (request.need.gang and units < count):
            return 0
        self._units[request] = self._units.get(request, 0) + units
        self._charges.append(_Charge(role, request, units, charge))
        _take(pool, charge, units)
        return units


def _room_under_limits(role: Role, uncovered: _Unplaced) -> Quantities:
    """With only covered work left."""
    buckets = [
        bucket.charge
        for bucket in itertools.chain(*uncovered.buckets.values())
        if role in next(iter(bucket.works)).framework_role.role.lineage
    ]
    works = itertools.chain(*uncovered.work.values())
    going = quantities.total(
        *buckets, *(w.charge for w in works if role in w.framework_role.role.lineage)
    )
    staying = quantities.excess(role.consumed, going)
    return {name: max(0, limit - staying.get(name, 0)) for name, limit in role.limits.items()}


def _against_limits(request: ResourceRequest, role: Role) -> Quantities:
    """Reservations count against a limit already, and may be what meets the request."""
    scalars = unreserved(request.need.resources).scalars
    return {name: n for name, n in scalars.items() if name not in role.reserved}


def _units_in(pool: Quantities, charge: Quantities, most: int) -> int:
    return min([most, *(pool[name] // amount for name, amount in charge.items() if name in pool)])


def _fill_with_work(
    pool: Quantities, buckets: list[Bucket], works: list[Work]
) -> tuple[list[Bucket], list[Work]]:
    """Take from `pool` for each that fits, oldest first, and return the others.

    A bucket's sums settle most of it, so only work near the guarantee's edge is looked at.
    """
    hopeless = [bucket for bucket in buckets if not _fits(pool, bucket.least)]
    buckets = [bucket for bucket in buckets if _fits(pool, bucket.least)]
    if works or not all(pool.keys() & bucket.least for bucket in buckets):
        candidates = heapq.merge(_merged(buckets), sorted(works, key=age_order), key=age_order)
        return hopeless, _fill_one_by_one(pool, candidates, {})
    total = quantities.total(*(bucket.charge for bucket in buckets))
    if _fits(pool, total):
        _take(pool, total, 1)
        return hopeless, []
    least = {name: min((b.least.get(name, 0) for b in buckets), default=0) for name in pool}
    if any(total.get(name, 0) > 2 * room for name, room in pool.items()):
        return hopeless, _fill_one_by_one(pool, _merged(buckets), least)
    _take(pool, total, 1)
    youngest_first, edge = _merged(buckets, youngest_first=True), []
    while min(pool.values()) < 0:
        edge.append(work := next(youngest_first))
        _take(pool, work.charge, -1)
    return hopeless, _fill_one_by_one(pool, reversed(edge), least)


def _merged(buckets: list[Bucket], *, youngest_first: bool = False) -> Iterator[Work]:
    runs = [reversed(bucket.works) if youngest_first else iter(bucket.works) for bucket in buckets]
    return (
        runs[0]
        if len(runs) == 1
        else iter(heapq.merge(*runs, key=age_order, reverse=youngest_first))
    )


def _fill_one_by_one(pool: Quantities, works: Iterable[Work], least: Quantities) -> list[Work]:
    uncovered, remaining = [], iter(works)
    for work in remaining:
        if _fits(pool, work.charge) and not pool.keys().isdisjoint(work.scalars):
            _take(pool, work.charge, 1)
        elif _fits(pool, least):
            uncovered.append(work)
        else:
            return list(itertools.chain(uncovered, [work], remaining))
    return uncovered


def _fits(pool: Quantities, charge: Quantities) -> bool:
    for name, room in pool.items():  # noqa: SIM110 (hot; a generator takes twice as long)
        if charge.get(name, 0) > room:
            return False
    return True


def _take(pool: Quantities, charge: Quantities, times: int) -> None:
    for name in pool:
        pool[name] -= charge.get(name, 0) * times
