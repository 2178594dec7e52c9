"""A recount of the ledger from nothing, to catch a mistake in its running sums.

The property tests and the fault simulator run it after every step. A new sum needs a check here.
"""

from runrig._internal.resources import Quantities, Resources, quantities, unshared
from runrig._internal.scheduling.holdings import Holdings
from runrig._internal.scheduling.ledger import Ledger, count_units
from runrig._internal.scheduling.model import FrameworkRole
from runrig._internal.scheduling.roles import Node, Role


def check(ledger: Ledger) -> None:
    """Raise AssertionError unless the ledger agrees with itself. This is slow."""
    framework_roles = [
        framework_role
        for roles in ledger.framework_roles.values()
        for framework_role in roles.values()
    ]
    _check_agents(ledger, framework_roles)
    roles = [ledger.roles.root, *ledger.roles.by_name.values()]
    users = [user for role in roles for user in role.users.values()]
    assert set(users) == {each.parent for each in framework_roles}, "a user's node is left over"
    for node in (*framework_roles, *users, *roles, *(role.frameworks for role in roles)):
        _check_accounts(ledger, node, [each for each in framework_roles if node in each.chain])
    for role in roles[1:]:
        assert role.references or role.children, f"role {role.name} is left over"
        assert role.headroom == _headroom(role), f"the headroom of {role.name} is off"
    top_level = ledger.roles.root.children.values()
    assert ledger.roles.root.headroom_below == quantities.total(*(r.headroom for r in top_level))
    assert ledger.roles.unlent == quantities.total(*(role.unlent for role in roles))
    _check_demand(ledger, framework_roles)
    _check_holdings(ledger, framework_roles)
    assert set(ledger.roles.with_headroom) == {role for role in top_level if role.headroom}


def _check_agents(ledger: Ledger, framework_roles: list[FrameworkRole]) -> None:
    """Check that each unit is in one place, and that agents and frameworks agree on where."""
    agents = ledger.agents.values()
    for agent in agents:
        held = [*(offer.resources for offer in agent.offers), *agent.allocated.values()]
        parts = [agent.available, agent.withheld, agent.shared, *map(unshared, held)]
        assert Resources.sum(parts) == agent.total, f"the parts of {agent.id} do not add up"
        counted = quantities.total(*(part.quantities for part in parts))
        assert counted == agent.total.quantities, f"{agent.id} has a unit in two places"
        assert all(kind in set(agent.shared) for part in held for kind in part if kind.shared)
    assert ledger.roles.capacity == quantities.total(*(agent.total.scalars for agent in agents))
    assert {o for agent in agents for o in agent.offers} == {
        o for each in framework_roles for o in each.offers
    }
    by_agent = {(each, agent): held for agent in agents for each, held in agent.allocated.items()}
    assert by_agent == {
        (each, agent): held for each in framework_roles for agent, held in each.allocated_on.items()
    }


def _check_accounts(ledger: Ledger, node: Node, framework_roles: list[FrameworkRole]) -> None:
    """Check a node's sums against what the frameworks beneath it hold."""
    offered, allocated, reserved = [], [], []
    consumed: list[Quantities] = []
    for agent in ledger.agents.values():
        in_tasks = Resources.sum(
            agent.allocated[each] for each in framework_roles if each in agent.allocated
        )
        in_offers = Resources.sum(
            o.resources for o in agent.offers if o.framework_role in framework_roles
        )
        allocated.append(in_tasks.quantities)
        only_offered = {kind for kind in in_offers if not (kind.shared and kind in in_tasks)}
        offered.append(in_offers.where(only_offered.__contains__).quantities)
        if isinstance(node, Role):
            owned = agent.total.where(node.owns)
            reserved.append(owned.quantities)
            consumed += [owned.quantities, in_tasks.where(lambda k: not node.owns(k)).quantities]
    assert node.offered == quantities.total(*offered), "offered is off"
    assert node.allocated == quantities.total(*allocated), "allocated is off"
    if isinstance(node, Role):
        assert node.reserved == quantities.total(*reserved), f"reserved is off in {node.name}"
        assert node.consumed == quantities.total(*consumed), f"consumed is off in {node.name}"


def _check_demand(ledger: Ledger, framework_roles: list[FrameworkRole]) -> None:
    """Check the earmarks, and the counts of offered units and of implicit demand."""
    earmarks = {earmark for agent in ledger.agents.values() for earmark in agent.earmarks}
    for earmark in earmarks:
        assert earmark.request.earmark is earmark and not earmark.request.framework_role.suppressed
        assert earmark.count == sum(earmark.units.values())
        assert earmark.count <= earmark.request.count - earmark.request.offered
        assert all(agent.open and earmark in agent.earmarks for agent in earmark.units)
    for role in ledger.roles.by_name.values():
        beneath = [e for e in earmarks if role in e.request.framework_role.role.lineage]
        units = [
            quantities.times(agent.counted(e.request.need.resources), count)
            for e in beneath
            for agent, count in e.units.items()
        ]
        assert role.earmarked == quantities.total(*units), f"earmarked is off in {role.name}"
        assert role.implicit_demands == sum(
            role in framework_role.role.lineage for framework_role in ledger.implicitly_requesting
        )
    for framework_role in framework_roles:
        for request in framework_role.demand.requests:
            assert request.offered == sum(
                offer.units.get(request, 0) for offer in framework_role.offers
            )


def _check_holdings(ledger: Ledger, framework_roles: list[FrameworkRole]) -> None:
    """Check the sums for user limits and model limits."""
    offered, earmarked, allocated = Holdings(), Holdings(), Holdings()
    of_models: dict[Role, Quantities] = {}
    for holder in framework_roles:
        role, owner = holder.role, holder.owner
        in_offers = [(offer.agent, offer.resources) for offer in holder.offers]
        for agent, held in (*in_offers, *holder.allocated_on.items()):
            for each in role.lineage:
                quantities.add(of_models.setdefault(each, {}), agent.of_models(held))
        if owner:
            for agent, held in in_offers:
                offered.count(role, owner, agent.counted(held), 1)
            for agent, held in holder.allocated_on.items():
                allocated.count(role, owner, agent.counted(unshared(held)), 1)
        else:
            for offer in holder.offers:
                for request, units in offer.units.items():
                    count_units(offered, request, offer.agent, units)
        for request in holder.demand.requests:
            for agent, units in request.earmark.units.items() if request.earmark else ():
                count_units(earmarked, request, agent, units)
    assert ledger.in_offers.sums == offered.sums, "what users are offered is off"
    assert ledger.in_earmarks.sums == earmarked.sums, "what is earmarked for users is off"
    assert ledger.in_frameworks.sums == allocated.sums, "what users' frameworks hold is off"
    for role in ledger.roles.by_name.values():
        assert role.of_models == of_models.get(role, {}), f"the GPU models are off in {role.name}"


def _headroom(role: Role) -> Quantities:
    below = quantities.total(*map(_headroom, role.children.values()))
    return quantities.total(below, quantities.excess(role.unmet_guarantees(), below))
