"""Asks NVML about the GPUs, and prints `NvmlReport`s. The agent runs it as a process of its own.

A call into a failing driver can hang or crash, and a process keeps NVML's first view of a GPU.

    list            one report of every GPU
    survey          the same, with the Xids of a short while
    watch N...      reports of these GPUs, until nobody reads them
"""

import contextlib
import ctypes
import functools
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import msgspec
import pynvml as nvml
from msgspec.structs import replace

from runrig._internal.agent.isolators.gpus.nvml import NO_ANSWER, GpuStatus, NvmlReport

_T = TypeVar("_T")

_START_SECONDS = 15.0  # Without nvidia-persistenced, the driver sets up each GPU first.
_ANSWER_SECONDS = 5.0
_WATCH_SECONDS, _SURVEY_SECONDS = 1.0, 0.3
_MOST_XIDS = 64
_RECOVERY_ACTION = 230  # NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, which older pynvml lacks.
_RESET, _REBOOT = "the driver asks for its reset", "the driver asks for a reboot"
_ACTIONS = {1: _RESET, 2: _REBOOT, 4: _RESET, 6: _RESET, 7: _REBOOT}
_LOST = (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_RESET_REQUIRED)
_UNREACHABLE = (*_LOST, nvml.NVML_ERROR_UNKNOWN)  # A GPU that is off the bus often gives the last.


class _Probe:
    def __init__(self) -> None:
        self._events: Any = None
        self._uuids: dict[int | None, str] = {}  # By handle, since a lost GPU no longer tells it.
        self._xids: queue.SimpleQueue[tuple[str, int]] = queue.SimpleQueue()

    def start(self, listens: bool) -> NvmlReport | tuple[int, str | None]:
        """The number of GPUs and the driver's version, or else why NVML cannot be used."""
        try:
            nvml.nvmlInit()
            count = nvml.nvmlDeviceGetCount()
        except nvml.NVMLError as error:
            return NvmlReport(problem=f'NVML cannot start: "{error}"')
        with contextlib.suppress(nvml.NVMLError):
            self._events = nvml.nvmlEventSetCreate() if listens else None
        with contextlib.suppress(nvml.NVMLError):
            return count, nvml.nvmlSystemGetDriverVersion()
        return count, None

    def read(self, number: int) -> GpuStatus:
        reading = GpuStatus(number)
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(number)
            reading = replace(reading, uuid=nvml.nvmlDeviceGetUUID(handle))
            minor = _ask(nvml.nvmlDeviceGetMinorNumber, handle, failures=_UNREACHABLE)
            reading = replace(reading, minor=minor)
            reading = _examine(reading, handle)
        except nvml.NVMLError as error:
            is_lost = error.value in (_LOST if reading.uuid else _UNREACHABLE)
            return replace(reading, problem=f'NVML says "{error}"', is_lost=is_lost)
        if self._events is not None and reading.uuid and _key(handle) not in self._uuids:
            self._uuids[_key(handle)] = reading.uuid
            with contextlib.suppress(nvml.NVMLError):
                kind = nvml.nvmlEventTypeXidCriticalError
                nvml.nvmlDeviceRegisterEvents(handle, kind, self._events)
        return reading

    def listen(self) -> None:
        while self._events is not None:
            pause = 0.01
            try:
                event = nvml.nvmlEventSetWait(self._events, 200)
                if event.eventType == nvml.nvmlEventTypeXidCriticalError:
                    device = event.device
                    uuid = self._uuids.get(_key(device)) or nvml.nvmlDeviceGetUUID(device)
                    self._xids.put((uuid, event.eventData))
            except nvml.NVMLError as error:  # It does not say of which GPU, but `read` will.
                pause = 0.05 if error.value == nvml.NVML_ERROR_TIMEOUT else 0.5
            time.sleep(pause)

    def xids(self, seconds: float) -> tuple[tuple[str, int], ...]:
        """Waits that long for the first."""
        heard = []
        with contextlib.suppress(queue.Empty):
            heard.append(self._xids.get(timeout=seconds))
            while len(heard) < _MOST_XIDS:
                heard.append(self._xids.get_nowait())
        return tuple(dict.fromkeys(heard))


