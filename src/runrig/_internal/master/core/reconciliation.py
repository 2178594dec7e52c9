"""Telling a framework what the master knows of its tasks and operations."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from runrig._internal.master.core.cluster import Cluster
from runrig._internal.master.core.effects import Batch
from runrig._internal.master.core.outbox import status_event
from runrig._internal.master.core.records import Framework, Task, is_queue, time_info
from runrig._internal.master.core.tasks import master_status, retold, state_for
from runrig.wire import mesos
from runrig.wire.scheduler import Call, Event
from runrig.wire.states import TERMINAL_TASK_STATES

_OPERATION_STATES: dict[mesos.TaskState | None, mesos.OperationState] = {
    None: "OPERATION_RECOVERING",
    "TASK_UNREACHABLE": "OPERATION_UNREACHABLE",
    "TASK_GONE_BY_OPERATOR": "OPERATION_GONE_BY_OPERATOR",
}


def reconcile_tasks(
    cluster: Cluster, framework: Framework, asked: Sequence[Call.Reconcile.Task]
) -> None:
    """With none named, all that have not completed."""
    known: list[mesos.Task | mesos.TaskStatus] = []
    for entry in asked:
        if task := framework.tasks.get(entry.task_id.value):
            known += _answers_about([task])
        elif status := _unknown_task_status(cluster, framework, entry):
            known.append(status)
    if not asked:
        known = _answers_about(framework.tasks.values())
    now = cluster.now

    def render(item: mesos.Task | mesos.TaskStatus) -> Event:
        if isinstance(item, mesos.Task):
            item = latest_status(now, item, "REASON_RECONCILIATION", "Reconciliation: latest state")
        return status_event(framework, item)

    cluster.outbox.tell(framework, Batch(known, render))


def _answers_about(tasks: Iterable[Task]) -> list[mesos.Task | mesos.TaskStatus]:
    """The queue hears of an end only in the agent's own words, which it keeps as the record."""
    answers: list[mesos.Task | mesos.TaskStatus] = []
    for task in tasks:
        message = task.message
        seems_ended = (message.status_update_state or message.state) in TERMINAL_TASK_STATES
        if task.final_status:
            answers.append(retold(task.final_status, "REASON_RECONCILIATION"))
        elif not (seems_ended and is_queue(task.framework.info)):
            answers.append(message)
    return answers


def tell_ends(cluster: Cluster, framework: Framework) -> None:
    """Tell a queue that has just subscribed of the ends that it may have missed."""
    if ends := [task.final_status for task in framework.tasks.values() if task.final_status]:
        batch = Batch(ends, lambda end: status_event(framework, retold(end, None)))
        cluster.outbox.tell(framework, batch)


def latest_status(
    now: float, task: mesos.Task, reason: mesos.TaskStatusReason, text: str
) -> mesos.TaskStatus:
    """The state is that of the update under way, so that a framework never sees one too early."""
    status = master_status(now, task, task.status_update_state or task.state, reason, text)
    status = replace(status, executor_id=task.executor_id)
    if not task.statuses:
        return status
    last = task.statuses[-1]
    return replace(
        status,
        healthy=last.healthy,
        check_status=last.check_status,
        labels=last.labels,
        container_status=last.container_status,
    )


def _unknown_task_status(
    cluster: Cluster, framework: Framework, entry: Call.Reconcile.Task
) -> mesos.TaskStatus | None:
    if not entry.agent_id and (unreachable := framework.unreachable_tasks.get(entry.task_id.value)):
        entry = replace(entry, agent_id=unreachable.agent_id)
    state, text = _fate_on(cluster, entry.agent_id)
    if state is None:
        return None
    state = state_for(framework, state)
    status = master_status(
        cluster.now, entry, state, "REASON_RECONCILIATION", f"Reconciliation: {text}"
    )
    if entry.agent_id and (since := cluster.unreachable_agents.get(entry.agent_id.value)):
        status = replace(status, unreachable_time=time_info(since))
    return status


def _fate_on(
    cluster: Cluster, agent_id: mesos.AgentID | None
) -> tuple[mesos.TaskState | None, str]:
    """What became of something that the master does not know. None: an agent may yet bring it."""
    name = agent_id.value if agent_id else None
    if name in cluster.expected_agents or (name is None and cluster.expected_agents):
        return None, "its agent may not have returned yet"
    if name in cluster.agents:
        return "TASK_GONE", "its agent does not know it"
    if name in cluster.unreachable_agents:
        return "TASK_UNREACHABLE", "its agent is unreachable"
    if name in cluster.gone_agents:
        return "TASK_GONE_BY_OPERATOR", "its agent was marked gone"
    return "TASK_UNKNOWN", "the master does not know it"


def reconcile_operations(
    cluster: Cluster, framework: Framework, asked: Sequence[Call.ReconcileOperations.Operation]
) -> None:
    everything = (
        Call.ReconcileOperations.Operation(mesos.OperationID(name)) for name in framework.operations
    )
    for entry in asked or everything:
        if operation := framework.operations.get(entry.operation_id.value):
            status = replace(operation.message.latest_status, uuid=None)
        else:
            fate, text = _fate_on(cluster, entry.agent_id)
            state = _OPERATION_STATES.get(fate) if entry.agent_id else None
            status = mesos.OperationStatus(
                state or "OPERATION_UNKNOWN",
                entry.operation_id,
                f"Reconciliation: {text}",
                agent_id=entry.agent_id,
            )
        cluster.outbox.tell_operation_status(framework, status)
