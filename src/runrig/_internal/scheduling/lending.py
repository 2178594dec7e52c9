"""Who may borrow an idle guarantee, and how much is held back from those who may not.

A framework borrows only if its tasks can be preempted, since that is how a loan is won back. From a
borrower, only the guarantees that somebody is asking for are held back. Every other framework
leaves all unmet guarantees free, as in Mesos. `quota` turns the amount held into an allowance.
"""

from collections import Counter

from runrig._internal.resources import Quantities, quantities
from runrig._internal.scheduling.model import FrameworkRole
from runrig._internal.scheduling.roles import Role, RoleTree


class Lending:
    """The state of lending. The `Preemptor` sets its fields."""

    def __init__(
        self, roles: RoleTree, framework_roles: dict[str, dict[str, FrameworkRole]]
    ) -> None:
        self._roles, self._framework_roles = roles, framework_roles
        self.is_on = False
        self.only_to_aware = False
        self.aware: dict[str, None] = {}  # The ids of the PREEMPTION_AWARE frameworks.

    def is_exempt(self, framework_id: str) -> bool:
        """Return whether the framework's tasks are never preempted, whatever their role."""
        return self.only_to_aware and framework_id not in self.aware

    def lends_to(self, framework_role: FrameworkRole) -> bool:
        return (
            self.is_on
            and framework_role.role.preemptible
            and not self.is_exempt(framework_role.framework_id)
        )

    def held_from(self, taker: FrameworkRole) -> Quantities:
        """Return what must stay available for guarantees, whatever `taker` wants."""
        roles = self._roles
        if self.lends_to(taker):
            return roles.unlent
        if not (self.is_on and self.only_to_aware):
            return roles.root.headroom_below
        # What is on loan counts as available. Otherwise borrowers that keep the cluster full would
        # shut the others out of the part that nobody is guaranteed.
        on_loan = self._on_loan()
        return {
            name: max(unmet - on_loan.get(name, 0), roles.unlent.get(name, 0))
            for name, unmet in roles.root.headroom_below.items()
        }

    def _on_loan(self) -> Quantities:
        """Return what preempting all borrowers would free, less what their guarantees then need."""
        held: dict[Role, Quantities] = {}
        for framework_id in self.aware:
            for borrower in self._framework_roles.get(framework_id, {}).values():
                role = borrower.role
                if borrower.allocated and role.preemptible:
                    unreserved = quantities.excess(borrower.allocated, role.top_level.reserved)
                    for ancestor in role.lineage:
                        quantities.add(held.setdefault(ancestor, {}), unreserved)
        root = self._roles.root
        return {
            name: amount - _further_headroom(held, name)
            for name, amount in held.get(root, {}).items()
            if name in root.headroom_below
        }


def _further_headroom(gone: dict[Role, Quantities], name: str) -> int:
    """Return how much more the guarantees would need, were each role to lose what `gone` says."""
    growth: Counter[Role] = Counter()  # Of each role's `headroom_below`.
    *deepest_first, root = sorted(gone, key=lambda role: -len(role.lineage))
    for role in deepest_first:
        kept = role.consumed_or_offered(name) - gone[role].get(name, 0)
        below = role.headroom_below.get(name, 0) + growth[role]
        needed = max(below, role.guarantees.get(name, 0) - kept)
        parent = role.lineage[1]
        growth[parent] += needed - role.headroom.get(name, 0)
    return growth[root]
