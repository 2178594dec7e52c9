"""How long a task has between SIGTERM and SIGKILL."""

from runrig._internal.agent.core.task import Task
from runrig.wire import mesos

DEFAULT_GRACE_SECONDS = 3.0


def seconds(duration: mesos.DurationInfo) -> float:
    return max(duration.nanoseconds, 0) / 1e9


def grace_of(*policies: mesos.KillPolicy | None) -> float:
    """That of the first policy that has one."""
    given = (seconds(policy.grace_period) for policy in policies if policy and policy.grace_period)
    return next(given, DEFAULT_GRACE_SECONDS)


def capped_policy(task: Task, longest_grace: float | None) -> mesos.KillPolicy | None:
    if longest_grace is None:
        return None
    return policy_of(min(grace_of(task.info.kill_policy), longest_grace))


def policy_of(grace: float) -> mesos.KillPolicy:
    return mesos.KillPolicy(mesos.DurationInfo(min(round(grace * 1e9), 2**63 - 1)))
