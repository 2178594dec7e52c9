"""Named volumes: a directory on the agent, or what a Docker volume plugin mounts through dvdcli."""

import asyncio
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from runrig._internal.agent.host import programs
from runrig._internal.agent.isolators.features import Features, missing_requirement
from runrig._internal.agent.isolators.interface import (
    Isolator,
    Launch,
    LaunchError,
    OnLimitation,
    Waiting,
)
from runrig._internal.agent.isolators.runtime.docker import parameters
from runrig._internal.agent.isolators.runtime.volumes import target_of
from runrig._internal.agent.isolators.workspaces import Workspaces, write_atomically
from runrig._internal.base.logs import Logger
from runrig._internal.supervisor.messages import Bind

_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,200}", re.ASCII)
_RECORD = "docker-volumes"
_DVDCLI_TIMEOUT = 600
_log = Logger(__name__)


class _VolumeRequest(NamedTuple):
    """A named volume that a container asks for."""

    driver: str
    name: str  # Or an absolute path on the host.
    container_path: str
    read_only: bool
    options: tuple[str, ...] = ()


class DockerVolumeIsolator(Isolator):
    """Mounts named volumes. One of a plugin is unmounted when its last container has ended."""

    def __init__(
        self, features: Features, workspaces: Workspaces, work_dir: Path, chown: bool
    ) -> None:
        self._features = features
        self._workspaces = workspaces
        self._local = work_dir / "docker-volumes"
        self._chown = chown
        self._lock = asyncio.Lock()  # So that none is unmounted while another task mounts it.

    async def recover(self, running: Mapping[str, Launch], report: OnLimitation) -> None:
        for workspace in self._workspaces.abandoned(running):
            if (workspace / _RECORD).exists():
                await self._release(workspace / _RECORD)

    def prepare(self, launch: Launch) -> Waiting:
        requests = (
            list(_requested_volumes(launch)) if launch.container and launch.kind != "group" else []
        )
        return self._provide(launch, requests) if requests else None

    def destroy(self, launch: Launch) -> Waiting:
        record = self._workspaces.find(launch, _RECORD)
        return self._release(record) if record else None

    async def _provide(self, launch: Launch, requests: list[_VolumeRequest]) -> None:
        if not (launch.docker or self._features.allows("docker/volume")):
            raise LaunchError("This agent's --isolation lacks docker/volume")
        for request in requests:
            bind = Bind(request.name, target_of(launch, request.container_path), request.read_only)
            if launch.docker and request.name.startswith("/"):
                bind = bind.replace(chosen_by_task=True, create=True)
            elif not (_NAME.fullmatch(request.name) and _NAME.fullmatch(request.driver)):
                raise LaunchError(
                    f"{request.driver}/{request.name[:200]} is no name for a Docker volume"
                )
            elif request.driver == "local":
                bind = bind.replace(source=self._directory(launch, request))
            else:
                bind = bind.replace(source=await self._mount(launch, request))
            launch.require_runc().binds.append(bind)

    def _directory(self, launch: Launch, request: _VolumeRequest) -> str:
        """Return the directory of a `local` volume. Each user has names of their own."""
        if request.options:
            raise LaunchError("The Docker volume driver 'local' takes no options here")
        self._local.mkdir(0o700, exist_ok=True)
        path = (
            self._local / str(launch.account.uid if launch.account else os.geteuid()) / request.name
        )
        if not path.exists():
            path.mkdir(parents=True)
            _chown_to_user(str(path), launch)
        return str(path)

    async def _mount(self, launch: Launch, request: _VolumeRequest) -> str:
        if problem := missing_requirement("docker/volume"):
            raise LaunchError(
                f"This agent cannot use the volume driver {request.driver!r}: {problem}"
            )
        async with self._lock:
            record = self._workspaces.of(launch) / _RECORD
            write_atomically(record, msgspec.json.encode(_recorded(record) | {request[:2]}))
            options = [f"--volumeopts={option}" for option in request.options]
            result = await _dvdcli("mount", request.driver, request.name, *options)
        path = os.fsdecode(result.stdout).strip()
        if result.status or not path.startswith("/"):
            raise LaunchError(f"Cannot mount the Docker volume {request.name!r}: {result.cause}")
        if self._chown:
            _chown_to_user(path, launch)
        return path

    async def _release(self, record: Path) -> None:
        """Unmount the volumes in one container's record that are in no other's."""
        async with self._lock:
            others = [path for path in self._workspaces.every(_RECORD) if path != record]
            for driver, name in _recorded(record).difference(*map(_recorded, others)):
                if (result := await _dvdcli("unmount", driver, name)).status:
                    _log.error(
                        "Cannot unmount the Docker volume {volume_id!r}: {}",
                        result.cause,
                        volume_id=name,
                    )
            record.unlink()


def _requested_volumes(launch: Launch) -> Iterator[_VolumeRequest]:
    assert launch.container
    default_driver = (launch.docker and launch.docker.volume_driver) or None
    for volume in launch.container.volumes:
        place = volume.container_path, volume.mode == "RO"
        if named := volume.source and volume.source.docker_volume:
            given = named.driver_options.parameter if named.driver_options else ()
            options = tuple(f"{option.key}={option.value}" for option in given)
            yield _VolumeRequest(
                named.driver or default_driver or "local", named.name, *place, options
            )
        elif default_driver and volume.host_path and not volume.host_path.startswith("/"):
            yield _VolumeRequest(default_driver, volume.host_path, *place)
    for text in (value for key, value in parameters(launch) if key == "volume"):
        if not (match := re.fullmatch(r"([^:]+):(/[^:]*)(?::(ro|rw))?", text)):
            raise LaunchError("Write the Docker parameter 'volume' as SOURCE:/PATH[:ro]")
        yield _VolumeRequest(default_driver or "local", match[1], match[2], match[3] == "ro")


def _chown_to_user(path: str, launch: Launch) -> None:
    if user := launch.require_runc().user or launch.account:
        os.chown(path, user.uid, user.gid)


def _recorded(record: Path) -> set[tuple[str, str]]:
    content = record.read_bytes() if record.exists() else b""
    return msgspec.json.decode(content or b"[]", type=set[tuple[str, str]])


async def _dvdcli(verb: str, driver: str, name: str, *options: str) -> programs.CompletedProgram:
    command = ["dvdcli", verb, f"--volumedriver={driver}", f"--volumename={name}", *options]
    return await programs.run(command, timeout=_DVDCLI_TIMEOUT)
