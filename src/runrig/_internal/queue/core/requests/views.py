"""Jobs and tasks as the API shows them to their owners. `outlines.py` has what others see."""

import heapq
import math
from collections.abc import Container, Iterable, Iterator
from itertools import islice, takewhile
from operator import neg

from msgspec.structs import replace

from runrig._internal.jobs import api
from runrig._internal.jobs.api import State
from runrig._internal.jobs.constants import FAILURES_FIRST, UNFINISHED
from runrig._internal.jobs.options.table import OPTIONS
from runrig._internal.jobs.usage_query import UsageQuery
from runrig._internal.queue.core.execution import dependencies, history, outcomes
from runrig._internal.queue.core.model import dependents
from runrig._internal.queue.core.model.index_set import union
from runrig._internal.queue.core.model.job import STATES, Job, Run
from runrig._internal.queue.core.model.records import Attempt, Failure, JobSpec
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.queue.core.requests import retention, use_views
from runrig._internal.queue.core.requests.lookup import Requester, Target
from runrig._internal.queue.core.requests.selection import Search
from runrig._internal.queue.core.scheduling import feasibility
from runrig._internal.queue.core.spec import sweeps
from runrig._internal.queue.core.spec.task_info import working_directory

_MAX_LISTED_COMMAND_CHARACTERS = 2000
_MOST_SET_ASIDE = 20
# The spec's field for each field of a job's view that shows a plain option.
_PLAIN_OPTIONS = {
    option.view_field: option.spec_field
    for option in OPTIONS.values()
    if option.view_field and not option.custom and option.name != "time"
}


def job_view(queue: QueueState, job: Job, *, brief: bool = False) -> api.Job:
    """Return a job as the API shows it. With `brief`, a long command is cut short."""
    spec, progress, (cpus, mem, gpus) = job.spec, job.progress, job.spec.shape.amounts
    counts = {state: len(job.indexes[state]) for state in STATES}
    command = ("sh", "-c", spec.command) if isinstance(spec.command, str) else spec.command
    return api.Job(
        id=str(job.id),
        name=spec.name,
        user=spec.user,
        role=spec.role,
        state=job.state,
        kind=_kind(spec),
        command=_shortened(command) if brief else command,
        tasks=sum(counts.values()),
        counts=counts,
        exit_code=outcomes.exit_code_of(job),
        cause=_cause(queue, job),
        submitted_at=spec.submitted_at,
        started_at=progress.started_at,
        ended_at=progress.ended_at,
        hold=job.hold,
        held_tasks=len(job.held),
        begin_at=spec.begin_at,
        cpus=cpus / 1000,
        mem_mb=mem / 1000,
        gpus=gpus // 1000,
        gpu_models=spec.shape.gpu_models,
        gpu_mem_mb=spec.shape.gpu_mem or None,
        resources={name: amount / 1000 for name, amount in spec.shape.scalars},
        image_digest=progress.image_digest,
        image_cached_on=progress.image_cached_on,
        sent=bool(spec.send),
        cwd=working_directory(spec),
        env=tuple(spec.env),
        after=tuple(map(dependents.text_of, spec.after)),
        after_any=tuple(map(dependents.text_of, spec.after_any)),
        after_fail=tuple(map(dependents.text_of, spec.after_fail)),
        after_each=tuple(map(dependents.text_of, spec.after_each)),
        results_of=tuple(map(dependents.text_of, spec.results_of)),
        peak_memory_mb=_megabytes(progress.peak_memory),
        use=use_views.job_use(job),
        idle_gpus=use_views.job_idle_gpus(job),
        key=job.key,
        kept_mb=progress.kept_bytes / 2**20,
        expires_at=retention.expires_at(queue, job),
        killed_processes=progress.killed_processes,
        set_aside=_set_aside(queue, job),
        time_seconds=_time_limit(job),
        **{shown: getattr(spec, stored) for shown, stored in _PLAIN_OPTIONS.items()},
    )


def _time_limit(job: Job) -> float | None:
    """Return the job's own time limit, or else the one that its role gives or gave it."""
    if job.spec.seconds or job.indexes["waiting"] or not job.tasks:
        return job.time_limit
    return next(reversed(job.tasks.values())).attempts[-1].seconds


def _set_aside(queue: QueueState, job: Job) -> tuple[api.SetAside, ...]:
    return tuple(
        api.SetAside(
            agent_id=agent_id,
            host=streak.host,
            failures=streak.failures,
            cause=streak.cause,
            until=streak.until or queue.now,
        )
        for agent_id, streak in islice(queue.exclusions.excluded_for(job).items(), _MOST_SET_ASIDE)
    )


def _kind(spec: JobSpec) -> api.JobKind:
    if spec.service:
        return "service"
    if spec.shape.nodes:
        return "gang"
    return "array" if spec.is_array else "single"


def _shortened(command: tuple[str, ...]) -> tuple[str, ...]:
    room = _MAX_LISTED_COMMAND_CHARACTERS
    for position, word in enumerate(command):
        if len(word) > room:
            return (*command[:position], word[:room] + "...")
        room -= len(word) + 1
    return command


