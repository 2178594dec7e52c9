"""What runs in an image, as whom, where and with which variables."""

import os
import stat

from runrig._agent import job_launch
from runrig._agent.isolators.images.pull import Runtime
from runrig._agent.isolators.interface import Launch, LaunchError
from runrig._agent.isolators.runtime.docker import parameter
from runrig._agent.users import Account

_OF_THE_HOST = ("PATH", "HOME", "USER", "LOGNAME")
_LARGEST_TABLE = 2**20


def settle(launch: Launch, runtime: Runtime, sandbox_directory: str) -> None:
    enclosure = launch.enclose()
    if words := _command(launch, runtime):
        launch.program, launch.arguments = words[0], words
    _set_variables(launch, runtime, sandbox_directory)
    if launch.job:
        job_launch.settle(launch, launch.job)
    usual_directory = "/" if launch.docker else sandbox_directory
    enclosure.working_directory = os.path.join("/", runtime.working_dir or usual_directory)
    enclosure.user = _user(launch, runtime)


def _command(launch: Launch, runtime: Runtime) -> tuple[str, ...] | None:
    """None if the image has no say. The two kinds of container differ as they do in Mesos."""
    command, entrypoint, default = launch.command, runtime.entrypoint or (), runtime.cmd or ()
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


def _set_variables(launch: Launch, runtime: Runtime, sandbox_directory: str) -> None:
    replaceable = set(_OF_THE_HOST) - {variable.name for variable in launch.variables}
    hosts = {name: launch.environment.pop(name, None) for name in replaceable}
    defaults = {"PATH": path} if (path := hosts.get("PATH")) else {}
    if launch.account:  # The image knows nothing of that user.
        defaults["HOME"] = sandbox_directory
    images = dict(entry.split("=", 1) for entry in runtime.env or () if "=" in entry[1:])
    launch.environment = defaults | images | launch.environment
    launch.environment["MESOS_SANDBOX"] = sandbox_directory
    for variable in launch.variables:
        if variable.sandbox_directory:
            launch.environment[variable.name] = f"{sandbox_directory}/{variable.value}"


def _user(launch: Launch, runtime: Runtime) -> Account | None:
    """Only a task that may be root can become another user; any other stays its own."""
    asked = parameter(launch, "user")
    if launch.account or os.geteuid() != 0:
        own = launch.account.uid if launch.account else 0
        if asked and asked.partition(":")[0] != str(own):
            raise LaunchError("The Docker parameter 'user' is only for tasks that run as root")
        return None
    name = asked or (None if launch.command.user else runtime.user)
    return _look_up(name, launch.enclose().layers) if name else None


def _look_up(text: str, layers: tuple[str, ...]) -> Account:
    user, _, group = text.partition(":")
    groups = _table(layers, "group")
    entry = next((row for row in _table(layers, "passwd") if user in (row[0], row[2])), None)
    uid, gid = (entry[2], entry[3]) if entry else (user, "0")
    gid = next((row[2] for row in groups if row[0] == group), group or gid)
    if not all(part.isdecimal() and int(part) < 2**31 for part in (uid, gid)):
        raise LaunchError(f"The image has no user or group {text[:100]!r}")
    others = [int(row[2]) for row in groups if entry and entry[0] in row[3].split(",")]
    return Account(int(uid), int(gid), [] if group else others)


def _table(layers: tuple[str, ...], name: str) -> list[list[str]]:
    """The rows of a file in /etc. A link is not followed, since it would lead into the host."""
    for layer in layers:
        if os.path.islink(f"{layer}/etc") or not os.path.lexists(path := f"{layer}/etc/{name}"):
            continue
        if not stat.S_ISREG(os.lstat(path).st_mode):
            break
        with open(path, errors="replace") as file:
            rows = [line.split(":") for line in file.read(_LARGEST_TABLE).splitlines()]
        return [row for row in rows if len(row) >= 4 and row[2].isdecimal()]
    return []
