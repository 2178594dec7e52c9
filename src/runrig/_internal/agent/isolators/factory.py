"""Building an agent's isolators: which ones its flags and its machine allow, and in what order.

The order matters. A launch is prepared forwards, so each isolator sees what those before it have
added, and is destroyed backwards. A new isolator goes in the list in `build_pipeline`, or in that
of `build_isolation` if it only fills or watches the sandbox.
"""

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from runrig._internal.agent.host.cgroup_membership import UNIFIED
from runrig._internal.agent.isolators.cgroups import setup
from runrig._internal.agent.isolators.cgroups.cgroup import Cgroup
from runrig._internal.agent.isolators.config import DiskConfig, IsolationConfig
from runrig._internal.agent.isolators.disk.gc import SandboxCollector
from runrig._internal.agent.isolators.disk.guard import DiskGuard
from runrig._internal.agent.isolators.disk.log_cap import LogCap, log_limit
from runrig._internal.agent.isolators.disk.quota import DiskQuota
from runrig._internal.agent.isolators.disk.trash import Trash
from runrig._internal.agent.isolators.disk.writers import ListProcesses
from runrig._internal.agent.isolators.features import (
    CONTROLLERS,
    WITHOUT_EFFECT,
    Features,
    missing_requirement,
)
from runrig._internal.agent.isolators.fetcher.isolator import Fetcher
from runrig._internal.agent.isolators.gpus.discovery import offered_gpus
from runrig._internal.agent.isolators.gpus.isolator import GpuIsolator
from runrig._internal.agent.isolators.images.isolator import ImageIsolator
from runrig._internal.agent.isolators.images.resolver import TagResolver
from runrig._internal.agent.isolators.interface import Isolator, Launch, LaunchError
from runrig._internal.agent.isolators.job_inputs.isolator import InputFetcher
from runrig._internal.agent.isolators.job_output.isolator import JobOutputIsolator
from runrig._internal.agent.isolators.job_output.permissions import PermissionMigration
from runrig._internal.agent.isolators.job_output.removal import OutputRemover
from runrig._internal.agent.isolators.job_output.scratch import ScratchCollector
from runrig._internal.agent.isolators.job_output.tmpdir_links import TmpdirLinks
from runrig._internal.agent.isolators.marking import MarkIsolator
from runrig._internal.agent.isolators.memory_watcher import MemoryWatcher
from runrig._internal.agent.isolators.network.isolator import NetworkIsolator
from runrig._internal.agent.isolators.pipeline import Pipeline
from runrig._internal.agent.isolators.runtime.container_info import ContainerInfoIsolator
from runrig._internal.agent.isolators.runtime.device_checkpoint import DeviceCheckpoint
from runrig._internal.agent.isolators.runtime.docker import DockerParameterIsolator
from runrig._internal.agent.isolators.runtime.docker_volumes import DockerVolumeIsolator
from runrig._internal.agent.isolators.runtime.namespaces import NamespaceIsolator
from runrig._internal.agent.isolators.runtime.privileges import PrivilegeIsolator
from runrig._internal.agent.isolators.runtime.rdma import RdmaIsolator
from runrig._internal.agent.isolators.runtime.runc import RuncIsolator
from runrig._internal.agent.isolators.runtime.shared_memory import SharedMemoryIsolator
from runrig._internal.agent.isolators.runtime.volumes import VolumeIsolator
from runrig._internal.agent.isolators.taken_ports import TakenPorts
from runrig._internal.agent.isolators.workspaces import Workspaces
from runrig._internal.agent.storage.sandboxes import Sandboxes
from runrig._internal.agent.storage.volumes import VolumeStorage
from runrig._internal.base import logs as logs
from runrig._internal.base.errors import Refusal, StartupError
from runrig._internal.base.logs import Logger
from runrig._internal.resources import Resources
from runrig._internal.validation.container import check_container

