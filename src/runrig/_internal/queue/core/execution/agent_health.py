"""Setting aside an agent that fails what other agents run.

Such an agent is always free, so it would otherwise fail most of an array within seconds. It is set
aside only for what it fails, and is tried again after a pause that doubles each time.
"""

import itertools

from runrig._internal.base.logs import Logger
from runrig._internal.jobs.api import AttemptOutcome
from runrig._internal.queue.core.execution import lifecycle
from runrig._internal.queue.core.model.amounts import total
from runrig._internal.queue.core.model.exclusions import (
    Fortunes,
    Program,
    Streak,
    Subject,
    program_of,
)
from runrig._internal.queue.core.model.inventory import Agent
from runrig._internal.queue.core.model.job import Job, Run
from runrig._internal.queue.core.model.state import QueueState

FIRST_PAUSE_SECONDS = 30.0
LONGEST_PAUSE_SECONDS = 600.0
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
    job, _, attempt = run
    if job.spec.service:  # It backs off by itself.
        return
    if attempt.outcome in _FAILURES:
        _note_failure(queue, run)
    elif attempt.outcome == "succeeded" and queue.exclusions.fortunes:
        note_start(queue, run)
        if fortunes := queue.exclusions.fortunes.get(program := program_of(job)):
            fortunes.successes, fortunes.succeeded_at = fortunes.successes + 1, queue.now
            if (streak := fortunes.streaks.get(attempt.agent_id)) and not streak.pause:
                fortunes.usual_failures += streak.failures
            _acquit(queue, program, attempt.agent_id)


def note_start(queue: QueueState, run: Run) -> None:
    """Its command runs, so launches of its job work there, unless one has failed since."""
    fortunes = queue.exclusions.fortunes.get(run.job.id)
    streak = fortunes.streaks.get(run.attempt.agent_id) if fortunes else None
    if streak and streak.since < run.attempt.launched_at:
        _acquit(queue, run.job.id, run.attempt.agent_id)


def note_launch(queue: QueueState, job: Job, agent_id: str) -> None:
    """An agent that is tried again gets one task. `lifecycle.advance` must follow."""
    queue.exclusions.for_retry.pop(job, None)
    fortunes = queue.exclusions.fortunes.get(program_of(job)) if queue.exclusions.fortunes else None
    if fortunes and (streak := fortunes.streaks.get(agent_id)) and streak.pause:
        set_aside(queue, program_of(job), agent_id)


def streak_of(queue: QueueState, subject: Subject, run: Run, cause: str | None) -> Streak:
    """For a failure, which the caller counts."""
    streaks, attempt = queue.exclusions.of(subject).streaks, run.attempt
    streak = streaks.setdefault(attempt.agent_id, Streak(attempt.host, queue.now))
    streak.cause = cause or ""
    return streak


def set_aside(queue: QueueState, subject: Subject, agent_id: str, at_least: float = 0) -> None:
    """For an agent that has a streak. `at_least` is in seconds."""
    fortunes = queue.exclusions.fortunes[subject]
    if (streak := fortunes.streaks[agent_id]).until is None:
        streak.pause = min(2 * streak.pause or FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS)
        streak.until = queue.now + max(streak.pause, at_least)
        fortunes.set_aside[agent_id] = streak
        queue.timers.set((_try_again, (subject, agent_id)), streak.until)
        _update_jobs(queue, subject)


def acquit_all(queue: QueueState, subject: Subject) -> None:
    """The subject would fail anywhere."""
    if fortunes := queue.exclusions.fortunes.get(subject):
        for agent_id in list(fortunes.set_aside):
            _acquit(queue, subject, agent_id)


