"""The cluster as one round, or one EXPLAIN, sees it.

A view changes nothing. It works each thing out when first asked, and keeps the answer, so a round
pays only for the roles and agents that it looks at.
"""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

from runrig._internal.resources import NOTHING, Quantities, quantities
from runrig._internal.scheduling.allocator import Allocator
from runrig._internal.scheduling.model import AgentLedger, ResourceRequest
from runrig._internal.scheduling.preemption.allowances import Allowances, ModelIndex
from runrig._internal.scheduling.preemption.coverage import Coverage
from runrig._internal.scheduling.preemption.ideal_shares import (
    RoleShare,
    own_frameworks_key,
    role_shares,
)
from runrig._internal.scheduling.preemption.workload import Bucket, Standing, Work, Workload
from runrig._internal.scheduling.roles import Role
from runrig._internal.scheduling.settings import PreemptionSettings
from runrig._internal.scheduling.shares import dominant_share

_FEW_AGENTS = 50  # Quicker to look at than to sort all by another resource.


def grace_of(role: Role, settings: PreemptionSettings) -> float:
    """Return the time from a notice to the kill, for the role's work."""
    return settings.grace if role.grace_seconds is None else role.grace_seconds


def offered_by_displacing(request: ResourceRequest) -> int:
    """Return how many of its units are offered in room that its user's own work held."""
    offers = request.framework_role.offers if request.displaces and request.offered else ()
    return sum(offer.units.get(request, 0) for offer in offers if offer.claimed)


class AgentIndex:
    """Finds agents that have at least so much, without looking at all that have less."""

    def __init__(self, amounts: dict[AgentLedger, Quantities]) -> None:
        self._amounts = amounts
        self._sorted: dict[str, tuple[list[int], list[AgentLedger]]] = {}

    def having(self, need: Quantities) -> Iterator[AgentLedger]:
        """Return the agents that have `need`, those with most of the scarcest resource first."""
        agents: Iterable[AgentLedger] = self._amounts
        fewest = len(self._amounts) + 1
        for name, amount in need.items():
            negated, most_first = self._sorted_by(name)
            if (count := bisect.bisect_right(negated, -amount)) < fewest:
                agents, fewest = itertools.islice(most_first, count), count
            if fewest < _FEW_AGENTS:
                break
        return (agent for agent in agents if quantities.covers(self._amounts[agent], need))

    def with_most(self, name: str, count: int) -> list[AgentLedger]:
        """Return the `count` agents that have most of one resource."""
        return self._sorted_by(name)[1][:count]

    def _sorted_by(self, name: str) -> tuple[list[int], list[AgentLedger]]:
        """Return the amounts, negated so that they rise, and the agents in the same order."""
        if name not in self._sorted:
            negated = {agent: -has[name] for agent, has in self._amounts.items() if name in has}
            self._sorted[name] = sorted(negated.values()), sorted(negated, key=negated.__getitem__)
        return self._sorted[name]


