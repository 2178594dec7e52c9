"""Writing a launch's `RuncOptions` as the config.json of the OCI runtime specification."""

import os
import stat
from pathlib import Path
from typing import Any

from runrig._internal.agent.host.users import Account
from runrig._internal.agent.isolators.devices import ANY, EVERY_DEVICE, USUAL_DEVICES, DeviceRule
from runrig._internal.agent.isolators.interface import Launch
from runrig._internal.agent.isolators.job_launch import stack_limits, umask_of
from runrig._internal.agent.isolators.runc_options import RuncOptions
from runrig._internal.agent.isolators.runtime.privileges import UNLIMITED, bounding_set
from runrig._internal.supervisor.messages import Bind

_MASKED = """
    /proc/acpi /proc/asound /proc/kcore /proc/keys /proc/latency_stats /proc/sched_debug /proc/scsi
    /proc/timer_list /proc/timer_stats /sys/firmware /sys/devices/virtual/powercap
"""
_READ_ONLY = "/proc/bus /proc/fs /proc/irq /proc/sys /proc/sysrq-trigger"
_RESTRICTED = ("nosuid", "noexec", "nodev")

Document = dict[str, Any]


def container(
    launch: Launch, binds: list[Bind], workspace: Path, cgroup: str | None, all_devices: bool
) -> Document:
    """Return a container's whole specification. Without `cgroup`, it is a rootless one."""
    runc, rootless = launch.require_runc(), cgroup is None
    namespaces = {"mount": None, **runc.namespaces}
    if has_init(runc):
        namespaces["pid"] = f"{workspace}/pins/pid"
    linux: Document = {
        "namespaces": [{"type": kind, "path": path} for kind, path in namespaces.items()],
        "devices": [_node(path, source) for path, source in runc.device_nodes.items()],
        "rootfsPropagation": "rshared" if any(bind.bidirectional for bind in binds) else "rslave",
        "seccomp": runc.seccomp,
        "sysctl": runc.sysctls,
    }
    if cgroup:
        linux |= {"cgroupsPath": cgroup, "resources": _resources(launch, all_devices)}
    if runc.layers and not runc.privileged:
        linux |= {"maskedPaths": _MASKED.split(), "readonlyPaths": _READ_ONLY.split()}
    runc_binds = [
        _bind(f"{workspace}/pins/{index}", bind.target, "ro" if bind.read_only else "rw")
        for index, bind in enumerate(binds)
        if bind.is_left_to_runc
    ]
    return {
        "ociVersion": "1.0.2",
        "root": {"path": "rootfs", "readonly": runc.read_only_root},
        "hostname": runc.hostname,
        "process": _process(launch, runc),
        "mounts": [*_system_mounts(runc, rootless), *runc_binds],
        "hooks": runc.hooks,
        "linux": linux,
    }


def has_init(runc: RuncOptions) -> bool:
    """Whether another process than its command is to be process 1 of its pid namespace."""
    return runc.needs_init and "pid" in runc.namespaces


def command_of(launch: Launch) -> Document:
    """Return the part of a process that a session does not take from its parent."""
    size = launch.container and launch.container.tty_info and launch.container.tty_info.window_size
    return {
        "args": [launch.program, *launch.arguments[1:]],
        "env": [f"{name}={value}" for name, value in launch.environment.items()],
        "terminal": launch.terminal,
        "consoleSize": {"height": size.rows, "width": size.columns} if size else None,
    }


def user_of(account: Account | None, extra_groups: list[int]) -> Document:
    uid, gid, groups = account or (0, 0, [])
    return {"uid": uid, "gid": gid, "additionalGids": [*groups, *extra_groups]}


