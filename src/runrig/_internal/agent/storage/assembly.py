"""The isolators that fill, watch and remove sandboxes."""

import ssl
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from runrig._internal.agent.config import AgentConfig
from runrig._internal.agent.fetcher.isolator import Fetcher
from runrig._internal.agent.isolators.interface import Isolator
from runrig._internal.agent.isolators.pipeline import Pipeline
from runrig._internal.agent.leader import Leader
from runrig._internal.agent.storage.closing import Closing
from runrig._internal.agent.storage.collector import Collector
from runrig._internal.agent.storage.guard import DiskGuard
from runrig._internal.agent.storage.log_cap import LogCap, log_limit
from runrig._internal.agent.storage.outputs import Outputs
from runrig._internal.agent.storage.quota import DiskQuota
from runrig._internal.agent.storage.removal import Removal
from runrig._internal.agent.storage.sandboxes import Sandboxes
from runrig._internal.agent.storage.scratch import Scratch
from runrig._internal.agent.storage.shortcuts import Shortcuts
from runrig._internal.agent.storage.trash import Trash
from runrig._internal.agent.storage.volumes import VolumeStorage
from runrig._internal.agent.storage.writers import Processes

_MEASURING = {"disk/du", "posix/disk"}


class Housekeeping(NamedTuple):
    isolators: list[Isolator]
    guard: DiskGuard
    removal: Removal


class UnusedImages:
    def __init__(self, config: AgentConfig, work_dir: Path, pipeline: Pipeline) -> None:
        self.disk = config.docker_store_dir or work_dir / "images"
        self._pipeline = pipeline

    async def relieve(self, is_enough: Callable[[], bool]) -> None:
        await self._pipeline.prune_images(())


def build_housekeeping(
    config: AgentConfig,
    work_dir: Path,
    sandboxes: Sandboxes,
    storage: VolumeStorage,
    leader: Leader,
    processes: Processes,
) -> Housekeeping:
    trash, collector = Trash(work_dir / "trash"), Collector(config, sandboxes)
    scratch = Scratch(config, sandboxes, work_dir / "scratch", config.sandbox_directory)
    fetcher = Fetcher(config, work_dir, _cluster_certificates(config), leader)
    guard = DiskGuard(sandboxes, processes)
    guard.expendables += [trash, fetcher.cache, scratch, collector]
    outputs = Outputs(scratch, trash, config.sandbox_directory, guard.has_filled_the_disk)
    # Containers are destroyed backwards, and `outputs` needs the three before it until then.
    isolators: list[Isolator] = [guard, trash, scratch, outputs, collector]
    if limit := log_limit(config, sandboxes.disk):
        isolators.append(LogCap(limit, sandboxes))
    if config.enforce_container_disk_quota or _MEASURING.intersection(config.isolation or ()):
        isolators.append(DiskQuota(config, storage))
    isolators += [fetcher, outputs.unpacked, Shortcuts(str(sandboxes.jobs_root))]
    isolators.append(Closing(sandboxes, work_dir / "meta" / "sandboxes-closed"))
    return Housekeeping(isolators, guard, Removal(sandboxes, scratch, trash))


def _cluster_certificates(config: AgentConfig) -> str:
    """Whom the agent trusts to be its master, which serves the snapshots of jobs."""
    context = config.login("", 0).tls
    authorities = context.get_ca_certs(binary_form=True) if context else []
    return "".join(map(ssl.DER_cert_to_PEM_cert, authorities)) + (config.own_certificate or "")
