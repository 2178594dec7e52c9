"""The role tree: each role's quota and accounts, and the headroom that guarantees need.

A role's accounts include all that is beneath it. It *consumes* what is allocated to it and what is
reserved for it, used or not. Its *headroom* is what must stay available for the unmet guarantees at
or below it. A child's guarantee is part of its parent's, so the parent's headroom is the larger of
its own unmet guarantee and the sum of its children's headroom.

Once any role has members, only an operator can make a share: a sub-role with no setting at or
beneath it is *pooled* with its nearest ancestor that has one, or is top-level. It keeps its own
accounts, but its users compete as that ancestor's.

These sums are kept up with each move in the ledger, so that no offer has to walk the tree. What
they allow is decided in `quota`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from runrig._internal.base.errors import Refusal
from runrig._internal.resources import Quantities, ResourceKind, Resources, quantities
from runrig._internal.resources.gpus import model_in
from runrig._internal.resources.names import is_within
from runrig._internal.scheduling.policy import NO_POLICY, Policy
from runrig.wire.quota import QuotaConfig


class Quota(NamedTuple):
    """All that an operator has set for one role, apart from its weight."""

    guarantees: Quantities
    limits: Quantities  # A missing name is unlimited, and a zero allows none.
    # Where one of the following is None, the parent's holds.
    preemptible: bool | None = None
    grace_seconds: float | None = None
    min_run_seconds: float | None = None
    keep: float | None = None  # Seconds for which its ended jobs are kept. Only the queue reads it.
    policy: Policy = NO_POLICY

    @property
    def bears_on_sharing(self) -> bool:
        """Whether it sets anything besides `keep` and `policy`."""
        return self._replace(keep=None, policy=NO_POLICY) != NO_QUOTA

    def to_wire(self, role: str) -> QuotaConfig:
        guarantees, limits = map(quantities.to_scalars, (self.guarantees, self.limits))
        settings = (self.preemptible, self.grace_seconds, self.min_run_seconds, self.keep)
        policy = None if self.policy == NO_POLICY else self.policy.to_wire()
        return QuotaConfig(role, guarantees, limits, *settings, policy)


NO_QUOTA = Quota({}, {})


def guaranteed_in_all(quotas: Mapping[str, Quota]) -> Quantities:
    """Return the sum of the top-level guarantees.

    Raise `Refusal` if the children of any role are guaranteed more than it is.
    """
    to_children: dict[str, Quantities] = {"": {}}
    for role, quota in quotas.items():
        quantities.add(to_children.setdefault(role.rpartition("/")[0], {}), quota.guarantees)
    for parent, amounts in to_children.items():
        own = quotas.get(parent, NO_QUOTA).guarantees
        if parent and not quantities.covers(own, amounts):
            raise Refusal(
                f"The sub-roles of {parent!r} would be guaranteed {quantities.to_text(amounts)}, "
                f"but it is guaranteed {quantities.to_text(own)}; raise that first"
            )
    return to_children[""]


# A node's place among its siblings, lowest first: its share in fair order, the serial of its
# last offer, a serial of its own that settles ties, and the node itself.
Rank = tuple[float, int, int, "Node"]


class Node:
    """Something that competes with its siblings for offers, with the sums of what it holds.

    It is a role, all of a role's own frameworks together, one user's among those, or a framework.
    """

    __slots__ = (
        "allocated",
        "chain",
        "is_alone",
        "ladder",
        "last_offer",
        "offered",
        "parent",
        "rank",
        "share",
        "shared_volumes",
        "usage_factor",
        "weight",
    )

    def __init__(self, parent: Node | None, serial: int) -> None:
        self.parent = parent
        self.chain: tuple[Node, ...] = (self, *parent.chain) if parent else (self,)  # To the root.
        # The nodes by whose ranks it competes: its chain, unless its role is pooled.
        self.ladder: tuple[Node, ...] = (self, *parent.ladder) if parent else (self,)
        self.weight = 1.0
        self.usage_factor = 1.0  # What past usage makes of its weight. See `shares`.
        self.offered: Quantities = {}
        self.allocated: Quantities = {}
        # By agent id and shared volume: how many offers hold it, and how many tasks.
        self.shared_volumes: dict[tuple[str, ResourceKind], tuple[int, int]] = {}
        self.is_alone = False  # It has never had a sibling, and so needs no rank.
        self.last_offer = 0
        self.share = 0.0  # Over its weight, without regard to usage. The sorter keeps it.
        self.rank: Rank = (0.0, 0, serial, self)

    @property
    def effective_weight(self) -> float:
        """Its weight once past usage counts, by which it shares what lies beyond guarantees."""
        return self.weight * self.usage_factor


class UserNode(Node):
    """All of one user's frameworks in a role, so that ten frameworks are not ten shares.

    The job queue works for many users. It has a node to itself, whose name is empty.
    """

    __slots__ = ("framework_roles", "name", "role")

    def __init__(self, name: str, role: Role, serial: int) -> None:
        super().__init__(role.frameworks, serial)
        self.name = name
        self.role = role
        self.framework_roles: dict[Node, None] = {}
        self.join_pool()

    def join_pool(self) -> None:
        """Put it and its frameworks among the users of its role's pool."""
        self.ladder = (self, *self.role.pool.frameworks.ladder)
        for each in self.framework_roles:
            each.ladder = (each, *self.ladder)


