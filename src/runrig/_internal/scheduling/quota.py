"""What a role may still have. Work that waits for quota waits because of this module.

Four things bound what a framework may take:

- **Limits.** Its role, and each role above, must stay within its own. `limit_margin` is the one
  place where a limit meets consumption. Callers differ only in what they count as consumed, which
  they pass as `as_if`: what is there now, nothing ("could it ever fit?"), or what would be left
  after a preemption. A limit on `gpus:MODEL` binds the GPUs of the agents that have that model.
- **User limits**, of the same roles, on all that one user holds beneath each (`user_bounds`). The
  user is a framework's owner, or for the job queue the one that each request names.
- **Budgets.** While one is spent, the role or the user may have nothing (`Meter.spent_budget`).
- **Others' guarantees.** Their unmet part must stay available, unless `lending` lets the taker
  borrow it. What its own role is still guaranteed, it may always have (`beyond_headroom`).

Each but a budget is an *allowance*: `Quantities` in which a missing name is unlimited and a zero
means no more. `bounds` lists all that apply to one user's work, so a new kind of bound is one more
entry there. `clip` cuts a would-be offer down to them.

A request that is cut is not refused. It stays in its framework's `Demand`, and the framework is
listed in `Eligibility.waiting_for_quota`. Whenever resources are freed or quota changes,
`DirtyAgents` asks `has_room` for each of those, and has the agents looked at again. Meanwhile
EXPLAIN and `runrig why` report the bound that cut it. A job waits in just this way, as a
request of the job queue.

The functions on allowances and limits need only a `Role`. So the job queue, a process with no
ledger, calls them on a `RoleTree.of` the quotas, to refuse a job that could never start.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from runrig._internal.resources import Quantities, Resources, quantities, unreserved
from runrig._internal.resources.gpus import name_of, with_models
from runrig._internal.scheduling.holdings import Holdings
from runrig._internal.scheduling.ledger import Ledger
from runrig._internal.scheduling.model import Earmark, FrameworkRole, Offer, ResourceRequest
from runrig._internal.scheduling.roles import Role

# Allowances

Allowance = Quantities


def allows(allowance: Allowance, amounts: Quantities) -> bool:
    """Return whether `amounts` is within the allowance."""
    for name, left in allowance.items():  # noqa: SIM110 (hot; a generator takes twice as long)
        if amounts.get(name, 0) > left:
            return False
    return True


def units_allowed(allowance: Allowance, each: Quantities, most: int) -> int:
    """Return how many units of size `each`, up to `most`, are within the allowance."""
    return min([most, *(allowance[name] // n for name, n in each.items() if name in allowance)])


def spend(allowance: Allowance, each: Quantities, units: int = 1) -> None:
    """Lower the allowance, in place, by `units` of size `each`. It may become negative."""
    for name in allowance:
        allowance[name] -= each.get(name, 0) * units


# Limits

# How much of a resource a role, with its sub-roles, is taken to consume.
Consumption = Callable[[Role, str], int]


def consumed_now(role: Role, name: str) -> int:
    """Count what the role is allocated, offered or has reserved."""
    return role.consumed_or_offered(name)


def consumed_or_earmarked(role: Role, name: str) -> int:
    """Count its earmarks too, which have first call on its limits."""
    return role.consumed_or_offered(name) + role.earmarked.get(name, 0)


def nothing_consumed(role: Role, name: str) -> int:
    """Count nothing, to ask whether something could ever fit."""
    return 0


class ExceededLimit(NamedTuple):
    """A limit that some amounts would pass."""

    role: Role
    name: str  # Of the resource.
    remaining: int


def limit_margin(role: Role, *, as_if: Consumption = consumed_now) -> Quantities:
    """Return how far the role is below each of its own limits. It is negative above one."""
    return {name: limit - as_if(role, name) for name, limit in role.limits.items()}


def consumed_beyond(role: Role, limits: Quantities) -> Quantities:
    """Return what the role consumes of each resource of which that is above proposed limits."""
    consumed = role.consumed | role.of_models
    return {name: n for name, n in consumed.items() if not allows(limits, {name: n})}


def under_own_limits(role: Role, *, as_if: Consumption = consumed_now) -> Allowance:
    """Return how much more the role's own limits allow, whatever its ancestors' do."""
    return {name: max(0, margin) for name, margin in limit_margin(role, as_if=as_if).items()}


def remaining(role: Role, *, as_if: Consumption = consumed_now) -> Allowance:
    """Return how much more the limits of the role and all its ancestors allow."""
    allowance: Allowance = {}
    for limited in role.lineage:
        if limited.limits:
            for name, left in under_own_limits(limited, as_if=as_if).items():
                allowance[name] = min(left, allowance.get(name, left))
    return allowance


def exceeded_limit(
    role: Role, amounts: Quantities, *, as_if: Consumption = consumed_now
) -> ExceededLimit | None:
    """Return the first limit, from the role upward, that would be passed if it took `amounts`."""
    for limited in role.lineage:
        if limited.limits:
            allowance = under_own_limits(limited, as_if=as_if)
            for name, amount in amounts.items():
                if name in allowance and amount > allowance[name]:
                    return ExceededLimit(limited, name, allowance[name])
    return None


def against_limits(role: Role, resources: Resources, models: tuple[str, ...] = ()) -> Quantities:
    """Return how much of the role's own limits it takes to use `resources`, with GPUs of `models`.

    Its own reservations take nothing, since they count whether they are used or not. Under the
    limit on a model they count only when used.
    """
    counted = resources if resources.plain else resources.where(lambda kind: not role.owns(kind))
    found = {name: amount for name, amount in counted.scalars.items() if name in role.limits}
    if models and role.model_limits:
        amounts = with_models(resources.scalars, models)
        found |= {name: amounts[name] for name in role.model_limits if name in amounts}
    return found


# Guarantees


def owed(role: Role, name: str) -> int:
    """Return how much of the unmet guarantees, its own and its ancestors', the role may use."""
    return sum([guarantor.own_headroom(name) for guarantor in role.lineage[:-1]])


