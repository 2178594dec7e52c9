"""Tasks and executors, from their launch until they are forgotten.

The master stores no task. Its agent repeats each status update until the framework acknowledges
it, and the master passes both on. An update also carries the task's latest state, which may be
ahead of the status, so resources are freed when the task ends and not when the framework has
caught up. The task is forgotten when its terminal status is acknowledged.

If its agent will say no more, the master gives the task up with a status of its own. One that is
given up as unreachable stays listed with its framework, since the agent may bring it back.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from runrig._internal.master.core.state.agent_registry import AgentRegistry
from runrig._internal.master.core.state.context import Context
from runrig._internal.master.core.state.framework_messages import (
    master_status,
    repeated_status,
    state_for,
)
from runrig._internal.master.core.state.framework_registry import FrameworkRegistry
from runrig._internal.master.core.state.records import (
    Agent,
    Executor,
    Framework,
    Task,
    is_queue,
    time_info,
)
from runrig._internal.master.core.work.offers import Offers
from runrig._internal.master.core.work.use import UseReports
from runrig._internal.net.link import messages
from runrig._internal.resources import NOTHING, Resources, unshared
from runrig._internal.scheduling.allocator import Allocator
from runrig._internal.scheduling.preemption.preemptor import Preemptor
from runrig.wire import master, mesos
from runrig.wire.scheduler import Call, Event, TaskAmendment
from runrig.wire.states import TERMINAL_TASK_STATES

_STATUSES_KEPT = 10
_BUSY_SECONDS = 2.0


class Tasks:
    """Owns the tasks and executors of every agent and framework, and their allocations."""

    def __init__(
        self,
        context: Context,
        allocator: Allocator,
        preemptor: Preemptor,
        agents: AgentRegistry,
        frameworks: FrameworkRegistry,
        offers: Offers,
        use: UseReports,
    ) -> None:
        self._context = context
        self._use = use
        self._allocator = allocator
        self._preemptor = preemptor
        self._agents = agents
        self._frameworks = frameworks
        self._offers = offers
        # By agent id: the framework and the id of each task that became unreachable with it.
        self._unreachable: dict[str, dict[tuple[Framework, str], None]] = {}

    # Starting

    def add(self, task: Task) -> None:
        message, framework, agent = task.message, task.framework, task.agent
        agent.tasks[framework.id, message.task_id.value] = task
        framework.tasks.setdefault(message.task_id.value, task)
        self._allocate(task)
        self._count(framework, message.state)
        self._offers.workload_changed(agent)
        if (announcements := self._context.announcements) is not None:
            added = master.Event.TaskAdded(message)
            announcements.append(master.Event(type="TASK_ADDED", task_added=added))

    def refuse(
        self,
        framework: Framework,
        infos: Iterable[mesos.TaskInfo],
        state: mesos.TaskState,
        reason: mesos.TaskStatusReason,
        text: str,
    ) -> None:
        """Tell the framework that these tasks were not launched."""
        state = state_for(framework, state)
        for info in infos:
            self._count(framework, state)
            status = master_status(self._context.now, info, state, reason, text)
            self._context.tell_status(framework, status)

    def restore(self, task: Task, state: mesos.TaskState, resources: Resources) -> None:
        """Give a task that was freed the state and resources that its returning agent reports."""
        self._count(task.framework, task.message.state, -1)
        self._count(task.framework, state)
        task.message, task.resources = replace(task.message, state=state), resources
        self._allocate(task)
        if task.kill:
            self._context.order(task.agent, task.kill)

    def _allocate(self, task: Task) -> None:
        message, framework, agent = task.message, task.framework, task.agent
        owner = task.owner
        holder = self._allocator.allocate(
            framework.id, task.role, agent.ledger, task.resources, owner
        )
        if holder and self._preemptor.tracks_work:
            executor = message.executor_id and agent.executors.get(
                (framework.id, message.executor_id.value)
            )
            priority = own = 0
            if task.priority:
                priority, own = framework.split_priority(task.priority, task.priority_by_operator)
            task.part = self._preemptor.workload.add_task(
                holder,
                message.task_id.value,
                agent.ledger,
                task.resources,
                task.started_at,
                user=owner,
                priority=priority,
                own_priority=own,
                has_displaced=task.has_displaced,
                gang_id=task.gang_id,
                executor=executor.part if executor else None,
            )
            if isinstance(task.kill, messages.Preempt):
                self._preemptor.workload.mark_leaving(task.part)

    def _count(self, framework: Framework, state: str, change: int = 1) -> None:
        self._context.stats.task_states[state] += change
        framework.stats.task_states[state] += change

    def amend(self, task: Task, amendment: TaskAmendment) -> None:
        """Give a task a new priority, and pass that and its time limit on to its agent."""
        task.priority = amendment.priority or 0
        task.priority_by_operator = bool(amendment.priority_by_operator)
        if task.part:
            priorities = task.framework.split_priority(task.priority, task.priority_by_operator)
            self._preemptor.set_priority(task.part, *priorities)
        self._context.order(task.agent, messages.Amend(task.framework.id, amendment))

    # Status updates

    def receive_update(self, agent: Agent, update: messages.StatusUpdate) -> None:
        """Record an agent's status update, and pass it to the framework or acknowledge it."""
        status = update.status
        task = agent.tasks.get((update.framework_id, status.task_id.value))
        if status.use:
            if task:
                self._use.count(task, status.use)
            if not (task and is_queue(task.framework.info)):
                status = replace(status, use=None)
        if not status.uuid:  # The agent does not have the task, and will say no more of it.
            if task:
                reason = status.reason or "REASON_TASK_UNKNOWN"
                self.give_up(task, status.state, reason, status.message or "")
            return
        if task and task.final_status and status.state not in TERMINAL_TASK_STATES:
            # The queue has been told of the end that waits behind this one.
            self._acknowledge_to(agent, update.framework_id, status.task_id, status.uuid)
            return
        if task:
            before = task.message
            if status.state in TERMINAL_TASK_STATES and is_queue(task.framework.info):
                task.final_status = status
            self._record(task, status, update.latest_state)
            has_just_ended = before.state != task.message.state and not task.resources
            if before.status_update_uuid != status.uuid:
                task.update_number = task.framework.updates_sent = task.framework.updates_sent + 1
            elif has_just_ended:
                return  # It was repeated only to free the resources.
            elif self._is_catching_up_to(task):
                return
        framework = self._frameworks.registered.get(update.framework_id)
        if framework and framework.tasks.get(status.task_id.value) is task:
            self._context.tell_status(framework, status)
        else:  # It is for nobody, or would be taken for news of another task.
            self._acknowledge_to(agent, update.framework_id, status.task_id, status.uuid)

    def _is_catching_up_to(self, task: Task) -> bool:
        """Return whether the framework is busy with earlier updates than this task's.

        Repeats would only put it further behind.
        """
        framework = task.framework
        is_busy = self._context.now - framework.acknowledged_at < _BUSY_SECONDS
        return is_busy and framework.acknowledged_up_to < task.update_number

    def _record(self, task: Task, status: mesos.TaskStatus, latest: mesos.TaskState) -> None:
        """Add a status to the task, and move it to its `latest` state unless it has ended."""
        old = task.message
        state = old.state if old.state in TERMINAL_TASK_STATES else latest
        statuses, kept = old.statuses, status
        if status.data or status.peak_memory_bytes is not None or status.use:
            kept = replace(status, data=None, peak_memory_bytes=None, use=None)  # Not for readers.
        if statuses and statuses[-1].state == status.state:
            statuses = statuses[:-1]
        task.message = replace(
            old,
            state=state,
            statuses=(*statuses[1 - _STATUSES_KEPT :], kept),
            status_update_state=status.state,
            status_update_uuid=status.uuid,
        )
        if state != old.state:
            for counts in (self._context.stats.task_states, task.framework.stats.task_states):
                counts[old.state] -= 1
                counts[state] += 1
            if state in TERMINAL_TASK_STATES:
                self.free(task)
        announcements = self._context.announcements
        if announcements is not None and (
            state != old.state or status.uuid != old.status_update_uuid
        ):
            updated = master.Event.TaskUpdated(old.framework_id, status, state)
            announcements.append(master.Event(type="TASK_UPDATED", task_updated=updated))

    def acknowledge(self, framework: Framework, call: Call.Acknowledge) -> None:
        task = framework.tasks.get(call.task_id.value)
        if task and task.update_number > framework.acknowledged_up_to:
            framework.acknowledged_up_to = task.update_number
            framework.acknowledged_at = self._context.now
        agent = self._agents.registered.get(call.agent_id.value)
        if agent and agent.link is not None:  # Otherwise the update will come again.
            self._acknowledge_to(agent, framework.id, call.task_id, call.uuid, bool(call.resume))

    def _acknowledge_to(
        self,
        agent: Agent,
        framework_id: str,
        task_id: mesos.TaskID,
        uuid: bytes,
        resume: bool = False,
    ) -> None:
        """Acknowledge an update to its agent, and forget the task if that was its last."""
        self._context.order(agent, messages.Acknowledge(framework_id, task_id.value, uuid, resume))
        if task := agent.tasks.get((framework_id, task_id.value)):
            message = task.message
            if (
                message.status_update_uuid == uuid
                and message.status_update_state in TERMINAL_TASK_STATES
            ):
                self._forget(task)
                task.framework.completed_tasks.append(message)

    # Ending

    def kill(self, task: Task, policy: mesos.KillPolicy | None) -> None:
        order = messages.Kill(task.framework.id, task.message.task_id.value, policy)
        self._context.order(task.agent, order)
        if task.part and task.kill is None:
            self._preemptor.expect_end(task.part, self._context.now)
        if not isinstance(task.kill, messages.Preempt):
            task.kill = order

    def preempt(self, task: Task, text: str) -> None:
        """Kill a task for preemption. `text` becomes the message of its last status."""
        grace = self._context.settings.preemption.max_kill_grace
        task.kill = messages.Preempt(task.framework.id, task.message.task_id.value, text, grace)
        self._context.order(task.agent, task.kill)

    def free(self, task: Task) -> None:
        """Return the task's resources to the allocator, unless that has been done."""
        if task.resources is NOTHING:
            return
        if task.counted_use is not None:
            self._use.forget(task)
        if task.part:
            self._preemptor.workload.remove(task.part)
            task.part = None
        self._allocator.release(
            task.framework.id, task.role, task.agent.ledger, task.resources, task.owner
        )
        task.resources = NOTHING
        self._context.outbox.changes.allocations[task.agent.id] = None

    def give_up(
        self, task: Task, state: mesos.TaskState, reason: mesos.TaskStatusReason, text: str
    ) -> None:
        """End a task with a status of the master's, because its agent will not report on it."""
        framework, message, now = task.framework, task.message, self._context.now
        status = master_status(now, message, state_for(framework, state), reason, text)
        status = replace(status, executor_id=message.executor_id)
        if task.final_status:
            status = repeated_status(task.final_status, None)
        elif message.state in TERMINAL_TASK_STATES:  # Its outcome is known, so that is not lost.
            status = replace(status, state=message.state)
        elif state == "TASK_UNREACHABLE":
            status = replace(status, unreachable_time=time_info(now))
        if not task.is_superseded:
            self._context.tell_status(framework, status)
        self._record(task, status, status.state)
        if status.unreachable_time and not task.is_superseded:
            self._add_unreachable(framework, task.message)
        else:
            framework.completed_tasks.append(task.message)
        self._forget(task)

    def _forget(self, task: Task) -> None:
        task_id = task.message.task_id.value
        self.free(task)
        if task.message.state not in TERMINAL_TASK_STATES:
            self._count(task.framework, task.message.state, -1)
        if not task.is_superseded:
            del task.framework.tasks[task_id]
        del task.agent.tasks[task.framework.id, task_id]
        self._offers.workload_changed(task.agent)

    # Unreachable tasks

    def unreachable_on(self, agent_id: str) -> list[tuple[Framework, str]]:
        """Return the framework and the id of each task that became unreachable with the agent."""
        return list(self._unreachable.get(agent_id, ()))

    def _add_unreachable(self, framework: Framework, task: mesos.Task) -> None:
        task_id, most = (
            task.task_id.value,
            self._context.settings.max_unreachable_tasks_per_framework,
        )
        framework.unreachable_tasks[task_id] = task
        self._unreachable.setdefault(task.agent_id.value, {})[framework, task_id] = None
        if len(framework.unreachable_tasks) > most:
            self.pop_unreachable(framework, next(iter(framework.unreachable_tasks)))

    def pop_unreachable(self, framework: Framework, task_id: str) -> mesos.Task:
        """Take a task off the list of the unreachable, and return it."""
        task = framework.unreachable_tasks.pop(task_id)
        on_its_agent = self._unreachable[task.agent_id.value]
        del on_its_agent[framework, task_id]
        if not on_its_agent:
            del self._unreachable[task.agent_id.value]
        return task

    def end_unreachable(
        self,
        framework: Framework,
        task_id: str,
        state: mesos.TaskState,
        reason: mesos.TaskStatusReason,
        text: str,
    ) -> mesos.TaskStatus:
        """End an unreachable task, and return its last status, which is not sent."""
        task = self.pop_unreachable(framework, task_id)
        status = master_status(self._context.now, task, state_for(framework, state), reason, text)
        status = replace(status, executor_id=task.executor_id)
        if task.state not in TERMINAL_TASK_STATES:
            task = replace(task, state=status.state, statuses=(*task.statuses, status))
            self._count(framework, status.state)
            updated = master.Event.TaskUpdated(task.framework_id, status, status.state)
            self._context.announce(lambda: master.Event(type="TASK_UPDATED", task_updated=updated))
        framework.completed_tasks.append(task)
        return status

    # Executors

    def add_executor(self, executor: Executor) -> None:
        framework, agent, name = executor.framework, executor.agent, executor.info.executor_id.value
        agent.executors[framework.id, name] = executor
        framework.executors[executor] = None
        self._allocator.allocate(
            framework.id, executor.role, agent.ledger, executor.resources, framework.owner
        )
        if executor.resources and self._preemptor.tracks_work:
            framework_role = self._allocator.ledger.framework_role(framework.id, executor.role)
            executor.part = self._preemptor.workload.add_executor(
                framework_role, name, agent.ledger, executor.resources, self._context.now
            )
        self._offers.workload_changed(agent)

    def forget_executor(self, executor: Executor) -> None:
        if executor.part:
            self._preemptor.workload.remove(executor.part)
        framework, agent = executor.framework, executor.agent
        del agent.executors[framework.id, executor.info.executor_id.value]
        del framework.executors[executor]
        self._allocator.release(
            framework.id, executor.role, agent.ledger, executor.resources, framework.owner
        )
        self._offers.workload_changed(agent)

    def executor_exited(self, agent: Agent, exited: messages.ExecutorExited) -> None:
        if executor := agent.executors.get((exited.framework_id, exited.executor_id)):
            self.forget_executor(executor)
            failure = Event.Failure(agent.info.id, executor.info.executor_id, exited.wait_status)
            self._context.tell(executor.framework, Event(type="FAILURE", failure=failure))

    # What is left of a removed framework

    def shut_down_framework(self, agent: Agent, framework_id: str, held: Resources) -> None:
        """Have the agent end a framework's processes, and keep `held` out of offers meanwhile."""
        agent.terminating[framework_id] = held
        self._allocator.withhold(agent.ledger, unshared(held))
        self._context.order(agent, messages.ShutdownFramework(framework_id))

    def framework_ended(self, agent: Agent, framework_id: str) -> None:
        """Free what `shut_down_framework` withheld."""
        if (held := agent.terminating.pop(framework_id, None)) is not None:
            self._allocator.stop_withholding(agent.ledger, unshared(held))
            self._offers.workload_changed(agent)
