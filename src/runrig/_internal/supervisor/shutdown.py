"""Which exits the machine's shutdown may have caused, when no agent was there to see it.

A shutdown sends SIGTERM to every process, and a task may answer by exiting with 0. So after a
reboot, an exit that no agent saw and that SIGTERM could explain is struck from the journal, and
the task counts as lost with its machine.
"""

from __future__ import annotations

import os
import signal
import time

from runrig._internal.supervisor.linux.processes import process_tree
from runrig._internal.supervisor.notices import has_handler

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping
    from typing import Any

    from runrig._internal.supervisor.container import Container

_LOOK_SECONDS = 0.2
_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGKILL)
_SHELL_OFFSET = 128
# A shell whose child is signalled first can exit with 0 before its own turn comes.
_TOGETHER_SECONDS = 1.0


def watch(containers: Iterable[Container]) -> None:
    """Call before each reaping, while there is no agent."""
    now = time.time()
    for container in containers:
        if container.is_running:
            outcome = container.outcome
            is_due = now // _LOOK_SECONDS != outcome.get("unattended_at", 0) // _LOOK_SECONDS
            outcome["unattended_at"] = now
            if is_due and not outcome.get("catches_sigterm"):
                handlers = (has_handler(pid, signal.SIGTERM) for pid in process_tree(container.pid))
                outcome["catches_sigterm"] = any(handlers)


def stop_watching(containers: Iterable[Container]) -> None:
    """An agent has come."""
    for container in containers:
        container.outcome.pop("unattended_at", None)


def cut_short(entries: Mapping[str, dict[str, Any]]) -> list[str]:
    """Of the journal's entries from before a reboot, those whose exits are not to be believed."""
    unseen = {name: entry for name, entry in entries.items() if _is_in_doubt(entry)}
    signs = [entry["unattended_at"] for entry in unseen.values() if _fits_sigterm(entry)]
    return [
        name
        for name, entry in unseen.items()
        if any(abs(entry["unattended_at"] - sign) < _TOGETHER_SECONDS for sign in signs)
    ]


def _is_in_doubt(entry: dict[str, Any]) -> bool:
    has_finished = entry.get("is_done") and entry.get("wait_status") == 0
    has_own_cause = any(entry.get(key) for key in ("was_terminated", "expired", "failure", "fault"))
    return "unattended_at" in entry and not (has_finished or has_own_cause)


def _fits_sigterm(entry: dict[str, Any]) -> bool:
    if entry.get("catches_sigterm") or (status := entry.get("wait_status")) is None:
        return True
    if os.WIFSIGNALED(status):
        return os.WTERMSIG(status) in _SIGNALS
    return os.WEXITSTATUS(status) - _SHELL_OFFSET in _SIGNALS
