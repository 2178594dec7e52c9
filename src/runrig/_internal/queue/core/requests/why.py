"""What a job waits for, in one or two plain sentences."""

import math
from collections.abc import Sequence

from runrig._internal.base.units import coarse_duration_text
from runrig._internal.queue.core.execution import image_digests
from runrig._internal.queue.core.model.amounts import Amounts, counted
from runrig._internal.queue.core.model.job import Job
from runrig._internal.queue.core.model.pending import SchedulingClass
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.queue.core.requests import views
from runrig._internal.queue.core.requests.lookup import Requester, Target
from runrig._internal.queue.core.scheduling import backfill, demand, feasibility
from runrig.wire import mesos
from runrig.wire.master import ReasonType, Response

_Reason = Response.Explain.Reason
_MOST_NAMED = 3
_LENDING_IS_OFF = "lending is off (see the master's --preemption)"
_AT_LIMIT = "is at its limit"
_CAUSES: dict[ReasonType | None, str] = {
    "AT_LIMIT": "{roles} " + _AT_LIMIT,
    "HELD_FOR_GUARANTEE": "what is free is held for the guarantee of {roles}",
    "EARMARKED": "the free room is being kept for {roles}",
    "OFFERED": "the room is in an offer to a framework in {roles}",
    "TAKEN_BY_COVERED_TASKS": "the room is taken by tasks within the guarantee of {roles}",
    "RESERVED_ELSEWHERE": "the room is reserved for {roles}",
    "AGENT_UNAVAILABLE": "the agents that could hold it are drained or disconnected",
}


def question(queue: QueueState, job: Job) -> mesos.Request | None:
    """What to ask the master to EXPLAIN, if its answer could matter."""
    if job.lane and job.spec.role in (queue.connection.roles or ()):
        return demand.request_for(queue, job.lane)
    return None


def answer(queue: QueueState, caller: Requester, target: Target, reasons: Sequence[_Reason]) -> str:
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
    reason = _own_reason(queue, caller, job) or _lack_of_room(queue, caller, job, reasons)
    if streaks := list(queue.exclusions.excluded_for(job).values()):
        hosts = streaks[0].host + (f" and {len(streaks) - 1} more" if streaks[1:] else "")
        return f"{subject} {reason} It is kept off {hosts}, where it fails: {streaks[0].cause}."
    return f"{subject} {reason}"


def _own_reason(queue: QueueState, caller: Requester, job: Job) -> str | None:
    """A reason that the master knows nothing of."""
    if awaited := [queue.jobs[each] for each in job.progress.awaits if each in queue.jobs]:
        verb = "succeed" if awaited[0].id in job.spec.after else "end"
        return f"waits for {_named(caller, awaited)} to {verb}."
    if found := feasibility.obstacle(queue.inventory, job.spec):
        return f"cannot fit: {found[1]}. It waits in case that changes."
    able = queue.inventory.able(job.spec.shape, job.spec.role)
    if (sick := [agent for agent in able if agent.problem]) and (
        sum(agent.open for agent in able) < job.spec.shape.width
    ):
        return f"waits because the agent on {sick[0].host} takes no job: {sick[0].problem}."
    if lacks_digest := image_digests.waiting_reason(queue, job):
        return lacks_digest
    if job.backing_off and not job.lane:
        task = job.tasks[min(job.backing_off)]
        last = task.attempts[-1]
        pause = coarse_duration_text((task.backoff_until or 0) - queue.now)
        return f"restarts in {pause}, after attempt {last.number}: {last.cause or 'it exited'}."
    if job.spec.parallel and not job.lane:
        return f"waits for one of them to end, because of --parallel {job.spec.parallel}."
    if queue.journal.failure:
        return f"waits because the queue cannot write its records: {queue.journal.failure}."
    if queue.connection.refusal:
        return f"waits because the master refuses the queue: {queue.connection.refusal}."
    return None


