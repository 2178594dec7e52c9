"""Choosing what must go so that a request really fits, on one agent and under every limit.

On one agent, occupants are added, cheapest first, until the request fits: offers, and then work in
the order of `VictimSearch._cost_of_work`. If a limit would still be passed, more are added from
beneath that limit, on any agent. For a limit on a user or on a model, those are only offers. Then
each that turns out not to be needed is reprieved, dearest first, as in Kubernetes.

Trying every agent for every unit would take too long. The search takes the first agent that needs
no victim, or else compares a few likely ones. It looks at all only if none of those will do. So it
finds cheap victims, but not always the cheapest.

One unit's victims may free enough for another unit, so `reprieve_unneeded` looks at all of a
round's victims again at its end.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from runrig._internal.resources import NOTHING, Quantities, Resources, gpus, quantities
from runrig._internal.scheduling.model import AgentLedger, Offer, ResourceRequest
from runrig._internal.scheduling.preemption.snapshot import (
    Limit,
    Occupant,
    Snapshot,
    limits_over,
    user_of,
)
from runrig._internal.scheduling.preemption.workload import Work
from runrig._internal.scheduling.roles import Role

_AGENTS_COMPARED = 3  # From each way of finding them.
_AGENTS_TRIED = 100  # Before all are indexed, which is slow.

# Whether an occupant may be evicted, beside those that are chosen already.
MayEvict = Callable[[Occupant, Collection[Occupant]], bool]


class Candidate(NamedTuple):
    """An agent, and what must be evicted for a request to fit there."""

    agent: AgentLedger
    occupants: list[Occupant]

    @property
    def victims(self) -> list[Work]:
        return [occupant for occupant in self.occupants if isinstance(occupant, Work)]


class _Trial:
    """Occupants that might go, cheapest first, and what would then be free on one agent."""

    def __init__(self, snapshot: Snapshot, agent: AgentLedger) -> None:
        self._snapshot = snapshot
        self._agent = agent
        self.free = snapshot.free_on(agent)
        self.chosen: dict[Occupant, dict[AgentLedger, Resources]] = {}  # With what each frees.

    def add(self, occupant: Occupant) -> None:
        freed = self.chosen[occupant] = self._snapshot.freed_by(occupant)
        self.free += freed.get(self._agent, NOTHING)

    def reprieve_while(self, is_enough: Callable[[], bool]) -> None:
        """Drop each occupant without which the rest is enough, starting with the dearest."""
        for occupant in reversed(list(self.chosen)):
            free_with_it, freed = self.free, self.chosen.pop(occupant)
            self.free -= freed.get(self._agent, NOTHING)
            if not is_enough() or _has_executor_among(occupant, self.chosen):
                self.free, self.chosen[occupant] = free_with_it, freed

    def makes_up(self, shortfalls: dict[Limit, Quantities]) -> bool:
        """Return whether those chosen free at least so much under each limit."""
        for limit, amounts in shortfalls.items():
            under_limit = [
                limit.taken_by(resources, agent)
                for occupant, freed in self.chosen.items()
                if limit.binds(occupant.framework_role.role, user_of(occupant))
                for agent, resources in freed.items()
            ]
            if not quantities.covers(quantities.total(*under_limit), amounts):
                return False
        return True


class VictimSearch:
    """Finds room for the units of one request. It reads the snapshot, and the caller changes it.

    Work that is `notified` already is preferred, so that victims do not change from round to round.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        request: ResourceRequest,
        notified: Collection[Work],
        may_evict: MayEvict,
        *,
        only_offers: bool = False,
    ) -> None:
        self._snapshot = snapshot
        self._view = snapshot.view
        self._request = request
        self._notified = notified
        self._may_evict = may_evict
        self._only_offers = only_offers
        self._is_limited = bool(limits_over(request.framework_role.role, request.user))
        self._last_agent: AgentLedger | None = None
        # Each of these is used up across calls, so that no agent is tried again for every unit.
        self._with_unused = self._view.unused.having(request.need.resources.scalars)
        self._reclaimable: Iterator[AgentLedger] | None = None

    def best(self, admits: Callable[[AgentLedger], bool]) -> Candidate | None:
        """Return the cheapest room for one more unit, among a few likely agents."""
        if (agent_id := self._request.need.agent_id) is not None:
            agent = self._view.ledger.agents.get(agent_id)
            return self.on(agent, 1) if agent and admits(agent) else None
        agents: list[AgentLedger] = []
        for agent in filter(admits, self._agents_with_room()):
            if candidate := self.on(agent, 1, only_offers=True):
                self._last_agent = agent
                return candidate
            if not self._only_offers and self._role_at_its_limit():
                agents = [agent]  # There is room here, and the victims may be anywhere.
                break
        if self._only_offers:
            return None
        agents += filter(admits, dict.fromkeys(self._likely_agents()))
        found = filter(None, [self.on(agent, 1) for agent in agents])
        best = min(found, key=self._cost, default=None) or self._anywhere(admits)
        self._last_agent = best.agent if best else None
        return best

    def on(self, agent: AgentLedger, units: int, *, only_offers: bool = False) -> Candidate | None:
        """Return what must go for so many units to fit there, and under every limit."""
        request, only_offers = self._request, only_offers or self._only_offers
        if request.units_in(agent.total) < units:
            return None
        trial = _Trial(self._snapshot, agent)

        def fits() -> bool:
            return request.units_in(trial.free) >= units

        if not self._add_until(fits, trial, self._occupants_of(agent, only_offers)):
            return None
        if not self._is_limited:
            trial.reprieve_while(fits)
            return Candidate(agent, list(trial.chosen))
        short = self._snapshot.shortfalls(request, request.part_for(trial.free, units), agent)
        within_limits = functools.partial(trial.makes_up, short)
        if not self._add_until(within_limits, trial, self._occupants_under(short, only_offers)):
            return None
        trial.reprieve_while(lambda: fits() and within_limits())
        return Candidate(agent, list(trial.chosen))

    # Which occupants go first

    def _cost_of_work(self, work: Work) -> tuple[bool, bool, bool, float, int, bool, float, int]:
        """Return the key that sorts the cheapest victim first."""
        return (
            work.tasks is not None,  # Tasks before executors.
            work not in self._notified,
            not work.parts[0].dying,
            -self._snapshot.debts()[work.framework_role.role],
            self._priority_of(work),
            work not in self._view.workload.idle,
            self._view.work_lost(work),
            -work.seniority[1],
        )

    def _priority_of(self, work: Work) -> int:
        """Return only an operator's priority, or a user's would shield their work from others'."""
        return work.priority

    def _cost(self, candidate: Candidate) -> tuple[object, ...]:
        """Return the key that sorts agents: by dearest victim, all work lost, and the count."""
        dearest: tuple[object, ...] = ()
        lost = []
        for work in candidate.victims:
            _, is_new, is_alive, debt, priority, is_busy, work_lost, _ = self._cost_of_work(work)
            dearest = max(dearest, (is_new, is_alive, debt, priority, is_busy))
            lost.append(work_lost)
        return dearest, sum(lost), len(lost)

    def _add_until(
        self, is_enough: Callable[[], bool], trial: _Trial, occupants: Iterator[Occupant]
    ) -> bool:
        """Add occupants to the trial until that is enough. Return False if it never is."""
        if is_enough():
            return True
        for occupant in occupants:
            if occupant not in trial.chosen and self._may_add(occupant, trial.chosen):
                trial.add(occupant)
                if is_enough():
                    return True
        return False

    def _may_add(self, occupant: Occupant, chosen: Collection[Occupant]) -> bool:
        snapshot = self._snapshot
        if occupant in snapshot.evicted or not self._may_evict(occupant, chosen):
            return False
        if isinstance(occupant, Offer):
            return True
        tasks = [part.work for part in occupant.tasks or ()]  # An executor goes only after them.
        return not snapshot.is_leaving(occupant) and all(
            task in chosen or task in snapshot.evicted or snapshot.is_leaving(task)
            for task in tasks
        )

    def _occupants_of(self, agent: AgentLedger, only_offers: bool) -> Iterator[Occupant]:
        """Yield what could go on the agent. Work that also frees a binding limit comes early."""
        yield from agent.offers
        if only_offers:
            return
        victims = sorted(self._view.victims_on(agent), key=self._cost_of_work)
        if limited := self._role_at_its_limit():
            victims.sort(
                key=lambda w: (w.tasks is not None, limited not in w.framework_role.role.lineage)
            )
        yield from victims

    def _occupants_under(
        self, shortfalls: dict[Limit, Quantities], only_offers: bool
    ) -> Iterator[Occupant]:
        """Yield what could go beneath each of these limits, on any agent."""
        for limit, short in shortfalls.items():
            offers = self._view.allocator.offers.values()
            yield from [o for o in offers if limit.binds(o.framework_role.role, user_of(o))]
            if not (only_offers or limit.user or any(map(gpus.model_in, short))):
                yield from sorted(self._victims_under(limit.role), key=self._cost_of_work)

    def _victims_under(self, top: Role | None) -> Iterator[Work]:
        """Yield the possible victims beneath a role, or anywhere, the largest debtor's first."""
        for role in self._snapshot.roles_by_debt():
            if top is None or top in role.lineage:
                yield from self._view.victims_in(role)

    def _binding_limits(self) -> Iterable[Limit]:
        """Return the limits that stand in the way of one more unit, on whichever agent."""
        request = self._request
        return (
            self._snapshot.shortfalls(request, request.need.resources, None)
            if self._is_limited
            else ()
        )

    def _role_at_its_limit(self) -> Role | None:
        """Return the deepest role whose limit for all its users is one of those."""
        return next((limit.role for limit in self._binding_limits() if not limit.user), None)

    # Which agents are tried

    def _agents_with_room(self) -> Iterator[AgentLedger]:
        """Yield the agents on which a unit might fit without a further victim."""
        if self._last_agent:
            yield self._last_agent
        yield from self._snapshot.with_leftovers_for(self._request)
        # Through a chain, since closing this generator must not close that one.
        yield from itertools.chain(self._with_unused)

    def _likely_agents(self) -> Iterator[AgentLedger]:
        """Yield the last agent used, those with most free, and those of the cheapest victims."""
        view, scalars = self._view, self._request.need.resources.scalars
        could_do = functools.partial(view.could_free, need=scalars)
        if self._last_agent:
            yield self._last_agent
        if scalars:
            scarcest = max(scalars, key=lambda n: scalars[n] / max(1, view.roles.available(n)))
            yield from filter(could_do, view.unused.with_most(scarcest, _AGENTS_COMPARED))
        victims = (
            w for w in self._victims_under(self._role_at_its_limit()) if self._may_add(w, ())
        )
        agents = (part.agent for work in victims for part in work.parts)
        promising = filter(could_do, itertools.islice(agents, _AGENTS_TRIED))
        yield from itertools.islice(promising, _AGENTS_COMPARED)

    def _anywhere(self, admits: Callable[[AgentLedger], bool]) -> Candidate | None:
        """Return the first room that can be made on any agent, whatever it costs."""
        if self._reclaimable is None:
            self._reclaimable = self._view.reclaimable.having(self._request.need.resources.scalars)
        candidates = (self.on(agent, 1) for agent in filter(admits, self._reclaimable))
        return next(filter(None, candidates), None)


