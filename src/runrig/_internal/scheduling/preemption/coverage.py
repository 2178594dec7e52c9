"""Which running work and which requests a guarantee protects.

Covered work is never a victim, and a covered request may claim room. To find them, each role's
guarantee, less what its children are given, is treated as a *pool* and filled:

1. with its reservations and its exempt work, which cannot be preempted anyway;
2. with its work and requests by falling priority, of which only an operator's counts. At equal
   priority, work comes first, oldest first. Something is covered if it uses a resource that the
   pool names, and fits in all of them. What falls to a user's requests goes to their most urgent.

Whatever does not fit is tried against the parent's pool, and what is left at the top is uncovered.
A request takes part only as far as its `Allowances` go. Last, covered requests are cut to what
their roles' limits would allow with all uncovered work gone.

The sums of a `Bucket` settle most of it, so only the work near a guarantee's edge is looked at.
"""

import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from runrig._internal.resources import Quantities, quantities, unreserved
from runrig._internal.scheduling.model import ResourceRequest
from runrig._internal.scheduling.preemption.allowances import Allowances
from runrig._internal.scheduling.preemption.workload import (
    Bucket,
    Standing,
    Work,
    Workload,
    age_order,
)
from runrig._internal.scheduling.quota import (
    Allowance,
    allows,
    spend,
    under_own_limits,
    units_allowed,
)
from runrig._internal.scheduling.roles import Role

_MOST_DISPLACED = 1000  # For one unit or gang. It bounds a round's pause.


@dataclass(slots=True)
class _Uncovered:
    """What no guarantee has covered so far, on the way up the tree."""

    fixed: Quantities  # Reservations and exempt work.
    # By priority: whole buckets, and what is left of those that a guarantee has reached into.
    buckets: dict[int, list[Bucket]]
    works: dict[int, list[Work]]
    requests: list[tuple[ResourceRequest, int]]  # With their units.
    displacing: list[tuple[ResourceRequest, int]]  # Likewise, those that have displaced work.


class _CoveredUnits(NamedTuple):
    """Units of a request that one role's guarantee covers."""

    guarantor: Role
    request: ResourceRequest
    units: int
    charge: Quantities  # Of each unit.


