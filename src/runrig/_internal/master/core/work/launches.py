"""Starting the tasks of a LAUNCH or LAUNCH_GROUP: each is authorized, validated and paid for."""

from collections.abc import Iterable

from msgspec.structs import replace

from runrig._internal.base.errors import Refusal
from runrig._internal.master.core import authorization
from runrig._internal.master.core.state.context import Context
from runrig._internal.master.core.state.records import Agent, Executor, Framework, Task, is_queue
from runrig._internal.master.core.work import launch_validation
from runrig._internal.master.core.work.tasks import Tasks
from runrig._internal.net.link import messages
from runrig._internal.resources import Format, Resources, quantities, to_wire, unshared
from runrig._internal.resources.wire_format import restyle
from runrig._internal.scheduling.allocator import Allocator
from runrig._internal.scheduling.holdings import passed_limit
from runrig._internal.scheduling.model import Offer
from runrig._internal.scheduling.time_limits import TimeLimits
from runrig.wire import mesos


class _NotNow(Refusal):
    """A limit or a budget forbids a task that is sound, so it may be launched again later."""


class Launcher:
    """Carries out one operation. It takes tasks in order while they fit in `left`.

    `left` is the unused part of the accepted offers, which are for one agent and one role.
    """

    def __init__(
        self,
        context: Context,
        allocator: Allocator,
        tasks: Tasks,
        framework: Framework,
        agent: Agent,
        offers: list[Offer],
        left: Resources,
    ) -> None:
        self._context = context
        self._allocator = allocator
        self._tasks = tasks
        self._framework = framework
        self._agent = agent
        self._offers = offers
        self._has_displaced = any(offer.displacer for offer in offers if offer.claimed)
        self._framework_role = offers[0].framework_role
        self._role = self._framework_role.role.name
        self._time_limits = None  # The queue applies them itself, since it knows its services.
        if allocator.ledger.roles.quotas and not is_queue(framework.info):
            self._time_limits = TimeLimits.of(self._framework_role.role)
        self.left = left
        self._new_executors: list[str] = []

    def launch(self, infos: Iterable[mesos.TaskInfo]) -> None:
        """Launch each task that can be. The others get TASK_ERROR, or at a limit TASK_DROPPED."""
        framework, admitted = self._framework, []
        for info in infos:
            reason: mesos.TaskStatusReason = "REASON_TASK_UNAUTHORIZED"
            try:
                self._authorize(info, None)
                reason = "REASON_TASK_INVALID"
                admitted.append(self._admit(info))
            except _NotNow as refusal:
                reason = "REASON_TASK_UNAUTHORIZED"
                self._tasks.refuse(framework, [info], "TASK_DROPPED", reason, str(refusal))
            except Refusal as refusal:
                self._tasks.refuse(framework, [info], "TASK_ERROR", reason, str(refusal))
        if admitted:
            self._framework_role.demand.backoff.reset()
            order = messages.LaunchTasks(
                framework.info, tuple(admitted), tuple(self._new_executors)
            )
            self._context.order(self._agent, order)

    def launch_group(self, group: mesos.Offer.Operation.LaunchGroup) -> None:
        """Launch the whole group, or none of it. One that is invalid raises `Refusal`."""
        context, framework, infos = self._context, self._framework, group.task_group.tasks
        try:
            for info in infos:
                self._authorize(info, group.executor)
        except Refusal as refusal:
            reason: mesos.TaskStatusReason = "REASON_TASK_GROUP_UNAUTHORIZED"
            self._tasks.refuse(framework, infos, "TASK_ERROR", reason, str(refusal))
            return
        executor = self._executor(group.executor)
        requested = launch_validation.check_group(group, executor)
        infos = tuple(map(self._timed, infos))
        gang_id = next((info.gang_id for info in infos if info.gang_id), None)
        if gang_id is None:  # A group ends whole, so it is one victim.
            gang_id = f"group/{context.info.id}/{context.next_serial('group')}"
        held = [resources.as_in(self.left) for resources in requested]
        try:
            self._take(held, executor, infos[0])
        except _NotNow as refusal:
            reason = "REASON_TASK_GROUP_UNAUTHORIZED"
            self._tasks.refuse(framework, infos, "TASK_DROPPED", reason, str(refusal))
            return
        admitted = [
            self._add(replace(info, gang_id=gang_id), asked, resources, executor)
            for info, asked, resources in zip(infos, requested, held, strict=True)
        ]
        self._framework_role.demand.backoff.reset()
        order = messages.LaunchGroup(
            framework.info, executor.info, tuple(admitted), bool(self._new_executors)
        )
        context.order(self._agent, order)

    def _authorize(self, info: mesos.TaskInfo, group_executor: mesos.ExecutorInfo | None) -> None:
        framework, acls = self._framework, self._context.settings.acls
        authorization.check_task(acls, framework.info, info, group_executor, framework.local_user)

    def _admit(self, info: mesos.TaskInfo) -> mesos.TaskInfo:
        asked = launch_validation.check_launch(info, self._framework, self._agent, self._role)
        if self._time_limits:
            info = self._timed(info)
        resources = asked.as_in(self.left)
        executor = self._executor(info.executor) if info.executor else None
        self._take([resources], executor, info)
        return self._add(info, asked, resources, executor)

    def _add(
        self,
        info: mesos.TaskInfo,
        asked: Resources,
        resources: Resources,
        executor: Executor | None,
    ) -> mesos.TaskInfo:
        """Record a task, and return it as its agent is to get it."""
        framework, agent, role = self._framework, self._agent, self._role
        now, priority = self._context.now, info.priority
        if self._framework_role.demand.requests:
            request = self._allocator.launched(
                self._framework_role, agent.ledger, asked, self._offers, now, user=self._owner(info)
            )
            if request and priority is None:
                priority = request.need.priority or request.need.own_priority or None
        info = replace(
            info,
            priority=priority,
            resources=to_wire(asked, Format.REFINED, role),
            executor=executor.info if executor else None,
        )
        message = self._task_message(info)
        task = Task(message, framework, agent, role, resources, now, priority or 0, info.gang_id)
        if info.job:
            task.priority_by_operator = bool(info.job.priority_by_operator)
        task.has_displaced = self._has_displaced
        self._tasks.add(task)
        return info

    def _owner(self, info: mesos.TaskInfo) -> str:
        """Return what will be the task's `Task.owner`."""
        return self._framework.owner or (info.command and info.command.user) or ""

    def _timed(self, info: mesos.TaskInfo) -> mesos.TaskInfo:
        """Return the task with its role's time limit, or refuse a longer one of its own."""
        if not (limits := self._time_limits) or limits.default is None:
            return info
        own = info.max_completion_time
        if cause := limits.refusal(own.nanoseconds / 1e9 if own else None):
            raise Refusal(f"max_completion_time: {cause}")
        limit = own or mesos.DurationInfo(min(round(limits.default * 1e9), 2**63 - 1))
        return replace(info, max_completion_time=limit, enforce_completion_time=True)

    def _executor(self, info: mesos.ExecutorInfo) -> Executor:
        """Return the running executor of that id, or else a record that is not added yet."""
        framework, role = self._framework, self._role
        resources = launch_validation.check_executor(info, framework.id, role)
        stamped = restyle(info.resources, Format.REFINED, role)
        info = replace(info, framework_id=framework.info.id, resources=stamped)
        running = self._agent.executors.get((framework.id, info.executor_id.value))
        if running is None:
            return Executor(info, framework, self._agent, role, resources.as_in(self.left))
        launch_validation.check_same_executor(running, info, resources, role)
        return running

    def _take(
        self, parts: list[Resources], executor: Executor | None, task: mesos.TaskInfo
    ) -> None:
        """Take the parts out of `left`, all or none. A new executor is paid for too, and added."""
        left = self.left
        new = executor if executor and executor not in self._framework.executors else None
        if new:
            parts = [*parts, new.resources]
        for part in parts:
            if not left.contains(part):
                raise Refusal(
                    f"resources: it needs {' and '.join(map(str, parts))}, "
                    f"but what is left of the offer is {self.left}"
                )
            left -= unshared(part)  # A shared volume serves any number of tasks.
        if self._allocator.ledger.roles.bounded:
            self._check_policy(parts, self._owner(task))
        self.left = left
        if new:
            self._tasks.add_executor(new)
            self._new_executors.append(new.info.executor_id.value)

    def _check_policy(self, parts: list[Resources], user: str) -> None:
        """Refuse what a spent budget, a user limit or a model limit forbids.

        An offer was within them when it was made, but the job queue's may go to another user.
        """
        usage = self._allocator.ledger.usage
        if spent := usage.spent_budget(self._role, user):
            whose = "" if spent.user is None else f"user {user!r} in "
            raise _NotNow(f"The budget of {spent.name} of {whose}role {spent.role!r} is spent")
        amounts = quantities.total(*map(self._agent.ledger.counted, parts))
        if passed := passed_limit(self._framework_role.role, user, amounts, usage.held):
            whose = "" if passed.user is None else f"user {user!r} in "
            limit = quantities.to_text({passed.name: passed.limit})
            raise _NotNow(f"It would take {whose}role {passed.role!r} past the limit of {limit}")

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
