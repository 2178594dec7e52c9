"""Hierarchical weighted DRF order, kept sorted as shares change."""

from __future__ import annotations

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Iterator

from runrig._internal.resources import Quantities, Resources, quantities
from runrig._internal.scheduling.ledger import Ledger
from runrig._internal.scheduling.model import DeclineHistory, FrameworkRole
from runrig._internal.scheduling.roles import Node, Rank

_MOST_FLOORS = 8


def precedence(framework_role: FrameworkRole) -> list[Rank]:
    """Sorts framework roles into fair order."""
    return [node.rank for node in framework_role.chain[::-1]]


def has_lower_share(one: FrameworkRole, other: FrameworkRole) -> bool:
    """Shares are compared where the two part in the role tree."""
    for mine, theirs in zip(one.chain[::-1], other.chain[::-1], strict=False):
        if mine is not theirs:
            return mine.rank[0] < theirs.rank[0]
    return False


class Ranking:
    """Some framework roles and their ancestors, with each node's children in order of rank."""

    __slots__ = ("children", "declined", "floors")

    def __init__(self, turned_down: DeclineHistory) -> None:
        self.declined = turned_down
        self.floors: list[Quantities] = []  # What reaches none of these is of no use to any.
        self.children: dict[Node, list[Rank]] = {}

    def could_use(self, amounts: Quantities) -> bool:
        return any(quantities.covers(amounts, floor) for floor in self.floors)

    def add_floor(self, floor: Quantities) -> None:
        if floor not in self.floors and not self.could_use(floor):
            if len(self.floors) == _MOST_FLOORS:
                floor = quantities.common(floor, self.floors.pop())
            self.floors.append(floor)

    def add(self, framework_role: FrameworkRole) -> None:
        for node, parent in itertools.pairwise(framework_role.chain):
            if self in node.rankings:
                return
            node.rankings[self] = None
            bisect.insort(self.children.setdefault(parent, []), node.rank)

    def remove(self, framework_role: FrameworkRole) -> None:
        for node, parent in itertools.pairwise(framework_role.chain):
            del node.rankings[self]
            siblings = self.children[parent]
            del siblings[bisect.bisect_left(siblings, node.rank)]
            if siblings:
                return
            del self.children[parent]

    def beneath(self, top: Node) -> Iterator[FrameworkRole]:
        """In fair order."""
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
    """The framework roles that want offers.

    Those that have turned down the same amounts share a `Ranking`, so that one comparison passes
    over a thousand idle ones.
    """

    def __init__(
        self, ledger: Ledger, excluded_from_shares: frozenset[str], minimum: tuple[Quantities, ...]
    ) -> None:
        self._minimum = minimum
        self._ledger = ledger
        self._excluded_from_shares = excluded_from_shares
        self._capacity: list[tuple[str, int]] = []
        self._offer_serials = itertools.count(1)
        self.members: dict[FrameworkRole, None] = {}
        self.rankings: dict[object, Ranking] = {}
        # Those that have turned something down, starting with the longest without an offer.
        self.waiting: OrderedDict[FrameworkRole, None] = OrderedDict()

    def add(self, framework_role: FrameworkRole) -> None:
        memory = framework_role.declined
        if memory.key not in self.rankings:
            self.rankings[memory.key] = Ranking(memory)
        self.rankings[memory.key].add(framework_role)
        self.members[framework_role] = None
        self.note_needs(framework_role)
        if memory:
            self.waiting[framework_role] = None

    def remove(self, framework_role: FrameworkRole) -> None:
        ranking = self.rankings[framework_role.declined.key]
        ranking.remove(framework_role)
        if not ranking.children:
            del self.rankings[framework_role.declined.key]
        del self.members[framework_role]
        self.waiting.pop(framework_role, None)

    def note_needs(self, member: FrameworkRole) -> None:
        ranking = self.rankings[member.declined.key]
        preferences = member.preferences
        if preferences.demand_driven:
            ranking.add_floor(member.demand.least)
            return
        for floor in (self._minimum if preferences.minimum is None else preferences.minimum) or [
            {}
        ]:
            ranking.add_floor(floor)

    def remember(self, framework_role: FrameworkRole, turned_down: DeclineHistory) -> None:
        if turned_down is framework_role.declined:
            return
        if contending := framework_role in self.members:
            self.remove(framework_role)
        framework_role.declined = turned_down
        if contending:
            self.add(framework_role)

    def turn_down(
        self, framework_role: FrameworkRole, resources: Resources, *, hoarding: bool = False
    ) -> None:
        framework_role.hoarding = hoarding
        self.remember(framework_role, framework_role.declined.plus(resources.scalars))

    def note_offer(self, framework_role: FrameworkRole) -> None:
        """Among equal shares, it now goes last."""
        serial = next(self._offer_serials)
        for node in framework_role.chain:
            node.last_offer = serial
        if framework_role in self.waiting:
            self.waiting.move_to_end(framework_role)

    def refresh(self) -> None:
        """Bring the order up to date with the ledger."""
        ledger = self._ledger
        if ledger.capacity_changed:
            ledger.capacity_changed = False
            capacity = ledger.roles.capacity.items()
            self._capacity = [
                item for item in capacity if item[0] not in self._excluded_from_shares
            ]
            for framework_roles in ledger.framework_roles.values():
                ledger.changed.update(
                    (b, None) for b in framework_roles.values() if b.offered or b.allocated
                )
        for changed in ledger.changed:
            for node in changed.chain:
                if node.parent:
                    self._rerank(node, node.parent)
        ledger.changed.clear()

    def _rerank(self, node: Node, parent: Node) -> None:
        offered, allocated, share = node.offered, node.allocated, 0.0
        for name, capacity in self._capacity:
            part = (offered.get(name, 0) + allocated.get(name, 0)) / capacity
            if part > share:
                share = part
        old = node.rank
        node.rank = new = (share / node.weight, node.last_offer, old[2], node)
        for ranking in node.rankings:
            siblings = ranking.children[parent]
            if len(siblings) == 1:
                siblings[0] = new
            else:
                del siblings[bisect.bisect_left(siblings, old)]
                bisect.insort(siblings, new)
