"""A task's check, which only reports, and its health check, which can kill it.

All that they need after a restart is in the task's latest status.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec.structs import replace

from runrig._internal.agent.core.probing import Answer, Prober, seconds_or
from runrig._internal.agent.core.statuses import Ending
from runrig.wire import mesos

if TYPE_CHECKING:
    from runrig._internal.agent.core.process_tree import ProcessTree
    from runrig._internal.agent.core.task import Task

UNHEALTHY = Ending(message="The task was killed because its health check kept failing")
MAX_WAITING_RESULTS = 100  # Then results are held back until the framework catches up.


class Checks:
    def __init__(self, task: Task, container: ProcessTree) -> None:
        self._task = task
        self._container = container
        self._probers: list[Prober] = []
        self._failures = 0
        if health_check := task.info.health_check:
            self._probers.append(Prober(container, health_check, self._on_health))
        if check := task.info.check:
            self._probers.append(Prober(container, check, self._on_check))

    def start(self) -> None:
        assert self._container.started_at is not None
        for prober in self._probers:
            prober.start(self._container.started_at)

    def stop(self) -> None:
        for prober in self._probers:
            prober.stop()

    def added_to(self, status: mesos.TaskStatus) -> mesos.TaskStatus:
        if (check := self._task.info.check) and not status.check_status:
            status = replace(status, check_status=_result_of(check, Answer(None, timed_out=True)))
        return replace(status, healthy=False) if self._task.ending == UNHEALTHY else status

    @property
    def _latest(self) -> mesos.TaskStatus:
        return self._task.statuses[-1]

    def _on_check(self, answer: Answer) -> None:
        assert self._task.info.check
        if self._container.paused:
            return
        result = _result_of(self._task.info.check, answer)
        if result != self._latest.check_status:
            self._report("REASON_TASK_CHECK_STATUS_UPDATED", None, self._latest.healthy, result)

    def _on_health(self, answer: Answer) -> None:
        definition, latest = self._task.info.health_check, self._latest
        assert definition
        if self._container.paused:  # It cannot answer, and is not to be killed for that.
            return
        reason: mesos.TaskStatusReason = "REASON_TASK_HEALTH_CHECK_STATUS_UPDATED"
        if (problem := _problem_with(definition, answer)) is None:
            self._failures = 0
            if not latest.healthy:
                self._report(reason, None, True, latest.check_status)
        elif latest.healthy is not None or not self._is_in_grace(definition):
            self._failures += 1
            message = f"The health check failed: {problem}"
            self._report(reason, message, False, latest.check_status)
            allowed = definition.consecutive_failures
            if self._failures >= (3 if allowed is None else allowed):
                self._task.kill(ending=UNHEALTHY)

    def _is_in_grace(self, definition: mesos.HealthCheck) -> bool:
        container = self._container
        assert container.started_at is not None
        grace = seconds_or(definition.grace_period_seconds, 10)
        return container.context.timers.now < container.started_at + grace

    def _report(
        self,
        reason: mesos.TaskStatusReason,
        message: str | None,
        healthy: bool | None,
        result: mesos.CheckStatusInfo | None,
    ) -> None:
        if len(self._task.updates.waiting) < MAX_WAITING_RESULTS:
            fields = {"healthy": healthy, "check_status": result}
            self._task.report("TASK_RUNNING", reason, message, "SOURCE_EXECUTOR", **fields)


def _problem_with(definition: mesos.HealthCheck, answer: Answer) -> str | None:
    if answer.code is None:
        return answer.failure
    if definition.type == "HTTP":
        return None if 200 <= answer.code < 400 else f"HTTP status {answer.code}"
    return f"its command exited with status {answer.code}" if answer.code else None


def _result_of(check: mesos.CheckInfo, answer: Answer) -> mesos.CheckStatusInfo:
    result = mesos.CheckStatusInfo
    if check.type == "COMMAND":
        return result("COMMAND", command=result.Command(answer.code))
    if check.type == "HTTP":
        return result("HTTP", http=result.Http(answer.code))
    return result("TCP", tcp=result.Tcp(None if answer.timed_out else answer.code is not None))