def _process(launch: Launch, runc: RuncOptions) -> Document:
    """Return the specification's `process`: command, user, capabilities and rlimits."""
    account, bounding = runc.user or launch.account, bounding_set(runc)
    usual = frozenset() if account and account.uid else bounding
    granted = usual if runc.capabilities is None else runc.capabilities & bounding
    sets = {"bounding": bounding, "effective": granted, "permitted": granted}
    if runc.capabilities:
        sets |= {"inheritable": granted, "ambient": granted}
    rlimits = {name: limits for name, *limits in launch.setup.rlimits}
    user = user_of(account, runc.extra_groups)
    if launch.job:
        rlimits["RLIMIT_STACK"], user["umask"] = [*stack_limits(launch.job)], umask_of(launch.job)
    return command_of(launch) | {
        "cwd": runc.working_directory,
        "user": user,
        "capabilities": {kind: [f"CAP_{name}" for name in sorted(sets[kind])] for kind in sets},
        "rlimits": [
            {"type": name, "soft": _unsigned(soft), "hard": _unsigned(hard)}
            for name, (soft, hard) in rlimits.items()
        ],
        # With files of their own choosing around it, any setuid program would make a user root.
        "noNewPrivileges": bool(launch.account or launch.setup.no_new_privileges),
    }


def _unsigned(limit: int) -> int:
    return 2**64 - 1 if limit == UNLIMITED else limit


def _system_mounts(runc: RuncOptions, rootless: bool) -> list[Document]:
    """Return the mounts of /proc, /dev and /sys."""
    own = runc.namespaces
    mounts = []
    if "pid" in own or (runc.layers and not rootless):
        mounts.append(_mount("proc", "/proc", *_RESTRICTED))
    elif runc.layers:
        mounts.append(_bind("/proc", "/proc"))
    if runc.layers and not runc.privileged:
        mounts.append(_mount("tmpfs", "/dev", "nosuid", "mode=755", "size=64m"))
        terminals = ("nosuid", "noexec", "newinstance", "ptmxmode=0666", "mode=0620")
        mounts.append(_mount("devpts", "/dev/pts", *terminals, *(() if rootless else ("gid=5",))))
        if "ipc" in own:
            mounts.append(_mount("mqueue", "/dev/mqueue", *_RESTRICTED))
    else:  # Given a bind, runc leaves /dev alone; it would otherwise alter the machine's.
        mounts.append(_bind("/dev", "/dev", "rslave"))
    if runc.shm_bytes is not None:
        size = f"size={runc.shm_bytes or '50%'}"
        mounts.append(_mount("tmpfs", "/dev/shm", "nosuid", "nodev", "mode=1777", size))
    if runc.layers and rootless:
        mounts.append(_bind("/sys", "/sys"))
    elif runc.layers:
        mode = "rw" if runc.privileged else "ro"
        mounts.append(_mount("sysfs", "/sys", *_RESTRICTED, mode))
    return mounts


def _mount(kind: str, target: str, *options: str) -> Document:
    return {"type": kind, "source": kind, "destination": target, "options": options}


def _bind(source: str, target: str, *options: str) -> Document:
    return _mount("bind", target, "rbind", *options) | {"source": source}


def _node(path: str, source: str) -> Document:
    status = os.stat(source)
    return {
        "path": path,
        "type": "b" if stat.S_ISBLK(status.st_mode) else "c",
        "major": os.major(status.st_rdev),
        "minor": os.minor(status.st_rdev),
        "fileMode": stat.S_IMODE(status.st_mode),
        "uid": status.st_uid,
        "gid": status.st_gid,
    }


def _resources(launch: Launch, all_devices: bool) -> Document:
    """Return the device rules and the limit on processes, for the cgroup that runc makes.

    The agent's cgroup around that has the other limits, and denies other tasks' GPUs.
    """
    runc = launch.require_runc()
    rules = [EVERY_DEVICE]
    if not (EVERY_DEVICE in launch.devices or (all_devices and not runc.layers)):
        allowed = [rule for rule in (*USUAL_DEVICES, *launch.devices) if rule.allow]
        if runc.layers:  # The machine's consoles are none of its business.
            allowed = [rule for rule in allowed if rule.major != 4 and rule[1:3] != (5, 1)]
        rules = [EVERY_DEVICE._replace(allow=False), *allowed]
    limit = runc.max_processes or 0
    return {"devices": list(map(_rule, rules)), "pids": {"limit": limit} if limit > 0 else None}


def _rule(rule: DeviceRule) -> Document:
    return {name: value for name, value in rule._asdict().items() if value != ANY}
