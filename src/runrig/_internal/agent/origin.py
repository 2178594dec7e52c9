"""Telling an agent's own work directory from a copy of another agent's, as in a machine image.

The store records where it was last opened. A copy joins as a new agent, with the volumes and the
output but none of the tasks.
"""

import contextlib
import hashlib
import os
import socket
from collections.abc import Mapping
from pathlib import Path

import msgspec

from runrig._internal.agent.config import AgentConfig
from runrig._internal.base.logs import Logger
from runrig._internal.supervisor.journal import this_boot

KEY = "origin"
COPIED_KEY = "copied"  # It stays for good, since the ids from before are another agent's.
# The first that can be read. Images are often cloned with their machine-id.
_MACHINE_IDS = (Path("/sys/class/dmi/id/product_uuid"), Path("/etc/machine-id"))
_log = Logger(__name__)


class Origin(msgspec.Struct, frozen=True):
    machine: str
    hostname: str
    path: str
    boot: str
    device: int
    inode: int

    @classmethod
    def of(cls, config: AgentConfig, work_dir: Path) -> "Origin":
        # A name from DNS could differ at the next start, and so could a laptop's own.
        is_fixed = config.hostname or config.effective_hostname == "localhost"
        hostname = config.effective_hostname if is_fixed else socket.gethostname()
        status = work_dir.stat()
        return cls(_machine(), hostname, str(work_dir), this_boot(), status.st_dev, status.st_ino)

    @property
    def instance(self) -> str:
        """No two directories that exist at one time have the same."""
        return f"{self.boot}/{self.device}/{self.inode}"

    def is_copy_of(self, earlier: "Origin") -> bool:
        """A directory that was moved, or restored to its own place, is no copy."""
        if self.instance == earlier.instance:
            return False
        if (self.machine, self.hostname) != (earlier.machine, earlier.hostname):
            return True
        if self.path == earlier.path:
            return False
        original = Path(earlier.path, "meta")
        return os.path.exists(original) and not original.samefile(Path(self.path, "meta"))


def is_copy(here: Origin, records: Mapping[str, bytes]) -> bool:
    """Whether the store was last opened somewhere else. Raises ValueError if it is damaged."""
    earlier = msgspec.json.decode(records[KEY], type=Origin) if KEY in records else here
    if found := here.is_copy_of(earlier):
        _log.warning(
            "The work directory is a copy of {} on {}, so this agent joins as a new one",
            earlier.path,
            earlier.hostname,
        )
    return found


def _machine() -> str:
    for path in _MACHINE_IDS:
        with contextlib.suppress(OSError):
            return hashlib.sha256(path.read_bytes()).hexdigest()  # Both are confidential.
    return ""
