"""From a task's terminal status to the result of its attempt.

The result follows from the status's state, reason and `job_end`, and from any reason that the queue
had to stop the task. The status's message is only passed on, as the cause.
"""

import os
import signal
from typing import NamedTuple

from runrig._internal.base.units import duration_text, short_duration_text
from runrig._internal.jobs.api import AttemptOutcome
from runrig._internal.queue.core.model.amounts import describe_one
from runrig._internal.queue.core.model.job import Job
from runrig._internal.queue.core.model.records import Attempt
from runrig.wire import mesos

# Exit codes, as `timeout` and shells have them.
TIME_LIMIT = 124
RUNRIG_ERROR = 125
SIGNALLED = 128
SPEND_NO_RETRY: tuple[AttemptOutcome, ...] = (
    "preempted",
    "drained",
    "requeued",
    "lost",
    "machine_fault",
)

_MAX_CAUSE_CHARACTERS = 500
_NO_CAUSE_OF_ITS_OWN = (None, "REASON_RECONCILIATION", "REASON_AGENT_REREGISTERED")
_LOST_STATES = {
    "TASK_UNREACHABLE": "its agent became unreachable",
    "TASK_GONE_BY_OPERATOR": "its agent was marked gone",
    "TASK_DROPPED": "its launch was dropped",
    "TASK_GONE": "its agent lost it",
    "TASK_LOST": "its agent lost it",
    "TASK_UNKNOWN": "the master lost it",
}
_CAUSES_OF_STOPS = {
    "cancelled": "cancelled",
    "superseded": "cancelled, since an earlier attempt had succeeded after all",
    "gang_ended": "stopped with the rest of its gang",
    "preempted": "preempted to make room for other work",
    "drained": "its agent was drained",
    "requeued": "requeued",
    "lost": "it failed after its agent had been unreachable",
}


class AttemptResult(NamedTuple):
    """How an attempt ended. The cause is a phrase for its owner."""

    outcome: AttemptOutcome
    exit_code: int | None
    cause: str | None


def result_of(status: mesos.TaskStatus, attempt: Attempt) -> AttemptResult:
    """Return how the attempt ended. A reason to stop it overrides how it then failed.

    TASK_FINISHED is a success even so: an agent that has told a task to stop reports that state
    only if the task has said that it is done.
    """
    if status.state == "TASK_FINISHED":
        if attempt.requeue_reason in ("preempted", "drained"):  # Of format 1, which had its notice.
            return AttemptResult(
                attempt.requeue_reason, 0, _CAUSES_OF_STOPS[attempt.requeue_reason]
            )
        return AttemptResult("succeeded", 0, None)
    own = _reported_result(status, attempt)
    if attempt.stop == "cancelled" or attempt.stop == "superseded":
        return AttemptResult("cancelled", own.exit_code, _CAUSES_OF_STOPS[attempt.stop])
    is_bare_kill = own.outcome == "lost" and status.state == "TASK_KILLED"
    has_own_cause = own.outcome in SPEND_NO_RETRY and not is_bare_kill
    if not has_own_cause and (reason := attempt.requeue_reason or attempt.stop):
        return AttemptResult(reason, own.exit_code, _CAUSES_OF_STOPS[reason])
    return own


def is_refused_at_limit(status: mesos.TaskStatus) -> bool:
    """Return whether the master dropped the task for a limit or a spent budget."""
    return status.state == "TASK_DROPPED" and status.reason == "REASON_TASK_UNAUTHORIZED"


def result_of_unlaunched(attempt: Attempt) -> AttemptResult:
    """Return the result of an attempt that the queue stopped before it was launched."""
    assert attempt.stop
    outcome = "cancelled" if attempt.stop == "superseded" else attempt.stop
    return AttemptResult(outcome, None, _CAUSES_OF_STOPS[attempt.stop])


