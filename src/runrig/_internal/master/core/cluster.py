"""The owners of the master's state, wired together, and the order in which they act in a tick."""

from collections.abc import Mapping

from runrig._internal.master.core.agents.admission import Admission
from runrig._internal.master.core.agents.conditions import Conditions
from runrig._internal.master.core.agents.drains import Drains
from runrig._internal.master.core.agents.links import AgentLinks
from runrig._internal.master.core.agents.liveness import Liveness
from runrig._internal.master.core.agents.maintenance import Maintenance
from runrig._internal.master.core.agents.removal import AgentRemoval
from runrig._internal.master.core.agents.reports import Adopter
from runrig._internal.master.core.frameworks.calls import SchedulerCalls
from runrig._internal.master.core.frameworks.reconciliation import Reconciler
from runrig._internal.master.core.frameworks.subscriptions import Subscriptions
from runrig._internal.master.core.operator_calls import OperatorCalls
from runrig._internal.master.core.settings import MasterSettings
from runrig._internal.master.core.state.agent_registry import AgentRegistry, AgentState
from runrig._internal.master.core.state.context import Context
from runrig._internal.master.core.state.framework_registry import FrameworkRegistry
from runrig._internal.master.core.work.accept import Acceptor
from runrig._internal.master.core.work.charges import Charges
from runrig._internal.master.core.work.evictions import Evictions
from runrig._internal.master.core.work.inverse_offers import InverseOffers
from runrig._internal.master.core.work.members import Members
from runrig._internal.master.core.work.offers import Offers
from runrig._internal.master.core.work.operations import Operations
from runrig._internal.master.core.work.quotas import Quotas
from runrig._internal.master.core.work.tasks import Tasks
from runrig._internal.master.core.work.use import UseReports
from runrig._internal.resources.constraints import region_of
from runrig._internal.scheduling.allocator import Allocator
from runrig._internal.scheduling.preemption.preemptor import Preemptor
from runrig._internal.scheduling.settings import AllocatorSettings
from runrig._internal.scheduling.usage.hourly import HourlyUsage
from runrig.wire import mesos

_TIMERS_PER_TICK = 500


class Cluster:
    """Builds each owner from those below it. Only `Master` and the views hold a `Cluster`."""

    def __init__(self, settings: MasterSettings, info: mesos.MasterInfo, now: float) -> None:
        self.context = context = Context(settings, info, now)
        self.allocator = allocator = Allocator(_allocator_settings(settings, info), f"{info.id}-O")
        self.meter = allocator.ledger.usage
        self.meter.set_time(now)
        self.meter.hourly = HourlyUsage() if settings.stores_usage else None
        self.preemptor = preemptor = Preemptor(allocator, settings.preemption)
        self.agents = agents = AgentRegistry(context)
        self.frameworks = frameworks = FrameworkRegistry(context)

        self.inverse_offers = inverse_offers = InverseOffers(context, allocator, agents, frameworks)
        self.offers = offers = Offers(context, allocator, agents, frameworks, inverse_offers)
        self.use = use = UseReports(context, allocator.ledger, preemptor, agents)
        tasks = Tasks(context, allocator, preemptor, agents, frameworks, offers, use)
        operations = Operations(context, allocator, offers)
        acceptor = Acceptor(context, allocator, agents, offers, tasks, operations)
        self.evictions = evictions = Evictions(context, preemptor, agents, offers, tasks)
        self.members = members = Members(allocator, frameworks, offers)
        self.quotas = quotas = Quotas(context, allocator, offers, members)

        reconciler = Reconciler(context, agents)
        self.subscriptions = subscriptions = Subscriptions(
            context,
            allocator,
            preemptor,
            agents,
            frameworks,
            offers,
            inverse_offers,
            tasks,
            operations,
            evictions,
            reconciler,
            members,
        )
        self.scheduler_calls = SchedulerCalls(
            context,
            allocator,
            agents,
            frameworks,
            subscriptions,
            offers,
            acceptor,
            inverse_offers,
            tasks,
            operations,
            reconciler,
        )

        self.conditions = conditions = Conditions(context, allocator, agents, offers, operations)
        removal = AgentRemoval(
            context, allocator, agents, frameworks, offers, inverse_offers, tasks, operations
        )
        self.liveness = liveness = Liveness(context, agents, tasks, removal)
        self.drains = drains = Drains(context, agents, offers, evictions, removal)
        self.maintenance = maintenance = Maintenance(
            context, allocator, agents, offers, inverse_offers, removal
        )
        self.charges = charges = Charges(context, self.meter, agents)
        adopter = Adopter(
            context, frameworks, subscriptions, tasks, operations, conditions, charges
        )
        self.admission = admission = Admission(
            context,
            allocator,
            agents,
            offers,
            inverse_offers,
            adopter,
            conditions,
            liveness,
            removal,
            drains,
            maintenance,
        )
        self.links = AgentLinks(
            context,
            agents,
            frameworks,
            offers,
            tasks,
            operations,
            conditions,
            liveness,
            removal,
            admission,
            use,
        )

        self.operator_calls = OperatorCalls(
            agents, frameworks, subscriptions, operations, quotas, removal, drains, maintenance
        )

    def recover(self, stored: Mapping[str, bytes]) -> None:
        """Restore each owner's state from the registry's records."""
        self.quotas.recover(stored)
        self.maintenance.recover(stored)
        self.agents.recover(stored)
        self.charges.recover(stored)
        self.drains.recover()
        for framework in self.frameworks.recover(stored):
            self.subscriptions.recover(framework)
        # A limit means little until the master knows what is consumed.
        # All that one user holds may be on one agent, so their limits and budgets need every agent.
        roles = self.allocator.ledger.roles
        has_budgets = any(quota.policy.has_budget for quota in roles.quotas.values())
        self.liveness.wait_for_recovered(
            hold_offers=bool(roles.bounded), for_all=has_budgets or bool(roles.with_holdings)
        )

    def tick(self) -> None:
        """Do what is due, and what the events since the last tick call for."""
        now = self.context.now
        self.operator_calls.begin_next()
        self.context.timers.run_due(now, _TIMERS_PER_TICK)
        self.admission.begin_waiting()
        self.drains.remove_drained()
        self.conditions.hold_back_failed_gpus()
        self.preemptor.set_paused(bool(self.agents.by_state[AgentState.RECOVERED]))
        if not self.liveness.holds_back_offers():
            self.offers.send()
            if self.preemptor.next_deadline() <= now:
                self.evictions.run_round()
        self.inverse_offers.send()
        self.charges.tick()

    def next_deadline(self) -> float:
        if self.operator_calls.can_begin_next():
            return self.context.now
        timer = min(self.context.timers.earliest(), self.charges.next_deadline())
        if self.liveness.holds_back_offers():
            return timer
        return min(timer, self.allocator.next_deadline(), self.preemptor.next_deadline())


def _allocator_settings(settings: MasterSettings, info: mesos.MasterInfo) -> AllocatorSettings:
    return AllocatorSettings(
        interval=settings.allocation_interval,
        offer_hold=settings.offer_hold,
        offer_timeout=settings.offer_timeout,
        minimum=settings.min_allocatable_resources,
        keep_gpu_agents_for_gpu_frameworks=settings.filter_gpu_resources,
        excluded_from_shares=settings.fair_sharing_excluded_resource_names,
        region=region_of(info),
        usage_half_life=settings.usage_half_life,
    )
