"""Measuring sandboxes and volumes as `du` does, and ending containers that hold too much."""

import asyncio
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from runrig._internal.agent.isolators.config import DiskConfig
from runrig._internal.agent.isolators.disk.periodic import PeriodicIsolator
from runrig._internal.agent.isolators.interface import Launch, Limitation, OnLimitation
from runrig._internal.agent.storage import trees
from runrig._internal.agent.storage.volumes import VolumeStorage, bytes_of
from runrig._internal.base.logs import Logger
from runrig._internal.resources import ResourceKind, Resources, to_wire
from runrig.wire import mesos

_log = Logger(__name__)


def sandbox_quota(resources: Resources) -> int:
    """In bytes; 0 for a container that has asked for no disk."""
    return bytes_of(resources.where(_is_for_the_sandbox).scalars.get("disk", 0))


def _is_for_the_sandbox(kind: ResourceKind) -> bool:
    return kind.name == "disk" and not kind.volume_id


class _Use(NamedTuple):
    volume: ResourceKind | None  # None stands for the sandbox.
    size: int


class DiskQuota(PeriodicIsolator):
    """Nested containers count towards their outermost one, whose sandbox holds theirs."""

    def __init__(self, config: DiskConfig, storage: VolumeStorage) -> None:
        super().__init__()
        self._interval = config.container_disk_watch_interval
        self._enforce = config.enforce_container_disk_quota
        self._storage = storage
        self._uses: dict[str, list[_Use]] = {}

    async def recover(self, running: Mapping[str, Launch], report: OnLimitation) -> None:
        self._report = report
        await super().recover(running, report)

    def usage(self, launch: Launch) -> dict[str, Any]:
        if launch.parent:
            return {}
        uses = self._uses.get(launch.id, [])
        return {
            "disk_limit_bytes": sandbox_quota(launch.resources) or None,
            "disk_used_bytes": uses[0].size if uses else None,
            "disk_statistics": tuple(map(_statistics, uses[1:])),
        }

    def destroy(self, launch: Launch) -> None:
        super().destroy(launch)
        self._uses.pop(launch.id, None)

    async def _look(self) -> float:
        layers: dict[str, list[str]] = {}
        for name, launch in self._running.items():
            if launch.writable_layer:
                layers.setdefault(name.partition(".")[0], []).append(launch.writable_layer)
        for launch in [launch for launch in self._running.values() if not launch.parent]:
            uses = await asyncio.to_thread(self._measure, launch, layers.get(launch.id, []))
            if self._running.get(launch.id) is not launch:
                continue
            self._uses[launch.id] = uses
            if self._enforce and (limitation := _excess(launch.resources, uses)):
                _log.warning(
                    "Ending container {container_id}: {}",
                    limitation.message,
                    container_id=launch.id,
                )
                del self._running[launch.id]
                self._report(launch.id, limitation)
        return self._interval

    def _measure(self, launch: Launch, layers: list[str]) -> list[_Use]:
        """What containers have changed in their images counts as the sandbox's."""

        def size_of(directory: Path | str) -> int:
            return trees.measure(Path(directory), lambda: launch.id in self._running).size

        volumes = [kind for kind in launch.resources if kind.volume_id]
        return [
            _Use(None, sum(map(size_of, (launch.sandbox, *layers)))),
            *(_Use(volume, size_of(self._storage.directory(volume))) for volume in volumes),
        ]


def _excess(resources: Resources, uses: list[_Use]) -> Limitation | None:
    for volume, size in uses:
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


def _statistics(use: _Use) -> mesos.DiskStatistics:
    assert use.volume and use.volume.disk
    return mesos.DiskStatistics(
        source=use.volume.source,
        persistence=use.volume.disk.persistence,
        limit_bytes=bytes_of(use.volume.size),
        used_bytes=use.size,
    )