def reprieve_unneeded(
    snapshot: Snapshot,
    placed: Mapping[ResourceRequest, Counter[AgentLedger]],
    notified: Collection[Work],
) -> None:
    """Reprieve every victim that the round's claims turn out not to need.

    This may move units within `placed`.
    """
    victims = (occupant for occupant in reversed(snapshot.evicted) if isinstance(occupant, Work))
    reprieve(snapshot, victims, notified)
    for request, units in placed.items():
        _move_to_leftovers(snapshot, request, units, notified)


def reprieve(snapshot: Snapshot, victims: Iterable[Work], notified: Collection[Work]) -> bool:
    """Reprieve as many as can be, and return whether any was.

    Executors are tried first, and otherwise those that have had no notice yet.
    """
    any_reprieved = False
    for work in sorted(victims, key=lambda work: (work.tasks is None, work in notified)):
        if not _has_executor_among(work, snapshot.evicted) and snapshot.reprieve(work):
            any_reprieved = True
    return any_reprieved


def _move_to_leftovers(
    snapshot: Snapshot,
    request: ResourceRequest,
    placed: Counter[AgentLedger],
    notified: Collection[Work],
) -> None:
    """Move a request's units to room that other victims leave over, where that reprieves one."""
    for target in snapshot.with_leftovers_for(request):
        for origin in [agent for agent in reversed(placed) if agent is not target]:
            units = min(placed[origin], request.units_in(snapshot.free_on(target)))
            if not (units and snapshot.admits(request, target)):
                break
            parts = snapshot.view.workload.by_agent.get(origin, ())
            victims = dict.fromkeys(part.work for part in parts if part.work in snapshot.evicted)
            is_plain = origin.total.plain and target.total.plain
            if victims and is_plain and origin.gpu_models == target.gpu_models:
                snapshot.move(request, origin, target, units)
                if reprieve(snapshot, victims, notified):
                    placed.update({origin: -units, target: units})
                else:
                    snapshot.move(request, target, origin, units)


def _has_executor_among(occupant: Occupant, others: Collection[Occupant]) -> bool:
    """Return whether it is a task whose executor is among `others`, and so must go too."""
    return isinstance(occupant, Work) and any(
        part.executor in others for part in occupant.parts if part.executor
    )
