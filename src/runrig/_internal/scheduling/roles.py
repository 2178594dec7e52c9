"""The role tree: each role's accounts and quota, and the headroom that guarantees need."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from runrig._internal.base.errors import Refusal
from runrig._internal.resources import Quantities, ResourceKind, Resources, quantities
from runrig._internal.resources.names import is_within

if TYPE_CHECKING:
    from runrig._internal.scheduling.offers.sorter import Ranking


class Quota(NamedTuple):
    guarantees: Quantities
    limits: Quantities
    # Where these are None, the parent's hold.
    preemptible: bool | None = None
    grace_seconds: float | None = None
    min_run_seconds: float | None = None
    keep: float | None = None  # Seconds for which its ended jobs are kept. Only the queue reads it.

    @property
    def bears_on_sharing(self) -> bool:
        return self._replace(keep=None) != NO_QUOTA


NO_QUOTA = Quota({}, {})


def guaranteed_in_all(quotas: Mapping[str, Quota]) -> Quantities:
    """The sum of the top-level guarantees. Refuses children that outgrow their parent."""
    given: dict[str, Quantities] = {"": {}}
    for role, quota in quotas.items():
        quantities.add(given.setdefault(role.rpartition("/")[0], {}), quota.guarantees)
    for parent, amounts in given.items():
        own = quotas.get(parent, NO_QUOTA).guarantees
        if parent and not quantities.covers(own, amounts):
            raise Refusal(
                f"The sub-roles of {parent!r} would be guaranteed {quantities.to_text(amounts)}, "
                f"but it is guaranteed {quantities.to_text(own)}; raise that first"
            )
    return given[""]


# The weighted dominant share, when the node last had an offer, and a serial that settles ties.
Rank = tuple[float, int, int, "Node"]


class Node:
    """What competes with its siblings for offers. Its accounts include all that is beneath it."""

    __slots__ = (
        "allocated",
        "chain",
        "last_offer",
        "offered",
        "parent",
        "rank",
        "rankings",
        "shared_holds",
        "weight",
    )

    def __init__(self, parent: Node | None, serial: int) -> None:
        self.parent = parent
        self.chain: tuple[Node, ...] = (self, *parent.chain) if parent else (self,)
        self.weight = 1.0
        self.offered: Quantities = {}
        self.allocated: Quantities = {}
        # For each agent's shared volume: how many offers hold it, and how many tasks.
        self.shared_holds: dict[tuple[str, ResourceKind], tuple[int, int]] = {}
        self.last_offer = 0
        self.rank: Rank = (0.0, 0, serial, self)
        self.rankings: dict[Ranking, None] = {}


class Role(Node):
    __slots__ = (
        "allocated_of_reserved",
        "children",
        "earmarked",
        "frameworks",
        "guarantees",
        "headroom",
        "headroom_below",
        "limits",
        "lineage",
        "name",
        "offered_of_reserved",
        "presumed",
        "quota",
        "reserved",
        "unlent",
        "users",
        "wanted",
    )

    def __init__(self, name: str, parent: Role | None, serial: int) -> None:
        super().__init__(parent, serial)
        self.name = name
        self.lineage: tuple[Role, ...] = (self, *parent.lineage) if parent else (self,)
        self.children: dict[str, Role] = {}
        # The role's own frameworks compete with its sub-roles as if they were one more.
        self.frameworks = Node(self, serial + 1)
        self.users = 0  # Framework roles and settings that keep the role in the tree.
        self.quota = NO_QUOTA
        self.guarantees, self.limits = NO_QUOTA[:2]
        self.reserved: Quantities = {}
        self.offered_of_reserved: Quantities = {}
        self.allocated_of_reserved: Quantities = {}
        self.headroom: Quantities = {}  # What must stay available for guarantees here or below.
        self.headroom_below: Quantities = {}
        self.earmarked: Quantities = {}  # For the root, only what is not claimed under a guarantee.
        # Of the headroom that is the role's own, what is asked for and so not lent.
        self.unlent: Quantities = {}
        self.wanted: Quantities = {}  # By covered requests.
        self.presumed = 0  # Framework roles, here or below, that are taken to want it all.

    @property
    def preemptible(self) -> bool:
        return next(
            (r.quota.preemptible for r in self.lineage if r.quota.preemptible is not None), True
        )

    def own_headroom(self, name: str) -> int:
        return self.headroom.get(name, 0) - self.headroom_below.get(name, 0)

    def owns(self, kind: ResourceKind) -> bool:
        """Whether `kind` is reserved for this role or one beneath it."""
        return kind.role is not None and (not self.parent or is_within(kind.role, self.name))

    @property
    def consumed(self) -> Quantities:
        allocated_or_reserved = quantities.total(self.allocated, self.reserved)
        return quantities.excess(allocated_or_reserved, self.allocated_of_reserved)

    def consumed_or_offered(self, name: str) -> int:
        amount = self.allocated.get(name, 0) + self.offered.get(name, 0)
        if name in self.reserved:
            amount += self.reserved[name]
            amount -= self.allocated_of_reserved.get(name, 0) + self.offered_of_reserved.get(
                name, 0
            )
        return amount

    def short_of(self, bounds: Quantities) -> Quantities:
        """How much more than is consumed or offered would reach `bounds`. Zeros are kept."""
        return {
            name: max(0, bound - self.consumed_or_offered(name)) for name, bound in bounds.items()
        }


class RoleTree:
    """A role exists while it, or one beneath it, has a framework role, a reservation or a
    setting."""

    def __init__(self) -> None:
        self.serials = itertools.count(step=2)
        self.root = Role("", None, next(self.serials))
        self.by_name: dict[str, Role] = {}
        self.weights: dict[str, float] = {}
        self.quotas: dict[str, Quota] = {}
        self.with_quota: set[str] = set()  # Those of `quotas` that set more than `keep`.
        self.capacity: Quantities = {}  # The scalars of all agents.
        self.with_headroom: dict[Role, None] = {}  # Top-level roles whose guarantees are unmet.
        self.unlent: Quantities = {}

    @classmethod
    def of(cls, quotas: Mapping[str, Quota]) -> RoleTree:
        """Return a tree with these quotas and empty accounts, for use outside the master."""
        tree = cls()
        for name, quota in quotas.items():
            tree.set_quota(name, quota)
        return tree

    def nearest(self, name: str) -> Role:
        """Return the role, or if it is not in the tree its nearest ancestor, at last the root."""
        while name and name not in self.by_name:
            name = name.rpartition("/")[0]
        return self.by_name.get(name, self.root)

    def acquire(self, name: str) -> Role:
        role = self._find_or_add(name)
        role.users += 1
        return role

    def release(self, role: Role) -> None:
        role.users -= 1
        for node, parent in itertools.pairwise(role.lineage):
            if node.users or node.children:
                return
            del parent.children[node.name], self.by_name[node.name]

    def set_weight(self, name: str, weight: float) -> Role:
        role = self.by_name[name] if name in self.weights else self.acquire(name)
        role.weight = self.weights[name] = weight
        return role

    def set_quota(self, name: str, quota: Quota) -> None:
        role = self.by_name[name] if name in self.quotas else self.acquire(name)
        role.quota = self.quotas[name] = quota
        role.guarantees, role.limits = quota[:2]
        self.update_headroom(role)
        if quota.bears_on_sharing:
            self.with_quota.add(name)
        else:
            self.with_quota.discard(name)
        if quota == NO_QUOTA:
            del self.quotas[name]
            self.release(role)

    def add_capacity(self, resources: Resources) -> None:
        quantities.add(self.capacity, resources.scalars)
        for kind, amount in () if resources.plain else resources.items():
            if kind.role:
                role = self.acquire(kind.role)
                for owner in role.lineage:
                    quantities.add(owner.reserved, Resources({kind: amount}).quantities)
                self.update_headroom(role)

    def remove_capacity(self, resources: Resources) -> None:
        quantities.subtract(self.capacity, resources.scalars)
        for kind, amount in () if resources.plain else resources.items():
            if kind.role:
                role = self.by_name[kind.role]
                for owner in role.lineage:
                    quantities.subtract(owner.reserved, Resources({kind: amount}).quantities)
                self.update_headroom(role)
                self.release(role)

    def update_headroom(self, changed: Role) -> None:
        for role, parent in itertools.pairwise(changed.lineage):
            if not (role.guarantees or role.headroom or role.headroom_below):
                continue
            needed = dict(role.headroom_below)
            for name, unmet in role.short_of(role.guarantees).items():
                if unmet > needed.get(name, 0):
                    needed[name] = unmet
            if needed != role.headroom:
                quantities.subtract(parent.headroom_below, role.headroom)
                quantities.add(parent.headroom_below, needed)
                role.headroom = needed
                if needed and parent is self.root:
                    self.with_headroom[role] = None
                else:
                    self.with_headroom.pop(role, None)
            if role.unlent or role.wanted or role.presumed:
                self._update_unlent(role)

    def count_presumed(self, changed: Role, change: int) -> None:
        for role in changed.lineage[:-1]:
            role.presumed += change
            self._update_unlent(role)

    def set_wanted(self, role: Role, wanted: Quantities) -> None:
        role.wanted = wanted
        self._update_unlent(role)

    def _update_unlent(self, role: Role) -> None:
        unlent = quantities.excess(role.headroom, role.headroom_below)
        if not role.presumed:
            unlent = {
                name: min(n, role.wanted[name]) for name, n in unlent.items() if name in role.wanted
            }
        quantities.subtract(self.unlent, role.unlent)
        quantities.add(self.unlent, unlent)
        role.unlent = unlent

    def available(self, name: str) -> int:
        """Neither offered nor allocated, whoever it is reserved for."""
        root = self.root
        return self.capacity.get(name, 0) - root.offered.get(name, 0) - root.allocated.get(name, 0)

    def _find_or_add(self, name: str) -> Role:
        if (role := self.by_name.get(name)) is None:
            above = name.rpartition("/")[0]
            parent = self._find_or_add(above) if above else self.root
            role = self.by_name[name] = parent.children[name] = Role(
                name, parent, next(self.serials)
            )
        return role
