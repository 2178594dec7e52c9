"""Admitting the tasks of a LAUNCH."""

from collections.abc import Iterable

from msgspec.structs import replace

from runrig.allocation.ledger import Offer, unshared
from runrig.errors import Refusal
from runrig.link import messages
from runrig.master.core import task_validation, tasks
from runrig.master.core.cluster import Cluster
from runrig.master.core.records import Agent, Executor, Framework, Task
from runrig.resources import Format, Resources, to_wire
from runrig.resources.wire_format import restyle
from runrig.wire import mesos


def refuse(
    cluster: Cluster,
    framework: Framework,
    infos: Iterable[mesos.TaskInfo],
    state: mesos.TaskState,
    reason: mesos.TaskStatusReason,
    text: str,
) -> None:
    state = tasks.state_for(framework, state)
    for info in infos:
        cluster.task_states[state] += 1
        cluster.outbox.tell_status(
            framework, tasks.master_status(cluster.now, info, state, reason, text)
        )


class Launcher:
    """Takes tasks in order while they fit in `left`, the unused part of the accepted offers."""

    def __init__(
        self,
        cluster: Cluster,
        framework: Framework,
        agent: Agent,
        offers: list[Offer],
        left: Resources,
    ) -> None:
        self._cluster = cluster
        self._framework = framework
        self._agent = agent
        self._offers = offers
        self._bidder = offers[0].bidder
        self._role = self._bidder.role.name
        self.left = left
        self._new_executors: list[str] = []

    def launch(self, infos: Iterable[mesos.TaskInfo]) -> None:
        cluster, framework, admitted = self._cluster, self._framework, []
        for info in infos:
            try:
                admitted.append(self._admit(info))
            except Refusal as refusal:
                refuse(
                    cluster, framework, [info], "TASK_ERROR", "REASON_TASK_INVALID", str(refusal)
                )
        if admitted:
            order = messages.Launch(framework.info, tuple(admitted), tuple(self._new_executors))
            cluster.outbox.order(self._agent, order)

    def _admit(self, info: mesos.TaskInfo) -> mesos.TaskInfo:
        """Return the task as its agent is to get it."""
        framework, agent, role = self._framework, self._agent, self._role
        asked = task_validation.check_task(info, role)
        task_id = info.task_id.value
        if info.agent_id.value != agent.id:
            raise Refusal(f"agent_id is {info.agent_id.value!r}, but the offer is for {agent.id!r}")
        if (
            task_id in framework.tasks
            or task_id in framework.unreachable_tasks
            or (framework.id, task_id) in agent.tasks
        ):
            raise Refusal(f"task_id {task_id!r} is in use until that task's end is acknowledged")
        resources = asked.as_in(self.left)
        executor = self._executor(info.executor) if info.executor else None
        if executor and executor not in framework.executors:
            self._take(resources, executor.resources)
            tasks.add_executor(self._cluster, executor)
            self._new_executors.append(executor.info.executor_id.value)
        else:
            self._take(resources)
        cluster, priority = self._cluster, info.priority
        if self._bidder.demand.requests:
            request = cluster.allocator.launched(
                self._bidder, agent.ledger, asked, self._offers, cluster.now
            )
            if request and priority is None:
                priority = request.need.priority or None
        self._bidder.demand.backoff.reset()
        info = replace(
            info,
            priority=priority,
            resources=to_wire(asked, Format.REFINED, role),
            executor=executor.info if executor else None,
        )
        message = self._task_message(info)
        tasks.add(
            cluster,
            Task(
                message, framework, agent, role, resources, cluster.now, priority or 0, info.gang_id
            ),
        )
        return info

    def _executor(self, info: mesos.ExecutorInfo) -> Executor:
        framework, role = self._framework, self._role
        resources = task_validation.check_executor(info, framework.id, role)
        stamped = restyle(info.resources, Format.REFINED, role)
        info = replace(info, framework_id=framework.info.id, resources=stamped)
        running = self._agent.executors.get((framework.id, info.executor_id.value))
        if running is None:
            return Executor(info, framework, self._agent, role, resources.as_in(self.left))
        same_resources = resources.as_in(running.resources) == running.resources
        if not same_resources or replace(info, resources=running.info.resources) != running.info:
            raise Refusal(f"executor {info.executor_id.value!r} is running with another definition")
        if running.role != role:
            raise Refusal(f"executor {info.executor_id.value!r} runs in the role {running.role!r}")
        return running

    def _take(self, *parts: Resources) -> None:
        left = self.left
        for part in parts:
            if not left.contains(part):
                raise Refusal(
                    f"resources: the task needs {Resources.sum(parts)}, "
                    f"but what is left of the offer is {self.left}"
                )
            left -= unshared(part)  # A shared volume serves any number of tasks.
        self.left = left

    def _task_message(self, info: mesos.TaskInfo) -> mesos.Task:
        framework_id, agent_id = self._framework.info.id, self._agent.info.id
        command = info.executor.command if info.executor else info.command
        assert framework_id and agent_id and command
        return mesos.Task(
            info.name,
            info.task_id,
            framework_id,
            agent_id,
            "TASK_STAGING",
            executor_id=info.executor.executor_id if info.executor else None,
            resources=info.resources,
            labels=info.labels,
            discovery=info.discovery,
            container=info.container,
            health_check=info.health_check,
            kill_policy=info.kill_policy,
            user=command.user,
            limits=info.limits,
        )
