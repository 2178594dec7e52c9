"""What jobs keep on the agents: where it is, removing it, and letting it expire."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Literal

from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.base.units import parse_duration
from runrig._internal.jobs import api
from runrig._internal.queue.core.execution import history
from runrig._internal.queue.core.model import catalog
from runrig._internal.queue.core.model.history_rows import HistoryFilter
from runrig._internal.queue.core.model.job import Job, Run
from runrig._internal.queue.core.model.records import RemovedJob
from runrig._internal.queue.core.model.state import QueueState, removed_key
from runrig._internal.queue.core.requests import lookup
from runrig._internal.queue.core.requests.lookup import Requester
from runrig.wire import mesos

MAX_JOBS_IN_A_REMOVAL = 1000
_PLAN_BYTES_AT_ONCE = 32 * 2**20  # Of old jobs, which are read from the history to be removed.
_MOST_HOLDERS = 64  # Listed for one job. Beyond that, every agent is told of its removal.
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 60.0  # Between looks for expired jobs.


def note_output(queue: QueueState, run: Run, end: mesos.JobTaskEnd | None) -> None:
    """Record what an attempt has left. Without its agent's word, it may have left anything."""
    (job, _, attempt), output = run, end.output if end else None
    if not (attempt.never_ran or (output and not output.has_sandbox)):
        note_holder(queue, run)
    if end and end.killed_processes and not attempt.killed_processes:
        attempt.killed_processes = end.killed_processes
        job.progress.killed_processes += end.killed_processes
        queue.save_tally(job)
    if output and attempt.kept_bytes is None:
        nothing = None if output.has_sandbox else 0
        attempt.kept_bytes = output.kept_bytes or 0
        attempt.log_bytes = nothing if output.log_bytes is None else output.log_bytes
        attempt.result_files = nothing if output.result_files is None else output.result_files
        job.progress.kept_bytes += attempt.kept_bytes
        if attempt.kept_bytes:
            queue.save_tally(job)


def note_holder(queue: QueueState, run: Run) -> None:
    progress, agent_id = run.job.progress, run.attempt.agent_id
    if agent_id not in queue.holders:
        queue.holders.add(agent_id)
        queue.journal.put(f"holder/{agent_id}", lambda: True)
    if not (progress.many_holders or agent_id in progress.holders):
        progress.holders.append(agent_id)
        if len(progress.holders) > _MOST_HOLDERS:
            progress.holders, progress.many_holders = [], True
        queue.save_progress(run.job)


def totals(
    queue: QueueState, by: Literal["role", "user"], hidden: frozenset[str]
) -> dict[str, tuple[int, int]]:
    """How many jobs each has on record, and how many bytes those keep."""
    found: defaultdict[str, tuple[int, int]] = defaultdict(lambda: (0, 0))
    ours = ((j.spec.user, j.spec.role, 1, j.progress.kept_bytes) for j in queue.jobs.values())
    for user, role, count, size in chain(ours, queue.history.totals(history.outdated(queue))):
        if user not in hidden:
            name = user if by == "user" else role
            found[name] = found[name][0] + count, found[name][1] + size
    return found


# Removing


def remove(
    queue: QueueState,
    order: api.Removal,
    caller: Requester,
    answer: Callable[[api.Removed | Refusal], None],
) -> None:
    """Jobs that are named go all or none. Raise a Refusal, or answer once the store has."""
    if bool(order.jobs) == (order.older_than is not None):
        raise Refusal("name jobs or give older_than, and not both")
    needed = _needed(queue)
    if order.older_than is None:
        jobs, is_full, spared = _named(queue, order.jobs, caller, needed), False, list[int]()
    else:
        ids = _own_old(queue, order.older_than, caller, needed)
        jobs, is_full = _unneeded(queue, ids, needed)
        spared = sorted(needed.keys() & ids)
    for job in jobs:
        _remove(queue, job)
    removed = api.Removed(
        jobs=tuple(str(job.id) for job in jobs),
        kept_mb=sum(job.progress.kept_bytes for job in jobs) / 2**20,
        needed=tuple(map(str, spared)),
        more=is_full,
    )

    def stored(failure: str | None) -> None:
        text = f"the store failed, so the removal waits until it can be stored: {failure}"
        answer(Refusal(text, ErrorCode.STORAGE_FAILED) if failure else removed)

    queue.journal.answer(stored)


def _needed(queue: QueueState) -> dict[int, Job]:
    """For each job, an unfinished one that runs after it, and so may read its results."""
    return {
        earlier: job
        for job in queue.unfinished.values()
        for earlier in chain(job.spec.after, job.spec.after_any)
    }


