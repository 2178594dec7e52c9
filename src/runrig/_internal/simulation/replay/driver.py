"""Drives the master's allocator and preemptor through a trace, on a clock that skips quiet time."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from runrig._internal.base.deadlines import Deadlines
from runrig._internal.resources import Quantities, Resources, quantities
from runrig._internal.scheduling.model import AgentLedger, Offer, Preferences, ResourceRequest
from runrig._internal.scheduling.preemption.preemptor import Preemptor
from runrig._internal.scheduling.preemption.workload import Work, WorkPart
from runrig._internal.scheduling.roles import NO_QUOTA
from runrig._internal.simulation.replay.report import Interval, JobRecord, ReplayResult
from runrig._internal.simulation.replay.scenario import Scenario
from runrig._internal.simulation.shapes import need_of, obstacle, resources_of
from runrig._internal.simulation.traces import SkipReason, TraceJob
from runrig._internal.simulation.user_queue import UserQueue

Progress = Callable[[int, int], None]  # How many jobs have finished, and of how many.

_PREFERENCES = Preferences(gpus=True, demand_driven=True)


@dataclass(eq=False, slots=True)
class _Attempt:
    history: JobRecord
    started_at: float
    holds: dict[AgentLedger, Resources] = field(default_factory=dict)
    parts: list[WorkPart] = field(default_factory=list)


def replay(jobs: Iterable[TraceJob], scenario: Scenario, progress: Progress) -> ReplayResult:
    return _Replay(scenario).run(jobs, progress)


class _Replay:
    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._allocator = scenario.new_allocator()
        self._preemptor = Preemptor(self._allocator, scenario.preemption)
        self._outcome = ReplayResult(scenario.total("cpus") / 1000)
        self._now = 0.0
        self._queues: dict[tuple[str, str], UserQueue] = {}
        self._to_restate: Deadlines[UserQueue] = Deadlines()
        self._ends: Deadlines[_Attempt] = Deadlines()
        self._attempts: dict[Work, _Attempt] = {}
        self._unfinished: defaultdict[str, Quantities] = defaultdict(dict)  # By role.

    def run(self, jobs: Iterable[TraceJob], progress: Progress) -> ReplayResult:
        arrivals = self._arrivals(jobs)
        total, finished = len(arrivals), self._outcome.finished
        while len(finished) < total:
            when = min(arrivals[0].submitted if arrivals else math.inf, self._next_deadline())
            if when == math.inf:
                self._outcome.skipped[SkipReason.NEVER_STARTED] = total - len(finished)
                break
            self._now = max(self._now, when)
            for attempt in self._ends.pop_due(self._now):
                self._finish(attempt)
            while arrivals and arrivals[0].submitted <= self._now:
                self._submit(arrivals.popleft())
            self._tick()
            progress(len(finished), total)
        return self._outcome

    def _arrivals(self, jobs: Iterable[TraceJob]) -> deque[JobRecord]:
        """Those that could ever run, in order. The first comes at time 0."""
        possible = []
        for job in jobs:
            if reason := obstacle(
                job, self._queue(job).framework_role, self._scenario, self._allocator
            ):
                self._outcome.skipped[reason] += 1
            else:
                possible.append(job)
        possible.sort(key=lambda job: job.submit_time)
        return deque(
            JobRecord(job, (job.submit_time - possible[0].submit_time) / self._scenario.load)
            for job in possible
        )

    def _queue(self, job: TraceJob) -> UserQueue:
        if (queue := self._queues.get((job.user, job.role))) is None:
            allocator = self._allocator
            roles = [*allocator.subscribed(job.user), job.role]
            allocator.set_roles(job.user, dict.fromkeys(roles, _PREFERENCES))
            self._preemptor.set_aware(job.user, True)
            framework_role = allocator.subscribed(job.user)[job.role]
            queue = UserQueue(allocator, framework_role, self._scenario.honours_guarantees)
            self._queues[job.user, job.role] = queue
            queue.state_demand(self._now)  # Or it would be taken to want its whole guarantee.
            allocator.unsuppress(framework_role)
        return queue

    def _next_deadline(self) -> float:
        return min(self._next_allocation(), self._preemptor.next_deadline())

    def _next_allocation(self) -> float:
        return min(
            self._ends.earliest(), self._to_restate.earliest(), self._allocator.next_deadline()
        )

    def _tick(self) -> None:
        """A round waits until all else that happens at this moment has happened."""
        now = self._now
        for queue in list(self._to_restate.pop_due(now)):
            if (again_at := queue.state_demand(now)) < math.inf:
                self._to_restate.set(queue, again_at)
        self._accept(self._allocator.decide(now).made)
        if self._preemptor.next_deadline() <= now < self._next_allocation():
            for work in self._preemptor.run_round(now).due:
                self._preempt(self._attempts[work])

    def _submit(self, history: JobRecord) -> None:
        job = history.job
        unfinished = self._unfinished[job.role]
        quantities.add(unfinished, resources_of(job, job.processors).scalars)
        quota = self._scenario.quotas.get(job.role, NO_QUOTA)
        history.guaranteed = _is_covered(job, unfinished, quota.guarantees)
        self._enqueue(history)

    def _enqueue(self, history: JobRecord) -> None:
        queue = self._queue(history.job)
        queue.add(history)
        self._to_restate.set(queue, self._now)

    def _accept(self, offers: list[Offer]) -> None:
        gangs: dict[ResourceRequest, list[Offer]] = {}
        for offer in offers:
            self._allocator.withdraw(offer)
            for request in offer.units:
                gangs.setdefault(request, []).append(offer)
        # A launch lowers the first request that its offer serves, so go in the order of listing.
        for framework_role in dict.fromkeys(offer.framework_role for offer in offers):
            queue = self._queues[framework_role.framework_id, framework_role.role.name]
            for request in [each for each in framework_role.demand.requests if each in gangs]:
                self._start(queue.take(request), request, gangs[request])
            self._to_restate.set(queue, self._now)

    def _start(self, history: JobRecord, request: ResourceRequest, offers: list[Offer]) -> None:
        job, framework_role, now = history.job, request.framework_role, self._now
        attempt = _Attempt(history, now)
        for offer in offers:
            agent, tasks = offer.agent, offer.units[request]
            attempt.holds[agent] = held = resources_of(job, tasks)
            self._allocator.allocate(framework_role.framework_id, job.role, agent, held)
            self._allocator.launched(
                framework_role, agent, need_of(job).resources, [offer], now, tasks
            )
        if self._preemptor.tracks_work:
            # A gang is one victim, so one entry can stand for all of its tasks on an agent.
            add, name = self._preemptor.workload.add_task, str(job.line)
            attempt.parts = [
                add(framework_role, name, agent, held, now, priority=job.priority, gang_id=name)
                for agent, held in attempt.holds.items()
            ]
            self._attempts[attempt.parts[0].work] = attempt
        self._ends.set(attempt, now + job.run_time)

    def _finish(self, attempt: _Attempt) -> None:
        self._stop(attempt)
        job = attempt.history.job
        quantities.subtract(self._unfinished[job.role], resources_of(job, job.processors).scalars)
        self._outcome.finished.append(attempt.history)

    def _preempt(self, attempt: _Attempt) -> None:
        self._ends.cancel(attempt)
        self._stop(attempt)
        self._enqueue(attempt.history)

    def _stop(self, attempt: _Attempt) -> None:
        job = attempt.history.job
        attempt.history.runs.append(Interval(attempt.started_at, self._now))
        if attempt.parts:
            del self._attempts[attempt.parts[0].work]
        for part in attempt.parts:
            self._preemptor.workload.remove(part)
        for agent, held in attempt.holds.items():
            self._allocator.release(job.user, job.role, agent, held)


def _is_covered(job: TraceJob, unfinished: Quantities, guarantees: Quantities) -> bool:
    """It uses something that the guarantee names, and all of its role's work fits in that."""
    return not guarantees.keys().isdisjoint(resources_of(job, 1).scalars) and all(
        unfinished.get(name, 0) <= amount for name, amount in guarantees.items()
    )
