"""Asking systemd for a cgroup, for a cluster that is started from a shell."""

import contextlib
import os
import secrets
import subprocess
import time
from pathlib import Path, PurePosixPath

from runrig._internal.agent.host import systemd
from runrig._internal.agent.host.cgroup_membership import UNIFIED, memberships
from runrig._internal.agent.isolators.cgroups import v2
from runrig._internal.agent.isolators.cgroups.cgroup import read
from runrig._internal.agent.isolators.cgroups.hierarchies import (
    is_delegated,
    is_users_manager,
    own_cgroups,
    systemd_cgroup,
)
from runrig._internal.agent.isolators.cgroups.root import own_cgroup
from runrig._internal.agent.isolators.config import IsolationConfig
from runrig._internal.base.logs import Logger

_MOVE_TIMEOUT = 10.0
_NO_LIMIT = str(2**64 - 1)
_log = Logger(__name__)


def move_to_delegated_cgroup(config: IsolationConfig, *, keep_session: bool) -> None:
    """Move this process to a delegated scope of its own, if it needs one and may have one.

    Call it before starting any other process, which would be in the way.

    A user's systemd stops, with all its scopes, once no login session has a process. So with
    `keep_session`, one stays behind for as long as this one lives, as this would have under nohup.
    """
    is_posix = config.launcher == "posix"
    if config.cgroups_parent or (is_posix and os.geteuid()):  # Under root, runc still needs one.
        return
    hierarchy = config.cgroups_hierarchy
    path = own_cgroups(hierarchy).get(UNIFIED)
    is_shared = path and set(read(path, "cgroup.procs").split()) - {str(os.getpid())}
    if is_shared or not is_delegated(hierarchy, None):
        if not _may_leave(hierarchy):
            return
        keeper = _start_session_keeper() if keep_session and os.geteuid() else None
        if not _move_to_new_scope():
            if keeper is not None:
                os.close(keeper)
            return
    if not is_posix:
        own_cgroup(hierarchy, None, v2.CONTROLLERS)


def _start_session_keeper() -> int:
    """Start a process that stays in the login session. Closing the descriptor returned ends it."""
    theirs, ours = os.pipe()
    with contextlib.suppress(OSError):
        command = ["/bin/sh", "-c", "exec 3<&0; read runrig_local_has_ended <&3 &"]
        quiet = subprocess.DEVNULL
        subprocess.run(
            command, stdin=theirs, stdout=quiet, stderr=quiet, cwd="/", start_new_session=True
        )
    os.close(theirs)
    return ours


def _may_leave(hierarchy: Path) -> bool:
    """Whether this process may leave its cgroup: only a scope without limits, as a terminal's.

    A service, a limited scope or a batch system's cgroup is meant to hold all that starts in it.
    """
    place, own = systemd_cgroup(), own_cgroups(hierarchy)
    would_help = os.geteuid() == 0 or "pids" not in own  # Under v1, a user gets no controller.
    is_scope = place.suffix == ".scope" and systemd.is_running()
    return is_scope and would_help and not _has_limits(own, place)


def _move_to_new_scope() -> bool:
    """Ask systemd to put this process, alone, in a delegated scope. Return whether it has."""
    old, is_users = systemd_cgroup(), os.geteuid() != 0
    name = f"runrig-local-{secrets.token_hex(4)}.scope"
    properties = [
        ("Description", "s", "Runrig's local cluster"),
        ("PIDs", "au", "1", str(os.getpid())),
        ("Delegate", "b", "true"),  # With this, an OOM kill does not stop it.
        ("TasksMax", "t", _NO_LIMIT),
        ("CollectMode", "s", "inactive-or-failed"),
    ]
    if old.parent.suffix == ".slice" and is_users == any(map(is_users_manager, old.parents)):
        properties.append(("Slice", "s", old.parent.name))
    command = [
        *("busctl", "--user" if is_users else "--system", "call", "org.freedesktop.systemd1"),
        *("/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager", "StartTransientUnit"),
        *("ssa(sv)a(sa(sv))", name, "fail", str(len(properties))),
        *(word for each in properties for word in each),
        "0",
    ]
    deadline = time.monotonic() + _MOVE_TIMEOUT
    try:
        systemd.run_command(command)
    except (OSError, subprocess.SubprocessError) as error:
        _log.info("systemd gives no cgroup: {}", getattr(error, "stderr", None) or error)
        return False
    while (
        systemd_cgroup().name != name and time.monotonic() < deadline
    ):  # It has only queued the move.
        time.sleep(0.005)
    return systemd_cgroup().name == name


def _has_limits(own: dict[str, str], scope: PurePosixPath) -> bool:
    found = memberships()
    if any(path not in (scope, *scope.parents) for path in found.values()):
        return True  # Under v1, something other than systemd has put it there.
    files = ("memory.max", "memory.high", "memory.limit_in_bytes", "cpu.max", "cpu.cfs_quota_us")
    directories = [path for name, path in own.items() if found[name] == scope]
    values = (read(path, name).partition(" ")[0].strip() for path in directories for name in files)
    is_pinned = any(read(path, "cpuset.cpus").strip() for path in directories)
    return is_pinned or any(value.isdecimal() and int(value) < 2**62 for value in values)
