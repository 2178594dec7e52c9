"""The cluster and the policy that a replay tries."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from runrig._internal.resources import Resources
from runrig._internal.scheduling.allocator import Allocator
from runrig._internal.scheduling.roles import Quota
from runrig._internal.scheduling.settings import AllocatorSettings, PreemptionSettings
from runrig.wire import mesos


@dataclass(frozen=True, kw_only=True)
class Scenario:
    agents: int
    resources: Resources  # Each agent's, none of them reserved.
    weights: Mapping[str, float] = field(default_factory=dict)
    quotas: Mapping[str, Quota] = field(default_factory=dict)
    honours_guarantees: bool = True  # If not, they only say which work to report as guaranteed.
    load: float = 1.0
    policy: AllocatorSettings = field(default_factory=AllocatorSettings)
    preemption: PreemptionSettings = field(default_factory=PreemptionSettings)

    def total(self, name: str) -> int:
        """In thousandths."""
        return self.agents * self.resources.scalars.get(name, 0)

    def new_allocator(self) -> Allocator:
        allocator = Allocator(self.policy, "offer-")
        for number in range(self.agents):
            name = f"agent-{number}"
            agent = allocator.add_agent(name, mesos.AgentInfo(hostname=name), self.resources)
            allocator.set_open(agent, True)
        for role, weight in self.weights.items():
            allocator.set_weight(role, weight)
        for role, quota in self.quotas.items():
            honoured = quota if self.honours_guarantees else quota._replace(guarantees={})
            allocator.set_quota(role, honoured)
        return allocator
