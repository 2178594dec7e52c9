"""Deciding whether a failed launch is the machine's fault, so that it spends no retry.

It is if another agent could take the task, and one of these holds:

- The agent says so, as when its disk is full.
- Asked what the task needs, this agent lacks something, and another has it all.
- The answers show nothing, and the job has started on another agent.
- The agents that could tell are away for the moment.

Asking takes a moment, in which the task's status stays unacknowledged. Unlike trying each agent in
turn, it lets a mistyped command fail at once while the other agents are busy.
"""

import itertools
import posixpath
from collections.abc import Mapping

from runrig._internal.jobs.agent_api import StartCheck
from runrig._internal.queue.core.execution import agent_health
from runrig._internal.queue.core.execution.outcomes import AttemptResult
from runrig._internal.queue.core.model.inventory import Agent
from runrig._internal.queue.core.model.job import Job, Run
from runrig._internal.queue.core.model.records import Attempt
from runrig._internal.queue.core.model.state import Inquiry, QueueState
from runrig._internal.queue.core.spec import sweeps
from runrig._internal.queue.core.spec.task_info import working_directory
from runrig.wire import mesos

ANSWER_SECONDS = 5.0  # How long agents have to answer, and for how long their answers hold.
_AGENTS_ASKED = 8
_MOST_AGENTS_TRIED = 8  # By one task in a row. Its record keeps ten attempts.
_MOST_GUESSES = 2  # Agents that a task leaves only because its job has started elsewhere.
_MOST_BREAKDOWNS = 3  # A task that keeps losing its GPU may be the cause.
_SCRIPT_HEAD_BYTES = 4096


def judged(
    queue: QueueState, run: Run, status: mesos.TaskStatus, ending: AttemptResult
) -> AttemptResult | None:
    """The ending, amended if the machine is to blame. None while it is kept for later."""
    end = status.job_end
    if ending.outcome != "error" or end is None:
        return ending
    excused = ending._replace(outcome="machine_fault")
    faults = _faults_in_a_row(run)
    if status.reason != "REASON_CONTAINER_LAUNCH_FAILED" or end.wait_status is not None:
        breakdowns = sum(not attempt.never_ran for attempt in faults)
        return excused if end.machine_fault and breakdowns < _MOST_BREAKDOWNS else ending

    job, here = run.job, run.attempt.agent_id
    earlier = {attempt.agent_id for attempt in faults}
    others = _others(queue, job, tried := {here, *earlier})
    has_others = len(others) >= job.spec.shape.width
    is_in_doubt = not has_others or any(agent.is_away for agent in others)
    is_fresh = queue.now <= queue.judges_on_inventory_until or job.id in queue.inquiries
    if is_in_doubt and not is_fresh:
        queue.unjudged[run.task_id] = status
        return None
    is_machines: bool | None = False
    if has_others and len(tried) <= _MOST_AGENTS_TRIED:
        may_guess = here not in earlier and len(earlier) < _MOST_GUESSES
        is_machines = end.machine_fault or _is_machines(queue, run, status, others, may_guess)
    if is_machines is False:
        agent_health.acquit_all(queue, job.id)
        return ending
    streak = agent_health.streak_of(queue, job.id, run, ending.cause)
    # Launches that are slow to fail must not go round the same few agents for ever.
    round_seconds = (_MOST_AGENTS_TRIED + 2) * (queue.now - run.attempt.launched_at)
    agent_health.set_aside(queue, job.id, here, round_seconds)
    if is_machines is None:
        return None
    streak.failures += 1
    run.attempt.never_ran = True
    return excused


def release_unjudged(queue: QueueState) -> list[mesos.TaskStatus]:
    """The inventory is as fresh as it will be. Return the statuses that waited for it."""
    queue.judges_on_inventory_until = queue.now + ANSWER_SECONDS + queue.inventory.shelf_life
    statuses, queue.unjudged = list(queue.unjudged.values()), {}
    return statuses


def conclude(
    queue: QueueState, inquiry: Inquiry, answers: Mapping[str, bool]
) -> list[mesos.TaskStatus]:
    """`answers` says which agents have what the task needs. Return the statuses that waited."""
    if inquiry.culprit is None:
        suspect, *others = (answers.get(agent_id) for agent_id in inquiry.agent_ids)
        if not suspect and any(others):
            inquiry.culprit = "machine"
        else:
            inquiry.culprit = "task" if suspect is False and False in others else "unknown"
        queue.timers.set((_forget, inquiry.job_id), queue.now + ANSWER_SECONDS)
    statuses, inquiry.statuses = list(inquiry.statuses.values()), {}
    return statuses


def _forget(queue: QueueState, job_id: int) -> None:
    del queue.inquiries[job_id]


def _faults_in_a_row(run: Run) -> list[Attempt]:
    """The attempts just before this one that a machine was blamed for, of any rank of its gang."""
    job, number = run.job, run.attempt.number
    faults: dict[int, list[Attempt]] = {}
    for attempt in (each for rank in job.group(run.rank) for each in job.tasks[rank].attempts):
        if attempt.outcome == "machine_fault":
            faults.setdefault(attempt.number, []).append(attempt)
    numbers = itertools.takewhile(faults.__contains__, range(number - 1, 0, -1))
    return [attempt for each in numbers for attempt in faults[each]]


def _others(queue: QueueState, job: Job, tried: set[str]) -> list[Agent]:
    """Those that may take it, now or once they are back or well."""
    fortunes = queue.exclusions.fortunes.get(job.id)
    left_out = tried.union(fortunes.set_aside if fortunes else ())
    able = queue.inventory.able(job.spec.shape, job.spec.role)
    return [agent for agent in able if not agent.is_drained and agent.id not in left_out]


def _is_machines(
    queue: QueueState, run: Run, status: mesos.TaskStatus, others: list[Agent], may_guess: bool
) -> bool | None:
    latest = (task.attempts[-1] for task in itertools.islice(run.job.tasks.values(), 1000))
    started_on = {attempt.agent_id for attempt in latest if attempt.started_at}
    present = [agent.id for agent in others if not agent.is_away]
    if not present or any(agent.is_away and agent.id in started_on for agent in others):
        return True
    if (inquiry := queue.inquiries.get(run.job.id)) is None:
        sample = present[:: -(-len(present) // _AGENTS_ASKED)]
        inquiry = Inquiry(run.job.id, _needs(run), (run.attempt.agent_id, *sample))
        queue.inquiries[run.job.id] = inquiry
        queue.effects.inquiries.append(inquiry)
    if inquiry.culprit is None:
        inquiry.statuses[run.task_id] = status  # Any that it replaces will be repeated.
        return None
    if inquiry.culprit == "unknown":
        return may_guess and bool(started_on - {run.attempt.agent_id})
    return inquiry.culprit == "machine"


def _needs(run: Run) -> StartCheck:
    """What lies in an image or a sandbox is the same on every agent, and is left out."""
    plan = run.job.spec
    directory = working_directory(plan)
    if plan.image or not (directory and posixpath.isabs(directory)):
        directory = None
    program = sweeps.arguments_for(plan, run.rank)[0][0]
    is_own = plan.image or (directory is None and "/" in program and not posixpath.isabs(program))
    return StartCheck(
        plan.user,
        directory,
        None if is_own else program,
        None if plan.image or plan.script is None else plan.script[:_SCRIPT_HEAD_BYTES],
        plan.env.get("PATH") or plan.inherited.get("PATH"),
        tuple(mount.host_path for mount in plan.mounts),
        tuple(filter(None, run.attempt.paths or ())),
    )
