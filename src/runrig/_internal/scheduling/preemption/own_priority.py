"""What a user's own priority does in a round: it exchanges some of their work for other of theirs.

Claims and victims are first planned as if no user had given a priority. These two steps follow, and
evict only work of the user concerned, so no number that a user gives can cost another user a task:

- `spare_urgent`: less urgent work of the same user *stands in* for a victim.
- `Displacer`: a request that no guarantee covers *displaces* its user's less urgent work.

Room that is displaced goes to its user, ahead of fair order. So that this is no way to jump the
line, it is earmarked only once a victim is due, and `_Rivals` guards what others wait for. From
then on it is kept from other claims too, or the victim would have gone for nothing.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from runrig._internal.resources import Quantities, Resources, quantities
from runrig._internal.scheduling.model import AgentLedger, Requirements, ResourceRequest
from runrig._internal.scheduling.preemption.allowances import Allowances
from runrig._internal.scheduling.preemption.satisfied_demand import SatisfiedDemand
from runrig._internal.scheduling.preemption.snapshot import (
    Limit,
    Occupant,
    PlannedEarmark,
    RoundPlan,
    Snapshot,
)
from runrig._internal.scheduling.preemption.victims import (
    Candidate,
    VictimSearch,
    reprieve,
)
from runrig._internal.scheduling.preemption.view import RoundView, grace_of, offered_by_displacing
from runrig._internal.scheduling.preemption.workload import Standing, Work
from runrig._internal.scheduling.quota import Allowance, allows, spend
from runrig._internal.scheduling.roles import Role

# These bound a round's pause. A trial is of one unit on one agent.
_FAILURES_PER_SEARCH = 200
_TRIALS_PER_USER = 500  # In each step. What has a notice already is planned again regardless.
_MOST_VICTIMS_PER_USER = 1000  # That are being displaced at one time.

Placed = dict[ResourceRequest, Counter[AgentLedger]]


class _OwnVictimSearch(VictimSearch):
    """Finds room for a request at the expense only of work below `standing`, covered or not."""

    def __init__(
        self,
        snapshot: Snapshot,
        request: ResourceRequest,
        notified: Collection[Work],
        standing: Standing,
        may_go: Callable[[Work], bool] = lambda _: True,
    ) -> None:
        def may_evict(occupant: Occupant, _: Collection[Occupant]) -> bool:
            return isinstance(occupant, Work) and may_go(occupant)

        super().__init__(snapshot, request, notified, may_evict)
        self._standing = standing
        self._failed: set[AgentLedger] = set()
        self._failures = self.trials = 0
        # It is used up across calls, so that no victim is looked at again for every unit.
        self.agents_of_victims = self.agents_of(snapshot.view.own_victims(standing))

    def first(
        self, agents: Iterable[AgentLedger], accepts: Callable[[Candidate], bool] = lambda _: True
    ) -> Candidate | None:
        """Return room for one more unit on the first of these agents that will do."""
        request = self._request
        for agent in itertools.filterfalse(self._failed.__contains__, agents):
            if self._snapshot.admits(request, agent) and request.units_in(agent.total):
                self.trials += 1
                if (candidate := self.on(agent, 1)) and accepts(candidate):
                    return candidate
                self._failures += 1
                if self._failures >= _FAILURES_PER_SEARCH:
                    break
            self._failed.add(agent)
        return None

    def agents_of(self, works: Iterable[Work]) -> Iterator[AgentLedger]:
        """Yield the agents of each in turn, until it is evicted or they have failed."""
        for work in works:
            for part in work.parts:
                while work not in self._snapshot.evicted and part.agent not in self._failed:
                    yield part.agent

    def agents_with_room(self) -> Iterator[AgentLedger]:
        """Yield agents that have room already, if a limit or the rest of a gang keeps it unused."""
        if self._request.need.gang or self._binding_limits():
            yield from self._view.unused.having(self._request.need.resources.scalars)

    def _priority_of(self, work: Work) -> int:
        return work.own_priority

    def _occupants_of(self, agent: AgentLedger, only_offers: bool) -> Iterator[Occupant]:
        parts = self._view.workload.by_agent.get(agent, ())
        works = dict.fromkeys(part.work for part in parts if part.work.is_below(self._standing))
        yield from sorted(filter(self._view.is_old_enough, works), key=self._cost_of_work)

    def _occupants_under(
        self, shortfalls: dict[Limit, Quantities], only_offers: bool
    ) -> Iterator[Occupant]:
        role, user, *_ = self._standing
        shortfalls = {
            limit: short for limit, short in shortfalls.items() if limit.binds(role, user)
        }
        if not shortfalls:
            return
        going = [work for work in self._notified if work.is_below(self._standing)]
        for work in itertools.chain(going, self._view.own_victims(self._standing)):
            if any(
                not short.keys().isdisjoint(limit.taken_by(part.resources, part.agent))
                for limit, short in shortfalls.items()
                for part in work.parts
            ):
                yield work


# Standing in for a victim


def spare_urgent(
    snapshot: Snapshot, placed: Placed, notified: Collection[Work]
) -> dict[Work, list[Work]]:
    """Exchange new victims for less urgent work of their own users, where that makes the room too.

    This may move units within `placed`. Return the stand-ins, by the work that they spare.
    """
    workload = snapshot.view.workload
    victims = [
        each
        for each in snapshot.evicted
        if isinstance(each, Work) and each not in notified and workload.has_below(each.standing)
    ]
    stand_ins: dict[Work, list[Work]] = {}
    trials = Counter[str]()
    for victim in sorted(victims, key=lambda work: -work.own_priority):
        if trials[victim.user] >= _TRIALS_PER_USER:
            continue
        trial = snapshot.copy()
        moved, tried = _place_without(victim, trial, placed, notified)
        trials[victim.user] += tried
        if moved:
            new = [w for w in trial.evicted if isinstance(w, Work) and w not in snapshot.evicted]
            if new:
                stand_ins[victim] = new
            placed.update(moved)
            snapshot.restore(trial)
    return stand_ins


def _place_without(
    victim: Work, trial: Snapshot, placed: Placed, notified: Collection[Work]
) -> tuple[Placed, int]:
    """Reprieve the victim, and place anew all units that may have had its room.

    Return where those requests' units then are, or nothing if that fails, and the count of trials.
    """
    origins, claimant = list(trial.freed_by(victim)), trial.evicted[victim]
    if not any(placed[claimant][agent] for agent in origins):  # It goes for a limit's sake.
        origins += list(+placed[claimant])[-1:]
    moved = {r: Counter(units) for r, units in placed.items() if any(units[a] for a in origins)}
    missing = Counter[ResourceRequest]()
    for (request, units), agent in itertools.product(moved.items(), origins):
        if count := units.pop(agent, 0):
            trial.unplace(request, agent, count)
            missing[request] += count
    if not reprieve(trial, [victim], ()):
        return {}, 1
    trials = 0
    for request, count in missing.items():
        search = _OwnVictimSearch(trial, request, notified, victim.standing)
        for _ in range(count):
            with_room = [agent for agent in origins if request.units_in(trial.free_on(agent))]
            leftovers = trial.with_leftovers_for(request)
            agents = itertools.chain(with_room, leftovers, search.agents_of_victims)
            if not (candidate := search.first(agents)):
                return {}, trials + search.trials
            trial.evict(candidate.occupants, request)
            trial.place(request, candidate.agent, 1)
            moved[request][candidate.agent] += 1
        trials += search.trials
    return moved, trials


# Displacing one's own work


def _may_displace(view: RoundView, request: ResourceRequest, allowances: Allowances) -> bool:
    """As for any claim, a guarantee of its role or of one above must name what it uses."""
    taker, scalars = request.framework_role, request.need.resources.scalars
    return (
        view.workload.has_below(Standing.of(request))
        and any(not role.guarantees.keys().isdisjoint(scalars) for role in taker.role.lineage)
        and not allowances.is_overdrawn(request)
        and not view.ledger.lending.is_exempt(taker.framework_id)
    )


def displacing_requests(view: RoundView) -> list[ResourceRequest]:
    """Return the requests that may displace work, each user's most urgent first."""
    allowances = view.allowances()
    found = [
        request
        for requests in view.requests.values()
        for request in requests
        if _may_displace(view, request, allowances)
    ]
    return sorted(found, key=lambda request: (request.user, -request.need.own_priority))