class Coverage:
    """What is covered in one round. It is worked out for a top-level role when first asked."""

    def __init__(
        self,
        workload: Workload,
        requests_of: Callable[[Role], list[ResourceRequest]],
        allowances: Allowances,
        units_displacing: Callable[[ResourceRequest], int],
    ) -> None:
        self._workload = workload
        self._requests_of = requests_of
        self._allowances = allowances
        self._units_displacing = units_displacing
        self._filled: set[Role] = set()
        self._uncovered: set[Bucket | Work] = set()
        self._pools: dict[Role, Allowance] = {}  # What is left of each.
        self._units: dict[ResourceRequest, int] = {}
        self._covered_units: list[_CoveredUnits] = []

    def is_covered(self, work: Work) -> bool:
        uncovered = self._uncovered
        return (
            self._prepare(work.framework_role.role)
            and work.bucket not in uncovered
            and work not in uncovered
        )

    def uncovered_in(self, role: Role, bucket: Bucket) -> Iterator[Work]:
        """Return the uncovered work in one of the role's buckets, youngest first."""
        if not self._prepare(role) or bucket in self._uncovered:
            return reversed(bucket.works)
        return filter(self._uncovered.__contains__, reversed(bucket.works))

    def units(self, request: ResourceRequest) -> int:
        """Return how many units of the request are covered."""
        self._prepare(request.framework_role.role)
        return self._units.get(request, 0)

    def unused(self, role: Role) -> Allowance:
        """Return what no work or request takes of the pools that the role's work may use."""
        self._prepare(role)
        return quantities.total(*(self._pools.get(guarantor, {}) for guarantor in role.lineage))

    def wanted(self, in_offers: Mapping[ResourceRequest, int]) -> dict[Role, Quantities]:
        """Return the covered demand that is neither offered nor claimed, by its guarantor.

        That leaves out what a limit keeps off a GPU model, since that model would then stand idle.
        """
        wanted: dict[Role, Quantities] = {}
        served_left: dict[ResourceRequest, int] = {}  # A request may have several guarantors.
        for guarantor, request, units, charge in self._covered_units:
            claimed = request.earmark.count if request.earmark and request.earmark.is_claim else 0
            offered = max(request.offered, in_offers.get(request, 0))
            served = served_left.get(request, offered + claimed)
            served_left[request] = max(0, served - units)
            if units > served and charge and not self._allowances.bars_a_model(request):
                amounts = quantities.times(charge, units - served)
                quantities.add(wanted.setdefault(guarantor, {}), amounts)
        return wanted

    def _prepare(self, role: Role) -> bool:
        """Fill the pools of the role's top-level tree, once. Return whether there are any."""
        top = role.lineage[-2]  # Hot, so not `top_level`.
        if top.guarantees and top not in self._filled:
            self._filled.add(top)
            first = len(self._covered_units)
            left = self._fill(top)
            self._uncovered.update(*left.buckets.values(), *left.works.values())
            self._covered_units[first:] = self._cut_to_limits(self._covered_units[first:], left)
        return bool(top.guarantees)

    def _fill(self, role: Role) -> _Uncovered:
        """Fill the pools at and beneath the role, and return what none of them covers."""
        left, pool = self._gather(role)
        if not pool:
            return left
        fixed, left.fixed = left.fixed, quantities.excess(left.fixed, pool)
        pool = self._pools[role] = {
            name: max(0, amount - fixed.get(name, 0)) for name, amount in pool.items()
        }
        requests: dict[int, dict[ResourceRequest, int]] = {}
        for request, count in sorted(left.requests, key=lambda entry: entry[0].made_at):
            requests.setdefault(request.need.priority, {})[request] = count
        left.requests = []
        for priority in sorted({*left.buckets, *left.works, *requests}, reverse=True):
            buckets, works = left.buckets.get(priority, []), left.works.get(priority, [])
            rest = left.buckets[priority], left.works[priority] = _fill_with_work(
                pool, buckets, works
            )
            if self._workload.stand_ins and any(rest):
                # A small stand-in must not slip into the end of a pool that is still too short.
                slipped = self._stand_ins_among(buckets, works) - self._stand_ins_among(*rest)
                for work in sorted(slipped, key=age_order):
                    spend(pool, work.charge, -1)
                    left.works[priority].append(work)
            if left.displacing:
                _keep_for_displacing(pool, left.displacing, priority)
            if priority in requests:
                left.requests += self._fill_with_requests(role, pool, requests[priority])
        return left

    def _stand_ins_among(self, buckets: list[Bucket], works: list[Work]) -> set[Work]:
        stand_ins = self._workload.stand_ins
        return {w for w in stand_ins if w.parts and w.bucket in buckets} | stand_ins.intersection(
            works
        )

    def _gather(self, role: Role) -> tuple[_Uncovered, Allowance]:
        """Return all that competes for the role's pool, and the pool.

        That is its own work and requests, and what its children's pools have left uncovered.
        """
        left = _Uncovered(
            fixed=quantities.total(role.reserved, self._workload.exempt_charge.get(role, {})),
            buckets={priority: [b] for priority, b in self._workload.buckets(role).items()},
            works={},
            requests=[],
            displacing=[],
        )
        for request in self._requests_of(role):
            units = request.count
            if request.displaces and (displacing := self._units_displacing(request)):
                units -= displacing
                left.displacing.append((request, displacing))
            if units > 0:
                left.requests.append((request, units))
        pool = dict(role.guarantees)
        for child in role.children.values():
            below = self._fill(child)
            # `role.reserved` includes the child's, of which only the uncovered part is passed up.
            not_the_childs = quantities.excess(left.fixed, child.reserved)
            left.fixed = quantities.total(not_the_childs, below.fixed)
            left.requests += below.requests
            left.displacing += below.displacing
            for priority, buckets in below.buckets.items():
                left.buckets.setdefault(priority, []).extend(buckets)
            for priority, works in below.works.items():
                left.works.setdefault(priority, []).extend(works)
            spend(pool, child.guarantees)
        return left, pool

    def _fill_with_requests(
        self, role: Role, pool: Allowance, counts: dict[ResourceRequest, int]
    ) -> list[tuple[ResourceRequest, int]]:
        """Cover the units that fit in the pool, and return the rest.

        The oldest requests go first. Each user then divides their part by their own priorities.
        """
        charges = {request: _charge(request, pool) for request in counts}
        covered: dict[ResourceRequest, int] = {}
        by_user: dict[str, list[ResourceRequest]] = {}

        def cover(request: ResourceRequest) -> None:
            units = units_allowed(pool, charges[request], counts[request])
            uses_pool = not pool.keys().isdisjoint(request.need.resources.scalars)
            if not uses_pool or (request.need.gang and units < counts[request]):
                units = 0
            covered[request] = self._allowances.take(request, units)
            spend(pool, charges[request], covered[request])

        for request in counts:
            cover(request)
            by_user.setdefault(request.user, []).append(request)
        for own in by_user.values():
            if len(own) == 1 or len({request.need.own_priority for request in own}) == 1:
                continue
            for request in own:
                spend(pool, charges[request], -covered[request])
                covered[request] = 0
                self._allowances.give_back(request)
            for request in sorted(own, key=lambda request: -request.need.own_priority):
                cover(request)
                if not covered[request] and self._could_displace(request, pool):
                    break  # It will need what is left too.
        for request, units in covered.items():
            if units:
                self._units[request] = self._units.get(request, 0) + units
                self._covered_units.append(_CoveredUnits(role, request, units, charges[request]))
        return [(r, count - covered[r]) for r, count in counts.items() if count > covered[r]]

    def _could_displace(self, request: ResourceRequest, pool: Allowance) -> bool:
        """Return whether it would fit in the pool only with its user's less urgent work gone."""
        units = request.count if request.need.gang else 1
        short = quantities.excess(quantities.times(_charge(request, pool), units), pool)
        works = itertools.chain.from_iterable(self._workload.below(Standing.of(request)))
        for work in itertools.islice(works, _MOST_DISPLACED) if short else ():
            if not (short := quantities.excess(short, work.charge)):
                return True
        return False

    def _cut_to_limits(
        self, covered: list[_CoveredUnits], uncovered: _Uncovered
    ) -> list[_CoveredUnits]:
        """Drop the units that a limit would forbid even with all uncovered work gone."""
        allowances: dict[Role, Allowance] = {}
        allowed = []
        for entry in covered:
            request, units = entry.request, entry.units
            limited = [role for role in request.framework_role.role.lineage if role.limits]
            for role in limited:
                if role not in allowances:
                    allowances[role] = _under_limits_without(role, uncovered)
                units = units_allowed(allowances[role], _least_against_limits(request, role), units)
            if request.need.gang and units < entry.units:
                units = 0
            for role in limited:
                spend(allowances[role], _least_against_limits(request, role), units)
            self._units[request] -= entry.units - units
            allowed.append(entry._replace(units=units))
        return allowed


