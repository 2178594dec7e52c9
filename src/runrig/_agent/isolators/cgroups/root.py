"""The cgroup that holds an agent's containers, beneath the agent's own or `--cgroups_parent`."""

import contextlib
import errno
import fcntl
import hashlib
import os
import re
import time
from collections.abc import Collection
from pathlib import Path

from runrig._agent.isolators.cgroups import v2
from runrig._agent.isolators.cgroups.cgroup import Cgroup, read, subdirectories, write
from runrig._agent.isolators.cgroups.mounts import UNIFIED, own_cgroups
from runrig._agent.isolators.cgroups.v1 import CgroupV1
from runrig._agent.isolators.cgroups.v2 import CgroupV2

_AGENTS_LEAF = "runrig-agents"
_ROOT_NAME = re.compile(r".*\.runrig-[0-9a-f]{16}|runrig-[0-9a-f]{16}")
_OOM_MEMORY_SECONDS = 24 * 3600


def root_name(prefix: str, work_dir: Path) -> str:
    """Each agent of a machine has a work directory of its own."""
    name = f"runrig-{hashlib.sha256(os.fsencode(work_dir)).hexdigest()[:16]}"
    return name if prefix == "runrig" else f"{prefix.replace('/', '-')[:100]}.{name}"


def cgroup_at(paths: dict[str, str]) -> Cgroup:
    return CgroupV2(paths) if UNIFIED in paths else CgroupV1(paths)


def own_cgroup(hierarchy: Path, parent: str | None, wanted: Collection[str]) -> Cgroup | None:
    """With the wanted controllers that the agent may use; None if it may make no cgroup."""
    found = own_cgroups(hierarchy, parent)
    own = {name: path for name, path in found.items() if os.access(path, os.W_OK)}
    if "pids" in own:  # Under v1, that one does the killing.
        names = {"pids", *wanted, *(["cpuacct"] if "cpu" in wanted else [])}
        return CgroupV1({name: own[name] for name in sorted(names) if name in own})
    if UNIFIED not in own:
        return None
    path = own[UNIFIED].removesuffix(f"/{_AGENTS_LEAF}")
    if not os.access(f"{path}/cgroup.procs", os.W_OK):
        return None
    given = [name for name in read(path, "cgroup.controllers").split() if name in v2.CONTROLLERS]
    usable = [name for name in given if name in wanted and _hand_down(path, name)]
    if "devices" in wanted and os.geteuid() == 0:
        usable.append("devices")
    return CgroupV2(dict.fromkeys([UNIFIED, *usable], path))


def _hand_down(path: str, controller: str) -> bool:
    """A v2 cgroup that has processes can give its children no controller, unless it is the top."""
    is_top = not os.path.exists(f"{path}/cgroup.type")
    for _ in range(20):  # They may be forking meanwhile.
        try:
            if not is_top:
                _move_to_leaf(path)
            write(path, "cgroup.subtree_control", f"+{controller}")
            return True
        except OSError as error:
            if error.errno != errno.EBUSY:
                break
    return False


def _move_to_leaf(path: str) -> None:
    leaf = f"{path}/{_AGENTS_LEAF}"
    os.makedirs(leaf, exist_ok=True)
    for pid in read(path, "cgroup.procs").split():
        with contextlib.suppress(ProcessLookupError):
            write(leaf, "cgroup.procs", pid)


def claim(root: Cgroup) -> int:
    """Make it, and return a descriptor that marks it as in use for as long as it is open."""
    while True:
        root.create()
        with contextlib.suppress(FileNotFoundError):
            lock = os.open(root.tracker, os.O_RDONLY)
            fcntl.flock(lock, fcntl.LOCK_EX)
            if root.exists() and os.path.samestat(os.fstat(lock), os.stat(root.tracker)):
                return lock
            os.close(lock)


def sweep(own: Cgroup) -> None:
    """Remove the empty cgroups of agents that were killed and have not come back."""
    for name in filter(_ROOT_NAME.fullmatch, subdirectories(own.tracker)):
        root = own.child(name)
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            lock = os.open(root.tracker, os.O_RDONLY)
            stack.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_old = time.time() - os.fstat(lock).st_mtime > _OOM_MEMORY_SECONDS
            if not root.processes() and (is_old or not _remembers_an_oom(root)):
                root.remove()


def _remembers_an_oom(cgroup: Cgroup) -> bool:
    """Its agent would want to say why that task has ended."""
    children = list(map(cgroup.child, cgroup.containers())) if "memory" in cgroup.paths else []
    return any(child.oom_kills() or _remembers_an_oom(child) for child in children)
