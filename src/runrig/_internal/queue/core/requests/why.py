"""What a job waits for, in a few plain sentences.

The queue's own reasons come first: a dependency, a back-off, an image. Otherwise the job is waiting
for room or for quota, and only the master can say which. `question` gives the request for it to
EXPLAIN, and `answer` puts its reasons into words, with `why_quota.py` and `holders.py`.

Anyone who sees a job's outline may ask. So a cause, an image, a volume or an attribute is named
only to one who `sees_details`.
"""

import math
from collections.abc import Sequence
from itertools import islice

from runrig._internal.base.units import coarse_duration_text, short_duration_text
from runrig._internal.jobs.constants import UNFINISHED
from runrig._internal.queue.core.execution import image_digests
from runrig._internal.queue.core.model.amounts import counted, describe, describe_one
from runrig._internal.queue.core.model.inventory import Agent
from runrig._internal.queue.core.model.job import Job
from runrig._internal.queue.core.model.pending import SchedulingClass
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.queue.core.requests import (
    dependency_texts,
    estimates,
    holders,
    views,
    why_quota,
)
from runrig._internal.queue.core.requests.lookup import Requester, Target
from runrig._internal.queue.core.requests.why_quota import Reason
from runrig._internal.queue.core.scheduling import backfill, demand, feasibility, gpu_margin
from runrig._internal.resources import Quantities, quantities
from runrig.wire import mesos
from runrig.wire.master import ReasonType

_MOST_RIVALS_CHECKED = 10  # Each check may look at every agent.
_ABOUT_TO_START = "it is about to start"
_THE_REST = "and the rest is within other roles' guarantees"
_LENDING_IS_OFF = "lending is off (see the master's --preemption)"
_CAUSES: dict[ReasonType | None, str] = {
    "HELD_FOR_GUARANTEE": "what is free is held for the guarantee of {roles}",
    "EARMARKED": "the free room is being kept for {roles}",
    "OFFERED": "the room is in an offer to a framework in {roles}",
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
    queue: QueueState, requester: Requester, target: Target, reasons: Sequence[Reason]
) -> str:
    """Return the sentences, given the master's reasons for `question`'s request."""
    job, index = target
    in_full = requester.sees_details(job.spec.user)
    if index is None:
        subject, state, cause = f"Job {job.id}", job.state, views.job_view(queue, job).cause
    else:
        task = views.task_view(queue, job, index)
        subject, state, cause = f"Task {job.id}.{index}", task.state, task.cause
    if state not in UNFINISHED:
        verb = "has" if state in ("succeeded", "failed") else "was"
        has_cause = in_full and state in ("failed", "skipped")
        return f"{subject} {verb} {state}{f': {cause}' if has_cause else ''}."
    waiting = len(job.indexes["waiting"])
    if state == "running" and (index is not None or not waiting):
        if in_full and _waits_for_inputs(target):
            return f"{subject} has its room, and waits for $RUNRIG_IN to be copied there."
        return f"{subject} is running, and waits for nothing."
    if state == "running":
        running = counted(len(job.indexes["running"]), "task")
        subject = f"{subject} has {running} running; the next of its other {waiting:,}"
    reason = _own_reason(queue, requester, target) or _lack_of_room(queue, requester, job, reasons)
    if estimate := estimates.sentence(queue, target):
        reason += f" {estimate}"
    if in_full and (streaks := list(queue.exclusions.excluded_for(job).values())):
        hosts = streaks[0].host + (f" and {len(streaks) - 1} more" if streaks[1:] else "")
        return f"{subject} {reason} It is kept off {hosts}, where it fails: {streaks[0].cause}."
    return f"{subject} {reason}"


def _waits_for_inputs(target: Target) -> bool:
    """Return whether it has inputs, and none of its running tasks has begun its command."""
    job, index = target
    running = job.indexes["running"] if index is None else [index]
    has_begun = (job.tasks[each].attempts[-1].started_at is not None for each in running)
    return job.spec.has_inputs and not any(has_begun)