def retry_elsewhere(queue: QueueState, job: Job, agent_id: str) -> None:
    """Keep a retry off the agents that are failing its program, if others have room for it now.

    Failing that, keep it off the one where it has just failed.
    """
    shape, role = job.spec.shape, job.spec.role

    def has_room(agent: Agent) -> bool:
        ours = total(run.attempt.amounts for run in queue.runs_on.get(agent.id, {}).values())
        return agent.capacity(role).minus(agent.foreign).minus(ours).covers(shape.amounts)

    able = queue.inventory.able(shape, role)[: _AGENTS_LOOKED_AT + shape.width]
    roomy = {a.id for a in able if a.open and a.id not in job.avoided and has_room(a)}
    failing = queue.exclusions.failing(job)
    for left_out in ({agent_id, *(a.id for a in able if a.id in failing)}, {agent_id}):
        if len(roomy - left_out) >= shape.width:
            queue.exclusions.for_retry[job] = left_out
            queue.timers.set((_retry_anywhere, job), queue.now + _RETRY_SECONDS)
            return


def _retry_anywhere(queue: QueueState, job: Job) -> None:
    if queue.exclusions.for_retry.pop(job, None):
        lifecycle.advance(queue, job)


def _note_failure(queue: QueueState, run: Run) -> None:
    program = program_of(run.job)
    streak = streak_of(queue, program, run, run.attempt.cause)
    streak.failures += 1
    if streak.failures < _SHORTEST_STREAK:
        return
    fortunes = queue.exclusions.fortunes[program]
    running = _running_well(queue, run.job, fortunes)
    lately = queue.now - streak.pause if streak.pause else streak.since
    if not running and fortunes.succeeded_at < lately:
        if streak.failures >= _LONE_STREAK and _could_retry_elsewhere(queue, run, fortunes):
            set_aside(queue, program, run.attempt.agent_id)
        else:
            acquit_all(queue, program)
        return
    good = running + max(fortunes.successes, len(run.job.indexes["succeeded"]))
    usual_rate = (fortunes.usual_failures + 1) / (fortunes.usual_failures + good + 2)
    if usual_rate**streak.failures < _CHANCE:
        _log.warning(
            "Setting {!r} aside for job {job_id}: {!r}",
            streak.host,
            streak.cause,
            job_id=run.job.id,
        )
        set_aside(queue, program, run.attempt.agent_id)


def _could_retry_elsewhere(queue: QueueState, run: Run, fortunes: Fortunes) -> bool:
    """Whether its retries are all going to one agent, while others have yet to try the program."""
    plan = run.job.spec
    if not plan.retries or len(fortunes.streaks) > plan.shape.width:
        return False
    able = queue.inventory.able(plan.shape, plan.role)
    return any(agent.open and agent.id not in fortunes.streaks for agent in able)


def _running_well(queue: QueueState, job: Job, fortunes: Fortunes) -> int:
    """How many of its tasks, among some, run on agents that are not failing its program.

    So do jobs that were submitted with it. An earlier one may differ by just the mistake.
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
    return sum(not each.outcome and each.agent_id not in fortunes.streaks for each in attempts)


def _try_again(queue: QueueState, place: tuple[Subject, str]) -> None:
    subject, agent_id = place
    fortunes = queue.exclusions.fortunes.get(subject)
    if fortunes and (streak := fortunes.set_aside.pop(agent_id, None)):
        streak.until = None
        runs = queue.runs_on.get(agent_id, {}).values()
        if any(program_of(r.job) == subject and r.attempt.launched_at > streak.since for r in runs):
            del fortunes.streaks[agent_id]  # The task that it was tried with has lasted.
    _update_jobs(queue, subject)


def _acquit(queue: QueueState, subject: Subject, agent_id: str) -> None:
    fortunes = queue.exclusions.fortunes[subject]
    fortunes.streaks.pop(agent_id, None)
    if fortunes.set_aside.pop(agent_id, None):
        queue.timers.cancel((_try_again, (subject, agent_id)))
        _update_jobs(queue, subject)


def _update_jobs(queue: QueueState, subject: Subject) -> None:
    if isinstance(subject, Program):
        lanes = (lane for by_kind in queue.pending.by_role.values() for lane in by_kind.values())
        jobs = [job for lane in lanes if lane.kind.user == subject.user for job in lane.jobs]
        jobs = [job for job in jobs if program_of(job) == subject]
    else:
        jobs = [queue.unfinished[subject]] if subject in queue.unfinished else []
    for job in jobs:
        queue.exclusions.update(job)
        queue.pending.update(job, queue.now)
