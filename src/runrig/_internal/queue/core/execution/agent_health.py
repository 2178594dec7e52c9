"""Excluding an agent that fails what other agents run.

Such an agent is always free, so it would otherwise fail most of an array within seconds. Failures
in a row are counted for each program on each agent. The agent is excluded when the program runs
well elsewhere, and its usual rate of failure makes such a streak unlikely. It is excluded only for
what it fails, and is tried again, with one task, after a pause that doubles each time.

`launch_failures.py` excludes agents in the same way, for one job whose launches fail there.
"""

import itertools

from runrig._internal.base.logs import Logger
from runrig._internal.jobs.api import AttemptOutcome
from runrig._internal.queue.core.execution import lifecycle
from runrig._internal.queue.core.model.exclusions import (
    FailureRecord,
    FailureStreak,
    Program,
    Subject,
    program_of,
)
from runrig._internal.queue.core.model.inventory import Agent
from runrig._internal.queue.core.model.job import Job, Run, held_by
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.resources import quantities

_FAILURES: tuple[AttemptOutcome, ...] = (
    *("exited", "signalled", "out_of_disk"),
    *("error", "machine_fault"),
)
_SHORTEST_STREAK = 3
_LONE_STREAK = 10  # For an agent that is alone in having tried the program.
# A streak is the agent's fault if the program's usual rate of failure makes it rarer than this.
_CHANCE = 1e-4
_RUNS_LOOKED_AT = _AGENTS_LOOKED_AT = 100
_BATCH_SECONDS = 60.0
_RETRY_SECONDS = 5.0  # How long a retry waits for room elsewhere, which another job may take.
_log = Logger(__name__)


def note_end(queue: QueueState, run: Run) -> None:
    """Count an attempt's failure against its agent, or let its success clear the agent."""
    job, _, attempt = run
    if job.spec.service:  # It backs off by itself.
        return
    if attempt.outcome in _FAILURES:
        _note_failure(queue, run)
    elif attempt.outcome == "succeeded" and queue.exclusions.records:
        note_start(queue, run)
        if record := queue.exclusions.records.get(program := program_of(job)):
            record.successes, record.succeeded_at = record.successes + 1, queue.now
            if (streak := record.streaks.get(attempt.agent_id)) and not streak.exclusions:
                record.usual_failures += streak.failures
            _readmit(queue, program, attempt.agent_id)


def note_start(queue: QueueState, run: Run) -> None:
    """Clear the agent of the job's earlier failed launches, since its command now runs there."""
    record = queue.exclusions.records.get(run.job.id)
    streak = record.streaks.get(run.attempt.agent_id) if record else None
    if streak and streak.since < run.attempt.launched_at:
        _readmit(queue, run.job.id, run.attempt.agent_id)


def note_launch(queue: QueueState, job: Job, agent_id: str) -> None:
    """Record a launch. `lifecycle.advance` must follow.

    An agent that is being tried again gets only this one task, and is then excluded again.
    """
    queue.exclusions.for_retry.pop(job, None)
    record = queue.exclusions.records.get(program_of(job)) if queue.exclusions.records else None
    if record and (streak := record.streaks.get(agent_id)) and streak.exclusions:
        exclude(queue, program_of(job), agent_id)


def streak_of(queue: QueueState, subject: Subject, run: Run, cause: str | None) -> FailureStreak:
    """Return the subject's streak on the attempt's agent, with this cause. The caller counts."""
    streaks, attempt = queue.exclusions.record_for(subject).streaks, run.attempt
    streak = streaks.setdefault(attempt.agent_id, FailureStreak(attempt.host, queue.now))
    streak.cause = cause or ""
    return streak


def exclude(queue: QueueState, subject: Subject, agent_id: str, at_least: float = 0) -> None:
    """Exclude an agent that has a streak, for its next pause or `at_least` seconds."""
    record = queue.exclusions.records[subject]
    if (streak := record.streaks[agent_id]).until is None:
        streak.exclusions += 1
        streak.until = queue.now + max(streak.pause, at_least)
        record.excluded[agent_id] = streak
        queue.timers.set((_try_again, (subject, agent_id)), streak.until)
        _update_jobs(queue, subject)


def readmit_all(queue: QueueState, subject: Subject) -> None:
    """Lift all exclusions of a subject, since it would fail anywhere."""
    if record := queue.exclusions.records.get(subject):
        for agent_id in list(record.excluded):
            _readmit(queue, subject, agent_id)


