"""What the roles' jobs hold in a plan, and what the master will allow them for that.

In earnest the master decides between roles, and the queue only fills its offers. To plan ahead, the
queue must foresee those offers. It does so from limits, guarantees and weights, and knows nothing
of roles' past usage or of the roles of other frameworks.
"""

from runrig._internal.queue.core.model.inventory import Inventory
from runrig._internal.resources import Quantities, quantities
from runrig._internal.resources.names import lineage_of
from runrig._internal.scheduling import quota
from runrig._internal.scheduling.roles import Role
from runrig._internal.scheduling.shares import dominant_share


class RoleAccounts:
    """What each role holds with its sub-roles, by name. All of them together are `""`."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory, self._tree = inventory, inventory.roles
        self._held: dict[str, Quantities] = {"": {}}
        self._guarantors = [role for role in self._tree.root.children.values() if role.guarantees]

    def add(self, role: str, amounts: Quantities) -> None:
        for name in ("", *lineage_of(role)):
            quantities.add(self._held.setdefault(name, {}), amounts)

    def subtract(self, role: str, amounts: Quantities) -> None:
        for name in ("", *lineage_of(role)):
            quantities.subtract(self._held[name], amounts)

    def rank(self, role: str) -> tuple[bool, list[float]]:
        """Return the role's place in line for offers. The lowest goes first."""
        inventory = self._inventory
        shares = [
            dominant_share(self._of(name), inventory.capacity) / inventory.weights.get(name, 1)
            for name in reversed([*lineage_of(role)])
        ]
        return not any(map(self._unmet, self._tree.nearest(role).lineage)), shares

    def allows(self, role_name: str, need: Quantities) -> bool:
        """Return whether the role's limits, and others' guarantees, let it have so much more."""
        role = self._tree.nearest(role_name)
        if not quota.allows(quota.remaining(role, as_if=self._consumed), need):
            return False
        if not self._guarantors or (self._inventory.lends and role.preemptible):
            return True
        unmet = quantities.total(
            *(self._unmet(r) for r in self._guarantors if r not in role.lineage)
        )
        free = quantities.excess(self._inventory.capacity, quantities.total(self._of(""), unmet))
        return all(free.get(name, 0) >= need.get(name, 0) for name in unmet)

    def may_claim(self, role_name: str, need: Quantities) -> bool:
        """Return whether a guarantee covers the need, so that borrowers may be preempted for it."""
        if not self._inventory.lends or self._of("") == self._of(role_name):
            return False
        return any(
            quota.allows(dict.fromkeys(role.guarantees, 0) | self._unmet(role), need)
            for role in self._tree.nearest(role_name).lineage
            if role.guarantees.keys() & need.keys()
        )

    def _of(self, name: str) -> Quantities:
        return self._held.get(name, {})

    def _consumed(self, role: Role, resource: str) -> int:
        return self._of(role.name).get(resource, 0)

    def _unmet(self, role: Role) -> Quantities:
        return quantities.excess(role.guarantees, self._of(role.name))
