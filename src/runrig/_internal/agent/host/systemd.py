"""What the agent asks systemd: about its own unit, and whether the machine is shutting down."""

import asyncio
import contextlib
import os
import subprocess
from collections.abc import Iterable
from pathlib import PurePosixPath

from runrig._internal.agent.host.cgroup_membership import memberships
from runrig._internal.base.logs import Logger
from runrig._internal.base.text_files import read_kernel_text

_KILL_MODES_THAT_LEAVE_TASKS = ("process", "none")
_log = Logger(__name__)


async def check_kill_mode() -> None:
    """Warn if restarting the agent's unit would kill its tasks.

    By default systemd kills a stopped unit's whole cgroup, with the supervisor and the tasks.
    """
    if "INVOCATION_ID" not in os.environ:
        return
    unit = unit_in(memberships().values())
    mode = await asyncio.to_thread(property_of, unit, "KillMode") if unit else None
    if mode not in (None, *_KILL_MODES_THAT_LEAVE_TASKS):
        _log.warning(
            "The unit {} has KillMode={}, so restarting it kills checkpointed tasks too; give it "
            "KillMode=process and Delegate=yes",
            unit,
            mode,
        )


async def is_shutting_down() -> bool:
    """Whether the machine is shutting down. That and a stop of the agent both arrive as SIGTERM.

    Without systemd this is False, and the supervisor judges the tasks' exits afterwards.
    """
    try:
        await asyncio.to_thread(run_command, ["systemctl", "is-system-running"])
    except subprocess.CalledProcessError as error:  # So it does for any state but "running".
        return bool(error.stdout.strip() == "stopping")
    except (OSError, subprocess.SubprocessError):
        pass
    return False


def unit_in(cgroups: Iterable[PurePosixPath]) -> str | None:
    """Return the system service that a process in these cgroups belongs to."""
    paths = [path for path in cgroups if "user.slice" not in path.parts]
    names = (name for path in paths for name in reversed(path.parts))
    return next((name for name in names if name.endswith(".service")), None)


def is_running() -> bool:
    """Whether systemd manages this machine, and shares our pid namespace."""
    with contextlib.suppress(OSError):
        is_first = read_kernel_text("/proc/1/comm") == "systemd\n"
        if not is_first or os.readlink("/proc/self") != str(os.getpid()):
            return False
    return os.path.isdir("/run/systemd/system")


def property_of(unit: str, name: str, *, is_users: bool = False) -> str | None:
    """Return a unit's property, or None if systemd does not say. `is_users` asks the user's own."""
    manager = ["--user"] if is_users else []
    try:
        return run_command(
            ["systemctl", *manager, "show", f"--property={name}", "--value", "--", unit]
        )
    except (OSError, subprocess.SubprocessError) as error:
        _log.warning("Cannot ask systemd for {} of the unit {}: {}", name, unit, error)
        return None


def run_command(command: list[str]) -> str:
    """Run one of systemd's programs, and return its output. Raises OSError or SubprocessError."""
    # Without this, as under cron, they do not find the user's manager.
    environment = {"XDG_RUNTIME_DIR": f"/run/user/{os.geteuid()}", **os.environ}
    return subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        env=environment,
        timeout=10,
        check=True,
    ).stdout.strip()
