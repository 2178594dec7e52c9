"""What a reader may see of the master's state and events."""

from collections.abc import Iterable

from msgspec.structs import replace

from runrig._internal.auth.acls import Caller
from runrig._internal.auth.authorized_view import AuthorizedView
from runrig._internal.master.core.cluster import Cluster
from runrig._internal.master.core.records import Executor, Framework
from runrig._internal.master.core.views import AgentView
from runrig.wire import mesos
from runrig.wire._redaction import without_secrets
from runrig.wire.master import Event


class AuthorizedCluster(AuthorizedView):
    def __init__(self, cluster: Cluster, caller: Caller) -> None:
        super().__init__(caller)
        self.cluster = cluster

    def frameworks(self) -> list[Framework]:
        return [f for f in self.cluster.frameworks.values() if self.framework(f.info)]

    def completed_frameworks(self) -> list[Framework]:
        return [f for f in self.cluster.completed_frameworks if self.framework(f.info)]

    def task_lists(self, frameworks: Iterable[Framework]) -> dict[str, list[mesos.Task]]:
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

    def agents(self, only: str | None = None) -> list[AgentView]:
        agents = [agent for agent in self.cluster.agents.values() if only in (None, agent.id)]
        views = [AgentView.of(self.cluster, agent) for agent in agents]
        return views if self.all_roles else list(map(self._agent, views))

    def task_by_id(self, framework_id: str, task_id: str) -> bool:
        framework = self.cluster.frameworks.get(framework_id) or next(
            (f for f in reversed(self.cluster.completed_frameworks) if f.id == framework_id), None
        )
        if framework is None:  # It is already forgotten.
            return self.caller.may_all("view_frameworks") and self._all_tasks
        if not self.framework(framework.info):
            return False
        if self._all_tasks:
            return True
        live = framework.tasks.get(task_id)
        found = live.message if live else framework.unreachable_tasks.get(task_id)
        ended = (t for t in reversed(framework.completed_tasks) if t.task_id.value == task_id)
        task = found or next(ended, None)
        return task is not None and self.task(framework.info, task)

    def events(self, events: Iterable[Event]) -> list[Event]:
        return [shown for event in events if (shown := self._event(event))]

    def _event(self, event: Event) -> Event | None:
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
            return replace(event, agent_added=Event.AgentAdded(agent))
        return event

    def _agent(self, view: AgentView) -> AgentView:
        return view._replace(
            info=self.agent_info(view.info),
            total=self.resources(view.total),
            allocated={
                framework_role: self.resources(held)
                for framework_role, held in view.allocated.items()
                if self.role(framework_role.role.name)
            },
            offers=[
                offer
                for offer in view.offers
                if self.role(offer.framework_role.role.name)
                and self.resources(offer.resources) == offer.resources
            ],
        )
