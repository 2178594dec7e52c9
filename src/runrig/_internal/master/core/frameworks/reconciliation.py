"""Reconciliation: telling a framework what the master knows of its tasks and operations."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from runrig._internal.master.core.effects import Batch
from runrig._internal.master.core.state.agent_registry import AgentRegistry, AgentState
from runrig._internal.master.core.state.context import Context
from runrig._internal.master.core.state.framework_messages import (
    latest_status,
    master_status,
    repeated_status,
    state_for,
    status_event,
)
from runrig._internal.master.core.state.records import Framework, Task, is_queue, time_info
from runrig.wire import mesos
from runrig.wire.scheduler import Call, Event
from runrig.wire.states import TERMINAL_TASK_STATES


class _Fate(NamedTuple):
    """What the master says of a task or an operation that it does not know."""

    task_state: mesos.TaskState | None  # None for no answer, since an agent may yet bring it.
    operation_state: mesos.OperationState
    text: str


_NOT_ON_ITS_AGENT = _Fate("TASK_GONE", "OPERATION_UNKNOWN", "its agent does not know it")
_FATE_BY_AGENT_STATE = {
    AgentState.RECOVERED: _Fate(
        None, "OPERATION_RECOVERING", "its agent may not have returned yet"
    ),
    AgentState.CONNECTED: _NOT_ON_ITS_AGENT,
    AgentState.DISCONNECTED: _NOT_ON_ITS_AGENT,
    AgentState.UNREACHABLE: _Fate(
        "TASK_UNREACHABLE", "OPERATION_UNREACHABLE", "its agent is unreachable"
    ),
    AgentState.GONE: _Fate(
        "TASK_GONE_BY_OPERATOR", "OPERATION_GONE_BY_OPERATOR", "its agent was marked gone"
    ),
    AgentState.UNKNOWN: _Fate("TASK_UNKNOWN", "OPERATION_UNKNOWN", "the master does not know it"),
}


class Reconciler:
    """Answers RECONCILE and RECONCILE_OPERATIONS. It changes nothing."""

    def __init__(self, context: Context, agents: AgentRegistry) -> None:
        self._context = context
        self._agents = agents

    def reconcile_tasks(self, framework: Framework, asked: Sequence[Call.Reconcile.Task]) -> None:
        """Send a status for each task that is named, or else for all that have not completed."""
        known: list[mesos.Task | mesos.TaskStatus] = []
        for entry in asked:
            if task := framework.tasks.get(entry.task_id.value):
                known += _answers_about([task])
            elif status := self._unknown_task_status(framework, entry):
                known.append(status)
        if not asked:
            known = _answers_about(framework.tasks.values())
        now = self._context.now

        def render(item: mesos.Task | mesos.TaskStatus) -> Event:
            if isinstance(item, mesos.Task):
                text = "Reconciliation: latest state"
                item = latest_status(now, item, "REASON_RECONCILIATION", text)
            return status_event(framework, item)

        self._context.tell(framework, Batch(known, render))

    def repeat_final_statuses(self, framework: Framework) -> None:
        """Tell a queue that has just subscribed of the ends that it may have missed."""
        if ends := [task.final_status for task in framework.tasks.values() if task.final_status]:
            batch = Batch(ends, lambda end: status_event(framework, repeated_status(end, None)))
            self._context.tell(framework, batch)

    def reconcile_operations(
        self, framework: Framework, asked: Sequence[Call.ReconcileOperations.Operation]
    ) -> None:
        """Send a status for each operation that is named, or else for all that are known."""
        asked = asked or [
            Call.ReconcileOperations.Operation(mesos.OperationID(name))
            for name in framework.operations
        ]
        for entry in asked:
            if operation := framework.operations.get(entry.operation_id.value):
                status = replace(operation.message.latest_status, uuid=None)
            else:
                fate = self._fate_on(entry.agent_id)
                status = mesos.OperationStatus(
                    fate.operation_state if entry.agent_id else "OPERATION_UNKNOWN",
                    entry.operation_id,
                    f"Reconciliation: {fate.text}",
                    agent_id=entry.agent_id,
                )
            self._context.tell_operation_status(framework, status)

    def _unknown_task_status(
        self, framework: Framework, entry: Call.Reconcile.Task
    ) -> mesos.TaskStatus | None:
        if not entry.agent_id and (task := framework.unreachable_tasks.get(entry.task_id.value)):
            entry = replace(entry, agent_id=task.agent_id)
        fate = self._fate_on(entry.agent_id)
        if fate.task_state is None:
            return None
        state, text = state_for(framework, fate.task_state), f"Reconciliation: {fate.text}"
        status = master_status(self._context.now, entry, state, "REASON_RECONCILIATION", text)
        unreachable = self._agents.by_state[AgentState.UNREACHABLE]
        if entry.agent_id and (record := unreachable.get(entry.agent_id.value)):
            status = replace(status, unreachable_time=time_info(record.since))
        return status

    def _fate_on(self, agent_id: mesos.AgentID | None) -> _Fate:
        if agent_id:
            return _FATE_BY_AGENT_STATE[self._agents.state_of(agent_id.value)]
        is_any_awaited = bool(self._agents.by_state[AgentState.RECOVERED])
        return _FATE_BY_AGENT_STATE[AgentState.RECOVERED if is_any_awaited else AgentState.UNKNOWN]


def _answers_about(tasks: Iterable[Task]) -> list[mesos.Task | mesos.TaskStatus]:
    """Return for each task its final status, or else the message from which to make a status.

    The queue hears of an end only in the agent's own words, which it keeps as the record.
    """
    answers: list[mesos.Task | mesos.TaskStatus] = []
    for task in tasks:
        message = task.message
        seems_ended = (message.status_update_state or message.state) in TERMINAL_TASK_STATES
        if task.final_status:
            answers.append(repeated_status(task.final_status, "REASON_RECONCILIATION"))
        elif not (seems_ended and is_queue(task.framework.info)):
            answers.append(message)
    return answers
