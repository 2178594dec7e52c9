"""What a job waits for, in one or two plain sentences.

The queue's own reasons come first: a dependency, a back-off, an image. Otherwise the job is waiting
for room or for quota, and only the master can say which. `question` gives the request for it to
EXPLAIN, and `answer` puts its reasons into words.
"""

import math
from collections.abc import Sequence

from runrig._internal.base.units import coarse_duration_text
from runrig._internal.queue.core.execution import image_digests
from runrig._internal.queue.core.model.amounts import counted, describe
from runrig._internal.queue.core.model.job import Job
from runrig._internal.queue.core.model.pending import SchedulingClass
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.queue.core.requests import views
from runrig._internal.queue.core.requests.lookup import Requester, Target
from runrig._internal.queue.core.scheduling import backfill, demand, feasibility
from runrig._internal.resources import Quantities, quantities
from runrig.wire import mesos
from runrig.wire.master import ReasonType, Response

_Reason = Response.Explain.Reason
_MOST_NAMED = 3
_LENDING_IS_OFF = "lending is off (see the master's --preemption)"
_CAUSES: dict[ReasonType | None, str] = {
    "AT_LIMIT": "{roles} is at its limit",
    "HELD_FOR_GUARANTEE": "what is free is held for the guarantee of {roles}",
    "EARMARKED": "the free room is being kept for {roles}",
    "OFFERED": "the room is in an offer to a framework in {roles}",
    "TAKEN_BY_COVERED_TASKS": "the room is taken by tasks within the guarantee of {roles}",
    "RESERVED_ELSEWHERE": "the room is reserved for {roles}",
    "AGENT_UNAVAILABLE": "the agents that could hold it are drained or disconnected",
}


def question(queue: QueueState, job: Job) -> mesos.Request | None:
    """Return the request that the master is to EXPLAIN, if its answer could matter."""
    job_class = queue.pending.class_of(job)
    if job_class and job.spec.role in (queue.subscription.roles or ()):
        return demand.request_for(queue, job_class)
    return None


def answer(
    queue: QueueState, requester: Requester, target: Target, reasons: Sequence[_Reason]
) -> str:
    """Return the sentences, given the master's reasons for `question`'s request."""
    job, index = target
    if index is None:
        subject, state, cause = f"Job {job.id}", job.state, views.job_view(queue, job).cause
    else:
        task = views.task_view(queue, job, index)
        subject, state, cause = f"Task {job.id}.{index}", task.state, task.cause
    if state in ("succeeded", "cancelled"):
        return f"{subject} {'has' if state == 'succeeded' else 'was'} {state}."
    if state in ("failed", "skipped"):
        return f"{subject} {'has' if state == 'failed' else 'was'} {state}: {cause}."
    waiting = len(job.indexes["waiting"])
    if state == "running" and (index is not None or not waiting):
        return f"{subject} is running, and waits for nothing."
    if state == "running":
        running = counted(len(job.indexes["running"]), "task")
        subject = f"{subject} has {running} running; the next of its other {waiting:,}"
    reason = _own_reason(queue, requester, job) or _lack_of_room(queue, requester, job, reasons)
    if streaks := list(queue.exclusions.excluded_for(job).values()):
        hosts = streaks[0].host + (f" and {len(streaks) - 1} more" if streaks[1:] else "")
        return f"{subject} {reason} It is kept off {hosts}, where it fails: {streaks[0].cause}."
    return f"{subject} {reason}"


def _own_reason(queue: QueueState, requester: Requester, job: Job) -> str | None:
    """Return a reason that the master knows nothing of, if there is one."""
    if awaited := [queue.jobs[each] for each in job.progress.awaits if each in queue.jobs]:
        verb = "succeed" if awaited[0].id in job.spec.after else "end"
        return f"waits for {_named(requester, awaited)} to {verb}."
    if found := feasibility.obstacle(queue.inventory, job.spec):
        return f"cannot fit: {found.cause}. It waits in case that changes."
    feasible = queue.inventory.feasible(job.spec.shape, job.spec.role)
    if (sick := [agent for agent in feasible if agent.problem]) and (
        sum(agent.is_open for agent in feasible) < job.spec.shape.width
    ):
        return f"waits because the agent on {sick[0].host} takes no job: {sick[0].problem}."
    if lacks_digest := image_digests.waiting_reason(queue, job):
        return lacks_digest
    if job.backing_off and not job.startable:
        task = job.tasks[min(job.backing_off)]
        last = task.attempts[-1]
        pause = coarse_duration_text((task.backoff_until or 0) - queue.now)
        return f"restarts in {pause}, after attempt {last.number}: {last.cause or 'it exited'}."
    if job.spec.parallel and not job.startable:
        return f"waits for one of them to end, because of --parallel {job.spec.parallel}."
    if queue.journal.failure:
        return f"waits because the queue cannot write its records: {queue.journal.failure}."
    if queue.subscription.refusal:
        return f"waits because the master refuses the queue: {queue.subscription.refusal}."
    return None


