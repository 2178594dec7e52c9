"""Persistent volumes, paths on the host and in sandboxes, and secret files."""

import os
from pathlib import Path

from runrig._internal.agent.isolators.config import IsolationConfig
from runrig._internal.agent.isolators.features import Features
from runrig._internal.agent.isolators.interface import Isolator, Launch, LaunchError, VolumeMount
from runrig._internal.base.mounts import read_mounts
from runrig._internal.supervisor.linux.privileges import open_sandbox
from runrig._internal.supervisor.messages import Bind
from runrig.wire import mesos


def target_of(launch: Launch, container_path: str) -> str:
    """Return the absolute path of a volume in its container. A relative one is in the sandbox.

    Without an image an absolute path is the host's, and must exist.
    """
    sandbox = launch.inner_sandbox
    path = os.path.normpath(os.path.join(sandbox, container_path))
    if not (launch.has_image or path.startswith(f"{sandbox}/") or os.path.exists(path)):
        raise LaunchError(
            f"The volume's container_path {container_path!r} does not exist on the agent; "
            "without an image it must, or be relative",
            machine_fault=True,
        )
    return path


class VolumeIsolator(Isolator):
    """Turns a container's volumes into mounts, or into links where those will do."""

    def __init__(self, config: IsolationConfig, features: Features) -> None:
        self._may_create_in = config.host_path_volume_force_creation
        self._features = features

    def prepare(self, launch: Launch) -> None:
        if launch.kind in ("group", "inside"):
            return
        for persistent in launch.volumes:
            self._add_persistent(launch, persistent)
        if launch.container:
            for volume in launch.container.volumes:
                self._add(launch, volume)
        if launch.runc and (user := launch.runc.user):
            sandbox = open_sandbox(launch.sandbox, launch.id)
            try:
                os.chown(".", user.uid, user.gid, dir_fd=sandbox)
            finally:
                os.close(sandbox)
            for persistent in launch.volumes:
                if not persistent.read_only and os.stat(persistent.source).st_uid == 0:
                    os.chown(persistent.source, user.uid, user.gid)

    def _add_persistent(self, launch: Launch, volume: VolumeMount) -> None:
        is_linked = not volume.target.startswith("/")
        if is_linked and not (volume.read_only or launch.has_image):
            return
        if not launch.has_image:
            purpose = "a persistent volume that is read-only or has an absolute container_path"
            self._features.require(launch, "filesystem/linux", purpose)
        target = volume.source if is_linked else target_of(launch, volume.target)
        launch.require_runc().binds.append(Bind(volume.source, target, volume.read_only))

    def _add(self, launch: Launch, volume: mesos.Volume) -> None:
        """Add one of a ContainerInfo's volumes. Images and named volumes have other isolators."""
        source = volume.source or mesos.Volume.Source()
        if source.secret and source.secret.value:
            self._features.require(launch, "volume/secret", "a secret as a file")
            target = target_of(launch, volume.container_path)
            launch.require_runc().binds.append(
                Bind(source.secret.value.data, target, read_only=True)
            )
        elif source.sandbox_path:
            in_parent = source.sandbox_path.type == "PARENT"
            if in_parent and not launch.parent:
                raise LaunchError("A SANDBOX_PATH volume of the PARENT is for nested containers")
            owner = launch.parent if in_parent and launch.parent else launch
            self._add_sandbox_path(launch, volume, f"{owner.sandbox}/{source.sandbox_path.path}")
        elif source.host_path:
            propagation = source.host_path.mount_propagation
            bidirectional = bool(propagation and propagation.mode == "BIDIRECTIONAL")
            self._add_host_path(launch, volume, source.host_path.path, bidirectional)
        elif volume.host_path and volume.host_path.startswith("/"):
            self._add_host_path(launch, volume, volume.host_path, False)
        elif volume.host_path and not (launch.docker and launch.docker.volume_driver):
            self._add_sandbox_path(launch, volume, f"{launch.sandbox}/{volume.host_path}")

    def _add_sandbox_path(self, launch: Launch, volume: mesos.Volume, source: str) -> None:
        if volume.mode == "RW" and not (launch.has_image or volume.container_path.startswith("/")):
            launch.setup.links += ((source, volume.container_path),)
            return
        self._features.require(launch, "volume/sandbox_path", "a mounted volume")
        target = target_of(launch, volume.container_path)
        bind = Bind(source, target, volume.mode == "RO", chosen_by_task=True, create=True)
        launch.require_runc().binds.append(bind)

    def _add_host_path(
        self, launch: Launch, volume: mesos.Volume, path: str, bidirectional: bool
    ) -> None:
        self._features.require(launch, "volume/host_path", "a volume from the host")
        if bidirectional and (launch.account or os.geteuid() != 0):
            raise LaunchError("A BIDIRECTIONAL volume is only for tasks that run as root")
        if bidirectional and not _is_shared_mount(path):
            raise LaunchError(f"A BIDIRECTIONAL volume needs {path!r} to be on a shared mount")
        normal = Path(os.path.normpath(path))
        create = bool(launch.docker) or any(map(normal.is_relative_to, self._may_create_in))
        target, read_only = target_of(launch, volume.container_path), volume.mode == "RO"
        bind = Bind(
            str(normal),
            target,
            read_only,
            chosen_by_task=True,
            create=create,
            bidirectional=bidirectional,
        )
        launch.require_runc().binds.append(bind)


def _is_shared_mount(path: str) -> bool:
    real = Path(path).resolve()
    around = [mount for mount in read_mounts() if real.is_relative_to(mount.point)]
    topmost = max(reversed(around), key=lambda mount: len(mount.point))
    return any(tag.startswith("shared:") for tag in topmost.propagation)
