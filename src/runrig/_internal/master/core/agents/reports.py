"""Taking what a registering agent reports as the truth about it.

The master stores no task, so this is how a new master learns of them all. For an agent that it
already has, it is how both sides make up for what was lost with the link.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from runrig._internal.master.core.agents.conditions import Conditions
from runrig._internal.master.core.frameworks.subscriptions import Subscriptions
from runrig._internal.master.core.state.context import Context
from runrig._internal.master.core.state.framework_messages import latest_status, repeated_status
from runrig._internal.master.core.state.framework_registry import FrameworkRegistry
from runrig._internal.master.core.state.records import (
    Agent,
    Executor,
    Operation,
    Task,
    is_queue,
    roles_of,
)
from runrig._internal.master.core.state.registry import StoredFramework
from runrig._internal.master.core.work.charges import Charges
from runrig._internal.master.core.work.operations import Operations
from runrig._internal.master.core.work.tasks import Tasks
from runrig._internal.net.link import messages
from runrig._internal.net.link.held_spans import HeldSpan, times_of
from runrig._internal.resources import (
    NOTHING,
    Quantities,
    ResourceError,
    Resources,
    from_wire,
    quantities,
)
from runrig._internal.resources.gpus import models_of, with_models
from runrig._internal.resources.names import role_problem
from runrig.wire import mesos
from runrig.wire.states import TERMINAL_TASK_STATES


class _Reported(NamedTuple):
    """A task or an executor, with what it holds."""

    message: mesos.Task | mesos.ExecutorInfo
    role: str | None
    resources: Resources


class AgentReport(NamedTuple):
    """The contents of a `Register`, checked. Keys are as in `Agent`."""

    total: Resources
    frameworks: dict[str, mesos.FrameworkInfo]
    tasks: dict[tuple[str, str], _Reported]
    executors: dict[tuple[str, str], _Reported]
    operations: dict[bytes, mesos.Operation]
    priorities: dict[tuple[str, str], messages.TaskPriority]
    held_spans: tuple[HeldSpan, ...]


def read_report(register: messages.Register) -> AgentReport:
    """Return what an agent reports, or raise `ResourceError` if it does not add up."""
    total = from_wire(register.total)
    if not (register.frameworks or register.tasks or register.executors or register.operations):
        return AgentReport(total, {}, {}, {}, {}, {}, register.held_spans)  # As most new ones do.
    infos = {info.id.value: info for info in register.frameworks if info.id}

    def reported(message: mesos.Task | mesos.ExecutorInfo) -> _Reported:
        ended = isinstance(message, mesos.Task) and message.state in TERMINAL_TASK_STATES
        resources = NOTHING if ended else from_wire(message.resources).as_in(total)
        return _Reported(message, _role_in(message.resources), resources)

    report = AgentReport(
        total,
        infos,
        {(t.framework_id.value, t.task_id.value): reported(t) for t in register.tasks},
        {
            (e.framework_id.value, e.executor_id.value): reported(e)
            for e in register.executors
            if e.framework_id
        },
        {operation.uuid.value: operation for operation in register.operations},
        {(s.framework_id, s.task_id): s for s in register.task_priorities},
        register.held_spans,
    )
    left = total
    for (framework_id, name), (_, role, resources) in (
        *report.tasks.items(),
        *report.executors.items(),
    ):
        if framework_id not in infos or (resources and (not role or role_problem(role))):
            raise ResourceError(f"{name!r} is reported without its framework or a valid role")
        left -= resources
        if not resources.plain:
            left += resources.where(lambda kind: kind.shared)
    for info in infos.values():
        if problem := next(filter(None, map(role_problem, roles_of(info))), None):
            raise ResourceError(problem)
    return report


def _role_in(resources: Iterable[mesos.Resource]) -> str | None:
    for resource in resources:
        if resource.allocation_info:
            return resource.allocation_info.role
    return None


class Adopter:
    """Brings the master's picture of an agent into line with its report."""

    def __init__(
        self,
        context: Context,
        frameworks: FrameworkRegistry,
        subscriptions: Subscriptions,
        tasks: Tasks,
        operations: Operations,
        conditions: Conditions,
        charges: Charges,
    ) -> None:
        self._context = context
        self._frameworks = frameworks
        self._subscriptions = subscriptions
        self._tasks = tasks
        self._operations = operations
        self._conditions = conditions
        self._charges = charges

    def unknown_frameworks(self, report: AgentReport) -> dict[str, StoredFramework]:
        """Return the frameworks that have work on the agent, and of which there is no record."""
        if not report.frameworks:
            return {}
        frameworks = self._frameworks
        working = dict.fromkeys(key[0] for key in (*report.tasks, *report.executors))
        return {
            name: frameworks.stored_form(
                report.frameworks[name], local_user=None, by_operator=False
            )
            for name in working
            if name not in frameworks.registered and name not in frameworks.removed_ids
        }

    def adopt(self, agent: Agent, report: AgentReport, *, was_recovered: bool) -> None:
        """Adopt the report of an agent that has no offers, and send it what it may have missed.

        Unless it `was_recovered`, frameworks took its unknown tasks for lost, and are told.
        """
        tasks, frameworks = self._tasks, self._frameworks.registered
        for stored in self.unknown_frameworks(report).values():
            self._subscriptions.recover(stored)
        self._drop_what_is_missing(agent, report)
        # With everything freed, the total can be replaced whatever the difference is.
        for task in agent.tasks.values():
            tasks.free(task)
        earlier_roles = {key: executor.role for key, executor in agent.executors.items()}
        for executor in list(agent.executors.values()):
            tasks.forget_executor(executor)
        self._conditions.replace_total(agent, report.total)

        of_removed: dict[str, Resources] = {}
        for key, (message, role, resources) in (*report.executors.items(), *report.tasks.items()):
            if (framework := frameworks.get(key[0])) is None:
                of_removed[key[0]] = of_removed.get(key[0], NOTHING) + resources
            elif isinstance(message, mesos.ExecutorInfo):
                # An executor without resources names no role, but its tasks did.
                role = role or earlier_roles.get(key) or next(iter(roles_of(framework.info)), "*")
                tasks.add_executor(Executor(message, framework, agent, role, resources))
            elif known := agent.tasks.get(key):
                self._tell_queue_of_end(known, message)
                if known.message.state not in TERMINAL_TASK_STATES:
                    tasks.restore(known, message.state, resources)
            else:
                task = Task(message, framework, agent, role or "*", resources, self._start(message))
                if reported := report.priorities.get(key):
                    task.priority, task.gang_id = reported.priority, reported.gang_id
                    task.priority_by_operator = reported.by_operator
                self._adopt_task(task, was_recovered)
        if (since := self._charges.agent_returned(agent.id)) is not None and was_recovered:
            self._charge_since(since, agent, report)
        for framework_id, resources in of_removed.items():
            tasks.shut_down_framework(agent, framework_id, resources)
        for operation in report.operations.values():
            owner = frameworks.get(operation.framework_id.value) if operation.framework_id else None
            self._operations.add(Operation(operation, owner, agent))
        for framework_id, known_there in report.frameworks.items():
            if (framework := frameworks.get(framework_id)) and framework.info != known_there:
                self._context.order(agent, messages.UpdateFramework(framework.info))

    def _charge_since(self, since: float, agent: Agent, report: AgentReport) -> None:
        """Charge what was held on the agent from `since` until now, while no master could."""
        now, frameworks = self._context.now, self._frameworks.registered
        # By role, user, start and end, which as a rule many tasks have in common.
        held: defaultdict[tuple[str, str, float, float], Quantities] = defaultdict(dict)

        def add(
            user: str, resources: tuple[mesos.Resource, ...], began: float, ended: float | None
        ) -> None:
            start, end = max(since, began), now if ended is None else ended
            if start < end and (role := _role_in(resources)) and not role_problem(role):
                with contextlib.suppress(ResourceError):  # Only those of live work were checked.
                    amounts = from_wire(resources).scalars
                    quantities.add(held[role, user, start, end], amounts)

        for task in agent.tasks.values():
            if not (times := times_of(task.message.statuses)):
                continue
            if task.resources and times[0] <= since:
                quantities.add(held[task.role, task.owner, since, now], task.resources.scalars)
            else:
                add(task.owner, task.message.resources, *times)
        for each in report.held_spans:
            if framework := frameworks.get(each.framework_id):
                user = framework.owner or each.user or ""  # As in `Task.owner`.
                add(user, each.resources, each.began_at, each.ended_at)
        models = models_of(agent.info) if held else ()
        for (role, user, start, end), amounts in held.items():
            self._charges.meter.charge(role, user, with_models(amounts, models), start, end)

    def _drop_what_is_missing(self, agent: Agent, report: AgentReport) -> None:
        tasks = self._tasks
        reason: mesos.TaskStatusReason = "REASON_AGENT_RESTARTED"
        text = "Its agent came back without it"
        for key, task in list(agent.tasks.items()):
            if key not in report.tasks:
                state: mesos.TaskState = "TASK_GONE" if task.message.statuses else "TASK_DROPPED"
                tasks.give_up(task, state, reason, text)
        for framework, task_id in tasks.unreachable_on(agent.id):
            if (framework.id, task_id) not in report.tasks:
                status = tasks.end_unreachable(framework, task_id, "TASK_GONE", reason, text)
                if status.state != "TASK_LOST":  # That was said when the agent fell silent.
                    self._context.tell_status(framework, status)
        for key in [key for key in agent.executors if key not in report.executors]:
            tasks.executor_exited(agent, messages.ExecutorExited(*key))
        for uuid, operation in list(agent.operations.items()):
            if uuid in report.operations:
                self._operations.forget(operation)
            else:
                self._operations.give_up(
                    operation, "OPERATION_DROPPED", "It did not reach the agent"
                )
        for framework_id in list(agent.terminating):
            tasks.framework_ended(agent, framework_id)

    def _start(self, task: mesos.Task) -> float:
        """Return when a task started: at its first status, if the agent's clock can be believed."""
        began, now = task.statuses[0].timestamp if task.statuses else None, self._context.now
        return began if began and 0 < began < now else now

    def _adopt_task(self, task: Task, was_recovered: bool) -> None:
        """Add a task that the master did not have."""
        framework, message = task.framework, task.message
        self._tasks.add(task)
        if task.is_superseded:
            self._tasks.kill(task, None)
            return
        if message.task_id.value in framework.unreachable_tasks:
            self._tasks.pop_unreachable(framework, message.task_id.value)
        self._tell_queue_of_end(task, message)
        if not was_recovered and task.resources:  # If it has ended, its own update will follow.
            status = latest_status(
                self._context.now, message, "REASON_AGENT_REREGISTERED", "Its agent has returned"
            )
            self._context.tell_status(framework, status)

    def _tell_queue_of_end(self, task: Task, reported: mesos.Task) -> None:
        """Pass the final status of a job's task to the queue at once.

        The agent's own update may wait behind others, while the queue starts a replacement.
        """
        has_ended = reported.state in TERMINAL_TASK_STATES
        if not has_ended or task.is_superseded or not is_queue(task.framework.info):
            return
        if final := next((s for s in reported.statuses if s.state == reported.state), None):
            task.final_status = final
            status = repeated_status(final, "REASON_AGENT_REREGISTERED")
            self._context.tell_status(task.framework, status)