def _cause(queue: QueueState, job: Job) -> str | None:
    """Return the cause of the job's first failure, or else why it can never start."""
    if job.progress.failure:
        return job.progress.failure.cause
    if skipped := job.indexes["skipped"]:
        return dependencies.skip_cause(queue, job, skipped.edges[0])
    if (job.startable or job.needs_digest) and (
        found := feasibility.obstacle(queue.inventory, job.spec)
    ):
        return f"cannot fit: {found[1]}"
    return None


def task_view(queue: QueueState, job: Job, index: int, number: int | None = None) -> api.Task:
    """Return a task with its latest attempts, or with only the one of that number."""
    state, task = job.state_of(index), history.find_task(queue, job, index)
    assert state
    attempts = task.attempts if task else []
    counted = job.counted_attempt(task) if task else None
    peaks = (each.peak_memory for each in (counted, *reversed(attempts)) if each)
    skip_cause = dependencies.skip_cause(queue, job, index) if state == "skipped" else None
    end = Failure(None, skip_cause) if skip_cause else _end_of(job, state, counted)
    if number is not None:
        attempts = list(filter(None, [history.find_attempt(queue, job, index, number)]))
    has_run = state == "succeeded" or (state == "failed" and not job.progress.image_failure)
    may_have_run = has_run or job.progress.forgotten_attempts > 0
    return api.Task(
        index=index,
        state=state,
        hold=job.hold_on(index) if state in UNFINISHED else None,
        item=sweeps.item_of(job.spec, index),
        parameters=sweeps.combination(job.spec, index),
        exit_code=end.exit_code,
        cause=end.cause,
        peak_memory_mb=_megabytes(next(filter(None, peaks), None)),
        attempts=tuple(_attempt_view(Run(job, index, attempt)) for attempt in attempts),
        attempt=counted.number if counted else None,
        record_missing=task is None and may_have_run and state not in ("waiting", "skipped"),
    )


def _end_of(job: Job, state: State, last: Attempt | None) -> Failure:
    """Return the exit code and the cause to show for a task. `last` is the attempt that counts."""
    if state == "succeeded":
        return Failure(0, None)
    if state == "skipped":
        return job.progress.failure or Failure(None, None)
    if state == "cancelled":
        return Failure(last.exit_code if last and last.stop == "cancelled" else None, "cancelled")
    lacked_image = last is None or job.progress.image_digest is None
    if state == "failed" and job.progress.image_failure and lacked_image:
        return Failure(outcomes.RUNRIG_ERROR, job.progress.image_failure)
    if last is None:
        return Failure(None, "its record is missing" if state == "failed" else None)
    if state == "failed" and last.outcome in outcomes.SPEND_NO_RETRY:
        return Failure(last.exit_code or outcomes.RUNRIG_ERROR, f"{last.cause}; it is not requeued")
    if state == "failed":
        return Failure(last.exit_code, last.cause or "another rank of its gang failed")
    return Failure(None, last.cause and f"attempt {last.number}: {last.cause}")


def _attempt_view(run: Run) -> api.Attempt:
    attempt = run.attempt
    output, error, results = attempt.paths or (None, None, None)
    if attempt.in_job_directory:
        sandbox = f"/jobs/{run.job.key}/{run.task_id}"
    else:
        sandbox = f"/frameworks/{attempt.framework_id}/executors/{run.task_id}/runs/latest"
    return api.Attempt(
        number=attempt.number,
        task_id=run.task_id,
        agent_id=attempt.agent_id,
        host=attempt.host,
        sandbox=sandbox,
        container_id=attempt.container_id,
        launched_at=attempt.launched_at,
        started_at=attempt.started_at,
        ended_at=attempt.ended_at,
        time_seconds=attempt.seconds,
        outcome=attempt.outcome,
        exit_code=attempt.exit_code,
        cause=attempt.cause,
        peak_memory_mb=_megabytes(attempt.peak_memory),
        ports=dict(zip(run.job.spec.ports, attempt.ports, strict=False)),
        use=use_views.attempt_use(run),
        idle_gpus=use_views.attempt_idle_gpus(run),
        healthy=attempt.healthy,
        killed_processes=attempt.killed_processes,
        log_bytes=0 if attempt.never_ran else attempt.log_bytes,
        result_files=0 if attempt.never_ran else attempt.result_files,
        stdout_path=output,
        stderr_path=error,
        results_path=results,
    )


def _megabytes(size: int | None) -> float | None:
    return None if size is None else round(size / 2**20, 1)


def jobs_view(queue: QueueState, jobs: Iterable[Job], total: int) -> api.Jobs:
    return api.Jobs(jobs=tuple(job_view(queue, job, brief=True) for job in jobs), total=total)


