"""Tasks and executors, from their launch until they are forgotten."""

from msgspec.structs import replace

from runrig._internal.master.core.cluster import Cluster
from runrig._internal.master.core.records import (
    Agent,
    Executor,
    Framework,
    Task,
    is_queue,
    time_info,
)
from runrig._internal.net.link import messages
from runrig._internal.resources import NOTHING
from runrig.wire import master, mesos
from runrig.wire.scheduler import Call, Event
from runrig.wire.states import TERMINAL_TASK_STATES

_STATUSES_KEPT = 10
_BUSY_SECONDS = 2.0
# Frameworks that are not PARTITION_AWARE know all of these as TASK_LOST.
_NEWER_STATES = frozenset(
    {"TASK_DROPPED", "TASK_UNREACHABLE", "TASK_GONE", "TASK_GONE_BY_OPERATOR", "TASK_UNKNOWN"}
)


def state_for(framework: Framework, state: mesos.TaskState) -> mesos.TaskState:
    aware = "PARTITION_AWARE" in framework.capabilities
    return state if aware or state not in _NEWER_STATES else "TASK_LOST"


def master_status(
    now: float,
    task: mesos.Task | mesos.TaskInfo | Call.Reconcile.Task,
    state: mesos.TaskState,
    reason: mesos.TaskStatusReason,
    message: str,
) -> mesos.TaskStatus:
    """It has no uuid, because it is not to be acknowledged."""
    return mesos.TaskStatus(
        task.task_id,
        state,
        message=message,
        source="SOURCE_MASTER",
        reason=reason,
        agent_id=task.agent_id,
        timestamp=now,
    )


def retold(status: mesos.TaskStatus, reason: mesos.TaskStatusReason | None) -> mesos.TaskStatus:
    """An agent's status as the master repeats it. A reason of its own says why it ended."""
    return replace(status, uuid=None, reason=status.reason or reason)


def add(cluster: Cluster, task: Task) -> None:
    message, framework, agent = task.message, task.framework, task.agent
    agent.tasks[framework.id, message.task_id.value] = task
    framework.tasks.setdefault(message.task_id.value, task)
    allocate(cluster, task)
    cluster.count_task(framework, message.state)
    cluster.workload_changed(agent)
    if cluster.watched:
        added = master.Event.TaskAdded(message)
        cluster.outbox.announced.append(master.Event(type="TASK_ADDED", task_added=added))


def allocate(cluster: Cluster, task: Task) -> None:
    message, framework, agent = task.message, task.framework, task.agent
    cluster.allocator.allocate(framework.id, task.role, agent.ledger, task.resources)
    if task.resources and cluster.preemptor.tracks_work:
        executor = message.executor_id and agent.executors.get(
            (framework.id, message.executor_id.value)
        )
        task.part = cluster.preemptor.workload.add_task(
            cluster.allocator.ledger.framework_role(framework.id, task.role),
            message.task_id.value,
            agent.ledger,
            task.resources,
            task.started_at,
            priority=task.priority,
            gang_id=task.gang_id,
            executor=executor.part if executor else None,
        )
        if isinstance(task.kill, messages.Preempt):
            cluster.preemptor.workload.mark_leaving(task.part)


def receive_update(cluster: Cluster, agent: Agent, update: messages.StatusUpdate) -> None:
    status = update.status
    task = agent.tasks.get((update.framework_id, status.task_id.value))
    if not status.uuid:  # The agent does not have the task, and will say no more of it.
        if task:
            end(
                cluster,
                task,
                status.state,
                status.reason or "REASON_TASK_UNKNOWN",
                status.message or "",
            )
        return
    if task and task.final_status and status.state not in TERMINAL_TASK_STATES:
        # The queue has been told of the end that waits behind this one.
        _pass_on_acknowledgement(cluster, agent, update.framework_id, status.task_id, status.uuid)
        return
    if task:
        before = task.message
        if status.state in TERMINAL_TASK_STATES and is_queue(task.framework.info):
            task.final_status = status
        record(cluster, task, status, update.latest_state)
        has_just_ended = before.state != task.message.state and not task.resources
        if before.status_update_uuid != status.uuid:
            task.update_number = task.framework.updates_sent = task.framework.updates_sent + 1
        elif has_just_ended:
            return  # It was repeated only to free the resources.
        elif _is_working_up_to(cluster, task):
            return
    framework = cluster.frameworks.get(update.framework_id)
    if framework and framework.tasks.get(status.task_id.value) is task:
        cluster.outbox.tell_status(framework, status)
    else:  # It is for nobody, or would be taken for news of another task.
        _pass_on_acknowledgement(cluster, agent, update.framework_id, status.task_id, status.uuid)


