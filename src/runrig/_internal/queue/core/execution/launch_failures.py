"""Deciding whether a failed launch is the machine's fault, so that it spends no retry.

It is if another agent could take the task, and one of these holds:

- The agent says so, as when its disk is full.
- Asked what the task needs, this agent lacks something, and another has it all.
- The answers show nothing, and the job has started on another agent.
- The agents that could tell are away for the moment.

A port that another program has taken is always the machine's fault.

Asking takes a moment, in which the task's status stays unacknowledged. Unlike trying each agent in
turn, it lets a mistyped command fail at once while the other agents are busy.
"""

import errno
import functools
import itertools
import math
import posixpath

from runrig._internal.jobs.agent_api import StartCheck
from runrig._internal.queue.core.execution import agent_health
from runrig._internal.queue.core.execution.outcomes import AttemptResult
from runrig._internal.queue.core.model.inventory import Agent
from runrig._internal.queue.core.model.job import Job, Run
from runrig._internal.queue.core.model.messages import AgentAnswer
from runrig._internal.queue.core.model.records import Attempt
from runrig._internal.queue.core.model.state import Diagnosis, QueueState
from runrig._internal.queue.core.spec import sweeps
from runrig._internal.queue.core.spec.task_info import working_directory
from runrig.wire import mesos

ANSWER_SECONDS = 5.0  # How long agents have to answer, and for how long their answers hold.
_AGENTS_ASKED = 8
_MOST_AGENTS_TRIED = 8  # By one task in a row. Its record keeps ten attempts.
_MOST_GUESSES = 2  # Agents that a task leaves only because its job has started elsewhere.
_MOST_BREAKDOWNS = 3  # A task that keeps losing its GPU may be the cause.
_SCRIPT_HEAD_BYTES = 4096


def attribute(
    queue: QueueState, run: Run, status: mesos.TaskStatus, result: AttemptResult
) -> AttemptResult | None:
    """Return the result, as a machine fault if it is one, or None while agents are asked.

    In that case the status comes back through `QueueState.diagnosed_statuses`.
    """
    end = status.job_end
    if result.outcome != "error" or end is None or not run.attempt.in_job_directory:
        return result
    machine_fault = result._replace(outcome="machine_fault")
    if end.machine_fault and end.errno == errno.EADDRINUSE:  # Other ports will do, even there.
        run.attempt.never_ran = run.attempt.port_was_taken = True
        return machine_fault
    faults = _faults_in_a_row(run)
    if status.reason != "REASON_CONTAINER_LAUNCH_FAILED" or end.wait_status is not None:
        breakdowns = sum(not attempt.never_ran for attempt in faults)
        return machine_fault if end.machine_fault and breakdowns < _MOST_BREAKDOWNS else result

    job, here = run.job, run.attempt.agent_id
    earlier = {attempt.agent_id for attempt in faults}
    others = _other_agents(queue, job, tried := {here, *earlier})
    has_others = len(others) >= job.spec.shape.width
    is_machines_fault: bool | None = False
    if has_others and len(tried) <= _MOST_AGENTS_TRIED:
        may_guess = here not in earlier and len(earlier) < _MOST_GUESSES
        is_machines_fault = end.machine_fault or _is_machines_fault(
            queue, run, status, others, may_guess
        )
    if is_machines_fault is False:
        agent_health.readmit_all(queue, job.id)
        return result
    streak = agent_health.streak_of(queue, job.id, run, result.cause)
    # Launches that are slow to fail must not go round the same few agents for ever.
    round_seconds = (_MOST_AGENTS_TRIED + 2) * (queue.now - run.attempt.launched_at)
    agent_health.exclude(queue, job.id, here, round_seconds)
    if is_machines_fault is None:
        return None
    streak.failures += 1
    run.attempt.never_ran = True
    return machine_fault


