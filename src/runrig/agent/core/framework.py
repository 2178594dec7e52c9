"""One framework's tasks and containers on this agent."""

from collections import deque

from runrig.agent.core.command import Command
from runrig.agent.core.container import Container
from runrig.agent.core.context import Context
from runrig.agent.core.executor import Executor
from runrig.agent.core.placement import placement_problem, volumes_in
from runrig.agent.core.statuses import Ending, lost_or
from runrig.agent.core.task import Task
from runrig.link import messages
from runrig.wire import mesos

Obstacle = tuple[mesos.TaskStatusReason, str]


class Framework:
    def __init__(self, context: Context, info: mesos.FrameworkInfo) -> None:
        assert info.id
        self.id = info.id.value
        self.info = info
        self.context = context
        self.shutting_down = False
        self.tasks: dict[str, Task] = {}
        self.executors: dict[str, Executor] = {}  # Those that are running.
        # A container is complete once it has exited and its last update is acknowledged.
        self.containers: dict[str, Container] = {}
        self.completed_containers: deque[Container] = deque(
            maxlen=context.settings.max_completed_executors
        )

    @property
    def idle(self) -> bool:
        return not (self.tasks or self.containers)

    def send(self, message: messages.ToMaster) -> None:
        if not self.shutting_down:
            self.context.send(message)

    def launch(self, launch: messages.Launch, obstacle: Obstacle | None) -> list[Container]:
        """Return the containers that this starts. With an obstacle, the tasks are dropped."""
        unstarted = set(launch.new_executors) - self.executors.keys()
        started = []
        for info in launch.tasks:
            if (task := self._admit(info, obstacle)) and (new := self._place(task, unstarted)):
                self.containers[new.id] = new
                started.append(new)
        for executor_id in sorted(unstarted):
            self.executor_exited(executor_id, None)
        return started

    def acknowledge(self, task_id: str, uuid: bytes) -> None:
        if task := self.tasks.get(task_id):
            task.updates.acknowledge(uuid)
            if task.updates.complete:
                self._complete(task)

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

    def shut_down_executor(self, executor_id: str) -> None:
        """A command task's executor has the task's id."""
        if executor := self.executors.get(executor_id):
            executor.shut_down()
        elif (task := self.tasks.get(executor_id)) and task.info.command:
            task.kill()

    def executor_exited(self, executor_id: str, wait_status: int | None) -> None:
        self.executors.pop(executor_id, None)
        if not self.shutting_down:
            self.context.tell(messages.ExecutorExited(self.id, executor_id, wait_status))

    def tidy_up(self, container: Container) -> None:
        """The container has exited."""
        if self.shutting_down:
            for task in list(container.tasks.values()):
                self._complete(task)
        self._retire_if_complete(container)

    def _admit(self, info: mesos.TaskInfo, obstacle: Obstacle | None) -> Task | None:
        if earlier := self.tasks.get(info.task_id.value):
            if not earlier.ended:
                # The master has only one task of this id, which ends when the earlier one does.
                message = "The task was launched again while it was still running"
                earlier.kill(ending=Ending("TASK_KILLED", "REASON_TASK_INVALID", message))
                return None
            self._complete(earlier)
        task = self.tasks[info.task_id.value] = Task(self, info)
        executor_volumes = volumes_in(info.executor.resources) if info.executor else ()
        if obstacle:
            self._drop(task, *obstacle)
        elif problem := placement_problem(task.volumes + executor_volumes):
            task.report("TASK_FAILED", "REASON_CONTAINER_LAUNCH_FAILED", problem)
        return None if task.ended else task

    def _place(self, task: Task, unstarted: set[str]) -> Container | None:
        if (info := task.info.executor) is None:
            return Command(self, task)
        executor_id = info.executor_id.value
        if executor_id in unstarted:
            unstarted.remove(executor_id)
            new = self.executors[executor_id] = Executor(self, info)
            new.add(task)
            return new
        executor = self.executors.get(executor_id)
        if executor and not executor.terminating:
            executor.add(task)
        else:
            message = f"Executor {executor_id!r} was ending as the task arrived; launch it again"
            self._drop(task, "REASON_EXECUTOR_TERMINATED", message)
        return None

    def _drop(self, task: Task, reason: mesos.TaskStatusReason, message: str) -> None:
        task.report(lost_or(self.info, "TASK_DROPPED"), reason, message)

    def _complete(self, task: Task) -> None:
        task.updates.discard()
        del self.tasks[task.id]
        if container := task.container:
            del container.tasks[task.id]
            container.completed_tasks.append(task.record())
            self._retire_if_complete(container)

    def _retire_if_complete(self, container: Container) -> None:
        if container.exited and not container.tasks and container.id in self.containers:
            del self.containers[container.id]
            self.completed_containers.append(container)
