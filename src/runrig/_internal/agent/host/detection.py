"""What the machine has of the resources that `--resources` leaves out."""

import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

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
    """`earlier` is what the agent had when it last ran."""
    _warn_of_near_names(declared)
    detectors: dict[str, Callable[[], float]] = {
        "cpus": usable_cpus,
        "mem": lambda: _less_headroom(usable_memory() >> 20, 1024),
        "disk": lambda: _less_headroom(shutil.disk_usage(work_dir).total >> 20, 5 * 1024),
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
    """Any name is a valid resource, so `cpu:4` would go unnoticed."""
    for name in sorted(declared.names):
        for usual, near in _USUAL_NAMES.items():
            if name.lower() in near and usual not in declared.names:
                logs.notices.warning("--resources names {!r}; did you mean {!r}?", name, usual)


def usable_cpus(root: Path = Path("/")) -> float:
    cpus = float(len(os.sched_getaffinity(0)))
    for group in _cgroups(root, "cpu"):
        words = _words(group / "cpu.max") or (
            _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        )
        if len(words) == 2 and words[0].isdecimal():
            cpus = min(cpus, int(words[0]) / int(words[1]))
    return cpus


def usable_memory(root: Path = Path("/")) -> int:
    limits = [
        int(word)
        for group in _cgroups(root, "memory")
        for word in _words(group / "memory.max") + _words(group / "memory.limit_in_bytes")
        if word.isdecimal()
    ]
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *limits])


def _less_headroom(megabytes: int, headroom: int) -> float:
    """The system keeps its headroom, or half if that is less."""
    return max(megabytes - headroom, megabytes // 2)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The agent's cgroup and those above it, under both versions."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / ancestor for ancestor in (group, *group.parents))


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return read_kernel_text(path)
    except OSError:
        return ""
