"""The root cgroup, which holds an agent's containers, beneath its own or `--cgroups_parent`.

Several agents may share a parent. Each holds a lock on its root while it runs, so that another can
tell a dead agent's root from a live one's, and remove it.
"""

import contextlib
import fcntl
import hashlib
import os
import re
import time
from collections.abc import Collection
from pathlib import Path

from runrig._internal.agent.host.cgroup_membership import UNIFIED
from runrig._internal.agent.isolators.cgroups import hierarchies, v2
from runrig._internal.agent.isolators.cgroups.cgroup import Cgroup, read, subdirectories, write
from runrig._internal.agent.isolators.cgroups.hierarchies import own_cgroups
from runrig._internal.agent.isolators.cgroups.v1 import CgroupV1
from runrig._internal.agent.isolators.cgroups.v2 import CgroupV2
from runrig._internal.agent.isolators.marking import mark_of
from runrig._internal.supervisor.linux.processes import sees

_AGENTS_LEAF = "runrig-agents"
_ROOT_NAME = re.compile(r".*\.runrig-[0-9a-f]{16}|runrig-[0-9a-f]{16}")
_KEEP_OOM_EVIDENCE_SECONDS = 24 * 3600
_LOCK_TRIES = 100


def root_name(prefix: str, work_dir: Path) -> str:
    """Return the name of an agent's root. It ends with the agent's mark, so no two share one."""
    name = f"runrig-{mark_of(work_dir)}"
    return name if prefix == "runrig" else f"{prefix.replace('/', '-')[:100]}.{name}"


def cgroup_at(paths: dict[str, str]) -> Cgroup:
    """Return a handle of the right version, on the cgroup with these directories."""
    return CgroupV2(paths) if UNIFIED in paths else CgroupV1(paths)


def own_cgroup(hierarchy: Path, parent: str | None, wanted: Collection[str]) -> Cgroup | None:
    """Return `parent`, or else the agent's cgroup, with the `wanted` controllers that it may use.

    None if the agent may make no cgroup there.
    """
    found = own_cgroups(hierarchy, parent)
    own = {name: path for name, path in found.items() if os.access(path, os.W_OK)}
    if not (own.keys() & {"pids", UNIFIED} and hierarchies.is_delegated(hierarchy, parent)):
        return None
    if "pids" in own:  # Under v1, that one does the killing.
        names = {"pids", *wanted, *(["cpuacct"] if "cpu" in wanted else [])}
        return CgroupV1({name: own[name] for name in sorted(names) if name in own})
    path = own[UNIFIED].removesuffix(f"/{_AGENTS_LEAF}")
    if not os.access(f"{path}/cgroup.procs", os.W_OK):
        return None
    available = [
        name for name in read(path, "cgroup.controllers").split() if name in v2.CONTROLLERS
    ]
    usable = [name for name in available if name in wanted and _enable_controller(path, name)]
    if "devices" in wanted and os.geteuid() == 0:
        usable.append("devices")
    return CgroupV2(dict.fromkeys([UNIFIED, *usable], path))


def is_occupied(path: str) -> bool:
    """Whether a v2 cgroup has processes that keep it from giving its children controllers."""
    return os.path.exists(f"{path}/cgroup.type") and bool(read(path, "cgroup.procs").split())


def _enable_controller(path: str, controller: str) -> bool:
    """Enable a v2 controller for a cgroup's children, and return whether that worked.

    If the agent is alone in the cgroup, it first moves to a leaf. It moves no other process.
    """
    try:
        if is_occupied(path):
            if set(read(path, "cgroup.procs").split()) != {str(os.getpid())}:
                return False
            os.makedirs(leaf := f"{path}/{_AGENTS_LEAF}", exist_ok=True)
            write(leaf, "cgroup.procs", 0)  # Which means the writer.
        write(path, "cgroup.subtree_control", f"+{controller}")
    except OSError:
        return False
    return True


def claim(root: Cgroup) -> int:
    """Make a root, and return a descriptor that marks it as in use for as long as it is open."""
    while True:
        root.create()
        with contextlib.suppress(FileNotFoundError):
            lock = os.open(root.tracker, os.O_RDONLY)
            fcntl.flock(lock, fcntl.LOCK_EX)
            if root.exists() and os.path.samestat(os.fstat(lock), os.stat(root.tracker)):
                return lock
            os.close(lock)


def reclaim(root: Cgroup, work_dir: Path) -> int | None:
    """Lock a root that the work directory has on record. None if it is gone or another's.

    Release 0.1.0 named it after the directory's path, which another mount namespace can have too.
    """
    by_path = hashlib.sha256(os.fsencode(work_dir)).hexdigest()[:16]
    if root.tracker.endswith(f"runrig-{by_path}"):
        there = [pid for pid in root.processes() if os.path.exists(f"/proc/{pid}/root{work_dir}")]
        if there and not any(sees(pid, str(work_dir)) for pid in there):
            return None
    elif not root.tracker.endswith(f"runrig-{mark_of(work_dir)}"):
        return None
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, lock := os.open(root.tracker, os.O_RDONLY))
        for _ in range(_LOCK_TRIES):  # Another agent's `sweep` holds it for a moment.
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return os.dup(lock)
            time.sleep(0.01)
    return None


def sweep(own: Cgroup) -> None:
    """Remove the empty cgroups of agents that were killed and have not come back."""
    for name in filter(_ROOT_NAME.fullmatch, subdirectories(own.tracker)):
        root = own.child(name)
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            lock = os.open(root.tracker, os.O_RDONLY)
            stack.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_old = time.time() - os.fstat(lock).st_mtime > _KEEP_OOM_EVIDENCE_SECONDS
            if not root.processes() and (is_old or not _has_had_oom(root)):
                root.remove()


def _has_had_oom(cgroup: Cgroup) -> bool:
    """Whether a container beneath had an OOM kill, which its agent would want to report."""
    children = list(map(cgroup.child, cgroup.containers())) if "memory" in cgroup.paths else []
    return any(child.oom_kills() or _has_had_oom(child) for child in children)
