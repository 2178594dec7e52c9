"""The mark by which an agent knows its containers' processes, wherever they have got to."""

import hashlib
from pathlib import Path

from runrig._internal.agent.isolators.interface import Isolator, Launch
from runrig._internal.supervisor.linux.markers import VARIABLE


def mark_of(work_dir: Path) -> str:
    """The same for each agent that uses this very directory in one boot, and for no other."""
    status = work_dir.stat()
    return hashlib.sha256(f"{status.st_dev}:{status.st_ino}".encode()).hexdigest()[:16]


class MarkIsolator(Isolator):
    def __init__(self, work_dir: Path) -> None:
        self._agent = mark_of(work_dir)

    def prepare(self, launch: Launch) -> None:
        launch.environment[VARIABLE] = f"{self._agent}:{launch.id}"
