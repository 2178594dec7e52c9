"""Who gets an agent's free resources.

A framework role is idle for resources if it has turned down as much or more, and eager otherwise.
"""

from collections.abc import Iterable
from typing import NamedTuple

from runrig._internal.resources import NOTHING, Resources, unreserved
from runrig._internal.scheduling.model import AgentLedger, FrameworkRole, ResourceRequest
from runrig._internal.scheduling.offers.dirty_agents import DirtyAgents
from runrig._internal.scheduling.offers.eligibility import Eligibility, Obstacle
from runrig._internal.scheduling.offers.sorter import (
    DRFSorter,
    Ranking,
    has_lower_share,
    precedence,
)
from runrig._internal.scheduling.roles import Role, RoleTree

Placement = dict[
    AgentLedger, tuple[Resources, int]
]  # What is taken on each, and for how many units.


class Selection(NamedTuple):
    framework_role: FrameworkRole
    resources: Resources  # On the agent in question.
    request: ResourceRequest | None = None
    placement: Placement | None = None


class OfferSelector:
    """Call `open` for an agent, and again whenever its free resources have changed."""

    _agent: AgentLedger

    def __init__(
        self, roles: RoleTree, contenders: DRFSorter, eligibility: Eligibility, agenda: DirtyAgents
    ) -> None:
        self._roles = roles
        self._contenders = contenders
        self._eligibility = eligibility
        self._agenda = agenda
        self._free = self._hoarded = NOTHING
        self._hoarder: str | None = None

    def open(
        self, agent: AgentLedger, hoarder: str | None = None, hoarded: Resources = NOTHING
    ) -> None:
        """With a `hoarder`, only other frameworks count, if they can use some `hoarded`."""
        self._contenders.refresh()
        self._agent, self._free = agent, agent.available + agent.shared
        self._hoarder, self._hoarded = hoarder, hoarded

    def first_eager(self) -> Selection | None:
        """Roles whose unmet guarantee these resources serve come first, then all by DRF."""
        roles, free = self._roles, self._free
        common = unreserved(free).scalars
        eager = [r for r in self._interested() if not r.declined.includes(common)]
        if eager and roles.with_headroom:
            served = [
                r
                for r in roles.with_headroom
                if r.rankings and not common.keys().isdisjoint(r.headroom)
            ]
            served.sort(key=lambda role: role.rank)
            for role in served:
                if choice := self._first_beneath((r, role) for r in role.rankings if r in eager):
                    return choice
        places = [(ranking, roles.root) for ranking in eager]
        if (
            not free.plain
        ):  # With its reservations, a framework role may be offered more than `common`.
            owners = dict.fromkeys(roles.by_name[kind.role] for kind in free if kind.role)
            places += [(ranking, owner) for owner in owners for ranking in owner.rankings]
        return self._first_beneath(places)

    def longest_idle(self, rival: Selection | None) -> Selection | None:
        """With an eager `rival`, only a lower share and a habit of answering qualify."""
        if self._free.plain and not any(ranking.declined for ranking in self._interested()):
            return None
        if rival and not any(
            has_lower_share(next(ranking.beneath(self._roles.root)), rival.framework_role)
            for ranking in self._contenders.rankings.values()
            if ranking.declined
        ):
            return None
        for framework_role in self._contenders.waiting:
            if rival and (
                framework_role.hoarding or not has_lower_share(framework_role, rival.framework_role)
            ):
                continue
            if choice := self.bid(framework_role, eager=False):
                return choice
        return None

    def bid(self, framework_role: FrameworkRole, *, eager: bool | None) -> Selection | None:
        """What it would be offered, if it is eager for that or idle, as asked."""
        if framework_role.framework_id == self._hoarder:
            return None
        if not framework_role.preferences.demand_driven:
            found = self._eligibility.offerable(framework_role, self._agent, self._free)
            if isinstance(found, Obstacle) or not self._counts(framework_role, found, eager):
                return None
            return Selection(framework_role, found)
        for request in framework_role.demand.waiting():
            placement = self._place(request)
            if placement and self._counts(
                framework_role, resources := placement[self._agent][0], eager
            ):
                return Selection(framework_role, resources, request, placement)
        return None

    def _interested(self) -> list[Ranking]:
        """Those for some of whom the unreserved resources may be large enough."""
        amounts = unreserved(self._free).quantities
        return [r for r in self._contenders.rankings.values() if r.could_use(amounts)]

    def _counts(
        self, framework_role: FrameworkRole, resources: Resources, eager: bool | None
    ) -> bool:
        if self._hoarded and resources.without(self._hoarded) == resources:
            return False
        return framework_role.declined.includes(resources.scalars) is not eager

    def _first_beneath(self, places: Iterable[tuple[Ranking, Role]]) -> Selection | None:
        best = None
        for ranking, role in places:
            for framework_role in ranking.beneath(role):
                if best and precedence(best.framework_role) <= precedence(framework_role):
                    break
                if choice := self.bid(framework_role, eager=True):
                    best = choice
                    break
        return best

    def _place(self, request: ResourceRequest) -> Placement | None:
        """A gang whole. Otherwise one unit, so that fair order is asked again before the next."""
        if not request.need.gang:
            most = request.unserved if len(self._contenders.members) == 1 else 1
            room = self._eligibility.room_for(request, self._agent, self._free, most)
            return None if isinstance(room, Obstacle) else {self._agent: room}
        if request.no_room_at == self._agenda.version and not self._hoarded:
            return None
        if not self._eligibility.is_plentiful(request):
            return None
        missing = request.unserved
        room = self._eligibility.room_for(request, self._agent, self._free, missing)
        if isinstance(room, Obstacle):
            return None
        placement = self._complete(request, {self._agent: room}, missing - room[1])
        if placement is None:
            request.no_room_at = self._agenda.version
        return placement

    def _complete(
        self, request: ResourceRequest, placement: Placement, missing: int
    ) -> Placement | None:
        for agent in self._agenda.with_anything_free() if missing else ():
            if agent not in placement:
                room = self._eligibility.room_for(
                    request, agent, agent.available + agent.shared, missing
                )
                if not isinstance(room, Obstacle):
                    placement[agent] = room
                    if not (missing := missing - room[1]):
                        break
        if missing:
            return None
        total = Resources.sum(resources for resources, _ in placement.values())
        return (
            None if self._eligibility.within_quota(request.framework_role, total)[1] else placement
        )