class RoundView:
    """A read-only view of the allocator and the workload, at the time `now`.

    `displacing` has the earmarked units that have displaced their own user's work.
    """

    def __init__(
        self,
        allocator: Allocator,
        workload: Workload,
        settings: PreemptionSettings,
        now: float,
        displacing: Mapping[ResourceRequest, Counter[AgentLedger]],
    ) -> None:
        self.allocator = allocator
        self.ledger = allocator.ledger
        self.roles = allocator.ledger.roles
        self.workload = workload
        self.settings = settings
        self.now = now
        self.displacing = displacing
        self.next_change = math.inf  # When the clock alone will alter something that was looked at.
        self._models = ModelIndex(self.ledger, allocator.eligibility)
        self.coverage = Coverage(
            workload,
            lambda role: self.requests.get(role, []),
            self.allowances(),
            self._units_displacing,
        )
        self._protected_seconds: dict[Role, float] = {}
        self._shares_of_sizes: dict[int, float] = {}
        self._victims: dict[AgentLedger, list[Work]] = {}

    def must_wait_until(self, when: float) -> bool:
        """Return whether `when` is still to come. If it is, there will be a round then."""
        if when > self.now:
            self.next_change = min(self.next_change, when)
        return when > self.now

    def continue_next_round(self) -> None:
        """Ask for another round after the interval, even if nothing changes."""
        self.must_wait_until(self.now + self.settings.interval)

    # Demand and shares

    def allowances(self, *, with_offers: bool = False) -> Allowances:
        """Return what budgets, user limits and model limits allow, with nothing taken off yet."""
        return Allowances(self.ledger, self._models, with_offers=with_offers)

    def _units_displacing(self, request: ResourceRequest) -> int:
        """Return how many of its units have displaced work, and are earmarked or offered."""
        earmarked = self.displacing[request].total() if request in self.displacing else 0
        return earmarked + offered_by_displacing(request)

    def is_demand(self, request: ResourceRequest) -> bool:
        """Return False if it could never fit, or its budget is spent."""
        return self.allocator.eligibility.could_ever_fit(
            request
        ) and not self.ledger.usage.spent_budget(request.framework_role.role.name, request.user)

    @cached_property
    def requests(self) -> dict[Role, list[ResourceRequest]]:
        """The requests that count as demand, by role."""
        found: dict[Role, list[ResourceRequest]] = {}
        for framework_role in self.ledger.requesting:
            counted = filter(self.is_demand, framework_role.demand.requests)
            found.setdefault(framework_role.role, []).extend(counted)
        return found

    @cached_property
    def allowed_units(self) -> dict[ResourceRequest, int]:
        """How many units of each of `requests` its user limits and model limits allow."""
        take = self.allowances().take
        return {r: take(r, r.count) for of_role in self.requests.values() for r in of_role}

    @cached_property
    def role_shares(self) -> dict[str, RoleShare]:
        """Each role's demand, ideal share and debt, by name."""
        return role_shares(self.ledger, self.allowed_units, self._is_preemptible, self.settings)

    def own_share(self, role: Role) -> RoleShare:
        """Return the share of the role's own frameworks, without its sub-roles."""
        return self.role_shares.get(own_frameworks_key(role)) or RoleShare()

    def size_of(self, scalars: Quantities) -> float:
        """Return how large a part of the cluster this is, in any resource.

        Those that fair sharing excludes count too, since this ranks nobody.
        """
        return dominant_share(scalars, self.roles.capacity)

    # Possible victims: work that is uncovered, not exempt, and has had its minimum run time

    def work_lost(self, work: Work) -> float:
        """Return what killing it would waste: its age times its dominant share, unless idle."""
        if work in self.workload.idle:
            return 0.0
        size = id(work.scalars)  # Work of one size shares them, and none ends during a round.
        if (share := self._shares_of_sizes.get(size)) is None:
            share = self._shares_of_sizes[size] = self.ledger.dominant_share(work.scalars)
        return (self.now - work.seniority[0]) * share

    def victims_in(self, role: Role) -> Iterator[Work]:
        """Yield the possible victims of a role's own frameworks, by rising priority.

        Within a priority, the idle come first and then the youngest.
        """
        if self._protected_for(role) == math.inf:
            return
        buckets = self.workload.buckets(role)
        for priority in sorted(buckets):
            uncovered = self.coverage.uncovered_in(role, buckets[priority])
            if idle := self._idle_by_bucket.get(buckets[priority]):
                busy = itertools.filterfalse(self.workload.idle.__contains__, uncovered)
                uncovered = itertools.chain(idle, busy)
            yield from filter(self.is_old_enough, uncovered)

    def victims_on(self, agent: AgentLedger) -> list[Work]:
        """Return the possible victims that have a part on the agent."""
        if (victims := self._victims.get(agent)) is None:
            parts = self.workload.by_agent.get(agent, ())
            works = dict.fromkeys([part.work for part in parts if part.work.bucket])
            uncovered = itertools.filterfalse(self.coverage.is_covered, works)
            victims = self._victims[agent] = list(filter(self.is_old_enough, uncovered))
        return victims

    def own_victims(self, standing: Standing) -> Iterator[Work]:
        """Yield a user's less urgent work, covered or not, in the order of `victims_in`."""
        if self._protected_for(standing.role) == math.inf:
            return
        idle = self.workload.idle
        for works in self.workload.below(standing):
            busy = itertools.filterfalse(idle.__contains__, reversed(works))
            in_order = itertools.chain(filter(works.__contains__, idle), busy)
            yield from filter(self.is_old_enough, in_order)

    @cached_property
    def _idle_by_bucket(self) -> dict[Bucket, list[Work]]:
        """The uncovered work that is idle."""
        found: dict[Bucket, list[Work]] = {}
        for work in self.workload.idle:
            if work.bucket and not self.coverage.is_covered(work):
                found.setdefault(work.bucket, []).append(work)
        return found

    def is_old_enough(self, work: Work) -> bool:
        """Return whether its role is preemptible, and it has had its minimum run time."""
        protected_until = work.started_at + self._protected_for(work.framework_role.role)
        return protected_until <= self.now or not self.must_wait_until(protected_until)

    def _protected_for(self, role: Role) -> float:
        """Return for how many seconds the role's new work may not be preempted."""
        if (seconds := self._protected_seconds.get(role)) is None:
            seconds = role.min_run_seconds if role.preemptible else math.inf
            self._protected_seconds[role] = seconds
        return seconds

    def _is_preemptible(self, role: Role) -> bool:
        workload = self.workload
        is_all_exempt = role in workload.exempt_charge and role not in workload.by_role
        return self._protected_for(role) < math.inf and not is_all_exempt

    # Where room can be had

    def could_free(self, agent: AgentLedger, need: Quantities) -> bool:
        """Return whether the agent might have `need`, were all its possible victims gone."""
        unused, victims = self._unused_amounts.get(agent, {}), self.victims_on(agent)
        for name, amount in need.items():
            if unused.get(name, 0) + sum([w.scalars.get(name, 0) for w in victims]) < amount:
                return False
        return True

    @cached_property
    def unused(self) -> AgentIndex:
        """The open agents, by what needs no victim: what is free, offered or on its way out."""
        return AgentIndex(self._unused_amounts)

    @cached_property
    def reclaimable(self) -> AgentIndex:
        """The open agents, by what they would have with all possible victims gone. This is slow."""
        amounts = {agent: dict(unused) for agent, unused in self._unused_amounts.items()}
        for role in self.workload.by_role:
            for work in self.victims_in(role):
                for part in work.parts:
                    if part.agent in amounts:
                        quantities.add(amounts[part.agent], part.resources.scalars)
        return AgentIndex(amounts)

    @cached_property
    def _unused_amounts(self) -> dict[AgentLedger, Quantities]:
        amounts = {}
        for agent in self.ledger.agents.values():
            if not agent.open:
                continue
            amounts[agent] = agent.available.scalars
            if agent.offers or agent.withheld is not NOTHING or agent.shared is not NOTHING:
                others = [agent.withheld, agent.shared, *(o.resources for o in agent.offers)]
                amounts[agent] = quantities.total(amounts[agent], *(o.scalars for o in others))
        for part in self.workload.leaving:
            if part.agent in amounts:
                amounts[part.agent] = quantities.total(amounts[part.agent], part.resources.scalars)
        return amounts