def _charge(request: ResourceRequest, pool: Allowance) -> Quantities:
    """Return what one unit takes of the pool."""
    return {
        name: n for name, n in unreserved(request.need.resources).scalars.items() if name in pool
    }


def _keep_for_displacing(
    pool: Allowance, displacing: list[tuple[ResourceRequest, int]], priority: int
) -> None:
    """Charge the pool for units that have displaced work, though they have not started yet.

    Other requests would otherwise be covered by the victims' part meanwhile, and claim in vain.
    """
    for request, units in displacing:
        if request.need.priority == priority:
            for name, amount in _charge(request, pool).items():
                pool[name] = max(0, pool[name] - amount * units)


def _under_limits_without(role: Role, uncovered: _Uncovered) -> Allowance:
    """Return what the role's own limits would allow, with no offers and no uncovered work."""
    going: Quantities = {}
    for bucket in itertools.chain(*uncovered.buckets.values()):
        if role in next(iter(bucket.works)).framework_role.role.lineage:
            quantities.add(going, bucket.charge)
    for work in itertools.chain(*uncovered.works.values()):
        if role in work.framework_role.role.lineage:
            quantities.add(going, work.charge)
    staying = quantities.excess(role.consumed, going)
    return under_own_limits(role, as_if=lambda _, name: staying.get(name, 0))


