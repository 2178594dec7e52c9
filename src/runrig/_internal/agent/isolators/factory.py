"""Choosing an agent's isolators, and saying what it can enforce."""

import os
import ssl
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from runrig._internal.agent.config import AgentConfig
from runrig._internal.agent.isolators.cgroups import root
from runrig._internal.agent.isolators.cgroups.cgroup import Cgroup
from runrig._internal.agent.isolators.cgroups.hierarchies import UNIFIED, is_delegated, own_cgroups
from runrig._internal.agent.isolators.cgroups.isolator import CgroupsIsolator
from runrig._internal.agent.isolators.config import IsolationConfig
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
from runrig._internal.agent.isolators.interface import Isolator, Launch, LaunchError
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
from runrig._internal.agent.isolators.workspaces import Workspaces
from runrig._internal.agent.leader import Leader
from runrig._internal.agent.storage.sandboxes import Sandboxes
from runrig._internal.agent.storage.volumes import VolumeStorage
from runrig._internal.base import logs as logs
from runrig._internal.base.errors import Refusal, StartupError
from runrig._internal.base.logs import Logger
from runrig._internal.resources import Resources
from runrig._internal.validation.container import check_container

_DEFAULT_CONTROLLERS = ("cpu", "memory", "pids")
_REMEDY = (
    "start it, and nothing else, in a delegated cgroup, as with"
    " `systemd-run [--user] --scope --property=Delegate=yes runrig agent ...`"
)
_NO_PLACE_FOR_RUNC = (
    "This agent cannot set the container apart: under root, runc makes a cgroup, and the agent's "
    "is not delegated; give its unit Delegate=yes"
)
_log = Logger(__name__)