def units_owed(request: ResourceRequest) -> int:
    """Return how many units fit in what its role is owed. A gang fits whole or not at all."""
    role = request.framework_role.role
    fits = [
        owed(role, name) // amount
        for name, amount in request.need.resources.scalars.items()
        if any(name in guarantor.guarantees for guarantor in role.lineage)
    ]
    units = min(fits, default=0)
    return 0 if request.need.gang and units < request.unserved else units


def beyond_headroom(
    ledger: Ledger, taker: FrameworkRole, *, after_earmarks: bool = True
) -> Allowance:
    """Return the unreserved amounts that `taker` may have without eating into others' guarantees.

    That is the part of what is held back that is held for itself, and whatever is available beyond
    all that is held back. It is never less than its role is owed.
    """
    roles, lending = ledger.roles, ledger.lending
    borrows = lending.lends_to(taker)
    allowance = {}
    for name, held in lending.held_from(taker).items():
        held_for_taker = guaranteed = owed(taker.role, name)
        if borrows:
            held_for_taker = sum([role.unlent.get(name, 0) for role in taker.role.lineage[:-1]])
        surplus = roles.available_unreserved(name) - held
        if after_earmarks:
            surplus -= roles.root.earmarked.get(name, 0)
        allowance[name] = max(guaranteed, held_for_taker + max(0, surplus))
    return allowance


def guarantors_in_the_way(ledger: Ledger, taker: FrameworkRole, names: Quantities) -> list[Role]:
    """Return the other roles for whose guarantees any of these resources is held from `taker`."""
    borrows = ledger.lending.lends_to(taker)
    return [
        role
        for role in ledger.roles.by_name.values()
        if role not in taker.role.lineage
        and any(role.unlent.get(name) if borrows else role.own_headroom(name) for name in names)
    ]


