"""What readers get: a view that can change nothing, and that view as one caller may see it.

`AuthorizedCluster`, with its base class, names the ACL behind each thing that can be read. Readers
ask it, and never look at the ACLs themselves.

A view is live. An answer that is sent over several iterations of the event loop first takes
snapshots, or collects messages, which are replaced and never changed.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence, Sized
from types import MappingProxyType

from msgspec.structs import replace

from runrig._internal.auth.acls import Caller
from runrig._internal.auth.authorized_view import AuthorizedView
from runrig._internal.base.histogram import Histogram
from runrig._internal.master.core.cluster import Cluster
from runrig._internal.master.core.frameworks.demand import checked_request
from runrig._internal.master.core.state.agent_registry import AgentRecord, AgentState
from runrig._internal.master.core.state.records import Agent, Cordon, Executor, Framework, Task
from runrig._internal.master.core.state.snapshots import (
    AgentSnapshot,
    Eviction,
    FrameworkSnapshot,
    MeasuredUse,
)
from runrig._internal.resources.use import UseSum
from runrig._internal.scheduling.explain import Explanation
from runrig._internal.scheduling.model import FrameworkRole, Offer, Requirements, ResourceRequest
from runrig._internal.scheduling.preemption.ideal_shares import RoleShare
from runrig._internal.scheduling.roles import Quota
from runrig.wire import master, mesos
from runrig.wire._redaction import without_secrets
from runrig.wire.maintenance import ClusterStatus, Schedule


class ClusterView:
    """The master's whole state, to read.

    It hands out none of the owners, and no way to send, store or decide anything. The records, the
    ledger and the counts are the core's own and not copies, so a reader must not assign to them.
    """

    def __init__(self, cluster: Cluster, watchers: Sized) -> None:
        self._cluster = cluster
        self._watchers = watchers
        self.settings = cluster.context.settings
        self.info = cluster.context.info
        self.started_at = cluster.context.started_at
        self.stats = cluster.context.stats
        self.ledger = cluster.allocator.ledger
        self.offers: Mapping[str, Offer] = MappingProxyType(cluster.allocator.offers)
        # The agents that are CONNECTED or DISCONNECTED, and the frameworks that are not REMOVED.
        self.agents: Mapping[str, Agent] = MappingProxyType(cluster.agents.registered)
        self.frameworks: Mapping[str, Framework] = MappingProxyType(cluster.frameworks.registered)
        self.agent_records: Mapping[str, AgentRecord] = MappingProxyType(cluster.agents.records)
        self.cordons: Mapping[str, Cordon] = MappingProxyType(cluster.agents.cordons)
        # What the tasks that have been measured really use.
        self.use: Mapping[Task, MeasuredUse] = MappingProxyType(cluster.use.tasks)
        self.idle_gpu_tasks: Mapping[Task, MeasuredUse] = MappingProxyType(cluster.use.flagged)
        self.use_by_role: Mapping[str, UseSum] = MappingProxyType(cluster.use.by_role)
        self.completed_frameworks: Sequence[Framework] = cluster.frameworks.completed
        self.removed_framework_ids: Collection[str] = cluster.frameworks.removed_ids.keys()

    @property
    def now(self) -> float:
        return self._cluster.context.now

    @property
    def watcher_count(self) -> int:
        """How many sessions follow the operator events."""
        return len(self._watchers)

    def size(self) -> int:
        """Return how many agents, frameworks and tasks there are."""
        return len(self.agents) + sum(1 + len(each.tasks) for each in self.frameworks.values())

    # Agents

    def agent_state(self, agent_id: str) -> AgentState:
        return self._cluster.agents.state_of(agent_id)

    def agents_in(self, state: AgentState) -> MappingProxyType[str, AgentRecord]:
        """Return the records in any state but UNKNOWN, in the order in which they entered it."""
        return MappingProxyType(self._cluster.agents.by_state[state])

    def agent_info(self, agent_id: str) -> mesos.AgentInfo | None:
        return self._cluster.agents.info_of(agent_id)

    def is_active(self, agent: Agent) -> bool:
        """Return whether the agent is connected, and has no cordon."""
        return self._cluster.agents.is_active(agent)

    def recovered_agents(self) -> dict[str, mesos.AgentInfo]:
        """Return by id the agents that an earlier master admitted, and that are not back yet."""
        records = self.agents_in(AgentState.RECOVERED).values()
        return {record.id: record.info for record in records if record.info}

    def lost_agents(self) -> dict[str, mesos.AgentInfo]:
        """Return by id the RECOVERED agents, and the UNREACHABLE that are not back under new ids.

        Where no info is on record, the id stands in for the host's name.
        """
        return {
            record.id: record.info or mesos.AgentInfo(record.id, id=mesos.AgentID(record.id))
            for state in (AgentState.RECOVERED, AgentState.UNREACHABLE)
            for record in self.agents_in(state).values()
            if self._cluster.agents.is_lost(record)
        }

    def agent_snapshot(self, agent: Agent) -> AgentSnapshot:
        return AgentSnapshot.of(agent, self._cluster.agents)

    @property
    def maintenance_schedule(self) -> Schedule:
        return self._cluster.maintenance.schedule

    def maintenance_status(self) -> ClusterStatus:
        return self._cluster.maintenance.status()

    # Frameworks

    def framework_snapshot(self, framework: Framework) -> FrameworkSnapshot:
        return FrameworkSnapshot.of(framework, self.ledger, self.agents)

    def subscribed_roles(self, framework: Framework) -> Mapping[str, FrameworkRole]:
        return self._cluster.allocator.subscribed(framework.id)

    def checked_request(
        self, framework: Framework, request: mesos.Request, field: str
    ) -> tuple[FrameworkRole, Requirements, int]:
        """Return a request as the allocator would hold it: its role, one unit, and their count."""
        return checked_request(framework, self.subscribed_roles(framework), request, field)

    def is_overdue(self, offer: Offer) -> bool:
        """Return whether the offer has gone unanswered for longer than --offer_hold."""
        return offer not in self._cluster.allocator.offer_tracker.not_overdue

    @property
    def request_waits(self) -> Histogram:
        """How long requests had found no room when they were offered some."""
        return self._cluster.allocator.offer_tracker.waits

    # Preemption

    def evictions(self, *, observed_too: bool = False) -> list[Eviction]:
        """Return the tasks that are to be preempted or drained, as `Evictions.pending` does."""
        return self._cluster.evictions.pending(observed_too=observed_too)

    def claimant_of(self, task: Task) -> str | None:
        """Return the role for which the task is to be preempted, if it is."""
        notice = self._cluster.preemptor.notices.get(task.part.work) if task.part else None
        return notice.claimant if notice else None

    def role_shares(self) -> Mapping[str, RoleShare]:
        """Return each role's demand, ideal share and debt, as a round would find them now."""
        return self._cluster.preemptor.view(self.now).role_shares

    def explanation(self, request: ResourceRequest) -> Explanation:
        """Begin to find why a request waits. The caller has it consider each agent."""
        return Explanation(self._cluster.preemptor.view(self.now), request)


