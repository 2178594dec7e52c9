"""Mesos's DEFAULT executor, which the agent plays too. Each task is a container nested in it."""

from __future__ import annotations

import dataclasses

from msgspec.structs import replace

from runrig._internal.agent.container_types import ContainerKind
from runrig._internal.agent.core.effects import StartProcess
from runrig._internal.agent.core.executors.command import CommandExecutor
from runrig._internal.agent.core.framework import NamedExecutor, Task
from runrig._internal.agent.core.statuses import KillCause
from runrig._internal.agent.core.stored_state import Termination
from runrig.wire import mesos


class DefaultExecutor(NamedExecutor):
    """The container around groups of tasks. It has no process, and ends with its last task."""

    kind: ContainerKind = "group"

    def start_effect(self) -> StartProcess:
        return dataclasses.replace(super().start_effect(), volumes=self._own_volumes)

    def add(self, tasks: list[Task]) -> None:
        for task in tasks:
            self.hold(task)
        if self.id in self.live_containers:
            self._resize()
        else:
            self.start()
        for task in tasks:
            assert task.info.command
            user = task.info.command.user or self.sandbox.user
            GroupMember(self, task, f"{self.id}.{self.context.new_uuid()}", user).start()

    def kill(self, task: Task, policy: mesos.KillPolicy | None) -> None:
        task.kill(policy)

    def shut_down(self, longest_grace: float | None = None) -> None:
        grace = self.shutdown_grace
        grace = grace if longest_grace is None else min(grace, longest_grace)
        self._stop_asked_at = self.context.timers.now
        self.note_change()
        for child in list(self.children.values()):
            child.shut_down(grace)

    @property
    def terminating(self) -> bool:
        return self._stop_asked_at is not None or super().terminating

    def member_ended(self, task: Task) -> None:
        """Kill the rest of a task's group unless it finished, and end with the last task."""
        self._allocated.remove(task.info)
        if task.state != "TASK_FINISHED":
            kill_cause = KillCause(message=f"Task {task.id!r} of its group ended as {task.state}")
            if task.kill_cause and task.kill_cause.reason == "REASON_CONTAINER_PREEMPTED":
                kill_cause = task.kill_cause
            for sibling in self.live_tasks:
                if sibling.group == task.group and not sibling.kill_cause:
                    sibling.kill(kill_cause=kill_cause)
        if self.live_tasks:
            self._resize()
        else:
            self.destroy_after(0)

    def end(self, termination: Termination) -> None:
        """End with a status of 0, as Mesos's executor does after its last task."""
        super().end(termination if termination.reason else replace(termination, wait_status=0))

    def _is_kept(self) -> bool:
        return super()._is_kept() or bool(self.children)


class GroupMember(CommandExecutor):
    """The nested container of one task of a group."""

    kind: ContainerKind = "nested"

    def __init__(self, group: DefaultExecutor, task: Task, container_id: str, user: str) -> None:
        self._group = group
        super().__init__(group.framework, task, container_id, user)

    def start_effect(self) -> StartProcess:
        return dataclasses.replace(super().start_effect(), task_id=self.task.id)

    def adopt(self, task: Task) -> None:
        super().adopt(task)
        self._group.hold(task)

    def release(self, task: Task) -> None:
        super().release(task)
        self._group.member_ended(task)

    def complete(self, task: Task) -> None:
        del self.tasks[task.id]
        self.note_change()
        self._group.complete(task)

    def _executor_id(self, task: Task) -> mesos.ExecutorID:
        return self._group.info.executor_id
