"""Who gets an agent's free resources.

A bidder is idle for resources if it has turned down as much or more, and eager otherwise.
"""

from collections.abc import Iterable
from typing import NamedTuple

from runrig.allocation.bidder import Bidder
from runrig.allocation.eligibility import Eligibility
from runrig.allocation.ledger import AgentLedger
from runrig.allocation.ranking import Contenders, Ranking, has_lower_share, precedence
from runrig.allocation.roles import Role, RoleTree
from runrig.resources import Resources
from runrig.resources.summary import unreserved


class Choice(NamedTuple):
    bidder: Bidder
    resources: Resources


class Contest:
    """One agent's free resources. With `hoarded`, only those count who can use some of that."""

    __slots__ = ("_agent", "_contenders", "_eligibility", "_free", "_hoarded", "_hoarder", "_roles")

    def __init__(
        self,
        roles: RoleTree,
        contenders: Contenders,
        eligibility: Eligibility,
        agent: AgentLedger,
        hoarder: str | None = None,
        hoarded: Resources | None = None,
    ) -> None:
        self._roles = roles
        self._contenders = contenders
        self._eligibility = eligibility
        self._agent = agent
        self._free = agent.available + agent.shared
        self._hoarder = hoarder
        self._hoarded = hoarded

    def first_eager(self) -> Choice | None:
        """Roles whose unmet guarantee these resources serve come first, then all by DRF."""
        roles, free = self._roles, self._free
        common = unreserved(free).scalars
        rankings = self._contenders.rankings.values()
        eager = [ranking for ranking in rankings if not ranking.turned_down.includes(common)]
        if roles.with_headroom:
            served = [
                role for role in roles.with_headroom if not common.keys().isdisjoint(role.headroom)
            ]
            guaranteed = (
                (ranking, role) for role in served for ranking in role.rankings if ranking in eager
            )
            if choice := self._first_beneath(guaranteed):
                return choice
        places = [(ranking, roles.root) for ranking in eager]
        if not free.plain:  # With its reservations, a bidder may be offered more than `common`.
            owners = dict.fromkeys(roles.by_name[kind.role] for kind in free if kind.role)
            places += [(ranking, owner) for owner in owners for ranking in owner.rankings]
        return self._first_beneath(places)

    def longest_idle(self, rival: Choice | None) -> Choice | None:
        """With an eager `rival`, only a lower share and a habit of answering qualify."""
        if rival and not any(
            has_lower_share(next(ranking.beneath(self._roles.root)), rival.bidder)
            for ranking in self._contenders.rankings.values()
            if ranking.turned_down
        ):
            return None
        for bidder in self._contenders.waiting:
            if rival and (bidder.hoarding or not has_lower_share(bidder, rival.bidder)):
                continue
            if (resources := self._offerable(bidder)) and bidder.turned_down.includes(
                resources.scalars
            ):
                return Choice(bidder, resources)
        return None

    def _first_beneath(self, places: Iterable[tuple[Ranking, Role]]) -> Choice | None:
        best = None
        for ranking, role in places:
            for bidder in ranking.beneath(role):
                if best and precedence(best.bidder) <= precedence(bidder):
                    break
                resources = self._offerable(bidder)
                if resources and not bidder.turned_down.includes(resources.scalars):
                    best = Choice(bidder, resources)
                    break
        return best

    def _offerable(self, bidder: Bidder) -> Resources | None:
        if bidder.framework_id == self._hoarder:
            return None
        resources = self._eligibility.offerable(bidder, self._agent, self._free)
        if resources and self._hoarded and resources.without(self._hoarded) == resources:
            return None
        return resources
