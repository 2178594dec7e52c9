"""A round's working state, and the plan that it ends with.

A `Snapshot` is the cluster as it would be once all that the round has decided so far has happened.
It holds only the differences from the ledger, so it is cheap to make, and to copy for a trial that
may be undone. `evict` adds an occupant's resources to what is free, and `place` takes a request's
from that. Both also move what would be consumed under each `Limit`.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import NamedTuple

from runrig._internal.resources import NOTHING, Quantities, Resources, gpus, quantities, unshared
from runrig._internal.scheduling import quota
from runrig._internal.scheduling.model import AgentLedger, Offer, ResourceRequest
from runrig._internal.scheduling.preemption.view import RoundView
from runrig._internal.scheduling.preemption.workload import Work
from runrig._internal.scheduling.roles import Role
from runrig._internal.scheduling.waivers import Waiver

Occupant = Offer | Work  # What can be made to give up its resources: rescinded, or preempted.
Units = dict[AgentLedger, int]  # How many units of one request are on each agent.

_FEW_UNITS = 64  # Up to here, the most that limits allow is found exactly.


class Limit(NamedTuple):
    """A role's own limits, or with a `user` its user limits as they bind that user."""

    role: Role
    user: str | None = None

    def binds(self, role: Role, user: str) -> bool:
        return self.user in (None, user) and self.role in role.lineage

    def taken_by(self, resources: Resources, agent: AgentLedger | None) -> Quantities:
        """Return how much of it those take. Without their agent, limits on models are left out."""
        models = agent.gpu_models if agent else ()
        if self.user is None:
            return quota.against_limits(self.role, resources, models)
        amounts = gpus.with_models(resources.scalars, models)
        return {name: n for name, n in amounts.items() if name in self.role.user_limits}


def limits_over(role: Role, user: str) -> list[Limit]:
    """Return the limits that bind a user's work in the role, the deepest first."""
    found = []
    for limited in role.lineage:
        if limited.user_limits and user:
            found.append(Limit(limited, user))
        if limited.limits:
            found.append(Limit(limited))
    return found


def user_of(occupant: Occupant) -> str:
    """Return whose it is. An offer to the job queue is that of the user whom it serves first."""
    if isinstance(occupant, Work):
        return occupant.user
    return occupant.framework_role.owner or next((request.user for request in occupant.units), "")


def _takes_margin(resources: Resources, agent: AgentLedger) -> bool:
    """Return whether work of this size has GPUs, or is too large to leave the agent's margin."""
    return "gpus" in resources.scalars or not gpus.beside_margin(agent.total).contains(resources)


class PlannedEarmark(NamedTuple):
    """An earmark that a round has decided on."""

    units: Units
    is_claim: bool


@dataclass(slots=True)
class RoundPlan:
    """What one round decides. An earmark or a victim that it does not list is over."""

    earmarks: dict[ResourceRequest, PlannedEarmark] = field(default_factory=dict)
    victims: dict[Work, ResourceRequest] = field(default_factory=dict)  # And for whom each must go.
    # Among the victims: those that a request of their own user displaces, and those that stand in
    # for other work of their user, by that work. See `own_priority`.
    displaced: set[Work] = field(default_factory=set)
    stand_ins: dict[Work, list[Work]] = field(default_factory=dict)
    # Among the earmarked units: those whose room such displaced work held.
    displacing: dict[ResourceRequest, Units] = field(default_factory=dict)
    margin_waived: set[AgentLedger] = field(default_factory=set)  # As in `Snapshot`.
    offers: list[Offer] = field(default_factory=list)  # To rescind.
    waivers: dict[ResourceRequest, Waiver] = field(default_factory=dict)  # Those that it renews.
    surplus: dict[AgentLedger, Resources] = field(default_factory=dict)  # Left over after all that.
    kept_offers: set[Offer] = field(default_factory=set)  # Those that hold covered requests.
    in_offers: dict[ResourceRequest, int] = field(default_factory=dict)  # The units that they hold.

    def earmarked_agents(self) -> set[AgentLedger]:
        return {agent for earmark in self.earmarks.values() for agent in earmark.units}


