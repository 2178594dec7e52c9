"""Taking new jobs, all or none.

A submission is checked whole before anything changes. Its jobs are then entered and written to the
store, but are not `accepted` until that write is done: nothing starts before then, and a failed
write takes them out again. A repeat with the same key gets the first one's jobs.
"""

import contextlib
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.base.logs import Logger
from runrig._internal.jobs.api import Submission
from runrig._internal.jobs.constants import MAX_JOBS_IN_A_SUBMISSION
from runrig._internal.jobs.options.structs import Spec
from runrig._internal.queue.core.execution import dependencies, lifecycle, notifications
from runrig._internal.queue.core.model import catalog
from runrig._internal.queue.core.model.families import MOST_ANCESTORS
from runrig._internal.queue.core.model.job import Job
from runrig._internal.queue.core.model.records import JobSpec, Progress, TaskRef
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.queue.core.requests import admission, dependency_options, lookup
from runrig._internal.queue.core.scheduling import feasibility
from runrig._internal.queue.core.spec import inputs
from runrig._internal.queue.core.spec.building import BadOption, new_spec

MAX_ROLES = 1000
MAX_KEY_CHARACTERS = 200
_RESERVE, _SMALL_PART = 0.1, 0.01  # Of each of the queue's bounds.
_FULL = ErrorCode.CONFLICT  # Clients would wait out TOO_MANY, and room can take hours to come.

JobsCallback = Callable[[list[Job] | Refusal], None]
_log = Logger(__name__)


def submit(
    queue: QueueState,
    submission: Submission,
    user: str,
    answer: JobsCallback,
    requester: lookup.Requester,
) -> None:
    """Add a submission's jobs, and answer once they are stored, or else raise a Refusal."""
    repeated = queue.by_key.get((user, submission.key or ""), ())
    jobs = list(repeated) or _add(queue, submission, user, requester)

    def stored(failure: str | None) -> None:
        new = [job for job in jobs if not job.accepted and job.id in queue.jobs]
        if failure and not all(job.accepted for job in jobs):
            for job in new:
                catalog.remove(queue, job)
            return answer(
                Refusal(
                    f"the job was not taken, because the store failed: {failure}",
                    ErrorCode.STORAGE_FAILED,
                )
            )
        for job in new:
            job.accepted = True
            _log.info(
                "Job {job_id} of user {!r} is queued in role {role!r}",
                user,
                job_id=job.id,
                role=job.spec.role,
            )
        for job in new:
            lifecycle.advance(queue, job)
        return answer(jobs)

    queue.journal.answer(stored)


def _add(
    queue: QueueState, submission: Submission, user: str, requester: lookup.Requester
) -> list[Job]:
    """Check every job of a submission, and only then enter them all."""
    _check_room(queue, submission, user)
    ids = _ids_by_name(submission, queue.meta.next_job)
    new: dict[int, Job] = {}
    for position, given in enumerate(submission.jobs):
        job_id = queue.meta.next_job + position
        with _blaming(submission, position):
            new[job_id] = _new_job(queue, job_id, given, submission, user, requester, ids)
    jobs = list(new.values())
    dependency_options.check_for_cycles(jobs)
    for position, job in enumerate(jobs):
        with _blaming(submission, position):
            job.spec = inputs.with_sources(job.spec, dependency_options.sources(queue, job, new))
            dependency_options.check_indexes(queue, job, new)
    check_roles(queue, user, {job.spec.role for job in jobs})
    queue.meta.next_job += len(jobs)
    queue.save_meta()
    for job in jobs:
        catalog.add(queue, job)
        catalog.save_spec(queue, job)
        queue.save_progress(job)
    return jobs


@contextlib.contextmanager
def _blaming(submission: Submission, position: int) -> Iterator[None]:
    """Say in a BadOption which of the submission's jobs has it."""
    try:
        yield
    except BadOption as error:
        error.position = position
        if len(submission.jobs) > 1:
            error.args = (f"job {submission.jobs[position].name or position + 1!r}: {error}",)
        raise


def check_size(submission: Submission) -> None:
    """Refuse a submission with too many jobs or none, or with too long a key or user."""
    if not 0 < len(submission.jobs) <= MAX_JOBS_IN_A_SUBMISSION:
        raise Refusal(f"a submission must have 1 to {MAX_JOBS_IN_A_SUBMISSION:,} jobs")
    check_key(submission.key)
    if len(submission.user or "") > MAX_KEY_CHARACTERS:
        raise Refusal(f"the user's name may have at most {MAX_KEY_CHARACTERS} characters")