def _own_reason(queue: QueueState, requester: Requester, target: Target) -> str | None:
    """Return a reason that the master knows nothing of, if there is one."""
    job = target.job
    in_full = requester.sees_details(job.spec.user)
    if hold := job.hold if target.task is None else job.hold_on(target.task):
        suffix = "" if target.task is None or job.progress.hold else f".{target.task}"
        command = f"`runrig release {job.id}{suffix}`"
        if hold == "operator":
            return f"is held by an operator, until one of them runs {command}."
        return f"is held by its owner, until {command}."
    if job.is_early and job.spec.begin_at:
        return f"waits for its --begin, in {short_duration_text(job.spec.begin_at - queue.now)}."
    if job.barred:
        return f"cannot start: {job.barred}. It waits in case that changes."
    if reason := dependency_texts.waiting_reason(queue, requester, target):
        return reason
    if found := feasibility.obstacle(queue.inventory, job.spec):
        return f"cannot fit{f': {found.cause}' if in_full else ''}. It waits in case that changes."
    feasible = queue.inventory.feasible(job.spec.shape, job.spec.role)
    if (sick := [agent for agent in feasible if agent.problem]) and (
        sum(agent.is_open for agent in feasible) < job.spec.shape.width
    ):
        return f"waits because the agent on {sick[0].host} takes no job: {sick[0].problem}."
    if lacks_digest := image_digests.waiting_reason(queue, job):
        return lacks_digest if in_full else "waits for an agent to look up its image."
    if job.backing_off and not job.startable:
        task = job.tasks[min(job.backing_off)]
        last = task.attempts[-1]
        pause = coarse_duration_text((task.backoff_until or 0) - queue.now)
        cause = f": {last.cause or 'it exited'}" if in_full else ""
        return f"restarts in {pause}, after attempt {last.number}{cause}."
    if job.spec.parallel and not job.startable:
        return f"waits for one of them to end, because of --parallel {job.spec.parallel}."
    if queue.journal.failure:
        return f"waits because the queue cannot write its records: {queue.journal.failure}."
    if queue.subscription.refusal:
        return f"waits because the master refuses the queue: {queue.subscription.refusal}."
    return None


def _lack_of_room(
    queue: QueueState, requester: Requester, job: Job, reasons: Sequence[Reason]
) -> str:
    """Return what keeps a job that is ready to start from the room that it needs."""
    shape, job_class = job.spec.shape, queue.pending.class_of(job)
    if job_class is None:
        return "is being queued."
    need = _need(job, in_full=requester.sees_details(job.spec.user))
    bound = why_quota.first_bound(reasons)
    others = [reason for reason in reasons if reason.type not in why_quota.BOUNDS]
    main = _main_reason(others)
    if bound and (why_quota.binds_everywhere(bound) or not main):
        # Neither the order nor free room says anything of when it would start.
        return f"waits for {need}: {why_quota.bound(queue, requester, job, bound)}."
    if shape.ports and not job_class.ports:
        return f"waits for {counted(shape.ports, 'free port')}."
    classes = queue.pending.in_order(job_class.role, queue.inventory)
    earlier = classes[: classes.index(job_class)]
    if reservation := _reservation_in_the_way(queue, job_class, earlier):
        first, within = holders.name_of(requester, reservation.job_class.jobs[0]), ""
        if reservation.until < math.inf:
            within = f" of at most {coarse_duration_text(reservation.until - queue.now)}"
        advice = f" With a --time{within} it could start now." if reservation.lends_by_time else ""
        return f"waits because the free room is held for {first}, which is ahead of it.{advice}"
    ahead = [each for other in _rivals(queue, job, earlier) for each in other.jobs]
    ahead += job_class.jobs[: job_class.jobs.index(job)]
    behind = f", behind {holders.names(requester, ahead)}" if ahead else ""
    is_claimed = any(r.type == "EARMARKED" and job_class.role in r.roles for r in reasons)
    # With a claim, it waits for the victims, whatever keeps it off most other agents.
    cause = _cause(queue, requester, job, job_class, None if is_claimed else main)
    if bound:
        limit = why_quota.bound(queue, requester, job, bound)
        return f"waits for {need}{behind}: {limit}. On other agents, {cause}."
    text = f"waits for {need}{behind}: {cause}."
    if is_claimed:
        return f"{text} Room is being kept for its role, as tasks end or are preempted."
    if main and main.type == "HELD_FOR_GUARANTEE":  # Then what is free is not for it.
        return text
    return f"{text} {_what_would_fit(queue, job_class)}".strip()


def _need(job: Job, *, in_full: bool) -> str:
    """Return a phrase for what one task of the job needs."""
    shape = job.spec.shape
    need = describe(shape.quantities)
    kind = [" or ".join(shape.gpu_models)] if shape.gpu_models else []
    kind += [f"with {describe_one('mem', 1000 * shape.gpu_mem)} each"] if shape.gpu_mem else []
    if kind:
        need += f" ({' '.join(kind)})"
    if shape.nodes > 1:
        need += f" on each of {shape.nodes} agents"
    volumes = (f"volume {each.name!r}" if in_full else "a volume" for each in shape.volumes)
    return ", and ".join([need, *volumes])


def _rivals(queue: QueueState, job: Job, earlier: list[SchedulingClass]) -> list[SchedulingClass]:
    """Return the earlier classes, but for those that are held back or go to other agents."""
    agents = {agent.id for agent in holders.open_agents(queue, job)}

    def competes(other: SchedulingClass) -> bool:
        first = other.jobs[0]
        return not feasibility.obstacle(queue.inventory, first.spec) and any(
            agent.id in agents for agent in holders.open_agents(queue, first)
        )

    if limits := queue.limits:
        earlier = [c for c in earlier if not (limits.is_stopped(c) or limits.passed_by(c))]
    return [*filter(competes, earlier[:_MOST_RIVALS_CHECKED]), *earlier[_MOST_RIVALS_CHECKED:]]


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
        and _has_room(queue, job_class, agent)
    ]
    if len(roomy) < shape.width:
        return None
    for other in earlier[: backfill.MOST_RESERVATIONS]:
        reservation = backfill.reserve(queue, other)
        if reservation and not all(reservation.allows(job_class, a.id, queue.now) for a in roomy):
            return reservation
    return None


