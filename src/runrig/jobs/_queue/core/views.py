"""Jobs and tasks as the API shows them."""

from collections.abc import Iterable
from itertools import takewhile

from runrig.jobs import _api
from runrig.jobs._api import State
from runrig.jobs._order import FAILURES_FIRST
from runrig.jobs._queue.core import feasibility, outcomes, sweeps
from runrig.jobs._queue.core.history import LIVE
from runrig.jobs._queue.core.job import STATES, Job, Run
from runrig.jobs._queue.core.lookup import Caller, Target
from runrig.jobs._queue.core.records import Failure, Plan
from runrig.jobs._queue.core.state import Queue
from runrig.jobs._queue.core.task_info import working_directory

_MAX_LISTED_COMMAND_CHARACTERS = 2000


def job_view(queue: Queue, job: Job, *, brief: bool = False) -> _api.Job:
    plan, progress, (cpus, mem, gpus) = job.plan, job.progress, job.plan.shape.amounts
    counts = {state: len(job.indexes[state]) for state in STATES}
    command = ("sh", "-c", plan.command) if isinstance(plan.command, str) else plan.command
    return _api.Job(
        id=str(job.id),
        name=plan.name,
        user=plan.user,
        role=plan.role,
        state=job.state,
        kind=_kind(plan),
        command=_shortened(command) if brief else command,
        tasks=sum(counts.values()),
        counts=counts,
        exit_code=_exit_code(job),
        cause=_cause(queue, job),
        submitted_at=plan.submitted_at,
        started_at=progress.started_at,
        ended_at=progress.ended_at,
        cpus=cpus / 1000,
        mem_mb=mem / 1000,
        gpus=gpus // 1000,
        priority=plan.priority,
        time_seconds=plan.seconds,
        retries=plan.retries,
        parallel=plan.parallel,
        image=plan.image,
        sent=bool(plan.send),
        cwd=working_directory(plan),
        env=tuple(plan.env),
        after=tuple(map(str, plan.after)),
        after_any=tuple(map(str, plan.after_any)),
        peak_memory_mb=_megabytes(progress.peak_memory),
        key=job.key,
        no_requeue=False,
        output=None,
        error=None,
        results=None,
        kept_mb=0,
        expires_at=None,
        killed_processes=0,
    )


def _kind(plan: Plan) -> _api.Kind:
    if plan.service:
        return "service"
    if plan.shape.nodes:
        return "gang"
    return "array" if plan.is_array else "single"


def _shortened(command: tuple[str, ...]) -> tuple[str, ...]:
    room = _MAX_LISTED_COMMAND_CHARACTERS
    for position, word in enumerate(command):
        if len(word) > room:
            return (*command[:position], word[:room] + "...")
        room -= len(word) + 1
    return command


def _exit_code(job: Job) -> int | None:
    if not job.ended:
        return None
    if job.state == "succeeded":
        return 0
    return (job.progress.failure and job.progress.failure.exit_code) or outcomes.OUR_ERROR


def _cause(queue: Queue, job: Job) -> str | None:
    if job.progress.failure:
        return job.progress.failure.cause
    if (
        job.lane
        and queue.inventory.version
        and (found := feasibility.obstacle(queue.inventory, job.plan))
    ):
        return f"cannot fit: {found[1]}"
    return None


def task_view(job: Job, index: int) -> _api.Task:
    state, task = job.state_of(index), job.tasks.get(index)
    assert state
    attempts = task.attempts if task else []
    peaks = (attempt.peak_memory for attempt in reversed(attempts) if attempt.peak_memory)
    end = _end_of(job, index, state)
    return _api.Task(
        index=index,
        state=state,
        item=sweeps.item_of(job.plan, index),
        exit_code=end.exit_code,
        cause=end.cause,
        peak_memory_mb=_megabytes(next(peaks, None)),
        attempts=tuple(_attempt_view(Run(job, index, attempt)) for attempt in attempts),
        attempt=attempts[-1].number if attempts else None,
        record_missing=False,
    )


def _end_of(job: Job, index: int, state: State) -> Failure:
    last = job.tasks[index].attempts[-1] if index in job.tasks else None
    if state == "succeeded":
        return Failure(0, None)
    if state == "skipped":
        return job.progress.failure or Failure(None, None)
    if state == "cancelled":
        return Failure(last.exit_code if last and last.stop == "cancelled" else None, "cancelled")
    if last is None:
        return Failure(None, "its details are no longer kept" if state == "failed" else None)
    if state == "failed":
        return Failure(last.exit_code, last.cause or "another rank of its gang failed")
    return Failure(None, last.cause and f"attempt {last.number}: {last.cause}")


