"""From the core's order to a sandbox, to what the isolators are given, and to the supervisor's."""

import os

from runrig._internal.agent.config import AgentConfig
from runrig._internal.agent.containerizer.supervisor_link import Message
from runrig._internal.agent.core.effects import StartProcess
from runrig._internal.agent.core.volumes import mount_of
from runrig._internal.agent.host.users import Account, login_variables
from runrig._internal.agent.isolators import job_launch
from runrig._internal.agent.isolators.interface import Launch, Mount
from runrig._internal.agent.storage.sandboxes import Sandboxes, record_owner
from runrig._internal.agent.storage.volumes import VolumeStorage
from runrig._internal.resources import ResourceKind

_LARGEST_WINDOW = 2**16 - 1
_USUAL_WINDOW = (24, 80)


def window_of(rows: int, columns: int) -> tuple[int, int]:
    return min(rows, _LARGEST_WINDOW), min(columns, _LARGEST_WINDOW)


class Launches:
    def __init__(self, config: AgentConfig, sandboxes: Sandboxes, storage: VolumeStorage) -> None:
        self._config, self._sandboxes, self._storage = config, sandboxes, storage

    def make_sandbox(
        self, start: StartProcess, account: Account | None, parent: Launch | None
    ) -> None:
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

    def describe(
        self, start: StartProcess, account: Account | None, parent: Launch | None
    ) -> Launch:
        command, value = start.command, start.command.value or ""
        is_shell = command.shell is not False
        launch = Launch(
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
            terminal=bool(start.container and start.container.tty_info),
            program="/bin/sh" if is_shell else value,
            arguments=("sh", "-c", value) if is_shell else command.arguments or (value,),
            environment=login_variables(account) | start.environment | self._credentials(start),
        )
        if start.job:
            job_launch.settle(launch, start.job)
        return launch

    def _mount(self, volume: ResourceKind) -> Mount:
        place = mount_of(volume)
        return Mount(str(self._storage.directory(volume)), place.container_path, place.mode == "RO")

    def _credentials(self, start: StartProcess) -> dict[str, str]:
        if start.executor is None:
            return {}
        return self._config.executor_environment(*start.executor, start.container_id)


def order_for(start: StartProcess, launch: Launch) -> Message:
    """For the supervisor, once the isolators have amended the launch."""
    terminal = start.container.tty_info if start.container else None
    size = terminal.window_size if terminal else None
    window = window_of(size.rows, size.columns) if size else _USUAL_WINDOW
    return {
        "id": launch.id,
        "durable": start.durable,
        "directory": launch.sandbox,
        "working_directory": launch.command.working_directory,
        "account": tuple(launch.account) if launch.account else None,
        "program": launch.program,
        "arguments": launch.arguments,
        "environment": _address_variable(start, launch) | launch.environment,
        "setup": launch.setup,
        "terminal": window if terminal else None,
        "stdin": start.streams == "session" or bool(start.job and start.job.stdin),
        "quiet": start.streams == "none",
        "job": job_launch.order_for(launch, start.job) if start.job else None,
    }


def _address_variable(start: StartProcess, launch: Launch) -> dict[str, str]:
    """The DEFAULT executor tells its tasks their address."""
    if not (start.task_id and launch.parent):
        return {}
    networks = launch.networks or launch.parent.networks
    own = (address.ip_address for network in networks for address in network.ip_addresses)
    return {"MESOS_CONTAINER_IP": next(filter(None, own), start.environment["LIBPROCESS_IP"])}
