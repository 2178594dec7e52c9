"""Changing a job that has not ended: updating its options, and requeueing what runs.

An update is checked whole before anything changes. It rewrites the job's spec, from which every
later attempt starts, and amends the attempts that run if it has a time or a priority. It is undone
if the old limits turn out to have stopped every task that it was for. Each order has a key, so that
a repeat after a lost answer adds no more time and stops no newer attempt.
"""

from typing import NamedTuple

from msgspec.structs import replace

from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.jobs.api import Requeue, Update
from runrig._internal.jobs.options.structs import UpdateOptions
from runrig._internal.jobs.options.table import OPTIONS
from runrig._internal.queue.core.execution import amendments, history, lifecycle, notifications
from runrig._internal.queue.core.model import catalog
from runrig._internal.queue.core.model.job import Job, Run
from runrig._internal.queue.core.model.records import JobSpec
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.queue.core.requests import control, holders, selection
from runrig._internal.queue.core.requests.lookup import Requester, Target
from runrig._internal.queue.core.requests.submissions import JobsCallback, check_key
from runrig._internal.queue.core.scheduling import extensions
from runrig._internal.queue.core.spec.building import BadOption, checked_value, with_options

_OF_AN_ATTEMPT = {"time", "priority"}  # The options that a running attempt can take.
_LABELS = {"name", "notify", "begin"}  # These change nothing of what a task is, takes or outranks.
_KEYS_KEPT = 20


class _Terms(NamedTuple):
    """What an attempt is to run under."""

    seconds: float | None
    priority: int
    by_operator: bool


class Before(NamedTuple):
    """How a job stood before an update, by which to follow that and perhaps undo it."""

    target: Target
    spec: JobSpec
    limits: list[tuple[Run, float | None]]  # Of the attempts that it amends.
    at: float
    is_repeat: bool


def before(queue: QueueState, order: Update, caller: Requester) -> Before:
    target, options = find(queue, order.job, caller), order.options
    runs = [] if options.time is None and options.priority is None else _amendable(target)
    limits = [(run, run.attempt.seconds) for run in runs]
    return Before(target, target.job.spec, limits, queue.now, _is_repeat(target.job, order.key))


def update(queue: QueueState, order: Update, caller: Requester, answer: JobsCallback) -> None:
    """Change a job's options, or one running task's, and answer once that is stored."""
    target = find(queue, order.job, caller)
    job, options = target.job, order.options
    if _is_repeat(job, order.key):
        return control.answer_once_stored(queue, [job], answer)
    given = [name for name in options.__struct_fields__ if getattr(options, name) is not None]
    runs = _amendable(target) if _OF_AN_ATTEMPT.intersection(given) else []
    _check_applicable(target, given, runs)
    terms = [(run, _terms_for(queue, run, options, caller)) for run in runs]
    has_limit = any(each.seconds for _, each in terms) or (target.task is None and job.time_limit)
    if _is_extension(options) and not has_limit:
        text = f"{target} has no time limit to add to; give the whole time, without +"
        raise BadOption("time", text, ErrorCode.CONFLICT)
    spec = job.spec if target.task is not None else _new_spec(queue, job, order, given, caller)
    if not caller.is_operator:
        _check_room(queue, terms, caller)

    catalog.respecify(queue, job, spec)
    if options.image:  # Even the same tag is resolved anew.
        job.progress.image_digest = job.progress.image_cached_on = None
    for run, each in terms:
        amendments.amend(queue, run, *each)
    _finish(queue, job, order.key)
    return control.answer_once_stored(queue, [job], answer)


def was_in_vain(order: Update, before: Before) -> bool:
    """Return whether an update's time came too late for all tasks, and nothing has built on it."""
    job, index = before.target
    late = [amendments.came_too_late(run.attempt) for run, _ in before.limits]
    if order.options.time is None or before.is_repeat or not (late and all(late)):
        return False
    if index is not None:
        return True
    is_latest = order.key is None or job.progress.change_keys[-1] == order.key
    has_started = any(task.attempts[-1].launched_at > before.at for task in job.tasks.values())
    return is_latest and not (has_started or job.indexes["waiting"])


def undo(queue: QueueState, order: Update, before: Before, answer: JobsCallback) -> None:
    """Take back an update that `was_in_vain`, and answer once that is stored."""
    if not history.is_on_record(queue, before.target.job.id):  # `rm` has come in between.
        return answer([])
    job = history.recall(queue, before.target.job)
    if before.target.task is None:
        catalog.respecify(queue, job, before.spec)
        queue.role_rules.apply(job)  # Also if it has ended, since it still shows its time limit.
    for run, seconds in before.limits:
        run.attempt.seconds = seconds
        if task := job.tasks.get(run.rank):
            queue.save_task(job, run.rank, task)
    job.progress.change_keys = tuple(key for key in job.progress.change_keys if key != order.key)
    _finish(queue, job, None)
    return control.answer_once_stored(queue, [job], answer)


