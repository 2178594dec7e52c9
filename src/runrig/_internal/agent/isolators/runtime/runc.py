"""Turns a launch that has `RuncOptions` into a run of runc, and clears up after it.

This only writes the bundle, in the container's workspace, and adds runc's command line to the
launch. The supervisor mounts the file system and runs it. A session or a check of a running
container uses `runc exec` instead.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from runrig._internal.agent.host import programs
from runrig._internal.agent.isolators.features import Features, missing_requirement
from runrig._internal.agent.isolators.interface import (
    Isolator,
    Launch,
    LaunchError,
    OnLimitation,
    Waiting,
)
from runrig._internal.agent.isolators.runc_options import RuncOptions
from runrig._internal.agent.isolators.runtime import oci_spec
from runrig._internal.agent.isolators.workspaces import Workspaces
from runrig._internal.base.logs import Logger
from runrig._internal.base.text_files import read_kernel_text
from runrig._internal.supervisor.linux import markers
from runrig._internal.supervisor.messages import RootFileSystem, RuncCommand

_log = Logger(__name__)


class RuncIsolator(Isolator):
    """Has runc run a launch. It comes after all isolators that add to `RuncOptions`."""

    def __init__(
        self, features: Features, workspaces: Workspaces, cgroup_path: Callable[[Launch, str], str]
    ) -> None:
        """`cgroup_path` says where runc is to make a container's cgroup of a given name."""
        self._workspaces = workspaces
        self._cgroup_path = cgroup_path
        self._all_devices = "cgroups/devices" not in features.named

    async def recover(self, running: Mapping[str, Launch], report: OnLimitation) -> None:
        for workspace in self._workspaces.abandoned(running):
            if (workspace / "state").exists():
                await _delete(workspace)

    def prepare(self, launch: Launch) -> None:
        host = launch
        while host.kind == "inside" and host.parent:
            host = host.parent
        if host is not launch and (config := self._workspaces.find(host, "config.json")):
            self._prepare_inside(launch, host, config)
        elif launch.runc and launch.kind != "group":
            if problem := missing_requirement("filesystem/linux"):
                message = f"This agent cannot set the container apart: {problem}"
                raise LaunchError(message, machine_fault=True)
            self._prepare_container(launch, launch.runc)

    def destroy(self, launch: Launch) -> Waiting:
        state = self._workspaces.find(launch, "state")
        return _delete(state.parent) if state else None

    def _prepare_container(self, launch: Launch, runc: RuncOptions) -> None:
        """Write the bundle, and tell the supervisor what to mount before it runs runc."""
        workspace, rootless = self._workspaces.of(launch), os.geteuid() != 0
        asked = launch.command.working_directory or runc.working_directory or "."
        runc.working_directory = os.path.normpath(os.path.join(launch.inner_sandbox, asked))
        # Outer ones first, or they would cover the inner.
        binds = sorted(runc.binds, key=lambda bind: bind.target.count("/"))
        for bind in binds:
            if bind.is_left_to_runc and launch.account and bind.target != "/dev/shm":
                raise LaunchError(f"A volume at {bind.target!r} is only for tasks that run as root")
        cgroup = None if rootless else self._cgroup_path(launch, _name(workspace))
        document = oci_spec.container(launch, binds, workspace, cgroup, self._all_devices)
        (workspace / "config.json").write_text(json.dumps(document))
        options = ["run", "--keep", f"--bundle={workspace}"]
        command = launch.setup.runc = _command(launch, workspace, workspace, options)
        command.init = shutil.which("sleep") if oci_spec.has_init(runc) else None
        owner = runc.user or launch.account
        command.file_system = RootFileSystem(
            layers=runc.layers,
            binds=binds,
            working_directory=runc.working_directory,
            owns_directory=runc.owns_directory,
            user_tables=runc.user_tables,
            owner=(owner.uid, owner.gid) if owner else (0, 0),
            rootless=rootless,
        )

    def _prepare_inside(self, launch: Launch, host: Launch, config: Path) -> None:
        """Prepare `runc exec`, with the process settings of the running container `host`."""
        if not (pid_file := self._workspaces.find(host, "pid")):
            raise LaunchError("The parent container has not started")
        workspace, process = self._workspaces.of(launch), json.loads(config.read_bytes())["process"]
        own = {variable.name: launch.environment[variable.name] for variable in launch.variables}
        if launch.exec_streams:  # By this its processes are told from the task's.
            own[markers.VARIABLE] = launch.environment[markers.VARIABLE]
        launch.environment = dict(entry.split("=", 1) for entry in process["env"]) | own
        process |= oci_spec.command_of(launch)
        if directory := (launch.command.working_directory or "").removeprefix(f"{host.sandbox}/"):
            process["cwd"] = os.path.join(launch.environment["MESOS_SANDBOX"], directory)
        if launch.account != host.account:
            process["user"] = oci_spec.user_of(launch.account, [])
            process["capabilities"] = {"bounding": process["capabilities"]["bounding"]}
            process["noNewPrivileges"] |= launch.account is not None
        (workspace / "process.json").write_text(json.dumps(process))
        options = ["exec", f"--process={workspace}/process.json"]
        command = launch.setup.runc = _command(launch, workspace, config.parent, options)
        inside = f"/proc/{int(read_kernel_text(pid_file))}"
        command.user_namespace = f"{inside}/ns/user"
        if launch.exec_streams:
            command.checked_in = f"{inside}/root", process["cwd"]


def _name(workspace: Path) -> str:
    """Return runc's name for a container. It is unique on the machine, since it names cgroups."""
    return f"runc-{hashlib.sha256(os.fsencode(workspace)).hexdigest()[:16]}"


def _runc(workspace: Path) -> list[str]:
    rootless = "true" if os.geteuid() else "false"
    return [shutil.which("runc") or "runc", f"--root={workspace}/state", f"--rootless={rootless}"]


def _command(launch: Launch, workspace: Path, container: Path, options: list[str]) -> RuncCommand:
    """Return the run of runc that `supervisor.start.keeper` is to make."""
    options = [*options, f"--pid-file={workspace}/pid", *([] if launch.terminal else ["--detach"])]
    arguments = [*_runc(container), f"--log={workspace}/log", *options, _name(container)]
    return RuncCommand(str(workspace), arguments)


async def _delete(workspace: Path) -> None:
    """Have runc delete a container. Under v1 it has made cgroups that the agent does not know."""
    if os.geteuid() == 0 and shutil.which("runc"):
        command = [*_runc(workspace), "delete", "--force", _name(workspace)]
        if (result := await programs.run(command, timeout=60)).status:
            _log.error(
                "runc cannot delete container {container_id}: {}",
                result.cause,
                container_id=workspace.name,
            )
