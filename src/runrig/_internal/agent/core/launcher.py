"""Turning the master's launch into tasks, and giving each an executor of the right kind.

A task that cannot run is still admitted, and then dropped or failed, so that its status is
delivered and acknowledged like any other.
"""

from runrig._internal.agent.core.executors.command import CommandExecutor
from runrig._internal.agent.core.executors.custom import CustomExecutor
from runrig._internal.agent.core.executors.default import DefaultExecutor
from runrig._internal.agent.core.executors.job import JobExecutor
from runrig._internal.agent.core.framework import Framework, NamedExecutor, Task
from runrig._internal.agent.core.statuses import KillCause, lost_or
from runrig._internal.agent.core.volumes import placement_problem, volumes_in
from runrig._internal.net.link import messages
from runrig.wire import mesos

AnyLaunch = messages.LaunchTasks | messages.LaunchGroup
DropCause = tuple[mesos.TaskStatusReason, str]


def launch_tasks(framework: Framework, launch: AnyLaunch, drop_cause: DropCause | None) -> None:
    """Start the tasks of a launch or, given a `drop_cause`, drop them."""
    unstarted = unstarted_executors(framework, launch)
    if isinstance(launch, messages.LaunchGroup):
        if tasks := _admit_group(framework, launch.tasks, drop_cause):
            _assign(framework, tasks, launch.executor, unstarted)
    else:
        for info in launch.tasks:
            if task := _admit(framework, info, drop_cause, None):
                _assign(framework, [task], info.executor, unstarted)
    for executor_id in sorted(unstarted):  # The master counts their resources until it hears this.
        framework.executor_exited(executor_id, None)
    framework.leave_if_idle()


def unstarted_executors(framework: Framework, launch: AnyLaunch) -> set[str]:
    """Return the ids of the executors that a launch is to start."""
    if isinstance(launch, messages.LaunchTasks):
        new = set(launch.new_executors)
    else:
        new = {launch.executor.executor_id.value} if launch.is_new_executor else set()
    return new - framework.named_executors.keys()


def new_named_executor(
    framework: Framework, info: mesos.ExecutorInfo, container_id: str, user: str
) -> NamedExecutor:
    kind = DefaultExecutor if info.type == "DEFAULT" else CustomExecutor
    return kind(framework, info, container_id, user)


def new_command_executor(task: Task, container_id: str, user: str) -> CommandExecutor:
    kind = JobExecutor if task.info.job else CommandExecutor
    return kind(task.framework, task, container_id, user)


def _admit_group(
    framework: Framework, infos: tuple[mesos.TaskInfo, ...], drop_cause: DropCause | None
) -> list[Task]:
    """Return the tasks of a group, or none if any of them cannot start."""
    group = framework.context.new_uuid().hex
    tasks = [task for info in infos if (task := _admit(framework, info, drop_cause, group))]
    if len(tasks) == len(infos):
        return tasks
    for task in tasks:
        _drop(task, "REASON_TASK_GROUP_INVALID", "A task of its group cannot start")
    return []


def _admit(
    framework: Framework, info: mesos.TaskInfo, drop_cause: DropCause | None, group: str | None
) -> Task | None:
    """Record a task, and return it if it can start."""
    context = framework.context
    if earlier := framework.tasks.get(info.task_id.value):
        if not earlier.ended:
            # The master has only one task of this id, which ends when the earlier one does.
            message = "The task was launched again while it was still running"
            earlier.kill(kill_cause=KillCause("TASK_KILLED", "REASON_TASK_INVALID", message))
            return None
        framework.complete(earlier)
    task = Task(framework, info, context.new_uuid().hex, group)
    framework.tasks[task.id] = task
    task.save_launch()
    executor_volumes = volumes_in(info.executor.resources) if info.executor else ()
    if drop_cause:
        _drop(task, *drop_cause)
    elif info.job and (trouble := context.condition.outage or context.condition.problem):
        _drop(task, None, trouble)
    elif problem := placement_problem(task.volumes + executor_volumes):
        task.report("TASK_FAILED", "REASON_CONTAINER_LAUNCH_FAILED", problem)
    return None if task.ended else task


def _assign(
    framework: Framework, tasks: list[Task], info: mesos.ExecutorInfo | None, unstarted: set[str]
) -> None:
    """Give tasks to the executor that `info` names, or without one start a command executor."""
    if info is None:
        (task,) = tasks
        command = new_command_executor(task, *_id_and_user(framework, task.info.command))
        framework.add_executor(command)
        command.start()
        return
    executor_id = info.executor_id.value
    if executor_id in unstarted:
        unstarted.remove(executor_id)
        identity = _id_and_user(framework, info.command)
        framework.add_executor(new_named_executor(framework, info, *identity))
    executor = framework.named_executors.get(executor_id)
    if executor and not executor.terminating:
        executor.add(tasks)
        return
    message = f"Executor {executor_id!r} was ending as the task arrived; launch it again"
    for task in tasks:
        _drop(task, "REASON_EXECUTOR_TERMINATED", message)


def _id_and_user(framework: Framework, command: mesos.CommandInfo | None) -> tuple[str, str]:
    """Return an id for a new container, and the user that it runs as."""
    user = (command.user if command else None) or framework.info.user
    return str(framework.context.new_uuid()), user


def _drop(task: Task, reason: mesos.TaskStatusReason | None, message: str) -> None:
    task.report(lost_or(task.framework.info, "TASK_DROPPED"), reason, message)
