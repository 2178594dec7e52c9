"""What an agent's tasks and executors held and when, so that a new master can charge for it."""

from collections.abc import Sequence

import msgspec

from runrig.wire import mesos
from runrig.wire.states import TERMINAL_TASK_STATES


class HeldSpan(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """The resources of one task or executor, between two Unix times of its agent's."""

    framework_id: str
    resources: tuple[mesos.Resource, ...]  # They name their role.
    began_at: float
    ended_at: float | None = None  # None while it lasts.
    user: str | None = None  # That it runs as.


def times_of(statuses: Sequence[mesos.TaskStatus]) -> tuple[float, float | None] | None:
    """Return when a task began and when it ended, if its statuses tell.

    One that was found gone after a reboot ended at its last sign of life.
    """
    if not statuses or (began_at := statuses[0].timestamp) is None:
        return None
    last = statuses[-1]
    if last.state not in TERMINAL_TASK_STATES:
        return began_at, None
    if last.reason == "REASON_AGENT_RESTARTED" and len(statuses) > 1:
        last = statuses[-2]
    return began_at, last.timestamp or began_at
