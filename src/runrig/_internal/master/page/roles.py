"""The role tree, with each role's accounts against its quota."""

from collections import defaultdict

from runrig._internal.master.api import figures
from runrig._internal.master.page.query import PageQuery
from runrig._internal.resources import Quantities
from runrig._internal.resources.quantities import to_numbers
from runrig._internal.scheduling.roles import Role, RoleTree
from runrig._internal.server.api.documents import Document


async def listing(query: PageQuery) -> Document:
    """Return the roles, each after its parent."""
    cluster, search = query.cluster, query.search
    tree, waiting = cluster.ledger.roles, figures.waiting_by_role(cluster)
    loans = Loans(tree, figures.resource_names(cluster))

    def row(role: Role) -> Document:
        amounts = {
            "offered": role.offered,
            "allocated": role.allocated,
            "reserved": role.reserved,
            "consumed": role.consumed,
            "guarantees": role.guarantees,
            "limits": role.limits,
            "lent": loans.lent[role],
            "borrowed": loans.borrowed[role],
        }
        return {
            "name": role.name,
            "weight": role.weight,
            "preemptible": role.preemptible,
            "waiting": waiting[role].units if role in waiting else 0,
            **{account: to_numbers(each) for account, each in amounts.items()},
        }

    found = [role for name, role in tree.by_name.items() if search in name.lower()]
    shown = [role for role in found if query.view.role(role.name)]
    shown.sort(key=lambda role: role.name.replace("/", "\0"))  # Children follow their parent.
    return query.paginate(shown, row)


class Loans:
    """Who is using whose idle guarantee.

    Resources are not marked as lent. Where idle guarantees add up to more than is free, the
    difference is out on loan. It is laid to the lenders by what each leaves idle, and to the
    borrowers by what each consumes beyond its own guarantee.
    """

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
        """Work out the loans of one resource among the parent's descendants.

        `free` is what the parent could still consume without taking anything back.
        """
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
