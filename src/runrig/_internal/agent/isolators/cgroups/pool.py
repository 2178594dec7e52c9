"""Emptied v1 cgroups, kept a moment for the next task that has the same limits.

Under v1 a container has several, and making and removing them costs more than a short task does.
Only v1 can rename a cgroup, so every container's still has its own name.
"""

import asyncio
import itertools
import os
from collections.abc import Hashable
from typing import NamedTuple

from runrig._internal.agent.isolators.cgroups.cgroup import subdirectories
from runrig._internal.agent.isolators.cgroups.v1 import CgroupV1

_PREFIX = "spare-"
_MAX_POOLED = 64
_KEPT_SECONDS = 2.0


class PooledCgroup(NamedTuple):
    """An empty cgroup, with the descriptor on which it reports an OOM."""

    cgroup: CgroupV1
    eventfd: int | None


class CgroupPool:
    """The cgroups that wait to be reused. All are removed soon after the first has come."""

    def __init__(self, root: CgroupV1) -> None:
        self._root = root
        self._kept: list[tuple[Hashable, PooledCgroup]] = []
        self._serial = itertools.count()
        self._timer: asyncio.TimerHandle | None = None
        for name in {name for path in root.directories for name in subdirectories(path)}:
            if name.startswith(_PREFIX):
                root.child(name).remove()

    def keep(self, limits: Hashable, cgroup: CgroupV1, eventfd: int | None) -> bool:
        """Take a cgroup in, if it is fit for reuse. If so, `eventfd` is the pool's to close."""
        if len(self._kept) >= _MAX_POOLED or not cgroup.is_reusable():
            return False
        place = self._root.child(f"{_PREFIX}{next(self._serial)}")
        try:
            cgroup.reset_counters()
            cgroup.move_to(place)
        except OSError:
            place.remove()
            return False
        self._kept.append((limits, PooledCgroup(place, eventfd)))
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_KEPT_SECONDS, self.clear)
        return True

    def take(self, limits: Hashable) -> PooledCgroup | None:
        """Hand out the newest cgroup that has these limits, if there is one."""
        for index in reversed(range(len(self._kept))):
            if self._kept[index][0] == limits:
                return self._kept.pop(index)[1]
        return None

    def clear(self) -> None:
        if self._timer:
            self._timer.cancel()
        kept, self._kept, self._timer = self._kept, [], None
        for _, pooled in kept:
            pooled.cgroup.remove()
            if pooled.eventfd is not None:
                os.close(pooled.eventfd)
