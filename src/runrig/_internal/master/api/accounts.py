"""Each role's four accounts, as they stand at one moment."""

from typing import NamedTuple

from runrig._internal.master.core.cluster import Cluster
from runrig._internal.resources import Quantities

_ACCOUNTS = ("offered", "allocated", "reserved", "consumed")


class RoleView(NamedTuple):
    """The amounts include the role's sub-roles. The frameworks do not."""

    name: str
    weight: float
    frameworks: list[str]
    accounts: dict[str, Quantities]  # One for each of `_ACCOUNTS`.
    guarantees: Quantities
    limits: Quantities


def role_views(cluster: Cluster) -> list[RoleView]:
    ledger = cluster.allocator.ledger
    members: dict[str, list[str]] = {}
    for framework_id, framework_roles in ledger.framework_roles.items():
        for name in framework_roles:
            members.setdefault(name, []).append(framework_id)
    views = {
        name: RoleView(name, 1.0, [], {account: {} for account in _ACCOUNTS}, {}, {})
        for name in ((*cluster.config.roles, "*") if cluster.config.roles is not None else ())
    }
    for name, role in ledger.roles.by_name.items():
        accounts = {account: dict(getattr(role, account)) for account in _ACCOUNTS}
        views[name] = RoleView(
            name, role.weight, members.get(name, []), accounts, role.guarantees, role.limits
        )
    return [views[name] for name in sorted(views)]