def requeue(queue: QueueState, order: Requeue, caller: Requester, answer: JobsCallback) -> None:
    """Stop what runs of jobs or tasks, to start again for free, and answer once that is stored.

    One that cannot be requeued refuses them all.
    """
    targets = [find(queue, reference, caller) for reference in order.jobs]
    jobs = list({job.id: job for job, _ in targets}.values())
    if any(_is_repeat(job, order.key) for job in jobs):
        return control.answer_once_stored(queue, jobs, answer)
    for run in [run for target in targets for run in _to_requeue(target)]:
        lifecycle.stop(queue, run, "requeued")
    for job in jobs:
        _, by_operator = control.rank_after(
            job.spec.priority, job.spec.priority_by_operator, None, caller
        )
        catalog.respecify(queue, job, replace(job.spec, priority_by_operator=by_operator))
        _finish(queue, job, order.key)
    return control.answer_once_stored(queue, jobs, answer)


def _to_requeue(target: Target) -> list[Run]:
    job = target.job
    if not (runs := [run for run in running(target) if run.attempt.stop in (None, "requeued")]):
        raise Refusal(f"{_standing(target)}, so there is nothing to requeue", ErrorCode.CONFLICT)
    if not job.spec.requeues:
        cause = "has read its submitter's input" if job.spec.stdin else "has --no-requeue"
        raise Refusal(f"job {job.id} {cause}, so it cannot be requeued", ErrorCode.CONFLICT)
    return runs


def running(target: Target) -> list[Run]:
    """Return the attempts of a job or a task that have not ended. A rank stands for its gang."""
    return [run for run in _latest(target) if run.attempt.outcome is None]


def _amendable(target: Target) -> list[Run]:
    """Return the attempts that run and are not being stopped, and lost ones that may yet go on."""
    return [
        run
        for run in _latest(target)
        if not (run.attempt.stop or run.attempt.is_ending)
        and (run.attempt.outcome is None or _may_return(run))
    ]


def _may_return(run: Run) -> bool:
    is_unreplaced = run.job.tasks[run.rank].state == "waiting" and run.job.spec.shape.nodes <= 1
    return is_unreplaced and run.attempt.outcome == "lost" and run.attempt.paused_by is not None


def _latest(target: Target) -> list[Run]:
    job, index = target
    indexes = job.tasks if index is None else job.group(index)
    return [Run(job, each, job.tasks[each].attempts[-1]) for each in indexes if each in job.tasks]


def find(queue: QueueState, reference: str, caller: Requester) -> Target:
    """Find what the caller may change. Only in an array is a task less than its whole job."""
    ((job, index),) = selection.targets(queue, [reference], None, caller)
    return Target(job, index if job.spec.is_array else None)


def _is_repeat(job: Job, key: str | None) -> bool:
    check_key(key)
    return key in job.progress.change_keys


def _finish(queue: QueueState, job: Job, key: str | None) -> None:
    if key:
        job.progress.change_keys = (*job.progress.change_keys[1 - _KEYS_KEPT :], key)
    queue.save_progress(job)
    lifecycle.advance(queue, job)


# What may change


def _check_applicable(target: Target, given: list[str], runs: list[Run]) -> None:
    """Refuse an update with an option that no task would take."""
    job, index = target
    if not given:
        raise Refusal("give an option to change, such as time or priority")
    if job.ended:
        advice = "`runrig retry` runs it again, and takes new options"
        if job.state == "skipped":
            advice = "it can be updated once `runrig retry` of an earlier stage has revived it"
        raise Refusal(f"{_standing(Target(job))}; {advice}", ErrorCode.CONFLICT)
    has_waiting = index is None and bool(job.indexes["waiting"])
    for name in given:
        flag = OPTIONS[name].flag
        if index is not None and name not in _OF_AN_ATTEMPT:
            problem = f"{flag} is for a whole job, so name {job.id} and not {job.id}.{index}"
        elif index is not None and job.state_of(index) == "waiting" and not runs:
            problem = f"{_standing(target)}, and waiting tasks share {flag}; update job {job.id}"
        elif name in _OF_AN_ATTEMPT and not (runs or has_waiting):
            problem = f"{_standing(target)}, so it is too late for {flag}"
        elif OPTIONS[name].changes == "waiting" and not has_waiting:
            problem = (
                f"{flag} is for waiting tasks, and job {job.id} has none; a running task takes only"
                " --time and --priority. To start it over: hold, requeue, update and release"
            )
        else:
            continue
        raise BadOption(name, problem, ErrorCode.CONFLICT)