def is_outranked(request: ResourceRequest, works: Iterable[Work]) -> bool:
    """Return whether the request's user has ranked any of these above it."""
    return any(
        work.own_priority > request.need.own_priority
        and work.standing[:3] == Standing.of(request)[:3]
        for work in works
    )


class Displacer:
    """Plans one round's displacements: `keep_earmarked` before the claims, and `add_to` after.

    `deadlines` are those of the last round's victims.
    """

    def __init__(
        self, snapshot: Snapshot, requests: list[ResourceRequest], deadlines: Mapping[Work, float]
    ) -> None:
        self._snapshot, self._view = snapshot, snapshot.view
        self._deadlines = deadlines
        self._missing = {request: request.count for request in requests}
        self._earmarked: Placed = {request: Counter() for request in requests}
        self._victims: list[Work] = []
        self._trials = Counter[str]()
        self._unused: dict[Role, Allowance] = {}  # Of the guarantees, once displacers have grown.
        self._notified: dict[str, list[Work]] = {}  # By user.
        for work in deadlines if requests else ():
            self._notified.setdefault(work.user, []).append(work)

    def keep_earmarked(self) -> Placed:
        """Place anew the units for which a victim has been killed, and return where they are."""
        snapshot, earlier = self._snapshot, self._view.displacing
        for request in filter(earlier.__contains__, self._missing):
            units, evicted = self._earmarked[request], []
            checkpoint = snapshot.copy() if request.need.gang else None
            search = self._search(request, self._deadlines.__contains__)
            for agent in earlier[request].elements():
                if candidate := search.first([agent]):
                    snapshot.evict(candidate.occupants, request)
                    snapshot.place(request, agent, 1)
                    units[agent] += 1
                    evicted += candidate.victims
            if checkpoint and units.total() < request.count:
                snapshot.restore(checkpoint)
                units.clear()
            else:
                self._victims += evicted
                self._missing[request] -= units.total()
        return self._earmarked

    def add_to(self, plan: RoundPlan, claimed: Mapping[ResourceRequest, int]) -> None:
        """Add victims for the units beyond those `claimed`, and earmarks where a victim is due."""
        snapshot, view = self._snapshot, self._view
        satisfied = SatisfiedDemand(snapshot)
        for request, missing in self._missing.items():
            covered = claimed.get(request, 0) + offered_by_displacing(request)
            missing = max(0, missing - max(covered, request.offered))
            self._missing[request] = missing and missing - satisfied.count_free(request, missing)
        rivals = _Rivals(snapshot.copy())

        for request in self._missing:
            self._earmarked[request] += self._renew(request, rivals, only_due=True)
        for request in self._missing:
            self._renew(request, rivals, only_due=False)
        for request in self._missing:
            if not view.must_wait_until(request.backoff.until):
                units = self._find_room(request, rivals)
                if not grace_of(request.framework_role.role, view.settings):
                    self._earmarked[request] += units
        victims = [work for work in reversed(self._victims) if work in snapshot.evicted]
        reprieve(snapshot, victims, self._deadlines)

        plan.displaced = {work for work in victims if work in snapshot.evicted}
        plan.victims = {
            w: request for w, request in snapshot.evicted.items() if isinstance(w, Work)
        }
        plan.displacing = {r: dict(units) for r, units in self._earmarked.items() if units}
        for request in plan.displacing:
            units = self._earmarked[request]
            if claim := plan.earmarks.get(request):
                units.update(claim.units)
            plan.earmarks[request] = PlannedEarmark(dict(units), is_claim=True)
        plan.surplus = snapshot.free

    def _renew(
        self, request: ResourceRequest, rivals: _Rivals, *, only_due: bool
    ) -> Counter[AgentLedger]:
        """Place units where work has a notice: with `only_due`, one that has run out."""
        standing, deadlines = Standing.of(request), self._deadlines
        going = [
            work
            for work in self._notified.get(request.user, ())
            if (deadlines[work] <= self._view.now or not only_due)
            and work not in self._snapshot.evicted
            and work.is_below(standing)
        ]
        if not going:
            return Counter()
        search = self._search(request, lambda work: work in deadlines and rivals.let_go(work))
        return self._place(request, search, rivals, search.agents_of(going), self._missing[request])

    def _find_room(self, request: ResourceRequest, rivals: _Rivals) -> Counter[AgentLedger]:
        """Place units at the expense of new victims, within the bounds on one round."""
        user, missing = request.user, self._missing[request]
        trials_left = _TRIALS_PER_USER - self._trials[user]
        if trials_left <= 0 or len(self._notified.get(user, ())) >= _MOST_VICTIMS_PER_USER:
            return Counter()
        search = self._search(request, rivals.let_go)
        most = missing if request.need.gang else min(missing, trials_left)
        units = self._place(request, search, rivals, search.agents_of_victims, most)
        self._trials[user] += search.trials
        return units

    def _search(self, request: ResourceRequest, may_go: Callable[[Work], bool]) -> _OwnVictimSearch:
        standing = Standing.of(request)
        return _OwnVictimSearch(self._snapshot, request, self._deadlines, standing, may_go)

    def _place(
        self,
        request: ResourceRequest,
        search: _OwnVictimSearch,
        rivals: _Rivals,
        of_victims: Iterator[AgentLedger],
        most: int,
    ) -> Counter[AgentLedger]:
        """Place up to `most` units, or a gang whole, and return where they are."""
        snapshot, units = self._snapshot, Counter[AgentLedger]()
        is_gang, victims = request.need.gang, []
        checkpoint = snapshot.copy() if is_gang and most else None

        def accepts(candidate: Candidate) -> bool:
            return rivals.are_unharmed(snapshot, request, candidate) and (
                is_gang or self._take_cover(request, 1, candidate.victims)
            )

        for _ in range(most):
            leftovers = snapshot.with_leftovers_for(request)
            agents = itertools.chain(leftovers, search.agents_with_room(), of_victims)
            if not (candidate := search.first(agents, accepts)):
                break
            snapshot.evict(candidate.occupants, request)
            snapshot.place(request, candidate.agent, 1)
            units[candidate.agent] += 1
            victims += candidate.victims
        if checkpoint and not (units.total() == most and self._take_cover(request, most, victims)):
            snapshot.restore(checkpoint)
            return Counter()
        self._victims += victims
        self._missing[request] -= units.total()
        return units

    def _take_cover(self, request: ResourceRequest, units: int, victims: list[Work]) -> bool:
        """Give the units the part of the guarantee that their covered victims have, if any do.

        Return False if they do not fit in that and the unused part. They would be uncovered, and
        their victims would claim the room back.
        """
        coverage, role = self._view.coverage, request.framework_role.role
        if not (covered := [work.scalars for work in victims if coverage.is_covered(work)]):
            return True
        if role not in self._unused:
            self._unused[role] = coverage.unused(role)
        needed = quantities.times(request.need.resources.scalars, units)
        growth = quantities.excess(needed, quantities.total(*covered))
        if fits := allows(self._unused[role], growth):
            spend(self._unused[role], growth)
        return fits


