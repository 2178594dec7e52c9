"""A command task. The agent itself plays Mesos's command executor."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from runrig.agent.core.container import Container, describe_end
from runrig.agent.core.effects import SignalProcess
from runrig.agent.core.grace import capped_policy, grace_of, seconds
from runrig.agent.core.statuses import Ending, is_capable
from runrig.agent.core.task import Task
from runrig.wire import mesos

if TYPE_CHECKING:
    from runrig.agent.core.framework import Framework


class Command(Container):
    def __init__(self, framework: Framework, task: Task) -> None:
        info = mesos.ExecutorInfo(
            mesos.ExecutorID(task.id),
            framework_id=framework.info.id,
            command=task.info.command,
            name=f"Command Executor (Task: {task.id})",
            source=task.id,
            labels=task.info.labels,
        )
        super().__init__(framework, info)
        self._task = task
        self._asked_at: float | None = None
        self._deadline = math.inf
        self._adopt(task)
        task.report("TASK_STARTING", source="SOURCE_EXECUTOR")
        stamp = task.info.resources[0].allocation_info if task.info.resources else None
        self._start({"MESOS_ALLOCATION_ROLE": stamp.role} if stamp and stamp.role else {})

    @property
    def terminating(self) -> bool:
        return self._asked_at is not None

    def on_started(self, pid: int) -> None:
        super().on_started(pid)
        if not self.terminating:
            self._task.report("TASK_RUNNING", source="SOURCE_EXECUTOR")
            if limit := self._task.info.max_completion_time:
                self.context.timers.after(seconds(limit), self._run_out_of_time)

    def kill(self, task: Task, policy: mesos.KillPolicy | None) -> None:
        """A later kill can shorten the grace, and never lengthens it."""
        timers = self.context.timers
        if self._asked_at is None:
            self._asked_at = timers.now
            timers.cancel(self._run_out_of_time)
            if is_capable(self.framework.info, "TASK_KILLING_STATE"):
                task.report("TASK_KILLING", source="SOURCE_EXECUTOR")
            self.context.emit(SignalProcess(self.id, force=False))
        deadline = self._asked_at + grace_of(policy, task.info.kill_policy)
        if deadline < self._deadline:
            self._deadline = deadline
            timers.at(deadline, self._destroy)

    def shut_down(self, longest_grace: float | None = None) -> None:
        self._task.kill(capped_policy(self._task, longest_grace))

    def _run_out_of_time(self) -> None:
        self._task.expect(Ending("TASK_FAILED", "REASON_MAX_COMPLETION_TIME_REACHED"))
        self._asked_at = self._deadline = self.context.timers.now
        self._destroy()

    def _report_end(self, wait_status: int | None) -> None:
        self.context.timers.cancel(self._run_out_of_time)
        self.context.timers.cancel(self._destroy)
        task, message = self._task, f"Command {describe_end(wait_status)}"
        if task.ended:
            return
        if task.ending:
            task.report("TASK_KILLED", None, message, "SOURCE_EXECUTOR")
        elif wait_status is None:
            task.report("TASK_FAILED", "REASON_EXECUTOR_TERMINATED", message)
        else:
            state: mesos.TaskState = "TASK_FAILED" if wait_status else "TASK_FINISHED"
            task.report(state, None, message, "SOURCE_EXECUTOR")
