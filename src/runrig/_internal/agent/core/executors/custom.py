"""A framework's own executor, which speaks Mesos's executor API.

Its tasks are queued until it has subscribed and their volumes are linked. The agent acknowledges
its updates once they are checkpointed, and delivers them to the framework itself. An executor that
does not subscribe in time, or does not end an evicted task in time, is destroyed with all its
tasks.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import deque
from typing import TypeVar

from msgspec.structs import replace

from runrig._internal.agent.container_types import ContainerKind
from runrig._internal.agent.core import events
from runrig._internal.agent.core.container import LONGEST_BACKOFF_SECONDS
from runrig._internal.agent.core.effects import (
    CloseExecutorStream,
    LinkVolumes,
    SendToExecutor,
    StartProcess,
    UnlinkVolumes,
)
from runrig._internal.agent.core.executors.command import OUT_OF_TIME
from runrig._internal.agent.core.executors.time_keeper import TimeKeeper
from runrig._internal.agent.core.framework import Framework, NamedExecutor, Task
from runrig._internal.agent.core.kill_policy import grace_of
from runrig._internal.agent.core.statuses import IDLE_GPUS, KillCause, is_capable, lost_or
from runrig._internal.agent.core.stored_state import SavedContainer, Termination
from runrig._internal.agent.core.volumes import late_placement_problem
from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.base.units import duration_text
from runrig._internal.net.link import messages
from runrig._internal.resources import ResourceError, from_wire
from runrig.wire import mesos
from runrig.wire.executor import Call, Event
from runrig.wire.states import TERMINAL_TASK_STATES

HEARTBEAT_SECONDS = 15.0
_REMEMBERED_UUIDS = 1000
_SECONDS_TO_REPORT = 1.0  # For an executor that has just killed a task at the end of its grace.
_EVICTIONS = ("REASON_CONTAINER_PREEMPTED", IDLE_GPUS.reason, OUT_OF_TIME.reason)
_NOT_FROM_EXECUTORS = ("TASK_STAGING", "TASK_UNREACHABLE", "TASK_UNKNOWN")
_Holder = TypeVar("_Holder", mesos.TaskInfo, mesos.ExecutorInfo)


class CustomExecutor(NamedExecutor):
    """The container of a custom executor, and the agent's end of its subscription."""

    kind: ContainerKind = "executor"

    def __init__(
        self, framework: Framework, info: mesos.ExecutorInfo, container_id: str, user: str
    ) -> None:
        super().__init__(framework, info, container_id, user)
        self.has_subscribed = False
        self.queued: dict[str, Task] = {}  # Not yet sent to it.
        self._connected = False
        self._linking: set[Task] = set()
        self._kills: dict[Task, Event] = {}
        self._seen_uuids: deque[tuple[mesos.TaskID, bytes]] = deque(maxlen=_REMEMBERED_UUIDS)
        self._evicted: dict[Task, float] = {}  # By when each must have ended.
        self._timed_out: KillCause | None = None
        self._time_keeper = TimeKeeper(self)

    def start_effect(self) -> StartProcess:
        ids = self.framework.id, self.info.executor_id.value
        return dataclasses.replace(super().start_effect(), executor=ids)

    def add(self, tasks: list[Task]) -> None:
        for task in tasks:
            task.queued = True
            self.adopt(task)
            self._time_keeper.add(task)
        if self.id not in self.live_containers:
            self.start()
            return
        self._resize()
        for task in tasks:
            if not task.ended and (problem := late_placement_problem(task.volumes)):
                task.report("TASK_FAILED", "REASON_CONTAINER_UPDATE_FAILED", problem)
            self._link_volumes(task)
        self._send_queued()

    def adopt(self, task: Task) -> None:
        super().adopt(task)
        if task.queued and not task.ended:
            self.queued[task.id] = task
        known = (*task.statuses, *task.updates.waiting)
        self._seen_uuids += [(status.task_id, status.uuid) for status in known if status.uuid]

    def on_started(self, event: events.ProcessStarted) -> None:
        super().on_started(event)
        if not self.has_subscribed:
            self._await_subscription()

    def restore(self, saved: SavedContainer) -> None:
        super().restore(saved)
        self.has_subscribed = saved.has_subscribed
        self._time_keeper.restore(saved.deadlines)

    def resume(self) -> None:
        """Wait for it to subscribe again, and take up the links and kills that were under way."""
        super().resume()
        self._time_keeper.watch()
        if self.has_subscribed:
            timeout = self.context.settings.executor_reregistration_timeout
            self.context.timers.after(
                LONGEST_BACKOFF_SECONDS + timeout, self._time_out_after_restart
            )
        if any(task.volumes for task in self.queued.values()):  # They may be half linked.
            sent = (kind for task in self.live_tasks if not task.queued for kind in task.volumes)
            self.context.emit(UnlinkVolumes(self.sandbox, (*self._own_volumes, *sent)))
        for task in self.live_tasks:
            if task.queued:
                self._link_volumes(task)
            elif task.kill_cause and task.kill_cause.reason in _EVICTIONS:
                self.evict(task, task.kill_cause, grace_of(task.info.kill_policy))
            elif task.kill_cause:
                self.kill(task, None)

    def kill(self, task: Task, policy: mesos.KillPolicy | None) -> None:
        if task.id in self.queued:
            message = "Killed before it reached its executor"
            task.report("TASK_KILLED", "REASON_TASK_KILLED_DURING_LAUNCH", message)
        else:
            self._kills[task] = Event("KILL", kill=Event.Kill(task.info.task_id, policy))
            self._send(self._kills[task])

    def evict(self, task: Task, kill_cause: KillCause, longest_grace: float) -> None:
        super().evict(task, kill_cause, longest_grace)
        if not task.ended:
            grace = min(grace_of(task.info.kill_policy) + _SECONDS_TO_REPORT, longest_grace)
            self._evicted.setdefault(task, self.context.timers.now + grace)
            self._watch_evicted()

    def shut_down(self, longest_grace: float | None = None) -> None:
        grace = self.shutdown_grace if self.has_subscribed else 0
        if not self.terminating:
            self._send(Event("SHUTDOWN"))
        self.destroy_after(grace if longest_grace is None else min(grace, longest_grace))

    def deliver(self, data: bytes) -> None:
        """Pass on a message from its scheduler, if it is connected."""
        self._send(Event("MESSAGE", message=Event.Message(data)))

    def release(self, task: Task) -> None:
        super().release(task)
        self._resize()
        if self.queued.pop(task.id, None):
            self._end_group_of(task)
        self._kills.pop(task, None)
        self._time_keeper.remove(task)
        if self._evicted.pop(task, None) is not None:
            self._watch_evicted()

    def admit(self, call: Call) -> None:
        """Raise Refusal unless it may make this call now."""
        if call.type != "SUBSCRIBE" and not self.has_subscribed:
            raise Refusal("The executor has not subscribed", ErrorCode.FORBIDDEN)
        if call.type == "UPDATE" and call.update:
            status = call.update.status
            task = self.tasks.get(status.task_id.value)
            if task and task.updates.full and status.state not in TERMINAL_TASK_STATES:
                raise Refusal(
                    f"Task {task.id!r} has too many unacknowledged updates", ErrorCode.UNAVAILABLE
                )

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
        self.context.timers.cancel(self._send_heartbeat)
        self._await_subscription()

    def _subscribe(self, subscribe: Call.Subscribe) -> None:
        """Answer SUBSCRIBE, take its unacknowledged updates, and send all that it has missed."""
        self._connected = self.has_subscribed = True
        self.note_change()
        self.context.timers.cancel(self._time_out)
        self.context.timers.cancel(self._time_out_after_restart)
        self.context.timers.after(HEARTBEAT_SECONDS, self._send_heartbeat)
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
        """Drop the tasks that were sent to it, but that it does not know of."""
        for task in self.live_tasks:
            if task.state == "TASK_STAGING" and not (task.id in received or task.id in self.queued):
                state = lost_or(self.framework.info, "TASK_DROPPED")
                task.report(state, "REASON_TASK_UNKNOWN", "The executor never received the task")

    def _update(self, status: mesos.TaskStatus) -> None:
        """Forward and acknowledge a status. A repeat, or one after the last, goes no further."""
        assert status.uuid
        task, key = self.tasks.get(status.task_id.value), (status.task_id, status.uuid)
        if task and not (task.ended or task.id in self.queued or key in self._seen_uuids):
            if task.updates.full and status.state not in TERMINAL_TASK_STATES:
                return
            self._seen_uuids.append(key)
            task.forward(replace(status, source="SOURCE_EXECUTOR"))
        answer = Event("ACKNOWLEDGED", acknowledged=Event.Acknowledged(*key))
        if self.durable:
            self.context.checkpoints.when_durable((self, key), lambda: self._send(answer))
        else:
            self._send(answer)

    def _link_volumes(self, task: Task) -> None:
        if task.ended or not task.volumes:
            return
        self._linking.add(task)

        def link() -> None:
            effect_id = self.context.await_answer(functools.partial(self._on_linked, task))
            self.context.emit(LinkVolumes(self.sandbox, task.volumes, effect_id))

        self._after_saving(link)

    def _on_linked(self, task: Task, failure: str | None) -> None:
        self._linking.discard(task)
        if failure and not task.ended:
            task.report("TASK_FAILED", "REASON_CONTAINER_UPDATE_FAILED", failure)
        self._send_queued()

    def _send_queued(self) -> None:
        """Send the tasks that are ready. That is checkpointed first, so that none is sent twice."""
        if not self._connected or self.terminating:
            return
        launches: dict[str | Task, list[Task]] = {}
        for task in self.queued.values():
            if task.queued:
                launches.setdefault(task.group or task, []).append(task)
        for tasks in launches.values():
            if self._linking.isdisjoint(tasks):
                for task in tasks:
                    task.queued = False
                    task.note_change()
                tasks[0].when_saved("launch", functools.partial(self._send_launch, tasks))

    def _send_launch(self, tasks: list[Task]) -> None:
        """Send tasks whose sending is on record, or queue them again if it has gone meanwhile."""
        if any(task.ended for task in tasks):
            return
        for task in tasks:
            if self._connected and not self.terminating:
                del self.queued[task.id]
            else:
                task.queued = True
                task.note_change()
        if tasks[0].queued:
            return
        infos = [replace(task.info, enforce_completion_time=None) for task in tasks]
        if tasks[0].group:
            group = mesos.TaskGroupInfo(tuple(infos))
            self._send(Event("LAUNCH_GROUP", launch_group=Event.LaunchGroup(group)))
        else:
            self._send(Event("LAUNCH", launch=Event.Launch(infos[0])))

    def _end_group_of(self, unsent: Task) -> None:
        """Follow up on a task that ended before it was sent.

        Its group goes with it, since a group arrives whole or not at all. An executor that is left
        with nothing is shut down, since most would wait for ever for a first task.
        """
        if self.exited:
            return
        if unsent.group:
            siblings = [task for task in self.queued.values() if task.group == unsent.group]
            for task in siblings:
                del self.queued[task.id]
            for task in siblings:
                message = f"Task {unsent.id!r} of its group ended before it reached its executor"
                task.report("TASK_KILLED", "REASON_TASK_KILLED_DURING_LAUNCH", message)
        if not (self.has_subscribed or self.queued):
            self.shut_down()

    def _send(self, event: Event) -> None:
        if self._connected:
            self.context.emit(SendToExecutor(self.id, as_seen_by(self.framework.info, event)))

    def _send_heartbeat(self) -> None:
        self._send(Event("HEARTBEAT"))
        self.context.timers.after(HEARTBEAT_SECONDS, self._send_heartbeat)

    def _await_subscription(self) -> None:
        timeout = self.context.settings.executor_registration_timeout
        self.context.timers.after(timeout, self._time_out)

    def _time_out(self) -> None:
        limit = duration_text(self.context.settings.executor_registration_timeout)
        if self.has_subscribed:
            message = f"The executor lost its connection and did not subscribe again in {limit}"
            kill_cause = KillCause("TASK_FAILED", "REASON_EXECUTOR_REREGISTRATION_TIMEOUT", message)
        else:
            message = f"The executor did not subscribe within {limit}"
            kill_cause = KillCause("TASK_FAILED", "REASON_EXECUTOR_REGISTRATION_TIMEOUT", message)
        self._timed_out = kill_cause
        self.destroy_after(0)

    def _time_out_after_restart(self) -> None:
        self._timed_out = KillCause(
            lost_or(self.framework.info, "TASK_GONE"),
            "REASON_EXECUTOR_REREGISTRATION_TIMEOUT",
            "The executor did not subscribe again after the agent's restart",
        )
        self.destroy_after(0)

    def _watch_evicted(self) -> None:
        if self._evicted:
            self.context.timers.at(min(self._evicted.values()), self._destroy_for_eviction)
        else:
            self.context.timers.cancel(self._destroy_for_eviction)

    def _destroy_for_eviction(self) -> None:
        self.destroy_after(0)

    def _on_end(self, termination: Termination) -> None:
        for action in (self._send_heartbeat, self._time_out, self._time_out_after_restart):
            self.context.timers.cancel(action)
        self._connected = False
        self._time_keeper.stop()
        self.context.emit(CloseExecutorStream(self.id))
        super()._on_end(termination)

    def _report_exit(self, task: Task, wait_status: int | None) -> None:
        if self._timed_out:
            task.report(*self._timed_out)
        else:
            super()._report_exit(task, wait_status)

    def _saved(self) -> SavedContainer:
        deadlines = self._time_keeper.saved()
        return replace(super()._saved(), has_subscribed=self.has_subscribed, deadlines=deadlines)