def _lack_of_room(
    queue: QueueState, caller: Requester, job: Job, reasons: Sequence[_Reason]
) -> str:
    shape, lane = job.spec.shape, job.lane
    if lane is None:
        return "is being queued."
    if shape.ports and not lane.ports:
        return f"waits for {counted(shape.ports, 'free port')}."
    need = f"{shape.amounts} on each of {shape.nodes} agents" if shape.nodes > 1 else shape.amounts
    volumes = "".join(f", and volume {volume.name!r}" for volume in shape.volumes)
    lanes = queue.pending.in_order(lane.role, queue.inventory.capacity)
    earlier = lanes[: lanes.index(lane)]
    if hold := _hold_in_the_way(queue, lane, earlier):
        first = _name(caller, hold.lane.jobs[0])
        text = f"waits because the free room is held for {first}, which is ahead of it."
        within = (
            f" of at most {coarse_duration_text(hold.until - queue.now)}"
            if hold.until < math.inf
            else ""
        )
        return f"{text} With a --time{within} it could start now."
    ahead = [each for other in earlier for each in other.jobs] + lane.jobs[: lane.jobs.index(job)]
    behind = f", behind {_named(caller, ahead)}" if ahead else ""
    cause = _masters_cause(reasons, lane.role)
    text = f"waits for {need}{volumes}{behind}: {cause or _holders(queue, caller, job)}."
    if cause and cause.endswith(_AT_LIMIT):  # Then free room says nothing of what would start.
        return text
    if any(reason.type == "EARMARKED" and lane.role in reason.roles for reason in reasons):
        return f"{text} Room is being kept for its role, as tasks end or are preempted."
    return f"{text} {_what_would_fit(queue, lane)}".strip()


def _hold_in_the_way(
    queue: QueueState, lane: SchedulingClass, earlier: list[SchedulingClass]
) -> backfill.BackfillReservation | None:
    shape = lane.kind.shape
    agents = queue.inventory.able(shape, lane.role) if earlier else []
    agents = [a for a in agents if a.id not in lane.kind.avoided]
    roomy = [a for a in agents if a.open and a.free(lane.role).covers(shape.amounts)]
    for other in earlier[: backfill.MOST_HOLDS] if len(roomy) >= shape.width else ():
        hold = backfill.hold_for(queue, other)
        if hold and not all(hold.allows(lane, agent.id, queue.now) for agent in roomy):
            return hold
    return None


def _masters_cause(reasons: Sequence[_Reason], own_role: str) -> str | None:
    """The reason on most agents. An agent that is away counts only if all suitable ones are."""
    telling = [reason for reason in reasons if reason.type not in ("CONSTRAINTS", "TOO_BIG")]
    for reason in sorted(telling, key=lambda reason: reason.type == "AGENT_UNAVAILABLE")[:1]:
        roles = " and ".join(f"role {role!r}" for role in reason.roles[:_MOST_NAMED])
        if reason.roles == (own_role,) and reason.type != "AT_LIMIT":
            return None  # The queue knows better which of the role's jobs are in the way.
        if reason.type in _CAUSES:
            cause = _CAUSES[reason.type].format(roles=roles or "another role")
            return f"{cause}, since {_LENDING_IS_OFF}" if reason.lending_is_off else cause
        if roles:
            return f"it is the turn of {roles}"
    return None


def _holders(queue: QueueState, caller: Requester, job: Job) -> str:
    agents = queue.inventory.able(job.spec.shape, job.spec.role)
    jobs = {run.job: None for agent in agents for run in queue.runs_on.get(agent.id, {}).values()}
    holders = ["its own tasks"] if job in jobs else []
    if others := [other for other in jobs if other is not job]:
        holders.append(_named(caller, others))
    if any(any(agent.foreign) for agent in agents):
        holders.append("other frameworks")
    return f"the room is taken by {' and by '.join(holders)}" if holders else "it is about to start"


def _what_would_fit(queue: QueueState, lane: SchedulingClass) -> str:
    shape, role = lane.kind.shape, lane.role
    agents = [a for a in queue.inventory.agents.values() if a.open and a.suits(shape, role)]
    free = [agent.free(role) for agent in agents if agent.id not in lane.kind.avoided]
    if ready := sum(amounts.covers(shape.amounts) for amounts in free):
        return f"With --nodes {ready} it would fit now." if ready < shape.width else ""
    usable = [
        Amounts(*map(min, each, shape.amounts)) for each in set(free) if each.cpus and each.mem
    ]
    if not usable:
        return "Nothing smaller would fit now."
    return f"A task with {max(usable, key=lambda a: (a.gpus, a.cpus, a.mem))} would fit now."


def _named(caller: Requester, jobs: Sequence[Job]) -> str:
    names = [_name(caller, job) for job in jobs[:_MOST_NAMED]]
    if len(jobs) > _MOST_NAMED:
        names.append(f"{len(jobs) - _MOST_NAMED:,} more")
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]


def _name(caller: Requester, job: Job) -> str:
    if (owner := job.spec.user) in caller.hidden:
        return "another user's job"
    return f"job {job.id} ({job.spec.name}{'' if owner == caller.user else f', of {owner}'})"
