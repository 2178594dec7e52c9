"""A framework's own executor, which speaks the executor API."""

from __future__ import annotations

import functools
import math
from collections import deque
from typing import TYPE_CHECKING

from msgspec.structs import replace

from runrig.agent.core.container import Container, describe_end
from runrig.agent.core.effects import CloseExecutorStream, LinkVolumes, SendToExecutor
from runrig.agent.core.executor_calls import as_seen_by
from runrig.agent.core.grace import grace_of
from runrig.agent.core.statuses import Ending, lost_or
from runrig.agent.core.task import Task
from runrig.errors import Refusal
from runrig.flags.units import duration_text
from runrig.link import messages
from runrig.wire import mesos
from runrig.wire.executor import Call, Event
from runrig.wire.states import TERMINAL_TASK_STATES

if TYPE_CHECKING:
    from runrig.agent.core.framework import Framework

HEARTBEAT_SECONDS = 15.0
_REMEMBERED_UUIDS = 1000
_SECONDS_TO_REPORT = 1.0  # For an executor that has just killed a task at the end of its grace.


class Executor(Container):
    def __init__(self, framework: Framework, info: mesos.ExecutorInfo) -> None:
        super().__init__(framework, info)
        self.has_subscribed = False
        self.queued: dict[str, Task] = {}  # Not yet sent to it.
        self._connected = False
        self._linking: set[Task] = set()
        self._kills: dict[Task, Event] = {}
        self._seen_uuids: deque[tuple[mesos.TaskID, bytes]] = deque(maxlen=_REMEMBERED_UUIDS)
        self._preempted: dict[Task, float] = {}  # By when each must have ended.
        self._deadline = math.inf
        self._timed_out: Ending | None = None
        self._start({})
        self._await_subscription()

    @property
    def terminating(self) -> bool:
        return self._deadline < math.inf

    def add(self, task: Task) -> None:
        self._adopt(task)
        self.queued[task.id] = task
        if task.volumes:
            self._linking.add(task)
            then = functools.partial(self._on_linked, task)
            self.context.emit(LinkVolumes(self.sandbox, task.volumes, then))
        self._send_queued()

    def kill(self, task: Task, policy: mesos.KillPolicy | None) -> None:
        if task.id not in self.queued:
            self._kills[task] = Event("KILL", kill=Event.Kill(task.info.task_id, policy))
            self._send(self._kills[task])
            return
        message = "Killed before it reached its executor"
        task.report("TASK_KILLED", "REASON_TASK_KILLED_DURING_LAUNCH", message)
        self._end_if_never_used()

    def preempt(self, task: Task, message: str, longest_grace: float) -> None:
        super().preempt(task, message, longest_grace)
        if not task.ended:
            grace = min(grace_of(task.info.kill_policy) + _SECONDS_TO_REPORT, longest_grace)
            self._preempted.setdefault(task, self.context.timers.now + grace)
            self._watch_preempted()

    def shut_down(self, longest_grace: float | None = None) -> None:
        grace = self.shutdown_grace if self.has_subscribed else 0
        if not self.terminating:
            self._send(Event("SHUTDOWN"))
        self._destroy_after(grace if longest_grace is None else min(grace, longest_grace))

    def deliver(self, data: bytes) -> None:
        self._send(Event("MESSAGE", message=Event.Message(data)))

    def release(self, task: Task) -> None:
        super().release(task)
        self.queued.pop(task.id, None)
        self._kills.pop(task, None)
        if self._preempted.pop(task, None) is not None:
            self._watch_preempted()

    def admit(self, call: Call) -> None:
        if call.type != "SUBSCRIBE" and not self.has_subscribed:
            raise Refusal("The executor has not subscribed", 403)
        if call.type == "UPDATE" and call.update:
            status = call.update.status
            task = self.tasks.get(status.task_id.value)
            if task and task.updates.full and status.state not in TERMINAL_TASK_STATES:
                raise Refusal(f"Task {task.id!r} has too many unacknowledged updates", 503)

    def on_call(self, call: Call) -> None:
        if call.type == "SUBSCRIBE" and call.subscribe:
            self._subscribe(call.subscribe)
        elif call.type == "UPDATE" and call.update:
            self._update(call.update.status)
        elif call.type == "MESSAGE" and call.message:
            executor_id = self.info.executor_id.value
            data = call.message.data
            self.framework.send(messages.ExecutorMessage(self.framework.id, executor_id, data))

    def on_disconnected(self) -> None:
        self._connected = False
        self.context.timers.cancel(self._beat)
        self._await_subscription()

    def _subscribe(self, subscribe: Call.Subscribe) -> None:
        self._connected = self.has_subscribed = True
        self.context.timers.cancel(self._time_out)
        self.context.timers.after(HEARTBEAT_SECONDS, self._beat)
        agent = replace(self.context.settings.info, id=mesos.AgentID(self.context.agent_id))
        body = Event.Subscribed(self.info, self.framework.info, agent, mesos.ContainerID(self.id))
        self._send(Event("SUBSCRIBED", subscribed=body))
        for update in subscribe.unacknowledged_updates:
            self._update(update.status)
        self._drop_unreceived({info.task_id.value for info in subscribe.unacknowledged_tasks})
        if self.terminating:
            self._send(Event("SHUTDOWN"))
        for kill in self._kills.values():
            self._send(kill)
        self._send_queued()

    def _drop_unreceived(self, received: set[str]) -> None:
        for task in self.live_tasks:
            if task.state == "TASK_STAGING" and not (task.id in received or task.id in self.queued):
                state = lost_or(self.framework.info, "TASK_DROPPED")
                task.report(state, "REASON_TASK_UNKNOWN", "The executor never received the task")

    def _update(self, status: mesos.TaskStatus) -> None:
        """Repeats, and updates after the last, are acknowledged and go no further."""
        assert status.uuid
        task, key = self.tasks.get(status.task_id.value), (status.task_id, status.uuid)
        if task and not (task.ended or task.id in self.queued or key in self._seen_uuids):
            if task.updates.full and status.state not in TERMINAL_TASK_STATES:
                return
            self._seen_uuids.append(key)
            task.forward(replace(status, source="SOURCE_EXECUTOR"))
        self._send(Event("ACKNOWLEDGED", acknowledged=Event.Acknowledged(*key)))

    def _on_linked(self, task: Task, failure: str | None) -> None:
        self._linking.discard(task)
        if failure and not task.ended:
            task.report("TASK_FAILED", "REASON_CONTAINER_UPDATE_FAILED", failure)
            self._end_if_never_used()
        self._send_queued()

    def _send_queued(self) -> None:
        if self._connected and not self.terminating:
            for task in [task for task in self.queued.values() if task not in self._linking]:
                del self.queued[task.id]
                self._send(Event("LAUNCH", launch=Event.Launch(task.info)))

    def _end_if_never_used(self) -> None:
        """Most executors would wait for their first task for ever."""
        if not (self.has_subscribed or self.queued):
            self.shut_down()

    def _send(self, event: Event) -> None:
        if self._connected:
            self.context.emit(SendToExecutor(self.id, as_seen_by(self.framework.info, event)))

    def _beat(self) -> None:
        self._send(Event("HEARTBEAT"))
        self.context.timers.after(HEARTBEAT_SECONDS, self._beat)

    def _await_subscription(self) -> None:
        timeout = self.context.settings.executor_registration_timeout
        self.context.timers.after(timeout, self._time_out)

    def _time_out(self) -> None:
        limit = duration_text(self.context.settings.executor_registration_timeout)
        if self.has_subscribed:
            message = f"The executor lost its connection and did not subscribe again in {limit}"
            ending = Ending("TASK_FAILED", "REASON_EXECUTOR_REREGISTRATION_TIMEOUT", message)
        else:
            message = f"The executor did not subscribe within {limit}"
            ending = Ending("TASK_FAILED", "REASON_EXECUTOR_REGISTRATION_TIMEOUT", message)
        self._timed_out = ending
        self._destroy_after(0)

    def _watch_preempted(self) -> None:
        if self._preempted:
            self.context.timers.at(min(self._preempted.values()), self._lose_patience)
        else:
            self.context.timers.cancel(self._lose_patience)

    def _lose_patience(self) -> None:
        self._destroy_after(0)

    def _destroy_after(self, grace: float) -> None:
        deadline = self.context.timers.now + grace
        if deadline < self._deadline:
            self._deadline = deadline
            self.context.timers.at(deadline, self._destroy)

    def _report_end(self, wait_status: int | None) -> None:
        for action in (self._beat, self._time_out, self._destroy):
            self.context.timers.cancel(action)
        self._connected = False
        self.context.emit(CloseExecutorStream(self.id))
        message = f"Executor {describe_end(wait_status)}"
        for task in self.live_tasks:
            state: mesos.TaskState = "TASK_KILLED" if task.ending else "TASK_FAILED"
            task.report(*(self._timed_out or (state, "REASON_EXECUTOR_TERMINATED", message)))
        self.framework.executor_exited(self.info.executor_id.value, wait_status)
