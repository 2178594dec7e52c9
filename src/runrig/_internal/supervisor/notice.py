"""Offering a job's notice to its processes, in a helper of its own."""

from __future__ import annotations

import os
import time

from runrig._internal.supervisor.catchers import is_ready_for
from runrig._internal.supervisor.tree import birth_of, parent_of, send_signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

TITLE = "task-notice"

_LONGEST_OFFER_SECONDS = 600.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 0.5
_INFANCY_SECONDS = 0.04  # Between fork and exec, a process still has its parent's handlers.
_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")


def offer(number: int, seconds: float | None, processes: Callable[[], list[int]]) -> None:
    """Signal each process once, when it is ready, since a program takes a while to start.

    What a process starts after it has had the signal is its answer, and is left alone.
    `seconds` is how long the notice stands, and `processes` lists parents before their children.
    """
    offered = _LONGEST_OFFER_SECONDS if seconds is None else min(seconds, _LONGEST_OFFER_SECONDS)
    deadline, pause = time.monotonic() + max(offered, _LONGEST_PAUSE), _SHORTEST_PAUSE
    told: dict[tuple[int, int], float] = {}  # By pid and birth, when.
    while time.monotonic() < deadline and (members := processes()):
        now = time.clock_gettime(time.CLOCK_BOOTTIME)
        known_since: dict[int | None, float] = {}  # When it, or one above it, was first told.
        ready = []
        for pid in members:
            if (birth := birth_of(pid)) is None:
                continue
            above, born = known_since.get(parent_of(pid), now), birth / _TICKS_A_SECOND
            known_since[pid] = min(above, told.get((pid, birth), above))
            is_due = (pid, birth) not in told and born < min(above, now - _INFANCY_SECONDS)
            if is_due and is_ready_for(pid, number):
                ready.append((pid, birth))
        for pid, birth in reversed(ready):  # A shell may exit at once, and orphan the rest.
            if birth_of(pid) == birth:
                send_signal(pid, number)
                told[pid, birth] = now - 1 / _TICKS_A_SECOND
        time.sleep(pause)
        pause = min(1.2 * pause, _LONGEST_PAUSE)
