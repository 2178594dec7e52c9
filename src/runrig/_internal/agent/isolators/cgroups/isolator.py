"""A cgroup for each container.

Containers' cgroups lie beneath the agent's root cgroup (`root`), and a nested container's beneath
its parent's. The names follow from the containers' ids, so a restarted agent finds them by listing,
and kills what is in those that it does not know. Only the roots are recorded, in
`meta/cgroups.json`, since an agent that is restarted from another shell gets another root.

Under v2 the kernel kills the whole container at an OOM. Under v1 it kills one process, so the agent
listens on an eventfd, and has the rest killed.
"""

import asyncio
import contextlib
import json
import os
import time
from collections.abc import Collection, Hashable, Mapping
from pathlib import Path
from typing import Any

from runrig._internal.agent.container_types import Limitation, Measurement
from runrig._internal.agent.isolators.cgroups import limits
from runrig._internal.agent.isolators.cgroups.cgroup import CONTAINER_PREFIX, Cgroup
from runrig._internal.agent.isolators.cgroups.peak import PeakMemory
from runrig._internal.agent.isolators.cgroups.pool import CgroupPool
from runrig._internal.agent.isolators.cgroups.root import cgroup_at, claim, reclaim
from runrig._internal.agent.isolators.cgroups.v1 import CgroupV1
from runrig._internal.agent.isolators.config import IsolationConfig
from runrig._internal.agent.isolators.devices import EVERY_DEVICE, USUAL_DEVICES, allowed_devices
from runrig._internal.agent.isolators.interface import Isolator, Launch, OnLimitation, Waiting
from runrig._internal.agent.isolators.workspaces import file_name, write_atomically
from runrig._internal.base.backoff import Backoff
from runrig._internal.base.logs import Logger

_KILL_TIMEOUT = 60.0  # With a process that SIGKILL does not end.
_OOM_CHECK_DELAYS = (
    0.01,
    0.1,
    1.0,
    5.0,
)  # The event comes before the kernel has chosen its victim.
_MIN_SAMPLE_INTERVAL, _SAMPLE_INTERVAL_PER_TASK = (
    0.1,
    0.01,
)  # Of memory: at least, and for each task.
_log = Logger(__name__)