def build_pipeline(
    config: IsolationConfig,
    work_dir: Path,
    resources: Resources,
    sandbox_isolators: Sequence[Isolator],
) -> Pipeline:
    """`sandbox_isolators` fill and watch the sandbox. Raises `StartupError`."""
    _check_flags(config)
    has_provider = "docker" in (config.image_providers or ())
    features = Features(config.isolation, {"docker/runtime"} if has_provider else set())
    gpus = offered_gpus(config, resources.scalars.get("gpus", 0) // 1000, work_dir)
    workspaces = Workspaces(work_dir / "workspaces")
    named = {controller for name, controller in CONTROLLERS.items() if name in features.named}
    enforced = set(_DEFAULT_CONTROLLERS) if features.is_default else named
    hides_gpus = features.allows("gpu/nvidia") and gpus.has_driver and bool(gpus.offered)
    own = _own_cgroup(config, enforced | ({"devices"} if hides_gpus else set()), named)
    hides_gpus = hides_gpus and own is not None and "devices" in own.paths
    privileges = PrivilegeIsolator(config, features)
    cgroups = _cgroups(config, own, enforced, work_dir) if own else None
    limits_memory = own is not None and "memory" in own.paths
    # Mesos's own default, posix/mem, limits nothing, so a framework's tasks are spared under it.
    watches_all = not limits_memory and features.is_default and config.launcher != "posix"
    watches_jobs = not (cgroups and cgroups.counts_swap)
    bare = None if cgroups or os.geteuid() else _bare_cgroup(config)
    may_run_runc = bool(cgroups or bare or os.geteuid())
    _announce(own, enforced, len(gpus.offered), hides_gpus, watches_all, may_run_runc)

    def runc_cgroup(launch: Launch, name: str) -> str:
        if (place := cgroups.place_of(launch) if cgroups else bare) is None:
            raise LaunchError(_NO_PLACE_FOR_RUNC, machine_fault=True)
        return place.path_for_runc(name)

    return Pipeline(
        [
            workspaces,
            MarkIsolator(work_dir),
            ContainerInfoIsolator(config),
            *sandbox_isolators,
            ImageIsolator(config, features, workspaces, work_dir),
            DockerParameterIsolator(),
            VolumeIsolator(config, features),
            DockerVolumeIsolator(features, workspaces, work_dir, config.docker_volume_chown),
            NamespaceIsolator(config, features, workspaces),
            SharedMemoryIsolator(features),
            NetworkIsolator(config, features, workspaces),
            *(
                [GpuIsolator(gpus, workspaces, hides_gpus, config, work_dir)]
                if gpus.offered
                else []
            ),
            RdmaIsolator(features),
            privileges,
            DeviceCheckpoint(workspaces),
            MemoryWatcher(workspaces, lambda launch: watches_jobs if launch.job else watches_all),
            RuncIsolator(features, workspaces, runc_cgroup),
            *([cgroups] if cgroups else []),  # Last, so that it is the first to destroy.
        ]
    )


def _check_flags(config: IsolationConfig) -> None:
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


def _own_cgroup(
    config: IsolationConfig, wanted: Collection[str], named: Collection[str]
) -> Cgroup | None:
    if config.launcher == "posix" and named:
        raise StartupError("--isolation names cgroups, which --launcher=posix rules out")
    if config.launcher == "posix" or not (wanted or config.launcher):
        return None
    own = root.own_cgroup(config.cgroups_hierarchy, config.cgroups_parent, wanted)
    if config.cgroups_parent:
        _check_parent(config, own, wanted)
    if own and not config.cgroups_parent and own.paths.get(UNIFIED, "").endswith(".service"):
        logs.notices.warning(
            "Under cgroups v2, systemd cannot restart this unit while it has tasks; "
            "give them a unit of their own with --cgroups_parent"
        )
    has_all = "cgroups/all" in (config.isolation or ())  # Which means all that there are.
    missing = [] if has_all else [name for name in named if not (own and name in own.paths)]
    if missing or (own is None and (named or config.launcher)):
        what = f"the {min(missing)} controller" if missing else "cgroups"
        raise StartupError(
            f"--isolation or --launcher asks for {what}, which this agent may not use under "
            f"{config.cgroups_hierarchy}; {_REMEDY}"
        )
    return own


def _check_parent(config: IsolationConfig, own: Cgroup | None, wanted: Collection[str]) -> None:
    hierarchy, parent = config.cgroups_hierarchy, config.cgroups_parent
    if own is None:
        is_there = any(map(os.path.isdir, own_cgroups(hierarchy, parent).values()))
        if is_there and not is_delegated(hierarchy, parent):
            raise StartupError(
                f"--cgroups_parent={parent} is systemd's; name a unit that has Delegate=yes"
            )
        raise StartupError(
            f"--cgroups_parent={parent} is no cgroup under {hierarchy} that this agent may use"
        )
    lacks_some = not set(wanted) <= own.paths.keys()
    if lacks_some and UNIFIED in own.paths and root.is_occupied(own.tracker):
        logs.notices.warning(
            "--cgroups_parent={} has a process of its own, so under cgroups v2 it can limit no "
            "task; have its unit move that to a child, as this release's runrig-tasks.service "
            "does",
            parent,
        )


def _cgroups(
    config: IsolationConfig, own: Cgroup, enforced: Collection[str], work_dir: Path
) -> CgroupsIsolator:
    counts_swap = "memory" in own.paths and (UNIFIED in own.paths or own.counts_swap())
    if config.cgroups_limit_swap and not counts_swap:
        raise StartupError("--cgroups_limit_swap needs a memory cgroup that counts swap")
    try:
        root.sweep(own)
        holder = own.child(root.root_name(config.cgroups_root, work_dir))
        return CgroupsIsolator(config, holder, enforced, work_dir)
    except OSError as error:
        raise StartupError(f"cannot make a cgroup ({error}); add --launcher=posix") from None


def _bare_cgroup(config: IsolationConfig) -> Cgroup | None:
    """The agent's own, for runc to use if the agent makes none. None if that is systemd's."""
    if not is_delegated(config.cgroups_hierarchy, None):
        return None
    own = own_cgroups(config.cgroups_hierarchy)
    return root.cgroup_at(own if set(own) == {UNIFIED} else {})


def _announce(
    own: Cgroup | None,
    enforced: Collection[str],
    gpus: int,
    hides_gpus: bool,
    watches_all: bool,
    may_run_runc: bool,
) -> None:
    working = sorted(name for name in enforced if own and name in own.paths)
    version = (
        "no cgroups" if own is None else "cgroups v2" if UNIFIED in own.paths else "cgroups v1"
    )
    problem = missing_requirement("docker/runtime") or (
        None if may_run_runc else "its cgroup is not delegated"
    )
    parts = [
        f"{version}, limiting {', '.join(working) or 'nothing'}",
        f"no images, as {problem}" if problem else "images" + " without root" * bool(os.geteuid()),
    ]
    if "memory" not in working:
        parts.append("memory is watched instead, " + ("for all" if watches_all else "for jobs"))
    if gpus:
        parts.append(f"{gpus} GPUs, kept apart by {'cgroup' if hides_gpus else 'variable alone'}")
    if missing := set(enforced) - set(working):
        parts.append(f"for a cgroup to limit {', '.join(sorted(missing))}, {_REMEDY}")
    _log.info("Isolation: {}", "; ".join(parts))


_MEASURING = {"disk/du", "posix/disk"}


class Housekeeping(NamedTuple):
    isolators: list[Isolator]
    guard: DiskGuard
    removal: OutputRemover


class UnusedImages:
    def __init__(self, config: AgentConfig, work_dir: Path, pipeline: Pipeline) -> None:
        self.disk = config.docker_store_dir or work_dir / "images"
        self._pipeline = pipeline

    async def reclaim(self, is_enough: Callable[[], bool]) -> None:
        await self._pipeline.prune_images(())


def build_housekeeping(
    config: AgentConfig,
    work_dir: Path,
    sandboxes: Sandboxes,
    storage: VolumeStorage,
    leader: Leader,
    processes: ListProcesses,
) -> Housekeeping:
    trash, collector = Trash(work_dir / "trash"), SandboxCollector(config, sandboxes)
    scratch = ScratchCollector(config, sandboxes, work_dir / "scratch", config.sandbox_directory)
    fetcher = Fetcher(config, work_dir, _cluster_certificates(config), leader)
    guard = DiskGuard(sandboxes, processes)
    guard.reclaimables += [trash, fetcher.cache, scratch, collector]
    outputs = JobOutputIsolator(scratch, trash, config.sandbox_directory, guard.has_filled_disk)
    # Containers are destroyed backwards, and `outputs` needs the three before it until then.
    isolators: list[Isolator] = [guard, trash, scratch, outputs, collector]
    if limit := log_limit(config, sandboxes.disk):
        isolators.append(LogCap(limit, sandboxes))
    if config.enforce_container_disk_quota or _MEASURING.intersection(config.isolation or ()):
        isolators.append(DiskQuota(config, storage))
    isolators += [fetcher, outputs.unpacked, TmpdirLinks(str(sandboxes.jobs_root))]
    isolators.append(PermissionMigration(sandboxes, work_dir / "meta" / "sandboxes-closed"))
    return Housekeeping(isolators, guard, OutputRemover(sandboxes, scratch, trash))


def _cluster_certificates(config: AgentConfig) -> str:
    """Whom the agent trusts to be its master, which serves the snapshots of jobs."""
    context = config.login("", 0).tls
    authorities = context.get_ca_certs(binary_form=True) if context else []
    return "".join(map(ssl.DER_cert_to_PEM_cert, authorities)) + (config.own_certificate or "")
