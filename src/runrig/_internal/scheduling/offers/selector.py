"""Who gets an agent's free resources.

In plain DRF, frameworks with nothing to do have the lowest shares, and pass an offer among
themselves for ever. So a framework is *idle* for some resources if it has declined as much or more,
and *eager* otherwise. `first_eager` serves the eager in fair order. `longest_idle` lets the idle
keep hearing of resources, as often as the allocator allows.

A demand-driven framework is selected for one request at a time. Any other is selected for all that
it may have on the agent.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from runrig._internal.resources import NOTHING, Resources, quantities, unreserved
from runrig._internal.scheduling.model import AgentLedger, FrameworkRole, ResourceRequest
from runrig._internal.scheduling.offers.dirty_agents import DirtyAgents
from runrig._internal.scheduling.offers.eligibility import Eligibility, Obstacle
from runrig._internal.scheduling.offers.sorter import (
    DRFSorter,
    Ranking,
    has_lower_share,
    precedence,
    precedence_for_guarantee,
)
from runrig._internal.scheduling.roles import Role, RoleTree

# What a request takes on each agent, and for how many units.
Placement = dict[AgentLedger, tuple[Resources, int]]


class Selection(NamedTuple):
    """A framework, and what it would be offered."""

    framework_role: FrameworkRole
    resources: Resources  # On the agent in question.
    request: ResourceRequest | None = None  # These two are set if it is demand-driven.
    placement: Placement | None = None


def _is_idle(framework_role: FrameworkRole, resources: Resources) -> bool:
    return framework_role.declined.includes(resources.scalars)


def _is_eager(framework_role: FrameworkRole, resources: Resources) -> bool:
    return not framework_role.declined.includes(resources.scalars)


def _is_either(framework_role: FrameworkRole, resources: Resources) -> bool:
    return True


class OfferSelector:
    """Picks a framework for one agent at a time. It makes no offer itself."""

    _agent: AgentLedger

    def __init__(
        self,
        roles: RoleTree,
        sorter: DRFSorter,
        eligibility: Eligibility,
        dirty_agents: DirtyAgents,
    ) -> None:
        self._roles = roles
        self._sorter = sorter
        self._eligibility = eligibility
        self._dirty_agents = dirty_agents
        self._free = self._hoarded = NOTHING
        self._hoarder: str | None = None

    def open(
        self, agent: AgentLedger, hoarder: str | None = None, hoarded: Resources = NOTHING
    ) -> None:
        """Start on an agent. Call this again whenever its free resources have changed.

        With the id of a `hoarder`, only other frameworks count, and only if they would take some of
        what it has `hoarded`.
        """
        self._sorter.refresh()
        self._agent, self._free = agent, agent.free
        self._hoarder, self._hoarded = hoarder, hoarded

    def first_eager(self) -> Selection | None:
        """Return the first framework in fair order that is eager for what it may have here.

        Those beneath a role whose unmet guarantee these resources serve come before all others.
        """
        roles, free, rankings_with = self._roles, self._free, self._sorter.rankings_with
        if not (interested := self._interested_rankings()) and free.plain:
            return None
        scalars = unreserved(free).scalars
        eager = [r for r in interested if not r.declined.includes(scalars)]
        if eager and roles.with_headroom:
            owed = [
                role
                for role in roles.with_headroom
                if rankings_with(role) and not scalars.keys().isdisjoint(role.headroom)
            ]
            owed.sort(key=precedence_for_guarantee)
            for role in owed:
                subtrees = ((r, role) for r in rankings_with(role) if r in eager)
                if selection := self._first_eager_in(subtrees):
                    return selection
        everywhere = [(ranking, roles.root) for ranking in eager]
        if not free.plain:  # With its reservations, a framework may get more than `scalars`.
            owners = dict.fromkeys(roles.by_name[kind.role].pool for kind in free if kind.role)
            everywhere += [(r, owner) for owner in owners for r in rankings_with(owner)]
        return self._first_eager_in(everywhere)

    def longest_idle(self, rival: Selection | None) -> Selection | None:
        """Return the framework that has waited longest among those that declined this much before.

        With `rival`, consider only those with a lower share that have let no offer expire.
        """
        if self._free.plain and not any(r.declined for r in self._interested_rankings()):
            return None
        if rival and not any(
            has_lower_share(next(ranking.beneath(self._roles.root)), rival.framework_role)
            for ranking in self._sorter.rankings.values()
            if ranking.declined
        ):
            return None
        for decliner in self._sorter.decliners:
            if rival and (decliner.hoarding or not has_lower_share(decliner, rival.framework_role)):
                continue
            if selection := self._select(decliner, _is_idle):
                return selection
        return None

    def could_take(self, framework_role: FrameworkRole) -> bool:
        """Return whether the framework could be offered anything here, eager or not."""
        return self._select(framework_role, _is_either) is not None

    def _interested_rankings(self) -> list[Ranking]:
        """Return the rankings with a member for whom the unreserved part may be large enough."""
        amounts = unreserved(self._free).quantities
        return [r for r in self._sorter.rankings.values() if r.could_use(amounts)]

    def _first_eager_in(self, subtrees: Iterable[tuple[Ranking, Role]]) -> Selection | None:
        """Take the first eager framework of each subtree, and return the first of those."""
        best = None
        for ranking, role in subtrees:
            for framework_role in ranking.beneath(role):
                if best and precedence(best.framework_role) <= precedence(framework_role):
                    break
                if selection := self._select(framework_role, _is_eager):
                    best = selection
                    break
        return best

    def _select(
        self, taker: FrameworkRole, qualifies: Callable[[FrameworkRole, Resources], bool]
    ) -> Selection | None:
        """Return what `taker` would be offered here, if it `qualifies` for that."""
        if taker.framework_id == self._hoarder:
            return None
        if not taker.preferences.demand_driven:
            found = self._eligibility.offerable(taker, self._agent, self._free)
            if isinstance(found, Obstacle) or self._misses_hoard(found):
                return None
            return Selection(taker, found) if qualifies(taker, found) else None
        for request in taker.demand.waiting():
            if placement := self._place(request):
                resources, _ = placement[self._agent]
                if not self._misses_hoard(resources) and qualifies(taker, resources):
                    return Selection(taker, resources, request, placement)
        return None

    def _misses_hoard(self, resources: Resources) -> bool:
        """Return whether there are hoarded resources, and these include none of them."""
        return self._hoarder is not None and resources.without(self._hoarded) == resources

    def _place(self, request: ResourceRequest) -> Placement | None:
        """Place a gang whole. Otherwise place one unit, so that fair order decides on the next."""
        if request.need.gang:
            return self._place_gang(request)
        most = request.unserved if len(self._sorter.members) == 1 else 1
        room = self._eligibility.room_for(request, self._agent, self._free, most)
        return None if isinstance(room, Obstacle) else {self._agent: room}

    def _place_gang(self, request: ResourceRequest) -> Placement | None:
        """Place as much of a gang as fits on this agent, and the rest on others."""
        if request.no_room_at == self._dirty_agents.version and not self._hoarded:
            return None
        if not self._eligibility.cluster_has_enough(request):
            return None
        room = self._eligibility.room_for(request, self._agent, self._free, request.unserved)
        if isinstance(room, Obstacle):
            return None
        placement = {self._agent: room}
        if self._place_rest(request, placement, request.unserved - room[1]):
            parts = {agent: resources for agent, (resources, _) in placement.items()}
            if not self._eligibility.quota_against(request, parts):
                return placement
        request.no_room_at = self._dirty_agents.version
        return None

    def _place_rest(self, request: ResourceRequest, placement: Placement, missing: int) -> bool:
        """Add `missing` units on other agents to `placement`. Return whether all found room."""
        beside = self._agent.of_models(placement[self._agent][0])
        for agent in self._dirty_agents.with_anything_free():
            if not missing:
                break
            if agent not in placement:
                room = self._eligibility.room_for(request, agent, agent.free, missing, beside)
                if not isinstance(room, Obstacle):
                    placement[agent] = room
                    missing -= room[1]
                    quantities.add(beside, agent.of_models(room[0]))
        return not missing
