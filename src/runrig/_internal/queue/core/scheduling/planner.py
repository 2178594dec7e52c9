"""Estimating when jobs will start, by running the scheduler ahead on a copy of the queue.

The copy's clock moves from one time limit or `begin` to the next, and each task is taken to use its
whole limit and succeed. At each of those times a pass starts what it can, by the very order, limit
checks and backfill reservations that fill offers. A task without a limit never ends, so what waits
for it gets no estimate.

A plan is made only when somebody asks, and stops after a bounded amount of work. Jobs are copied
as it reaches them.
"""

import copy
import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial

from msgspec.structs import replace

from runrig._internal.queue.core.execution import dependencies
from runrig._internal.queue.core.model.index_set import IndexSet
from runrig._internal.queue.core.model.inventory import Agent
from runrig._internal.queue.core.model.job import Job, Run, held_by
from runrig._internal.queue.core.model.pending import PendingJobs, SchedulingClass
from runrig._internal.queue.core.model.plan import Plan
from runrig._internal.queue.core.model.records import Attempt, Reference
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.queue.core.scheduling import backfill, gpu_margin
from runrig._internal.queue.core.scheduling.limit_checks import LimitChecks
from runrig._internal.queue.core.scheduling.role_accounts import RoleAccounts
from runrig._internal.resources import Quantities, quantities

# A step is about one look at an agent or a class.
_MOST_STEPS = 40_000
_STEPS_PER_TASK = 10  # To start one, or to copy a job.
_MOST_CLASSES = 200  # Of each role, from the first in line.
_CHEAP_STEPS = 5_000  # A plan that took more is kept for a while, whatever changes.
_SECONDS_PER_STEP = 5e-5
_UNCHANGED_SECONDS = 1.0
_OFFER_SECONDS = 5.0  # Room that is free has been offered by then.


def estimates(queue: QueueState) -> dict[Reference, float]:
    """Return when each job's next task will start, and each task, where time limits tell."""
    inventory = queue.inventory
    state = (queue.pending.version, queue.changes, inventory.version, inventory.roles)
    if plan := queue.plan:
        age = queue.now - plan.made_at
        is_current = plan.made_from == state and age < _UNCHANGED_SECONDS
        if is_current or (plan.steps > _CHEAP_STEPS and age < plan.steps * _SECONDS_PER_STEP):
            return plan.starts
    planner = _Planner(queue)
    planner.run()
    copying = len(queue.runs) + len(inventory.agents) + len(queue.unfinished) // 10
    queue.plan = Plan(planner.starts, queue.now, state, planner.steps + copying)
    return planner.starts