class HeadroomTrial:
    """Follows `beyond_headroom` for one request, as if others' offers were rescinded for it."""

    def __init__(self, ledger: Ledger, request: ResourceRequest) -> None:
        taker = request.framework_role
        self._role = taker.role
        self._borrows = ledger.lending.lends_to(taker)
        self._each = request.need.resources.scalars
        allowance = beyond_headroom(ledger, taker)
        self._left = {n: allowance.get(n, ledger.roles.available(n)) for n in self._each}
        self._rescinded = Counter[tuple[Role, str]]()

    def take_unit(self, rescinded: Iterable[Offer]) -> bool:
        """Count these offers as gone and one more unit as taken. Return whether that is allowed."""
        for offer in rescinded:
            for name in self._left:
                self._left[name] += self._rescind(offer, name)
        spend(self._left, self._each)
        return min(self._left.values(), default=0) >= 0

    def _rescind(self, offer: Offer, name: str) -> int:
        """Return the part of an offer that would not then be held for its own role's guarantee."""
        freed = amount = offer.resources.scalars.get(name, 0)
        for role in offer.framework_role.role.lineage:
            is_lent = self._borrows and not role.implicit_demands
            if name in role.guarantees and role not in self._role.lineage and not is_lent:
                holds = role.consumed_or_offered(name) - self._rescinded[role, name]
                freed = min(freed, max(0, holds - role.guarantees[name]))
                self._rescinded[role, name] += amount
        return freed


# Limits and guarantees together


Want = tuple[str, str]  # A user, and the name of a resource that quota has kept from their work.


class Bound(NamedTuple):
    """One allowance that a framework must keep within."""

    role: Role  # Whose limits it is for. The root stands for others' guarantees.
    allowance: Allowance
    user: str | None = None  # Set if it is for the role's user limits.


class Clipped(NamedTuple):
    """What `clip` leaves of some resources."""

    resources: Resources
    cuts: list[tuple[Bound, str]]  # Each bound that cut any, and under which name.


def user_bounds(
    ledger: Ledger, role: Role, user: str, promised: Iterable[Holdings] = ()
) -> list[Bound]:
    """Return how much more each user limit of the role and its ancestors allows the user.

    What is allocated counts, and so does what is `promised`: in offers, or in earmarks.
    """
    found = []
    for limited in role.lineage:
        if limited.user_limits:
            left = dict(limited.user_limits)
            spend(left, ledger.usage.held(limited.name, user))
            for holdings in promised:
                spend(left, holdings.of(limited.name, user))
            found.append(Bound(limited, {name: max(0, n) for name, n in left.items()}, user))
    return found


def bounds(
    ledger: Ledger, taker: FrameworkRole, user: str, delivering: Earmark | None = None
) -> list[Bound]:
    """Return every bound on what `taker` may be offered now, for work of `user`.

    Earmarks count as consumed, except when `delivering` one. A claim is for a guarantee of its own,
    so others' guarantees do not bound its delivery.
    """
    as_if = consumed_now if delivering else consumed_or_earmarked
    found = []
    if ledger.roles.with_holdings:
        promised = [ledger.in_offers] if delivering else [ledger.in_offers, ledger.in_earmarks]
        found = user_bounds(ledger, taker.role, user, promised)
    found += [
        Bound(role, under_own_limits(role, as_if=as_if))
        for role in taker.role.lineage
        if role.limits
    ]
    root = ledger.roles.root
    if root.headroom_below and not (delivering and delivering.is_claim):
        found.append(Bound(root, beyond_headroom(ledger, taker, after_earmarks=not delivering)))
    return found


def has_room(ledger: Ledger, taker: FrameworkRole, wants: Iterable[Want]) -> bool:
    """Return whether quota would let `taker` have some more of anything that it `wants`."""
    return any(
        not ledger.usage.spent_budget(taker.role.name, user)
        and all(bound.allowance.get(name, 1) for bound in bounds(ledger, taker, user))
        for user, name in wants
    )