@dataclass(slots=True)
class Snapshot:
    """What would be free, and consumed under each limit, after the decisions so far."""

    view: RoundView
    free: dict[AgentLedger, Resources] = field(default_factory=dict)  # Only where it has changed.
    evicted: dict[Occupant, ResourceRequest] = field(default_factory=dict)  # And for whom.
    given_up: dict[Role, Quantities] = field(default_factory=dict)  # By each role's own frameworks.
    # Where claims take the margin of free GPUs after all. See `reprieve`.
    margin_waived: set[AgentLedger] = field(default_factory=set)
    _freed_under_limits: dict[Limit, Quantities] = field(default_factory=dict)  # May be negative.
    _claimed_under: set[Limit] = field(default_factory=set)  # Those with a unit placed.
    # What the units of each request take on each agent.
    _taken: dict[tuple[ResourceRequest, AgentLedger], Resources] = field(default_factory=dict)
    # Where a unit is placed that starts only if the GPUs that are free keep their margin.
    _with_margin: set[AgentLedger] = field(default_factory=set)
    _debts: dict[Role, float] = field(default_factory=dict)
    # For each resource, the agents in `free` that have some of it.
    _having: dict[str, dict[AgentLedger, None]] = field(default_factory=dict)

    @classmethod
    def after_departures(cls, view: RoundView) -> Snapshot:
        """Return a snapshot in which the work that is on its way out has gone."""
        snapshot = cls(view)
        for part, until in view.workload.leaving.items():
            if view.must_wait_until(until):
                holder = part.work.framework_role
                snapshot._credit(holder.role, part.work.user, part.agent, part.resources)
                given_up = snapshot.given_up.setdefault(holder.role, {})
                quantities.add(given_up, part.resources.scalars)
        return snapshot

    def copy(self) -> Snapshot:
        return Snapshot(
            self.view,
            dict(self.free),
            dict(self.evicted),
            {role: dict(amounts) for role, amounts in self.given_up.items()},
            set(self.margin_waived),
            {limit: dict(amounts) for limit, amounts in self._freed_under_limits.items()},
            set(self._claimed_under),
            dict(self._taken),
            set(self._with_margin),
            dict(self._debts),
            {name: dict(agents) for name, agents in self._having.items()},
        )

    def restore(self, copy: Snapshot) -> None:
        """Take on the state of `copy`, which must not be used afterwards."""
        for each in fields(self):
            setattr(self, each.name, getattr(copy, each.name))

    # Questions

    def free_on(self, agent: AgentLedger) -> Resources:
        """Return what would be free there. What is withheld counts, since it soon will be."""
        if (free := self.free.get(agent)) is None:
            return agent.free + agent.withheld
        return free

    def admits(self, request: ResourceRequest, agent: AgentLedger) -> bool:
        """Return whether a further unit may go there, if there is room."""
        if request.need.distinct_agents and (request, agent) in self._taken:
            return False
        return self.view.allocator.eligibility.admits(agent, request)

    def with_leftovers_for(self, request: ResourceRequest) -> list[AgentLedger]:
        """Return the agents on which evictions so far have left over enough for a unit."""
        scalars = request.need.resources.scalars
        agents = min((self._having.get(name, {}) for name in scalars), key=len, default=self.free)
        return [agent for agent in agents if quantities.covers(self.free[agent].scalars, scalars)]

    def is_leaving(self, work: Work) -> bool:
        """Return whether all of it is counted on to end anyway."""
        leaving, now = self.view.workload.leaving, self.view.now
        return bool(leaving) and all(leaving.get(part, now) > now for part in work.parts)

    def freed_by(self, occupant: Occupant) -> dict[AgentLedger, Resources]:
        """Return what evicting it would add to what is free, on each agent."""
        if isinstance(occupant, Offer):
            return {occupant.agent: unshared(occupant.resources)}
        leaving, now = self.view.workload.leaving, self.view.now
        freed: dict[AgentLedger, Resources] = {}
        for part in occupant.parts:
            if leaving.get(part, now) <= now:
                freed[part.agent] = freed.get(part.agent, NOTHING) + unshared(part.resources)
        return freed

    def debts(self) -> dict[Role, float]:
        """Return what the own frameworks of each role with work still owe, as a dominant share."""
        if not self._debts:
            self._debts = {role: self._debt_left(role) for role in self.view.workload.by_role}
        return self._debts

    def roles_by_debt(self) -> list[Role]:
        """Return the roles that have work, the largest debtor first."""
        debts = self.debts()
        return sorted(debts, key=debts.__getitem__, reverse=True)

    def shortfalls(
        self, request: ResourceRequest, resources: Resources, agent: AgentLedger | None
    ) -> dict[Limit, Quantities]:
        """Return by how much each limit would be passed if it took these, the deepest first."""
        return {
            limit: short
            for limit in limits_over(request.framework_role.role, request.user)
            if (
                short := quantities.excess(
                    limit.taken_by(resources, agent), self._left_under(limit)
                )
            )
        }

    def units_under_limits(self, request: ResourceRequest, agent: AgentLedger, units: int) -> int:
        """Return how many of `units`, which fit on the agent, the limits leave room for."""
        while units and self.shortfalls(
            request, request.part_for(self.free_on(agent), units), agent
        ):
            units = units // 2 if units > _FEW_UNITS else units - 1
        return units

    # Decisions

    def evict(self, occupants: Iterable[Occupant], request: ResourceRequest) -> None:
        """Free what these hold, for the sake of `request`."""
        for occupant in occupants:
            holder = occupant.framework_role
            self.evicted[occupant] = request
            for agent, resources in self.freed_by(occupant).items():
                self._credit(holder.role, user_of(occupant), agent, resources)
            if isinstance(occupant, Work):
                quantities.add(self.given_up.setdefault(holder.role, {}), occupant.scalars)
                self.debts()[holder.role] = self._debt_left(holder.role)

    def reprieve(self, work: Work) -> bool:
        """Undo its eviction if no claim needs what that freed. Return whether it was undone.

        Work that may take a margin does not go only to make one, since it could start again there
        at once. The claims take the margin instead, which ends the same and loses nothing.
        """
        freed = self.freed_by(work)
        short_of_margin = [
            agent
            for agent in self._with_margin.intersection(freed) - self.margin_waived
            if not gpus.has_margin(self.free_on(agent).without(freed[agent]))
        ]
        if not all(_takes_margin(freed[agent], agent) for agent in short_of_margin):
            return False
        if is_unneeded := self.give_back(work.framework_role.role, work.user, freed):
            del self.evicted[work]
            self.margin_waived.update(short_of_margin)
        return is_unneeded

    def give_back(self, role: Role, user: str, parts: dict[AgentLedger, Resources]) -> bool:
        """Leave freed resources with their holder after all, and return True.

        If a claim counts on any of them, on its agent or under a limit, do nothing.
        """
        if not all(self.free_on(agent).contains(resources) for agent, resources in parts.items()):
            return False
        for limit in self._claimed_under.intersection(limits_over(role, user)):
            taken = quantities.total(
                *(limit.taken_by(part, agent) for agent, part in parts.items())
            )
            if quantities.excess(taken, self._left_under(limit)):
                return False
        for agent, resources in parts.items():
            self._debit(role, user, agent, resources)
        return True

    def place(self, request: ResourceRequest, agent: AgentLedger, units: int) -> Resources:
        """Give units of the request their room on the agent, and return what they take."""
        resources = request.part_for(self.free_on(agent), units)
        self._debit(request.framework_role.role, request.user, agent, resources)
        self._claimed_under.update(limits_over(request.framework_role.role, request.user))
        self._taken[request, agent] = self._taken.get((request, agent), NOTHING) + resources
        if request.need.gpu_margin:
            self._with_margin.add(agent)
        return resources

    def promise(self, request: ResourceRequest, units: Units) -> None:
        """Count earmarked units under their limits, though their room is not free yet."""
        for limit in limits_over(request.framework_role.role, request.user):
            freed = self._freed_under_limits.setdefault(limit, {})
            for agent, count in units.items():
                each = limit.taken_by(request.need.resources, agent)
                quantities.add(freed, quantities.times(each, -count))

    def unplace(self, request: ResourceRequest, agent: AgentLedger, units: int) -> None:
        """Undo `place` for so many of the request's units on the agent."""
        resources = request.part_for(self._taken[request, agent], units)
        self._credit(request.framework_role.role, request.user, agent, resources)
        self._forget_taken(request, agent, resources)

    def move(
        self, request: ResourceRequest, origin: AgentLedger, target: AgentLedger, units: int
    ) -> None:
        """Move placed units between agents on which limits count them alike."""
        resources = request.part_for(self.free_on(target), units)
        self._set_free(target, self.free_on(target) - resources)
        self._set_free(origin, self.free_on(origin) + resources)
        self._taken[request, target] = self._taken.get((request, target), NOTHING) + resources
        self._forget_taken(request, origin, resources)
        if request.need.gpu_margin:
            self._with_margin.add(target)

    def _forget_taken(self, request: ResourceRequest, agent: AgentLedger, part: Resources) -> None:
        if left := self._taken.pop((request, agent)).without(part):
            self._taken[request, agent] = left

    def _debt_left(self, role: Role) -> float:
        debt = quantities.excess(self.view.own_share(role).debt, self.given_up.get(role, {}))
        return self.view.ledger.dominant_share(debt)

    def _left_under(self, limit: Limit) -> Quantities:
        """Return how far below each of these limits consumption would be. It may be negative."""
        role, user = limit
        if user is None:
            margin = quota.limit_margin(role)
        else:
            margin, ledger = dict(role.user_limits), self.view.ledger
            quota.spend(margin, ledger.usage.held(role.name, user))
            quota.spend(margin, ledger.in_offers.of(role.name, user))
        quota.spend(margin, self._freed_under_limits.get(limit, {}), -1)
        return margin

    def _set_free(self, agent: AgentLedger, resources: Resources) -> None:
        self.free[agent] = resources
        for name in agent.total.scalars:
            if name in resources.scalars:
                self._having.setdefault(name, {})[agent] = None
            elif name in self._having:
                self._having[name].pop(agent, None)

    def _credit(self, role: Role, user: str, agent: AgentLedger, resources: Resources) -> None:
        self._set_free(agent, self.free_on(agent) + unshared(resources))
        for limit in limits_over(role, user):
            freed = self._freed_under_limits.setdefault(limit, {})
            quantities.add(freed, limit.taken_by(resources, agent))

    def _debit(self, role: Role, user: str, agent: AgentLedger, resources: Resources) -> None:
        self._set_free(agent, self.free_on(agent) - unshared(resources))
        for limit in limits_over(role, user):
            freed = self._freed_under_limits.setdefault(limit, {})
            quantities.add(freed, quantities.times(limit.taken_by(resources, agent), -1))