def check_call(call: Call) -> None:
    """Raise Refusal unless an executor's call is well formed."""
    match call:
        case Call(type="SUBSCRIBE", subscribe=Call.Subscribe() as subscribe):
            for update in subscribe.unacknowledged_updates:
                _check_status(update.status, call)
        case Call(type="UPDATE", update=Call.Update(status=status)):
            _check_status(status, call)
        case Call(type="MESSAGE", message=Call.Message()) | Call(type="HEARTBEAT"):
            pass
        case Call(type=None | "UNKNOWN"):
            raise Refusal("The call has no known type")
        case _:
            raise Refusal(f"The call needs the field {str(call.type).lower()!r}")


def _check_status(status: mesos.TaskStatus, call: Call) -> None:
    if len(status.uuid or b"") != 16:
        raise Refusal("status.uuid must be 16 bytes")
    if status.executor_id not in (None, call.executor_id):
        raise Refusal("status.executor_id differs from the call's executor_id")
    if status.source not in (None, "SOURCE_EXECUTOR"):
        raise Refusal(f"status.source must be SOURCE_EXECUTOR, not {status.source}")
    if status.state in _NOT_FROM_EXECUTORS:
        raise Refusal(f"status.state cannot be {status.state} in an executor's update")
    if not math.isfinite(status.timestamp or 0):
        raise Refusal("status.timestamp must be a finite number")
    try:
        from_wire(status.limitation.resources if status.limitation else ())
    except ResourceError as error:
        raise Refusal(f"status.limitation: {error}") from None


