"""The machine's GPUs, and which of them can be used. It reads no clock, disk or driver.

Two things take a GPU out of use. A `problem` is what NVML said of it at the last survey, and lasts
until a survey says otherwise. An Xid is an event, so it is kept as a `fault`, which stands for a
quarantine that doubles each time that it recurs within a day.

These records are stored, so their fields must keep their names.
"""

from collections.abc import Iterable, Sequence

import msgspec

from runrig._internal.agent.isolators.gpus import xids
from runrig._internal.agent.isolators.gpus.nvml import GpuStatus, NvmlReport

_FIRST_QUARANTINE, _LONGEST_QUARANTINE = 30.0, 3600.0
_FAULT_MEMORY_SECONDS = 86400.0
_UNLISTED = "NVML no longer lists it"


class XidFault(msgspec.Struct):
    """The latest Xid that has taken a GPU out of use."""

    xid: int
    at: float
    rest: float  # Its quarantine: the seconds from `at` for which it stays out of use.
    stands: bool = True  # False once the quarantine is over.
    is_confirmed: bool = False  # NVML has since found the GPU broken too.


class Gpu(msgspec.Struct, eq=False):
    """A slot for a GPU. It outlasts the GPU's failure, and passes to a card that replaces it."""

    number: int
    uuid: str | None = None
    minor: int | None = None
    address: tuple[int, int, int] | None = None
    is_offered: bool = False  # It is one of the agent's `gpus`.
    is_listed: bool = True
    is_mig: bool = False
    problem: str | None = None  # As of the latest survey.
    is_lost: bool = False
    fault: XidFault | None = None
    product: str | None = None  # NVML's name for it.
    memory: int | None = None  # In bytes.

    @property
    def name(self) -> str:
        return self.uuid or str(self.number)

    @property
    def path(self) -> str | None:
        return None if self.minor is None else f"/dev/nvidia{self.minor}"

    @property
    def failure(self) -> str | None:
        """A phrase that names it and says why it cannot be used."""
        causes = [xids.describe(self.fault.xid)] if self.fault and self.fault.stands else []
        causes += [self.problem] if self.problem else []
        causes += ["it is in MIG mode, which is not supported"] if self.is_mig else []
        label = f"GPU {self.number} ({self.uuid})" if self.uuid else f"GPU {self.number}"
        return f"{label}: {causes[0]}" if causes else None

    @property
    def is_fatal(self) -> bool:
        """Whether it has failed in a way that a task running on it does not survive."""
        fault = self.fault
        return self.is_lost or bool(fault and fault.stands and fault.xid not in xids.MILD)

    def agrees_with(self, status: GpuStatus) -> bool:
        ours = (self.uuid, self.is_mig, self.problem)
        return ours == (status.uuid, status.is_mig, status.problem)

    def update(self, status: GpuStatus) -> None:
        """Update it from what NVML says. What NVML could not tell is kept."""
        self.number, self.problem, self.is_lost = status.number, status.problem, status.is_lost
        if status.uuid and status.uuid != self.uuid:
            self.uuid, self.fault, self.product, self.memory = status.uuid, None, None, None
        self.product, self.memory = status.name or self.product, status.memory or self.memory
        self.minor = self.minor if status.minor is None else status.minor
        self.address = status.address or self.address
        self.is_mig = status.is_mig or (self.is_mig and bool(status.problem) and self.is_listed)


class GpuInventory(msgspec.Struct):
    """All of the machine's GPUs."""

    gpus: list[Gpu] = []  # With those that the agent does not offer.
    has_driver: bool = True  # Otherwise they are only names, and nothing watches them.
    driver: str | None = None  # Its version.
    selection: str | None = None  # What named the offered ones, if anything did.

    @property
    def offered(self) -> list[Gpu]:
        return [gpu for gpu in self.gpus if gpu.is_offered]

    def apply_survey(self, report: NvmlReport, now: float) -> None:
        """Update every GPU from a report of them all, and end the quarantines that are over."""
        if report.problem:  # Programs that are running keep their GPUs, as after an upgrade.
            for gpu in self.gpus:
                gpu.problem, gpu.is_lost = report.problem, False
            return
        self.driver = report.driver
        found = self._match(report.statuses)
        for gpu in self.gpus:
            status = found.get(gpu) or GpuStatus(gpu.number, problem=_UNLISTED, is_lost=True)
            gpu.is_listed = gpu in found
            gpu.update(status)
        self.apply_xids(report.xids, now)
        troubled = {uuid for uuid, xid in report.xids if xid not in xids.APPLICATION_ERRORS}
        for gpu in self.gpus:
            if gpu.fault and gpu.fault.stands and gpu.uuid not in troubled:
                _review_fault(gpu.fault, gpu, found.get(gpu), now)

    def apply_xids(self, events: Iterable[tuple[str, int]], now: float) -> None:
        """Take GPUs out of use for these events, each a UUID and an Xid."""
        for uuid, xid in events:
            gpu = next((gpu for gpu in self.gpus if gpu.uuid == uuid), None)
            if gpu is None or xid in xids.APPLICATION_ERRORS:
                continue
            if (last := gpu.fault) is None or now - last.at > _FAULT_MEMORY_SECONDS:
                gpu.fault = XidFault(xid, now, _FIRST_QUARANTINE)
            elif not last.stands:
                gpu.fault = XidFault(xid, now, min(2 * last.rest, _LONGEST_QUARANTINE))
            else:  # One error brings on others. The first grave one is the cause.
                last.at = now
                if last.xid in xids.MILD:
                    last.xid = xid

    def cuda_numbers(self, own: Sequence[Gpu]) -> list[int] | None:
        """Return CUDA's numbers for these GPUs, in a process that can reach all. None if in doubt.

        They are places in PCI order. NVML counts a GPU that is lost or in MIG mode, and CUDA may
        not.
        """
        listed = sorted((gpu for gpu in self.gpus if gpu.is_listed), key=lambda gpu: gpu.number)
        if all(gpu.address for gpu in listed):
            listed.sort(key=lambda gpu: gpu.address or ())
        if any(gpu.is_mig for gpu in listed) or not set(own) <= set(listed):
            return None
        places = [listed.index(gpu) for gpu in own]
        return None if any(gpu.problem for gpu in listed[: max(places, default=0)]) else places

    def _match(self, statuses: Sequence[GpuStatus]) -> dict[Gpu, GpuStatus]:
        """Pair slots with statuses: by UUID, then by number, then in order, adding slots as needed.

        A lost GPU tells no UUID, and a new card has another.
        """
        by_uuid = {status.uuid: status for status in statuses if status.uuid}
        found = {gpu: by_uuid[gpu.uuid] for gpu in self.gpus if gpu.uuid in by_uuid}
        for same_number in (True, False):
            for status in [status for status in statuses if status not in found.values()]:
                vacant = [gpu for gpu in self.gpus if gpu not in found]
                matches = [gpu for gpu in vacant if gpu.number == status.number or not same_number]
                if not (matches or same_number):
                    matches = [Gpu(status.number)]
                    self.gpus += matches
                if matches:
                    found[matches[0]] = status
        return found


def _review_fault(fault: XidFault, gpu: Gpu, status: GpuStatus | None, now: float) -> None:
    """End a quarantine when its time is up, or once a GPU that NVML found broken is sound again."""
    awaits_reset = status and status.has_memory_errors and fault.xid in xids.NEED_A_RESET
    if gpu.problem or awaits_reset:
        fault.is_confirmed |= not (status and status.timed_out)
    elif fault.is_confirmed or not 0 <= now - fault.at < fault.rest:
        fault.stands = False
