"""Checking what an executor sends, and tailoring what it is sent."""

import math
from typing import TypeVar

from msgspec.structs import replace

from runrig._internal.agent.core.statuses import is_capable
from runrig._internal.base.errors import Refusal
from runrig._internal.resources import ResourceError, from_wire
from runrig.wire import mesos
from runrig.wire.executor import Call, Event

_NOT_FROM_EXECUTORS = ("TASK_STAGING", "TASK_UNREACHABLE", "TASK_UNKNOWN")
_Holder = TypeVar("_Holder", mesos.TaskInfo, mesos.ExecutorInfo)


def check_call(call: Call) -> None:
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
    """Only the executors of MULTI_ROLE frameworks see `allocation_info`."""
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
    """Without the gang that the master makes of every group."""
    if (member.gang_id or "").startswith("group/"):
        member = replace(member, gang_id=None, priority=None)
    return member if is_multi_role else _unstamped_task(member)


def _unstamped_task(task: mesos.TaskInfo) -> mesos.TaskInfo:
    executor = _unstamped(task.executor) if task.executor else None
    return replace(_unstamped(task), executor=executor)


def _unstamped(holder: _Holder) -> _Holder:
    resources = tuple(replace(resource, allocation_info=None) for resource in holder.resources)
    return replace(holder, resources=resources)
