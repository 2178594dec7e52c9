"""What a job asks of the allocator, and whether it could ever be given that."""

import functools

from runrig._internal.resources import ResourceKind, Resources
from runrig._internal.scheduling.allocator import Allocator
from runrig._internal.scheduling.model import FrameworkRole, Requirements
from runrig._internal.simulation.replay.scenario import Scenario
from runrig._internal.simulation.traces import SkipReason, TraceJob

_CPUS, _MEM = ResourceKind.of("cpus"), ResourceKind.of("mem")


def need_of(job: TraceJob) -> Requirements:
    return _need(job.mem_per_processor, job.priority)


def resources_of(job: TraceJob, tasks: int) -> Resources:
    return _resources(job.mem_per_processor, tasks)


def obstacle(
    job: TraceJob, framework_role: FrameworkRole, scenario: Scenario, empty: Allocator
) -> SkipReason | None:
    """What would stop it even on a cluster that runs nothing else."""
    each_agent, task = scenario.resources.scalars, resources_of(job, 1).scalars
    for name, reason in (
        ("cpus", SkipReason.TOO_MANY_PROCESSORS),
        ("mem", SkipReason.TOO_MUCH_MEMORY),
    ):
        if (
            name in task
            and job.processors > each_agent.get(name, 0) // task[name] * scenario.agents
        ):
            return reason
    _, barrier = empty.eligibility.within_quota(framework_role, resources_of(job, job.processors))
    if barrier is None:
        return None
    return SkipReason.OVER_LIMIT if barrier.reason == "AT_LIMIT" else SkipReason.HELD_IDLE


@functools.lru_cache(4096)
def _need(megabytes: float, priority: int) -> Requirements:
    return Requirements(_resources(megabytes, 1), gang=True, priority=priority)


@functools.lru_cache(4096)
def _resources(megabytes: float, tasks: int) -> Resources:
    # Rounded down, so that a job which asks for all of an agent's memory fits there.
    task = {_CPUS: 1000, _MEM: int(megabytes * 1000)}
    return Resources({kind: amount * tasks for kind, amount in task.items() if amount})
