"""What NVML says of the GPUs, and running the worker that asks it (`nvml_worker`)."""

import asyncio
import contextlib
import ctypes
import functools
import subprocess
import threading
from collections.abc import AsyncGenerator, Iterable

import msgspec

from runrig._internal.agent.host import programs

NO_ANSWER = "NVML does not answer"
_WORKER = "runrig._internal.agent.isolators.gpus.nvml_worker"
_WORKER_TIMEOUT = 60.0  # The worker itself gives up on a hung call much sooner.


class GpuStatus(msgspec.Struct, frozen=True):
    """What NVML says of one GPU."""

    number: int  # NVML's index, which nvidia-smi shows.
    uuid: str | None = None
    minor: int | None = None
    address: tuple[int, int, int] | None = None  # On the PCI bus.
    is_mig: bool = False
    problem: str | None = None
    is_lost: bool = False  # The problem is one that no program on the GPU survives.
    has_memory_errors: bool = False  # Uncorrected ones, since it was last reset.
    timed_out: bool = False  # NVML did not answer, which proves nothing about the GPU.
    name: str | None = None  # Of the product.
    memory: int | None = None  # All that it has, in bytes.
    utilization: int | None = None  # In percent.
    memory_used: int | None = None  # In bytes.


class NvmlReport(msgspec.Struct, frozen=True):
    """One line of the worker's output."""

    statuses: tuple[GpuStatus, ...] = ()
    xids: tuple[tuple[str, int], ...] = ()  # Each after the UUID of its GPU.
    driver: str | None = None  # Its version.
    problem: str | None = None  # Of NVML as a whole. Then there are no readings.


@functools.cache
def first_report() -> NvmlReport | None:
    """Return a report of every GPU, or None without NVML. It blocks, so it is for the start."""
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    command = programs.worker_command(_WORKER, "list")
    process = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
    assert process.stdout
    (timer := threading.Timer(_WORKER_TIMEOUT, process.kill)).start()
    with process.stdout:
        line = process.stdout.readline()
    timer.cancel()
    process.kill()
    (reaper := threading.Thread(target=process.wait, daemon=True)).start()
    reaper.join(1)  # The driver can hold it for ever.
    return _decode(line)


class NvmlWorkers:
    """Runs workers, and counts those that have not ended."""

    def __init__(self) -> None:
        self._processes: list[asyncio.subprocess.Process] = []

    @property
    def alive(self) -> int:
        """How many workers exist, with those that were killed but are stuck in the driver."""
        self._processes = [one for one in self._processes if one.returncode is None]
        return len(self._processes)

    async def survey(self) -> NvmlReport:
        """Return a report of every GPU, as a program that starts now would find it."""
        async with contextlib.aclosing(self._run("survey")) as reports:
            return await anext(reports)

    def watch(self, numbers: Iterable[int]) -> AsyncGenerator[NvmlReport, None]:
        """Yield a report of these GPUs each second and at each Xid. The last has a `problem`."""
        return self._run("watch", *map(str, numbers))

    async def close(self) -> None:
        if exits := [asyncio.create_task(one.wait()) for one in self._processes]:
            for late in (await asyncio.wait(exits, timeout=1))[1]:
                late.cancel()

    async def _run(self, *arguments: str) -> AsyncGenerator[NvmlReport, None]:
        process = await programs.start_worker(_WORKER, *arguments, stdout=asyncio.subprocess.PIPE)
        assert process.stdout
        self._processes.append(process)
        try:
            while True:
                try:
                    report = _decode(
                        await asyncio.wait_for(process.stdout.readline(), _WORKER_TIMEOUT)
                    )
                except TimeoutError:
                    report = NvmlReport(problem=NO_ANSWER)
                yield report
                if report.problem:
                    return
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()


def _decode(line: bytes) -> NvmlReport:
    try:
        return msgspec.json.decode(line, type=NvmlReport)
    except msgspec.DecodeError:
        return NvmlReport(problem="the process that asks NVML has crashed")
