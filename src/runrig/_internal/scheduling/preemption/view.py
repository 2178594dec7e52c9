"""The cluster as one round sees it. It changes nothing, and works things out when asked."""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from runrig._internal.resources import NOTHING, Quantities, quantities
from runrig._internal.scheduling.allocator import Allocator
from runrig._internal.scheduling.model import AgentLedger, ResourceRequest
from runrig._internal.scheduling.preemption.coverage import Coverage
from runrig._internal.scheduling.preemption.ideal_shares import ShareNode, ideal_shares
from runrig._internal.scheduling.preemption.workload import Work, Workload
from runrig._internal.scheduling.roles import Role
from runrig._internal.scheduling.settings import PreemptionSettings

_OWN_FRAMEWORKS = "/."  # No role's name ends so.
_FEW_AGENTS = 50  # Quicker to look at than to sort all by another resource.


@dataclass(slots=True)
class RoleShare:
    """A role's demand, ideal share and debt."""

    demand: Quantities = field(default_factory=dict)
    ideal: Quantities = field(default_factory=dict)
    debt: Quantities = field(default_factory=dict)


class AgentIndex:
    """Finds agents that have at least so much, without looking at all that have less."""

    def __init__(self, amounts: dict[AgentLedger, Quantities]) -> None:
        self._amounts = amounts
        self._sorted: dict[str, tuple[list[int], list[AgentLedger]]] = {}

    def having(self, need: Quantities) -> Iterator[AgentLedger]:
        """Those with most of the scarcest resource come first."""
        agents: Iterable[AgentLedger] = self._amounts
        fewest = len(self._amounts) + 1
        for name, amount in need.items():
            negated, richest_first = self._by(name)
            if (count := bisect.bisect_right(negated, -amount)) < fewest:
                agents, fewest = itertools.islice(richest_first, count), count
            if fewest < _FEW_AGENTS:
                break
        return (agent for agent in agents if quantities.covers(self._amounts[agent], need))

    def richest(self, name: str, count: int) -> list[AgentLedger]:
        return self._by(name)[1][:count]

    def _by(self, name: str) -> tuple[list[int], list[AgentLedger]]:
        if name not in self._sorted:
            negated = {agent: -has[name] for agent, has in self._amounts.items() if name in has}
            self._sorted[name] = sorted(negated.values()), sorted(negated, key=negated.__getitem__)
        return self._sorted[name]


