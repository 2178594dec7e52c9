"""The program that asks NVML about the GPUs, and prints each `NvmlReport` as a line of JSON.

It is a process of its own, since a call into a failing driver can hang or crash, and a process
keeps NVML's first view of a GPU. Its arguments are one of:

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

_START_TIMEOUT = 15.0  # Without nvidia-persistenced, the driver sets up each GPU first.
_CALL_TIMEOUT = 5.0
_WATCH_SECONDS, _SURVEY_SECONDS = 1.0, 0.3
_MAX_XIDS = 64
_RECOVERY_ACTION = 230  # NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, which older pynvml lacks.
_RESET, _REBOOT = "the driver asks for its reset", "the driver asks for a reboot"
_ACTIONS = {1: _RESET, 2: _REBOOT, 4: _RESET, 6: _RESET, 7: _REBOOT}
_LOST = (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_RESET_REQUIRED)
_UNREACHABLE = (*_LOST, nvml.NVML_ERROR_UNKNOWN)  # A GPU that is off the bus often gives the last.


class _Session:
    """This process's use of NVML."""

    def __init__(self) -> None:
        self._events: Any = None
        self._uuids: dict[int | None, str] = {}  # By handle, since a lost GPU no longer tells it.
        self._xids: queue.SimpleQueue[tuple[str, int]] = queue.SimpleQueue()

    def start(self, listens: bool) -> NvmlReport | tuple[int, str | None]:
        """Start NVML.

        Return the number of GPUs and the driver's version, or a report of why not.
        """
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
        """Return a GPU's status, and subscribe to its Xids if this session listens."""
        status = GpuStatus(number)
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(number)
            status = replace(status, uuid=nvml.nvmlDeviceGetUUID(handle))
            minor = _call(nvml.nvmlDeviceGetMinorNumber, handle, failures=_UNREACHABLE)
            status = replace(status, minor=minor)
            status = _add_use(_add_health(status, handle), handle)
        except nvml.NVMLError as error:
            is_lost = error.value in (_LOST if status.uuid else _UNREACHABLE)
            return replace(status, problem=f'NVML says "{error}"', is_lost=is_lost)
        if self._events is not None and status.uuid and _key(handle) not in self._uuids:
            self._uuids[_key(handle)] = status.uuid
            with contextlib.suppress(nvml.NVMLError):
                kind = nvml.nvmlEventTypeXidCriticalError
                nvml.nvmlDeviceRegisterEvents(handle, kind, self._events)
        return status

    def listen(self) -> None:
        """Queue the Xids that arrive, for ever. It is for a thread."""
        while self._events is not None:
            delay = 0.01
            try:
                event = nvml.nvmlEventSetWait(self._events, 200)
                if event.eventType == nvml.nvmlEventTypeXidCriticalError:
                    device = event.device
                    uuid = self._uuids.get(_key(device)) or nvml.nvmlDeviceGetUUID(device)
                    self._xids.put((uuid, event.eventData))
            except nvml.NVMLError as error:  # It does not say of which GPU, but `read` will.
                delay = 0.05 if error.value == nvml.NVML_ERROR_TIMEOUT else 0.5
            time.sleep(delay)

    def xids(self, seconds: float) -> tuple[tuple[str, int], ...]:
        """Return the queued Xids, waiting that long for the first."""
        events = []
        with contextlib.suppress(queue.Empty):
            events.append(self._xids.get(timeout=seconds))
            while len(events) < _MAX_XIDS:
                events.append(self._xids.get_nowait())
        return tuple(dict.fromkeys(events))