def _main_reason(reasons: Sequence[Reason]) -> Reason | None:
    """Return the reason on most of the suitable agents.

    Room that stands idle for a guarantee counts wherever it is, and being away only if all are.
    """
    telling = [reason for reason in reasons if reason.type not in ("CONSTRAINTS", "TOO_BIG")]
    ranks: dict[ReasonType | None, int] = {"HELD_FOR_GUARANTEE": -1, "AGENT_UNAVAILABLE": 1}
    return min(telling, key=lambda reason: ranks.get(reason.type, 0), default=None)


def _cause(
    queue: QueueState,
    requester: Requester,
    job: Job,
    job_class: SchedulingClass,
    reason: Reason | None,
) -> str:
    """Return a phrase that says who has the job's room, given the master's main reason."""
    if reason is None or reason.roles == (job_class.role,):
        return _taken(queue, requester, job, job_class)
    names = (f"role {role!r}" for role in reason.roles if role != job_class.role)
    roles = " and ".join(islice(names, holders.MOST_NAMED)) or "another role"
    if reason.type == "TAKEN_BY_COVERED_TASKS":
        return _taken_within_guarantees(queue, requester, job, reason, roles)
    if reason.type not in _CAUSES:
        taken = _taken(queue, requester, job, job_class)
        if not reason.roles:
            return taken
        turn = f"it is the turn of {roles}"
        return turn if taken == _ABOUT_TO_START else f"{taken}, and {turn}"
    cause = _CAUSES[reason.type].format(roles=roles)
    if reason.lending_is_off:
        cause += f", since {_LENDING_IS_OFF}"
    if reason.type != "HELD_FOR_GUARANTEE":
        return cause
    used = why_quota.used_guarantee(queue, requester, job)
    taken = used or _taken(queue, requester, job, job_class)
    return cause if taken == _ABOUT_TO_START else f"{taken}, and {cause}"


def _taken(queue: QueueState, requester: Requester, job: Job, job_class: SchedulingClass) -> str:
    """Return a phrase that names who has what the job lacks, on the agents that could hold it."""
    shape, role = job.spec.shape, job.spec.role
    roomy = [agent for agent in holders.open_agents(queue, job) if agent.has_room_for(shape, role)]
    parts = []
    if held := holders.of_room(queue, job):
        others = {each.spec.role for each in held.jobs} - {role}
        used = others and why_quota.used_guarantee(queue, requester, job)
        if used and not held.framework_users and why_quota.are_within_guarantees(queue, others):
            return f"{used}, {_THE_REST}"
        parts.append(f"the room is taken by {held.phrase(requester, job)}")
    if kept := [agent for agent in roomy if not _has_room(queue, job_class, agent)]:
        hosts = kept[0].host + (f" and {len(kept) - 1} more" if kept[1:] else "")
        parts.append(f"what is free on {hosts} is kept for free GPUs, at one CPU and 1G each")
    return ", and ".join(parts) or _ABOUT_TO_START


def _taken_within_guarantees(
    queue: QueueState, requester: Requester, job: Job, reason: Reason, roles: str
) -> str:
    """Return who is in the way when guarantees cover the tasks that have the room.

    Those of other roles need never give way, so the role's own jobs are named if it has any there.
    """
    if used := why_quota.used_guarantee(queue, requester, job):
        return f"{used}, {_THE_REST}"
    held = holders.of_room(queue, job)
    if own := held.in_roles([job.spec.role]):
        return f"the room is taken by {own.phrase(requester, job)}, {_THE_REST}"
    if covered := held.in_roles(reason.roles):
        takers = covered.phrase(requester, job)
        return f"the room is taken by {takers}, within the guarantee of {roles}"
    return f"the room is taken by tasks within the guarantee of {roles}"


def _has_room(queue: QueueState, job_class: SchedulingClass, agent: Agent) -> bool:
    """Return whether a task of the class fits in what it may take of the agent's free room."""
    room = gpu_margin.open_to(queue, job_class, agent.free(job_class.role))
    return quantities.covers(room, job_class.key.shape.quantities)


def _what_would_fit(queue: QueueState, job_class: SchedulingClass) -> str:
    """Return a sentence on the largest part of the job that would start now."""
    shape, role = job_class.key.shape, job_class.role
    free = [
        gpu_margin.open_to(queue, job_class, agent.free(role))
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
