"""Fair share that remembers: what the ledger's usage makes of roles' weights and users' shares.

The sorter orders offers by these figures, the job queue orders its users by them, and `runrig
share` shows them. They are worked out when asked for, and nothing here changes the ledger.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from runrig._internal.resources import Quantities, quantities
from runrig._internal.scheduling import shares
from runrig._internal.scheduling.ledger import Ledger
from runrig._internal.scheduling.model import FrameworkRole
from runrig._internal.scheduling.roles import Role
from runrig._internal.scheduling.usage.budgets import Usage
from runrig._internal.scheduling.usage.hourly import add_usage

# Siblings' usage counts from so many seconds of the whole cluster. Less says nothing of fairness.
_LEAST_SECONDS = 3600.0
# A role that is no longer in use stops being a sibling below this fraction of their usage.
_FORGOTTEN = 0.001
_MOST_SECONDS_AHEAD = 86400.0


class Sibling(NamedTuple):
    """A role among those with the same parent, or that parent's own work beside them."""

    name: str  # For the parent's own work, the parent's.
    weight: float
    usage: Usage  # Decayed.
    weight_fraction: float  # W
    usage_fraction: float  # U
    usage_factor: float  # Its effective weight over W. It is 1 until U counts.


class Family(NamedTuple):
    """All that compete directly beneath one role, or at the top, where `parent` is empty."""

    parent: str
    siblings: list[Sibling]
    usage_counts: bool


def usage_may_count(ledger: Ledger) -> bool:
    """Return False if no siblings can have used enough for it to count. This is cheap."""
    meter, seconds = ledger.usage, 0.0
    for account in meter.accounts():
        if account.decayed:
            seconds += ledger.dominant_share(account.decayed)
        if account.held and account.at < meter.now:
            seconds += ledger.dominant_share(account.held) * (meter.now - account.at)
        if seconds >= _LEAST_SECONDS:
            return bool(meter.half_life)
    return False


def families(ledger: Ledger) -> Iterator[Family]:
    """Yield the top-level roles, and the sub-roles of each role that has any.

    A role stays a sibling while it has usage, or its rivals' weights would jump between its jobs.
    """
    meter, in_use = ledger.usage, ledger.roles.by_name
    by_parent: dict[str, dict[str, Usage]] = {}
    pools = pooled_names(ledger)
    for name in pools:
        by_parent.setdefault(name.rpartition("/")[0], {})[name] = meter.decayed(name)
    for parent, usages in by_parent.items():
        own = pools.get(parent, ())
        if any(meter.users(name) or (name in in_use and in_use[name].users) for name in own):
            usages[parent] = _total(
                _own_usage(ledger, name, user) for name in own for user in meter.users(name)
            )
        yield _family(ledger, parent, usages)


def pooled_names(ledger: Ledger) -> dict[str, list[str]]:
    """Return each role that has a share, with the names of itself and all in its pool."""
    pools: dict[str, list[str]] = {}
    for name in dict.fromkeys((*ledger.roles.by_name, *ledger.usage.roles())):
        pools.setdefault(ledger.roles.pool_name(name), []).append(name)
    return pools


def parts_of_pool(ledger: Ledger, pool: Role) -> dict[Role, float]:
    """Return the fraction of a pool that is due to the own work of each role in it.

    Each user who holds or waits has an equal part, however many roles they spread it over.
    """
    by_user: dict[str, list[Role]] = {}
    for role in (pool, *ledger.roles.pools[pool.frameworks]):
        users = [user for user, account in ledger.usage.users(role.name).items() if account.held]
        users += (
            request.user or each.owner
            for node in role.users.values()
            for each in node.framework_roles
            if isinstance(each, FrameworkRole)
            for request in each.demand.requests
        )
        for user in dict.fromkeys((*users, *filter(None, role.users))):
            by_user.setdefault(user, []).append(role)
    parts: dict[Role, float] = {}
    for roles in by_user.values():
        for role in roles:
            parts[role] = parts.get(role, 0.0) + 1 / len(roles) / len(by_user)
    return parts


def _own_usage(ledger: Ledger, role: str, user: str) -> Usage:
    """Return a user's decayed usage in that very role, without its sub-roles."""
    account = ledger.usage.users(role)[user]
    account.accrue(ledger.usage.now, ledger.usage.mean_life)
    return account.decayed


def _family(ledger: Ledger, parent: str, usages: dict[str, Usage]) -> Family:
    roles = ledger.roles
    weights = {name: 1.0 if name == parent else roles.weights.get(name, 1.0) for name in usages}
    seconds = {name: ledger.dominant_share(usage) for name, usage in usages.items()}
    all_seconds = sum(seconds.values())
    all_weight = sum(
        weight
        for name, weight in weights.items()
        if name in roles.by_name or seconds[name] >= _FORGOTTEN * all_seconds
    ) or sum(weights.values())
    usage_counts = ledger.dominant_share(_total(usages.values())) >= _LEAST_SECONDS
    siblings = []
    for name, usage in usages.items():
        fractions = weights[name] / all_weight, seconds[name] / all_seconds if all_seconds else 0.0
        factor = shares.usage_factor(*fractions) if usage_counts else 1.0
        siblings.append(Sibling(name, weights[name], usage, *fractions, factor))
    return Family(parent, siblings, usage_counts)


def _total(usages: Iterable[Usage]) -> Usage:
    total: Usage = {}
    for usage in usages:
        add_usage(total, usage)
    return total


def past_as_held(ledger: Ledger, role: str, user: str) -> dict[str, float]:
    """Return the amounts that, held now, would count as much as the user's decayed usage does."""
    if not (ahead := _seconds_ahead(ledger.usage.half_life)):
        return {}
    return {name: usage / ahead for name, usage in ledger.usage.decayed(role, user).items()}


def past_after(past: Usage, held: Quantities, seconds: float, half_life: float) -> Usage:
    """Return what `past_as_held` becomes, once so much has been held for so many seconds more."""
    if not half_life:
        return {}
    kept = 0.5 ** (seconds / half_life)
    gained = (1 - kept) * half_life / math.log(2) / _seconds_ahead(half_life)
    return {name: past.get(name, 0) * kept + held.get(name, 0) * gained for name in past | held}


def user_share(ledger: Ledger, role: str, user: str, offered: Quantities | None = None) -> float:
    """Return the user's share in a role and its sub-roles, for jobs and frameworks together.

    It is scaled so that whoever has always held half of the cluster has 0.5.
    """
    held, past = ledger.usage.held(role, user), past_as_held(ledger, role, user)
    if offered:
        held = quantities.total(held, offered)
    share = shares.share_with_past(held, past, ledger.roles.capacity, ledger.excluded_from_shares)
    ahead = _seconds_ahead(ledger.usage.half_life)
    return share * ahead / (ahead + ledger.usage.mean_life) if ahead else share


def _seconds_ahead(half_life: float) -> float:
    """Return for how long what a user holds now is taken to go on, when it joins their past.

    It is short beside the half-life, so that whoever is behind catches up. It is not zero, so that
    users with a like past divide free room, and the first does not take it all.
    """
    return min(_MOST_SECONDS_AHEAD, half_life / 7)
