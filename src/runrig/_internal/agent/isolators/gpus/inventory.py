"""The machine's GPUs, and which of them can be used. It reads no clock, disk or driver."""

from collections.abc import Iterable, Sequence

import msgspec

from runrig._internal.agent.isolators.gpus import xids
from runrig._internal.agent.isolators.gpus.nvml import GpuStatus, NvmlReport

_FIRST_REST, _LONGEST_REST = 30.0, 3600.0
_FORGIVEN_AFTER = 86400.0
_UNLISTED = "NVML no longer lists it"


class XidFault(msgspec.Struct):
    """The latest Xid that has taken a GPU out of use."""

    xid: int
    at: float
    rest: float  # For how long from then it stays out.
    stands: bool = True
    is_confirmed: bool = False  # NVML has since found the GPU broken too.


class Gpu(msgspec.Struct, eq=False):
    """A place for a GPU. It outlasts the GPU's failure, and passes to a card that replaces it."""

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
        fault = self.fault
        return self.is_lost or bool(fault and fault.stands and fault.xid not in xids.MILD)

    def agrees_with(self, reading: GpuStatus) -> bool:
        ours = (self.uuid, self.is_mig, self.problem)
        return ours == (reading.uuid, reading.is_mig, reading.problem)

    def take(self, reading: GpuStatus) -> None:
        """What the reading could not tell is kept."""
        self.number, self.problem, self.is_lost = reading.number, reading.problem, reading.is_lost
        if reading.uuid and reading.uuid != self.uuid:
            self.uuid, self.fault = reading.uuid, None
        self.minor = self.minor if reading.minor is None else reading.minor
        self.address = reading.address or self.address
        self.is_mig = reading.is_mig or (self.is_mig and bool(reading.problem) and self.is_listed)


class GpuInventory(msgspec.Struct):
    gpus: list[Gpu] = []  # With those that the agent does not offer.
    has_driver: bool = True  # Otherwise they are only names, and nothing watches them.
    driver: str | None = None  # Its version.
    selection: str | None = None  # What named the offered ones, if anything did.

    @property
    def offered(self) -> list[Gpu]:
        return [gpu for gpu in self.gpus if gpu.is_offered]

    def apply_survey(self, report: NvmlReport, now: float) -> None:
        if report.problem:  # Programs that are running keep their GPUs, as after an upgrade.
            for gpu in self.gpus:
                gpu.problem, gpu.is_lost = report.problem, False
            return
        self.driver = report.driver
        found = self._match(report.readings)
        for gpu in self.gpus:
            reading = found.get(gpu) or GpuStatus(gpu.number, problem=_UNLISTED, is_lost=True)
            gpu.is_listed = gpu in found
            gpu.take(reading)
        self.apply_xids(report.xids, now)
        troubled = {uuid for uuid, xid in report.xids if xid not in xids.OF_A_PROGRAM}
        for gpu in self.gpus:
            if gpu.fault and gpu.fault.stands and gpu.uuid not in troubled:
                _review(gpu.fault, gpu, found.get(gpu), now)

    def apply_xids(self, events: Iterable[tuple[str, int]], now: float) -> None:
        for uuid, xid in events:
            gpu = next((gpu for gpu in self.gpus if gpu.uuid == uuid), None)
            if gpu is None or xid in xids.OF_A_PROGRAM:
                continue
            if (last := gpu.fault) is None or now - last.at > _FORGIVEN_AFTER:
                gpu.fault = XidFault(xid, now, _FIRST_REST)
            elif not last.stands:
                gpu.fault = XidFault(xid, now, min(2 * last.rest, _LONGEST_REST))
            else:  # One error brings on others. The first grave one is the cause.
                last.xid, last.at = xid if last.xid in xids.MILD else last.xid, now

    def cuda_numbers(self, own: Sequence[Gpu]) -> list[int] | None:
        """Their places in PCI order, for a process that can reach every GPU. None if in doubt.

        NVML counts a GPU that is lost or in MIG mode, and CUDA may not.
        """
        listed = sorted((gpu for gpu in self.gpus if gpu.is_listed), key=lambda gpu: gpu.number)
        if all(gpu.address for gpu in listed):
            listed.sort(key=lambda gpu: gpu.address or ())
        if any(gpu.is_mig for gpu in listed) or not set(own) <= set(listed):
            return None
        places = [listed.index(gpu) for gpu in own]
        return None if any(gpu.problem for gpu in listed[: max(places, default=0)]) else places

    def _match(self, readings: Sequence[GpuStatus]) -> dict[Gpu, GpuStatus]:
        """By UUID, and then the rest: a lost GPU tells none, and a new card has another."""
        by_uuid = {reading.uuid: reading for reading in readings if reading.uuid}
        found = {gpu: by_uuid[gpu.uuid] for gpu in self.gpus if gpu.uuid in by_uuid}
        for same_number in (True, False):
            for reading in [reading for reading in readings if reading not in found.values()]:
                vacant = [gpu for gpu in self.gpus if gpu not in found]
                fitting = [gpu for gpu in vacant if gpu.number == reading.number or not same_number]
                if not (fitting or same_number):
                    self.gpus += (fitting := [Gpu(reading.number)])
                if fitting:
                    found[fitting[0]] = reading
        return found


def _review(fault: XidFault, gpu: Gpu, reading: GpuStatus | None, now: float) -> None:
    """A GPU that NVML found broken and now finds sound was reset, so it need rest no longer."""
    awaits_reset = reading and reading.has_memory_errors and fault.xid in xids.NEED_A_RESET
    if gpu.problem or awaits_reset:
        fault.is_confirmed |= not (reading and reading.timed_out)
    elif fault.is_confirmed or not 0 <= now - fault.at < fault.rest:
        fault.stands = False