class _Planner:
    """One run ahead. It changes only its copy, which shares with the queue all that it reads."""

    def __init__(self, real: QueueState) -> None:
        self.starts: dict[Reference, float] = {}
        self.steps = 0
        self._real, self._queue = real, copy.copy(real)
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._serial = itertools.count()
        self._jobs: dict[int, Job] = {}  # The copies.
        self._behind: dict[Job, Iterator[Job]] = {}  # The rest of the real class of each of some.
        self._is_now = True  # No time limit has ended anything yet.
        self._claimants: set[SchedulingClass] = set()
        self._begun: set[Job] = set()  # Those whose next task has been started.
        self._held: dict[str, Quantities] = {}  # By agent, also by other frameworks.
        self._roomy: dict[str, Agent] = {}  # The open agents that have some CPU free.
        self._roles = RoleAccounts(real.inventory)

    def run(self) -> None:
        self._foresee_events()
        if not self._events:
            return
        self._copy_the_cluster()
        self._copy_the_line()
        self._start_what_fits()
        self._note_claimants()
        self._is_now = False
        while self._events and self.steps < _MOST_STEPS:
            self._queue.now = max(self._queue.now, self._events[0][0])
            heapq.heappop(self._events)[2]()
            if not self._events or self._events[0][0] > self._queue.now:
                self._start_what_fits()

    # Making the copy

    def _foresee_events(self) -> None:
        for run in self._real.runs.values():
            self._foresee_end(run)
        for job in self._real.unfinished.values():
            if job.is_early and job.spec.begin_at:
                self._at(job.spec.begin_at, partial(self._begin, job))
            for index in job.backing_off:
                self._at(job.tasks[index].backoff_until or 0, partial(self._resume, job, index))

    def _foresee_end(self, run: Run) -> None:
        if run.due_at < math.inf and not run.job.spec.service:
            self._at(run.due_at, partial(self._end, run))

    def _at(self, time: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time, next(self._serial), event))

    def _copy_the_cluster(self) -> None:
        real, queue = self._real, self._queue
        queue.runs = dict(real.runs)
        queue.runs_on = {agent_id: dict(runs) for agent_id, runs in real.runs_on.items()}
        queue.limits = real.limits.copy()
        queue.pending = PendingJobs(real.jobs)
        queue.pending.copy_shares(real.pending)
        for (role, _), share in real.pending.shares.items():
            self._roles.add(role, share.held)
        for agent in sorted(real.inventory.agents.values(), key=_has_gpus):
            if agent.is_open:
                runs = real.runs_on.get(agent.id, {}).values()
                self._held[agent.id] = quantities.total(held_by(runs), agent.foreign)
                self._note_room(agent)

    def _copy_the_line(self) -> None:
        """Copy the first job of each class. Each of the others follows once the one before goes."""
        real = self._real
        for role in real.pending.by_role:
            for original in real.pending.in_order(role, real.inventory)[:_MOST_CLASSES]:
                job = self._enter_next(iter(original.jobs))
                if job and (job_class := self._queue.pending.class_of(job)):
                    job_class.copy_history(original)

    def _enter_next(self, originals: Iterator[Job]) -> Job | None:
        """Put in line the next job of a real class that still has a task to start."""
        for original in originals:
            if (job := self._copy_of(original)).startable:
                self._behind[job] = originals
                self._update(job)
                return job
        return None

    def _copy_of(self, original: Job) -> Job:
        if (job := self._jobs.get(original.id)) is None:
            self.steps += _STEPS_PER_TASK
            job = self._jobs[original.id] = copy.copy(original)
            job.indexes = {state: IndexSet(each.edges) for state, each in job.indexes.items()}
            job.tasks, job.backing_off = {}, set(job.backing_off)
            if job.ready_to_follow is not None:
                job.ready_to_follow = IndexSet(job.ready_to_follow.edges)
            digest = job.progress.image_digest or ""  # Looking it up takes no time to speak of.
            awaits = list(job.progress.awaits)
            job.progress = replace(job.progress, awaits=awaits, image_digest=digest)
        return job

    def _update(self, job: Job) -> None:
        self._queue.pending.update(job, self._queue.now)

    def _note_room(self, agent: Agent) -> None:
        if self._held[agent.id].get("cpus", 0) < agent.total.scalars.get("cpus", 0):
            self._roomy[agent.id] = agent
        else:
            self._roomy.pop(agent.id, None)

    def _note_claimants(self) -> None:
        """Give no estimate to jobs for which the master may preempt, since that comes sooner."""
        for role, classes in self._queue.pending.by_role.items():
            claiming = (c for c in classes.values() if self._roles.may_claim(role, _need_of(c)))
            self._claimants.update(claiming)

    # Events

    def _begin(self, original: Job) -> None:
        job = self._copy_of(original)
        job.is_early = False
        self._update(job)

    def _resume(self, original: Job, index: int) -> None:
        job = self._copy_of(original)
        job.backing_off.discard(index)
        self._update(job)

    def _end(self, run: Run) -> None:
        self.steps += 1
        self._count(run, -1)
        dependents = self._real.dependents
        if not (
            run.job.id in self._jobs
            or run.job.indexes["waiting"]
            or run.job.id in dependents.by_job
        ):
            return
        job = self._copy_of(run.job)
        job.move(run.rank, "running", "succeeded")
        self._update(job)
        self._meet((job.id, run.rank), has_succeeded=True)
        if job.ended:
            self._meet(job.id, has_succeeded=job.state == "succeeded")
        for follower in map(self._copy_of, self._within_budget(dependents.followers(job.id))):
            if self._may_follow(follower, run.rank) and follower.ready_to_follow is not None:
                follower.ready_to_follow.add(run.rank, run.rank + 1)
                self._update(follower)

    def _meet(self, reference: Reference, *, has_succeeded: bool) -> None:
        """Let go the jobs that await a job or a task which has ended."""
        met = ("end", "succeed") if has_succeeded else ("end",)
        for original in self._within_budget(self._real.dependents.awaiting(reference)):
            if dependencies.need_of(original.spec, reference) in met:
                job = self._copy_of(original)
                job.progress.awaits.remove(reference)
                self._update(job)

    def _may_follow(self, follower: Job, index: int) -> bool:
        if index not in follower.indexes["waiting"]:
            return False
        # What it follows may still be in the history, until its submission is stored.
        followed = map(self._real.jobs.get, follower.spec.after_each)
        return all(job and index in self._copy_of(job).indexes["succeeded"] for job in followed)

    def _within_budget(self, jobs: list[Job]) -> Iterator[Job]:
        return itertools.takewhile(lambda _: self.steps < _MOST_STEPS, jobs)

    def _count(self, run: Run, sign: int) -> None:
        """Enter an attempt in the tables of what is running, or take it out."""
        queue, attempt, amounts = self._queue, run.attempt, run.attempt.quantities
        on_agent = queue.runs_on.setdefault(attempt.agent_id, {})
        if sign > 0:
            queue.runs[run.task_id] = on_agent[run.task_id] = run
            queue.limits.add(run)
        else:
            del queue.runs[run.task_id], on_agent[run.task_id]
            queue.limits.remove(run)
        change = quantities.add if sign > 0 else quantities.subtract
        share = queue.pending.shares[attempt.role, run.job.spec.user]
        share.accrue(queue.now, queue.inventory.usage_half_life)
        change(share.held, amounts)
        (self._roles.add if sign > 0 else self._roles.subtract)(attempt.role, amounts)
        if attempt.agent_id in self._held:
            change(self._held[attempt.agent_id], amounts)
            self._note_room(queue.inventory.agents[attempt.agent_id])

    # One pass

    def _start_what_fits(self) -> None:
        passes: dict[str, _Pass] = {}
        self._accrue_shares()
        while self._roomy and self.steps < _MOST_STEPS:
            kept: set[str] = set()  # As the master's earmark does, for a role that is ahead.
            roles = sorted(self._queue.pending.by_role, key=self._roles.rank)
            self.steps += len(roles)
            for role in roles:
                if role not in passes:
                    passes[role] = _Pass(self._queue)
                if self._start_next(role, passes[role], kept):
                    break
                if role != roles[-1] and not kept:
                    kept.update(*(each.spare for each in passes[role].reservations.all()[:1]))
            else:
                break
        agents = len(self._queue.inventory.agents)  # To reserve is to look at them all.
        self.steps += agents * sum(len(each.reservations.tried) for each in passes.values())

    def _accrue_shares(self) -> None:
        """Charge the users who wait for what they have held, since that decides their turns."""
        queue = self._queue
        for role, classes in queue.pending.by_role.items() if self._roomy else ():
            for user in {key.user for key in classes}:
                queue.pending.shares[role, user].accrue(queue.now, queue.inventory.usage_half_life)

    def _start_next(self, role: str, current: "_Pass", kept: set[str]) -> bool:
        """Start the role's first task or gang that can. Return whether there was one."""
        classes = self._queue.pending.in_order(role, self._queue.inventory)
        self.steps += len(classes)
        for job_class in classes:
            if job_class in current.passed or self.steps >= _MOST_STEPS:
                continue
            if not (agents := self._agents_for(job_class, current, kept)):
                current.note_passed(job_class)
            elif self._is_now and self._is_overdue(job_class):
                self._drop(job_class)
            else:
                self._start(job_class, agents, current)
                return True
        return False

    def _agents_for(
        self, job_class: SchedulingClass, current: "_Pass", kept: set[str]
    ) -> list[Agent]:
        """Return an agent for each task that must start together, or none."""
        key, role, limits = job_class.key, job_class.role, current.limits
        if not self._roles.allows(role, _need_of(job_class)):
            return []
        agents: list[Agent] = []
        taken: Quantities = {}  # Under limits, by the tasks on `agents`.
        for agent in self._roomy.values():
            self.steps += 1
            free = quantities.excess(agent.capacity(role), self._held[agent.id])
            room = gpu_margin.open_to(self._queue, job_class, free)
            if (
                quantities.covers(room, key.shape.quantities)
                and not (agent.id in key.excluded_agents or agent.id in kept)
                and agent.could_hold(key.shape, role)
                and not (limits and not limits.allows(job_class, agent.id, taken, False))
                and current.reservations.allow(job_class, agent.id)
            ):
                agents.append(agent)
                if len(agents) == key.shape.width:
                    return agents
                if limits:
                    quantities.add(taken, limits.amounts_on(job_class, agent.id))
        return []

    def _is_overdue(self, job_class: SchedulingClass) -> bool:
        """Return whether a class that fits now would have started, but for some unknown cause."""
        since = max(job_class.waiting_since, self._real.subscription.quiet_since)
        return self._queue.now > since + _OFFER_SECONDS

    def _drop(self, job_class: SchedulingClass) -> None:
        for job in list(job_class.jobs):
            job.barred = "it does not start, though it fits"
            self._update(job)

    def _start(self, job_class: SchedulingClass, agents: list[Agent], current: "_Pass") -> None:
        queue, job, key = self._queue, job_class.jobs[0], job_class.key
        is_timed = not (self._is_now or job_class in self._claimants)
        if is_timed and job not in self._begun:
            self.starts[job.id] = queue.now
        self._begun.add(job)
        for index, agent in zip(job.next_group(), agents, strict=True):
            self.steps += _STEPS_PER_TASK
            if is_timed:
                self.starts[job.id, index] = queue.now
            attempt = Attempt(
                0,
                queue.meta.framework_id,
                agent.id,
                agent.host,
                job_class.role,
                key.shape.amounts,
                queue.now,
                key.seconds,
                scalars=key.shape.scalars,
            )
            if current.limits:
                current.limits.note_start(job_class, agent.id)
            current.reservations.lend(job_class, agent.id)
            job.move(index, "waiting", "running")
            self._count(run := Run(job, index, attempt), 1)
            self._foresee_end(run)
        queue.pending.note_start(job_class, queue.now)
        if not job.startable and (originals := self._behind.pop(job, None)):
            self._enter_next(originals)
        self._update(job)


class _Pass:
    """What one pass over a role's classes has found, as in `placement.py`."""

    def __init__(self, queue: QueueState) -> None:
        self.passed: set[SchedulingClass] = set()
        self.reservations = backfill.Reservations(queue)
        self.limits = LimitChecks(queue) if queue.limits else None

    def note_passed(self, job_class: SchedulingClass) -> None:
        self.passed.add(job_class)
        if not (self.limits and self.limits.holds_back(job_class)):
            self.reservations.note_passed(job_class)


def _need_of(job_class: SchedulingClass) -> Quantities:
    shape = job_class.key.shape
    return quantities.times(shape.quantities, shape.width)


def _has_gpus(agent: Agent) -> bool:
    return "gpus" in agent.total.scalars
