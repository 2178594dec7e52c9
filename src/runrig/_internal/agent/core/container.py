"""A container that has tasks: a command, a group's executor, or a custom executor."""

from __future__ import annotations

import abc
from collections import deque
from typing import TYPE_CHECKING

from msgspec.structs import replace

from runrig._internal.agent.core import environment
from runrig._internal.agent.core.effects import (
    Sandbox,
    StartProcess,
    UnlinkVolumes,
    UpdateContainer,
)
from runrig._internal.agent.core.grace import capped_policy, seconds
from runrig._internal.agent.core.holdings import ExecutorResources
from runrig._internal.agent.core.process_tree import LOST, Container, describe_exit
from runrig._internal.agent.core.statuses import KillCause, lost_or, preempted
from runrig._internal.agent.core.stored_state import SavedContainer, Termination
from runrig._internal.agent.core.task import Task
from runrig._internal.agent.core.volumes import volumes_in
from runrig._internal.base.units import duration_text
from runrig._internal.net.link import messages
from runrig._internal.resources import ResourceKind
from runrig.wire import mesos

if TYPE_CHECKING:
    from runrig._internal.agent.core.framework import Framework

MAX_COMPLETED_TASKS = 200


class Executor(Container):
    def __init__(
        self, framework: Framework, info: mesos.ExecutorInfo, container_id: str, user: str
    ) -> None:
        context = framework.context
        directory = (
            f"{context.settings.work_dir}/slaves/{context.agent_id}/frameworks/{framework.id}"
            f"/executors/{info.executor_id.value}/runs/{container_id.replace('.', '/containers/')}"
        )
        super().__init__(context, container_id, Sandbox(directory, user), framework.durable)
        self.framework = framework
        self.info = info
        self.tasks: dict[str, Task] = {}
        self.completed_tasks: deque[mesos.Task] = deque(maxlen=MAX_COMPLETED_TASKS)
        self._own_volumes = volumes_in(info.resources)
        self._holdings = ExecutorResources(info.resources)

    @abc.abstractmethod
    def kill(self, task: Task, policy: mesos.KillPolicy | None) -> None: ...

    @property
    def live_tasks(self) -> list[Task]:
        return [task for task in self.tasks.values() if not task.ended]

    @property
    def volumes(self) -> tuple[ResourceKind, ...]:
        """Those that are in use."""
        if self.exited:
            return ()
        return (*self._own_volumes, *(kind for task in self.live_tasks for kind in task.volumes))

    @property
    def shutdown_grace(self) -> float:
        own = self.info.shutdown_grace_period
        return seconds(own) if own else self.context.settings.executor_shutdown_grace_period

    def start_effect(self) -> StartProcess:
        command = self.info.command or mesos.CommandInfo()
        variables = (
            environment.agent_variables(self.context.settings)
            | environment.command_variables(command, self.sandbox.directory)
            | self._identity()
        )
        return StartProcess(
            self.id,
            self.kind,
            self.sandbox,
            command,
            self.info.container,
            variables,
            self._holdings.resources,
            self._holdings.limits,
            self.volumes,
            durable=self.durable,
        )

    def adopt(self, task: Task) -> None:
        task.container = self
        self.hold(task)

    def hold(self, task: Task) -> None:
        self.tasks[task.id] = task
        if not task.ended:
            self._holdings.add(task.info)

    def give_notice(self, task: Task, notice: messages.Notice) -> None:
        task.give_notice()

    def drain(self, task: Task, longest_grace: float | None, kill_cause: KillCause) -> None:
        task.give_notice()
        task.kill(capped_policy(task, longest_grace), kill_cause)

    def preempt(self, task: Task, message: str, longest_grace: float) -> None:
        task.kill(capped_policy(task, longest_grace), preempted(message))

    def release(self, task: Task) -> None:
        """The task has ended."""
        self._holdings.remove(task.info)
        if task.volumes:
            self.context.emit(UnlinkVolumes(self.sandbox, self.volumes))

    def complete(self, task: Task) -> None:
        """The task's last update is acknowledged."""
        del self.tasks[task.id]
        self.completed_tasks.append(task.record())
        self.note_change()
        self.framework.retire_if_complete(self)

    def _resize(self) -> None:
        if not self.exited:
            held = self._holdings
            self._emit_after_saving(UpdateContainer(self.id, held.resources, held.limits))

    def _conclude(self, termination: Termination) -> None:
        if not self.parent:
            self.context.counts["executors_terminated"] += 1
        if self._own_volumes:
            self.context.emit(UnlinkVolumes(self.sandbox, ()))
        for task in self.live_tasks:
            if task.container is self and not task.ended:
                self._report_end(task, termination)
        self.framework.container_ended(self)

    def _report_end(self, task: Task, termination: Termination) -> None:
        if limitation := self.limitation:
            exceeded = (
                mesos.TaskResourceLimitation(limitation.resources) if limitation.resources else None
            )
            task.report("TASK_FAILED", limitation.reason, limitation.message, limitation=exceeded)
        elif termination.reason is None:
            self._report_exit(task, termination.wait_status)
        elif task.kill_cause and termination.reason in (
            LOST.reason,
            "REASON_TASK_KILLED_DURING_LAUNCH",
        ):
            task.report("TASK_KILLED", termination.reason, termination.cause)
        elif termination.reason == LOST.reason:
            task.report(
                lost_or(self.framework.info, "TASK_GONE"), termination.reason, termination.cause
            )
        else:
            self.context.counts["launch_errors"] += 1
            task.report("TASK_FAILED", termination.reason, termination.cause)

    def _report_exit(self, task: Task, wait_status: int | None) -> None:
        state: mesos.TaskState = "TASK_KILLED" if task.kill_cause else "TASK_FAILED"
        task.report(state, "REASON_EXECUTOR_TERMINATED", f"Executor {describe_exit(wait_status)}")

    def _is_kept(self) -> bool:
        return not self.exited or bool(self.tasks)

    def _saved(self) -> SavedContainer:
        return replace(super()._saved(), framework_id=self.framework.id)

    def _identity(self) -> dict[str, str]:
        context, checkpoint = self.context, self.framework.durable
        return {
            "MESOS_AGENT_ENDPOINT": context.settings.endpoint,
            "MESOS_SLAVE_PID": f"slave(1)@{context.settings.endpoint}",
            "MESOS_SLAVE_ID": context.agent_id,
            "MESOS_FRAMEWORK_ID": self.framework.id,
            "MESOS_EXECUTOR_ID": self.info.executor_id.value,
            "MESOS_EXECUTOR_SHUTDOWN_GRACE_PERIOD": duration_text(self.shutdown_grace),
            "MESOS_CHECKPOINT": "1" if checkpoint else "0",
            **(environment.recovery_variables(context.settings) if checkpoint else {}),
        }


class NamedExecutor(Executor):
    """An executor that its framework has named. It is sent tasks for as long as it runs."""

    @abc.abstractmethod
    def add(self, tasks: list[Task]) -> None:
        """One task, or a group."""

    def _saved(self) -> SavedContainer:
        return replace(super()._saved(), executor=self.info)