def _reported_result(status: mesos.TaskStatus, attempt: Attempt) -> AttemptResult:
    """Return what the status says by itself of an attempt that has not succeeded."""
    message = (status.message or status.state)[:_MAX_CAUSE_CHARACTERS]
    by_process = _process_result(status.job_end) if status.job_end else None
    if status.job_end and status.job_end.machine_fault:  # See `launch_failures.py`.
        return AttemptResult("error", RUNRIG_ERROR, _phrase(message))
    match status.reason:
        case "REASON_CONTAINER_PREEMPTED":
            return AttemptResult("preempted", None, _phrase(message))
        case "REASON_AGENT_DRAINING":
            return AttemptResult("drained", None, _CAUSES_OF_STOPS["drained"])
        case "REASON_MAX_COMPLETION_TIME_REACHED":
            cause = f"reached its time limit of {duration_text(attempt.seconds or 0)}"
            if attempt.is_unconfirmed:
                cause = "reached its time limit before its agent had confirmed the new one"
            if by_process and by_process.exit_code == 0:
                cause += ": it exited with 0 after it was told to stop, but made no $RUNRIG_DONE"
            return AttemptResult("time_limit", TIME_LIMIT, cause)
        case "REASON_CONTAINER_LIMITATION_MEMORY":
            cause = f"out of memory: it asked for {describe_one('mem', attempt.amounts.mem)}"
            return AttemptResult("out_of_memory", SIGNALLED + signal.SIGKILL, cause)
        case "REASON_CONTAINER_LIMITATION" if _is_for_gpus(status.limitation):
            idle = status.use and status.use.gpu_idle_seconds
            length = f"for {short_duration_text(idle)}" if idle else "too long"
            cause = f"idle GPUs: it left them unused {length}, past its role's --idle-gpu-limit"
            return AttemptResult("idle_gpus", RUNRIG_ERROR, cause)
        case "REASON_TASK_INVALID" if status.job_end:  # Its agent says so, and not the master.
            return AttemptResult("no_inputs", RUNRIG_ERROR, _phrase(message))
        case "REASON_CONTAINER_LIMITATION_DISK":
            code = (by_process and by_process.exit_code) or RUNRIG_ERROR
            return AttemptResult("out_of_disk", code, f"out of disk: {_phrase(message)}")
    if status.state == "TASK_GONE" and status.job_end:
        return AttemptResult("lost", None, _phrase(message))
    if status.state == "TASK_DROPPED" and (status.job_end or is_refused_at_limit(status)):
        return AttemptResult("lost", None, f"{_LOST_STATES[status.state]}: {_phrase(message)}")
    if status.state in _LOST_STATES:
        return AttemptResult("lost", None, _LOST_STATES[status.state])
    if status.healthy is False:
        return AttemptResult("unhealthy", RUNRIG_ERROR, "failed its health check")
    if status.state == "TASK_KILLED":  # By an operator, or by its agent's shutdown.
        exit_code = by_process.exit_code if by_process else None
        return AttemptResult("lost", exit_code, "its agent ended it")
    if status.job_end and status.job_end.start_failure:
        return AttemptResult("error", status.job_end.start_failure, _phrase(message))
    if by_process and by_process.exit_code and status.reason in _NO_CAUSE_OF_ITS_OWN:
        return by_process
    return AttemptResult("error", RUNRIG_ERROR, _phrase(message))


def _is_for_gpus(limitation: mesos.TaskResourceLimitation | None) -> bool:
    return limitation is not None and any(each.name == "gpus" for each in limitation.resources)


def _process_result(end: mesos.JobTaskEnd) -> AttemptResult | None:
    if end.wait_status is None:
        return None
    if os.WIFSIGNALED(end.wait_status):
        return _signalled(os.WTERMSIG(end.wait_status))
    return _exited(os.WEXITSTATUS(end.wait_status))


def _exited(code: int) -> AttemptResult:
    return AttemptResult("exited", code, f"exited with status {code}")


def _signalled(number: int) -> AttemptResult:
    name = signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"
    return AttemptResult("signalled", SIGNALLED + number, f"killed by {name}")


def _phrase(sentence: str) -> str:
    """Return a sentence with its capital lowered, unless it begins with an acronym."""
    return sentence[0].lower() + sentence[1:] if sentence[1:2].islower() else sentence


def exit_code_of(job: Job) -> int | None:
    """Return an ended job's exit code: 0, or that of its first failure."""
    if not job.ended:
        return None
    if job.state == "succeeded":
        return 0
    return (job.progress.failure and job.progress.failure.exit_code) or RUNRIG_ERROR