def _begin_diagnosis(queue: QueueState, run: Run, others: list[str]) -> Diagnosis:
    """Ask the attempt's agent, and a sample of the others, whether they have what it needs."""
    sample = others[:: math.ceil(len(others) / _AGENTS_ASKED)]
    diagnosis = queue.diagnoses[run.job.id] = Diagnosis(run.job.id, (run.attempt.agent_id, *sample))
    check = _start_check(run)
    for agent_id in diagnosis.agent_ids:
        on_answer = functools.partial(_on_answer, queue, diagnosis, agent_id)
        queue.ask_agent(agent_id, check, ANSWER_SECONDS, on_answer)
    return diagnosis


def _on_answer(queue: QueueState, diagnosis: Diagnosis, agent_id: str, answer: AgentAnswer) -> None:
    """Once all have answered, conclude, and have the statuses that waited handled again."""
    diagnosis.answers[agent_id] = answer.start_check
    if len(diagnosis.answers) < len(diagnosis.agent_ids):
        return
    suspect, *others = (diagnosis.answers[each] for each in diagnosis.agent_ids)
    if not suspect and any(others):
        diagnosis.at_fault = "machine"
    else:
        diagnosis.at_fault = "task" if suspect is False and False in others else "unknown"
    queue.timers.set((_forget, diagnosis.job_id), queue.now + ANSWER_SECONDS)
    queue.diagnosed_statuses += diagnosis.statuses.values()


def _forget(queue: QueueState, job_id: int) -> None:
    del queue.diagnoses[job_id]


def _faults_in_a_row(run: Run) -> list[Attempt]:
    """Return the machine faults just before this attempt, of any rank of its gang."""
    job, number = run.job, run.attempt.number
    faults: dict[int, list[Attempt]] = {}
    for attempt in (each for rank in job.group(run.rank) for each in job.tasks[rank].attempts):
        if attempt.outcome == "machine_fault":
            faults.setdefault(attempt.number, []).append(attempt)
    numbers = itertools.takewhile(faults.__contains__, range(number - 1, 0, -1))
    return [attempt for each in numbers for attempt in faults[each] if not attempt.port_was_taken]


def _other_agents(queue: QueueState, job: Job, tried: set[str]) -> list[Agent]:
    """Return the agents that may take the job, now or once they are back or well."""
    record = queue.exclusions.records.get(job.id)
    left_out = tried.union(record.excluded if record else ())
    feasible = queue.inventory.feasible(job.spec.shape, job.spec.role)
    return [agent for agent in feasible if not agent.is_cordoned and agent.id not in left_out]


def _is_machines_fault(
    queue: QueueState, run: Run, status: mesos.TaskStatus, others: list[Agent], may_guess: bool
) -> bool | None:
    """Return whether the launch would have worked elsewhere, or None while agents are asked."""
    latest = (task.attempts[-1] for task in itertools.islice(run.job.tasks.values(), 1000))
    started_on = {attempt.agent_id for attempt in latest if attempt.started_at}
    present = [agent.id for agent in others if not agent.is_away]
    if not present or any(agent.is_away and agent.id in started_on for agent in others):
        return True
    diagnosis = queue.diagnoses.get(run.job.id) or _begin_diagnosis(queue, run, present)
    if diagnosis.at_fault is None:
        diagnosis.statuses[run.task_id] = status  # Any that it replaces will be repeated.
        return None
    if diagnosis.at_fault == "unknown":
        return may_guess and bool(started_on - {run.attempt.agent_id})
    return diagnosis.at_fault == "machine"


def _start_check(run: Run) -> StartCheck:
    """Return what to ask of agents. What lies in an image or a sandbox is alike on all."""
    spec = run.job.spec
    directory = working_directory(spec)
    if spec.image or not (directory and posixpath.isabs(directory)):
        directory = None
    program = sweeps.arguments_for(spec, run.rank)[0][0]
    is_own = spec.image or (directory is None and "/" in program and not posixpath.isabs(program))
    return StartCheck(
        spec.user,
        directory,
        None if is_own else program,
        None if spec.image or spec.script is None else spec.script[:_SCRIPT_HEAD_BYTES],
        spec.env.get("PATH") or spec.inherited.get("PATH"),
        tuple(mount.host_path for mount in spec.mounts),
        tuple(filter(None, run.attempt.paths or ())),
    )
