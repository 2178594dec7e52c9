"""What a task needs for InfiniBand and RoCE: their devices, and memory that it may lock."""

import contextlib
import glob
import os
import resource
from collections.abc import Mapping

from runrig._internal.agent.isolators.devices import DeviceRule, rule_for
from runrig._internal.agent.isolators.features import Features
from runrig._internal.agent.isolators.interface import Isolator, Launch, OnLimitation
from runrig._internal.agent.isolators.runtime import capabilities
from runrig._internal.base import logs as logs

_DIRECTORY = "/dev/infiniband"
_DEVICES = ("uverbs*", "rdma_cm")  # Not umad* and issm*, which manage the fabric.
_KERNEL_DEFAULT_LIMITS = (64 * 2**10, 8 * 2**20)  # The defaults before and since Linux 5.16.


class RdmaIsolator(Isolator):
    """Gives containers the RDMA devices, and the agent's limit on locked memory.

    A container with a network of its own gets no devices, since RDMA would bypass it.
    """

    def __init__(self, features: Features) -> None:
        self._denies_by_default = "cgroups/devices" in features.named
        self._limit = _raise_locked_memory()
        self._may_raise = os.geteuid() == 0 and "SYS_RESOURCE" in capabilities.held()
        if 0 <= self._limit <= max(_KERNEL_DEFAULT_LIMITS) and _devices():
            logs.notices.warning(
                "Tasks may lock only {} KiB, too little for RDMA; raise the agent's `ulimit -l`",
                self._limit >> 10,
            )

    async def recover(self, running: Mapping[str, Launch], report: OnLimitation) -> None:
        """Restore the rules of plain processes. `DeviceCheckpoint` has those that runc runs."""
        for launch in running.values():
            if self._denies_by_default and not launch.devices:
                launch.devices += tuple(_devices().values())

    def prepare(self, launch: Launch) -> None:
        if launch.kind == "group" or not (devices := _devices()):
            return
        if self._may_raise:  # The supervisor may be older than the agent's limit.
            limit = ("RLIMIT_MEMLOCK", self._limit, self._limit)
            launch.setup.rlimits = (limit, *launch.setup.rlimits)
        if launch.network_namespace:
            return
        if launch.has_image:
            launch.require_runc().device_nodes |= {path: path for path in devices}
        if launch.has_image or self._denies_by_default:
            launch.devices += tuple(devices.values())


def _devices() -> dict[str, DeviceRule]:
    if not os.access(_DIRECTORY, os.F_OK):
        return {}
    rules = {}
    for pattern in _DEVICES:
        for path in sorted(glob.glob(f"{_DIRECTORY}/{pattern}")):
            with contextlib.suppress(OSError):
                rules[path] = rule_for(path, "rw")
    return rules


def _raise_locked_memory() -> int:
    """Raise the agent's limit on locked memory, which tasks inherit, and return it.

    A hard limit that somebody has chosen is kept.
    """
    hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))
        if hard in _KERNEL_DEFAULT_LIMITS:
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY,) * 2)
    return resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
