"""A tree of processes in a sandbox: one command task, or an executor with its tasks."""

from __future__ import annotations

import abc
import os
import signal
from collections import deque
from typing import TYPE_CHECKING

from msgspec.structs import replace

from runrig.agent.core.effects import Sandbox, SignalProcess, StartProcess, UnlinkVolumes
from runrig.agent.core.grace import capped_policy, seconds
from runrig.agent.core.placement import volumes_in
from runrig.agent.core.statuses import preempted
from runrig.agent.core.task import Task
from runrig.flags.units import duration_text
from runrig.resources import Kind
from runrig.wire import mesos

if TYPE_CHECKING:
    from runrig.agent.core.framework import Framework

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
MAX_COMPLETED_TASKS = 200

# Libraries refuse to start without these when their framework asks for checkpointing.
_RECOVERY_VARIABLES = {
    "MESOS_RECOVERY_TIMEOUT": "15mins",
    "MESOS_SUBSCRIPTION_BACKOFF_MAX": "2secs",
}


def describe_end(wait_status: int | None) -> str:
    """In Mesos's words, which clients parse."""
    if wait_status is None:
        return "was ended because the agent's supervisor was killed; its exit status is lost"
    if os.WIFEXITED(wait_status):
        return f"exited with status {os.WEXITSTATUS(wait_status)}"
    number = os.WTERMSIG(wait_status)
    core = " (core dumped)" if os.WCOREDUMP(wait_status) else ""
    return f"terminated with signal {signal.strsignal(number) or number}{core}"


class Container(abc.ABC):
    def __init__(self, framework: Framework, info: mesos.ExecutorInfo) -> None:
        assert info.command
        context = self.context = framework.context
        self.framework = framework
        self.info = info
        self.id = str(context.new_uuid())
        self.sandbox = Sandbox(
            f"{context.settings.work_dir}/slaves/{context.agent_id}/frameworks/{framework.id}"
            f"/executors/{info.executor_id.value}/runs/{self.id}",
            info.command.user or framework.info.user,
        )
        self.pid: int | None = None
        self.exited = False
        self.tasks: dict[str, Task] = {}
        self.completed_tasks: deque[mesos.Task] = deque(maxlen=MAX_COMPLETED_TASKS)
        self._own_volumes = volumes_in(info.resources)

    @property
    @abc.abstractmethod
    def terminating(self) -> bool: ...

    @abc.abstractmethod
    def kill(self, task: Task, policy: mesos.KillPolicy | None) -> None: ...

    @abc.abstractmethod
    def shut_down(self, longest_grace: float | None = None) -> None: ...

    @abc.abstractmethod
    def _report_end(self, wait_status: int | None) -> None: ...

    @property
    def live_tasks(self) -> list[Task]:
        return [task for task in self.tasks.values() if not task.ended]

    @property
    def volumes(self) -> tuple[Kind, ...]:
        """Those that are in use."""
        if self.exited:
            return ()
        return (*self._own_volumes, *(kind for task in self.live_tasks for kind in task.volumes))

    @property
    def shutdown_grace(self) -> float:
        own = self.info.shutdown_grace_period
        return seconds(own) if own else self.context.settings.executor_shutdown_grace_period

    def preempt(self, task: Task, message: str, longest_grace: float) -> None:
        task.kill(capped_policy(task, longest_grace), preempted(message))

    def on_started(self, pid: int) -> None:
        self.pid = pid

    def on_not_started(self, cause: str) -> None:
        self.context.counts["launch_errors"] += 1
        for task in self.live_tasks:
            task.report("TASK_FAILED", "REASON_CONTAINER_LAUNCH_FAILED", cause)
        self.on_ended(None)

    def on_ended(self, wait_status: int | None) -> None:
        self.exited = True
        self.context.counts["executors_terminated"] += 1
        if self._own_volumes:
            self.context.emit(UnlinkVolumes(self.sandbox, ()))
        self._report_end(wait_status)

    def release(self, task: Task) -> None:
        """The task has ended."""
        if task.volumes:
            self.context.emit(UnlinkVolumes(self.sandbox, self.volumes))

    def status_with(self, given: mesos.ContainerStatus | None) -> mesos.ContainerStatus:
        """What the agent knows, added to what an executor said."""
        address = mesos.NetworkInfo.IPAddress("IPv4", self.context.settings.ip)
        given = given or mesos.ContainerStatus()
        return replace(
            given,
            container_id=mesos.ContainerID(self.id),
            network_infos=given.network_infos or (mesos.NetworkInfo((address,)),),
            executor_pid=self.pid,
        )

    def _adopt(self, task: Task) -> None:
        task.container = self
        self.tasks[task.id] = task

    def _start(self, extra_variables: dict[str, str]) -> None:
        command = self.info.command
        assert command
        program, value = "/bin/sh", command.value or ""
        if command.shell is False:
            program, arguments = value, command.arguments or (value,)
        else:
            arguments = ("sh", "-c", value)
        given = command.environment.variables if command.environment else ()
        environment = {
            "PATH": DEFAULT_PATH,
            "LIBPROCESS_IP": self.context.settings.ip,
            **self.context.settings.environment,
            **{variable.name: variable.value or "" for variable in given},
            **self._identity(),
            **extra_variables,
        }
        self.context.emit(
            StartProcess(self.id, self.sandbox, self.volumes, program, arguments, environment)
        )

    def _identity(self) -> dict[str, str]:
        context, checkpoint = self.context, self.framework.info.checkpoint
        return {
            "MESOS_AGENT_ENDPOINT": context.settings.endpoint,
            "MESOS_SLAVE_PID": f"slave(1)@{context.settings.endpoint}",
            "MESOS_SLAVE_ID": context.agent_id,
            "MESOS_FRAMEWORK_ID": self.framework.id,
            "MESOS_EXECUTOR_ID": self.info.executor_id.value,
            "MESOS_DIRECTORY": self.sandbox.directory,
            "MESOS_SANDBOX": self.sandbox.directory,
            "MESOS_EXECUTOR_SHUTDOWN_GRACE_PERIOD": duration_text(self.shutdown_grace),
            "MESOS_CHECKPOINT": "1" if checkpoint else "0",
            **(_RECOVERY_VARIABLES if checkpoint else {}),
        }

    def _destroy(self) -> None:
        self.context.emit(SignalProcess(self.id, force=True))