def _attempt_view(run: Run) -> _api.Attempt:
    attempt = run.attempt
    return _api.Attempt(
        number=attempt.number,
        task_id=run.task_id,
        agent_id=attempt.agent_id,
        host=attempt.host,
        sandbox=f"/frameworks/{attempt.framework_id}/executors/{run.task_id}/runs/latest",
        container_id=attempt.container_id,
        launched_at=attempt.launched_at,
        started_at=attempt.started_at,
        ended_at=attempt.ended_at,
        outcome=attempt.outcome,
        exit_code=attempt.exit_code,
        cause=attempt.cause,
        peak_memory_mb=_megabytes(attempt.peak_memory),
        ports=dict(zip(run.job.plan.ports, attempt.ports, strict=False)),
        healthy=attempt.healthy,
        killed_processes=0,
        log_bytes=None,
        result_files=None,
        stdout_path=None,
        stderr_path=None,
        results_path=None,
    )


def _megabytes(size: int | None) -> float | None:
    return None if size is None else round(size / 2**20, 1)


def jobs_view(queue: Queue, jobs: Iterable[Job], total: int) -> _api.Jobs:
    return _api.Jobs(jobs=tuple(job_view(queue, job, brief=True) for job in jobs), total=total)


def listing(
    queue: Queue,
    caller: Caller,
    states: tuple[State, ...],
    owner: str | None,
    role: str | None,
    page: slice,
    first_id: int | None = None,
) -> _api.Jobs:
    groups = queue.unfinished, queue.ended
    jobs = [group[job_id] for group in groups for job_id in sorted(group, reverse=True)]
    if first_id is not None:
        jobs = sorted((job for job in jobs if job.id >= first_id), key=lambda job: job.id)
    if states or owner or role or caller.hidden:
        jobs = [
            job
            for job in jobs
            if owner in (None, job.plan.user)
            and job.plan.user not in caller.hidden
            and role in (None, job.plan.role)
            and (not states or job.state in states)
        ]
    return jobs_view(queue, jobs[page], len(jobs))


def tasks(
    queue: Queue,
    target: Target,
    states: tuple[State, ...],
    page: slice,
    first_index: int | None = None,
) -> _api.Tasks:
    job, only = target
    states = tuple(state for state in FAILURES_FIRST if state in states or not states)
    if only is not None:
        found = [only] if job.state_of(only) in states and only >= (first_index or 0) else []
        found, total = found[page], len(found)
    else:
        groups = [job.indexes[state] for state in states]
        if first_index is not None:
            groups = [job.all_indexes(states)]
            groups[0].remove(-1, first_index)
        found, total = [], 0
        for group in groups:
            found += group.page(max(0, page.start - total), page.stop - page.start - len(found))
            total += len(group)
    rows = tuple(task_view(job, index) for index in found)
    return _api.Tasks(job=job_view(queue, job), index=only, tasks=rows, total=total)


def has_ended(target: Target) -> bool:
    job, index = target
    return job.ended if index is None else job.state_of(index) not in LIVE


def waited(queue: Queue, target: Target) -> _api.Waited:
    job, index = target
    view = job_view(queue, job)
    if index is None:
        return _api.Waited(job=view, index=None, state=view.state, exit_code=view.exit_code)
    task = task_view(job, index)
    return _api.Waited(job=view, index=index, state=task.state, exit_code=task.exit_code)


def changed_since(target: Target, cursor: int, only_ended: bool) -> list[int]:
    job, only = target
    newer = takewhile(lambda item: item[1].change > cursor, reversed(job.tasks.items()))
    return [
        index
        for index, task in newer
        if only in (None, index) and not (only_ended and task.state in LIVE)
    ][::-1]


def changes(
    queue: Queue, target: Target, cursor: int, only_ended: bool, limit: int
) -> _api.Changes:
    job, found = target.job, changed_since(target, cursor, only_ended)
    return _api.Changes(
        job=job_view(queue, job),
        index=target.task,
        tasks=tuple(task_view(job, index) for index in found[:limit]),
        cursor=job.tasks[found[:limit][-1]].change if found[:limit] else cursor,
        more=len(found) > limit,
    )


def glance(job: Job, most_cells: int) -> _api.Glance:
    edges = [
        edge for ranges in job.indexes.values() for edge in ranges.edges[:1] + ranges.edges[-1:]
    ]
    start, stop = min(edges), max(edges)
    width = -((start - stop) // most_cells)
    cells = []
    for first in range(start, stop, width):
        end = min(first + width, stop)
        counts = {
            s: n for s in STATES if job.indexes[s] and (n := job.indexes[s].count_in(first, end))
        }
        if counts:
            cells.append(_api.Glance.Cell(first, end - 1, counts))
    return _api.Glance(cells=tuple(cells))
