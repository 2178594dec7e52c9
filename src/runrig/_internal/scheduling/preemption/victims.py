"""Choosing what must go so that a request really fits, on one agent and under every limit."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from runrig._internal.resources import NOTHING, Quantities, Resources, quantities
from runrig._internal.scheduling import fitting
from runrig._internal.scheduling.model import AgentLedger, Offer, ResourceRequest
from runrig._internal.scheduling.preemption.snapshot import Occupant, Snapshot, against_limit
from runrig._internal.scheduling.preemption.workload import Work
from runrig._internal.scheduling.roles import Role

_AGENTS_COMPARED = 3  # From each way of finding them.
_AGENTS_TRIED = 100  # Before all are indexed, which is slow.


class Candidate(NamedTuple):
    agent: AgentLedger
    sources: list[Occupant]

    @property
    def victims(self) -> list[Work]:
        return [source for source in self.sources if isinstance(source, Work)]


class _Choice:
    """Sources that might go, cheapest first, and what would then be free on one agent."""

    def __init__(self, room: Snapshot, agent: AgentLedger) -> None:
        self._room = room
        self._agent = agent
        self.free = room.on(agent)
        self.sources: dict[Occupant, dict[AgentLedger, Resources]] = {}

    def add(self, source: Occupant) -> None:
        parts = self.sources[source] = self._room.yields(source)
        self.free += parts.get(self._agent, NOTHING)

    def spare_while(self, is_enough: Callable[[], bool]) -> None:
        """The dearest is the first to be spared."""
        for source in reversed(list(self.sources)):
            with_it, parts = self.free, self.sources.pop(source)
            self.free -= parts.get(self._agent, NOTHING)
            if not is_enough() or is_run_by(source, self.sources):
                self.free, self.sources[source] = with_it, parts

    def relieves(self, shortfalls: dict[Role, Quantities]) -> bool:
        for role, amounts in shortfalls.items():
            freed = [
                against_limit(role, resources)
                for source, parts in self.sources.items()
                if role in source.framework_role.role.lineage
                for resources in parts.values()
            ]
            if not quantities.covers(quantities.total(*freed), amounts):
                return False
        return True


class VictimSearch:
    """For one request. `allowed(source, chosen)` says what else it may take."""

    def __init__(
        self,
        room: Snapshot,
        request: ResourceRequest,
        asked: Collection[Work],
        allowed: Callable[[Occupant, list[Occupant]], bool],
        *,
        tasks_too: bool = True,
    ) -> None:
        self._room = room
        self._view = room.view
        self._request = request
        self._asked = asked
        self._allowed = allowed
        self._tasks_too = tasks_too
        scalars = request.need.resources.scalars
        self._loose = self._view.loose.having(scalars)
        self._current: AgentLedger | None = None
        self._reclaimable: Iterator[AgentLedger] | None = None

    def best(self, admits: Callable[[AgentLedger], bool]) -> Candidate | None:
        """The cheapest room for one more unit, among a few likely agents."""
        if (agent_id := self._request.need.agent_id) is not None:
            agent = self._view.ledger.agents.get(agent_id)
            return self.on(agent, 1) if agent and admits(agent) else None
        agents: list[AgentLedger] = []
        for agent in filter(admits, self._without_victims()):
            if clearing := self.on(agent, 1, tasks_too=False):
                self._current = agent
                return clearing
            if self._tasks_too and self._binding():
                agents = [agent]  # There is room here, and the victims may be anywhere.
                break
        if not self._tasks_too:
            return None
        agents += filter(admits, dict.fromkeys(self._likely_agents()))
        found = filter(None, [self.on(agent, 1) for agent in agents])
        best = min(found, key=self._cost, default=None) or self._anywhere(admits)
        self._current = best.agent if best else None
        return best

    def on(self, agent: AgentLedger, units: int, *, tasks_too: bool = True) -> Candidate | None:
        """What must go for so many units to fit there, and under every limit."""
        request, tasks_too = self._request, tasks_too and self._tasks_too
        if fitting.units_in(agent.total, request) < units:
            return None
        choice = _Choice(self._room, agent)

        def fits() -> bool:
            return fitting.units_in(choice.free, request) >= units

        if not self._add_until(fits, choice, self._sources_on(agent, tasks_too)):
            return None
        short = self._room.shortfalls(request, fitting.part_for(choice.free, request, units))
        relieved = functools.partial(choice.relieves, short)
        if not self._add_until(relieved, choice, self._sources_under(short, tasks_too)):
            return None
        choice.spare_while(lambda: fits() and relieved())
        return Candidate(agent, list(choice.sources))

    def _add_until(
        self, is_enough: Callable[[], bool], choice: _Choice, sources: Iterator[Occupant]
    ) -> bool:
        if is_enough():
            return True
        for source in sources:
            if source not in choice.sources and self._may_add(source, choice.sources):
                choice.add(source)
                if is_enough():
                    return True
        return False

    def _anywhere(self, admits: Callable[[AgentLedger], bool]) -> Candidate | None:
        if self._reclaimable is None:
            self._reclaimable = self._view.reclaimable.having(self._request.need.resources.scalars)
        clearings = (self.on(agent, 1) for agent in filter(admits, self._reclaimable))
        return next(filter(None, clearings), None)

    def order(self, work: Work) -> tuple[bool, bool, bool, float, int, float, int]:
        """Sorts the cheapest victim first."""
        return (
            work.tasks is not None,
            work not in self._asked,
            not next(iter(work.parts)).dying,
            -self._room.debts()[work.framework_role.role],
            work.priority,
            self._view.lost(work),
            -work.serial,
        )

    def _cost(self, clearing: Candidate) -> tuple[object, ...]:
        orders = [self.order(work) for work in clearing.victims]
        dearest = max((order[1:5] for order in orders), default=())
        return dearest, sum(order[5] for order in orders), len(orders)

    def _without_victims(self) -> Iterator[AgentLedger]:
        if self._current:
            yield self._current
        yield from self._room.with_leftovers_for(self._request)
        yield from itertools.chain(self._loose)  # Closing this generator must not close that one.

    def _likely_agents(self) -> Iterator[AgentLedger]:
        """The last one used, those with most free, and those of the cheapest victims."""
        view, scalars = self._view, self._request.need.resources.scalars
        could_do = functools.partial(view.could_free, need=scalars)
        if self._current:
            yield self._current
        if scalars:
            scarcest = max(
                scalars, key=lambda name: scalars[name] / max(1, view.roles.available(name))
            )
            yield from filter(could_do, view.loose.richest(scarcest, _AGENTS_COMPARED))
        victims = (work for work in self._victims_under(self._binding()) if self._may_add(work, {}))
        agents = itertools.islice(
            (part.agent for work in victims for part in work.parts), _AGENTS_TRIED
        )
        yield from itertools.islice(filter(could_do, agents), _AGENTS_COMPARED)

    def _binding(self) -> Role | None:
        """The deepest role whose limit stands in the way."""
        return next(iter(self._room.shortfalls(self._request, self._request.need.resources)), None)

    def _victims_under(self, top: Role | None) -> Iterator[Work]:
        for role in self._room.by_debt():
            if top is None or top in role.lineage:
                yield from self._view.victims_in(role)

    def _sources_on(self, agent: AgentLedger, tasks_too: bool) -> Iterator[Occupant]:
        yield from agent.offers
        if tasks_too:
            victims = sorted(self._view.victims_on(agent), key=self.order)
            if binding := self._binding():
                victims.sort(
                    key=lambda work: (
                        work.tasks is not None,
                        binding not in work.framework_role.role.lineage,
                    )
                )
            yield from victims

    def _sources_under(self, short: dict[Role, Quantities], tasks_too: bool) -> Iterator[Occupant]:
        for role in short:
            offers = self._view.allocator.offers.values()
            yield from [offer for offer in offers if role in offer.framework_role.role.lineage]
            if tasks_too:
                yield from sorted(self._victims_under(role), key=self.order)

    def _may_add(self, source: Occupant, chosen: Collection[Occupant]) -> bool:
        room = self._room
        if source in room.taken or not self._allowed(source, list(chosen)):
            return False
        if isinstance(source, Offer):
            return True
        tasks = [part.work for part in source.tasks or ()]  # An executor goes only after them.
        return not room.is_leaving(source) and all(
            w in chosen or w in room.taken or room.is_leaving(w) for w in tasks
        )


def is_run_by(source: Occupant, others: Collection[Occupant]) -> bool:
    """Whether it is a task whose executor is among `others`."""
    return isinstance(source, Work) and any(
        part.executor in others for part in source.parts if part.executor
    )