def retry_elsewhere(queue: QueueState, job: Job, agent_id: str) -> None:
    """Keep a retry off the agents that are failing its program, if others have room for it now.

    Failing that, keep it off the one where it has just failed.
    """
    shape, role = job.spec.shape, job.spec.role

    def has_room(agent: Agent) -> bool:
        ours = held_by(queue.runs_on.get(agent.id, {}).values())
        free = quantities.excess(agent.capacity(role), quantities.total(agent.foreign, ours))
        return quantities.covers(free, shape.quantities)

    agents = queue.inventory.feasible(shape, role)
    feasible = list(itertools.islice(agents, _AGENTS_LOOKED_AT + shape.width))
    roomy = {
        a.id for a in feasible if a.is_open and a.id not in job.excluded_agents and has_room(a)
    }
    failing = queue.exclusions.failing(job)
    for left_out in ({agent_id, *(a.id for a in feasible if a.id in failing)}, {agent_id}):
        if len(roomy - left_out) >= shape.width:
            queue.exclusions.for_retry[job] = left_out
            queue.timers.set((_retry_anywhere, job), queue.now + _RETRY_SECONDS)
            return


def _retry_anywhere(queue: QueueState, job: Job) -> None:
    if queue.exclusions.for_retry.pop(job, None):
        lifecycle.advance(queue, job)


def _note_failure(queue: QueueState, run: Run) -> None:
    """Count a failure, and exclude the agent if its streak is too long to be chance."""
    program = program_of(run.job)
    streak = streak_of(queue, program, run, run.attempt.cause)
    streak.failures += 1
    if streak.failures < _SHORTEST_STREAK:
        return
    record = queue.exclusions.records[program]
    running = _running_well(queue, run.job, record)
    lately = queue.now - streak.pause if streak.pause else streak.since
    if not running and record.succeeded_at < lately:
        if streak.failures >= _LONE_STREAK and _could_retry_elsewhere(queue, run, record):
            exclude(queue, program, run.attempt.agent_id)
        else:
            readmit_all(queue, program)
        return
    good = running + max(record.successes, len(run.job.indexes["succeeded"]))
    usual_rate = (record.usual_failures + 1) / (record.usual_failures + good + 2)
    if usual_rate**streak.failures < _CHANCE:
        _log.warning(
            "Setting {!r} aside for job {job_id}: {!r}",
            streak.host,
            streak.cause,
            job_id=run.job.id,
        )
        exclude(queue, program, run.attempt.agent_id)


def _could_retry_elsewhere(queue: QueueState, run: Run, record: FailureRecord) -> bool:
    """Return whether all retries go to one agent, while others have yet to try the program."""
    spec = run.job.spec
    if not spec.retries or len(record.streaks) > spec.shape.width:
        return False
    feasible = queue.inventory.feasible(spec.shape, spec.role)
    return any(agent.is_open and agent.id not in record.streaks for agent in feasible)


def _running_well(queue: QueueState, job: Job, record: FailureRecord) -> int:
    """Return how many of the job's tasks, among some, run on agents that are not failing it.

    Jobs of the same program that were submitted with it count too. An earlier one may differ by
    just the mistake.
    """
    program, submitted_at = program_of(job), job.spec.submitted_at
    own = (job.tasks[index].attempts[-1] for index in job.indexes["running"])
    similar = (
        run.attempt
        for run in itertools.islice(queue.runs.values(), _RUNS_LOOKED_AT)
        if run.job is not job
        and abs(run.job.spec.submitted_at - submitted_at) < _BATCH_SECONDS
        and program_of(run.job) == program
    )
    attempts = itertools.chain(itertools.islice(own, _RUNS_LOOKED_AT), similar)
    return sum(not each.outcome and each.agent_id not in record.streaks for each in attempts)


def _try_again(queue: QueueState, place: tuple[Subject, str]) -> None:
    """End an exclusion whose time is up."""
    subject, agent_id = place
    record = queue.exclusions.records.get(subject)
    if record and (streak := record.excluded.pop(agent_id, None)):
        streak.until = None
        runs = queue.runs_on.get(agent_id, {}).values()
        if any(program_of(r.job) == subject and r.attempt.launched_at > streak.since for r in runs):
            del record.streaks[agent_id]  # The task that it was tried with has lasted.
    _update_jobs(queue, subject)


def _readmit(queue: QueueState, subject: Subject, agent_id: str) -> None:
    """Forget the agent's streak, and lift any exclusion."""
    record = queue.exclusions.records[subject]
    record.streaks.pop(agent_id, None)
    if record.excluded.pop(agent_id, None):
        queue.timers.cancel((_try_again, (subject, agent_id)))
        _update_jobs(queue, subject)


def _update_jobs(queue: QueueState, subject: Subject) -> None:
    """Move the subject's waiting jobs to the classes for their present exclusions."""
    if isinstance(subject, Program):
        classes = (each for by_key in queue.pending.by_role.values() for each in by_key.values())
        jobs = [job for each in classes if each.key.user == subject.user for job in each.jobs]
        jobs = [job for job in jobs if program_of(job) == subject]
    else:
        jobs = [queue.unfinished[subject]] if subject in queue.unfinished else []
    for job in jobs:
        queue.exclusions.update(job)
        queue.pending.update(job, queue.now)
