"""Gives each container GPUs that no other has."""

import contextlib
import glob
from collections.abc import Iterator, Mapping, Sequence

from runrig._agent.isolators.devices import DeviceRule, rule_for
from runrig._agent.isolators.gpus import cdi
from runrig._agent.isolators.gpus.discovery import Gpu, installed
from runrig._agent.isolators.interface import Isolator, Launch, LaunchError, OnLimitation
from runrig._agent.isolators.workspaces import Workspaces, write_whole

_RECORD = "gpus"
_SHARED_DEVICES = ("/dev/nvidiactl", "/dev/nvidia-uvm*", "/dev/nvidia-modeset")


class Gpus(Isolator):
    """A task of a group draws on the agent's GPUs; another nested container, on its parent's."""

    def __init__(self, gpus: Sequence[Gpu], workspaces: Workspaces, can_deny: bool) -> None:
        self._gpus = gpus
        self._workspaces = workspaces
        self._can_deny = can_deny
        self._held: dict[str, list[Gpu]] = {}
        self._lenders: dict[str, str | None] = {}  # The container that each draws on.

    async def recover(self, running: Mapping[str, Launch], report: OnLimitation) -> None:
        for launch in running.values():
            if record := self._workspaces.find(launch, _RECORD):
                names = record.read_text().split()
                self._held[launch.id] = [gpu for gpu in self._gpus if gpu.name in names]
                self._lenders[launch.id] = self._lender_of(launch)
        for launch in running.values():
            self._show(launch)

    def prepare(self, launch: Launch) -> None:
        if launch.kind == "group":
            return
        if launch.kind != "inside" and self._take(launch) < _wanted(launch):
            raise LaunchError(f"{_wanted(launch)} GPUs are not free on the agent")
        self._show(launch)
        if launch.has_image and (gpus := self._visible(launch)):
            cdi.inject(launch, gpus)

    def update(self, launch: Launch) -> None:
        if launch.kind == "executor":
            self._take(launch)
            self._show(launch)

    def destroy(self, launch: Launch) -> None:
        self._held.pop(launch.id, None)
        self._lenders.pop(launch.id, None)

    def _take(self, launch: Launch) -> int:
        before, lender = self._held.get(launch.id, []), self._lender_of(launch)
        if _wanted(launch) != len(before):
            pool = self._held.get(lender, []) if lender else self._gpus
            rivals = [other for other in self._held if self._lenders[other] == lender]
            taken = {gpu for other in rivals for gpu in self._held[other]}
            gpus = [*before, *(gpu for gpu in pool if gpu not in taken)][: _wanted(launch)]
            self._held[launch.id], self._lenders[launch.id] = gpus, lender
            names = " ".join(gpu.name for gpu in gpus)
            write_whole(self._workspaces.of(launch) / _RECORD, names.encode())
        return len(self._held.get(launch.id, ()))

    def _lender_of(self, launch: Launch) -> str | None:
        return launch.parent.id if launch.parent and launch.parent.kind != "group" else None

    def _visible(self, launch: Launch) -> list[Gpu]:
        if launch.id in self._held or not launch.parent:
            return self._held.get(launch.id, [])
        return self._visible(launch.parent)

    def _show(self, launch: Launch) -> None:
        gpus = self._visible(launch)
        # An executor may be given more later, when its environment can no longer be changed.
        if not (launch.kind == "executor" and self._can_deny):
            launch.environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.name for gpu in gpus)
        if self._can_deny:
            rules = list(_rules(gpus))
            replaced = {rule[:3] for rule in rules}
            launch.devices = (*(one for one in launch.devices if one[:3] not in replaced), *rules)


def _wanted(launch: Launch) -> int:
    return launch.resources.scalars.get("gpus", 0) // 1000


def _rules(own: Sequence[Gpu]) -> Iterator[DeviceRule]:
    allowed = {path: True for pattern in _SHARED_DEVICES for path in glob.glob(pattern)}
    allowed |= {gpu.path: gpu in own for gpu in installed() if gpu.path}
    for path, allow in allowed.items():
        with contextlib.suppress(OSError):
            yield rule_for(path, "rwm" if allow else "rw")._replace(allow=allow)
