"""Agents, frameworks, use and evictions at one moment: cheap to take, and rendered later."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from runrig._internal.master.core.state.agent_registry import AgentRegistry
from runrig._internal.master.core.state.framework_messages import offer_message, resources_for
from runrig._internal.master.core.state.records import Agent, Cordon, Framework, Task, time_info
from runrig._internal.net.link.messages import AGENT_CAPABILITIES
from runrig._internal.resources import Format, Resources, to_wire
from runrig._internal.scheduling.ledger import Ledger
from runrig._internal.scheduling.model import FrameworkRole, Offer
from runrig.wire import MESOS_VERSION, mesos, scheduler
from runrig.wire.master import Response
from runrig.wire.scheduler import Victim

_AGENT_CAPABILITIES = tuple(map(mesos.AgentInfo.Capability, AGENT_CAPABILITIES))


class AgentSnapshot(NamedTuple):
    """A registered agent at one moment."""

    agent: Agent  # For what does not change.
    info: mesos.AgentInfo
    active: bool
    cordon: Cordon | None
    empty: bool
    problem: str | None
    failed_gpus: tuple[str, ...]
    reregistered_at: float | None
    total: Resources
    allocated: dict[FrameworkRole, Resources]
    offers: list[Offer]

    @classmethod
    def of(cls, agent: Agent, agents: AgentRegistry) -> "AgentSnapshot":
        ledger = agent.ledger
        return cls(
            agent,
            agent.info,
            agents.is_active(agent),
            agents.cordons.get(agent.id),
            agent.is_empty,
            agent.problem,
            agent.condition.failed_gpus,
            agent.reregistered_at,
            ledger.total,
            ledger.allocated.copy(),
            list(ledger.offers),
        )

    @property
    def drain_info(self) -> mesos.DrainInfo | None:
        if not (self.cordon and self.cordon.drain):
            return None
        return mesos.DrainInfo("DRAINED" if self.empty else "DRAINING", self.cordon.drain)

    def message(self) -> Response.GetAgents.Agent:
        drain_start = self.cordon.since if self.cordon else None
        return Response.GetAgents.Agent(
            self.info,
            self.active,
            MESOS_VERSION,
            deactivated=self.cordon is not None,
            pid=self.agent.pid,
            registered_time=time_info(self.agent.registered_at),
            reregistered_time=time_info(self.reregistered_at) if self.reregistered_at else None,
            total_resources=to_wire(self.total, Format.ENDPOINT),
            allocated_resources=_by_role(list(self.allocated.items())),
            offered_resources=_by_role([(o.framework_role, o.resources) for o in self.offers]),
            capabilities=_AGENT_CAPABILITIES,
            drain_info=self.drain_info,
            estimated_drain_start_time=time_info(drain_start) if drain_start else None,
            problem=self.problem,
            drain_reason=self.cordon.reason if self.cordon else None,
            failed_gpus=self.failed_gpus,
        )


class OfferSnapshot(NamedTuple):
    """An outstanding offer, with what it shows of its agent at one moment."""

    agent: Agent  # For what does not change.
    offer: Offer
    executors: tuple[tuple[str, str], ...]
    unavailability: mesos.Unavailability | None

    @classmethod
    def of(cls, offer: Offer, agent: Agent) -> "OfferSnapshot":
        return cls(agent, offer, tuple(agent.executors), agent.unavailability)

    def message(self, framework: Framework) -> mesos.Offer:
        own = [mesos.ExecutorID(name) for owner, name in self.executors if owner == framework.id]
        message = offer_message(framework, self.agent, self.offer)
        return replace(message, executor_ids=tuple(own), unavailability=self.unavailability)


class FrameworkSnapshot(NamedTuple):
    """A framework at one moment, without its tasks."""

    framework: Framework  # For what does not change.
    info: mesos.FrameworkInfo
    connected: bool
    recovered: bool
    reregistered_at: float | None
    removed_at: float | None
    constraints: scheduler.OfferConstraints
    allocated: dict[FrameworkRole, list[Resources]]
    offers: list[OfferSnapshot]
    inverse_offers: tuple[mesos.InverseOffer, ...]

    @classmethod
    def of(
        cls, framework: Framework, ledger: Ledger, agents: Mapping[str, Agent]
    ) -> "FrameworkSnapshot":
        framework_roles = ledger.framework_roles.get(framework.id, {}).values()
        return cls(
            framework,
            framework.info,
            framework.session is not None,
            framework.reregistered_at is None,
            framework.reregistered_at,
            framework.removed_at,
            framework.constraints or scheduler.OfferConstraints(),
            {
                framework_role: list(framework_role.allocated_on.values())
                for framework_role in framework_roles
            },
            [
                OfferSnapshot.of(offer, agents[offer.agent.id])
                for framework_role in framework_roles
                for offer in framework_role.offers
            ],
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
            offers=tuple([offer.message(framework) for offer in self.offers]),
            inverse_offers=self.inverse_offers,
            allocated_resources=_by_role(
                [(role, Resources.sum(parts)) for role, parts in allocated]
            ),
            offered_resources=_by_role(
                [(each.offer.framework_role, each.offer.resources) for each in self.offers]
            ),
            offer_constraints=self.constraints,
        )


class MeasuredUse(NamedTuple):
    """What a task used as of its agent's latest report."""

    use: mesos.TaskUse
    gpus: int  # How many it holds.
    idle_gpus: mesos.IdleGpus | None


class Eviction(NamedTuple):
    """A task that must end by a deadline."""

    task: Task
    deadline: float
    reason: str
    is_drain: bool  # Then the framework cannot give up another task in its place.

    def message(self, now: float, *, for_operator: bool = False) -> Victim:
        """Return it as the wire has it: for its framework, or for an operator."""
        task = self.task
        if for_operator:
            resources, framework_id = task.message.resources, task.message.framework_id
        else:
            resources, framework_id = resources_for(task.framework, task.resources, task.role), None
        return Victim(
            task.message.task_id,
            task.message.agent_id,
            task.role,
            resources,
            max(0.0, self.deadline - now),
            self.reason,
            framework_id,
        )


def _by_role(parts: list[tuple[FrameworkRole, Resources]]) -> tuple[mesos.Resource, ...]:
    """Return the sum for each role, marked as allocated to it."""
    held: dict[str, list[Resources]] = {}
    for framework_role, resources in parts:
        held.setdefault(framework_role.role.name, []).append(resources)
    sums = {role: many[0] if len(many) == 1 else Resources.sum(many) for role, many in held.items()}
    return tuple([m for role, part in sums.items() for m in to_wire(part, Format.ENDPOINT, role)])
