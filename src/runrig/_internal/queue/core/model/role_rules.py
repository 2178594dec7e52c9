"""The queue's copy of who may use each role and for how long, and what that means for a job.

The rules are applied to a job when it is queued and whenever they change, and never stored with it.
So a change reaches the jobs that wait, and starting a task costs nothing.
"""

from runrig._internal.queue.core.model.job import Job
from runrig._internal.queue.core.model.messages import QuotasChanged
from runrig._internal.queue.core.model.records import JobSpec
from runrig._internal.scheduling.membership import Membership
from runrig._internal.scheduling.roles import RoleTree
from runrig._internal.scheduling.time_limits import TimeLimits


class RoleRules:
    """The roles that are defined, their members and their time limits."""

    def __init__(self) -> None:
        self.defined: frozenset[str] = frozenset()  # Those that an operator has named.
        self.membership = Membership()
        self._roles = RoleTree()

    def update(self, changed: QuotasChanged, roles: RoleTree) -> None:
        """Take the master's settings. `roles` is the tree of them."""
        self.defined, self._roles = changed.other_roles.union(changed.quotas), roles
        self.membership.set_quotas(changed.quotas)

    def member_refusal(self, spec: JobSpec) -> str | None:
        """Return why the job's role does not admit it, if it does not."""
        return None if spec.by_operator else self.membership.refusal(spec.user, spec.role)

    def time_limits(self, spec: JobSpec) -> TimeLimits:
        """Return the time limits that bind the job. A service has none."""
        return TimeLimits() if spec.service else TimeLimits.of(self._roles.nearest(spec.role))

    def apply(self, job: Job) -> bool:
        """Set the job's `time_limit` and `barred`, and return whether either has changed."""
        spec, before = job.spec, (job.time_limit, job.barred)
        limits = self.time_limits(spec)
        job.time_limit = spec.seconds or limits.default
        job.barred = self.member_refusal(spec) or limits.refusal(spec.seconds)
        return (job.time_limit, job.barred) != before