def _is_working_up_to(cluster: Cluster, task: Task) -> bool:
    """A framework that is only behind with its updates would fall further behind with repeats."""
    framework = task.framework
    is_busy = cluster.now - framework.acknowledged_at < _BUSY_SECONDS
    return is_busy and framework.acknowledged_up_to < task.update_number


def record(cluster: Cluster, task: Task, status: mesos.TaskStatus, latest: mesos.TaskState) -> None:
    old = task.message
    state = old.state if old.state in TERMINAL_TASK_STATES else latest
    statuses, kept = old.statuses, status
    if status.data or status.peak_memory_bytes is not None:  # Those are for the framework alone.
        kept = replace(status, data=None, peak_memory_bytes=None)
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
        cluster.count_task(task.framework, old.state, -1)
        cluster.count_task(task.framework, state)
        if state in TERMINAL_TASK_STATES:
            free(cluster, task)
    if cluster.watched and (state != old.state or status.uuid != old.status_update_uuid):
        updated = master.Event.TaskUpdated(old.framework_id, status, state)
        cluster.outbox.announced.append(master.Event(type="TASK_UPDATED", task_updated=updated))


def free(cluster: Cluster, task: Task) -> None:
    if task.part:
        cluster.preemptor.workload.remove(task.part)
        task.part = None
    cluster.allocator.release(task.framework.id, task.role, task.agent.ledger, task.resources)
    task.resources = NOTHING
    cluster.outbox.changes.allocations[task.agent.id] = None


def acknowledge(cluster: Cluster, framework: Framework, call: Call.Acknowledge) -> None:
    task = framework.tasks.get(call.task_id.value)
    if task and task.update_number > framework.acknowledged_up_to:
        framework.acknowledged_up_to, framework.acknowledged_at = task.update_number, cluster.now
    agent = cluster.agents.get(call.agent_id.value)
    if agent and agent.link is not None:  # Otherwise the update will come again.
        resume = bool(call.resume)
        _pass_on_acknowledgement(cluster, agent, framework.id, call.task_id, call.uuid, resume)


def _pass_on_acknowledgement(
    cluster: Cluster,
    agent: Agent,
    framework_id: str,
    task_id: mesos.TaskID,
    uuid: bytes,
    resume: bool = False,
) -> None:
    cluster.outbox.order(agent, messages.Acknowledge(framework_id, task_id.value, uuid, resume))
    if task := agent.tasks.get((framework_id, task_id.value)):
        message = task.message
        if (
            message.status_update_uuid == uuid
            and message.status_update_state in TERMINAL_TASK_STATES
        ):
            _forget(cluster, task)
            task.framework.completed_tasks.append(message)


def end(
    cluster: Cluster, task: Task, state: mesos.TaskState, reason: mesos.TaskStatusReason, text: str
) -> None:
    """Give a task up, because its agent will not report on it."""
    framework, message = task.framework, task.message
    status = master_status(cluster.now, message, state_for(framework, state), reason, text)
    status = replace(status, executor_id=message.executor_id)
    if task.final_status:
        status = retold(task.final_status, None)
    elif message.state in TERMINAL_TASK_STATES:  # Its outcome is known, so that is not lost.
        status = replace(status, state=message.state)
    elif state == "TASK_UNREACHABLE":
        status = replace(status, unreachable_time=time_info(cluster.now))
    if not task.is_disowned:
        cluster.outbox.tell_status(framework, status)
    record(cluster, task, status, status.state)
    if status.unreachable_time and not task.is_disowned:
        _add_unreachable(cluster, framework, task.message)
    else:
        framework.completed_tasks.append(task.message)
    _forget(cluster, task)