class AuthorizedCluster(AuthorizedView):
    """What one caller may see. `Master.view` makes it.

    `cluster` is not filtered. Before showing anything of a framework, a task or a role from there,
    a reader must put it to the test of that name.
    """

    def __init__(self, cluster: ClusterView, caller: Caller) -> None:
        super().__init__(caller)
        self.cluster = cluster

    def frameworks(self) -> list[Framework]:
        return [f for f in self.cluster.frameworks.values() if self.framework(f.info)]

    def completed_frameworks(self) -> list[Framework]:
        return [f for f in self.cluster.completed_frameworks if self.framework(f.info)]

    def task_lists(self, frameworks: Iterable[Framework]) -> dict[str, list[mesos.Task]]:
        """Return the frameworks' live, unreachable and completed tasks, by the wire's names."""
        live, unreachable, completed = [], [], []
        for f in frameworks:
            live += self.tasks(f.info, [task.message for task in f.tasks.values()])
            unreachable += self.tasks(f.info, f.unreachable_tasks.values())
            completed += self.tasks(f.info, f.completed_tasks)
        return {"tasks": live, "unreachable_tasks": unreachable, "completed_tasks": completed}

    def all_task_lists(self) -> dict[str, list[mesos.Task]]:
        return self.task_lists([*self.frameworks(), *self.completed_frameworks()])

    def executors(self, framework: Framework) -> list[Executor]:
        return [e for e in framework.executors if self.executor(framework.info, e.info)]

    def agents(self, only: str | None = None) -> list[AgentSnapshot]:
        """Return a snapshot of each registered agent, or of the one with the id `only`."""
        registered = self.cluster.agents
        ids = registered if only is None else registered.keys() & {only}
        snapshots = [self.cluster.agent_snapshot(registered[agent_id]) for agent_id in ids]
        return snapshots if self.all_roles else list(map(self._agent, snapshots))

    def weights(self) -> dict[str, float]:
        weights = self.cluster.ledger.roles.weights
        return {role: weight for role, weight in weights.items() if self.role(role)}

    def quotas(self) -> dict[str, Quota]:
        quotas = self.cluster.ledger.roles.quotas
        return {role: quota for role, quota in quotas.items() if self._may("get_quotas", role)}

    def maintenance_schedule(self) -> Schedule:
        """Return the schedule, or an empty one if the caller may not see it."""
        allowed = self.caller.may("get_maintenance_schedules")
        return self.cluster.maintenance_schedule if allowed else Schedule()

    def maintenance_status(self) -> ClusterStatus:
        """Return the machines that are scheduled or down, or none if the caller may not see it."""
        allowed = self.caller.may("get_maintenance_statuses")
        return self.cluster.maintenance_status() if allowed else ClusterStatus()

    def shows_flags(self) -> bool:
        return self.caller.may("view_flags")

    def shows_task(self, info: mesos.FrameworkInfo, task: mesos.Task) -> bool:
        """Return whether the caller may see both the task and its framework."""
        return self.framework(info) and self.task(info, task)

    def task_by_id(self, framework_id: str, task_id: str) -> bool:
        """Return whether the caller may see a task, live or ended."""
        framework = self.cluster.frameworks.get(framework_id) or next(
            (f for f in reversed(self.cluster.completed_frameworks) if f.id == framework_id), None
        )
        if framework is None:  # It is already forgotten.
            return self.caller.may_all("view_frameworks") and self.all_tasks
        if not self.framework(framework.info):
            return False
        if self.all_tasks:
            return True
        live = framework.tasks.get(task_id)
        found = live.message if live else framework.unreachable_tasks.get(task_id)
        ended = (t for t in reversed(framework.completed_tasks) if t.task_id.value == task_id)
        task = found or next(ended, None)
        return task is not None and self.task(framework.info, task)

    def events(self, events: Iterable[master.Event]) -> list[master.Event]:
        """Return the operator events that the caller may see, less what they may not."""
        return [shown for event in events if (shown := self._event(event))]

    def _event(self, event: master.Event) -> master.Event | None:
        if updated := event.task_updated:
            ids = updated.framework_id.value, updated.status.task_id.value
            return event if self.task_by_id(*ids) else None
        if added := event.task_added:
            ids = added.task.framework_id.value, added.task.task_id.value
            return without_secrets(event) if self.task_by_id(*ids) else None
        if removed := event.framework_removed:
            return event if self.framework(removed.framework_info) else None
        if changed := event.framework_added or event.framework_updated:
            return event if self.framework(changed.framework.framework_info) else None
        if event.agent_added and not self.all_roles:
            agent = event.agent_added.agent
            names = ("total_resources", "allocated_resources", "offered_resources")
            shown = {name: tuple(filter(self.resource, getattr(agent, name))) for name in names}
            agent = replace(agent, agent_info=self.agent_info(agent.agent_info), **shown)
            return replace(event, agent_added=master.Event.AgentAdded(agent))
        return event

    def _agent(self, snapshot: AgentSnapshot) -> AgentSnapshot:
        """Return the snapshot without the resources of roles that the caller may not see."""
        return snapshot._replace(
            info=self.agent_info(snapshot.info),
            total=self.resources(snapshot.total),
            allocated={
                framework_role: self.resources(held)
                for framework_role, held in snapshot.allocated.items()
                if self.role(framework_role.role.name)
            },
            offers=[
                offer
                for offer in snapshot.offers
                if self.role(offer.framework_role.role.name)
                and self.resources(offer.resources) == offer.resources
            ],
        )
