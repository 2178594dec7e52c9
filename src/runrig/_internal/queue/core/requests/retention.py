"""For how long ended jobs are kept: until `runrig rm`, or until their role's `keep` has passed.

A removed job leaves the store at once, and the history with its next write. Its agents are then
ordered to delete its output (`execution/outputs.py`).
"""

from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from itertools import chain

from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.base.units import parse_duration
from runrig._internal.jobs import api
from runrig._internal.jobs.usage_query import UsageQuery
from runrig._internal.queue.core.execution import dependencies, history
from runrig._internal.queue.core.model import catalog, dependents
from runrig._internal.queue.core.model.history_rows import HistoryFilter
from runrig._internal.queue.core.model.job import Job
from runrig._internal.queue.core.model.records import RemovedJob
from runrig._internal.queue.core.model.state import QueueState, removed_key
from runrig._internal.queue.core.requests import lookup, selection
from runrig._internal.queue.core.requests.lookup import Requester

MAX_JOBS_IN_A_REMOVAL = 1000
_SPEC_BYTES_AT_ONCE = 32 * 2**20  # Of old jobs, which are read from the history to be removed.
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 60.0  # Between looks for expired jobs.


def totals(
    queue: QueueState, query: UsageQuery, hidden: Container[str]
) -> dict[str, tuple[int, int]]:
    """Return how many jobs each role or user has on record, and how many bytes those keep."""
    found: defaultdict[str, tuple[int, int]] = defaultdict(lambda: (0, 0))
    ours = ((j.spec.user, j.spec.role, 1, j.progress.kept_bytes) for j in queue.jobs.values())
    for user, role, count, size in chain(ours, queue.history.totals(history.outdated(queue))):
        for name in () if user in hidden else query.rows_of(role, user):
            found[name] = found[name][0] + count, found[name][1] + size
    return found


# Removing


def remove(
    queue: QueueState,
    order: api.Removal,
    requester: Requester,
    answer: Callable[[api.Removed | Refusal], None],
) -> None:
    """Remove the named jobs, all or none, or else the ended ones that are selected or old.

    Raise a Refusal, or answer once the store has.
    """
    if bool(order.jobs) == (order.older_than is not None or order.select is not None):
        raise Refusal("name jobs, or give older_than or select, and not both")
    needed = _needed(queue)
    if order.jobs:
        jobs, is_full, spared = _named(queue, order.jobs, requester, needed), False, list[int]()
    else:
        ids = _selected(queue, order, requester, needed)
        jobs, is_full = _unneeded(queue, ids, needed)
        spared = sorted(needed.keys() & ids)
    for job in jobs:
        _remove(queue, job)
    removed = api.Removed(
        jobs=tuple(str(job.id) for job in jobs),
        kept_mb=sum(job.progress.kept_bytes for job in jobs) / 2**20,
        needed=tuple(map(str, spared)),
        stranded=tuple(map(str, _stranded(queue, jobs, requester))),
        more=is_full,
    )

    def stored(failure: str | None) -> None:
        text = f"the store failed, so the removal waits until it can be stored: {failure}"
        answer(Refusal(text, ErrorCode.STORAGE_FAILED) if failure else removed)

    queue.journal.answer(stored)


def _needed(queue: QueueState) -> dict[int, Job]:
    """Return, for each job, an unfinished one that runs after it and so may read its results."""
    return {
        earlier: job
        for job in queue.unfinished.values()
        for earlier in dependents.named_by(job.spec)
    }


def _stranded(queue: QueueState, removed: list[Job], requester: Requester) -> list[int]:
    """Return the ids of the jobs that a retry can no longer give these jobs' results."""
    readers = chain.from_iterable(dependencies.retryable_readers(queue, job.id) for job in removed)
    return sorted({job.id for job in readers if job.spec.user not in requester.hidden})


def _named(
    queue: QueueState, references: tuple[str, ...], requester: Requester, needed: Mapping[int, Job]
) -> list[Job]:
    """Return the jobs that are named, or refuse them all if one cannot be removed."""
    if len(references) > MAX_JOBS_IN_A_REMOVAL:
        raise Refusal(f"name at most {MAX_JOBS_IN_A_REMOVAL:,} jobs at a time")
    jobs = {}
    for reference in references:
        if lookup.was_removed(queue, reference):  # So that the call can be repeated.
            continue
        job, index = lookup.find_own(queue, reference, requester)
        if index is not None:
            raise Refusal(f"only a whole job can be removed, such as {job.id}")
        if not job.ended:
            raise Refusal(f"job {job.id} has not ended; cancel it first", ErrorCode.CONFLICT)
        if later := needed.get(job.id):
            name = (
                "another user's job" if later.spec.user in requester.hidden else f"job {later.id}"
            )
            raise Refusal(
                f"job {job.id} is needed by {name}, which has not ended", ErrorCode.CONFLICT
            )
        jobs[job.id] = job
    return list(jobs.values())


