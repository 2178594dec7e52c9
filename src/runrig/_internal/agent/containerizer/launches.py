"""The one record of a container's launch, how it is made, and the order that comes of it.

The core's `StartProcess` is used up in making a `LaunchRecord`. The isolators amend that, and
`start_order` turns it into the supervisor's `StartContainer`. Neither message is kept.
"""

import asyncio
import enum
import os
from dataclasses import dataclass, field
from typing import Literal

from runrig._internal.agent.config import AgentConfig
from runrig._internal.agent.core import events
from runrig._internal.agent.core.effects import StartProcess
from runrig._internal.agent.core.volumes import mount_of
from runrig._internal.agent.host.users import Account, login_variables
from runrig._internal.agent.isolators import job_launch
from runrig._internal.agent.isolators.interface import Launch, VolumeMount
from runrig._internal.agent.storage.sandboxes import Sandboxes, record_owner
from runrig._internal.agent.storage.volumes import VolumeStorage
from runrig._internal.agent.task_cluster import TaskCluster
from runrig._internal.auth import task_variables
from runrig._internal.resources import ResourceKind
from runrig._internal.supervisor import messages
from runrig.wire import mesos

_LARGEST_WINDOW = 2**16 - 1
_USUAL_WINDOW = (24, 80)


class LaunchStage(enum.Enum):
    """How far a launch has come. Stages may be skipped, but their order is this."""

    WAITING = enum.auto()  # For its parent to start.
    PREPARING = enum.auto()  # With the isolators.
    STARTING = enum.auto()  # With the supervisor.
    RUNNING = enum.auto()
    ENDING = enum.auto()  # Its processes have gone, and it waits for its children.
    DESTROYING = enum.auto()  # With the isolators again.


@dataclass(slots=True, kw_only=True, eq=False)
class LaunchRecord(Launch):
    """All that the containerizer knows of a container. The isolators see only the base class."""

    parent: "LaunchRecord | None" = None
    durable: bool = False
    streams: Literal["files", "session", "none"] = "files"  # As in `StartProcess`.
    default_ip: str | None = None  # For a task of a group, if that has no address of its own.
    stage: LaunchStage = LaunchStage.WAITING
    children: "dict[str, LaunchRecord]" = field(default_factory=dict)
    # The last of these orders, to be repeated to a new supervisor.
    stop_order: messages.TerminateContainer | messages.KillContainer | None = None
    input_waiters: list[asyncio.Future[None]] = field(default_factory=list)
    end: events.ProcessEnded | events.ProcessNotStarted | None = None

    @property
    def is_supervised(self) -> bool:
        """Whether a supervisor has its process, and is still to report the end."""
        return self.kind != "group" and self.stage in (LaunchStage.STARTING, LaunchStage.RUNNING)


