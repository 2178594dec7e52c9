"""Running as a systemd service."""

import asyncio
import logging
import os
import subprocess
from pathlib import Path

_SPARING_MODES = ("process", "none")
_log = logging.getLogger(__name__)


async def check_kill_mode() -> None:
    """By default systemd kills a stopped unit's whole cgroup, with the supervisor and the tasks."""
    if "INVOCATION_ID" not in os.environ:
        return
    unit = unit_in(Path("/proc/self/cgroup").read_text())
    mode = await asyncio.to_thread(kill_mode_of, unit) if unit else None
    if mode not in (None, *_SPARING_MODES):
        _log.warning(
            "The unit %s has KillMode=%s, so restarting it kills checkpointed tasks too; "
            "give it KillMode=process and Delegate=yes",
            unit,
            mode,
        )


def unit_in(cgroups: str) -> str | None:
    """The system service that a process with this /proc/PID/cgroup is in."""
    paths = [line.rpartition(":")[2] for line in cgroups.splitlines() if "/user.slice/" not in line]
    names = (name for path in paths for name in reversed(path.split("/")))
    return next((name for name in names if name.endswith(".service")), None)


def kill_mode_of(unit: str) -> str | None:
    command = ["systemctl", "show", "--property=KillMode", "--value", "--", unit]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError) as error:
        _log.warning("Cannot ask systemd how it stops the unit %s: %s", unit, error)
        return None
    return answer.stdout.strip()
