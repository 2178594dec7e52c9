"""Detecting the machine's resources, for those that `--resources` leaves out."""

import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from runrig._internal.agent.host.cgroup_membership import UNIFIED, memberships
from runrig._internal.base import logs as logs
from runrig._internal.base.text_files import read_kernel_text
from runrig._internal.resources import Resources, from_wire
from runrig._internal.resources.text import DeclaredResources
from runrig.wire import mesos

_DEFAULT_PORTS = mesos.Value.Ranges((mesos.Value.Range(31000, 32000),))
_DRIFT = 0.02  # A new kernel, or a file system such as ZFS, moves the totals a little.
_USUAL_NAMES = {
    "cpus": ("cpus", "cpu", "cores"),
    "mem": ("mem", "memory", "ram"),
    "disk": ("disk", "disks"),
    "gpus": ("gpus", "gpu"),
    "ports": ("ports", "port"),
}


def complete_resources(
    declared: DeclaredResources,
    default_role: str,
    work_dir: Path,
    earlier: Resources,
    gpus: int = 0,
) -> Resources:
    """Return the declared resources, with the detected amount of each that is left out.

    `earlier` is what the agent had when it last ran. An amount that has shrunk only a little keeps
    its earlier value, so that it does not count as a change of configuration.
    """
    _warn_of_near_names(declared)
    detectors: dict[str, Callable[[], float]] = {
        "cpus": usable_cpus,
        "mem": lambda: _minus_headroom(usable_memory() >> 20, 1024),
        "disk": lambda: _minus_headroom(shutil.disk_usage(work_dir).total >> 20, 5 * 1024),
    }
    found = []
    for name, detect in detectors.items():
        if name not in declared.names:
            amount, before = detect(), earlier.scalars.get(name, 0) / 1000
            drifted = before * (1 - _DRIFT) < amount < before
            scalar = mesos.Value.Scalar(before if drifted else amount)
            found.append(mesos.Resource(name, "SCALAR", scalar=scalar, role=default_role))
    if gpus and "gpus" not in declared.names:
        scalar = mesos.Value.Scalar(gpus)
        found.append(mesos.Resource("gpus", "SCALAR", scalar=scalar, role=default_role))
    if "ports" not in declared.names:
        found.append(mesos.Resource("ports", "RANGES", ranges=_DEFAULT_PORTS, role=default_role))
    return declared.resources(default_role) + from_wire(tuple(found))


def _warn_of_near_names(declared: DeclaredResources) -> None:
    """Warn of a likely typo. Any name is a valid resource, so `cpu:4` would go unnoticed."""
    for name in sorted(declared.names):
        for usual, near in _USUAL_NAMES.items():
            if name.lower() in near and usual not in declared.names:
                logs.notices.warning("--resources names {!r}; did you mean {!r}?", name, usual)


def usable_cpus(root: Path = Path("/")) -> float:
    """Return how many CPUs the agent's affinity and its cgroups' quotas allow."""
    cpus = float(len(os.sched_getaffinity(0)))
    for group in _cgroups(root, "cpu"):
        words = _read_words(group / "cpu.max") or (
            _read_words(group / "cpu.cfs_quota_us") + _read_words(group / "cpu.cfs_period_us")
        )
        if len(words) == 2 and words[0].isdecimal():
            cpus = min(cpus, int(words[0]) / int(words[1]))
    return cpus


def usable_memory(root: Path = Path("/")) -> int:
    """Return the machine's memory in bytes, or the lowest limit of the agent's cgroups."""
    limits = [
        int(word)
        for group in _cgroups(root, "memory")
        for word in _read_words(group / "memory.max") + _read_words(group / "memory.limit_in_bytes")
        if word.isdecimal()
    ]
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *limits])


def _minus_headroom(megabytes: int, headroom: int) -> float:
    """Return what is left for tasks. The system keeps its headroom, or half if that is less."""
    return max(megabytes - headroom, megabytes // 2)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yield the agent's cgroup and those above it, under both versions."""
    for name, path in memberships(root / "proc/self/cgroup").items():
        if name in (UNIFIED, controller):
            mount, group = root / "sys/fs/cgroup" / name, path.relative_to("/")
            yield from (mount / ancestor for ancestor in (group, *group.parents))


def _read_words(path: Path) -> list[str]:
    return _read(path).split()


def _read(path: Path) -> str:
    try:
        return read_kernel_text(path)
    except OSError:
        return ""
