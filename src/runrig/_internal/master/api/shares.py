"""The answer to GET_SHARES: each role's and user's usage, share and rank, at this moment."""

import math
from collections.abc import Container, Iterator, Mapping
from typing import TypeVar

from runrig._internal.master.core.views import AuthorizedCluster
from runrig._internal.resources import quantities
from runrig._internal.scheduling import fair_share
from runrig._internal.scheduling.ledger import Ledger
from runrig._internal.server.api.documents import Document, Rows
from runrig.wire import mesos
from runrig.wire.master import Response

_Key = TypeVar("_Key", float, tuple[float, float])
_Users = dict[str, set[str]]  # Those who have usage, a framework or a waiting job, by pool.


def shares(view: AuthorizedCluster) -> Document:
    """Return the roles and users that the caller may see. Ranks count the hidden ones too."""
    ledger = view.cluster.ledger
    hidden = view.caller.others_kept_from("view_tasks", "view_queue")
    users = _users_by_pool(ledger)
    roles = [
        role
        for family in fair_share.families(ledger)
        for role in _roles(ledger, family, users, hidden)
        if view.role(role.name)
    ]
    roles.sort(key=lambda role: role.name.split("/"))
    return {"roles": Rows(roles), "half_life_seconds": ledger.usage.half_life}


def _users_by_pool(ledger: Ledger) -> _Users:
    users = {
        pool: {user for name in names for user in ledger.usage.users(name)}
        for pool, names in fair_share.pooled_names(ledger).items()
    }
    for role in ledger.roles.by_name.values():
        users[role.pool.name].update(role.users)
    for each in ledger.requesting:
        users[each.role.pool.name].update(request.user for request in each.demand.requests)
    return users


def _roles(
    ledger: Ledger, family: fair_share.Family, users: _Users, hidden: Container[str]
) -> Iterator[Response.GetShares.Role]:
    held = {each.name: _held(ledger, each.name, family.parent) for each in family.siblings}
    ranks = _ranks(
        {
            each.name: (held[each.name] / each.weight / each.usage_factor, -each.usage_factor)
            for each in family.siblings
        }
    )
    for each in family.siblings:
        if each.name != family.parent:
            yield Response.GetShares.Role(
                each.name,
                ranks[each.name],
                held[each.name],
                each.weight,
                each.weight_fraction,
                each.usage_fraction,
                each.weight_fraction * each.usage_factor,
                family.usage_counts,
                _scalars(each.usage),
                tuple(
                    user
                    for user in _users(ledger, each.name, users[each.name])
                    if user.name not in hidden
                ),
            )


def _held(ledger: Ledger, name: str, parent: str) -> float:
    """Return the dominant share of what a sibling holds."""
    if (role := ledger.roles.by_name.get(name)) is None:
        return 0.0
    if name != parent:
        return ledger.dominant_share(role.allocated)
    own = (role, *ledger.roles.pools.get(role.frameworks, ()))
    return ledger.dominant_share(quantities.total(*(each.frameworks.allocated for each in own)))


def _users(ledger: Ledger, role: str, names: set[str]) -> list[Response.GetShares.User]:
    """Return the figures of these users in the role, by rank."""
    meter = ledger.usage
    by_user = {name: fair_share.user_share(ledger, role, name) for name in sorted(names) if name}
    return [
        Response.GetShares.User(
            name,
            rank,
            by_user[name],
            ledger.dominant_share(meter.held(role, name)),
            ledger.dominant_share(meter.decayed(role, name)) / (meter.mean_life or math.inf),
            _scalars(meter.decayed(role, name)),
        )
        for name, rank in _ranks(by_user).items()
    ]


def _ranks(keys: Mapping[str, _Key]) -> dict[str, int]:
    """Return the places from 1, lowest key first. Equals have the same place."""
    places: dict[_Key, int] = {}
    ordered = enumerate(sorted(keys, key=keys.__getitem__), 1)
    return {name: places.setdefault(keys[name], place) for place, name in ordered}


def _scalars(usage: Mapping[str, float]) -> dict[str, mesos.Value.Scalar] | None:
    return {
        name: mesos.Value.Scalar(round(n) / 1000) for name, n in usage.items() if n >= 1
    } or None
