"""Gives each container sound GPUs that no other has, and ends it if one of them fails."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from runrig._internal.agent.isolators.config import IsolationConfig
from runrig._internal.agent.isolators.devices import EVERY_DEVICE, allowed_devices
from runrig._internal.agent.isolators.gpus import cdi, device_files, discovery
from runrig._internal.agent.isolators.gpus.inventory import Gpu, GpuInventory
from runrig._internal.agent.isolators.gpus.monitor import GpuMonitor
from runrig._internal.agent.isolators.interface import (
    Isolator,
    Launch,
    LaunchError,
    Limitation,
    OnLimitation,
    Waiting,
)
from runrig._internal.agent.isolators.workspaces import Workspaces, write_whole
from runrig._internal.base import logs as logs
from runrig._internal.base.cancellation import cancel_and_wait
from runrig._internal.base.logs import Logger
from runrig._internal.base.text_files import read_kernel_text

_RECORD = "gpus"
_log = Logger(__name__)


class GpuIsolator(Isolator):
    """A task of a group draws on the agent's GPUs; another nested container, on its parent's."""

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
        self._in_every_image = list(allowed_devices(config.allowed_devices))
        self._held: dict[str, list[str]] = {}  # By name: NVML may not know the GPU yet.
        self._lenders: dict[str, str | None] = {}  # The container that each draws on.
        self._ended: set[str] = set()  # For the failure of a GPU.
        self._monitor: GpuMonitor | None = None
        self._checks: asyncio.Task[None] | None = None

    async def recover(self, running: Mapping[str, Launch], report: OnLimitation) -> None:
        self._report = report
        for launch in running.values():
            if record := self._workspaces.find(launch, _RECORD):
                self._held[launch.id] = read_kernel_text(record).split()
                self._lenders[launch.id] = self._lender_of(launch)
        for launch in running.values():
            self._show(launch)
        if self._inventory.has_driver:
            discovery.save_inventory(self._inventory, self._work_dir)
            self._on_news()
            self._monitor = GpuMonitor(self._inventory, self._on_news)
            self._checks = asyncio.create_task(self._check_machine())

    def prepare(self, launch: Launch) -> Waiting:
        if launch.kind == "group":
            return None
        if launch.kind != "inside" and self._take(launch) < _wanted(launch):
            failed = "".join(f"; {phrase}" for phrase in self.failed_gpus)
            raise LaunchError(
                f"{_wanted(launch)} GPUs are not free on the agent{failed}",
                machine_fault=self._lender_of(launch) is None,
            )
        if self._inventory.has_driver and self._visible(launch) and device_files.lacks_uvm():
            return self._make_uvm_and_furnish(launch)
        self._furnish(launch)
        return None

    def update(self, launch: Launch) -> None:
        if launch.kind == "executor":
            self._take(launch)
            self._show(launch)

    def limitation(self, launch: Launch) -> Limitation | None:
        """For one that has crashed before it could be ended, as while the agent was down."""
        return self._failure_of(launch.id) if launch.wait_status else None

    def destroy(self, launch: Launch) -> None:
        self._held.pop(launch.id, None)
        self._lenders.pop(launch.id, None)
        self._ended.discard(launch.id)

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
        sound = [gpu for gpu in self._inventory.offered if not gpu.failure]
        if problem := cdi.problem_with(sound, self._inventory.driver):
            logs.notices.warning("{}", problem)

    def _on_news(self) -> None:
        for name in self._held.keys() - self._ended:
            if limitation := self._failure_of(name):
                self._ended.add(name)
                asyncio.get_running_loop().call_soon(self._report, name, limitation)
        failed = tuple(filter(None, (gpu.failure for gpu in self._inventory.offered)))
        if failed != self.failed_gpus:
            log = _log.warning if failed else _log.info
            log("GPUs out of use: %s", "; ".join(failed) or "none")
            self.failed_gpus = failed
            discovery.save_inventory(self._inventory, self._work_dir)
            self.on_condition()

    def _failure_of(self, container_id: str) -> Limitation | None:
        for gpu in self._named(self._held.get(container_id, ())):
            if gpu.is_fatal:
                cause = f"Its GPU failed. {gpu.failure}"
                return Limitation("REASON_CONTAINER_LIMITATION", cause, machine_fault=True)
        return None

    def _take(self, launch: Launch) -> int:
        before, lender = self._held.get(launch.id, []), self._lender_of(launch)
        if _wanted(launch) != len(before):
            pool = self._named(self._held.get(lender, ())) if lender else self._inventory.offered
            rivals = [other for other in self._held if self._lenders[other] == lender]
            taken = {name for other in rivals for name in self._held[other]}
            free = (gpu.name for gpu in pool if gpu.name not in taken and not gpu.failure)
            names = [*before, *free][: _wanted(launch)]
            self._held[launch.id], self._lenders[launch.id] = names, lender
            write_whole(self._workspaces.of(launch) / _RECORD, " ".join(names).encode())
        return len(self._held.get(launch.id, ()))

    def _named(self, names: Sequence[str]) -> list[Gpu]:
        return [gpu for gpu in self._inventory.gpus if gpu.name in names]

    def _lender_of(self, launch: Launch) -> str | None:
        return launch.parent.id if launch.parent and launch.parent.kind != "group" else None

    def _visible(self, launch: Launch) -> list[Gpu]:
        if launch.id in self._held or not launch.parent:
            return self._named(self._held.get(launch.id, ()))
        return self._visible(launch.parent)

    async def _make_uvm_and_furnish(self, launch: Launch) -> None:
        await device_files.make_uvm()
        self._furnish(launch)

    def _furnish(self, launch: Launch) -> None:
        if launch.has_image and (gpus := self._visible(launch)):
            cdi.inject(launch, gpus, self._inventory.driver)
        self._show(launch)

    def _show(self, launch: Launch) -> None:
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
        return self._can_deny and EVERY_DEVICE not in launch.devices

    def _cuda_names(self, launch: Launch, gpus: Sequence[Gpu]) -> list[str]:
        """Numbers, since vLLM takes no UUIDs, unless one might come to mean another GPU.

        CUDA and NVML number only the GPUs whose device files the process can open.
        """
        names, own = [gpu.name for gpu in gpus], {gpu.path for gpu in gpus}
        if not (gpus and self._inventory.has_driver):
            return names
        has_files = all(path and os.path.exists(path) for path in own)
        is_apart = self._confines(launch)
        if not is_apart and launch.has_image and not launch.require_runc().privileged:
            runc = launch.require_runc()
            paths = {*runc.device_nodes.values(), *self._in_every_image}
            targets = (f"{bind.target}/" for bind in runc.binds)
            if any(map(device_files.is_gpu_file, paths - own)) or any(
                target.startswith("/dev/nvidia") or target == "/dev/" for target in targets
            ):
                return names
            is_apart = True
        if is_apart and has_files:
            return list(map(str, range(len(gpus))))
        if is_apart and device_files.gpu_files():  # It is denied some, and may yet make its own.
            return names
        numbers = self._inventory.cuda_numbers(gpus)
        return names if numbers is None else list(map(str, numbers))


def _wanted(launch: Launch) -> int:
    return launch.resources.scalars.get("gpus", 0) // 1000
