"""Measuring sandboxes and volumes as `du` does, and ending containers that hold too much."""

import asyncio
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from runrig._internal.agent.container_types import Limitation
from runrig._internal.agent.isolators.config import DiskConfig
from runrig._internal.agent.isolators.disk.periodic import PeriodicIsolator
from runrig._internal.agent.isolators.interface import Launch, OnLimitation
from runrig._internal.agent.storage import trees
from runrig._internal.agent.storage.volumes import VolumeStorage, bytes_of
from runrig._internal.base.logs import Logger
from runrig._internal.resources import ResourceKind, Resources, to_wire
from runrig.wire import mesos

_log = Logger(__name__)


def sandbox_quota(resources: Resources) -> int:
    """Return the bytes that a sandbox may hold, or 0 if its container has asked for no disk."""
    return bytes_of(resources.where(_is_for_the_sandbox).scalars.get("disk", 0))


def _is_for_the_sandbox(kind: ResourceKind) -> bool:
    return kind.name == "disk" and not kind.volume_id


class _Usage(NamedTuple):
    """The bytes that a sandbox or a volume holds."""

    volume: ResourceKind | None  # None stands for the sandbox.
    size: int


class DiskQuota(PeriodicIsolator):
    """Measures each container's sandbox and volumes, and reports one that is over its quota.

    Nested containers count towards their outermost one, whose sandbox holds theirs.
    """

    def __init__(self, config: DiskConfig, storage: VolumeStorage) -> None:
        super().__init__()
        self._interval = config.container_disk_watch_interval
        self._enforce = config.enforce_container_disk_quota
        self._storage = storage
        self._usages: dict[str, list[_Usage]] = {}

    async def recover(self, running: Mapping[str, Launch], report: OnLimitation) -> None:
        self._report = report
        await super().recover(running, report)

    def usage(self, launch: Launch) -> dict[str, Any]:
        if launch.parent:
            return {}
        usages = self._usages.get(launch.id, [])
        return {
            "disk_limit_bytes": sandbox_quota(launch.resources) or None,
            "disk_used_bytes": usages[0].size if usages else None,
            "disk_statistics": tuple(map(_statistics, usages[1:])),
        }

    def destroy(self, launch: Launch) -> None:
        super().destroy(launch)
        self._usages.pop(launch.id, None)

    async def _poll(self) -> float:
        layers: dict[str, list[str]] = {}
        for name, launch in self._running.items():
            if launch.writable_layer:
                layers.setdefault(name.partition(".")[0], []).append(launch.writable_layer)
        for launch in [launch for launch in self._running.values() if not launch.parent]:
            usages = await asyncio.to_thread(self._measure, launch, layers.get(launch.id, []))
            if self._running.get(launch.id) is not launch:
                continue
            self._usages[launch.id] = usages
            if self._enforce and (limitation := _excess(launch.resources, usages)):
                _log.warning(
                    "Ending container {container_id}: {}",
                    limitation.message,
                    container_id=launch.id,
                )
                del self._running[launch.id]
                self._report(launch.id, limitation)
        return self._interval

    def _measure(self, launch: Launch, layers: list[str]) -> list[_Usage]:
        """Return the sandbox's usage, then each volume's.

        Changes to images count as the sandbox's.
        """

        def size_of(directory: Path | str) -> int:
            return trees.measure(Path(directory), lambda: launch.id in self._running).size

        volumes = [kind for kind in launch.resources if kind.volume_id]
        return [
            _Usage(None, sum(map(size_of, (launch.sandbox, *layers)))),
            *(_Usage(volume, size_of(self._storage.directory(volume))) for volume in volumes),
        ]


def _excess(resources: Resources, usages: list[_Usage]) -> Limitation | None:
    """Return the report of the first quota that is exceeded, if any is."""
    for volume, size in usages:
        if volume is None:
            quota, place = sandbox_quota(resources), "the sandbox"
            overstepped = resources.where(_is_for_the_sandbox)
        elif volume.source and volume.source.type == "MOUNT":  # Its file system is its limit.
            continue
        else:
            quota, place = bytes_of(volume.size), f"volume {volume.volume_id!r}"
            overstepped = resources.where({volume}.__contains__)
        if 0 < quota < size:
            message = (
                f"Disk usage ({size / 2**20:.1f}MB) exceeds quota ({quota / 2**20:g}MB) in {place}"
            )
            return Limitation("REASON_CONTAINER_LIMITATION_DISK", message, to_wire(overstepped))
    return None


def _statistics(usage: _Usage) -> mesos.DiskStatistics:
    assert usage.volume and usage.volume.disk
    return mesos.DiskStatistics(
        source=usage.volume.source,
        persistence=usage.volume.disk.persistence,
        limit_bytes=bytes_of(usage.volume.size),
        used_bytes=usage.size,
    )