def _examine(reading: GpuStatus, handle: Any) -> GpuStatus:
    _ask(nvml.nvmlDeviceGetMemoryInfo, handle, failures=_UNREACHABLE)  # Does it answer?
    pci = _ask(nvml.nvmlDeviceGetPciInfo, handle)
    mig = _ask(nvml.nvmlDeviceGetMigMode, handle)
    uncorrected = (nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC)
    problem = None
    fields = _ask(nvml.nvmlDeviceGetFieldValues, handle, [_RECOVERY_ACTION])
    if fields and fields[0].nvmlReturn == nvml.NVML_SUCCESS:
        problem = _ACTIONS.get(fields[0].value.uiVal)
    if (rows := _ask(nvml.nvmlDeviceGetRemappedRows, handle)) and rows[3]:
        problem = "it has failed to remap a bad row of its memory"
    return replace(
        reading,
        address=pci and (pci.domain, pci.bus, pci.device),
        is_mig=bool(mig and mig[0] == nvml.NVML_DEVICE_MIG_ENABLE),
        problem=problem,
        has_memory_errors=bool(_ask(nvml.nvmlDeviceGetTotalEccErrors, handle, *uncorrected)),
    )


def _ask(
    function: Callable[..., _T], *arguments: object, failures: tuple[int, ...] = _LOST
) -> _T | None:
    """None after any error but the `failures`: a library or a GPU may lack the function."""
    try:
        return function(*arguments)
    except nvml.NVMLError as error:
        if error.value in failures:
            raise
        return None


def _key(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def _answers(calls: Iterable[Callable[[], _T]], seconds: float) -> list[_T]:
    """Each call has a thread. Those are given up that still hang when none has ended that long."""
    ended: queue.SimpleQueue[_T] = queue.SimpleQueue()
    threads = [threading.Thread(target=lambda c=call: ended.put(c())) for call in calls]
    for thread in threads:
        thread.start()
    answers: list[_T] = []
    with contextlib.suppress(queue.Empty):
        while len(answers) < len(threads):
            answers.append(ended.get(timeout=seconds))
    return answers


def _readings(probe: _Probe, numbers: list[int]) -> tuple[GpuStatus, ...]:
    calls = (functools.partial(probe.read, number) for number in numbers)
    answered = {reading.number: reading for reading in _answers(calls, _ANSWER_SECONDS)}
    return tuple(
        answered.get(n) or GpuStatus(n, problem=NO_ANSWER, timed_out=True) for n in numbers
    )


def main(output: int, mode: str, *watched: str) -> None:
    def say(report: NvmlReport) -> None:
        os.write(output, msgspec.json.encode(report) + b"\n")

    probe = _Probe()
    answers = _answers([functools.partial(probe.start, mode != "list")], _START_SECONDS)
    if isinstance(started := answers[0] if answers else NvmlReport(problem=NO_ANSWER), NvmlReport):
        say(started)
        return
    count, driver = started
    numbers = list(map(int, watched) if mode == "watch" else range(count))
    readings = _readings(probe, numbers)
    threading.Thread(target=probe.listen).start()
    say(NvmlReport(readings, probe.xids(_SURVEY_SECONDS if mode == "survey" else 0), driver))
    while mode == "watch":
        # An Xid does not wait for readings, which its GPU may never give.
        if not (xids := probe.xids(_WATCH_SECONDS)):
            readings = _readings(probe, numbers)
        say(NvmlReport(readings, xids, driver))


if __name__ == "__main__":
    reports = os.dup(1)
    os.dup2(2, 1)  # The library prints some warnings there.
    try:
        main(reports, *sys.argv[1:])
    except BrokenPipeError:
        pass
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        os._exit(0)  # Python would wait for the threads that hang.
