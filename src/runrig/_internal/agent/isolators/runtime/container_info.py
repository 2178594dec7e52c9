"""Giving a launch the agent's default ContainerInfo, and refusing one that cannot be honoured."""

from collections.abc import Mapping

from runrig._internal.agent.isolators.config import IsolationConfig
from runrig._internal.agent.isolators.interface import Isolator, Launch, LaunchError, OnLimitation
from runrig._internal.agent.isolators.runtime.docker import check_parameters
from runrig._internal.base.errors import Refusal
from runrig._internal.validation.container import check_container, names_image
from runrig.wire import mesos


class ContainerInfoIsolator(Isolator):
    """Fills in and checks a ContainerInfo, ahead of the isolators that read and trust it."""

    def __init__(self, config: IsolationConfig) -> None:
        self._default = config.default_container_info
        self._takes_docker = "docker" in config.containerizers

    async def recover(self, running: Mapping[str, Launch], report: OnLimitation) -> None:
        for launch in running.values():
            self._apply_default(launch)

    def prepare(self, launch: Launch) -> None:
        self._apply_default(launch)
        if launch.container:
            self._check(launch, launch.container)

    def _apply_default(self, launch: Launch) -> None:
        if launch.parent is None:
            launch.container = launch.container or self._default

    def _check(self, launch: Launch, container: mesos.ContainerInfo) -> None:
        try:
            check_container(container, "container")  # The operator API's do not pass the master.
        except Refusal as refusal:
            raise LaunchError(str(refusal)) from None
        if launch.docker and not self._takes_docker:
            raise LaunchError("This agent's --containerizers lacks docker; use the type MESOS")
        check_parameters(launch)
        has_image = names_image(container)
        if launch.kind == "inside" and (has_image or container.volumes or container.network_infos):
            raise LaunchError("A session has its parent's image, volumes and networks; name none")
