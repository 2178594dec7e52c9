"""A round's scratch paper: what would be free once all that it has decided so far has happened."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields

from runrig._internal.resources import NOTHING, Quantities, Resources, quantities, unshared
from runrig._internal.scheduling import fitting
from runrig._internal.scheduling.model import AgentLedger, FrameworkRole, Offer, ResourceRequest
from runrig._internal.scheduling.preemption.view import ClusterView
from runrig._internal.scheduling.preemption.workload import Work
from runrig._internal.scheduling.roles import Role

Occupant = Offer | Work  # What can be made to give up its resources.


@dataclass(slots=True)
class Snapshot:
    view: ClusterView
    free: dict[AgentLedger, Resources] = field(default_factory=dict)  # Where it is not `available`.
    beneath_limit: dict[Role, Quantities] = field(default_factory=dict)  # May be negative.
    taken: dict[Occupant, ResourceRequest] = field(default_factory=dict)  # And for whom.
    given_up: dict[Role, Quantities] = field(default_factory=dict)  # By each role's own frameworks.
    gained: dict[Role, Quantities] = field(default_factory=dict)
    apart: set[tuple[ResourceRequest, AgentLedger]] = field(
        default_factory=set
    )  # With distinct agents.
    _debts: dict[Role, float] = field(default_factory=dict)
    _having: dict[str, dict[AgentLedger, None]] = field(default_factory=dict)  # Of those in `free`.

    @classmethod
    def of(cls, view: ClusterView) -> "Snapshot":
        """What is on its way out counts as free."""
        room = cls(view)
        for part, until in view.workload.leaving.items():
            if view.changes_at(until):
                framework_role = part.work.framework_role
                room._credit(framework_role, part.agent, part.resources)
                quantities.add(
                    room.given_up.setdefault(framework_role.role, {}), part.resources.scalars
                )
        return room

    def copy(self) -> "Snapshot":
        beneath_limit, given_up, gained = (
            {role: dict(amounts) for role, amounts in sums.items()}
            for sums in (self.beneath_limit, self.given_up, self.gained)
        )
        return Snapshot(
            self.view,
            dict(self.free),
            beneath_limit,
            dict(self.taken),
            given_up,
            gained,
            set(self.apart),
            dict(self._debts),
            {name: dict(agents) for name, agents in self._having.items()},
        )

    def restore(self, copy: "Snapshot") -> None:
        for each in fields(self):
            setattr(self, each.name, getattr(copy, each.name))

    def admits(self, request: ResourceRequest, agent: AgentLedger) -> bool:
        """Whether a further unit may go there."""
        eligibility = self.view.allocator.eligibility
        return (request, agent) not in self.apart and eligibility.admits(agent, request)

    def on(self, agent: AgentLedger) -> Resources:
        if (free := self.free.get(agent)) is None:
            return agent.available + agent.shared + agent.withheld
        return free

    def with_leftovers_for(self, request: ResourceRequest) -> list[AgentLedger]:
        """Where what has been taken is more than was needed."""
        scalars = request.need.resources.scalars
        agents = min((self._having.get(name, {}) for name in scalars), key=len, default=self.free)
        return [agent for agent in agents if quantities.covers(self.free[agent].scalars, scalars)]

    def under(self, role: Role) -> Quantities:
        if (left := self.beneath_limit.get(role)) is None:
            left = {
                name: limit - role.consumed_or_offered(name) for name, limit in role.limits.items()
            }
            self.beneath_limit[role] = left
        return left

    def debts(self) -> dict[Role, float]:
        """What the own frameworks of each role with work still owe, as a share of the cluster."""
        if not self._debts:
            self._debts = {role: self._owed(role) for role in self.view.workload.by_role}
        return self._debts

    def by_debt(self) -> list[Role]:
        return sorted(debts := self.debts(), key=debts.__getitem__, reverse=True)

    def _owed(self, role: Role) -> float:
        debt = self.view.standing_of(role).debt
        return self.view.share_of(quantities.excess(debt, self.given_up.get(role, {})))

    def is_leaving(self, work: Work) -> bool:
        leaving, now = self.view.workload.leaving, self.view.now
        return bool(leaving) and all(leaving.get(part, now) > now for part in work.parts)

    def yields(self, source: Occupant) -> dict[AgentLedger, Resources]:
        """What taking it would add to the room."""
        if isinstance(source, Offer):
            return {source.agent: unshared(source.resources)}
        leaving, now = self.view.workload.leaving, self.view.now
        found: dict[AgentLedger, Resources] = {}
        for part in source.parts:
            if leaving.get(part, now) <= now:
                found[part.agent] = found.get(part.agent, NOTHING) + unshared(part.resources)
        return found

    def take(self, sources: Iterable[Occupant], request: ResourceRequest) -> None:
        for source in sources:
            self.taken[source] = request
            for agent, resources in self.yields(source).items():
                self._credit(source.framework_role, agent, resources)
            if isinstance(source, Work):
                quantities.add(
                    self.given_up.setdefault(source.framework_role.role, {}), source.scalars
                )
                self.debts()[source.framework_role.role] = self._owed(source.framework_role.role)

    def spare_if_unneeded(self, work: Work) -> bool:
        if spared := self.withdraw_if_unneeded(work.framework_role, self.yields(work)):
            del self.taken[work]
        return spared

    def withdraw_if_unneeded(
        self, holder: FrameworkRole, parts: dict[AgentLedger, Resources]
    ) -> bool:
        """Leave these with their holder, unless a claim counts on them, there or under a limit."""
        if not all(self.on(agent).contains(resources) for agent, resources in parts.items()):
            return False
        total = Resources.sum(parts.values())
        for role in holder.role.lineage:
            claimed_under = role.limits and any(role in gainer.lineage for gainer in self.gained)
            for name, amount in against_limit(role, total).items() if claimed_under else ():
                if amount > self.under(role)[name]:
                    return False
        for agent, resources in parts.items():
            self._debit(holder, agent, resources)
        return True

    def use(self, request: ResourceRequest, agent: AgentLedger, units: int) -> Resources:
        resources = fitting.part_for(self.on(agent), request, units)
        self._debit(request.framework_role, agent, resources)
        quantities.add(self.gained.setdefault(request.framework_role.role, {}), resources.scalars)
        if request.need.distinct_agents:
            self.apart.add((request, agent))
        return resources

    def move(
        self, request: ResourceRequest, origin: AgentLedger, target: AgentLedger, units: int
    ) -> None:
        """For plain resources, which count alike against limits wherever they are."""
        resources = fitting.part_for(self.on(target), request, units)
        self._set_free(target, self.on(target) - resources)
        self._set_free(origin, self.on(origin) + resources)
        if request.need.distinct_agents:
            self.apart ^= {(request, origin), (request, target)}

    def units_under_limits(self, request: ResourceRequest, agent: AgentLedger, units: int) -> int:
        """How many of `units`, which fit on the agent, the limits leave room for."""
        while units and self.shortfalls(request, fitting.part_for(self.on(agent), request, units)):
            units = units // 2 if units > 64 else units - 1
        return units

    def shortfalls(self, request: ResourceRequest, resources: Resources) -> dict[Role, Quantities]:
        """By how much each limit would be passed."""
        found = {}
        for role in request.framework_role.role.lineage:
            if role.limits and (
                short := quantities.excess(against_limit(role, resources), self.under(role))
            ):
                found[role] = short
        return found

    def _set_free(self, agent: AgentLedger, resources: Resources) -> None:
        self.free[agent] = resources
        for name in agent.total.scalars:
            if name in resources.scalars:
                self._having.setdefault(name, {})[agent] = None
            elif name in self._having:
                self._having[name].pop(agent, None)

    def _credit(
        self, framework_role: FrameworkRole, agent: AgentLedger, resources: Resources
    ) -> None:
        self._set_free(agent, self.on(agent) + unshared(resources))
        self._count(framework_role, resources, 1)

    def _debit(
        self, framework_role: FrameworkRole, agent: AgentLedger, resources: Resources
    ) -> None:
        self._set_free(agent, self.on(agent) - unshared(resources))
        self._count(framework_role, resources, -1)

    def _count(self, framework_role: FrameworkRole, resources: Resources, sign: int) -> None:
        for role in framework_role.role.lineage:
            for name, amount in against_limit(role, resources).items() if role.limits else ():
                self.under(role)[name] += sign * amount


def against_limit(role: Role, resources: Resources) -> Quantities:
    """A role's own reservations count against its limit whether they are used or not."""
    counted = resources if resources.plain else resources.where(lambda kind: not role.owns(kind))
    return {name: amount for name, amount in counted.scalars.items() if name in role.limits}
