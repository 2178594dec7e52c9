"""The executor API: calls to an agent, and its events."""

from __future__ import annotations

from typing import Annotated, Literal

from runrig.wire import mesos
from runrig.wire._schema import Enum, WireMessage

EventType = Annotated[
    Literal[
        "UNKNOWN",
        "SUBSCRIBED",
        "LAUNCH",
        "KILL",
        "ACKNOWLEDGED",
        "MESSAGE",
        "ERROR",
        "SHUTDOWN",
        "LAUNCH_GROUP",
        "HEARTBEAT",
    ],
    Enum("Event.Type"),
]
CallType = Annotated[
    Literal["UNKNOWN", "SUBSCRIBE", "UPDATE", "MESSAGE", "HEARTBEAT"], Enum("Call.Type")
]


class Event(WireMessage, frozen=True):
    class Subscribed(WireMessage, frozen=True):
        executor_info: Annotated[mesos.ExecutorInfo, 1]
        framework_info: Annotated[mesos.FrameworkInfo, 2]
        agent_info: Annotated[mesos.AgentInfo, 3]
        container_id: Annotated[mesos.ContainerID | None, 4] = None

    class Launch(WireMessage, frozen=True):
        task: Annotated[mesos.TaskInfo, 1]

    class LaunchGroup(WireMessage, frozen=True):
        task_group: Annotated[mesos.TaskGroupInfo, 1]

    class Kill(WireMessage, frozen=True):
        task_id: Annotated[mesos.TaskID, 1]
        kill_policy: Annotated[mesos.KillPolicy | None, 2] = None

    class Acknowledged(WireMessage, frozen=True):
        task_id: Annotated[mesos.TaskID, 1]
        uuid: Annotated[bytes, 2]

    class Message(WireMessage, frozen=True):
        data: Annotated[bytes, 1]

    class Error(WireMessage, frozen=True):
        message: Annotated[str, 1]

    type: Annotated[EventType | None, 1] = None
    subscribed: Annotated[Event.Subscribed | None, 2] = None
    acknowledged: Annotated[Event.Acknowledged | None, 3] = None
    launch: Annotated[Event.Launch | None, 4] = None
    launch_group: Annotated[Event.LaunchGroup | None, 8] = None
    kill: Annotated[Event.Kill | None, 5] = None
    message: Annotated[Event.Message | None, 6] = None
    error: Annotated[Event.Error | None, 7] = None


class Call(WireMessage, frozen=True):
    class Subscribe(WireMessage, frozen=True):
        unacknowledged_tasks: Annotated[tuple[mesos.TaskInfo, ...], 1] = ()
        unacknowledged_updates: Annotated[tuple[Call.Update, ...], 2] = ()

    class Update(WireMessage, frozen=True):
        status: Annotated[mesos.TaskStatus, 1]

    class Message(WireMessage, frozen=True):
        data: Annotated[bytes, 2]

    executor_id: Annotated[mesos.ExecutorID, 1]
    framework_id: Annotated[mesos.FrameworkID, 2]
    type: Annotated[CallType | None, 3] = None
    subscribe: Annotated[Call.Subscribe | None, 4] = None
    update: Annotated[Call.Update | None, 5] = None
    message: Annotated[Call.Message | None, 6] = None