class LaunchBuilder:
    """Makes a container's sandbox and its record from what the core has asked for."""

    def __init__(
        self,
        config: AgentConfig,
        sandboxes: Sandboxes,
        storage: VolumeStorage,
        cluster: TaskCluster,
    ) -> None:
        self._config, self._sandboxes, self._storage = config, sandboxes, storage
        self._cluster = cluster

    def make_sandbox(
        self, start: StartProcess, account: Account | None, parent: Launch | None
    ) -> None:
        """Make the sandbox, link the volumes, and make the directories that variables name."""
        sandboxes, directory = self._sandboxes, start.sandbox.directory
        if parent is None:
            sandboxes.create(directory, account)
            if not self._config.switch_user:
                record_owner(directory, start.sandbox.user)
        elif directory != parent.sandbox:
            sandboxes.create_nested(
                parent.sandbox, os.path.basename(directory), account, start.task_id
            )
        sandboxes.link(directory, start.volumes, start.sandbox.user, account)
        for variable in start.command.environment.variables if start.command.environment else ():
            if variable.sandbox_directory and variable.value:
                sandboxes.make_directory(directory, variable.value, account)

    def make_record(
        self, start: StartProcess, account: Account | None, parent: LaunchRecord | None
    ) -> LaunchRecord:
        """Return a container's record, as the first isolator is to get it."""
        command, value = start.command, start.command.value or ""
        is_shell = command.shell is not False
        defaults = login_variables(account)
        if task_variables.TOKEN in start.environment:  # It is a job's task.
            defaults = defaults | self._cluster.variables()
        launch = LaunchRecord(
            id=start.container_id,
            kind=start.kind,
            sandbox=start.sandbox.directory,
            account=account,
            parent=parent,
            command=command,
            container=start.container,
            resources=start.resources,
            limits=start.limits,
            volumes=tuple(map(self._mount, start.volumes)),
            job=start.job,
            exec_streams=start.exec_streams,
            terminal=bool(start.container and start.container.tty_info),
            program="/bin/sh" if is_shell else value,
            arguments=("sh", "-c", value) if is_shell else command.arguments or (value,),
            environment=defaults | start.environment | self._credentials(start),
            durable=start.durable,
            streams=start.streams,
            default_ip=start.environment["LIBPROCESS_IP"] if start.task_id else None,
        )
        if start.job:
            job_launch.settle(launch, start.job)
        elif parent and start.exec_streams:
            launch.environment = parent.environment | start.environment
        return launch

    def _mount(self, volume: ResourceKind) -> VolumeMount:
        place = mount_of(volume)
        return VolumeMount(
            str(self._storage.directory(volume)), place.container_path, place.mode == "RO"
        )

    def _credentials(self, start: StartProcess) -> dict[str, str]:
        """Return the variables with which a custom executor authenticates itself."""
        if start.executor is None:
            return {}
        return self._config.executor_environment(*start.executor, start.container_id)


def window_of(rows: int, columns: int) -> messages.Window:
    """Return the nearest size that a terminal can have."""
    return min(rows, _LARGEST_WINDOW), min(columns, _LARGEST_WINDOW)


def start_order(launch: LaunchRecord) -> messages.StartContainer:
    """Return the order for the supervisor, once the isolators have amended the launch."""
    account = launch.account
    order = messages.StartContainer(
        id=launch.id,
        sandbox=launch.sandbox,
        program=launch.program,
        arguments=launch.arguments,
        environment=_address_variable(launch) | launch.environment,
        setup=launch.setup,
        account=(account.uid, account.gid, account.groups) if account else None,
        working_directory=launch.command.working_directory,
        durable=launch.durable,
        terminal=_window(launch) if launch.terminal else None,
        has_stdin=launch.streams == "session" or bool(launch.job and launch.job.stdin),
        discards_output=launch.streams == "none",
    )
    if job := launch.job:
        order.job = _job_settings(launch, job, order.account)
        order.stack_limits = job_launch.stack_limits(job)
        if job.script is not None:
            order.script = job_launch.script_name(launch), job.script
    elif launch.exec_streams and launch.parent and (job := launch.parent.job):
        order.exec = messages.ExecSettings(launch.exec_streams, job_launch.umask_of(job))
        order.stack_limits = job_launch.stack_limits(job)
    return order


def _job_settings(
    launch: Launch, job: mesos.JobInfo, account: messages.Account | None
) -> messages.JobTaskSettings:
    logs = {"stdout": job.stdout_path}
    has_one_log = launch.terminal or (job.stdout_path and job.stderr_path == job.stdout_path)
    if not has_one_log:
        logs["stderr"] = job.stderr_path
    return messages.JobTaskSettings(
        directory=launch.sandbox,
        account=account,
        umask=job_launch.umask_of(job),
        logs=logs,
        results=job.results_path,
        key=job.key,
        is_pausable=bool(job.pausable),
        has_input=bool(job.stdin) and not launch.terminal,
        is_enclosed=launch.setup.runc is not None,
    )


def _window(launch: Launch) -> messages.Window:
    terminal = launch.container.tty_info if launch.container else None
    size = terminal.window_size if terminal else None
    return window_of(size.rows, size.columns) if size else _USUAL_WINDOW


def _address_variable(launch: LaunchRecord) -> dict[str, str]:
    """Return the variable in which Mesos's DEFAULT executor tells a task its address."""
    if launch.default_ip is None or launch.parent is None:
        return {}
    networks = launch.networks or launch.parent.networks
    own = (address.ip_address for network in networks for address in network.ip_addresses)
    return {"MESOS_CONTAINER_IP": next(filter(None, own), launch.default_ip)}
