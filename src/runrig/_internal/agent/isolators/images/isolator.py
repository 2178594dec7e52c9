"""Gives containers their images, and removes images when the disk runs short."""

import asyncio
import contextlib
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import msgspec

from runrig._internal.agent.isolators.config import IsolationConfig, registry_logins
from runrig._internal.agent.isolators.disk.quota import sandbox_quota
from runrig._internal.agent.isolators.features import Features
from runrig._internal.agent.isolators.images import process, reference, skopeo
from runrig._internal.agent.isolators.images.pull import ImageConfig
from runrig._internal.agent.isolators.images.resolver import TagResolver
from runrig._internal.agent.isolators.images.store import Image, ImageStore
from runrig._internal.agent.isolators.interface import (
    Isolator,
    Launch,
    LaunchError,
    OnLimitation,
    Waiting,
)
from runrig._internal.agent.isolators.runtime.volumes import target_of
from runrig._internal.agent.isolators.workspaces import Workspaces, write_atomically
from runrig._internal.base.logs import Logger
from runrig._internal.supervisor.messages import Bind
from runrig.wire import mesos

_log = Logger(__name__)


class ImageIsolator(Isolator):
    """Provides each container's root image and image volumes, and keeps them while it runs."""

    def __init__(
        self, config: IsolationConfig, features: Features, workspaces: Workspaces, work_dir: Path
    ) -> None:
        self._config = config
        self._features = features
        self._workspaces = workspaces
        self._used: dict[str, list[Image]] = {}
        self._store = ImageStore(config.docker_store_dir or work_dir / "images", self._in_use)
        self.resolver = TagResolver(config, features, self._store)
        self._gc_task: asyncio.Task[None] | None = None

    async def recover(self, running: Mapping[str, Launch], report: OnLimitation) -> None:
        for launch in running.values():
            if record := self._workspaces.find(launch, "images"):
                content = record.read_bytes() or b"[]"  # A power cut can leave it empty.
                self._used[launch.id] = msgspec.json.decode(content, type=list[Image])
                launch.writable_layer = str(record.with_name("changes"))
        await self._store.open()
        self._gc_task = asyncio.create_task(self._collect_garbage())

    def prepare(self, launch: Launch) -> Waiting:
        if not launch.container:
            return None
        root, volumes = root_image(launch.container), list(_image_volumes(launch.container))
        if launch.kind == "group" or not (root or volumes):
            return None
        if root:
            self._features.require(launch, "docker/runtime", "a container an image")
        if volumes:
            self._features.require(launch, "volume/image", "an image as a volume")
        return self._provide(launch, root, volumes)

    def destroy(self, launch: Launch) -> None:
        self._used.pop(launch.id, None)

    async def prune_images(self, excluded: Iterable[mesos.Image]) -> None:
        await self._store.prune(self._names_to_keep(excluded), until=lambda: False)

    @property
    def disk(self) -> Path:
        return self._store.root

    async def reclaim(self, is_enough: Callable[[], bool]) -> None:
        """Remove every unused image, for the disk guard."""
        await self.prune_images(())

    async def close(self) -> None:
        if self._gc_task:
            self._gc_task.cancel()
        await self.resolver.close()
        self._store.close()

    async def _provide(
        self,
        launch: Launch,
        root: mesos.Image | None,
        volumes: list[tuple[mesos.Volume, mesos.Image]],
    ) -> None:
        runc, inner_sandbox = launch.require_runc(), self._config.sandbox_directory
        if root:
            image = await self._obtain(launch, root)
            runc.layers = self._store.layers(image)
            runc.binds.append(Bind(".", inner_sandbox))
            ignore = self._config.docker_ignore_runtime and not launch.docker
            process.apply_image_config(
                launch, ImageConfig() if ignore else image.runtime, inner_sandbox
            )
            if launch.job:
                await process.set_up_job_user(launch)
        for volume, wanted in volumes:
            layers = self._store.layers(await self._obtain(launch, wanted))
            target = target_of(launch, volume.container_path)
            runc.binds.append(Bind(layers, target, volume.mode == "RO"))
        workspace = self._workspaces.of(launch)
        write_atomically(workspace / "images", msgspec.json.encode(self._used[launch.id]))
        launch.writable_layer = str(workspace / "changes")

    async def _obtain(self, launch: Launch, wanted: mesos.Image) -> Image:
        """Return an image from the store, pulled if need be, and note that it is in use."""
        if wanted.type != "DOCKER" or not wanted.docker:
            raise LaunchError("AppC images are not supported; give a Docker image")
        name = reference.parse(wanted.docker.name, self._config.docker_registry)
        logins, force_pull = self._logins(wanted.docker), wanted.cached is False
        max_bytes = sandbox_quota(launch.resources)
        try:
            image = await self._store.obtain(name, logins, max_bytes, force_pull)
            if max_bytes and image.size > max_bytes:
                raise skopeo.ImageTooLarge
        except skopeo.ImageTooLarge:
            raise LaunchError(
                f"The image {name} unpacks to more than the task's disk of "
                f"{max_bytes / 2**20:g}MB; ask for more disk, or use a smaller image"
            ) from None
        except skopeo.PullRefused as error:
            if not (launch.job and name.digest):
                raise
            # Another agent may have a copy, the login, or the right architecture.
            raise LaunchError(str(error), machine_fault=True) from None
        self._used.setdefault(launch.id, []).append(image)
        return image

    def _logins(self, image: mesos.Image.Docker) -> bytes | None:
        """Return the image's own logins to registries, or else the agent's."""
        if not (image.config and image.config.value):
            return self._config.docker_config
        try:
            return registry_logins(image.config.value.data)
        except ValueError as error:
            raise LaunchError(f"The image's config is not a Docker config: {error}") from None

    def _in_use(self) -> list[Image]:
        return [image for images in self._used.values() for image in images]

    def _names_to_keep(self, excluded: Iterable[mesos.Image]) -> set[str]:
        names = set()
        for image in (*excluded, *self._config.image_gc_config.excluded_images):
            with contextlib.suppress(LaunchError):  # Then no such image is there.
                if image.docker:
                    names.add(str(reference.parse(image.docker.name, self._config.docker_registry)))
        return names

    async def _collect_garbage(self) -> None:
        while True:
            interval = self._config.image_gc_config.image_disk_watch_interval
            await asyncio.sleep(interval.nanoseconds / 1e9)
            try:
                if self._store.root.exists() and not self._has_headroom():
                    await self._store.prune(self._names_to_keep(()), until=self._has_headroom)
            except OSError as error:
                _log.error("Cannot remove unused images: {}", error)

    def _has_headroom(self) -> bool:
        disk = shutil.disk_usage(self._store.root)
        return disk.free >= disk.total * self._config.image_gc_config.image_disk_headroom


def root_image(container: mesos.ContainerInfo) -> mesos.Image | None:
    """Return the image that is a container's root file system, for either type of container."""
    if container.type == "DOCKER" and (docker := container.docker):
        name = mesos.Image.Docker(docker.image)
        return mesos.Image("DOCKER", docker=name, cached=not docker.force_pull_image)
    return container.mesos.image if container.mesos else None


def _image_volumes(container: mesos.ContainerInfo) -> Iterator[tuple[mesos.Volume, mesos.Image]]:
    return ((volume, volume.image) for volume in container.volumes if volume.image)
