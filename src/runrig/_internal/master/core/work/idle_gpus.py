"""Flagging the tasks that leave their GPUs unused, and ending them under `--idle-gpu-limit`.

The agent says for how long a task's GPUs have been idle. The rule is applied only as such a report
arrives, so nothing is ended on old news, a change of the limit counts at once, and nothing needs
to be stored. After a fail-over each task is warned anew.
"""

from dataclasses import dataclass

from msgspec.structs import replace

from runrig._internal.base.logs import Logger
from runrig._internal.base.units import short_duration_text
from runrig._internal.master.core.state.context import Context
from runrig._internal.master.core.state.framework_messages import latest_status
from runrig._internal.master.core.state.records import Task, is_queue
from runrig._internal.net.link import messages
from runrig._internal.scheduling.preemption.preemptor import Preemptor
from runrig._internal.scheduling.roles import RoleTree
from runrig.wire import mesos

_FLAG_SECONDS = 3600.0  # Or half of the limit, if that is less. So is the next.
_WARNING_SECONDS = 600.0  # The least from a warning to the end, however long it has been idle.
_NOTICE_SECONDS = 60.0  # From the task's signal to its end. Or a third of the limit.
_NOTICE_SLACK_SECONDS = 5.0
_log = Logger(__name__)


@dataclass(slots=True)
class _Case:
    """A flagged task under one limit, and how far things have gone."""

    flag: mesos.IdleGpus
    limit: float | None
    has_notice: bool = False
    is_ended: bool = False


class IdleGpuRule:
    """Owns the flags of the tasks whose GPUs are idle."""

    def __init__(self, context: Context, roles: RoleTree, preemptor: Preemptor) -> None:
        self._context = context
        self._roles = roles
        self._preemptor = preemptor
        self._cases: dict[Task, _Case] = {}

    def apply(self, task: Task, idle_seconds: float, interval: float) -> mesos.IdleGpus | None:
        """Act on a task's report, and return its flag. The next report comes after `interval`."""
        limit = self._limit_of(task.role) if idle_seconds else None
        if idle_seconds < (_FLAG_SECONDS if limit is None else min(_FLAG_SECONDS, limit / 2)):
            self.clear(task)
            return None
        case = self._cases.get(task)
        if case is None or case.limit != limit:
            case = self._cases[task] = self._open(task, idle_seconds, limit)
        if task.part:
            self._preemptor.workload.set_idle(task.part, True)
        if limit is not None:
            lead = min(_NOTICE_SECONDS, limit / 3)
            self._enforce(task, case, idle_seconds >= limit, lead, interval)
        return case.flag

    def clear(self, task: Task) -> None:
        """Take away the task's flag, if it has one."""
        if self._cases.pop(task, None) and task.part:
            self._preemptor.workload.set_idle(task.part, False)

    def _limit_of(self, role: str) -> float | None:
        """Return the shortest limit of the role and its ancestors."""
        limits = (each.quota.policy.idle_gpu_seconds for each in self._roles.nearest(role).lineage)
        return min(filter(None, limits), default=None)

    def _open(self, task: Task, idle_seconds: float, limit: float | None) -> _Case:
        """Flag a task. Under a limit that is its warning, which its scheduler is sent too."""
        now, ends_at = self._context.now, None
        text = f"Its GPUs are idle: it has left them unused for {short_duration_text(idle_seconds)}"
        if limit is not None:
            left = max(limit - idle_seconds, min(_WARNING_SECONDS, limit / 2))
            ends_at = now + left
            text += f", and will be ended in {short_duration_text(left)} unless it uses them"
            if not is_queue(task.framework.info) and not task.is_superseded:
                status = latest_status(now, task.message, "REASON_RECONCILIATION", text)
                self._context.tell_status(task.framework, replace(status, reason=None))
        _log_about(task, text)
        return _Case(mesos.IdleGpus(now - idle_seconds, ends_at), limit)

    def _enforce(
        self, task: Task, case: _Case, is_over_limit: bool, lead: float, interval: float
    ) -> None:
        """Give the task its notice at least `lead` before its end, and end it when that is due.

        The order to end it is repeated with each report, so a broken link loses nothing.
        """
        assert case.flag.ends_at is not None
        context, ids = self._context, (task.framework.id, task.message.task_id.value)
        left = case.flag.ends_at - context.now
        if not case.has_notice and left <= lead + interval:
            case.has_notice = True
            seconds = max(left, 0) + interval + _NOTICE_SLACK_SECONDS
            context.order(task.agent, messages.IdleGpuNotice(*ids, seconds))
        elif left <= 0 and is_over_limit and task.kill is None:
            grace = context.settings.preemption.max_kill_grace
            context.order(task.agent, messages.EndIdleTask(*ids, grace))
            if not case.is_ended:
                case.is_ended = True
                context.stats.counters["tasks_ended_for_idle_gpus"] += 1
                _log_about(task, "Ending it, as its GPUs are still idle")


def _log_about(task: Task, text: str) -> None:
    _log.warning(
        "Task {task_id!r} of framework {framework_id}, of user {!r} in role {role!r}: {}",
        task.owner,
        text,
        task_id=task.message.task_id.value,
        framework_id=task.framework.id,
        role=task.role,
    )