def _lack_of_room(
    queue: QueueState, requester: Requester, job: Job, reasons: Sequence[_Reason]
) -> str:
    """Return what keeps a job that is ready to start from the room that it needs."""
    shape, job_class = job.spec.shape, queue.pending.class_of(job)
    if job_class is None:
        return "is being queued."
    if shape.ports and not job_class.ports:
        return f"waits for {counted(shape.ports, 'free port')}."
    classes = queue.pending.in_order(job_class.role, queue.inventory)
    earlier = classes[: classes.index(job_class)]
    if reservation := _reservation_in_the_way(queue, job_class, earlier):
        first, within = _name(requester, reservation.job_class.jobs[0]), ""
        if reservation.until < math.inf:
            within = f" of at most {coarse_duration_text(reservation.until - queue.now)}"
        return (
            f"waits because the free room is held for {first}, which is ahead of it."
            f" With a --time{within} it could start now."
        )
    need = describe(shape.quantities)
    if shape.nodes > 1:
        need += f" on each of {shape.nodes} agents"
    need += "".join(f", and volume {volume.name!r}" for volume in shape.volumes)
    ahead = [each for other in earlier for each in other.jobs]
    ahead += job_class.jobs[: job_class.jobs.index(job)]
    behind = f", behind {_named(requester, ahead)}" if ahead else ""
    main = _main_reason(reasons)
    cause = _masters_cause(main, job_class.role) if main else None
    text = f"waits for {need}{behind}: {cause or _holders(queue, requester, job)}."
    if main and main.type == "AT_LIMIT":  # Then free room says nothing of what would start.
        return text
    if any(reason.type == "EARMARKED" and job_class.role in reason.roles for reason in reasons):
        return f"{text} Room is being kept for its role, as tasks end or are preempted."
    return f"{text} {_what_would_fit(queue, job_class)}".strip()


def _reservation_in_the_way(
    queue: QueueState, job_class: SchedulingClass, earlier: list[SchedulingClass]
) -> backfill.BackfillReservation | None:
    """Return an earlier class's reservation that keeps this one out of room that is free."""
    if not earlier:
        return None
    shape, role = job_class.key.shape, job_class.role
    roomy = [
        agent
        for agent in queue.inventory.feasible(shape, role)
        if agent.is_open
        and agent.id not in job_class.key.excluded_agents
        and agent.has_room_for(shape, role)
    ]
    if len(roomy) < shape.width:
        return None
    for other in earlier[: backfill.MOST_RESERVATIONS]:
        reservation = backfill.reserve(queue, other)
        if reservation and not all(reservation.allows(job_class, a.id, queue.now) for a in roomy):
            return reservation
    return None


def _main_reason(reasons: Sequence[_Reason]) -> _Reason | None:
    """Return the reason on most of the suitable agents. Being away counts only if all are."""
    telling = [reason for reason in reasons if reason.type not in ("CONSTRAINTS", "TOO_BIG")]
    return min(telling, key=lambda reason: reason.type == "AGENT_UNAVAILABLE", default=None)


def _masters_cause(reason: _Reason, own_role: str) -> str | None:
    """Return the master's reason as a phrase, unless the queue can say it better."""
    if reason.roles == (own_role,) and reason.type != "AT_LIMIT":
        return None  # The queue knows which of the role's jobs are in the way.
    roles = " and ".join(f"role {role!r}" for role in reason.roles[:_MOST_NAMED])
    if reason.type in _CAUSES:
        cause = _CAUSES[reason.type].format(roles=roles or "another role")
        return f"{cause}, since {_LENDING_IS_OFF}" if reason.lending_is_off else cause
    return f"it is the turn of {roles}" if roles else None


def _holders(queue: QueueState, requester: Requester, job: Job) -> str:
    """Return a phrase that says who has what the job lacks, on the agents that could hold it."""
    shape, role = job.spec.shape, job.spec.role
    jobs: dict[Job, None] = {}
    has_foreign = False
    for agent in queue.inventory.feasible(shape, role):
        # With no scalar lacking it may be a port or a volume, and anyone there may have that.
        lacking = (quantities.excess(shape.quantities, agent.free(role)) or shape.quantities).keys()
        runs = queue.runs_on.get(agent.id, {}).values()
        jobs |= {run.job: None for run in runs if not lacking.isdisjoint(run.attempt.quantities)}
        has_foreign |= not lacking.isdisjoint(agent.foreign)
    holders = ["its own tasks"] if job in jobs else []
    if others := [other for other in jobs if other is not job]:
        holders.append(_named(requester, others))
    if has_foreign:
        holders.append("other frameworks")
    return f"the room is taken by {' and by '.join(holders)}" if holders else "it is about to start"


def _what_would_fit(queue: QueueState, job_class: SchedulingClass) -> str:
    """Return a sentence on the largest part of the job that would start now."""
    shape, role = job_class.key.shape, job_class.role
    free = [
        agent.free(role)
        for agent in queue.inventory.agents.values()
        if agent.is_open
        and agent.suits(shape, role)
        and agent.id not in job_class.key.excluded_agents
    ]
    if ready := sum(quantities.covers(each, shape.quantities) for each in free):
        return f"With --nodes {ready} it would fit now." if ready < shape.width else ""
    parts = [quantities.common(shape.quantities, each) for each in free]
    if not (usable := [part for part in parts if "cpus" in part and "mem" in part]):
        return "Nothing smaller would fit now."

    def size(part: Quantities) -> list[int]:
        return [part.get(name, 0) for name in ("gpus", *dict(shape.scalars), "cpus", "mem")]

    return f"A task with {describe(max(usable, key=size))} would fit now."


def _named(requester: Requester, jobs: Sequence[Job]) -> str:
    """Return a phrase that names a few of the jobs, and counts the rest."""
    names = [_name(requester, job) for job in jobs[:_MOST_NAMED]]
    if len(jobs) > _MOST_NAMED:
        names.append(f"{len(jobs) - _MOST_NAMED:,} more")
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]


def _name(requester: Requester, job: Job) -> str:
    if (owner := job.spec.user) in requester.hidden:
        return "another user's job"
    return f"job {job.id} ({job.spec.name}{'' if owner == requester.user else f', of {owner}'})"
