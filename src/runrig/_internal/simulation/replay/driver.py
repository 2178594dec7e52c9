"""Submitting a trace's jobs to a virtual cluster, and recording what becomes of them.

The clock jumps from one event to the next: an arrival, the end of a job, or a deadline of the
master or the queue. At each, jobs end first, then new ones arrive, and then the cluster settles.
"""

import contextlib
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from runrig._internal.base.deadlines import Deadlines
from runrig._internal.base.errors import Refusal
from runrig._internal.resources import Quantities, quantities
from runrig._internal.scheduling import quota
from runrig._internal.scheduling.roles import NO_QUOTA
from runrig._internal.simulation.replay.cluster import VirtualCluster, VirtualTask
from runrig._internal.simulation.replay.report import Interval, JobRecord, ReplayResult
from runrig._internal.simulation.replay.scenario import (
    JobShape,
    JobShaper,
    Scenario,
    demand_of,
    submission_of,
)
from runrig._internal.simulation.traces import SkipReason, TraceJob

OnProgress = Callable[[int, int], None]  # It takes how many jobs are over, and of how many.

# If nothing runs or arrives for this long, on top of --offer_hold and a budget's period, what waits
# will never start.
_STUCK_SECONDS = 86400.0


@dataclass(eq=False, slots=True)
class _QueuedJob:
    """A job that the queue has taken, until it finishes."""

    record: JobRecord
    shape: JobShape
    tasks: list[VirtualTask] = field(default_factory=list)  # Those of its present attempt.
    started_at: float | None = None  # When the last of those was launched.


def replay(jobs: Iterable[TraceJob], scenario: Scenario, progress: OnProgress) -> ReplayResult:
    """Run the jobs to their ends. Raise a Refusal if the master refuses the roles' settings."""
    with contextlib.closing(_Replay(scenario)) as each:
        return each.run(jobs, progress)


class _Replay:
    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._cluster = VirtualCluster(scenario, self._on_launch, self._on_kill)
        self._result = ReplayResult(scenario.total("cpus") / 1000)
        self._now = 0.0
        self._queued: dict[int, _QueuedJob] = {}  # By the queue's id.
        self._ends: Deadlines[int] = Deadlines()  # Of the jobs that run.
        self._unfinished: defaultdict[str, Quantities] = defaultdict(dict)  # Demand, by role.

    def close(self) -> None:
        self._cluster.close()

    def run(self, jobs: Iterable[TraceJob], progress: OnProgress) -> ReplayResult:
        arrivals = self._arrivals(jobs)
        self._cluster.define(dict.fromkeys(each.record.job.role for each in arrivals))
        total, cluster, give_up_at = len(arrivals), self._cluster, math.inf
        patience = self._scenario.offer_hold + self._scenario.longest_budget_period + _STUCK_SECONDS
        while arrivals or self._queued:
            next_arrival = arrivals[0].record.submitted if arrivals else math.inf
            if (next_event := min(next_arrival, self._ends.earliest())) < math.inf:
                give_up_at = next_event + patience
            if (when := min(next_event, cluster.next_deadline())) > give_up_at:
                self._result.skipped[SkipReason.NEVER_STARTED] = len(self._queued)
                break
            self._now = max(self._now, when)
            cluster.set_time(self._now)
            for job_id in self._ends.pop_due(self._now):
                self._finish(job_id)
            while arrivals and arrivals[0].record.submitted <= self._now:
                self._submit(arrivals.popleft())
            cluster.settle()
            progress(total - len(arrivals) - len(self._queued), total)
        return self._result

    def _arrivals(self, jobs: Iterable[TraceJob]) -> deque[_QueuedJob]:
        """Return the jobs that could ever run, in order of submission. The first comes at 0."""
        shaper, possible = JobShaper(self._scenario), []
        for job in sorted(jobs, key=lambda job: job.submit_time):
            if isinstance(shape := shaper.shape(job), SkipReason):
                self._result.skipped[shape] += 1
            else:
                possible.append((job, shape))
        origin, load = possible[0][0].submit_time if possible else 0, self._scenario.load
        return deque(
            _QueuedJob(JobRecord(job, (job.submit_time - origin) / load, shape.run_time), shape)
            for job, shape in possible
        )

    def _submit(self, queued: _QueuedJob) -> None:
        job, result = queued.record.job, self._result
        try:
            job_id = self._cluster.submit(submission_of(job, queued.shape), job.user)
        except Refusal as refusal:
            result.skipped[SkipReason.REFUSED] += 1
            result.first_refusal = result.first_refusal or f"line {job.line}: {refusal}"
            return
        self._queued[job_id] = queued
        demand, unfinished = demand_of(job), self._unfinished[job.role]
        quantities.add(unfinished, demand)
        guarantees = self._scenario.quotas.get(job.role, NO_QUOTA).guarantees
        queued.record.guaranteed = _is_guaranteed(demand, unfinished, guarantees)

    def _on_launch(self, task: VirtualTask) -> None:
        """Start the job's run once all of its tasks are there."""
        queued = self._queued[task.job_id]
        queued.tasks.append(task)
        if len(queued.tasks) == queued.shape.nodes:
            queued.started_at = self._now
            self._ends.set(task.job_id, self._now + queued.record.run_time)

    def _on_kill(self, task: VirtualTask) -> None:
        """Cut the job's run short. The queue ends the rest of a gang, and starts it again."""
        queued = self._queued[task.job_id]
        queued.tasks.remove(task)
        if queued.started_at is not None:
            self._ends.cancel(task.job_id)
            self._end_run(queued)

    def _finish(self, job_id: int) -> None:
        queued = self._queued.pop(job_id)
        for task in queued.tasks:
            self._cluster.finish(task)
        self._end_run(queued)
        job = queued.record.job
        quantities.subtract(self._unfinished[job.role], demand_of(job))
        self._result.finished.append(queued.record)

    def _end_run(self, queued: _QueuedJob) -> None:
        assert queued.started_at is not None
        queued.record.runs.append(Interval(queued.started_at, self._now))
        queued.started_at = None


def _is_guaranteed(demand: Quantities, unfinished: Quantities, guarantees: Quantities) -> bool:
    """Return whether the job uses a guaranteed resource, and the guarantee holds all the work."""
    uses_guarantee = not guarantees.keys().isdisjoint(demand)
    return uses_guarantee and quota.allows(guarantees, unfinished)