def as_seen_by(framework: mesos.FrameworkInfo, event: Event) -> Event:
    """Return an event as an executor is to see it. Only MULTI_ROLE shows `allocation_info`."""
    is_multi_role = is_capable(framework, "MULTI_ROLE")
    if event.launch_group:
        tasks = event.launch_group.task_group.tasks
        group = mesos.TaskGroupInfo(tuple(_as_sent(task, is_multi_role) for task in tasks))
        return replace(event, launch_group=Event.LaunchGroup(group))
    if is_multi_role:
        return event
    if subscribed := event.subscribed:
        info = _unstamped(subscribed.executor_info)
        return replace(event, subscribed=replace(subscribed, executor_info=info))
    if event.launch:
        return replace(event, launch=Event.Launch(_unstamped_task(event.launch.task)))
    return event


def _as_sent(member: mesos.TaskInfo, is_multi_role: bool) -> mesos.TaskInfo:
    """Return a group's task without the gang that the master makes of every group."""
    if (member.gang_id or "").startswith("group/"):
        member = replace(member, gang_id=None, priority=None)
    return member if is_multi_role else _unstamped_task(member)


def _unstamped_task(task: mesos.TaskInfo) -> mesos.TaskInfo:
    executor = _unstamped(task.executor) if task.executor else None
    return replace(_unstamped(task), executor=executor)


def _unstamped(holder: _Holder) -> _Holder:
    """Return a task or an executor without `allocation_info` in its resources."""
    resources = tuple(replace(resource, allocation_info=None) for resource in holder.resources)
    return replace(holder, resources=resources)