class Role(Node):
    """A role, with its quota and accounts. The root, whose name is empty, is the whole cluster."""

    __slots__ = (
        "allocated_of_reserved",
        "children",
        "earmarked",
        "frameworks",
        "guarantees",
        "headroom",
        "headroom_below",
        "implicit_demands",
        "limits",
        "lineage",
        "model_limits",
        "name",
        "of_models",
        "offered_of_reserved",
        "out_of_reach",
        "pool",
        "quota",
        "references",
        "reserved",
        "unlent",
        "user_limits",
        "users",
        "wanted",
    )

    def __init__(self, name: str, parent: Role | None, serial: int) -> None:
        super().__init__(parent, serial)
        self.name = name
        # Itself, its ancestors, and last the root.
        self.lineage: tuple[Role, ...] = (self, *parent.lineage) if parent else (self,)
        self.children: dict[str, Role] = {}
        # The role's own frameworks compete with its sub-roles as if they were one more.
        self.frameworks = Node(self, serial + 1)
        self.frameworks.is_alone = True
        self.users: dict[str, UserNode] = {}  # The children of `frameworks`.
        self.pool = self  # The ancestor with which it is pooled, or else itself.
        self.references = 0  # Frameworks, reservations and settings that keep it in the tree.
        self.quota = NO_QUOTA
        self.guarantees, self.limits = NO_QUOTA.guarantees, NO_QUOTA.limits
        self.model_limits: Quantities = {}  # Those of its `limits` that are named `gpus:MODEL`.
        self.user_limits: Quantities = {}
        self.of_models: Quantities = {}  # The GPUs that it is allocated or offered, by such names.
        self.reserved: Quantities = {}
        self.offered_of_reserved: Quantities = {}
        self.allocated_of_reserved: Quantities = {}
        self.headroom: Quantities = {}
        self.headroom_below: Quantities = {}  # The sum of its children's.
        self.earmarked: Quantities = {}  # For the root, only what is not claimed under a guarantee.
        self.wanted: Quantities = {}  # By covered requests that have no room yet.
        self.implicit_demands = 0  # Frameworks, here or below, taken to want the whole guarantee.
        # The part of its headroom that limits and budgets keep those frameworks from having.
        self.out_of_reach: Quantities = {}
        self.unlent: Quantities = {}  # The part of its own headroom that somebody wants.

    @property
    def top_level(self) -> Role:
        """The top-level role that it is, or is beneath."""
        return self.lineage[-2]

    @property
    def preemptible(self) -> bool:
        """Whether its tasks may be preempted, by its own setting or the nearest ancestor's."""
        settings = (role.quota.preemptible for role in self.lineage)
        return next((setting for setting in settings if setting is not None), True)

    @property
    def grace_seconds(self) -> float | None:
        """The time from a notice to the kill, if it or an ancestor sets one."""
        settings = (role.quota.grace_seconds for role in self.lineage)
        return next((setting for setting in settings if setting is not None), None)

    @property
    def min_run_seconds(self) -> float:
        """How long its tasks run before they may be preempted."""
        settings = (role.quota.min_run_seconds for role in self.lineage)
        return next((setting for setting in settings if setting is not None), 0.0)

    @property
    def bounds_users(self) -> bool:
        """Whether it or an ancestor has a limit or a budget for each user."""
        return any(role.user_limits or role.quota.policy.user_budget for role in self.lineage)

    def owns(self, kind: ResourceKind) -> bool:
        """Return whether `kind` is reserved for this role or one beneath it."""
        return kind.role is not None and (not self.parent or is_within(kind.role, self.name))

    @property
    def consumed(self) -> Quantities:
        """What is allocated to it or reserved for it, with each unit counted once."""
        allocated_or_reserved = quantities.total(self.allocated, self.reserved)
        return quantities.excess(allocated_or_reserved, self.allocated_of_reserved)

    def consumed_or_offered(self, name: str) -> int:
        """Return what counts against its quota of one resource, or of one GPU model."""
        if name in self.of_models:
            return self.of_models[name]
        amount = self.allocated.get(name, 0) + self.offered.get(name, 0)
        if name in self.reserved:
            in_use = self.allocated_of_reserved.get(name, 0) + self.offered_of_reserved.get(name, 0)
            amount += self.reserved[name] - in_use
        return amount

    def unmet_guarantees(self) -> Quantities:
        """Return how much of its guarantees is neither consumed nor offered."""
        return {
            name: unmet
            for name, guarantee in self.guarantees.items()
            if (unmet := guarantee - self.consumed_or_offered(name)) > 0
        }

    def own_headroom(self, name: str) -> int:
        """Return the headroom that is not for a sub-role, which any descendant may use."""
        return self.headroom.get(name, 0) - self.headroom_below.get(name, 0)

    def own_headrooms(self) -> Quantities:
        """Return `own_headroom` for every resource that has some."""
        return quantities.excess(self.headroom, self.headroom_below)


