"""What a container's processes may do: rlimits, capabilities, system calls and device files."""

import resource
from pathlib import Path

from runrig._internal.agent.isolators.config import IsolationConfig
from runrig._internal.agent.isolators.devices import allowed_devices
from runrig._internal.agent.isolators.features import Features
from runrig._internal.agent.isolators.interface import Isolator, Launch, LaunchError
from runrig._internal.agent.isolators.runc_options import RuncOptions
from runrig._internal.agent.isolators.runtime import capabilities, seccomp
from runrig._internal.base.errors import StartupError
from runrig._internal.supervisor.linux.kernel import RLIMIT_NUMBERS
from runrig.wire import mesos

UNLIMITED = -1
_SYSTEM_PROFILE = Path("/usr/share/containers/seccomp.json")  # It comes with skopeo.


class PrivilegeIsolator(Isolator):
    """Applies the privileges that a container asks for, within what the agent's flags allow."""

    def __init__(self, config: IsolationConfig, features: Features) -> None:
        self._config = config
        self._features = features
        self._effective = _capability_names(config.effective_capabilities)
        self._bounding = _capability_names(config.bounding_capabilities)
        self._devices = allowed_devices(config.allowed_devices)
        if self._bounding is not None and not (self._effective or set()) <= self._bounding:
            raise StartupError("--effective_capabilities must be within --bounding_capabilities")
        if config.seccomp_profile_name:
            try:
                self._profile(config.seccomp_profile_name)
            except ValueError as error:
                raise StartupError(f"invalid --seccomp_profile_name: {error}") from None

    def prepare(self, launch: Launch) -> None:
        if launch.kind == "group":
            return
        self._set_rlimits(launch)
        if "linux/nnp" in self._features.named:
            launch.setup.no_new_privileges = True
        if launch.kind == "inside" and launch.parent and launch.parent.kind != "group":
            return
        self._set_capabilities(launch)
        self._set_seccomp(launch)
        if launch.runc and launch.runc.layers and self._features.allows("linux/devices"):
            launch.runc.device_nodes |= {path: path for path in self._devices}
            launch.devices += tuple(self._devices.values())

    def _set_rlimits(self, launch: Launch) -> None:
        """Add the container's rlimits, and refuse any that a user's task may not have."""
        container = launch.container
        if launch.kind == "inside" and launch.parent and not (container and container.rlimit_info):
            container = launch.parent.container
        if container and container.rlimit_info:
            self._features.require(launch, "posix/rlimits", "a container rlimits")
            launch.setup.rlimits += tuple(
                (
                    str(limit.type).replace("RLMT", "RLIMIT"),
                    _rlimit_value(limit.soft),
                    _rlimit_value(limit.hard),
                )
                for limit in container.rlimit_info.rlimits
            )
        if launch.account and "posix/rlimits" not in self._features.named:
            for name, _, hard in launch.setup.rlimits:
                own = resource.getrlimit(RLIMIT_NUMBERS[name])[1]
                if own != UNLIMITED and not 0 <= hard <= own:
                    raise LaunchError(
                        f"A task that is not root's can raise {name} past {own} only on an agent "
                        "whose --isolation names posix/rlimits"
                    )

    def _set_capabilities(self, launch: Launch) -> None:
        linux = launch.linux
        effective = _capability_names(linux.effective_capabilities or linux.capability_info)
        bounding = _capability_names(linux.bounding_capabilities)
        if effective is not None or bounding is not None:
            self._features.require(launch, "linux/capabilities", "a container capabilities")
        if bounding is None and launch.runc:
            bounding = launch.runc.bounding_capabilities
        self._check_capabilities(launch, effective or frozenset(), bounding or frozenset())
        if bounding is None:
            bounding = effective if self._bounding is None else self._bounding
        if effective is None and self._effective is not None:
            effective = self._effective if bounding is None else self._effective & bounding
        if bounding is not None or effective is not None:
            runc = launch.require_runc()
            runc.capabilities = effective
            runc.bounding_capabilities = effective if bounding is None else bounding

    def _check_capabilities(
        self, launch: Launch, effective: frozenset[str], bounding: frozenset[str]
    ) -> None:
        asked = effective | bounding
        if missing := asked - capabilities.held():
            raise LaunchError(f"The agent itself lacks the capability {min(missing)}")
        if self._bounding is not None and (beyond := asked - self._bounding):
            raise LaunchError(f"The agent's --bounding_capabilities lacks {min(beyond)}")
        is_allowed = self._bounding is not None or "linux/capabilities" in self._features.named
        if launch.account and not is_allowed and (extra := effective - (self._effective or set())):
            raise LaunchError(
                f"A task that is not root's can have the capability {min(extra)} only on an agent "
                "with --bounding_capabilities"
            )

    def _set_seccomp(self, launch: Launch) -> None:
        asked = launch.linux.seccomp or mesos.SeccompInfo()
        if asked.profile_name:
            self._features.require(launch, "linux/seccomp", "a container a seccomp profile")
        name = asked.profile_name or self._config.seccomp_profile_name
        runc = launch.require_runc() if name and not asked.unconfined else launch.runc
        if runc is None or runc.unconfined or asked.unconfined:
            return
        try:
            if name:
                runc.seccomp = seccomp.for_runc(self._profile(name), bounding_set(runc))
            elif launch.docker and _SYSTEM_PROFILE.exists():
                profile = seccomp.read_profile(_SYSTEM_PROFILE)
                runc.seccomp = seccomp.for_runc(profile, bounding_set(runc))
        except ValueError as error:
            raise LaunchError(f"Cannot confine the container: {error}") from None

    def _profile(self, name: str) -> seccomp.Profile:
        if (directory := self._config.seccomp_config_dir) is None:
            raise ValueError("the agent has no --seccomp_config_dir")
        if name.startswith("/") or ".." in name.split("/"):
            raise ValueError(f"the profile {name!r} is not within --seccomp_config_dir")
        return seccomp.read_profile(directory / name)


def bounding_set(runc: RuncOptions) -> frozenset[str]:
    """Return the most capabilities that a container's processes can ever have."""
    if runc.bounding_capabilities is not None:
        return runc.bounding_capabilities & capabilities.held()
    return capabilities.usual_in_images() if runc.layers else capabilities.held()


def _capability_names(info: mesos.CapabilityInfo | None) -> frozenset[str] | None:
    return None if info is None else frozenset(info.capabilities)


def _rlimit_value(limit: int | None) -> int:
    return UNLIMITED if limit is None or limit >= 2**63 else limit