_DEFAULT_CONTROLLERS = ("cpu", "memory", "pids")
_MEASURING_DISK = {"disk/du", "posix/disk"}
_NO_CGROUP_FOR_RUNC = (
    "This agent cannot set the container apart: under root, runc makes a cgroup, and the agent's "
    "is not delegated; give its unit Delegate=yes"
)
_log = Logger(__name__)


class Isolation(NamedTuple):
    """An agent's pipeline, and the parts of it that the server talks to directly."""

    pipeline: Pipeline
    disk_guard: DiskGuard
    output_remover: OutputRemover
    tag_resolver: TagResolver


def build_isolation(
    config: IsolationConfig,
    disk_config: DiskConfig,
    work_dir: Path,
    resources: Resources,
    sandboxes: Sandboxes,
    storage: VolumeStorage,
    fetcher: Fetcher,
    inputs: InputFetcher,
    processes: ListProcesses,
) -> Isolation:
    """Build all of an agent's isolators. Raises StartupError if the flags cannot be met."""
    inner_sandbox = config.sandbox_directory
    guard = DiskGuard(sandboxes, processes)
    trash = Trash(work_dir / "trash")
    scratch = ScratchCollector(disk_config, sandboxes, work_dir / "scratch", inner_sandbox)
    collector = SandboxCollector(disk_config, sandboxes)
    outputs = JobOutputIsolator(scratch, trash, inner_sandbox, guard.has_filled_disk)

    # Containers are destroyed backwards, and `outputs` needs the three before it until then.
    isolators: list[Isolator] = [guard, trash, scratch, outputs, collector]
    if limit := log_limit(disk_config, sandboxes.disk):
        isolators.append(LogCap(limit, sandboxes))
    if disk_config.enforce_container_disk_quota or _MEASURING_DISK & (config.isolation or set()):
        isolators.append(DiskQuota(disk_config, storage))
    isolators += [
        fetcher,
        outputs.unpacked,
        inputs,
        TmpdirLinks(str(sandboxes.jobs_root)),
        PermissionMigration(sandboxes, work_dir / "meta" / "sandboxes-closed"),
    ]

    pipeline, images = build_pipeline(config, work_dir, resources, isolators)
    guard.reclaimables += [trash, fetcher.cache, scratch, collector, images]
    return Isolation(pipeline, guard, OutputRemover(sandboxes, scratch, trash), images.resolver)


