"""One framework's tasks and containers on this agent."""

from collections import deque
from collections.abc import Callable, Iterator

from runrig._internal.agent.core.checkpoints import Records
from runrig._internal.agent.core.container import Executor, NamedExecutor
from runrig._internal.agent.core.context import Context
from runrig._internal.agent.core.executors.command import CommandExecutor
from runrig._internal.agent.core.executors.custom import CustomExecutor
from runrig._internal.agent.core.executors.default import DefaultExecutor
from runrig._internal.agent.core.executors.job import JobExecutor
from runrig._internal.agent.core.statuses import KillCause, lost_or
from runrig._internal.agent.core.stored_state import FRAMEWORK
from runrig._internal.agent.core.task import Task
from runrig._internal.agent.core.volumes import placement_problem, volumes_in
from runrig._internal.net.link import messages
from runrig.wire import mesos

AnyLaunch = messages.Launch | messages.LaunchGroup
DropCause = tuple[mesos.TaskStatusReason, str]


class Framework:
    def __init__(
        self, context: Context, info: mesos.FrameworkInfo, on_idle: Callable[["Framework"], None]
    ) -> None:
        assert info.id
        self.id = info.id.value
        self.info = info
        self.context = context
        self.durable = bool(info.checkpoint)
        self.shutting_down = False
        self.tasks: dict[str, Task] = {}
        self.executors: dict[str, NamedExecutor] = {}  # Those that are running.
        # A container is complete once it has exited and its last update is acknowledged.
        self.containers: dict[str, Executor] = {}
        self.completed_containers: deque[Executor] = deque(
            maxlen=context.settings.max_completed_executors
        )
        self._on_idle = on_idle

    @property
    def idle(self) -> bool:
        return not (self.tasks or self.containers)

    def records(self) -> Records:
        return {} if self.idle else {FRAMEWORK + self.id: self.info}

    def update(self, info: mesos.FrameworkInfo) -> None:
        self.info = info
        self._note_change()

    def send(self, message: messages.ToMaster) -> None:
        if not self.shutting_down:
            self.context.send(message)

    def launch(self, launch: AnyLaunch, obstacle: DropCause | None) -> None:
        """With an obstacle, the tasks are dropped."""
        unstarted = self.unstarted_executors(launch)
        if isinstance(launch, messages.LaunchGroup):
            if tasks := self._admit_group(launch.tasks, obstacle):
                self._place(tasks, launch.executor, unstarted)
        else:
            for info in launch.tasks:
                if task := self._admit(info, obstacle, None):
                    self._place([task], info.executor, unstarted)
        for executor_id in sorted(unstarted):
            self.executor_exited(executor_id, None)
        self.leave_if_idle()

    def unstarted_executors(self, launch: AnyLaunch) -> set[str]:
        if isinstance(launch, messages.Launch):
            return set(launch.new_executors) - self.executors.keys()
        named = {launch.executor.executor_id.value} if launch.is_new_executor else set()
        return named - self.executors.keys()

    def new_executor(self, info: mesos.ExecutorInfo, container_id: str, user: str) -> NamedExecutor:
        return (DefaultExecutor if info.type == "DEFAULT" else CustomExecutor)(
            self, info, container_id, user
        )

    def new_command(self, task: Task, container_id: str, user: str) -> CommandExecutor:
        return (JobExecutor if task.info.job else CommandExecutor)(self, task, container_id, user)

    def known_containers(self) -> Iterator[Executor]:
        yield from (task.container for task in self.tasks.values() if task.container)
        yield from (*self.containers.values(), *self.completed_containers)

    def keep(self, container: Executor) -> None:
        self.containers[container.id] = container
        if isinstance(container, NamedExecutor) and not container.exited:
            self.executors[container.info.executor_id.value] = container

    def acknowledge(self, task_id: str, uuid: bytes, resume: bool) -> None:
        if task := self.tasks.get(task_id):
            oldest = task.updates.oldest
            task.acknowledge(uuid)
            if isinstance(task.container, JobExecutor) and oldest and oldest.uuid == uuid:
                task.container.on_acknowledged(oldest, resume)
            if task.updates.complete:
                self._complete(task)
                self.leave_if_idle()

    def repeat_updates(self) -> None:
        for task in self.tasks.values():
            task.updates.repeat()

    def shut_down(self) -> None:
        self.shutting_down = True
        for container in list(self.containers.values()):
            if not container.exited:
                container.shut_down()
        for task in [task for task in self.tasks.values() if task.ended]:
            self._complete(task)
        self.leave_if_idle()

    def shut_down_executor(self, executor_id: str) -> None:
        """A command task's executor has the task's id."""
        if executor := self.executors.get(executor_id):
            executor.shut_down()
        elif (task := self.tasks.get(executor_id)) and not task.info.executor:
            task.kill()

    def executor_exited(self, executor_id: str, wait_status: int | None) -> None:
        self.executors.pop(executor_id, None)
        if not self.shutting_down:
            self.context.tell(messages.ExecutorExited(self.id, executor_id, wait_status))

    def container_ended(self, container: Executor) -> None:
        if isinstance(container, NamedExecutor) and container.termination:
            self.executor_exited(
                container.info.executor_id.value, container.termination.wait_status
            )
        if self.shutting_down:
            for task in [task for task in container.tasks.values() if task.ended]:
                self._complete(task)
        self.retire_if_complete(container)
        self.leave_if_idle()

    def retire_if_complete(self, container: Executor) -> None:
        if container.exited and not container.tasks and container.id in self.containers:
            del self.containers[container.id]
            self.completed_containers.append(container)

    def _admit_group(
        self, infos: tuple[mesos.TaskInfo, ...], obstacle: DropCause | None
    ) -> list[Task]:
        group = self.context.new_uuid().hex
        tasks = [task for info in infos if (task := self._admit(info, obstacle, group))]
        if len(tasks) == len(infos):
            return tasks
        for task in tasks:
            self._drop(task, "REASON_TASK_GROUP_INVALID", "A task of its group cannot start")
        return []

    def _admit(
        self, info: mesos.TaskInfo, obstacle: DropCause | None, group: str | None
    ) -> Task | None:
        if earlier := self.tasks.get(info.task_id.value):
            if not earlier.ended:
                # The master has only one task of this id, which ends when the earlier one does.
                message = "The task was launched again while it was still running"
                earlier.kill(kill_cause=KillCause("TASK_KILLED", "REASON_TASK_INVALID", message))
                return None
            self._complete(earlier)
        task = self.tasks[info.task_id.value] = Task(self, info, self.context.new_uuid().hex, group)
        task.save_launch()
        executor_volumes = volumes_in(info.executor.resources) if info.executor else ()
        condition = self.context.condition
        if obstacle:
            self._drop(task, *obstacle)
        elif info.job and (trouble := condition.outage or condition.problem):
            self._drop(task, None, trouble)
        elif problem := placement_problem(task.volumes + executor_volumes):
            task.report("TASK_FAILED", "REASON_CONTAINER_LAUNCH_FAILED", problem)
        return None if task.ended else task

    def _place(
        self, tasks: list[Task], info: mesos.ExecutorInfo | None, unstarted: set[str]
    ) -> None:
        if info is None:
            (task,) = tasks
            command = self.new_command(task, *self._identity_for(task.info.command))
            self.keep(command)
            command.start()
            return
        executor_id = info.executor_id.value
        if executor_id in unstarted:
            unstarted.remove(executor_id)
            self.keep(self.new_executor(info, *self._identity_for(info.command)))
        executor = self.executors.get(executor_id)
        if executor and not executor.terminating:
            executor.add(tasks)
            return
        message = f"Executor {executor_id!r} was ending as the task arrived; launch it again"
        for task in tasks:
            self._drop(task, "REASON_EXECUTOR_TERMINATED", message)

    def _identity_for(self, command: mesos.CommandInfo | None) -> tuple[str, str]:
        """A new container's id, and its user."""
        return str(self.context.new_uuid()), (command.user if command else None) or self.info.user

    def _drop(self, task: Task, reason: mesos.TaskStatusReason | None, message: str) -> None:
        task.report(lost_or(self.info, "TASK_DROPPED"), reason, message)

    def _complete(self, task: Task) -> None:
        task.discard()
        del self.tasks[task.id]
        if task.container:
            task.container.complete(task)

    def leave_if_idle(self) -> None:
        if self.idle:
            self._note_change()
            self._on_idle(self)

    def _note_change(self) -> None:
        if self.durable:
            self.context.checkpoints.note_change(self)
