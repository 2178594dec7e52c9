"""Which processes, IPC objects and /dev/shm a container sees."""

import os
from pathlib import Path

from runrig._internal.agent.host.namespaces import pin_namespace
from runrig._internal.agent.isolators.config import IsolationConfig
from runrig._internal.agent.isolators.features import Features
from runrig._internal.agent.isolators.interface import Isolator, Launch, LaunchError
from runrig._internal.agent.isolators.workspaces import Workspaces
from runrig._internal.base.text_files import read_kernel_text
from runrig._internal.supervisor.linux import kernel
from runrig._internal.supervisor.messages import Bind

_SHM = "/dev/shm"


class NamespaceIsolator(Isolator):
    """Chooses a container's pid and IPC namespaces, and its /dev/shm.

    One with an image has its own of each, and so has any if `--isolation` names the namespace.
    """

    def __init__(self, config: IsolationConfig, features: Features, workspaces: Workspaces) -> None:
        self._config = config
        self._features = features
        self._workspaces = workspaces
        self._always_pid = "namespaces/pid" in features.named
        self._always_ipc = "namespaces/ipc" in features.named

    def prepare(self, launch: Launch) -> None:
        if launch.docker:
            self._check_docker(launch)
        elif launch.kind != "inside":
            self._choose_ipc(launch)
            if launch.kind != "group":
                self._choose_pid(launch)

    def _check_docker(self, launch: Launch) -> None:
        runc = launch.require_runc()
        if "pid" not in runc.namespaces:
            self._check_sharing("pid")
        if "ipc" not in runc.namespaces:
            self._join_ipc(launch, None)

    def _choose_pid(self, launch: Launch) -> None:
        share = launch.linux.share_pid_namespace
        if share is False:
            self._features.require(launch, "namespaces/pid", "a container a pid namespace")
        if share:
            pid_file = launch.parent and self._workspaces.find(launch.parent, "pid")
            if pid_file:
                launch.require_runc().namespaces["pid"] = (
                    f"/proc/{int(read_kernel_text(pid_file))}/ns/pid"
                )
            else:
                self._check_sharing("pid")
        elif share is False or self._always_pid or launch.has_image:
            launch.require_runc().namespaces["pid"] = None
            launch.require_runc().needs_init = True

    def _choose_ipc(self, launch: Launch) -> None:
        mode, parent = launch.linux.ipc_mode, launch.parent
        if mode == "PRIVATE":
            self._features.require(launch, "namespaces/ipc", "a container an IPC namespace")
            self._make_ipc(launch, own_shm=True)
        elif mode == "SHARE_PARENT":
            self._join_ipc(launch, parent)
        elif parent and (pinned := self._workspaces.find(parent, "ipc")):
            self._inherit(launch, pinned, with_shm=not launch.has_image)
        elif self._always_ipc or launch.has_image:
            keeps_out = self._config.disallow_sharing_agent_ipc_namespace
            self._make_ipc(launch, own_shm=keeps_out or launch.has_image)
        if launch.runc and launch.has_image and not _has_shm(launch):
            launch.runc.shm_bytes = self._shm_bytes(launch)

    def _make_ipc(self, launch: Launch, own_shm: bool) -> None:
        """Give it a new IPC namespace. Under root that is pinned, so nested ones can share it."""
        if os.geteuid() != 0:
            if launch.kind != "group":
                launch.require_runc().namespaces["ipc"] = None
                launch.require_runc().shm_bytes = self._shm_bytes(launch) if own_shm else None
            return
        pinned = self._workspaces.of(launch) / "ipc"
        pin_namespace(pinned, kernel.NEW_IPC)
        if own_shm:
            (shm := pinned.with_name("shm")).mkdir()
            options = f"mode=1777,size={self._shm_bytes(launch) or '50%'}"
            kernel.mount("shm", str(shm), kernel.NO_SUID | kernel.NO_DEVICES, "tmpfs", options)
        self._use(launch, pinned, with_shm=True)

    def _join_ipc(self, launch: Launch, parent: Launch | None) -> None:
        """Have it share its parent's IPC namespace, or else the machine's."""
        if parent and (pinned := self._workspaces.find(parent, "ipc")):
            self._inherit(launch, pinned, with_shm=True)
        else:
            self._check_sharing("ipc")
        if launch.runc and launch.has_image and not _has_shm(launch):
            launch.runc.shm_bytes = None
            launch.runc.binds.append(Bind(_SHM, _SHM))

    def _inherit(self, launch: Launch, pinned: Path, with_shm: bool) -> None:
        """Use a parent's pinned namespace, and link to it for the container's own children."""
        workspace = self._workspaces.of(launch)
        for name in ("ipc", "shm") if with_shm else ("ipc",):
            (workspace / name).symlink_to(pinned.with_name(name))
        self._use(launch, pinned, with_shm)

    def _use(self, launch: Launch, pinned: Path, with_shm: bool) -> None:
        if launch.kind != "group":
            launch.require_runc().namespaces["ipc"] = str(pinned.resolve())
            if with_shm and (shm := pinned.with_name("shm")).exists() and not _has_shm(launch):
                launch.require_runc().binds.append(Bind(str(shm), _SHM))

    def _shm_bytes(self, launch: Launch) -> int:
        """Return the size of its /dev/shm. Zero stands for half of the machine's memory."""
        asked = (launch.linux.shm_size or 0) * 2**20
        return asked or self._config.default_container_shm_size or 0

    def _check_sharing(self, kind: str) -> None:
        """Raise LaunchError if a flag forbids sharing the machine's namespace of this kind."""
        if getattr(self._config, flag := f"disallow_sharing_agent_{kind}_namespace"):
            raise LaunchError(f"This agent has --{flag}, so a container cannot share it")


def _has_shm(launch: Launch) -> bool:
    return bool(launch.runc and any(bind.target == _SHM for bind in launch.runc.binds))
