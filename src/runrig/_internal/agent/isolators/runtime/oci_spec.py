"""An `Enclosure` in the words of the OCI runtime specification."""

import os
import stat
from pathlib import Path
from typing import Any

from runrig._internal.agent.containerizer.job_launch import stack_limits, umask_of
from runrig._internal.agent.host.users import Account
from runrig._internal.agent.isolators.devices import ANY, EVERY_DEVICE, USUAL_DEVICES, DeviceRule
from runrig._internal.agent.isolators.interface import Launch
from runrig._internal.agent.isolators.runc_options import Bind, Enclosure
from runrig._internal.agent.isolators.runtime.privileges import UNLIMITED, bounds_of

_MASKED = """
    /proc/acpi /proc/asound /proc/kcore /proc/keys /proc/latency_stats /proc/sched_debug /proc/scsi
    /proc/timer_list /proc/timer_stats /sys/firmware /sys/devices/virtual/powercap
"""
_READ_ONLY = "/proc/bus /proc/fs /proc/irq /proc/sys /proc/sysrq-trigger"
_INERT = ("nosuid", "noexec", "nodev")

Document = dict[str, Any]


def is_left_to_runc(bind: Bind) -> bool:
    """These lie in file systems that runc mounts."""
    return f"{bind.target}/".startswith(("/dev/", "/sys/"))


def container(
    launch: Launch, binds: list[Bind], workspace: Path, cgroup: str | None, all_devices: bool
) -> Document:
    """Without `cgroup`, it is a rootless one."""
    enclosure, rootless = launch.enclose(), cgroup is None
    namespaces = {"mount": None, **enclosure.namespaces}
    if has_init(enclosure):
        namespaces["pid"] = f"{workspace}/pins/pid"
    linux: Document = {
        "namespaces": [{"type": kind, "path": path} for kind, path in namespaces.items()],
        "devices": [_node(path, source) for path, source in enclosure.device_nodes.items()],
        "rootfsPropagation": "rshared" if any(bind.bidirectional for bind in binds) else "rslave",
        "seccomp": enclosure.seccomp,
        "sysctl": enclosure.sysctls,
    }
    if cgroup:
        linux |= {"cgroupsPath": cgroup, "resources": _resources(launch, all_devices)}
    if enclosure.layers and not enclosure.privileged:
        linux |= {"maskedPaths": _MASKED.split(), "readonlyPaths": _READ_ONLY.split()}
    late = [
        _bind(f"{workspace}/pins/{index}", bind.target, "ro" if bind.read_only else "rw")
        for index, bind in enumerate(binds)
        if is_left_to_runc(bind)
    ]
    return {
        "ociVersion": "1.0.2",
        "root": {"path": "rootfs", "readonly": enclosure.read_only_root},
        "hostname": enclosure.hostname,
        "process": _process(launch, enclosure),
        "mounts": [*_system_mounts(enclosure, rootless), *late],
        "hooks": enclosure.hooks,
        "linux": linux,
    }


def has_init(enclosure: Enclosure) -> bool:
    return enclosure.needs_init and "pid" in enclosure.namespaces


def command_of(launch: Launch) -> Document:
    """The part of a process that a session does not take from its parent."""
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


def _process(launch: Launch, enclosure: Enclosure) -> Document:
    account, bounds = enclosure.user or launch.account, bounds_of(enclosure)
    usual = frozenset() if account and account.uid else bounds
    granted = usual if enclosure.capabilities is None else enclosure.capabilities & bounds
    sets = {"bounding": bounds, "effective": granted, "permitted": granted}
    if enclosure.capabilities:
        sets |= {"inheritable": granted, "ambient": granted}
    rlimits = {name: limits for name, *limits in launch.setup.get("rlimits", ())}
    user = user_of(account, enclosure.extra_groups)
    if launch.job:
        rlimits["RLIMIT_STACK"], user["umask"] = [*stack_limits(launch.job)], umask_of(launch.job)
    return command_of(launch) | {
        "cwd": enclosure.working_directory,
        "user": user,
        "capabilities": {kind: [f"CAP_{name}" for name in sorted(sets[kind])] for kind in sets},
        "rlimits": [
            {"type": name, "soft": _unsigned(soft), "hard": _unsigned(hard)}
            for name, (soft, hard) in rlimits.items()
        ],
        # With files of their own choosing around it, any setuid program would make a user root.
        "noNewPrivileges": bool(launch.account or launch.setup.get("no_new_privileges")),
    }


def _unsigned(limit: int) -> int:
    return 2**64 - 1 if limit == UNLIMITED else limit


def _system_mounts(enclosure: Enclosure, rootless: bool) -> list[Document]:
    own = enclosure.namespaces
    mounts = []
    if "pid" in own or (enclosure.layers and not rootless):
        mounts.append(_mount("proc", "/proc", *_INERT))
    elif enclosure.layers:
        mounts.append(_bind("/proc", "/proc"))
    if enclosure.layers and not enclosure.privileged:
        mounts.append(_mount("tmpfs", "/dev", "nosuid", "mode=755", "size=64m"))
        terminals = ("nosuid", "noexec", "newinstance", "ptmxmode=0666", "mode=0620")
        mounts.append(_mount("devpts", "/dev/pts", *terminals, *(() if rootless else ("gid=5",))))
        if "ipc" in own:
            mounts.append(_mount("mqueue", "/dev/mqueue", *_INERT))
    else:  # Given a bind, runc leaves /dev alone; it would otherwise alter the machine's.
        mounts.append(_bind("/dev", "/dev", "rslave"))
    if enclosure.shm_bytes is not None:
        size = f"size={enclosure.shm_bytes or '50%'}"
        mounts.append(_mount("tmpfs", "/dev/shm", "nosuid", "nodev", "mode=1777", size))
    if enclosure.layers and rootless:
        mounts.append(_bind("/sys", "/sys"))
    elif enclosure.layers:
        mode = "rw" if enclosure.privileged else "ro"
        mounts.append(_mount("sysfs", "/sys", *_INERT, mode))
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
    """The agent's cgroup around runc's has the limits, and denies other tasks' GPUs."""
    enclosure = launch.enclose()
    rules = [EVERY_DEVICE]
    if not (EVERY_DEVICE in launch.devices or (all_devices and not enclosure.layers)):
        allowed = [rule for rule in (*USUAL_DEVICES, *launch.devices) if rule.allow]
        if enclosure.layers:  # The machine's consoles are none of its business.
            allowed = [rule for rule in allowed if rule.major != 4 and rule[1:3] != (5, 1)]
        rules = [EVERY_DEVICE._replace(allow=False), *allowed]
    most = enclosure.max_processes or 0
    return {"devices": list(map(_rule, rules)), "pids": {"limit": most} if most > 0 else None}


def _rule(rule: DeviceRule) -> Document:
    return {name: value for name, value in rule._asdict().items() if value != ANY}
