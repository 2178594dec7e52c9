"""Applying an image's configuration: what runs, as whom, where and with which variables."""

import asyncio
import os

from runrig._internal.agent.host.users import Account, login_variables
from runrig._internal.agent.isolators import job_launch
from runrig._internal.agent.isolators.images import overlay, users
from runrig._internal.agent.isolators.images.pull import ImageConfig
from runrig._internal.agent.isolators.interface import Launch, LaunchError
from runrig._internal.agent.isolators.runtime.docker import parameter

_HOST_VARIABLES = ("PATH", "HOME", "USER", "LOGNAME")
_ROOT = Account(0, 0, [])


def apply_image_config(launch: Launch, config: ImageConfig, sandbox_directory: str) -> None:
    """Set a launch's command, variables, working directory and user from its image."""
    runc = launch.require_runc()
    if words := _command(launch, config):
        launch.program, launch.arguments = words[0], words
    _set_variables(launch, config, sandbox_directory)
    if launch.job:
        job_launch.settle(launch, launch.job)
    usual_directory = "/" if launch.docker else sandbox_directory
    runc.working_directory = os.path.join("/", config.working_dir or usual_directory)
    runc.user = _user(launch, config)


async def set_up_job_user(launch: Launch) -> None:
    """Give a job's task a user that the image knows, and a directory that it can write to.

    Call it after `apply_image_config`.
    """
    runc, sandbox = launch.require_runc(), launch.inner_sandbox
    account = launch.account or _ROOT
    name = login_variables(launch.account).get("USER", "user") if launch.account else "root"
    if not any(variable.name == "USER" for variable in launch.variables):
        launch.environment["USER"] = name
    home = launch.environment.get("HOME", sandbox)
    home = sandbox if {":", "\n"} & {*home} else home
    runc.user_tables = await asyncio.to_thread(users.tables_with, name, account, home, runc.layers)
    runc.owns_directory = True
    volumes = launch.container.volumes if launch.container else ()
    places = [each.container_path for each in volumes] + [each.target for each in launch.volumes]
    has_relative_place = not all(place.startswith("/") for place in places)
    if has_relative_place or not _can_enter(runc.working_directory or "/", launch):
        runc.working_directory = sandbox


def _can_enter(directory: str, launch: Launch) -> bool:
    """Whether the launch's user may enter and list a directory.

    A missing end of it will be made.
    """
    if not (account := launch.account):
        return True
    nodes, exists = overlay.resolve(launch.require_runc().layers, directory)

    def rights(status: os.stat_result) -> int:
        is_member = status.st_gid in (account.gid, *account.groups)
        return status.st_mode >> (6 if status.st_uid == account.uid else 3 if is_member else 0)

    may_list = not exists or rights(nodes[-1].status) & os.R_OK
    return bool(may_list) and all(rights(node.status) & os.X_OK for node in nodes)


def _command(launch: Launch, config: ImageConfig) -> tuple[str, ...] | None:
    """Return the command line, or None if the image has no say in it.

    DOCKER and MESOS containers differ as they do in Mesos.
    """
    command, entrypoint, default = launch.command, config.entrypoint or (), config.cmd or ()
    if command.shell is not False or (command.value and not launch.docker):
        return None
    if (override := parameter(launch, "entrypoint")) is not None:
        entrypoint, default = (override,) if override else (), ()
    given = (command.value, *command.arguments) if command.value else command.arguments
    if not (launch.docker or entrypoint):
        entrypoint, default = default[:1], default[1:]
    if not (words := (*entrypoint, *(given or default))):
        raise LaunchError("The image has no entrypoint or command, so the task must give one")
    return words


def _set_variables(launch: Launch, config: ImageConfig, sandbox_directory: str) -> None:
    """Put the image's variables beneath the task's own, in place of the host's."""
    replaceable = set(_HOST_VARIABLES) - {variable.name for variable in launch.variables}
    hosts = {name: launch.environment.pop(name, None) for name in replaceable}
    defaults = {"PATH": path} if (path := hosts.get("PATH")) else {}
    if launch.account:  # The image knows nothing of that user.
        defaults["HOME"] = sandbox_directory
    images = dict(entry.split("=", 1) for entry in config.env or () if "=" in entry[1:])
    launch.environment = defaults | images | launch.environment
    launch.environment["MESOS_SANDBOX"] = sandbox_directory
    for variable in launch.variables:
        if variable.sandbox_directory:
            launch.environment[variable.name] = f"{sandbox_directory}/{variable.value}"


def _user(launch: Launch, config: ImageConfig) -> Account | None:
    """Return the user that the image or Docker's parameter names, if the task is to become it.

    Only a task that may be root can become another user. Any other stays its own.
    """
    asked = parameter(launch, "user")
    if launch.account or os.geteuid() != 0:
        own = launch.account.uid if launch.account else 0
        if asked and asked.partition(":")[0] != str(own):
            raise LaunchError("The Docker parameter 'user' is only for tasks that run as root")
        return None
    name = asked or (None if launch.command.user else config.user)
    return users.look_up(name, launch.require_runc().layers) if name else None
