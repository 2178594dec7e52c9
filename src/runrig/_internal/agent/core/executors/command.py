"""A task that is a command. The agent itself plays Mesos's command executor."""

from __future__ import annotations

from runrig._internal.agent.container_types import ContainerKind
from runrig._internal.agent.core import events
from runrig._internal.agent.core.container import describe_exit
from runrig._internal.agent.core.executors.checks import Checks
from runrig._internal.agent.core.framework import Executor, Framework, Task
from runrig._internal.agent.core.kill_policy import capped_policy, grace_of, seconds
from runrig._internal.agent.core.statuses import KillCause, is_capable
from runrig._internal.agent.core.stored_state import Termination
from runrig.wire import mesos

_LONGEST_NOTICE_SECONDS = 60.0  # Before `max_completion_time`.
_QUIET_SECONDS = 0.05  # Under `quiet_start`, a task that ends sooner sends no TASK_RUNNING.
OUT_OF_TIME = KillCause("TASK_FAILED", "REASON_MAX_COMPLETION_TIME_REACHED")


def usual_notice_lead(limit: float) -> float:
    """Return how long before a time limit the notice comes, unless the task says."""
    return min(_LONGEST_NOTICE_SECONDS, limit / 3)


class CommandExecutor(Executor):
    """The container of one command task, which lasts just as long as that."""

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
        has_checks = task.info.check or task.info.health_check
        self._checks = Checks(task, self) if has_checks else None

    def start(self) -> None:
        self.adopt(self.task)
        if not self.task.info.quiet_start:
            self.task.report("TASK_STARTING", source="SOURCE_EXECUTOR")
        super().start()

    def resume(self) -> None:
        super().resume()
        if self._stop_asked_at is not None:  # The supervisor sends it only once.
            self._signal(force=False)

    def on_started(self, event: events.ProcessStarted) -> None:
        super().on_started(event)
        if not self.terminating:
            if self.task.info.quiet_start and not self._checks:
                self.context.timers.after(_QUIET_SECONDS, self._report_running)
            else:
                self._report_running()
            self._watch_time()
            if self._checks:
                self._checks.start()

    def kill(self, task: Task, policy: mesos.KillPolicy | None) -> None:
        """Send SIGTERM, and SIGKILL after the grace, which a later kill can only shorten."""
        is_first = not self.terminating
        if self._stop_asked_at is None:
            self._stop_asked_at = self.context.timers.now
        self._destroy_by(self._stop_asked_at + grace_of(policy, task.info.kill_policy))
        if is_first:
            if self.started_at is not None:
                self._report_running()
            self._stop_watching()
            if is_capable(self.framework.info, "TASK_KILLING_STATE"):
                task.report("TASK_KILLING", source="SOURCE_EXECUTOR")
            self._after_saving(lambda: self._signal(force=False))

    def shut_down(self, longest_grace: float | None = None) -> None:
        self.task.kill(capped_policy(self.task.info, longest_grace))

    def amend_status(self, status: mesos.TaskStatus) -> mesos.TaskStatus:
        return self._checks.added_to(status) if self._checks else status

    def _executor_id(self, task: Task) -> mesos.ExecutorID:
        return mesos.ExecutorID(task.id)

    def _identity_variables(self) -> dict[str, str]:
        resources = self.task.info.resources
        stamp = resources[0].allocation_info if resources else None
        role = {"MESOS_ALLOCATION_ROLE": stamp.role} if stamp and stamp.role else {}
        return super()._identity_variables() | role

    def _report_running(self) -> None:
        if self.task.state in ("TASK_STAGING", "TASK_STARTING"):
            since = None if self.started_at is None else self.started_at + self.context.unix_offset
            self.task.report("TASK_RUNNING", source="SOURCE_EXECUTOR", timestamp=since)

    def _watch_time(self) -> None:
        """Set the timers for its time limit, and for the notice before that."""
        info, timers = self.task.info, self.context.timers
        if info.max_completion_time and self.started_at is not None:
            limit = seconds(info.max_completion_time)
            timers.at(self.started_at + limit, self._run_out_of_time)
            if info.notice_signal:
                timers.at(self.started_at + limit - usual_notice_lead(limit), self.task.give_notice)

    def _stop_watching(self) -> None:
        """Cancel its timers and its checks."""
        self.context.timers.cancel(self._report_running)
        self.context.timers.cancel(self._run_out_of_time)
        self.context.timers.cancel(self.task.give_notice)
        if self._checks:
            self._checks.stop()

    def _run_out_of_time(self) -> None:
        self.task.expect(OUT_OF_TIME)
        self.destroy_after(0)

    def _on_end(self, termination: Termination) -> None:
        self._stop_watching()
        if termination.reason is None and not (self.terminating or self.task.info.quiet_start):
            self._report_running()  # It may have begun and ended while the agent was down.
        super()._on_end(termination)

    def _report_exit(self, task: Task, wait_status: int | None) -> None:
        message = f"Command {describe_exit(wait_status)}"
        if task.kill_cause:
            task.report("TASK_KILLED", None, message, "SOURCE_EXECUTOR")
        elif wait_status is None:
            task.report("TASK_FAILED", "REASON_EXECUTOR_TERMINATED", message)
        else:
            state: mesos.TaskState = "TASK_FAILED" if wait_status else "TASK_FINISHED"
            task.report(state, None, message, "SOURCE_EXECUTOR")