def build_pipeline(
    config: IsolationConfig,
    work_dir: Path,
    resources: Resources,
    sandbox_isolators: Sequence[Isolator],
) -> tuple[Pipeline, ImageIsolator]:
    """Build the pipeline around `sandbox_isolators`, which fill and watch the sandbox."""
    _check_flags(config)
    has_provider = "docker" in (config.image_providers or ())
    features = Features(config.isolation, {"docker/runtime"} if has_provider else set())
    gpus = offered_gpus(config, resources.scalars.get("gpus", 0) // 1000, work_dir)
    workspaces = Workspaces(work_dir / "workspaces")

    # Controllers that the flags name are required. The others are used if they can be had.
    named = {controller for name, controller in CONTROLLERS.items() if name in features.named}
    enforced = set(_DEFAULT_CONTROLLERS) if features.is_default else named
    hides_gpus = features.allows("gpu/nvidia") and gpus.has_driver and bool(gpus.offered)
    parent = setup.parent_cgroup(config, enforced | ({"devices"} if hides_gpus else set()), named)
    hides_gpus = hides_gpus and parent is not None and "devices" in parent.paths
    privileges = PrivilegeIsolator(config, features)  # It checks flags before a cgroup is made.
    cgroups = setup.build_isolator(config, parent, enforced, work_dir) if parent else None

    # Mesos's own default, posix/mem, limits nothing, so a framework's tasks are spared under it.
    limits_memory = parent is not None and "memory" in parent.paths
    watches_all = not limits_memory and features.is_default and config.launcher != "posix"
    watches_jobs = not (cgroups and cgroups.counts_swap)

    is_rootless = os.geteuid() != 0
    fallback = None if cgroups or is_rootless else setup.cgroup_for_runc(config)
    may_run_runc = bool(cgroups or fallback or is_rootless)
    _log_summary(parent, enforced, len(gpus.offered), hides_gpus, watches_all, may_run_runc)

    def is_watched(launch: Launch) -> bool:
        while launch.parent:  # What runs inside a task counts against it.
            launch = launch.parent
        return watches_jobs if launch.job else watches_all

    def runc_cgroup(launch: Launch, name: str) -> str:
        cgroup = cgroups.place_of(launch) if cgroups else fallback
        if cgroup is None:
            raise LaunchError(_NO_CGROUP_FOR_RUNC, machine_fault=True)
        return cgroup.path_for_runc(name)

    images = ImageIsolator(config, features, workspaces, work_dir)
    isolators: list[Isolator | None] = [
        workspaces,
        MarkIsolator(work_dir),
        ContainerInfoIsolator(config),
        *sandbox_isolators,
        images,
        DockerParameterIsolator(),
        VolumeIsolator(config, features),
        DockerVolumeIsolator(features, workspaces, work_dir, config.docker_volume_chown),
        NamespaceIsolator(config, features, workspaces),
        SharedMemoryIsolator(features),
        NetworkIsolator(config, features, workspaces),
        TakenPorts(resources),
        GpuIsolator(gpus, workspaces, hides_gpus, config, work_dir) if gpus.offered else None,
        RdmaIsolator(features),
        privileges,
        DeviceCheckpoint(workspaces),
        MemoryWatcher(workspaces, is_watched),
        RuncIsolator(features, workspaces, runc_cgroup),
        cgroups,  # Last, so that it is the first to destroy.
    ]
    return Pipeline([each for each in isolators if each is not None]), images


def _check_flags(config: IsolationConfig) -> None:
    """Warn of flags that have no effect, and raise StartupError for those that are wrong."""
    if idle := WITHOUT_EFFECT & (config.isolation or set()):
        logs.notices.warning("--isolation names what has no effect: {}", ", ".join(sorted(idle)))
    if "appc" in (config.image_providers or ()):
        logs.notices.warning("--image_providers names what has no effect: appc")
    if config.network_cni_config_dir and not config.network_cni_config_dir.is_dir():
        raise StartupError(f"--network_cni_config_dir={config.network_cni_config_dir} is missing")
    if config.default_container_info:
        try:
            check_container(config.default_container_info, "--default_container_info")
        except Refusal as refusal:
            raise StartupError(str(refusal)) from None


def _log_summary(
    own: Cgroup | None,
    enforced: Collection[str],
    gpus: int,
    hides_gpus: bool,
    watches_all: bool,
    may_run_runc: bool,
) -> None:
    """Log one line that says what this agent can enforce, and how to get the rest."""
    working = sorted(name for name in enforced if own and name in own.paths)
    version = "no cgroups"
    if own:
        version = "cgroups v2" if UNIFIED in own.paths else "cgroups v1"
    parts = [f"{version}, limiting {', '.join(working) or 'nothing'}"]
    if problem := missing_requirement("docker/runtime"):
        parts.append(f"no images, as {problem}")
    elif not may_run_runc:
        parts.append("no images, as its cgroup is not delegated")
    else:
        parts.append("images without root" if os.geteuid() else "images")
    if "memory" not in working:
        parts.append("memory is watched instead, " + ("for all" if watches_all else "for jobs"))
    if gpus:
        parts.append(f"{gpus} GPUs, kept apart by {'cgroup' if hides_gpus else 'variable alone'}")
    if missing := set(enforced) - set(working):
        parts.append(f"for a cgroup to limit {', '.join(sorted(missing))}, {setup.REMEDY}")
    _log.info("Isolation: {}", "; ".join(parts))