class ClusterView:
    def __init__(
        self, allocator: Allocator, workload: Workload, settings: PreemptionSettings, now: float
    ) -> None:
        self.allocator = allocator
        self.ledger = allocator.ledger
        self.roles = allocator.ledger.roles
        self.workload = workload
        self.settings = settings
        self.now = now
        self.next_change = math.inf  # When the clock alone will alter something that was looked at.
        self.coverage = Coverage(workload, lambda role: self.requests.get(role, []))
        self._spared_seconds: dict[Role, float] = {}
        self._victims: dict[AgentLedger, list[Work]] = {}

    def changes_at(self, when: float) -> bool:
        """Whether `when` is still to come. If so, there will be a round then."""
        if when > self.now:
            self.next_change = min(self.next_change, when)
        return when > self.now

    @cached_property
    def requests(self) -> dict[Role, list[ResourceRequest]]:
        """Those that count as demand."""
        found: dict[Role, list[ResourceRequest]] = {}
        for framework_role in self.ledger.requesting:
            possible = filter(
                self.allocator.eligibility.could_ever_fit, framework_role.demand.requests
            )
            found.setdefault(framework_role.role, []).extend(possible)
        return found

    def share_of(self, scalars: Quantities) -> float:
        share, capacity = 0.0, self.roles.capacity
        for name, amount in scalars.items():
            if (part := amount / capacity.get(name, math.inf)) > share:
                share = part
        return share

    def lost(self, work: Work) -> float:
        return (self.now - work.started_at) * self.share_of(work.scalars)

    def _is_old_enough(self, work: Work) -> bool:
        return not self.changes_at(work.started_at + self._spared_for(work.framework_role.role))

    def _spared_for(self, role: Role) -> float:
        if (seconds := self._spared_seconds.get(role)) is None:
            given = (
                r.quota.min_run_seconds for r in role.lineage if r.quota.min_run_seconds is not None
            )
            seconds = next(given, 0.0) if role.preemptible else math.inf
            self._spared_seconds[role] = seconds
        return seconds

    def victims_in(self, role: Role) -> Iterator[Work]:
        """Lowest priority first, then youngest."""
        if self._spared_for(role) == math.inf:
            return
        buckets = self.workload.buckets(role)
        for priority in sorted(buckets):
            yield from filter(
                self._is_old_enough, self.coverage.uncovered_in(role, buckets[priority])
            )

    def victims_on(self, agent: AgentLedger) -> list[Work]:
        if (victims := self._victims.get(agent)) is None:
            parts = self.workload.by_agent.get(agent, ())
            works = dict.fromkeys([part.work for part in parts if part.work.bucket])
            uncovered = itertools.filterfalse(self.coverage.is_covered, works)
            victims = self._victims[agent] = list(filter(self._is_old_enough, uncovered))
        return victims

    def could_free(self, agent: AgentLedger, need: Quantities) -> bool:
        """Whether it might have that much, if all that may be preempted there were."""
        parts = [self._loose_amounts.get(agent, {}), *(w.scalars for w in self.victims_on(agent))]
        return quantities.covers(quantities.total(*parts), need)

    @cached_property
    def loose(self) -> AgentIndex:
        """By what can be had without asking for a task: available, offered or on its way out."""
        return AgentIndex(self._loose_amounts)

    @cached_property
    def reclaimable(self) -> AgentIndex:
        """By what could be had if all that may be preempted were."""
        amounts = {agent: dict(loose) for agent, loose in self._loose_amounts.items()}
        for role in self.workload.by_role:
            for work in self.victims_in(role):
                for part in work.parts:
                    if part.agent in amounts:
                        quantities.add(amounts[part.agent], part.resources.scalars)
        return AgentIndex(amounts)

    @cached_property
    def _loose_amounts(self) -> dict[AgentLedger, Quantities]:
        amounts = {}
        for agent in self.ledger.agents.values():
            if not agent.open:
                continue
            amounts[agent] = agent.available.scalars
            if agent.offers or agent.withheld is not NOTHING or agent.shared is not NOTHING:
                others = [
                    agent.withheld,
                    agent.shared,
                    *(offer.resources for offer in agent.offers),
                ]
                amounts[agent] = quantities.total(
                    amounts[agent], *(part.scalars for part in others)
                )
        for part in self.workload.leaving:
            if part.agent in amounts:
                amounts[part.agent] = quantities.total(amounts[part.agent], part.resources.scalars)
        return amounts

    @cached_property
    def role_shares(self) -> dict[str, RoleShare]:
        """By role. A role that has sub-roles has a second entry for its own frameworks."""
        standings = {name: RoleShare() for name in self.roles.by_name}
        top = list(self.roles.root.children.values())
        pending = self._pending()
        consumed = {role: role.consumed for role in self.roles.by_name.values()}
        in_play = quantities.total(self.roles.root.consumed, *pending.values())
        for name, capacity in self.roles.capacity.items():
            if name not in in_play:
                continue
            queues = [self._queue(role, name, consumed, pending, standings) for role in top]
            settings = self.settings
            shares = ideal_shares(
                queues,
                capacity,
                dead_zone=settings.dead_zone,
                balance=settings.balance,
            )
            for role, (ideal, debt) in shares.items():
                if ideal >= 1:
                    standings[role].ideal[name] = round(ideal)
                if debt >= 1:
                    standings[role].debt[name] = round(debt)
        return standings

    def standing_of(self, role: Role) -> RoleShare:
        """That of the role's own frameworks."""
        return (
            self.role_shares.get(role.name + _OWN_FRAMEWORKS * bool(role.children)) or RoleShare()
        )

    def _pending(self) -> dict[Role, Quantities]:
        pending: dict[Role, Quantities] = {}
        for role, requests in self.requests.items():
            for request in requests:
                amounts = quantities.times(request.need.resources.scalars, request.count)
                quantities.add(pending.setdefault(role, {}), amounts)
        for role in dict.fromkeys(framework_role.role for framework_role in self.ledger.presumed):
            guarantor = next((r for r in role.lineage if r.guarantees), role)
            unmet = quantities.excess(guarantor.guarantees, guarantor.consumed)
            pending[role] = quantities.total(unmet, quantities.excess(pending.get(role, {}), unmet))
        return pending

    def _queue(
        self,
        role: Role,
        name: str,
        consumed: dict[Role, Quantities],
        pending: dict[Role, Quantities],
        standings: dict[str, RoleShare],
    ) -> ShareNode:
        queue = ShareNode(
            role.name,
            role.guarantees.get(name, 0),
            consumed[role].get(name, 0),
            pending[role].get(name, 0) if role in pending else 0,
            role.limits.get(name, math.inf),
            role.weight,
            self._spared_for(role) < math.inf
            and (role in self.workload.by_role or role not in self.workload.spared),
        )
        if role.children:
            children = [
                self._queue(c, name, consumed, pending, standings) for c in role.children.values()
            ]
            own = ShareNode(
                role.name + _OWN_FRAMEWORKS,
                queue.guarantee - sum(child.guarantee for child in children),
                max(0, queue.consumed - sum(child.consumed for child in children)),
                queue.pending,
                preemptible=queue.preemptible,
            )
            standings.setdefault(own.name, RoleShare())
            queue.children = [*children, own]
            queue.pending = sum(child.pending for child in queue.children)
        # Demand that the limit would forbid even with all uncovered work gone is no demand.
        queue.pending = min(
            queue.pending, max(0, queue.limit - min(queue.consumed, queue.guarantee))
        )
        if queue.pending:
            standings[role.name].demand[name] = int(queue.pending)
        return queue
