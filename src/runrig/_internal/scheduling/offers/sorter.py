"""Fair order: hierarchical weighted DRF, kept sorted as shares change.

At each level of the role tree the lowest `shares.weighted_share` goes first, and among equals,
whoever has gone longest without an offer. Only the nodes whose accounts have changed are ranked
again, each by a binary search among its siblings.

Frameworks with nothing to do have the lowest shares, so a single order would have to be walked past
all of them for every offer. Instead, those that have declined the same amounts share a `Ranking`,
and one comparison passes over a thousand idle ones.
"""

from __future__ import annotations

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Collection, Iterator

from runrig._internal.resources import Quantities, Resources, quantities
from runrig._internal.scheduling.ledger import Ledger
from runrig._internal.scheduling.model import DeclineHistory, FrameworkRole
from runrig._internal.scheduling.roles import Node, Rank
from runrig._internal.scheduling.shares import weighted_share

_MOST_FLOORS = 8


def precedence(framework_role: FrameworkRole) -> list[Rank]:
    """Return the key that sorts frameworks into fair order."""
    return [node.rank for node in framework_role.chain[::-1]]


def has_lower_share(one: FrameworkRole, other: FrameworkRole) -> bool:
    """Return whether `one` has the strictly lower share, where the two part in the role tree."""
    for mine, theirs in zip(one.chain[::-1], other.chain[::-1], strict=False):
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
        return any(quantities.covers(amounts, floor) for floor in self.floors)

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
        for node, parent in itertools.pairwise(framework_role.chain):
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
        for node, parent in itertools.pairwise(framework_role.chain):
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
        for node in framework_role.chain:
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
        for stale in ledger.stale_ranks:
            for node in stale.chain:
                if node.parent:
                    self._rerank(node, node.parent)
        ledger.stale_ranks.clear()

    def _rerank(self, node: Node, parent: Node) -> None:
        ledger, old = self._ledger, node.rank
        share = weighted_share(node, ledger.roles.capacity, ledger.excluded_from_shares)
        node.rank = new = (share, node.last_offer, old[2], node)
        for ranking in self._rankings_with.get(node, ()):
            siblings = ranking.children[parent]
            if len(siblings) == 1:
                siblings[0] = new
            else:
                del siblings[bisect.bisect_left(siblings, old)]
                bisect.insort(siblings, new)
