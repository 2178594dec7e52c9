"""Each role's four accounts, as they stand at one moment."""

from typing import NamedTuple

from runrig._internal.master.core.views import ClusterView
from runrig._internal.resources import Quantities

_ACCOUNTS = ("offered", "allocated", "reserved", "consumed")


class RoleSnapshot(NamedTuple):
    """The amounts include the role's sub-roles. The frameworks do not."""

    name: str
    weight: float
    frameworks: list[str]
    accounts: dict[str, Quantities]  # One for each of `_ACCOUNTS`.
    guarantees: Quantities
    limits: Quantities


def role_snapshots(cluster: ClusterView) -> list[RoleSnapshot]:
    ledger = cluster.ledger
    members: dict[str, list[str]] = {}
    for framework_id, framework_roles in ledger.framework_roles.items():
        for name in framework_roles:
            members.setdefault(name, []).append(framework_id)
    views = {
        name: RoleSnapshot(name, 1.0, [], {account: {} for account in _ACCOUNTS}, {}, {})
        for name in ((*cluster.settings.roles, "*") if cluster.settings.roles is not None else ())
    }
    for name, role in ledger.roles.by_name.items():
        accounts = {account: dict(getattr(role, account)) for account in _ACCOUNTS}
        views[name] = RoleSnapshot(
            name, role.weight, members.get(name, []), accounts, role.guarantees, role.limits
        )
    return [views[name] for name in sorted(views)]