class _Rivals:
    """The requests that other users have waiting, and what a displacement must leave to them.

    It may not take room that they lack, beyond what its victims free. And where they could run,
    work that has displaced is not displaced in turn, or rising numbers would hold room for ever.
    """

    def __init__(self, before: Snapshot) -> None:
        self._before = before  # Any displacement.
        self._waiting: dict[Requirements, ResourceRequest] = {}
        for request, units in before.view.allowed_units.items():
            if units > request.offered:
                self._waiting.setdefault(request.need, request)
        self._by_agent: dict[AgentLedger, list[ResourceRequest]] = {}

    def let_go(self, work: Work) -> bool:
        """Return whether the work may be displaced."""
        return not work.has_displaced or not any(self._on(p.agent, work.user) for p in work.parts)

    def are_unharmed(
        self, snapshot: Snapshot, request: ResourceRequest, candidate: Candidate
    ) -> bool:
        """Return False if a unit would take room that is not its user's, and that a rival lacks."""
        agent, workload, standing = candidate.agent, snapshot.view.workload, Standing.of(request)
        if not (rivals := self._on(agent, request.user)):
            return True
        own_leaving = Resources.sum(
            part.resources
            for part in workload.by_agent.get(agent, ())
            if part in workload.leaving and part.work.is_below(standing) and self.let_go(part.work)
        )
        open_to_all = self._before.free_on(agent).without(own_leaving).scalars
        freed = (snapshot.freed_by(work).get(agent) for work in candidate.victims)
        room = snapshot.free_on(agent) + Resources.sum(filter(None, freed))
        left = quantities.excess(room.scalars, request.need.resources.scalars)
        return not any(
            rival.need.resources.scalars.get(name, 0) > left.get(name, 0)
            for name in quantities.excess(open_to_all, left)
            for rival in rivals
        )

    def _on(self, agent: AgentLedger, user: str) -> list[ResourceRequest]:
        """Return the requests of users other than this one that could run on the agent."""
        if agent not in self._by_agent:
            self._by_agent[agent] = [
                request
                for request in self._waiting.values()
                if request.units_in(agent.total) and self._before.admits(request, agent)
            ]
        return [request for request in self._by_agent[agent] if request.user != user]