def _add_unreachable(cluster: Cluster, framework: Framework, task: mesos.Task) -> None:
    task_id = task.task_id.value
    framework.unreachable_tasks[task_id] = task
    cluster.unreachable_tasks.setdefault(task.agent_id.value, {})[framework, task_id] = None
    if len(framework.unreachable_tasks) > cluster.config.max_unreachable_tasks_per_framework:
        pop_unreachable(cluster, framework, next(iter(framework.unreachable_tasks)))


def pop_unreachable(cluster: Cluster, framework: Framework, task_id: str) -> mesos.Task:
    task = framework.unreachable_tasks.pop(task_id)
    on_its_agent = cluster.unreachable_tasks[task.agent_id.value]
    del on_its_agent[framework, task_id]
    if not on_its_agent:
        del cluster.unreachable_tasks[task.agent_id.value]
    return task


def end_unreachable(
    cluster: Cluster,
    framework: Framework,
    task_id: str,
    state: mesos.TaskState,
    reason: mesos.TaskStatusReason,
    text: str,
) -> mesos.TaskStatus:
    """Return its last status, which the framework has not been told."""
    task = pop_unreachable(cluster, framework, task_id)
    status = master_status(cluster.now, task, state_for(framework, state), reason, text)
    status = replace(status, executor_id=task.executor_id)
    if task.state not in TERMINAL_TASK_STATES:
        task = replace(task, state=status.state, statuses=(*task.statuses, status))
        cluster.count_task(framework, status.state)
        updated = master.Event.TaskUpdated(task.framework_id, status, status.state)
        cluster.announce(lambda: master.Event(type="TASK_UPDATED", task_updated=updated))
    framework.completed_tasks.append(task)
    return status


def _forget(cluster: Cluster, task: Task) -> None:
    task_id = task.message.task_id.value
    free(cluster, task)
    if task.message.state not in TERMINAL_TASK_STATES:
        cluster.count_task(task.framework, task.message.state, -1)
    if not task.is_disowned:
        del task.framework.tasks[task_id]
    del task.agent.tasks[task.framework.id, task_id]
    cluster.workload_changed(task.agent)


def kill(cluster: Cluster, task: Task, policy: mesos.KillPolicy | None) -> None:
    order = messages.Kill(task.framework.id, task.message.task_id.value, policy)
    cluster.outbox.order(task.agent, order)
    if task.part and task.kill is None:
        cluster.preemptor.expect_end(task.part, cluster.now)
    if not isinstance(task.kill, messages.Preempt):
        task.kill = order


def add_executor(cluster: Cluster, executor: Executor) -> None:
    framework, agent = executor.framework, executor.agent
    agent.executors[framework.id, executor.info.executor_id.value] = executor
    framework.executors[executor] = None
    cluster.allocator.allocate(framework.id, executor.role, agent.ledger, executor.resources)
    if executor.resources and cluster.preemptor.tracks_work:
        framework_role = cluster.allocator.ledger.framework_role(framework.id, executor.role)
        executor.part = cluster.preemptor.workload.add_executor(
            framework_role,
            executor.info.executor_id.value,
            agent.ledger,
            executor.resources,
            cluster.now,
        )
    cluster.workload_changed(agent)


def forget_executor(cluster: Cluster, executor: Executor) -> None:
    if executor.part:
        cluster.preemptor.workload.remove(executor.part)
    framework, agent = executor.framework, executor.agent
    del agent.executors[framework.id, executor.info.executor_id.value]
    del framework.executors[executor]
    cluster.allocator.release(framework.id, executor.role, agent.ledger, executor.resources)
    cluster.workload_changed(agent)


def executor_exited(cluster: Cluster, agent: Agent, exited: messages.ExecutorExited) -> None:
    if executor := agent.executors.get((exited.framework_id, exited.executor_id)):
        forget_executor(cluster, executor)
        failure = Event.Failure(agent.info.id, executor.info.executor_id, exited.wait_status)
        cluster.outbox.tell(executor.framework, Event(type="FAILURE", failure=failure))
