"""Pictures of a framework or an agent at one moment: cheap to take, and rendered later."""

from typing import NamedTuple

from runrig.allocation.bidder import Bidder
from runrig.allocation.ledger import Offer
from runrig.master.core.cluster import Cluster
from runrig.master.core.outbox import offer_message
from runrig.master.core.records import Agent, Framework, Hold, time_info
from runrig.resources import NOTHING, Format, Resources, to_wire
from runrig.wire import MESOS_VERSION, mesos, scheduler
from runrig.wire.master import Response

AGENT_CAPABILITIES: tuple[mesos.AgentCapabilityType, ...] = (
    "MULTI_ROLE",
    "HIERARCHICAL_ROLE",
    "RESERVATION_REFINEMENT",
    "RESIZE_VOLUME",
    "AGENT_OPERATION_FEEDBACK",
    "AGENT_DRAINING",
    "TASK_RESOURCE_LIMITS",
)
_AGENT_CAPABILITIES = tuple(map(mesos.AgentInfo.Capability, AGENT_CAPABILITIES))


class AgentView(NamedTuple):
    agent: Agent  # For what does not change.
    info: mesos.AgentInfo
    connected: bool
    hold: Hold | None
    empty: bool
    reregistered_at: float | None
    total: Resources
    allocated: dict[Bidder, Resources]
    offers: list[Offer]

    @classmethod
    def of(cls, cluster: Cluster, agent: Agent) -> "AgentView":
        ledger = agent.ledger
        return cls(
            agent,
            agent.info,
            agent.link is not None,
            cluster.holds.get(agent.id),
            agent.is_empty,
            agent.reregistered_at,
            ledger.total,
            ledger.allocated.copy(),
            list(ledger.offers),
        )

    @property
    def drain_info(self) -> mesos.DrainInfo | None:
        if not (self.hold and self.hold.drain):
            return None
        return mesos.DrainInfo("DRAINED" if self.empty else "DRAINING", self.hold.drain)

    def message(self) -> Response.GetAgents.Agent:
        drain_start = self.hold.since if self.hold else None
        return Response.GetAgents.Agent(
            self.info,
            self.connected,
            MESOS_VERSION,
            deactivated=self.hold is not None,
            pid=self.agent.pid,
            registered_time=time_info(self.agent.registered_at),
            reregistered_time=time_info(self.reregistered_at) if self.reregistered_at else None,
            total_resources=to_wire(self.total, Format.ENDPOINT),
            allocated_resources=_by_role(list(self.allocated.items())),
            offered_resources=_by_role([(o.bidder, o.resources) for o in self.offers]),
            capabilities=_AGENT_CAPABILITIES,
            drain_info=self.drain_info,
            estimated_drain_start_time=time_info(drain_start) if drain_start else None,
        )


class FrameworkView(NamedTuple):
    framework: Framework  # For what does not change.
    info: mesos.FrameworkInfo
    connected: bool
    recovered: bool
    reregistered_at: float | None
    removed_at: float | None
    constraints: scheduler.OfferConstraints
    allocated: dict[Bidder, list[Resources]]
    offers: list[tuple[Agent, Offer]]
    inverse_offers: tuple[mesos.InverseOffer, ...]

    @classmethod
    def of(cls, cluster: Cluster, framework: Framework) -> "FrameworkView":
        bidders = cluster.allocator.ledger.bidders.get(framework.id, {}).values()
        return cls(
            framework,
            framework.info,
            framework.stream is not None,
            framework.recovered,
            framework.reregistered_at,
            framework.removed_at,
            framework.constraints or scheduler.OfferConstraints(),
            {bidder: list(bidder.allocated_on.values()) for bidder in bidders},
            [(cluster.agents[o.agent.id], o) for bidder in bidders for o in bidder.offers],
            tuple(framework.inverse_offers.values()),
        )

    def message(self) -> Response.GetFrameworks.Framework:
        framework, allocated = self.framework, self.allocated.items()
        return Response.GetFrameworks.Framework(
            self.info,
            self.connected,
            self.connected,
            self.recovered,
            registered_time=time_info(framework.registered_at),
            reregistered_time=time_info(self.reregistered_at) if self.reregistered_at else None,
            unregistered_time=time_info(self.removed_at) if self.removed_at else None,
            offers=tuple([offer_message(framework, *entry) for entry in self.offers]),
            inverse_offers=self.inverse_offers,
            allocated_resources=_by_role([(b, Resources.sum(parts)) for b, parts in allocated]),
            offered_resources=_by_role([(o.bidder, o.resources) for _, o in self.offers]),
            offer_constraints=self.constraints,
        )


def _by_role(parts: list[tuple[Bidder, Resources]]) -> tuple[mesos.Resource, ...]:
    sums: dict[str, Resources] = {}
    for bidder, resources in parts:
        sums[bidder.role.name] = sums.get(bidder.role.name, NOTHING) + resources
    return tuple([m for role, part in sums.items() for m in to_wire(part, Format.ENDPOINT, role)])