def _standing(target: Target) -> str:
    """Say how a job or a task stands that has no attempt to change."""
    job, index = target
    state = job.state if index is None else job.state_of(index)
    verb = {"waiting": "is", "succeeded": "has", "failed": "has"}.get(state or "", "was")
    return f"{target} {'is being stopped' if state == 'running' else f'{verb} {state}'}"


def _new_spec(
    queue: QueueState, job: Job, order: Update, given: list[str], caller: Requester
) -> JobSpec:
    """Return the job's spec with the order's options, or refuse what its role does not allow."""
    spec = _with_options(queue, job.spec, job.time_limit, order.options)
    if order.options.notify is not None:
        notifications.check_possible(queue, spec)
    if _LABELS.issuperset(given):
        return spec
    asked = None if order.options.priority is None else spec.priority
    _, by_operator = control.rank_after(
        job.spec.priority, job.spec.priority_by_operator, asked, caller
    )
    spec = replace(spec, priority_by_operator=by_operator)
    if _LABELS.union(["priority"]).issuperset(given):
        return spec
    if order.options.role is not None or not caller.is_operator:
        spec = replace(spec, by_operator=caller.is_operator)  # It is they who must be admitted.
    return control.admitted(queue, job, spec, force=order.force)


def _is_extension(options: UpdateOptions) -> bool:
    return isinstance(options.time, str) and options.time.lstrip().startswith("+")


def _with_options(
    queue: QueueState, spec: JobSpec, limit: float | None, options: UpdateOptions
) -> JobSpec:
    """Return a spec with these options. A time such as +12h adds to `limit`, if there is one."""
    if _is_extension(options):
        added: float = checked_value("time", str(options.time).lstrip()[1:])
        options = replace(options, time=f"{limit + added:f}s" if limit else None)
    return with_options(spec, options, queue.now)


# Running attempts


def _terms_for(queue: QueueState, run: Run, options: UpdateOptions, caller: Requester) -> _Terms:
    """Return what an attempt is to run under, by the rules of the role in which it started."""
    attempt = run.attempt
    if not attempt.in_job_directory:
        raise BadOption(
            "time" if options.time is not None else "priority",
            f"task {run.job.id}.{run.rank} was started by an earlier release, so it keeps its time"
            " limit and priority; requeue it first",
            ErrorCode.CONFLICT,
        )
    own = UpdateOptions(time=options.time, priority=options.priority)
    spec = replace(run.job.spec, role=attempt.role, seconds=attempt.seconds, notice_lead=None)
    spec = _with_options(queue, spec, attempt.seconds, own)
    if _is_longer(run, spec.seconds):
        _check_extension(queue, replace(spec, by_operator=caller.is_operator), caller)
    asked = None if options.priority is None else spec.priority
    return _Terms(spec.seconds, *control.rank_after(*run.priority, asked, caller))


def _is_longer(run: Run, seconds: float | None) -> bool:
    return bool(run.attempt.seconds and seconds and seconds > run.attempt.seconds)


def _check_extension(queue: QueueState, spec: JobSpec, caller: Requester) -> None:
    """Refuse more time than the role allows, or to an owner who could start nothing in it."""
    if cause := queue.role_rules.time_limits(spec).refusal(spec.seconds):
        raise BadOption("time", f"--time is refused: {cause}")
    if cause := queue.role_rules.member_refusal(spec):
        raise BadOption("time", f"--time is refused: {cause}", ErrorCode.FORBIDDEN)
    if not caller.is_operator and (spent := queue.limits.spent_for(spec.role, spec.user)):
        text = f"the budget of {spent.name} in role {spent.role!r} is spent"
        raise BadOption("time", f"{text}, so only an operator can add --time", ErrorCode.FORBIDDEN)


def _check_room(queue: QueueState, terms: list[tuple[Run, _Terms]], caller: Requester) -> None:
    """Refuse to extend tasks into room that is held for another job."""
    longer = [
        (run, each.seconds)
        for run, each in terms
        if run.attempt.outcome is None and each.seconds and _is_longer(run, each.seconds)
    ]
    if longer and (delayed := extensions.delayed_by(queue, longer)):
        raise BadOption(
            "time",
            f"this --time would run into room that is held for {holders.name_of(caller, delayed)};"
            " only an operator can extend it so far",
            ErrorCode.FORBIDDEN,
        )
