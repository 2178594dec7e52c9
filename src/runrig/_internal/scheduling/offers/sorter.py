"""Fair order: hierarchical weighted DRF, kept sorted as shares change.

At each level of the role tree the lowest share goes first, and among equals, whoever has gone
longest without an offer. Roles are ranked by their share over their effective weight, a role's
users by their past and present together, and one user's frameworks by plain DRF. The users of
a pooled sub-role are ranked among its ancestor's.

Only the nodes whose accounts have changed are ranked again, each by a binary search among its
siblings. Usage also drifts with time alone, so it is reviewed now and then, but only when the order
is needed: an idle cluster has no timer for it.

Frameworks with nothing to do have the lowest shares, so a single order would have to be walked past
all of them for every offer. Instead, those that have declined the same amounts share a `Ranking`,
and one comparison passes over a thousand idle ones.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections import OrderedDict
from collections.abc import Collection, Iterator

from runrig._internal.resources import Quantities, Resources, quantities
from runrig._internal.scheduling import fair_share
from runrig._internal.scheduling.ledger import Ledger
from runrig._internal.scheduling.model import DeclineHistory, FrameworkRole
from runrig._internal.scheduling.roles import Node, Rank, Role, UserNode
from runrig._internal.scheduling.shares import weighted_share

_MOST_FLOORS = 8
# The pause between reviews grows with their work, so that they cost alike at any size.
_REVIEW_SECONDS, _REVIEW_SECONDS_PER_NODE = 1.0, 0.002
_WEIGHINGS_PER_HALF_LIFE = 1000  # While no role comes or goes, and no weight is set.
# Roles that hold nothing have equal shares at any weight. This puts the less used of them first.
_TIE_BREAK = 1e-12


def precedence(framework_role: FrameworkRole) -> list[Rank]:
    """Return the key that sorts frameworks into fair order."""
    return [node.rank for node in framework_role.ladder[::-1]]


def precedence_for_guarantee(role: Node) -> tuple[float, int, int]:
    """Return the key that sorts roles whose guarantees are unmet. Past usage has no part in it."""
    return role.share, role.rank[1], role.rank[2]


def has_lower_share(one: FrameworkRole, other: FrameworkRole) -> bool:
    """Return whether `one` has the strictly lower share, where the two part in the role tree."""
    for mine, theirs in zip(one.ladder[::-1], other.ladder[::-1], strict=False):
        if mine is not theirs:
            return mine.rank[0] < theirs.rank[0]
    return False


class Ranking:
    """The part of the tree that leads to the frameworks with one `DeclineHistory`, in order."""

    __slots__ = ("children", "declined", "floors")

    def __init__(self, declined: DeclineHistory) -> None:
        self.declined = declined
        self.floors: list[Quantities] = []  # What reaches none of these is of use to no member.
        self.children: dict[Node, list[Rank]] = {}  # Each list is sorted.

    def could_use(self, amounts: Quantities) -> bool:
        """Return whether `amounts` may be large enough for some member."""
        for floor in self.floors:  # noqa: SIM110 (hot; a generator takes twice as long)
            if quantities.covers(amounts, floor):
                return True
        return False

    def add_floor(self, floor: Quantities) -> None:
        """Note that a member can use as little as this. A floor too low only costs time."""
        if floor not in self.floors and not self.could_use(floor):
            if len(self.floors) == _MOST_FLOORS:
                floor = quantities.common(floor, self.floors.pop())
            self.floors.append(floor)

    def beneath(self, top: Node) -> Iterator[FrameworkRole]:
        """Yield the members beneath `top`, in fair order."""
        stack = [iter(self.children.get(top, ()))]
        while stack:
            for rank in stack[-1]:
                node = rank[3]
                if isinstance(node, FrameworkRole):
                    yield node
                else:
                    stack.append(iter(self.children[node]))
                    break
            else:
                stack.pop()


class DRFSorter:
    """The frameworks that want offers, in fair order. Call `refresh` before reading the order."""

    def __init__(self, ledger: Ledger, minimum: tuple[Quantities, ...]) -> None:
        self._ledger = ledger
        self._minimum = minimum
        self._offer_serials = itertools.count(1)
        self._rankings_with: dict[Node, dict[Ranking, None]] = {}
        self._review_at = self._weigh_at = -math.inf
        self._weighed_version = -1  # Of the role tree.
        self._usage_counts = False  # Otherwise every effective weight is the plain one.
        self.members: dict[FrameworkRole, None] = {}
        self.rankings: dict[object, Ranking] = {}  # By `DeclineHistory.key`.
        # Members that have declined something, starting with the longest without an offer.
        self.decliners: OrderedDict[FrameworkRole, None] = OrderedDict()

    def rankings_with(self, node: Node) -> Collection[Ranking]:
        """Return the rankings that have a member at or beneath the node."""
        return self._rankings_with.get(node, ())

    def add(self, framework_role: FrameworkRole) -> None:
        declined = framework_role.declined
        if (ranking := self.rankings.get(declined.key)) is None:
            ranking = self.rankings[declined.key] = Ranking(declined)
        for node, parent in itertools.pairwise(framework_role.ladder):
            rankings = self._rankings_with.setdefault(node, {})
            if ranking in rankings:
                break
            rankings[ranking] = None
            bisect.insort(ranking.children.setdefault(parent, []), node.rank)
        self.members[framework_role] = None
        self.note_smallest_offer(framework_role)
        if declined:
            self.decliners[framework_role] = None

    def remove(self, framework_role: FrameworkRole) -> None:
        ranking = self.rankings[framework_role.declined.key]
        for node, parent in itertools.pairwise(framework_role.ladder):
            rankings = self._rankings_with[node]
            del rankings[ranking]
            if not rankings:
                del self._rankings_with[node]
            siblings = ranking.children[parent]
            del siblings[bisect.bisect_left(siblings, node.rank)]
            if siblings:
                break
            del ranking.children[parent]
        if not ranking.children:
            del self.rankings[framework_role.declined.key]
        del self.members[framework_role]
        self.decliners.pop(framework_role, None)

    def note_smallest_offer(self, member: FrameworkRole) -> None:
        """Lower its ranking's floors to the smallest offer that the member could now use."""
        ranking, preferences = self.rankings[member.declined.key], member.preferences
        if preferences.demand_driven:
            ranking.add_floor(member.demand.least)
            return
        minimum = self._minimum if preferences.minimum is None else preferences.minimum
        for floor in minimum or [{}]:
            ranking.add_floor(floor)

    def set_declined(self, framework_role: FrameworkRole, declined: DeclineHistory) -> None:
        """Replace its history, which moves a member to another ranking."""
        if declined is framework_role.declined:
            return
        if is_member := framework_role in self.members:
            self.remove(framework_role)
        framework_role.declined = declined
        if is_member:
            self.add(framework_role)

    def note_decline(
        self, framework_role: FrameworkRole, resources: Resources, *, hoarding: bool = False
    ) -> None:
        """Remember that it did not use these. With `hoarding`, it did not even answer."""
        framework_role.hoarding = hoarding
        self.set_declined(framework_role, framework_role.declined.plus(resources.scalars))

    def note_offer(self, framework_role: FrameworkRole) -> None:
        """Put it and its roles last among those with equal shares."""
        serial = next(self._offer_serials)
        for node in framework_role.ladder:
            node.last_offer = serial
        if framework_role in self.decliners:
            self.decliners.move_to_end(framework_role)

    def refresh(self) -> None:
        """Bring every node's rank, and the order, up to date with the ledger."""
        ledger = self._ledger
        if ledger.capacity_changed:
            ledger.capacity_changed = False
            for by_role in ledger.framework_roles.values():
                for framework_role in by_role.values():
                    if framework_role.offered or framework_role.allocated:
                        ledger.stale_ranks[framework_role] = None
        if ledger.usage.now >= self._review_at:
            self._review_usage(ledger.usage.now)
        pools = ledger.roles.pools
        stale_pools: dict[Node, None] = {}  # Each is ranked whole, and so only once.
        for stale in ledger.stale_ranks:
            for node in stale.ladder:
                if node.parent and not node.is_alone:
                    if node in pools:
                        stale_pools[node] = None
                    else:
                        self._rerank(node)
        for node in stale_pools:
            self._rerank(node)
        ledger.stale_ranks.clear()

    def review_pools(self, changed: str) -> None:
        """Regroup sub-roles after the settings of a role have changed, or with "" of any."""
        roles, stale = self._ledger.roles, self._ledger.stale_ranks
        for role, pool in list(roles.due_pools(roles.nearest(changed.partition("/")[0]))):
            users = list(role.users.values())
            moving = [
                each
                for user in users
                for each in user.framework_roles
                if isinstance(each, FrameworkRole) and each in self.members
            ]
            for each in moving:
                self.remove(each)
            stale |= dict.fromkeys((role.pool.frameworks, *users))
            roles.set_pool(role, pool)
            for each in moving:
                self.add(each)
            self._weigh_at = self._review_at = -math.inf

    def _review_usage(self, now: float) -> None:
        """Mark the ranks that usage may have changed since the last review."""
        ledger, roles = self._ledger, self._ledger.roles
        is_contested = len(self.members) > 1
        if now >= self._weigh_at or (is_contested and roles.version != self._weighed_version):
            self._weigh_at = now + (ledger.usage.half_life or math.inf) / _WEIGHINGS_PER_HALF_LIFE
            self._weighed_version = roles.version
            did_count, self._usage_counts = self._usage_counts, fair_share.usage_may_count(ledger)
            if did_count or self._usage_counts:
                self._weigh_roles()
        rivals = [
            user
            for role in roles.by_name.values()
            if len(role.users) > 1
            for user in role.users.values()
        ]
        ledger.stale_ranks |= dict.fromkeys((*rivals, *roles.pools))
        pause = _REVIEW_SECONDS_PER_NODE * (len(roles.by_name) + len(rivals))
        self._review_at = now + max(_REVIEW_SECONDS, pause)

    def _weigh_roles(self) -> None:
        """Give each role its effective weight."""
        ledger = self._ledger
        for family in fair_share.families(ledger):
            for sibling in family.siblings:
                if role := ledger.roles.by_name.get(sibling.name):
                    node = role.frameworks if sibling.name == family.parent else role
                    if node.usage_factor != sibling.usage_factor:
                        node.usage_factor = sibling.usage_factor
                        ledger.stale_ranks[node] = None

    def _rerank(self, node: Node) -> None:
        ledger = self._ledger
        if type(node) is UserNode:
            user = node.name or next(_with_jobs_waiting(node), "")
            self._move(node, fair_share.user_share(ledger, node.role.pool.name, user, node.offered))
            return
        if pooled := ledger.roles.pools.get(node):
            share = self._rerank_pool(pooled)
        else:
            share = weighted_share(node, ledger.roles.capacity, ledger.excluded_from_shares)
        node.share = share
        if (factor := node.usage_factor) != 1:
            share = share / factor + _TIE_BREAK * (1 - factor)
        self._move(node, share)

    def _rerank_pool(self, pooled: Collection[Role]) -> float:
        """Rank all users of a pool, since one may be in many of its roles. Return its share."""
        ledger, pool = self._ledger, next(iter(pooled)).pool
        share_of = functools.cache(functools.partial(fair_share.user_share, ledger, pool.name))
        # The queue fills an offer with the jobs of the user who is furthest behind.
        users = {
            node: node.name or min(_with_jobs_waiting(node), key=share_of, default="")
            for role in (pool, *pooled)
            for node in role.users.values()
        }
        offered: dict[str, Quantities] = {}
        for node, user in users.items():
            quantities.add(offered.setdefault(user, {}), node.offered)
        shares = {
            user: fair_share.user_share(ledger, pool.name, user, more) if more else share_of(user)
            for user, more in offered.items()
        }
        for node, user in users.items():
            self._move(node, shares[user])
        held = quantities.total(*offered.values(), *(node.allocated for node in users))
        return ledger.dominant_share(held)

    def _move(self, node: Node, share: float) -> None:
        """Give the node its new rank, in every ranking that has it."""
        old = node.rank
        node.rank = new = (share, node.last_offer, old[2], node)
        for ranking in self._rankings_with.get(node, ()):
            siblings = ranking.children[node.ladder[1]]
            if len(siblings) == 1:
                siblings[0] = new
            else:
                del siblings[bisect.bisect_left(siblings, old)]
                bisect.insort(siblings, new)


def _with_jobs_waiting(queue: UserNode) -> Iterator[str]:
    """Yield the users for whom the job queue asks in a role, starting with the next."""
    for each in queue.framework_roles:
        if isinstance(each, FrameworkRole):
            yield from (request.user for request in each.demand.requests if request.unserved)
