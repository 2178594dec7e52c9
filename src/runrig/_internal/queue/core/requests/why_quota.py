"""The limit, budget or guarantee that a job waits for, in the words of `why`.

The master says which one it is. The queue's copy of the roles has its amount, and the queue's
attempts say which jobs take it up.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from runrig._internal.base.units import short_duration_text
from runrig._internal.queue.core.model.amounts import describe_one
from runrig._internal.queue.core.model.job import Job
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.queue.core.requests import holders
from runrig._internal.queue.core.requests.lookup import Requester
from runrig._internal.resources import Quantities, gpus, quantities
from runrig._internal.scheduling import quota
from runrig._internal.scheduling.roles import Role
from runrig.wire.master import Response

Reason = Response.Explain.Reason
# The reasons that this module words, the one that lasts longest first.
BOUNDS = ("BUDGET_SPENT", "USER_BUDGET_SPENT", "AT_USER_LIMIT", "AT_LIMIT")


def first_bound(reasons: Sequence[Reason]) -> Reason | None:
    """Return the limit or the budget among the master's reasons, if there is one."""
    return next((reason for kind in BOUNDS for reason in reasons if reason.type == kind), None)


def is_budget(reason: Reason) -> bool:
    return reason.type in ("BUDGET_SPENT", "USER_BUDGET_SPENT")


def binds_everywhere(reason: Reason) -> bool:
    """Return whether no agent escapes the bound, as those of other models do a model's limit."""
    return is_budget(reason) or not gpus.model_in(reason.resource or "")


def bound(queue: QueueState, requester: Requester, job: Job, reason: Reason) -> str:
    """Return a phrase for one of `BOUNDS`."""
    if is_budget(reason):
        return _budget(queue, job, reason)
    return _limit(queue, requester, job, reason)


def _limit(queue: QueueState, requester: Requester, job: Job, reason: Reason) -> str:
    role, name = reason.roles[0], reason.resource or ""
    settings, user = queue.inventory.roles.nearest(role).quota, None
    subject, kind, limits = f"role {role!r}", "its limit", settings.limits
    if reason.type == "AT_USER_LIMIT":
        user, limits = job.spec.user, settings.policy.user_limits
        subject, kind = f"user {user!r}", f"the user limit of role {role!r}"
    if (limit := limits.get(name)) is None:  # It has been lifted since the master answered.
        return f"{subject} was at {kind}"
    held = holders.within(queue, role, name, user)
    need = job.spec.shape.width * job.spec.shape.quantities.get(gpus.resource_in(name), 0)
    # The master counts more than the queue's attempts: frameworks' tasks, reservations and offers.
    is_by_jobs_alone = held.jobs.total() + need > limit
    verb = "would pass" if is_by_jobs_alone and held.jobs.total() < limit else "is at"
    text = f"{subject} {verb} {kind}{' of' if user is None else ','} {describe_one(name, limit)}"
    if not limit:
        return text
    takers = [held.phrase(requester, job)] if held else []
    takers += [] if is_by_jobs_alone else ["frameworks" if user else "frameworks or reservations"]
    if verb == "would pass" and held:
        return f"{text}, with {describe_one(name, held.jobs.total())} taken by {takers[0]}"
    return f"{text}, taken by {' and by '.join(takers)}" if takers else text


def _budget(queue: QueueState, job: Job, reason: Reason) -> str:
    role, name = reason.roles[0], reason.resource or ""
    policy = queue.inventory.roles.nearest(role).quota.policy
    if 0 in (policy.budget.get(name), policy.user_budget.get(name)):  # No new period mends that.
        amount = _budget_amount(name, 0)
        return f"role {role!r} has a budget of {amount}, so nothing starts until it is raised"
    if reason.type == "USER_BUDGET_SPENT":
        amount = _budget_amount(name, policy.user_budget.get(name, 0))
        text = f"user {job.spec.user!r} has spent their budget of {amount} in role {role!r}"
    else:
        amount = _budget_amount(name, policy.budget.get(name, 0))
        text = f"role {role!r} has spent its budget of {amount}"
    if reason.until is None:
        return text
    turns_at = reason.until.nanoseconds / 1e9
    date = f"{datetime.fromtimestamp(turns_at, UTC):%Y-%m-%d at %H:%M} UTC"
    return f"{text}. The period turns in {short_duration_text(turns_at - queue.now)}, on {date}"


def _budget_amount(name: str, amount: float) -> str:
    """Return the likes of "500 GPU-hours", for an amount in thousandths times seconds."""
    model, resource, seconds = gpus.model_in(name), gpus.resource_in(name), amount / 1000
    unit = {"cpus": "CPU", "gpus": "GPU"}.get(resource, resource)
    if resource in ("mem", "disk"):
        unit, seconds = f"{resource}-GB", seconds / 1024
    count, time = (seconds, "second") if 0 < seconds < 360 else (seconds / 3600, "hour")
    time += "" if count == 1 else "s"
    return f"{round(count, 2):,.10g} {f'{model} ' if model else ''}{unit}-{time}"


def used_guarantee(queue: QueueState, requester: Requester, job: Job) -> str | None:
    """Return a phrase on the guarantee of the job's role, if jobs leave too little of it.

    Whatever other roles hold, it is then those jobs that this one waits for.
    """
    shape = job.spec.shape
    for role in queue.inventory.roles.nearest(job.spec.role).lineage:
        for name, guarantee in role.guarantees.items():
            if need := shape.width * shape.quantities.get(name, 0):
                held = holders.within(queue, role.name, name)
                if held and need <= guarantee < held.jobs.total() + need:
                    return (
                        f"the guarantee of role {role.name!r}, {describe_one(name, guarantee)},"
                        f" is taken by {held.phrase(requester, job)}"
                    )
    return None


def are_within_guarantees(queue: QueueState, role_names: Iterable[str]) -> bool:
    """Return whether each of the roles has a guarantee, its own or above it, that it keeps within.

    The master works that out only where it preempts.
    """
    tree, held = queue.inventory.roles, defaultdict[Role, Quantities](dict)
    for run in queue.runs.values():
        for role in tree.nearest(run.attempt.role).lineage:
            if role.guarantees:
                quantities.add(held[role], run.attempt.quantities)
    kept = {role for role, amounts in held.items() if quota.allows(role.guarantees, amounts)}
    return all(kept.intersection(tree.nearest(name).lineage) for name in role_names)