def _add_health(status: GpuStatus, handle: Any) -> GpuStatus:
    memory = _call(nvml.nvmlDeviceGetMemoryInfo, handle, failures=_UNREACHABLE)  # Does it answer?
    pci = _call(nvml.nvmlDeviceGetPciInfo, handle)
    mig = _call(nvml.nvmlDeviceGetMigMode, handle)
    uncorrected = (nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC)
    problem = None
    fields = _call(nvml.nvmlDeviceGetFieldValues, handle, [_RECOVERY_ACTION])
    if fields and fields[0].nvmlReturn == nvml.NVML_SUCCESS:
        problem = _ACTIONS.get(fields[0].value.uiVal)
    if (rows := _call(nvml.nvmlDeviceGetRemappedRows, handle)) and rows[3]:
        problem = "it has failed to remap a bad row of its memory"
    return replace(
        status,
        name=_call(nvml.nvmlDeviceGetName, handle),
        memory=memory.total if memory else None,
        address=pci and (pci.domain, pci.bus, pci.device),
        is_mig=bool(mig and mig[0] == nvml.NVML_DEVICE_MIG_ENABLE),
        problem=problem,
        has_memory_errors=bool(_call(nvml.nvmlDeviceGetTotalEccErrors, handle, *uncorrected)),
    )


def _add_use(status: GpuStatus, handle: Any) -> GpuStatus:
    rates = _call(nvml.nvmlDeviceGetUtilizationRates, handle)
    # The older call counts as used what the driver reserves for itself, up to a gigabyte.
    memory = _call(nvml.nvmlDeviceGetMemoryInfo, handle, nvml.nvmlMemory_v2)
    memory = memory or _call(nvml.nvmlDeviceGetMemoryInfo, handle)
    return replace(
        status,
        utilization=rates.gpu if rates and rates.gpu <= 100 else None,
        memory_used=memory.used if memory and memory.used <= memory.total else None,
    )


def _call(
    function: Callable[..., _T], *arguments: object, failures: tuple[int, ...] = _LOST
) -> _T | None:
    """Call NVML.

    Any error but the `failures` gives None: a library or a GPU may lack the function.
    """
    try:
        return function(*arguments)
    except nvml.NVMLError as error:
        if error.value in failures:
            raise
        return None


def _key(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def _call_in_threads(calls: Iterable[Callable[[], _T]], seconds: float) -> list[_T]:
    """Return the results of the calls, giving up on the rest when none has ended for that long."""
    ended: queue.SimpleQueue[_T] = queue.SimpleQueue()
    threads = [threading.Thread(target=lambda c=call: ended.put(c())) for call in calls]
    for thread in threads:
        thread.start()
    answers: list[_T] = []
    with contextlib.suppress(queue.Empty):
        while len(answers) < len(threads):
            answers.append(ended.get(timeout=seconds))
    return answers


def _read_all(session: _Session, numbers: list[int]) -> tuple[GpuStatus, ...]:
    calls = (functools.partial(session.read, number) for number in numbers)
    answered = {status.number: status for status in _call_in_threads(calls, _CALL_TIMEOUT)}
    return tuple(
        answered.get(n) or GpuStatus(n, problem=NO_ANSWER, timed_out=True) for n in numbers
    )


def main(output: int, mode: str, *watched: str) -> None:
    def emit(report: NvmlReport) -> None:
        os.write(output, msgspec.json.encode(report) + b"\n")

    session = _Session()
    answers = _call_in_threads([functools.partial(session.start, mode != "list")], _START_TIMEOUT)
    if isinstance(started := answers[0] if answers else NvmlReport(problem=NO_ANSWER), NvmlReport):
        emit(started)
        return
    count, driver = started
    numbers = list(map(int, watched) if mode == "watch" else range(count))
    statuses = _read_all(session, numbers)
    threading.Thread(target=session.listen).start()
    emit(NvmlReport(statuses, session.xids(_SURVEY_SECONDS if mode == "survey" else 0), driver))
    while mode == "watch":
        # An Xid does not wait for a status, which its GPU may never give.
        if not (xids := session.xids(_WATCH_SECONDS)):
            statuses = _read_all(session, numbers)
        emit(NvmlReport(statuses, xids, driver))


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