def _least_against_limits(request: ResourceRequest, role: Role) -> Quantities:
    """Return what a unit is sure to take of the role's limits, wherever it is placed.

    The role's reservations count against its limits already, and may be what meets the request.
    """
    scalars = unreserved(request.need.resources).scalars
    return {name: amount for name, amount in scalars.items() if name not in role.reserved}


def _fill_with_work(
    pool: Allowance, buckets: list[Bucket], works: list[Work]
) -> tuple[list[Bucket], list[Work]]:
    """Cover all work of one priority that fits in the pool, oldest first. Return the rest."""
    if len(buckets) == 1 and not works:  # As nearly always. Most fit whole, or not at all.
        (bucket,) = buckets
        if not allows(pool, bucket.least):
            return buckets, []
        if allows(pool, bucket.charge) and not pool.keys().isdisjoint(bucket.least):
            spend(pool, bucket.charge)
            return [], []
    too_large = [bucket for bucket in buckets if not allows(pool, bucket.least)]
    buckets = [bucket for bucket in buckets if allows(pool, bucket.least)]
    if works or not all(pool.keys() & bucket.least for bucket in buckets):
        # Sums settle nothing: there is single work, or work that may not use the pool at all.
        by_age = heapq.merge(_merged(buckets), sorted(works, key=age_order), key=age_order)
        return too_large, _fill_one_by_one(pool, by_age, {})
    total = quantities.total(*(bucket.charge for bucket in buckets))
    if allows(pool, total):
        spend(pool, total)
        return too_large, []
    least = {name: min((b.least.get(name, 0) for b in buckets), default=0) for name in pool}
    if any(total.get(name, 0) > 2 * amount for name, amount in pool.items()):
        # Less than half fits, so the edge is nearer to the oldest.
        return too_large, _fill_one_by_one(pool, _merged(buckets), least)
    # Most of it fits. Cover it all, and take the youngest back out until the rest does fit.
    spend(pool, total)
    youngest_first, edge = _merged(buckets, youngest_first=True), []
    while min(pool.values()) < 0:
        edge.append(work := next(youngest_first))
        spend(pool, work.charge, -1)
    return too_large, _fill_one_by_one(pool, reversed(edge), least)


def _merged(buckets: list[Bucket], *, youngest_first: bool = False) -> Iterator[Work]:
    """Return the work of all these buckets, in order of age."""
    runs = [reversed(bucket.works) if youngest_first else iter(bucket.works) for bucket in buckets]
    if len(runs) == 1:
        return runs[0]
    return iter(heapq.merge(*runs, key=age_order, reverse=youngest_first))


def _fill_one_by_one(pool: Allowance, works: Iterable[Work], least: Quantities) -> list[Work]:
    """Cover each that fits, and return the others. No charge among them is below `least`."""
    uncovered, remaining = [], iter(works)
    for work in remaining:
        if allows(pool, work.charge) and not pool.keys().isdisjoint(work.scalars):
            spend(pool, work.charge)
        elif allows(pool, least):
            uncovered.append(work)
        else:
            return list(itertools.chain(uncovered, [work], remaining))
    return uncovered
