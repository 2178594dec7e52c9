"""The cluster and the policy that a replay tries, and how a trace's job is submitted there.

A trace gives a job's processors, and the queue wants the size of a task. A job that fits on one
agent is one task. A wider one is a gang over the fewest agents that can hold it, in equal parts.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from runrig._internal.jobs.options.structs import Spec
from runrig._internal.resources import Quantities, ResourceKind, Resources
from runrig._internal.scheduling.allocator import Allocator
from runrig._internal.scheduling.membership import Membership
from runrig._internal.scheduling.model import Preferences
from runrig._internal.scheduling.preemption.preemptor import Preemptor
from runrig._internal.scheduling.roles import Quota
from runrig._internal.scheduling.settings import AllocatorSettings, PreemptionSettings
from runrig._internal.scheduling.time_limits import TimeLimits
from runrig._internal.simulation.traces import SkipReason, TraceJob
from runrig.wire import mesos

_LEAST_MEM = 1000  # The queue's smallest task, in thousandths of a MB.
_MEM_PER_CPU = 1024  # Where memory does not count.
_LONGEST_LIMIT_SECONDS = 9e9  # About the most that a job's time can be.
_SKIP_REASONS = {
    "AT_LIMIT": SkipReason.OVER_LIMIT,
    "AT_USER_LIMIT": SkipReason.OVER_USER_LIMIT,
    "BUDGET_SPENT": SkipReason.NO_BUDGET,
    "USER_BUDGET_SPENT": SkipReason.NO_BUDGET,
}
_Amount = TypeVar("_Amount", int, float)


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """A cluster of like agents, with the master's and the roles' settings.

    Roles' members are the trace's users. A `@GROUP` among them stands for nobody.
    """

    agents: int
    resources: Resources  # Each agent's, none of them reserved.
    weights: Mapping[str, float] = field(default_factory=dict)
    quotas: Mapping[str, Quota] = field(default_factory=dict)
    honours_guarantees: bool = True  # If not, they only say which work to report as guaranteed.
    load: float = 1.0
    offer_hold: float = AllocatorSettings.offer_hold
    usage_half_life: float = AllocatorSettings.usage_half_life
    preemption: PreemptionSettings = field(default_factory=PreemptionSettings)

    @property
    def counts_memory(self) -> bool:
        return "mem" in self.resources.scalars

    @property
    def longest_budget_period(self) -> float:
        """For how long a spent budget can keep a job waiting."""
        policies = (quota.policy for quota in self.quotas.values())
        return max((each.budget_period for each in policies if each.has_budget), default=0)

    def total(self, name: str) -> int:
        """Return how much of a resource the cluster has, in thousandths."""
        return self.agents * self.resources.scalars.get(name, 0)

    def agent_resources(self) -> Resources:
        """Return what each agent registers with.

        Every task of the queue needs memory. Where the scenario names none, agents and tasks have
        it in proportion to their CPUs, so that it neither keeps a task out nor decides a share.
        """
        if self.counts_memory:
            return self.resources
        mem = self.resources.scalars["cpus"] * _MEM_PER_CPU
        return self.resources + Resources({ResourceKind.of("mem"): mem})

    def effective_quotas(self) -> dict[str, Quota]:
        """Return the quotas that the master is given."""

        def counted(amounts: dict[str, _Amount]) -> dict[str, _Amount]:
            return {name: n for name, n in amounts.items() if self.counts_memory or name != "mem"}

        return {
            role: quota._replace(
                guarantees=counted(quota.guarantees) if self.honours_guarantees else {},
                limits=counted(quota.limits),
                policy=replace(
                    quota.policy,
                    user_limits=counted(quota.policy.user_limits),
                    budget=counted(quota.policy.budget),
                    user_budget=counted(quota.policy.user_budget),
                ),
            )
            for role, quota in self.quotas.items()
        }


class JobShape(NamedTuple):
    """How many tasks a job has, one to an agent, and what each needs, in thousandths."""

    nodes: int
    cpus: int
    mem: int
    time_limit: float | None  # As it is submitted.
    run_time: float  # The trace's, unless its role's time limits end it sooner.


def demand_of(job: TraceJob) -> Quantities:
    """Return all that the trace says the job needs."""
    # Rounded down, so that a job which asks for all of an agent's memory fits there.
    amounts = {"cpus": 1000, "mem": int(job.mem_per_processor * 1000)}
    return {name: amount * job.processors for name, amount in amounts.items() if amount}


def submission_of(job: TraceJob, shape: JobShape) -> Spec:
    """Return the options with which the job is submitted."""
    return Spec(
        command=("work",),
        role=job.role,
        cpus=shape.cpus / 1000,
        mem=f"{shape.mem / 1000:.3f}M",
        nodes=shape.nodes if shape.nodes > 1 else None,
        time=None if shape.time_limit is None else f"{shape.time_limit * 1000:.0f}ms",
        priority=job.priority,
    )


def _times(job: TraceJob, limits: TimeLimits) -> tuple[float | None, float]:
    """Return the time limit with which the job is submitted, and for how long it then runs.

    A job that outlasted its time limit gets its run time as the limit, so that no work goes missing
    but what its role's time limits would end.
    """
    if job.time_limit is None:
        return None, min(job.run_time, limits.default or math.inf)
    most = limits.most or math.inf
    seconds = min(max(job.time_limit, job.run_time), _LONGEST_LIMIT_SECONDS)
    return min(math.ceil(seconds * 1000) / 1000, most), min(job.run_time, most)


class JobShaper:
    """Shapes jobs for a scenario's agents, and finds those that could never start.

    Such a job is left out, because in the queue it would hold room for ever. What quota allows is
    asked of an allocator of the same cluster, on which nothing runs.
    """

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._empty = allocator = Allocator(AllocatorSettings(), "")
        total = Resources.sum([scenario.agent_resources()] * scenario.agents)
        allocator.set_open(allocator.add_agent("all", mesos.AgentInfo("all"), total), True)
        for role, quota in scenario.effective_quotas().items():
            allocator.set_quota(role, quota)
        self._preemptor = Preemptor(allocator, scenario.preemption)
        self._membership = Membership()
        self._membership.set_quotas(scenario.quotas)

    def shape(self, job: TraceJob) -> JobShape | SkipReason:
        """Return the job's shape, or what would stop it even on an empty cluster."""
        scenario, demand = self._scenario, demand_of(job)
        self._membership.set_groups({job.user: frozenset()})
        if self._membership.refusal(job.user, job.role):
            return SkipReason.NOT_A_MEMBER
        time_limits = TimeLimits.of(self._empty.ledger.roles.nearest(job.role))
        if time_limits.refusal(job.time_limit):
            return SkipReason.OVER_MAX_TIME
        each_agent = scenario.resources.scalars
        processors_per_agent = each_agent["cpus"] // 1000
        if job.processors > processors_per_agent * scenario.agents:
            return SkipReason.TOO_MANY_PROCESSORS
        if mem := demand.get("mem", 0):
            with_memory = each_agent.get("mem", 0) * job.processors // mem
            processors_per_agent = min(processors_per_agent, with_memory)
            if job.processors > processors_per_agent * scenario.agents:
                return SkipReason.TOO_MUCH_MEMORY
        nodes = math.ceil(job.processors / processors_per_agent)
        cpus = demand["cpus"] // nodes
        mem = max(mem // nodes, _LEAST_MEM) if scenario.counts_memory else cpus * _MEM_PER_CPU
        shape = JobShape(nodes, cpus, mem, *_times(job, time_limits))
        return self._quota_obstacle(job.role, job.user, shape) or shape

    def _quota_obstacle(self, role: str, user: str, shape: JobShape) -> SkipReason | None:
        if not self._scenario.quotas:
            return None
        allocator = self._empty
        if not allocator.subscribed(role):  # Each role gets a framework of the same name.
            allocator.set_roles(role, {role: Preferences(demand_driven=True)})
            self._preemptor.set_aware(role, True)
            allocator.set_demand(allocator.subscribed(role)[role], [], 0)
        amounts = {"cpus": shape.cpus, "mem": shape.mem}
        need = Resources({ResourceKind.of(name): n * shape.nodes for name, n in amounts.items()})
        _, obstacle = allocator.eligibility.within_quota(
            allocator.subscribed(role)[role], user, need
        )
        if obstacle is None:
            return None
        return _SKIP_REASONS.get(obstacle.reason, SkipReason.HELD_IDLE)
