"""Who is using whose idle guarantee.

Resources are not marked as lent. Where idle guarantees add up to more than is free, the difference
is out on loan. It is laid to the lenders by what each leaves idle, and to the borrowers by what
each consumes beyond its own guarantee.
"""

from collections import defaultdict

from runrig._internal.resources import Quantities
from runrig._internal.scheduling.roles import Role, RoleTree


class Loans:
    def __init__(self, tree: RoleTree, names: list[str]) -> None:
        self.lent: defaultdict[Role, Quantities] = defaultdict(dict)
        self.borrowed: defaultdict[Role, Quantities] = defaultdict(dict)
        guaranteed = {name for quota in tree.quotas.values() for name in quota.guarantees}
        roles = [tree.root, *tree.by_name.values()] if guaranteed else []
        self._consumed = {role: role.consumed for role in roles}
        for name in guaranteed.intersection(names):
            self._divide(tree.root, name, tree.capacity[name] - self._of(tree.root, name))

    def _of(self, role: Role, name: str) -> int:
        return self._consumed[role].get(name, 0)

    def _divide(self, parent: Role, name: str, free: int) -> None:
        """`free` is what the parent could still consume without taking anything back."""
        spare = {r: r.guarantees.get(name, 0) - self._of(r, name) for r in parent.children.values()}
        idle = sum(n for n in spare.values() if n > 0)
        beyond = sum(-n for n in spare.values() if n < 0)
        # A guarantee that the cluster is too small for is not lent to anyone.
        consumed_by_others = self._of(parent, name) - sum(
            min(self._of(role, name), role.guarantees.get(name, 0)) for role in spare
        )
        outside = self.lent[parent].get(name, 0)
        lent = min(max(0, idle - free), consumed_by_others + outside)
        borrowed = min(beyond, max(0, lent - outside) + self.borrowed[parent].get(name, 0))
        for role, amount in spare.items():
            if amount > 0 and lent:
                self.lent[role][name] = amount * lent // idle
            elif amount < 0 and borrowed:
                self.borrowed[role][name] = -amount * borrowed // beyond
            if role.children:
                self._divide(role, name, max(0, amount) - self.lent[role].get(name, 0))
