"""Admitting jobs to roles: choosing a role, and refusing a job that its role does not allow.

`--force` passes none of these rules. `model/role_rules.py` keeps them, and applies them to the jobs
that wait.
"""

from collections.abc import Collection

from msgspec.structs import replace

from runrig._internal.base.errors import ErrorCode
from runrig._internal.base.spelling import is_near_miss, listed, nearest
from runrig._internal.jobs.api import Submission
from runrig._internal.jobs.options.table import DEFAULT_ROLE
from runrig._internal.queue.core.execution import lifecycle
from runrig._internal.queue.core.model.records import JobSpec
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.queue.core.spec.building import BadOption
from runrig._internal.resources.names import is_within


def with_roles(
    queue: QueueState, submission: Submission, user: str, *, by_operator: bool
) -> Submission:
    """Return the submission with a role for each job. The user's only role is their default."""
    unnamed = [position for position, job in enumerate(submission.jobs) if job.role is None]
    own = queue.role_rules.membership.roles_of(user)
    if not (unnamed and own) or DEFAULT_ROLE in own or (by_operator and len(own) > 1):
        return submission
    if len(own) > 1:
        text = f"user {user!r} is a member of the roles {listed(own)}; choose one with --role"
        refusal = BadOption("role", text)
        refusal.position = unnamed[0]
        raise refusal
    jobs = (replace(job, role=own[0]) if job.role is None else job for job in submission.jobs)
    return replace(submission, jobs=tuple(jobs))


def check_defined(queue: QueueState, role: str) -> None:
    """Refuse a role that is not defined, if it looks mistyped or any role has members."""
    rules = queue.role_rules
    if _is_among(role, (DEFAULT_ROLE, *rules.defined)):
        return
    known = sorted({DEFAULT_ROLE, *rules.defined} - {"*"})
    parts = role.split("/")
    meant = [name for name in known if is_near_miss("/".join(parts[: name.count("/") + 1]), name)]
    if (meant or rules.membership.is_in_force) and not _has_reservation(queue, role):
        close = nearest(role, meant or known) or next(iter(meant), None)
        hint = f"the nearest is {close!r}" if close else f"the cluster has {listed(known)}"
        raise BadOption(
            "role",
            f"there is no role {role[:300]!r}; {hint}."
            " An operator defines a role with `runrig role set`",
        )


def check_allowed(queue: QueueState, spec: JobSpec) -> None:
    """Refuse a job whose owner its role does not admit, or that asks for too long a time."""
    if cause := queue.role_rules.member_refusal(spec):
        raise BadOption("role", cause, ErrorCode.FORBIDDEN)
    if cause := queue.role_rules.time_limits(spec).refusal(spec.seconds):
        raise BadOption("time", f"the job can never start: {cause}")


def review(queue: QueueState, users: Collection[str] | None = None) -> None:
    """Apply changed rules to the unfinished jobs of these users, or of all."""
    for job in list(queue.unfinished.values()):
        if (users is None or job.spec.user in users) and queue.role_rules.apply(job):
            lifecycle.advance(queue, job)


def _is_among(role: str, roles: Collection[str]) -> bool:
    return any(is_within(role, each) for each in roles)


def _has_reservation(queue: QueueState, role: str) -> bool:
    """Return whether anything is reserved for the role or an ancestor, which defines it too."""
    totals = {agent.total for agent in queue.inventory.agents.values() if not agent.total.plain}
    return _is_among(role, {kind.role for total in totals for kind in total if kind.role})
