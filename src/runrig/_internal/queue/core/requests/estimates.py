"""Showing the plan's estimates of when jobs will start. Only reads that people make ask for one."""

from msgspec.structs import replace

from runrig._internal.base.units import short_duration_text
from runrig._internal.jobs import api
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.queue.core.requests.lookup import Target
from runrig._internal.queue.core.scheduling import planner


def with_estimate(queue: QueueState, view: api.Job) -> api.Job:
    """Return a job's view with its `estimated_start`."""
    if view.counts["waiting"] and (start := planner.estimates(queue).get(int(view.id))):
        return replace(view, estimated_start=max(start, queue.now))
    return view


def with_estimates(queue: QueueState, page: api.Jobs) -> api.Jobs:
    return replace(page, jobs=tuple(with_estimate(queue, view) for view in page.jobs))


def sentence(queue: QueueState, target: Target) -> str | None:
    """Return a sentence on when a waiting job or task will start, if that can be told."""
    job, index = target
    start = planner.estimates(queue).get(job.id if index is None else (job.id, index))
    if start is None or (job.is_early and start == job.spec.begin_at):  # That has been said.
        return None
    wait = short_duration_text(max(1, start - queue.now))
    return f"Going by time limits, it should start in about {wait}."