def check_key(key: str | None) -> None:
    if len(key or "") > MAX_KEY_CHARACTERS:
        raise Refusal(f"the key may have at most {MAX_KEY_CHARACTERS} characters")


def _check_room(queue: QueueState, submission: Submission, user: str) -> None:
    """Refuse a submission if the queue is full.

    A full queue has a reserve for those who hold little of it, so that nobody can shut it.
    """
    bounds, count = queue.settings.bounds, len(queue.unfinished) + len(submission.jobs)
    if count <= bounds.unfinished_jobs and queue.spec_bytes <= bounds.spec_bytes:
        return
    own = [job.size for job in queue.unfinished.values() if job.spec.user == user]
    if _is_beyond(bounds.unfinished_jobs, count, len(own) + len(submission.jobs)):
        raise Refusal(
            f"the queue is full, with {len(queue.unfinished):,} unfinished jobs; use arrays",
            _FULL,
        )
    if _is_beyond(bounds.spec_bytes, queue.spec_bytes, sum(own)):
        raise Refusal(
            f"the queue is full, with {bounds.spec_bytes >> 20} MiB of jobs' options",
            _FULL,
        )


def _is_beyond(bound: int, used: int, own: int) -> bool:
    """Return whether a user who holds `own` of `used` is refused by this bound."""
    return used > bound and (own > bound * _SMALL_PART or used > bound * (1 + _RESERVE))


def check_roles(queue: QueueState, user: str, roles: set[str]) -> None:
    """Refuse jobs that would take the queue into too many roles. This bound has a reserve too."""
    count, usual = len(roles | queue.roles.keys()), MAX_ROLES * (1 - _RESERVE)
    if count <= max(usual, len(queue.roles)):
        return
    own = roles | {job.spec.role for job in queue.unfinished.values() if job.spec.user == user}
    if count > MAX_ROLES or len(own) > MAX_ROLES * _SMALL_PART:
        raise Refusal(
            f"the queue is full: its jobs may be in at most {MAX_ROLES:,} roles,"
            f" and one user's in {usual:,.0f}",
            _FULL,
        )


def _ids_by_name(submission: Submission, first_id: int) -> dict[str, int]:
    return {given.name: first_id + n for n, given in enumerate(submission.jobs) if given.name}


def _new_job(
    queue: QueueState,
    job_id: int,
    given: Spec,
    submission: Submission,
    user: str,
    requester: lookup.Requester,
    ids: dict[str, int],
) -> Job:
    """Check one job. `ids` has the ids of the submission's jobs, by name."""
    spec, indexes = new_spec(given, submission, user, queue.now)
    if given.name and ids[given.name] != job_id:
        raise BadOption("name", "another job of this submission has the same name")
    spec = replace(
        spec,
        **dependency_options.resolved(queue, given, requester, ids),
        replaces=_replaced(queue, spec) if given.service and given.name else (),
        ancestors=_ancestors(queue, user, requester),
        by_operator=requester.is_operator,
        priority_by_operator=requester.is_operator,
    )
    notifications.check_possible(queue, spec)
    admission.check_defined(queue, spec.role)
    admission.check_allowed(queue, spec)
    spec = feasibility.checked_spec(queue.inventory, spec, force=submission.force)
    awaits, edges = dependencies.awaited_by(spec), indexes.edges
    progress = Progress({"waiting": edges}, awaits, hold="owner" if given.hold else None)
    return Job(job_id, spec, progress, 0)


def adopt(queue: QueueState, job: Job, requester: lookup.Requester) -> None:
    """Make a job a child of the task that has retried or released it, and may now wait for it."""
    above, own = _ancestors(queue, job.spec.user, requester), job.spec.ancestors
    new = [task for task in above if task[0] != job.id and task not in own]
    if new and not job.ended:
        queue.pending.families.update(job, is_ready=False)
        ancestors = (*own, *new)[-MOST_ANCESTORS:]
        catalog.respecify(queue, job, replace(job.spec, ancestors=ancestors))
        lifecycle.advance(queue, job)


def _ancestors(queue: QueueState, user: str, requester: lookup.Requester) -> tuple[TaskRef, ...]:
    """Return the tasks that a job descends from. Only the user's own can be its parent."""
    parent = queue.runs.get(requester.task or "")
    if parent is None or parent.job.spec.user != user:
        return ()
    return queue.pending.families.ancestors_under(parent)


def _replaced(queue: QueueState, spec: JobSpec) -> tuple[int, ...]:
    """Return the ids of the user's unfinished services that have this one's name."""
    return tuple(
        job.id
        for job in queue.by_name.get(spec.name, {}).values()
        if job.spec.service and job.spec.user == spec.user and not job.ended
    )
