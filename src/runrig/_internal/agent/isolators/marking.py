"""Marking containers' processes with a variable, by which the agent finds those that stray."""

import hashlib
from pathlib import Path

from runrig._internal.agent.isolators.interface import Isolator, Launch
from runrig._internal.supervisor.linux.markers import VARIABLE


def mark_of(work_dir: Path) -> str:
    """Return an agent's mark, which only agents in this very directory share, within one boot."""
    status = work_dir.stat()
    return hashlib.sha256(f"{status.st_dev}:{status.st_ino}".encode()).hexdigest()[:16]


class MarkIsolator(Isolator):
    """Puts the agent's mark and the container's id in each container's environment."""

    def __init__(self, work_dir: Path) -> None:
        self._agent = mark_of(work_dir)

    def prepare(self, launch: Launch) -> None:
        launch.environment[VARIABLE] = f"{self._agent}:{launch.id}"
