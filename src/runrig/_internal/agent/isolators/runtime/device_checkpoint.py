"""Keeps the devices that a container was granted, for an agent that restarts."""

import contextlib
from collections.abc import Mapping

import msgspec

from runrig._internal.agent.isolators.devices import DeviceRule
from runrig._internal.agent.isolators.interface import Isolator, Launch, OnLimitation
from runrig._internal.agent.isolators.workspaces import Workspaces, write_atomically

_RECORD = "devices"


class DeviceCheckpoint(Isolator):
    """Saves a container's device rules in its workspace, and restores them at recovery.

    A cgroup's rules are written whole at each resize, which would drop any that were forgotten.
    """

    def __init__(self, workspaces: Workspaces) -> None:
        self._workspaces = workspaces

    def prepare(self, launch: Launch) -> None:
        if launch.runc and launch.devices:
            write_atomically(
                self._workspaces.of(launch) / _RECORD, msgspec.json.encode(launch.devices)
            )

    async def recover(self, running: Mapping[str, Launch], report: OnLimitation) -> None:
        for launch in running.values():
            if record := self._workspaces.find(launch, _RECORD):
                with contextlib.suppress(msgspec.DecodeError):  # Emptied by a power cut.
                    rules = msgspec.json.decode(record.read_bytes(), type=tuple[DeviceRule, ...])
                    launch.devices = rules
