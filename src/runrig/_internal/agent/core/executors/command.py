"""A task that is a command. The agent itself plays Mesos's command executor."""

from __future__ import annotations

from typing import TYPE_CHECKING

from runrig._internal.agent.container_types import ContainerKind
from runrig._internal.agent.core import events
from runrig._internal.agent.core.container import Executor
from runrig._internal.agent.core.executors.checks import Checks
from runrig._internal.agent.core.grace import capped_policy, grace_of, seconds
from runrig._internal.agent.core.process_tree import describe_exit
from runrig._internal.agent.core.statuses import KillCause, is_capable
from runrig._internal.agent.core.stored_state import Termination
from runrig._internal.agent.core.task import Task
from runrig.wire import mesos

if TYPE_CHECKING:
    from runrig._internal.agent.core.framework import Framework

_LONGEST_NOTICE_SECONDS = 60.0  # Before `max_completion_time`.
_QUIET_SECONDS = 0.05
OUT_OF_TIME = KillCause("TASK_FAILED", "REASON_MAX_COMPLETION_TIME_REACHED")


def usual_notice_lead(limit: float) -> float:
    return min(_LONGEST_NOTICE_SECONDS, limit / 3)


class CommandExecutor(Executor):
    kind: ContainerKind = "task"

    def __init__(self, framework: Framework, task: Task, container_id: str, user: str) -> None:
        info = mesos.ExecutorInfo(
            self._executor_id(task),
            framework_id=framework.info.id,
            command=task.info.command,
            container=task.info.container,
            name=f"Command Executor (Task: {task.id})",
            source=task.id,
            labels=task.info.labels,
        )
        super().__init__(framework, info, container_id, user)
        self.task = task
        if task.info.check or task.info.health_check:
            task.checks = Checks(task, self)

    def start(self) -> None:
        self.adopt(self.task)
        if not self.task.info.quiet_start:
            self.task.report("TASK_STARTING", source="SOURCE_EXECUTOR")
        super().start()

    def resume(self) -> None:
        super().resume()
        if self._asked_at is not None:  # The supervisor sends it only once.
            self._signal(force=False)

    def on_started(self, event: events.ProcessStarted) -> None:
        super().on_started(event)
        if not self.terminating:
            if self.task.info.quiet_start and not self.task.checks:
                self.context.timers.after(_QUIET_SECONDS, self._report_running)
            else:
                self._report_running()
            self._watch_time()
            if self.task.checks:
                self.task.checks.start()

    def kill(self, task: Task, policy: mesos.KillPolicy | None) -> None:
        """A later kill can shorten the grace, and never lengthens it."""
        is_first = not self.terminating
        if self._asked_at is None:
            self._asked_at = self.context.timers.now
        self._destroy_by(self._asked_at + grace_of(policy, task.info.kill_policy))
        if is_first:
            if self.started_at is not None:
                self._report_running()
            self._stop_watching()
            if is_capable(self.framework.info, "TASK_KILLING_STATE"):
                task.report("TASK_KILLING", source="SOURCE_EXECUTOR")
            self._after_saving(lambda: self._signal(force=False))

    def shut_down(self, longest_grace: float | None = None) -> None:
        self.task.kill(capped_policy(self.task, longest_grace))

    def _executor_id(self, task: Task) -> mesos.ExecutorID:
        return mesos.ExecutorID(task.id)

    def _identity(self) -> dict[str, str]:
        resources = self.task.info.resources
        stamp = resources[0].allocation_info if resources else None
        role = {"MESOS_ALLOCATION_ROLE": stamp.role} if stamp and stamp.role else {}
        return super()._identity() | role

    def _report_running(self) -> None:
        if self.task.state in ("TASK_STAGING", "TASK_STARTING"):
            since = None if self.started_at is None else self.started_at + self.context.unix_offset
            self.task.report("TASK_RUNNING", source="SOURCE_EXECUTOR", timestamp=since)

    def _watch_time(self) -> None:
        info, timers = self.task.info, self.context.timers
        if info.max_completion_time and self.started_at is not None:
            limit = seconds(info.max_completion_time)
            timers.at(self.started_at + limit, self._run_out_of_time)
            if info.notice_signal:
                timers.at(self.started_at + limit - usual_notice_lead(limit), self.task.give_notice)

    def _stop_watching(self) -> None:
        self.context.timers.cancel(self._report_running)
        self.context.timers.cancel(self._run_out_of_time)
        self.context.timers.cancel(self.task.give_notice)
        if self.task.checks:
            self.task.checks.stop()

    def _run_out_of_time(self) -> None:
        self.task.expect(OUT_OF_TIME)
        self.destroy_after(0)

    def _conclude(self, termination: Termination) -> None:
        self._stop_watching()
        if termination.reason is None and not (self.terminating or self.task.info.quiet_start):
            self._report_running()  # It may have begun and ended while the agent was down.
        super()._conclude(termination)

    def _report_exit(self, task: Task, wait_status: int | None) -> None:
        message = f"Command {describe_exit(wait_status)}"
        if task.kill_cause:
            task.report("TASK_KILLED", None, message, "SOURCE_EXECUTOR")
        elif wait_status is None:
            task.report("TASK_FAILED", "REASON_EXECUTOR_TERMINATED", message)
        else:
            state: mesos.TaskState = "TASK_FAILED" if wait_status else "TASK_FINISHED"
            task.report(state, None, message, "SOURCE_EXECUTOR")
