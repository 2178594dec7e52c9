"""Recounting all that the queue keeps up step by step. For tests and the fault simulator."""

from collections import Counter

from runrig._internal.jobs.constants import UNFINISHED
from runrig._internal.queue.core.execution import dependencies
from runrig._internal.queue.core.model.dependents import Dependents
from runrig._internal.queue.core.model.job import Job, Run, held_by
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.resources import quantities
from runrig._internal.scheduling.holdings import Holder, limits_on


def check(queue: QueueState) -> None:
    """Raise AssertionError if any table or count differs from what the jobs themselves say."""
    jobs = queue.jobs.values()
    for job in jobs:
        _check_job(queue, job)
    runs = [
        Run(job, index, task.attempts[-1])
        for job in jobs
        for index, task in job.tasks.items()
        if task.attempts[-1].outcome is None
    ]
    assert queue.runs == {run.task_id: run for run in runs}
    assert sum(map(len, queue.runs_on.values())) == len(runs)
    assert queue.ports == Counter(port for run in runs for port in run.attempt.ports)
    roles = [job.spec.role for job in jobs if not job.ended] + [run.attempt.role for run in runs]
    assert queue.roles == Counter(roles)
    for key, share in queue.pending.shares.items():
        own = (run for run in runs if (run.attempt.role, run.job.spec.user) == key)
        assert share.held == held_by(own)
    _check_limits(queue, runs)
    for classes in queue.pending.by_role.values():
        for job_class in classes.values():
            assert job_class.startable == sum(job.startable for job in job_class.jobs) > 0
    assert queue.ended_tasks == sum(
        t.state not in UNFINISHED for job in jobs for t in job.tasks.values()
    )
    _check_dependents(queue)
    assert queue.overridden == {job.id for job in jobs if job.progress.in_history}
    assert queue.removed.keys().isdisjoint(queue.jobs)
    assert queue.spec_bytes == sum(job.size for job in jobs)
    totals = (agent.total.scalars for agent in queue.inventory.agents.values())
    assert queue.inventory.capacity == quantities.total(*totals)


def _check_dependents(queue: QueueState) -> None:
    recounted = Dependents()
    for job in queue.jobs.values():
        recounted.add(job)
    assert queue.dependents.by_job == recounted.by_job
    unfinished = queue.unfinished.values()
    followed = Counter(each for job in unfinished for each in job.spec.after_each)
    assert queue.dependents.followed == followed
    for job in (job for job in unfinished if job.accepted):
        assert all(dependencies.is_unfinished(queue, each) for each in job.progress.awaits)
        if job.spec.after_each:
            assert job.ready.edges == dependencies.cleared(queue, job).edges
            assert not dependencies.obstructed(queue, job, job.indexes["waiting"])
    for job in queue.jobs.values():
        assert not dependencies.runnable(queue, job, job.indexes["skipped"])


def _check_limits(queue: QueueState, runs: list[Run]) -> None:
    """Check the sums under user limits. Those of models may outlast their agents' records."""
    counted: dict[Holder, list[Run]] = {}
    for run in runs:
        role = queue.inventory.roles.nearest(run.attempt.role)
        for holder, _ in limits_on(role, run.job.spec.user):
            counted.setdefault(holder, []).append(run)
    for holder, own in counted.items():
        assert {run.task_id for run in queue.limits.runs_of(holder, "cpus")} == {
            run.task_id for run in own
        }
        held = quantities.total(held_by(own), queue.limits.in_frameworks.get(holder, {}))
        assert all(
            queue.limits.held(*holder).get(name) == held.get(name)
            for name in ("cpus", "mem", "gpus")
        )


def _check_job(queue: QueueState, job: Job) -> None:
    assert (job.id in queue.ended, job.id in queue.unfinished) == (job.ended, not job.ended)
    assert (job.progress.ended_at is not None) == job.ended
    assert not (job.spec.notify and job.ended) or job.progress.announced == job.state
    assert (queue.pending.class_of(job) is not None) == bool(job.startable)
    assert len(job.all_indexes()) == sum(map(len, job.indexes.values()))
    assert all(index in job.indexes[task.state] for index, task in job.tasks.items())
    assert all(index in job.tasks for index in job.indexes["running"])
    assert all(job.state_of(index) == "waiting" for index in job.backing_off)
    if job.spec.shape.nodes:
        assert len(job.indexes[job.state]) == job.spec.shape.nodes
