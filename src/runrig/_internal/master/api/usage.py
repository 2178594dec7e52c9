"""The report behind `runrig usage`: hours by role or user, and what is left of each budget."""

import asyncio
from collections import defaultdict
from collections.abc import Container, Iterator

from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.base.spelling import suggestion
from runrig._internal.jobs.api import Usage
from runrig._internal.jobs.options.table import DEFAULT_ROLE
from runrig._internal.jobs.usage_query import UsageQuery
from runrig._internal.master.core.views import AuthorizedCluster
from runrig._internal.resources.names import is_within
from runrig._internal.scheduling.usage.hourly import HOUR, Hour, hours_of

_RECORDS_PER_STEP = 100
_COLUMNS = ("cpus", "mem", "gpus")


async def report(view: AuthorizedCluster, query: UsageQuery, hidden: Container[str]) -> Usage:
    """Return the usage of all but the `hidden` users. It is copied at once, and summed in steps."""
    meter = view.cluster.ledger.usage
    if query.role is not None:
        _check_role(view, query.role)
    days, budgets = meter.days(query.since, query.until), tuple(_budgets(view, query, hidden))
    sums: defaultdict[tuple[str, str], Hour] = defaultdict(lambda: Hour(0, 0))
    for count, (owner, day) in enumerate(days, 1):
        if owner[1] not in hidden and query.covers(owner[0]):
            for hour in hours_of(day):
                sums[owner].add(hour, query.since, query.until)
        if count % _RECORDS_PER_STEP == 0:
            await asyncio.sleep(0)
    rows: defaultdict[str, Hour] = defaultdict(lambda: Hour(0, 0))
    for (role, user), usage in sums.items():
        for name in query.rows_of(role, user) if usage.allocated or usage.used else ():
            rows[name].merge(usage)
    return Usage(
        by=query.by,
        rows=tuple(_row(name, rows[name]) for name in sorted(rows)),
        since=query.since,
        until=min(query.until, meter.now),
        budgets=budgets,
    )


def _check_role(view: AuthorizedCluster, role: str) -> None:
    ledger = view.cluster.ledger
    known = {DEFAULT_ROLE, *ledger.usage.roles(), *ledger.roles.by_name}
    if role in known:
        return
    hint = suggestion(role, filter(view.role, known), "", "see runrig role list")
    raise Refusal(f"no role {role[:300]!r} has usage or settings; {hint}", ErrorCode.NOT_FOUND)


def _row(name: str, usage: Hour) -> Usage.Row:
    hours = {resource: _hours(amount) for resource, amount in sorted(usage.allocated.items())}

    def used(resource: str, unit: int = 1) -> float | None:
        return _hours(usage.used[resource]) / unit if resource in usage.used else None

    return Usage.Row(
        name,
        hours.get("cpus", 0),
        hours.get("mem", 0) / 1024,
        hours.get("gpus", 0),
        resource_hours={key: amount for key, amount in hours.items() if key not in _COLUMNS},
        cpu_hours_used=used("cpus"),
        mem_gb_hours_used=used("mem", 1024),
        gpu_hours_used=used("gpus"),
        gpu_mem_gb_hours_used=used("gpu_mem", 1024),
    )


def _budgets(
    view: AuthorizedCluster, query: UsageQuery, hidden: Container[str]
) -> Iterator[Usage.Budget]:
    """Yield the budgets that bind the roles asked for, in their present periods."""
    meter = view.cluster.ledger.usage
    for role, spendings in sorted(meter.spendings().items()):
        is_above = query.role is not None and is_within(query.role, role)
        if not (view.role(role) and (is_above or query.covers(role))):
            continue
        whole = spendings[None]
        whole.accrue(meter.now)
        policy, period = whole.policy, (whole.begins_at, whole.turns_at)
        accounts: list[tuple[str | None, dict[str, float]]] = [(None, whole.spent)]
        for user in sorted(user for user in spendings if user is not None and user not in hidden):
            spendings[user].accrue(meter.now)
            if spent := spendings[user].spent:
                accounts.append((user, spent))
        for whose, spent in (*accounts, ("*", {})):
            for name, amount in (policy.budget if whose is None else policy.user_budget).items():
                hours, gone = _hours(amount), _hours(spent.get(name, 0))
                yield Usage.Budget(role, whose, name, hours, gone, max(0, hours - gone), *period)


def _hours(usage: float) -> float:
    return usage / 1000 / HOUR
