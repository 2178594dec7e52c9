"""Gives each container healthy GPUs that no other has, and ends it if one of them fails."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from runrig._internal.agent.container_types import GpuMeasurement, Limitation
from runrig._internal.agent.isolators.config import IsolationConfig
from runrig._internal.agent.isolators.devices import EVERY_DEVICE, allowed_devices
from runrig._internal.agent.isolators.gpus import cdi, device_files, discovery
from runrig._internal.agent.isolators.gpus.inventory import Gpu, GpuInventory
from runrig._internal.agent.isolators.gpus.monitor import GpuMonitor
from runrig._internal.agent.isolators.interface import (
    Isolator,
    Launch,
    LaunchError,
    OnLimitation,
    Waiting,
)
from runrig._internal.agent.isolators.workspaces import Workspaces, write_atomically
from runrig._internal.base import logs as logs
from runrig._internal.base.cancellation import cancel_and_wait
from runrig._internal.base.logs import Logger
from runrig._internal.base.text_files import read_kernel_text

_RECORD = "gpus"
_log = Logger(__name__)


class GpuIsolator(Isolator):
    """Assigns GPUs to containers, and records them in their workspaces for a restart.

    A task of a group draws on the agent's GPUs, and any other nested container on its parent's.
    With `can_deny`, a devices cgroup hides the others. Otherwise only CUDA_VISIBLE_DEVICES does.
    """

    def __init__(
        self,
        inventory: GpuInventory,
        workspaces: Workspaces,
        can_deny: bool,
        config: IsolationConfig,
        work_dir: Path,
    ) -> None:
        self._inventory = inventory
        self._workspaces = workspaces
        self._work_dir = work_dir
        self._can_deny = can_deny
        self._devices_in_every_image = list(allowed_devices(config.allowed_devices))
        self._held: dict[str, list[str]] = {}  # By name: NVML may not know the GPU yet.
        self._pool_owners: dict[str, str | None] = {}  # The container that each draws on.
        self._reported: set[str] = set()  # For the failure of a GPU.
        self._monitor: GpuMonitor | None = None
        self._checks: asyncio.Task[None] | None = None

    async def recover(self, running: Mapping[str, Launch], report: OnLimitation) -> None:
        self._report = report
        for launch in running.values():
            if record := self._workspaces.find(launch, _RECORD):
                self._held[launch.id] = read_kernel_text(record).split()
                self._pool_owners[launch.id] = self._pool_owner(launch)
        for launch in running.values():
            self._set_variables_and_rules(launch)
        if self._inventory.has_driver:
            discovery.save_inventory(self._inventory, self._work_dir)
            self._on_inventory_change()
            self._monitor = GpuMonitor(self._inventory, self._on_inventory_change)
            self._checks = asyncio.create_task(self._check_machine())

    def prepare(self, launch: Launch) -> Waiting:
        if launch.kind == "group":
            return None
        if launch.kind != "inside" and self._assign(launch) < _wanted(launch):
            failed = "".join(f"; {phrase}" for phrase in self.failed_gpus)
            raise LaunchError(
                f"{_wanted(launch)} GPUs are not free on the agent{failed}",
                machine_fault=self._pool_owner(launch) is None,
            )
        if self._inventory.has_driver and self._visible(launch) and device_files.lacks_uvm():
            return self._make_uvm_and_equip(launch)
        self._equip(launch)
        return None

    def update(self, launch: Launch) -> None:
        if launch.kind == "executor":
            self._assign(launch)
            self._set_variables_and_rules(launch)

    def measure_gpus(self, launch: Launch, since: float, now: float) -> GpuMeasurement | None:
        names = self._held.get(launch.id)
        return (
            self._monitor.activity.measure(names, since, now) if names and self._monitor else None
        )

    def limitation(self, launch: Launch) -> Limitation | None:
        """Blame a failed GPU for a container that crashed first, as while the agent was down."""
        return self._failure_of(launch.id) if launch.wait_status else None

    def destroy(self, launch: Launch) -> None:
        self._held.pop(launch.id, None)
        self._pool_owners.pop(launch.id, None)
        self._reported.discard(launch.id)

    async def close(self) -> None:
        await cancel_and_wait(self._checks)
        if self._monitor:
            await self._monitor.close()

    async def _check_machine(self) -> None:
        if device_files.lacks_uvm():
            await device_files.make_uvm()
        if not os.path.exists(device_files.UVM[0]):
            _log.warning(
                "{} is missing, and CUDA needs it; install nvidia-modprobe", device_files.UVM[0]
            )
        healthy = [gpu for gpu in self._inventory.offered if not gpu.failure]
        if problem := cdi.problem_with(healthy, self._inventory.driver):
            logs.notices.warning("{}", problem)

    def _on_inventory_change(self) -> None:
        """Report the containers whose GPUs have failed, and publish which GPUs are out of use."""
        for name in self._held.keys() - self._reported:
            if limitation := self._failure_of(name):
                self._reported.add(name)
                asyncio.get_running_loop().call_soon(self._report, name, limitation)
        failed = tuple(filter(None, (gpu.failure for gpu in self._inventory.offered)))
        if failed != self.failed_gpus:
            log = _log.warning if failed else _log.info
            log("GPUs out of use: {}", "; ".join(failed) or "none")
            self.failed_gpus = failed
            discovery.save_inventory(self._inventory, self._work_dir)
            self.on_condition()

    def _failure_of(self, container_id: str) -> Limitation | None:
        for gpu in self._named(self._held.get(container_id, ())):
            if gpu.is_fatal:
                cause = f"Its GPU failed. {gpu.failure}"
                return Limitation("REASON_CONTAINER_LIMITATION", cause, machine_fault=True)
        return None

    def _assign(self, launch: Launch) -> int:
        """Give a container as many GPUs as it wants, if they are free. Return how many it has."""
        before, owner = self._held.get(launch.id, []), self._pool_owner(launch)
        if _wanted(launch) != len(before):
            pool = self._named(self._held.get(owner, ())) if owner else self._inventory.offered
            siblings = [other for other in self._held if self._pool_owners[other] == owner]
            taken = {name for other in siblings for name in self._held[other]}
            free = (gpu.name for gpu in pool if gpu.name not in taken and not gpu.failure)
            names = [*before, *free][: _wanted(launch)]
            self._held[launch.id], self._pool_owners[launch.id] = names, owner
            write_atomically(self._workspaces.of(launch) / _RECORD, " ".join(names).encode())
        return len(self._held.get(launch.id, ()))

    def _named(self, names: Sequence[str]) -> list[Gpu]:
        return [gpu for gpu in self._inventory.gpus if gpu.name in names]

    def _pool_owner(self, launch: Launch) -> str | None:
        """Return the container whose GPUs this one draws on, or None for the agent."""
        return launch.parent.id if launch.parent and launch.parent.kind != "group" else None

    def _visible(self, launch: Launch) -> list[Gpu]:
        """Return a container's own GPUs, or else those of its nearest ancestor that has any."""
        if launch.id in self._held or not launch.parent:
            return self._named(self._held.get(launch.id, ()))
        return self._visible(launch.parent)

    async def _make_uvm_and_equip(self, launch: Launch) -> None:
        await device_files.make_uvm()
        self._equip(launch)

    def _equip(self, launch: Launch) -> None:
        if launch.has_image and (gpus := self._visible(launch)):
            cdi.inject(launch, gpus, self._inventory.driver)
        self._set_variables_and_rules(launch)

    def _set_variables_and_rules(self, launch: Launch) -> None:
        gpus = self._visible(launch)
        # An executor may be given more later, when its environment can no longer be changed.
        if not (launch.kind == "executor" and self._confines(launch)):
            launch.environment["CUDA_VISIBLE_DEVICES"] = ",".join(self._cuda_names(launch, gpus))
            if gpus and self._inventory.has_driver:
                launch.environment["RUNRIG_GPU_UUIDS"] = ",".join(gpu.name for gpu in gpus)
        if gpus:
            launch.environment["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        if self._can_deny:
            minors = (gpu.minor for gpu in self._inventory.gpus if gpu.minor is not None)
            rules = device_files.rules([gpu.path for gpu in gpus if gpu.path], minors)
            replaced = {rule[:3] for rule in rules}
            launch.devices = (*(one for one in launch.devices if one[:3] not in replaced), *rules)

    def _confines(self, launch: Launch) -> bool:
        """Whether a cgroup keeps this container from other GPUs."""
        return self._can_deny and EVERY_DEVICE not in launch.devices

    def _cuda_names(self, launch: Launch, gpus: Sequence[Gpu]) -> list[str]:
        """Return what goes in CUDA_VISIBLE_DEVICES.

        Those are numbers, since vLLM takes no UUIDs, unless one might come to mean another GPU.
        CUDA and NVML number only the GPUs whose device files the process can open.
        """
        names, own = [gpu.name for gpu in gpus], {gpu.path for gpu in gpus}
        if not (gpus and self._inventory.has_driver):
            return names
        has_files = all(path and os.path.exists(path) for path in own)
        is_confined = self._confines(launch)
        if not is_confined and launch.has_image and not launch.require_runc().privileged:
            runc = launch.require_runc()
            paths = {*runc.device_nodes.values(), *self._devices_in_every_image}
            targets = (f"{bind.target}/" for bind in runc.binds)
            if any(map(device_files.is_gpu_file, paths - own)) or any(
                target.startswith("/dev/nvidia") or target == "/dev/" for target in targets
            ):
                return names
            is_confined = True
        if is_confined and has_files:
            return list(map(str, range(len(gpus))))
        if is_confined and device_files.gpu_files():  # It is denied some, and may yet make its own.
            return names
        numbers = self._inventory.cuda_numbers(gpus)
        return names if numbers is None else list(map(str, numbers))


def _wanted(launch: Launch) -> int:
    return launch.resources.scalars.get("gpus", 0) // 1000