def _named(
    queue: QueueState, references: tuple[str, ...], caller: Requester, needed: Mapping[int, Job]
) -> list[Job]:
    if len(references) > MAX_JOBS_IN_A_REMOVAL:
        raise Refusal(f"name at most {MAX_JOBS_IN_A_REMOVAL:,} jobs at a time")
    jobs = {}
    for reference in references:
        if lookup.was_removed(queue, reference):  # So that the call can be repeated.
            continue
        job, index = lookup.find_own(queue, reference, caller)
        if index is not None:
            raise Refusal(f"only a whole job can be removed, such as {job.id}")
        if not job.ended:
            raise Refusal(f"job {job.id} has not ended; cancel it first", ErrorCode.CONFLICT)
        if later := needed.get(job.id):
            name = "another user's job" if later.spec.user in caller.hidden else f"job {later.id}"
            raise Refusal(
                f"job {job.id} is needed by {name}, which has not ended", ErrorCode.CONFLICT
            )
        jobs[job.id] = job
    return list(jobs.values())


def _own_old(
    queue: QueueState, age: str, caller: Requester, needed: Mapping[int, Job]
) -> list[int]:
    """The ids of enough to fill a removal, even if the needed ones are among them."""
    try:
        ended_by = queue.now - parse_duration(age.strip().lower())
    except ValueError as error:
        raise Refusal(f"older_than: {error}") from None
    if caller.user is None:
        raise Refusal("older_than removes your own jobs, so say who you are with user")
    ids = [
        job.id
        for job in queue.ended.values()
        if job.spec.user == caller.user and (job.progress.ended_at or 0) <= ended_by
    ]
    wanted = HistoryFilter(user=caller.user, ended_by=ended_by, excluded=history.outdated(queue))
    return [*ids, *queue.history.job_ids(wanted, MAX_JOBS_IN_A_REMOVAL + len(needed))]


def _unneeded(
    queue: QueueState, ids: list[int], needed: Mapping[int, Job]
) -> tuple[list[Job], bool]:
    """As many as one removal takes, and whether that is a full one."""
    jobs, size = list[Job](), 0
    for job_id in ids:
        if job_id not in needed and (job := history.find_job(queue, job_id)):
            jobs.append(job)
            size += job.size
            if len(jobs) >= MAX_JOBS_IN_A_REMOVAL or size >= _PLAN_BYTES_AT_ONCE:
                return jobs, True
    return jobs, False


def _remove(queue: QueueState, job: Job) -> None:
    progress = job.progress
    if job.id in queue.jobs:
        catalog.remove(queue, job)
    everywhere = queue.holders | queue.inventory.agents.keys() if progress.many_holders else ()
    removed = RemovedJob(
        job.state, job.key, sorted(everywhere or progress.holders), progress.framework_ids
    )
    queue.removed[job.id] = removed
    queue.journal.put(removed_key(job.id), lambda: removed)


# Expiring


def set_keep(queue: QueueState, seconds_by_role: dict[str, float]) -> None:
    queue.keep = seconds_by_role
    queue.timers.set((_expire, None), queue.now)


def expires_at(queue: QueueState, job: Job) -> float | None:
    seconds, ended_at = _keep_of(queue, job.spec.role), job.progress.ended_at
    return ended_at + seconds if seconds and ended_at else None


def _keep_of(queue: QueueState, role: str) -> float | None:
    """The role's own, or else its nearest ancestor's."""
    while role and role not in queue.keep:
        role = role.rpartition("/")[0]
    return queue.keep.get(role)


def _expire(queue: QueueState, _: None) -> None:
    if not queue.keep:
        return
    now, needed = queue.now, _needed(queue)
    ids = [j.id for j in queue.ended.values() if (at := expires_at(queue, j)) and at <= now]
    excluded = [*history.outdated(queue), *needed]
    for role in queue.history.roles():
        if (seconds := _keep_of(queue, role)) and len(ids) < MAX_JOBS_IN_A_REMOVAL + len(needed):
            wanted = HistoryFilter(role=role, ended_by=now - seconds, excluded=excluded)
            ids += queue.history.job_ids(wanted, MAX_JOBS_IN_A_REMOVAL)
    jobs, is_behind = _unneeded(queue, ids, needed)
    for job in jobs:
        _remove(queue, job)
    pause = min(min(queue.keep.values()) / 10, _LONGEST_PAUSE_SECONDS)
    queue.timers.set((_expire, None), now + max(0 if is_behind else pause, _SHORTEST_PAUSE_SECONDS))
