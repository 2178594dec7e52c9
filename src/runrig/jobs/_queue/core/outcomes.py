"""From a task's last status to how its attempt ended."""

import re
import signal
from typing import NamedTuple

from runrig._units import duration_text
from runrig.jobs._api import Outcome
from runrig.jobs._queue.core.records import Attempt
from runrig.wire import mesos

TIME_LIMIT = 124
OUR_ERROR = 125
NOT_EXECUTABLE = 126
NOT_FOUND = 127
SIGNALLED = 128
FREE: tuple[Outcome, ...] = ("preempted", "drained", "lost")  # These spend no retry.

_MAX_CAUSE_CHARACTERS = 500
_ENDED_BY_AGENT = "its agent ended it"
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
    "gang_ended": "stopped with the rest of its gang",
    "preempted": "preempted to make room for another role",
    "drained": "its agent was drained",
    "lost": "it failed after its agent had been unreachable",
}
_UNRUNNABLE = re.compile(r"Cannot run (.*): ")
_EXITED = re.compile(r"exited with status (\d+)")
_SIGNALLED = re.compile(r"terminated with signal (.+?)(?: \(core dumped\))?$")


class Ending(NamedTuple):
    outcome: Outcome
    exit_code: int | None
    cause: str | None


def ending(status: mesos.TaskStatus, attempt: Attempt) -> Ending:
    if status.state == "TASK_FINISHED":
        return Ending("succeeded", 0, None)
    own = _own_ending(status, attempt)
    if attempt.stop == "cancelled":
        return Ending("cancelled", own.exit_code, _STOPS["cancelled"])
    has_own_cause = own.outcome in FREE and own.cause != _ENDED_BY_AGENT
    if not has_own_cause and (reason := attempt.excuse or attempt.stop):
        return Ending(reason, own.exit_code, _STOPS[reason])
    return own


def _own_ending(status: mesos.TaskStatus, attempt: Attempt) -> Ending:
    message = (status.message or status.state)[:_MAX_CAUSE_CHARACTERS]
    match status.reason:
        case "REASON_CONTAINER_PREEMPTED":
            return Ending("preempted", None, _phrase(message))
        case "REASON_AGENT_DRAINING":
            return Ending("drained", None, _STOPS["drained"])
        case "REASON_MAX_COMPLETION_TIME_REACHED":
            limit = duration_text(attempt.seconds or 0)
            return Ending("time_limit", TIME_LIMIT, f"reached its time limit of {limit}")
        case "REASON_CONTAINER_LIMITATION_MEMORY":
            cause = f"out of memory: it asked for {attempt.amounts.text('mem')}"
            return Ending("out_of_memory", SIGNALLED + signal.SIGKILL, cause)
    if status.state in _LOST_STATES:
        return Ending("lost", None, _LOST_STATES[status.state])
    if status.healthy is False:
        return Ending("unhealthy", OUR_ERROR, "failed its health check")
    by_process = _process_ending(message)
    if status.state == "TASK_KILLED":  # By an operator, or by its agent's shutdown.
        return Ending("lost", by_process.exit_code if by_process else None, _ENDED_BY_AGENT)
    if unrunnable := _UNRUNNABLE.search(message):
        code = NOT_FOUND if "No such file" in message else NOT_EXECUTABLE
        hint = "; no shell reads the command, so use sh -c" if " " in unrunnable[1] else ""
        return Ending("error", code, _phrase(message) + hint)
    return by_process or Ending("error", OUR_ERROR, _phrase(message))


def _process_ending(message: str) -> Ending | None:
    if exited := _EXITED.fullmatch(message.removeprefix("Command ")):
        return Ending("exited", int(exited[1]), f"exited with status {exited[1]}")
    if signalled := _SIGNALLED.match(message.removeprefix("Command ")):
        for number in signal.valid_signals():
            if signalled[1] == str(signal.strsignal(number) or number):
                name = number.name if isinstance(number, signal.Signals) else f"signal {number}"
                return Ending("signalled", SIGNALLED + number, f"killed by {name}")
    return None


def _phrase(sentence: str) -> str:
    return sentence[0].lower() + sentence[1:] if sentence[1:2].islower() else sentence
