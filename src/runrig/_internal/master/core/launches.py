"""Admitting the tasks of a LAUNCH or LAUNCH_GROUP."""

from collections.abc import Iterable

from msgspec.structs import replace

from runrig._internal.base.errors import Refusal
from runrig._internal.master.core import authorization, group_validation, task_validation, tasks
from runrig._internal.master.core.cluster import Cluster
from runrig._internal.master.core.records import Agent, Executor, Framework, Task, is_queue
from runrig._internal.net.link import messages
from runrig._internal.resources import Format, Resources, to_wire, unshared
from runrig._internal.resources.wire_format import restyle
from runrig._internal.scheduling.model import Offer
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
        cluster.count_task(framework, state)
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
        self._framework_role = offers[0].framework_role
        self._role = self._framework_role.role.name
        self.left = left
        self._new_executors: list[str] = []

    def launch(self, infos: Iterable[mesos.TaskInfo]) -> None:
        cluster, framework, admitted = self._cluster, self._framework, []
        for info in infos:
            reason: mesos.TaskStatusReason = "REASON_TASK_UNAUTHORIZED"
            try:
                authorization.check_task(
                    cluster.config.acls, framework.info, info, local_user=framework.local_user
                )
                reason = "REASON_TASK_INVALID"
                admitted.append(self._admit(info))
            except Refusal as refusal:
                refuse(cluster, framework, [info], "TASK_ERROR", reason, str(refusal))
        if admitted:
            order = messages.Launch(framework.info, tuple(admitted), tuple(self._new_executors))
            cluster.outbox.order(self._agent, order)

    def launch_group(self, group: mesos.Offer.Operation.LaunchGroup) -> None:
        """All of it, or it raises `Refusal` having changed nothing."""
        framework, infos = self._framework, group.task_group.tasks
        try:
            for info in infos:
                authorization.check_task(
                    self._cluster.config.acls,
                    framework.info,
                    info,
                    group.executor,
                    framework.local_user,
                )
        except Refusal as refusal:
            reason: mesos.TaskStatusReason = "REASON_TASK_GROUP_UNAUTHORIZED"
            refuse(self._cluster, framework, infos, "TASK_ERROR", reason, str(refusal))
            return
        executor = self._executor(group.executor)
        group_validation.check_group_executor(group.executor, executor.resources)
        members = {info.task_id.value: self._check_member(info, group.executor) for info in infos}
        if not infos or len(members) < len(infos):
            raise Refusal("task_group needs at least one task, and each an id of its own")
        executor_id = executor.info.executor_id
        earlier = [t.message for t in self._agent.tasks.values() if t.framework is framework]
        group_validation.check_cgroups_agree(
            [*infos, *(task for task in earlier if task.executor_id == executor_id)]
        )
        gang_id = group_validation.gang_of(infos)
        if gang_id is None:  # A group ends whole, so it is one victim.
            gang_id = f"group/{self._cluster.info.id}/{self._cluster.next_serial('group')}"
        held = [asked.as_in(self.left) for asked in members.values()]
        self._take(held, executor)
        admitted = [
            self._add(replace(info, gang_id=gang_id), asked, resources, executor)
            for info, asked, resources in zip(infos, members.values(), held, strict=True)
        ]
        order = messages.LaunchGroup(
            framework.info, executor.info, tuple(admitted), bool(self._new_executors)
        )
        self._cluster.outbox.order(self._agent, order)

    def _check_member(self, info: mesos.TaskInfo, executor: mesos.ExecutorInfo) -> Resources:
        try:
            group_validation.check_member(info, executor)
            return self._check(replace(info, executor=None), in_group=True)
        except Refusal as refusal:
            raise Refusal(f"Task {info.task_id.value[:300]!r} is invalid: {refusal}") from None

    def _admit(self, info: mesos.TaskInfo) -> mesos.TaskInfo:
        asked = self._check(info)
        if info.executor and info.executor.type == "DEFAULT":
            raise Refusal("The DEFAULT executor runs only task groups; use LAUNCH_GROUP")
        resources = asked.as_in(self.left)
        executor = self._executor(info.executor) if info.executor else None
        self._take([resources], executor)
        return self._add(info, asked, resources, executor)

    def _check(self, info: mesos.TaskInfo, *, in_group: bool = False) -> Resources:
        framework, agent = self._framework, self._agent
        task_validation.check_job(info, by_queue=is_queue(framework.info), in_group=in_group)
        asked = task_validation.check_task(info, self._role, in_group=in_group)
        task_id = info.task_id.value
        if info.agent_id.value != agent.id:
            raise Refusal(f"agent_id is {info.agent_id.value!r}, but the offer is for {agent.id!r}")
        if (
            task_id in framework.tasks
            or task_id in framework.unreachable_tasks
            or (framework.id, task_id) in agent.tasks
        ):
            raise Refusal(f"task_id {task_id!r} is in use until that task's end is acknowledged")
        return asked

    def _add(
        self,
        info: mesos.TaskInfo,
        asked: Resources,
        resources: Resources,
        executor: Executor | None,
    ) -> mesos.TaskInfo:
        """Return the task as its agent is to get it."""
        framework, agent, role = self._framework, self._agent, self._role
        cluster, priority = self._cluster, info.priority
        if self._framework_role.demand.requests:
            request = cluster.allocator.launched(
                self._framework_role, agent.ledger, asked, self._offers, cluster.now
            )
            if request and priority is None:
                priority = request.need.priority or None
        self._framework_role.demand.backoff.reset()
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

    def _take(self, parts: list[Resources], executor: Executor | None) -> None:
        """An executor that is not running yet is paid for too."""
        left, new = self.left, executor if executor not in self._framework.executors else None
        if new:
            parts = [*parts, new.resources]
        for part in parts:
            if not left.contains(part):
                raise Refusal(
                    f"resources: it needs {' and '.join(map(str, parts))}, "
                    f"but what is left of the offer is {self.left}"
                )
            left -= unshared(part)  # A shared volume serves any number of tasks.
        self.left = left
        if new:
            tasks.add_executor(self._cluster, new)
            self._new_executors.append(new.info.executor_id.value)

    def _task_message(self, info: mesos.TaskInfo) -> mesos.Task:
        framework_id, agent_id = self._framework.info.id, self._agent.info.id
        command = info.command or (info.executor and info.executor.command)
        assert framework_id and agent_id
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
            user=command.user if command else None,
            limits=info.limits,
        )