def clip(resources: Resources, within: list[Bound], models: tuple[str, ...] = ()) -> Clipped:
    """Return as much of `resources`, whose GPUs are of `models`, as the bounds allow.

    That is spent from them. Quota bounds only scalars. A role's use of its own reservations is
    bound only by its user limits and model limits.
    """
    amounts, cuts = {}, []
    # Reservations and whole disks first, since nobody else may have them, or part of them.
    for kind, amount in sorted(resources.items(), key=lambda i: (not i[0].role, not i[0].size)):
        if kind.type == "SCALAR":
            binding = [
                (bound, kind.name)
                for bound in within
                if kind.name in bound.allowance
                and (bound.user is not None or not bound.role.owns(kind))
            ]
            if kind.name == "gpus":
                binding += [
                    (b, n) for n in map(name_of, models) for b in within if n in b.allowance
                ]
            for bound, name in binding:
                if bound.allowance[name] < amount:
                    amount = 0 if kind.size else bound.allowance[name]
                    cuts.append((bound, name))
            for bound, name in binding:
                bound.allowance[name] -= amount
        if amount:
            amounts[kind] = amount
    return Clipped(Resources(amounts) if cuts else resources, cuts)


def would_allow_once_free(
    ledger: Ledger, taker: FrameworkRole, amounts: Quantities, staying: Quantities | None = None
) -> bool:
    """Return whether quota would let `taker` have `amounts` more, once others' tasks had ended.

    `staying` is what some tasks hold that would not have.
    """
    roles, role = ledger.roles, taker.role
    if not roles.with_quota:
        return True
    if exceeded_limit(role, amounts):
        return False
    if ledger.lending.lends_to(taker):
        held = roles.unlent
    else:
        others = (top for top in roles.root.children.values() if top is not role.top_level)
        held = quantities.total(*(top.guarantees for top in others))
    if staying:
        held = quantities.total(held, staying)
    return all(
        amount <= max(owed(role, name), roles.capacity.get(name, 0) - held.get(name, 0))
        for name, amount in amounts.items()
    )


def stands_in_the_way(ledger: Ledger, offer: Offer) -> bool:
    """Return whether an outstanding offer must be rescinded, now that quota has changed."""
    return _is_past_a_limit(ledger, offer) or _eats_headroom(ledger, offer)


def is_past_a_budget(ledger: Ledger, offer: Offer) -> bool:
    """Return whether an outstanding offer is for work under a budget that is spent."""
    role = offer.framework_role.role.name
    return any(ledger.usage.spent_budget(role, user) for user in _users_of(offer))


def _users_of(offer: Offer) -> set[str]:
    return {request.user for request in offer.units} or {offer.framework_role.owner}


def _is_past_a_limit(ledger: Ledger, offer: Offer) -> bool:
    amounts = offer.agent.counted(offer.resources)
    for role in offer.framework_role.role.lineage:
        margin = limit_margin(role)
        if any(
            margin[name] < 0
            for name in against_limits(role, offer.resources, offer.agent.gpu_models)
        ):
            return True
        for user in _users_of(offer) if role.user_limits else ():
            held = quantities.total(
                ledger.usage.held(role.name, user), ledger.in_offers.of(role.name, user)
            )
            if not allows(role.user_limits, {name: held.get(name, 0) for name in amounts}):
                return True
    return False


def _eats_headroom(ledger: Ledger, offer: Offer) -> bool:
    """Return whether guarantees lack room, and rescinding the offer would give them some."""
    held = ledger.lending.held_from(offer.framework_role)
    for name in unreserved(offer.resources).scalars:
        is_within_a_guarantee = any(
            role.consumed_or_offered(name) <= role.guarantees.get(name, 0)
            for role in offer.framework_role.role.lineage
        )
        is_short = ledger.roles.available_unreserved(name) < held.get(name, 0)
        if is_short and not is_within_a_guarantee:
            return True
    return False