def _selected(
    queue: QueueState, order: api.Removal, requester: Requester, needed: Mapping[int, Job]
) -> list[int]:
    """Return the ids of enough matches to fill a removal, even if needed ones are among them."""
    ended_by = None
    if order.older_than is not None:
        try:
            ended_by = queue.now - parse_duration(order.older_than.strip().lower())
        except ValueError as error:
            raise Refusal(f"older_than: {error}") from None
    search = selection.to_change(queue, order.select or api.Selection(), requester)
    ids = [
        job.id
        for job in search.ended()
        if ended_by is None or (job.progress.ended_at or 0) <= ended_by
    ]
    if wanted := search.in_history():
        most = MAX_JOBS_IN_A_REMOVAL + len(needed)
        ids += queue.history.job_ids(wanted._replace(ended_by=ended_by), most)
    return ids


def _unneeded(queue: QueueState, ids: list[int], needed: Container[int]) -> tuple[list[Job], bool]:
    """Return as many of the jobs as one removal takes, and whether that is a full one."""
    jobs, size = list[Job](), 0
    for job_id in ids:
        if job_id not in needed and (job := history.find_job(queue, job_id)):
            jobs.append(job)
            size += job.size
            if len(jobs) >= MAX_JOBS_IN_A_REMOVAL or size >= _SPEC_BYTES_AT_ONCE:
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
    """Take the roles' `keep` settings."""
    if seconds_by_role != queue.keep:
        queue.keep, queue.kept_for_retry = seconds_by_role, {}
        queue.timers.set((_expire, None), queue.now)


def expires_at(queue: QueueState, job: Job) -> float | None:
    """Return when an ended job will be removed, if its role has a `keep`.

    That counts from the end of any later job which would need this one's results for a retry.
    """
    if (own := _own_expiry(queue, job)) is None:
        return None
    ends = (each.progress.ended_at or 0 for each in dependencies.retryable_readers(queue, job.id))
    return max(own, max(ends, default=0) + (_keep_of(queue, job.spec.role) or 0))


def _own_expiry(queue: QueueState, job: Job) -> float | None:
    seconds, ended_at = _keep_of(queue, job.spec.role), job.progress.ended_at
    return ended_at + seconds if seconds and ended_at else None


def _keep_of(queue: QueueState, role: str) -> float | None:
    """Return the role's `keep`, or else its nearest ancestor's."""
    while role and role not in queue.keep:
        role = role.rpartition("/")[0]
    return queue.keep.get(role)


def _expire(queue: QueueState, _: None) -> None:
    """Remove a batch of the jobs that have expired, and plan the next look."""
    if not queue.keep:
        return
    now = queue.now
    queue.kept_for_retry = {job_id: at for job_id, at in queue.kept_for_retry.items() if at > now}
    needed = _needed(queue).keys() | queue.kept_for_retry
    ids = [j.id for j in queue.ended.values() if (at := _own_expiry(queue, j)) and at <= now]
    excluded = [*history.outdated(queue), *needed]
    for role in queue.history.roles():
        if (seconds := _keep_of(queue, role)) and len(ids) < MAX_JOBS_IN_A_REMOVAL + len(needed):
            wanted = HistoryFilter(role=role, ended_by=now - seconds, excluded=excluded)
            ids += queue.history.job_ids(wanted, MAX_JOBS_IN_A_REMOVAL)
    jobs, is_behind = _unneeded(queue, ids, needed)
    for job in jobs:
        if (at := expires_at(queue, job) or now) > now:
            queue.kept_for_retry[job.id] = at
        else:
            _remove(queue, job)
    pause = min(min(queue.keep.values()) / 10, _LONGEST_PAUSE_SECONDS)
    queue.timers.set((_expire, None), now + max(0 if is_behind else pause, _SHORTEST_PAUSE_SECONDS))