def listing(
    queue: QueueState,
    caller: Requester,
    selection: api.Selection,
    page: slice,
    first_id: int | None = None,
) -> api.Jobs:
    """Return a page of the jobs that match, from memory and the history.

    Unfinished jobs come first, and the newest first; but with `first_id` they go by rising id.
    Among the unfinished, outlines come last, so that a long queue does not bury the caller's own.
    """

    def ids_in(jobs: Iterable[Job]) -> list[int]:
        return [job.id for job in jobs if job.id >= (first_id or 0)]

    def place(job_id: int) -> tuple[bool, int]:
        return queue.jobs[job_id].spec.user in caller.private, -job_id

    search = Search(queue, selection, caller)
    unfinished, ended = ids_in(search.unfinished()), ids_in(search.ended())
    total = len(unfinished) + len(ended)
    if wanted := search.in_history():
        wanted = wanted._replace(first_id=first_id)
        total += queue.history.count_jobs(wanted)
        ended += queue.history.job_ids(wanted, page.stop, newest_first=first_id is None)
    if first_id is None:
        ids = sorted(unfinished, key=place if caller.private else neg) + sorted(ended, reverse=True)
    else:
        ids = sorted(unfinished + ended)
    return jobs_view(queue, filter(None, (history.find_job(queue, i) for i in ids[page])), total)


def tasks(
    queue: QueueState,
    target: Target,
    states: tuple[api.StateFilter, ...],
    page: slice,
    first_index: int | None = None,
    attempt: int | None = None,
) -> api.Tasks:
    """Return a page of a job's tasks: failures first, or with `first_index` by rising index."""
    job, only = target
    groups = [job.indexes[state] for state in FAILURES_FIRST if state in states or not states]
    if "held" in states and "waiting" not in states:
        groups.append(job.held)
    if only is not None:
        found = [only] if only >= (first_index or 0) and any(only in g for g in groups) else []
        found, total = found[page], len(found)
    else:
        if first_index is not None:
            groups = [union(span for group in groups for span in group.spans())]
            groups[0].remove(-1, first_index)
        found, total = [], 0
        for group in groups:
            found += group.page(max(0, page.start - total), page.stop - page.start - len(found))
            total += len(group)
    rows = tuple(task_view(queue, job, index, attempt) for index in found)
    return api.Tasks(job=job_view(queue, job), index=only, tasks=rows, total=total)


def has_ended(target: Target) -> bool:
    job, index = target
    return job.ended if index is None else job.state_of(index) not in UNFINISHED


def waited(queue: QueueState, target: Target) -> api.Waited:
    """Return how a job, or one task of it, stands."""
    job, index = target
    view = job_view(queue, job)
    if index is None:
        return api.Waited(job=view, index=None, state=view.state, exit_code=view.exit_code)
    task = task_view(queue, job, index)
    return api.Waited(job=view, index=index, state=task.state, exit_code=task.exit_code)


def changed_since(
    queue: QueueState, target: Target, cursor: int, only_ended: bool
) -> Iterator[tuple[int, int]]:
    """Return (change number, index) for each task that has changed since `cursor`, oldest first."""
    job, only = target
    if only is None:
        newer = takewhile(lambda item: item[1].change > cursor, reversed(job.tasks.items()))
        ours = [(task.change, index) for index, task in newer][::-1]
        merged: Iterable[tuple[int, int]] = heapq.merge(
            history.changed_tasks(queue, job, cursor), ours
        )
    else:
        task = history.find_task(queue, job, only)
        merged = [(task.change, only)] if task and task.change > cursor else []
    return (each for each in merged if not (only_ended and job.state_of(each[1]) in UNFINISHED))


def changes(
    queue: QueueState, target: Target, cursor: int, only_ended: bool, limit: int
) -> api.Changes:
    """Return up to `limit` tasks that have changed since `cursor`, and the cursor to go on from."""
    found = list(islice(changed_since(queue, target, cursor, only_ended), limit + 1))
    return api.Changes(
        job=job_view(queue, target.job),
        index=target.task,
        tasks=tuple(task_view(queue, target.job, index) for _, index in found[:limit]),
        cursor=found[:limit][-1][0] if found[:limit] else cursor,
        more=len(found) > limit,
    )


def with_kept(
    queue: QueueState, report: api.Usage, query: UsageQuery, hidden: Container[str]
) -> api.Usage:
    """Return the master's report of usage, with the jobs and the output that each row keeps."""
    rows = {row.name: row for row in report.rows}
    for name, (count, size) in retention.totals(queue, query, hidden).items():
        row = rows.get(name) or api.Usage.Row(name, 0, 0, 0)
        rows[name] = replace(row, kept_jobs=count, kept_mb=size / 2**20)
    return replace(report, rows=tuple(rows[name] for name in sorted(rows)))


def glance(job: Job, most_cells: int) -> api.Glance:
    """Return a job's tasks counted by state, in at most this many equal spans of indexes."""
    edges = [
        edge for ranges in job.indexes.values() for edge in ranges.edges[:1] + ranges.edges[-1:]
    ]
    start, stop = min(edges), max(edges)
    width = math.ceil((stop - start) / most_cells)
    cells = []
    for first in range(start, stop, width):
        end = min(first + width, stop)
        counts = {
            s: n for s in STATES if job.indexes[s] and (n := job.indexes[s].count_in(first, end))
        }
        if counts:
            cells.append(api.Glance.Cell(first, end - 1, counts))
    return api.Glance(cells=tuple(cells))