class CgroupsIsolator(Isolator):
    """Gives each container a cgroup with its limits, and kills what is left there at the end."""

    def __init__(
        self, config: IsolationConfig, root: Cgroup, enforced: Collection[str], work_dir: Path
    ) -> None:
        """With "devices" among the `enforced` controllers, only listed devices are allowed."""
        self._config = config
        self._root = root
        self._enforced = enforced
        self._record = work_dir / "meta/cgroups.json"
        self._max_processes = config.cgroups_pids_limit or limits.default_process_limit()
        self._allowed_devices = allowed_devices(config.allowed_devices).values()
        self._cgroups: dict[str, Cgroup] = {}
        self._oom_eventfds: dict[str, int] = {}
        self._roots, self._locks = [root], [claim(root)]
        for earlier in self._earlier_roots():
            if earlier.tracker == root.tracker:  # With other controllers.
                self._roots.append(earlier)
            elif (lock := reclaim(earlier, work_dir)) is not None:
                self._roots.append(earlier)
                self._locks.append(lock)
        root.delegate()
        self._pool = CgroupPool(root) if isinstance(root, CgroupV1) else None
        self._pool_keys: dict[str, Hashable] = {}  # Of the containers whose cgroups may be reused.
        self._peaks: dict[str, PeakMemory] = {}  # Of the tasks of jobs.
        self._sampler: asyncio.TimerHandle | None = None

    def place_of(self, launch: Launch) -> Cgroup:
        """Return the cgroup that a container has, or will have."""
        parent = launch.parent and self._cgroups.get(launch.parent.id)
        return (parent or self._root).child(_name_of(launch))

    @property
    def counts_swap(self) -> bool:
        return "memory" in self._root.paths and self._root.counts_swap()

    async def recover(self, running: Mapping[str, Launch], report: OnLimitation) -> None:
        self._report = report
        for root in self._roots:
            await self._recover_beneath(root, None, running)
        used = (old for old in self._roots[1:] if _keep_if_used(old, self._root.directories))
        self._roots = [self._root, *used]
        write_atomically(self._record, json.dumps([root.paths for root in self._roots]).encode())

    def prepare(self, launch: Launch) -> None:
        parent = launch.parent and self._cgroups.get(launch.parent.id)
        if launch.kind == "inside":
            launch.setup.cgroups = tuple(parent.join_paths()) if parent else ()
            return
        if parent:
            parent.delegate()
        cgroup = self._cgroups[launch.id] = self.place_of(launch)
        if not self._take_from_pool(launch, cgroup):
            cgroup.create()
            if "pids" in cgroup.paths and "pids" in self._enforced:
                cgroup.limit_processes(self._max_processes)
            self._limit(launch, cgroup, None)
            self._watch(launch, cgroup)
        self._track_peak(launch, cgroup)
        if pool_key := self._pool_key(launch):
            self._pool_keys[launch.id] = pool_key
        if launch.kind != "group":
            launch.setup.cgroups = tuple(cgroup.join_paths())

    def update(self, launch: Launch) -> None:
        self._pool_keys.pop(launch.id, None)
        if cgroup := self._cgroups.get(launch.id):
            self._limit(launch, cgroup, cgroup.memory_limit() if "memory" in cgroup.paths else None)

    def usage(self, launch: Launch) -> dict[str, Any]:
        if (cgroup := self._cgroups.get(launch.id)) is None:
            return {}
        found = cgroup.statistics()
        if "memory" in cgroup.paths and limits.has_limits(launch):
            found["mem_limit_bytes"] = cgroup.memory_limit()
            found["mem_soft_limit_bytes"] = limits.memory_limits(launch)[0]
        found["processes"], found["threads"] = len(cgroup.processes()), cgroup.threads()
        return {field: value for field, value in found.items() if value is not None}

    def measure(self, launch: Launch) -> Measurement | None:
        if (cgroup := self._cgroups.get(launch.id)) is None:
            return None
        memory = cgroup.memory() if "memory" in cgroup.paths else None
        return Measurement(cgroup.cpu_seconds(), memory.held if memory else None)

    def limitation(self, launch: Launch) -> Limitation | None:
        cgroup = self._cgroups.get(launch.id)
        if not (cgroup and "memory" in cgroup.paths and cgroup.oom_kills()):
            return None
        while launch.parent and not limits.has_limits(launch):
            launch = launch.parent
        cgroup = self._cgroups.get(launch.id, cgroup)
        limit = cgroup.memory_limit() or 0
        return limits.memory_limitation(limit, cgroup.peak_memory() or limit)

    def destroy(self, launch: Launch) -> Waiting:
        if (cgroup := self._cgroups.pop(launch.id, None)) is None:
            return None
        if peak := self._peaks.pop(launch.id, None):
            launch.peak_memory_bytes = peak.finish(launch.largest_process_bytes)
        elif "memory" in cgroup.paths:
            launch.peak_memory_bytes = cgroup.peak_memory()
        if self._return_to_pool(launch, cgroup):
            return None
        self._unwatch(launch.id)
        return _kill_and_remove(cgroup) if cgroup.processes() or not cgroup.remove() else None

    async def close(self) -> None:
        if self._sampler:
            self._sampler.cancel()
        if self._pool:
            self._pool.clear()
        for container_id in list(self._oom_eventfds):
            self._unwatch(container_id)
        if not [root for root in self._roots if _keep_if_used(root)]:
            self._record.unlink(missing_ok=True)
        for lock in self._locks:
            os.close(lock)

    def _pool_key(self, launch: Launch) -> Hashable | None:
        """Return a launch's limits, or None if its cgroup is given more, and cannot be reused."""
        if not self._pool or launch.kind != "task" or launch.runc or launch.devices:
            return None
        share, cap = limits.cpu_limits(launch, self._config.cgroups_enable_cfs)
        if cap:  # Its counters never reset.
            return None
        return share, limits.memory_limits(launch), self._limits_swap(launch)

    def _limits_swap(self, launch: Launch) -> bool:
        return bool(launch.job) or self._config.cgroups_limit_swap

    def _take_from_pool(self, launch: Launch, place: Cgroup) -> bool:
        if not (self._pool and (pooled := self._pool.take(self._pool_key(launch)))):
            return False
        self._listen(launch, pooled.eventfd)
        pooled.cgroup.move_to(place)
        return True

    def _return_to_pool(self, launch: Launch, cgroup: Cgroup) -> bool:
        pool_key, eventfd = self._pool_keys.pop(launch.id, None), self._oom_eventfds.get(launch.id)
        if not (pool_key and self._pool and isinstance(cgroup, CgroupV1)):
            return False
        if not self._pool.keep(pool_key, cgroup, eventfd):
            return False
        if eventfd is not None:
            asyncio.get_running_loop().remove_reader(self._oom_eventfds.pop(launch.id))
        return True

    def _earlier_roots(self) -> list[Cgroup]:
        """Return the other roots on record, in which earlier runs may have left containers."""
        with contextlib.suppress(OSError, ValueError):
            recorded = json.loads(self._record.read_bytes())
            return [cgroup_at(paths) for paths in recorded if paths != self._root.paths]
        return []

    async def _recover_beneath(
        self, holder: Cgroup, parent_id: str | None, running: Mapping[str, Launch]
    ) -> None:
        """Adopt the cgroups of running containers beneath `holder`, and remove all others."""
        if not (names := holder.containers()):
            return
        known = {_name_of(one): one for one in running.values() if _parent_id(one) == parent_id}
        for name in names:
            cgroup, launch = holder.child(name), known.get(name)
            if launch is None:
                await _kill_and_remove(cgroup)
            elif launch.id not in self._cgroups and cgroup.exists():
                self._cgroups[launch.id] = cgroup
                self._watch(launch, cgroup)
                self._track_peak(launch, cgroup)
                self._check_oom(launch, ())
                await self._recover_beneath(cgroup, launch.id, running)

    def _limit(self, launch: Launch, cgroup: Cgroup, earlier_memory: int | None) -> None:
        if limits.has_limits(launch) and "cpu" in cgroup.paths:
            cgroup.limit_cpu(*limits.cpu_limits(launch, self._config.cgroups_enable_cfs))
        if limits.has_limits(launch) and "memory" in cgroup.paths:
            soft, hard = limits.memory_limits(launch)
            if hard and earlier_memory:  # Lowering it could kill an executor whose task has ended.
                hard = max(hard, earlier_memory)
            cgroup.limit_memory(soft, hard, self._limits_swap(launch))
        if "devices" in cgroup.paths and launch.kind != "group":
            self._limit_devices(launch, cgroup)

    def _limit_devices(self, launch: Launch, cgroup: Cgroup) -> None:
        if EVERY_DEVICE in launch.devices:
            return
        if "devices" in self._enforced:
            rules = [*USUAL_DEVICES, *self._allowed_devices, *launch.devices]
            cgroup.restrict_devices(rules, allow_others=False)
        elif launch.devices:
            cgroup.restrict_devices(launch.devices, allow_others=True)

    def _track_peak(self, launch: Launch, cgroup: Cgroup) -> None:
        if launch.job and "memory" in cgroup.paths:
            self._peaks[launch.id] = PeakMemory(cgroup)
            if self._sampler is None:
                self._sample_soon()

    def _sample_soon(self) -> None:
        interval = max(_MIN_SAMPLE_INTERVAL, _SAMPLE_INTERVAL_PER_TASK * len(self._peaks))
        self._sampler = asyncio.get_running_loop().call_later(interval, self._sample)

    def _sample(self) -> None:
        self._sampler = None
        for peak in self._peaks.values():
            peak.sample()
        if self._peaks:
            self._sample_soon()

    def _watch(self, launch: Launch, cgroup: Cgroup) -> None:
        if "memory" in cgroup.paths:
            self._listen(launch, cgroup.oom_eventfd())

    def _listen(self, launch: Launch, eventfd: int | None) -> None:
        if eventfd is not None:
            self._oom_eventfds[launch.id] = eventfd
            asyncio.get_running_loop().add_reader(eventfd, self._on_oom_event, launch, eventfd)

    def _unwatch(self, container_id: str) -> None:
        if (eventfd := self._oom_eventfds.pop(container_id, None)) is not None:
            asyncio.get_running_loop().remove_reader(eventfd)
            os.close(eventfd)

    def _on_oom_event(self, launch: Launch, eventfd: int) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(eventfd)
        self._check_oom(launch, _OOM_CHECK_DELAYS)

    def _check_oom(self, launch: Launch, delays: tuple[float, ...]) -> None:
        """Report the container if it has had an OOM kill, or else check again after each delay."""
        if launch.id not in self._oom_eventfds:
            return
        if limitation := self.limitation(launch):
            self._unwatch(launch.id)
            asyncio.get_running_loop().call_soon(self._report, launch.id, limitation)
        elif delays:
            asyncio.get_running_loop().call_later(delays[0], self._check_oom, launch, delays[1:])


def _parent_id(launch: Launch) -> str | None:
    return launch.parent.id if launch.parent else None


def _name_of(launch: Launch) -> str:
    return CONTAINER_PREFIX + file_name(launch.id.removeprefix(f"{_parent_id(launch)}."))


def _keep_if_used(root: Cgroup, in_use: Collection[str] = ()) -> bool:
    """Remove a root that has no containers, and return whether it is still there.

    An earlier root with other controllers can share directories with the present one. Those are
    `in_use`, and stay.
    """
    own = {name: path for name, path in root.paths.items() if path not in in_use}
    return bool(root.containers()) or not cgroup_at(own).remove()


async def _kill_and_remove(cgroup: Cgroup) -> None:
    deadline, backoff = time.monotonic() + _KILL_TIMEOUT, Backoff(0.002, 0.5)
    while cgroup.processes() or not cgroup.remove():
        if time.monotonic() > deadline:
            _log.error("Cannot end the processes in the cgroup {}", cgroup.directories[0])
            return
        cgroup.kill()
        if cgroup.holds_protected():
            _log.warning("Leaving the cgroup {}, which this agent is run from", cgroup.tracker)
            return
        await asyncio.sleep(backoff.next_delay())
