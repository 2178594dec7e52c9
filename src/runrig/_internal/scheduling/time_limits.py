"""How long the tasks of a role may run. The master applies it to frameworks, the queue to jobs."""

from typing import NamedTuple, Self

from runrig._internal.base.units import exact_duration_text
from runrig._internal.scheduling.roles import Role


class TimeLimits(NamedTuple):
    """The time limits that hold in a role, by its own policy and its ancestors'."""

    most: float | None = None  # The lowest maximum of them all,
    most_set_by: str = ""  # and the role that has it.
    default: float | None = None  # For a task that gives no time.

    @classmethod
    def of(cls, role: Role) -> Self:
        most, most_set_by, default = None, "", None
        for each in role.lineage:
            policy = each.quota.policy
            default = default or policy.default_seconds
            if policy.max_seconds and not (most and most <= policy.max_seconds):
                most, most_set_by = policy.max_seconds, each.name
        return cls(most, most_set_by, min(default, most) if default and most else default or most)

    def refusal(self, seconds: float | None) -> str | None:
        """Return why a task may not ask for this time, or None if it may."""
        if self.most is None or seconds is None or seconds <= self.most:
            return None
        return (
            f"it asks for {exact_duration_text(seconds)}, and the maximum time in role"
            f" {self.most_set_by!r} is {exact_duration_text(self.most)}"
        )
