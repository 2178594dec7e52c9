"""Bringing the statuses of the first release's agents up to date, as they enter the core.

Masters are upgraded first, so such an agent may still run tasks, or repeat a status that it stored.
It says how a command ended only in one of three fixed sentences. Nothing else in the queue reads
a status's text, other than to show it.
"""

import re
import signal

from msgspec.structs import replace

from runrig.wire import mesos

_EXITED = re.compile(r"(?:Command )?exited with status (\d{1,3})")
_SIGNALLED = re.compile(r"(?:Command )?terminated with signal (.+?)(?: \(core dumped\))?")
_UNRUNNABLE = re.compile(r"Cannot run (.*): ")
_NOT_EXECUTABLE, _NOT_FOUND = 126, 127


def upgraded(status: mesos.TaskStatus) -> mesos.TaskStatus:
    """Return the status with a `job_end`, if it has none and its message says what that holds."""
    message = status.message
    if status.job_end or not message or status.reason == "REASON_RECONCILIATION":
        return status
    if exited := _EXITED.fullmatch(message):
        return replace(status, job_end=mesos.JobTaskEnd(wait_status=int(exited[1]) << 8))
    if signalled := _SIGNALLED.fullmatch(message):
        for number in signal.valid_signals():
            if signalled[1] == str(signal.strsignal(number) or number):
                return replace(status, job_end=mesos.JobTaskEnd(wait_status=int(number)))
    if status.state == "TASK_FAILED" and (unrunnable := _UNRUNNABLE.search(message)):
        code = _NOT_FOUND if "No such file" in message else _NOT_EXECUTABLE
        if " " in unrunnable[1]:
            message += "; no shell reads the command, so use sh -c"
        return replace(status, message=message, job_end=mesos.JobTaskEnd(start_failure=code))
    return status
