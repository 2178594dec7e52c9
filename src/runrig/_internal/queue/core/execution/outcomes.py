"""From a task's last status to how its attempt ended."""

import os
import re
import signal
from typing import NamedTuple

from runrig._internal.base.units import duration_text
from runrig._internal.jobs.api import AttemptOutcome
from runrig._internal.queue.core.model.records import Attempt
from runrig.wire import mesos

TIME_LIMIT = 124
RUNRIG_ERROR = 125
NOT_EXECUTABLE = 126
NOT_FOUND = 127
SIGNALLED = 128
# These spend no retry.
SPEND_NO_RETRY: tuple[AttemptOutcome, ...] = ("preempted", "drained", "lost", "machine_fault")

_MAX_CAUSE_CHARACTERS = 500
_ENDED_BY_AGENT = "its agent ended it"
_NO_CAUSE_OF_ITS_OWN = (None, "REASON_RECONCILIATION", "REASON_AGENT_REREGISTERED")
_LOST_STATES = {
    "TASK_UNREACHABLE": "its agent became unreachable",
    "TASK_GONE_BY_OPERATOR": "its agent was marked gone",
    "TASK_DROPPED": "its launch was dropped",
    "TASK_GONE": "its agent lost it",
    "TASK_LOST": "its agent lost it",
    "TASK_UNKNOWN": "the master lost it",
}
_STOPS = {
    "cancelled": "cancelled",
    "superseded": "cancelled, since an earlier attempt had succeeded after all",
    "gang_ended": "stopped with the rest of its gang",
    "preempted": "preempted to make room for another role",
    "drained": "its agent was drained",
    "lost": "it failed after its agent had been unreachable",
}
# An attempt of format 1 has no `job_end`, so these read its message.
_UNRUNNABLE = re.compile(r"Cannot run (.*): ")
_EXITED = re.compile(r"exited with status (\d+)")
_SIGNALLED = re.compile(r"terminated with signal (.+?)(?: \(core dumped\))?$")


class AttemptResult(NamedTuple):
    outcome: AttemptOutcome
    exit_code: int | None
    cause: str | None


def result_of(status: mesos.TaskStatus, attempt: Attempt) -> AttemptResult:
    """The agent knows if it had told the task to stop, and then reports no TASK_FINISHED."""
    if status.state == "TASK_FINISHED":
        if attempt.requeue_reason in ("preempted", "drained"):  # Of format 1, which had its notice.
            return AttemptResult(attempt.requeue_reason, 0, _STOPS[attempt.requeue_reason])
        return AttemptResult("succeeded", 0, None)
    own = _own_ending(status, attempt)
    if attempt.stop == "cancelled" or attempt.stop == "superseded":
        return AttemptResult("cancelled", own.exit_code, _STOPS[attempt.stop])
    has_own_cause = own.outcome in SPEND_NO_RETRY and own.cause != _ENDED_BY_AGENT
    if not has_own_cause and (reason := attempt.requeue_reason or attempt.stop):
        return AttemptResult(reason, own.exit_code, _STOPS[reason])
    return own


def _own_ending(status: mesos.TaskStatus, attempt: Attempt) -> AttemptResult:
    message = (status.message or status.state)[:_MAX_CAUSE_CHARACTERS]
    by_process = _process_ending(status.job_end) if status.job_end else _ending_in(message)
    if status.job_end and status.job_end.machine_fault:  # `blame.py` decides whether it is free.
        return AttemptResult("error", RUNRIG_ERROR, _phrase(message))
    match status.reason:
        case "REASON_CONTAINER_PREEMPTED":
            return AttemptResult("preempted", None, _phrase(message))
        case "REASON_AGENT_DRAINING":
            return AttemptResult("drained", None, _STOPS["drained"])
        case "REASON_MAX_COMPLETION_TIME_REACHED":
            cause = f"reached its time limit of {duration_text(attempt.seconds or 0)}"
            if by_process and by_process.exit_code == 0:
                cause += ": it exited with 0 after it was told to stop, but made no $RUNRIG_DONE"
            return AttemptResult("time_limit", TIME_LIMIT, cause)
        case "REASON_CONTAINER_LIMITATION_MEMORY":
            cause = f"out of memory: it asked for {attempt.amounts.text('mem')}"
            return AttemptResult("out_of_memory", SIGNALLED + signal.SIGKILL, cause)
        case "REASON_CONTAINER_LIMITATION_DISK":
            code = (by_process and by_process.exit_code) or RUNRIG_ERROR
            return AttemptResult("out_of_disk", code, f"out of disk: {_phrase(message)}")
    if status.state == "TASK_GONE" and status.job_end:
        return AttemptResult("lost", None, _phrase(message))
    if status.state == "TASK_DROPPED" and status.job_end:
        return AttemptResult("lost", None, f"{_LOST_STATES[status.state]}: {_phrase(message)}")
    if status.state in _LOST_STATES:
        return AttemptResult("lost", None, _LOST_STATES[status.state])
    if status.healthy is False:
        return AttemptResult("unhealthy", RUNRIG_ERROR, "failed its health check")
    if status.state == "TASK_KILLED":  # By an operator, or by its agent's shutdown.
        return AttemptResult("lost", by_process.exit_code if by_process else None, _ENDED_BY_AGENT)
    if status.job_end and status.job_end.start_failure:
        return AttemptResult("error", status.job_end.start_failure, _phrase(message))
    if not status.job_end and (unrunnable := _UNRUNNABLE.search(message)):
        code = NOT_FOUND if "No such file" in message else NOT_EXECUTABLE
        hint = "; no shell reads the command, so use sh -c" if " " in unrunnable[1] else ""
        return AttemptResult("error", code, _phrase(message) + hint)
    if by_process and by_process.exit_code and status.reason in _NO_CAUSE_OF_ITS_OWN:
        return by_process
    return AttemptResult("error", RUNRIG_ERROR, _phrase(message))


def _process_ending(end: mesos.JobTaskEnd) -> AttemptResult | None:
    if end.wait_status is None:
        return None
    if os.WIFSIGNALED(end.wait_status):
        return _signalled(os.WTERMSIG(end.wait_status))
    return _exited(os.WEXITSTATUS(end.wait_status))


def _ending_in(message: str) -> AttemptResult | None:
    if exited := _EXITED.fullmatch(message.removeprefix("Command ")):
        return _exited(int(exited[1]))
    if signalled := _SIGNALLED.match(message.removeprefix("Command ")):
        for number in signal.valid_signals():
            if signalled[1] == str(signal.strsignal(number) or number):
                return _signalled(number)
    return None


def _exited(code: int) -> AttemptResult:
    return AttemptResult("exited", code, f"exited with status {code}")


def _signalled(number: int) -> AttemptResult:
    name = signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"
    return AttemptResult("signalled", SIGNALLED + number, f"killed by {name}")


def _phrase(sentence: str) -> str:
    return sentence[0].lower() + sentence[1:] if sentence[1:2].islower() else sentence
