"""How long a task has between SIGTERM and SIGKILL."""

from runrig.wire import mesos

DEFAULT_GRACE_SECONDS = 3.0


def seconds(duration: mesos.DurationInfo) -> float:
    return max(duration.nanoseconds, 0) / 1e9


def grace_of(*policies: mesos.KillPolicy | None) -> float:
    """Return the grace of the first policy that has one, or else the default."""
    given = (seconds(policy.grace_period) for policy in policies if policy and policy.grace_period)
    return next(given, DEFAULT_GRACE_SECONDS)


def capped_policy(task: mesos.TaskInfo, longest_grace: float | None) -> mesos.KillPolicy | None:
    """Return the task's own policy, cut to `longest_grace`; or None if there is no such cap."""
    if longest_grace is None:
        return None
    return policy_of(min(grace_of(task.kill_policy), longest_grace))


def policy_of(grace: float) -> mesos.KillPolicy:
    return mesos.KillPolicy(mesos.DurationInfo(min(round(grace * 1e9), 2**63 - 1)))