class RoleTree:
    """All roles, and the cluster's capacity.

    A role exists while it, or one beneath it, has a framework, a reservation or a setting.
    """

    def __init__(self) -> None:
        self.serials = itertools.count(step=2)  # A role takes two, one for its `frameworks`.
        self.root = Role("", None, next(self.serials))
        self.by_name: dict[str, Role] = {}
        self.weights: dict[str, float] = {}
        self.version = 0  # Rises when a role comes or goes, or a weight is set.
        self.quotas: dict[str, Quota] = {}
        self.with_quota: set[str] = set()  # Those of `quotas` that bear on sharing.
        self.with_holdings: set[str] = set()  # Those with user limits or model limits.
        self.bounded: set[str] = set()  # Both of those, and the roles that have a budget.
        self.with_members: set[str] = set()
        # By the `frameworks` of each role that has a pool: the sub-roles in it.
        self.pools: dict[Node, dict[Role, None]] = {}
        self.capacity: Quantities = {}  # The scalars of all agents.
        self.with_headroom: dict[Role, None] = {}  # Top-level roles whose guarantees are unmet.
        self.unlent: Quantities = {}  # The sum over all roles.

    @classmethod
    def of(cls, quotas: Mapping[str, Quota]) -> RoleTree:
        """Return a tree with these quotas and empty accounts, for use outside the master."""
        tree = cls()
        for name, quota in quotas.items():
            tree.set_quota(name, quota)
        return tree

    def nearest(self, name: str) -> Role:
        """Return the role of that name, or else its nearest ancestor, which may be the root."""
        while name and name not in self.by_name:
            name = name.rpartition("/")[0]
        return self.by_name.get(name, self.root)

    def pool_name(self, name: str) -> str:
        """Return the name of a role's pool, even if the role is no longer in the tree."""
        if not self.with_members:
            return name
        return self.nearest(name).pool.name or name.partition("/")[0]

    def due_pools(self, top: Role) -> Iterator[tuple[Role, Role]]:
        """Yield each role beneath `top` that its settings now put in another pool, with that."""
        unvisited = [(child, top) for child in top.children.values()]
        while unvisited:
            role, above = unvisited.pop()
            is_pooled = self.with_members and above.parent and not self._has_settings(role)
            pool = above if is_pooled else role
            if pool is not role.pool:
                yield role, pool
            unvisited += ((child, pool) for child in role.children.values())

    def set_pool(self, role: Role, pool: Role) -> None:
        """Pool the role with an ancestor, or with itself end that. Its users must be unsorted."""
        if role.pool is not role:
            del self.pools[role.pool.frameworks][role]
            if not self.pools[role.pool.frameworks]:
                del self.pools[role.pool.frameworks]
        if pool is not role:
            self.pools.setdefault(pool.frameworks, {})[role] = None
        role.pool = pool
        for user in role.users.values():
            user.join_pool()

    def _has_settings(self, role: Role) -> bool:
        """Return whether an operator has set anything for the role, or for one beneath it."""
        if role.name in self.quotas or role.name in self.weights:
            return True
        return any(map(self._has_settings, role.children.values()))

    def available(self, name: str) -> int:
        """Return how much is neither offered nor allocated, whoever it is reserved for."""
        root = self.root
        return self.capacity.get(name, 0) - root.offered.get(name, 0) - root.allocated.get(name, 0)

    def available_unreserved(self, name: str) -> int:
        """Return how much is neither offered, allocated nor reserved."""
        return self.capacity.get(name, 0) - self.root.consumed_or_offered(name)

    def acquire(self, name: str) -> Role:
        """Return the role, adding it if need be, and keep it in the tree until `release`."""
        role = self._find_or_add(name)
        role.references += 1
        return role

    def release(self, role: Role) -> None:
        """Undo one `acquire`, and remove the roles that nothing keeps any more."""
        role.references -= 1
        for node, parent in itertools.pairwise(role.lineage):
            if node.references or node.children:
                return
            self.set_pool(node, node)
            del parent.children[node.name], self.by_name[node.name]
            self.version += 1

    def set_weight(self, name: str, weight: float) -> Role:
        role = self.by_name[name] if name in self.weights else self.acquire(name)
        role.weight = self.weights[name] = weight
        self.version += 1
        return role

    def remove_weight(self, name: str) -> None:
        """Forget a weight that has been set to 1, so that it keeps the role in the tree no more."""
        del self.weights[name]
        self.release(self.by_name[name])

    def set_quota(self, name: str, quota: Quota) -> None:
        """Replace the role's quota. `NO_QUOTA` removes it."""
        role = self.by_name[name] if name in self.quotas else self.acquire(name)
        role.quota = self.quotas[name] = quota
        role.guarantees, role.limits = quota.guarantees, quota.limits
        role.model_limits = {each: n for each, n in quota.limits.items() if model_in(each)}
        role.user_limits = quota.policy.user_limits
        self.update_headroom(role)
        for names, belongs in (
            (self.with_quota, quota.bears_on_sharing),
            (self.with_members, quota.policy.members),
            (self.with_holdings, role.user_limits or role.model_limits),
            (self.bounded, quota.bears_on_sharing or role.user_limits or quota.policy.has_budget),
        ):
            if belongs:
                names.add(name)
            else:
                names.discard(name)
        if quota == NO_QUOTA:
            del self.quotas[name]
            self.release(role)

    def add_capacity(self, resources: Resources) -> None:
        """Count an agent's resources, and charge its reservations to their roles."""
        quantities.add(self.capacity, resources.scalars)
        for name, amounts in _reservations(resources):
            role = self.acquire(name)
            for owner in role.lineage:
                quantities.add(owner.reserved, amounts)
            self.update_headroom(role)

    def remove_capacity(self, resources: Resources) -> None:
        """Undo `add_capacity`."""
        quantities.subtract(self.capacity, resources.scalars)
        for name, amounts in _reservations(resources):
            role = self.by_name[name]
            for owner in role.lineage:
                quantities.subtract(owner.reserved, amounts)
            self.update_headroom(role)
            self.release(role)

    def update_headroom(self, changed: Role) -> None:
        """Work out the headroom again, from a role whose accounts have changed up to the root."""
        for role, parent in itertools.pairwise(changed.lineage):
            if not (role.guarantees or role.headroom or role.headroom_below):
                continue
            needed = dict(role.headroom_below)
            for name, unmet in role.unmet_guarantees().items():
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
            if role.unlent or role.wanted or role.implicit_demands:
                self._update_unlent(role)

    def count_implicit_demand(self, changed: Role, change: int) -> None:
        """Note that one more (1) or one fewer (-1) of its frameworks wants the whole guarantee."""
        for role in changed.lineage[:-1]:
            role.implicit_demands += change
            self._update_unlent(role)

    def set_wanted(self, role: Role, wanted: Quantities, out_of_reach: Quantities) -> None:
        """Say how much of the role's guarantee must not be lent, and how much nobody could use."""
        role.wanted, role.out_of_reach = wanted, out_of_reach
        self._update_unlent(role)

    def _update_unlent(self, role: Role) -> None:
        unlent = role.own_headrooms()
        if not role.implicit_demands:
            unlent = quantities.common(unlent, role.wanted)
        elif role.out_of_reach:
            unlent = quantities.excess(unlent, quantities.excess(role.out_of_reach, role.wanted))
        quantities.subtract(self.unlent, role.unlent)
        quantities.add(self.unlent, unlent)
        role.unlent = unlent

    def _find_or_add(self, name: str) -> Role:
        if (role := self.by_name.get(name)) is None:
            parent_name = name.rpartition("/")[0]
            parent = self._find_or_add(parent_name) if parent_name else self.root
            role = Role(name, parent, next(self.serials))
            self.by_name[name] = parent.children[name] = role
            if self.with_members and parent_name:
                self.set_pool(role, parent.pool)
            self.version += 1
        return role


def _reservations(resources: Resources) -> Iterator[tuple[str, Quantities]]:
    """Yield the role and the amount of each reserved kind."""
    if not resources.plain:
        for kind, amount in resources.items():
            if kind.role:
                yield kind.role, Resources({kind: amount}).quantities
