"""Who may borrow an idle guarantee, and how much is kept from those who may not.

A framework role borrows only if its tasks can be preempted, since that is how a loan is won back.
The
others leave every unmet guarantee free, as in Mesos.
"""

from collections import Counter

from runrig._internal.resources import Quantities, quantities
from runrig._internal.scheduling.model import FrameworkRole
from runrig._internal.scheduling.roles import Role, RoleTree


class Lending:
    def __init__(
        self, roles: RoleTree, framework_roles: dict[str, dict[str, FrameworkRole]]
    ) -> None:
        self._roles, self._framework_roles = roles, framework_roles
        self.is_on = False
        self.only_to_aware = False
        self.aware: dict[str, None] = {}  # The ids of the PREEMPTION_AWARE frameworks.

    def spares(self, framework_id: str) -> bool:
        """Whether the framework's tasks are never preempted, whatever their role."""
        return self.only_to_aware and framework_id not in self.aware

    def lends_to(self, framework_role: FrameworkRole) -> bool:
        return (
            self.is_on
            and framework_role.role.preemptible
            and not self.spares(framework_role.framework_id)
        )

    def held_from(self, taker: FrameworkRole) -> Quantities:
        """What must stay available for guarantees, whatever `taker` wants."""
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

    def beyond_headroom(self, taker: FrameworkRole, *, after_earmarks: bool = True) -> Quantities:
        """The unreserved amounts that `taker` may have without eating into another's guarantee.

        Names that nothing is held back of are left out.
        """
        roles, lineage, allowed = self._roles, taker.role.lineage[:-1], {}
        borrows = self.lends_to(taker)
        for name, held in self.held_from(taker).items():
            guaranteed = sum([role.own_headroom(name) for role in lineage])
            own = sum([role.unlent.get(name, 0) for role in lineage]) if borrows else guaranteed
            surplus = roles.capacity.get(name, 0) - roles.root.consumed_or_offered(name) - held
            if after_earmarks:
                surplus -= roles.root.earmarked.get(name, 0)
            allowed[name] = max(guaranteed, own + max(0, surplus))
        return allowed

    def _on_loan(self) -> Quantities:
        """What preempting every borrower would free, less what their own guarantees would keep."""
        held: dict[Role, Quantities] = {}
        for framework_id in self.aware:
            for framework_role in self._framework_roles.get(framework_id, {}).values():
                if framework_role.allocated and framework_role.role.preemptible:
                    unreserved = quantities.excess(
                        framework_role.allocated, framework_role.role.lineage[-2].reserved
                    )
                    for role in framework_role.role.lineage:
                        quantities.add(held.setdefault(role, {}), unreserved)
        root = self._roles.root
        return {
            name: amount - _further_headroom(held, name)
            for name, amount in held.get(root, {}).items()
            if name in root.headroom_below
        }


def _further_headroom(gone: dict[Role, Quantities], name: str) -> int:
    """How much more the guarantees would need if each role in `gone` consumed that much less."""
    growth: Counter[Role] = Counter()  # Of each role's `headroom_below`.
    *roles, root = sorted(gone, key=lambda role: -len(role.lineage))
    for role in roles:
        kept = role.consumed_or_offered(name) - gone[role].get(name, 0)
        below = role.headroom_below.get(name, 0) + growth[role]
        needed = max(below, role.guarantees.get(name, 0) - kept)
        growth[role.lineage[1]] += needed - role.headroom.get(name, 0)
    return growth[root]
