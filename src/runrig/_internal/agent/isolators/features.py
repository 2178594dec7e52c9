"""Mesos's names for isolators, and whether this agent can and may use each."""

import os
import shutil

from runrig._internal.agent.isolators.interface import Launch, LaunchError
from runrig._internal.base.errors import StartupError
from runrig._internal.base.spelling import suggestion
from runrig._internal.flags.parsers import split_list

CONTROLLERS = {
    "cgroups/cpu": "cpu",
    "cgroups/mem": "memory",
    "cgroups/pids": "pids",
    "cgroups/devices": "devices",
}
_ALWAYS_POSSIBLE = """
    posix/cpu posix/mem posix/disk posix/rlimits disk/du filesystem/posix environment_secret
    linux/nnp gpu/nvidia cgroups cgroups/all
""".split()  # noqa: SIM905
_REQUIREMENTS = {  # Programs, and "root".
    "filesystem/linux": ("runc",),
    "docker/runtime": ("runc", "skopeo"),
    "docker/volume": ("root", "runc", "dvdcli"),
    "namespaces/pid": ("runc",),
    "namespaces/ipc": ("runc",),
    "linux/capabilities": ("runc",),
    "linux/devices": ("root", "runc"),
    "linux/seccomp": ("runc",),
    "network/cni": ("root", "runc"),
    "volume/host_path": ("runc",),
    "volume/sandbox_path": ("runc",),
    "volume/secret": ("runc",),
    "volume/image": ("runc", "skopeo"),
}
WITHOUT_EFFECT = frozenset(
    """
    cgroups/blkio cgroups/cpuset cgroups/hugetlb cgroups/net_prio cgroups/perf_event
    filesystem/shared appc/runtime
    """.split()  # noqa: SIM905
)
_REFUSED = ("volume/csi", "disk/xfs", "cgroups/net_cls", "network/ports", "network/port_mapping")
_IMPLIED = {  # As in Mesos.
    "cgroups": {"cgroups/cpu", "cgroups/mem"},
    "cgroups/all": set(CONTROLLERS),
    "filesystem/linux": {"volume/host_path", "volume/image"},
}
_NEVER_OFF = ("volume/sandbox_path", "network/cni")


def parse_isolation(text: str) -> frozenset[str]:
    """Parse `--isolation`. Raises ValueError for a name that is unknown or not supported."""
    names = frozenset(split_list(text.lower()))
    known = {*CONTROLLERS, *_ALWAYS_POSSIBLE, *_REQUIREMENTS, *WITHOUT_EFFECT}
    for name in sorted(names - known):
        if name in _REFUSED or name.startswith(("windows/", "filesystem/windows")):
            raise ValueError(f"{name!r} is not supported; remove it")
        raise ValueError(f"{name!r} is not an isolator; {suggestion(name, sorted(known))}")
    return names


class Features:
    """Which of Mesos's isolators `--isolation` allows. `named` has those that it asks for.

    Without the flag, a container gets whatever it asks for and the machine can give.
    """

    def __init__(self, isolation: frozenset[str] | None, also_allowed: set[str]) -> None:
        self.is_default = isolation is None
        self.named = frozenset(isolation or ())
        self.named |= {name for given in self.named for name in _IMPLIED.get(given, ())}
        self._allowed = {*self.named, *also_allowed, *_NEVER_OFF}
        for name in sorted(isolation or ()):
            if problem := missing_requirement(name):
                raise StartupError(f"--isolation names {name}, but {problem}")

    def allows(self, name: str) -> bool:
        """Whether the flags allow this isolator, whatever the machine has."""
        return self.is_default or name in self._allowed

    def obstacle(self, name: str) -> str | None:
        """Return why the flags or the machine rule this isolator out, or None if it can be used."""
        return missing_requirement(name) if self.allows(name) else f"its --isolation lacks {name}"

    def require(self, launch: Launch, name: str, purpose: str) -> None:
        """Raise LaunchError unless the launch can have `purpose`, which needs this isolator.

        As in Mesos, `--isolation` has no say over DOCKER containers.
        """
        if problem := missing_requirement(name) if launch.docker else self.obstacle(name):
            raise LaunchError(f"This agent cannot give {purpose}: {problem}", machine_fault=True)


def missing_requirement(name: str) -> str | None:
    """Return what the machine lacks for this isolator, as a phrase, or None."""
    for requirement in _REQUIREMENTS.get(name, ()):
        if requirement == "root" and os.geteuid() != 0:
            return "it does not run as root"
        if requirement != "root" and not shutil.which(requirement):
            return f"{requirement} is not installed on its PATH"
    return None
