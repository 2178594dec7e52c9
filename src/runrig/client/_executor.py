"""A custom executor's side of the executor API."""

import contextlib
import logging
import os
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Self

from runrig._internal.auth import login as login
from runrig._internal.base.units import parse_duration
from runrig._internal.net.discovery.masters import Masters
from runrig._internal.net.errors import ClientError, Refused, Unreachable
from runrig.client._subscription import MAX_BACKOFF_SECONDS, OnDisconnect, Subscription
from runrig.client._transport import ApiTransport
from runrig.wire import mesos
from runrig.wire.executor import Call, CallType, Event

_RECOVERY_SECONDS = 15 * 60.0
_log = logging.getLogger("runrig.client")


class Executor:
    """The connection to the agent that started this process, as its environment describes it."""

    def __init__(
        self,
        *,
        protobuf: bool = False,
        timeout: float = 30.0,
        heartbeat_timeout: float | None = None,
    ) -> None:
        agent = Masters(
            _variable("MESOS_AGENT_ENDPOINT"), lambda _host, _port: login.for_executor()
        )
        self._executor_id = mesos.ExecutorID(_variable("MESOS_EXECUTOR_ID"))
        self._framework_id = mesos.FrameworkID(_variable("MESOS_FRAMEWORK_ID"))
        checkpoints = os.environ.get("MESOS_CHECKPOINT") == "1"
        recovery_seconds = _seconds("MESOS_RECOVERY_TIMEOUT", _RECOVERY_SECONDS)
        self._tasks: dict[mesos.TaskID, mesos.TaskInfo] = {}  # Until an update is acknowledged.
        self._updates: dict[bytes, Call.Update] = {}  # Until acknowledged, in order.
        self._unsent: list[Call.Update] = []
        self._lock = threading.RLock()  # Held while sending, so that updates leave in order.
        self._transport = ApiTransport(
            agent, "/api/v1/executor", protobuf=protobuf, timeout=timeout
        )
        self._subscription = Subscription(
            self._transport,
            Event,
            self._subscribe_call,
            reconnect_timeout=recovery_seconds if checkpoints else 0,
            heartbeat_timeout=heartbeat_timeout,
            # An agent that has restarted waits only about this long for its executors.
            max_backoff=_seconds("MESOS_SUBSCRIPTION_BACKOFF_MAX", MAX_BACKOFF_SECONDS) / 2,
        )

    @property
    def unacknowledged(self) -> tuple[mesos.TaskStatus, ...]:
        """The updates that the agent has not confirmed, and that exiting now might lose."""
        with self._lock:
            return tuple(update.status for update in self._updates.values())

    def events(self, *, on_disconnect: OnDisconnect | None = None) -> Iterator[Event]:
        """Yield events until `close` or SHUTDOWN. An ERROR event is raised as Refused.

        Losing the agent also reads as SHUTDOWN: at once, or if the framework checkpoints, when
        the agent has not returned within its recovery timeout.
        """
        while event := self._next_event(on_disconnect):
            if event.error:
                raise Refused(event.error.message)
            self._keep_track(event)
            yield event
            if event.type == "SHUTDOWN":
                return

    def update(
        self,
        task_id: mesos.TaskID,
        state: mesos.TaskState,
        *,
        message: str | None = None,
        data: bytes | None = None,
        healthy: bool | None = None,
        labels: mesos.Labels | None = None,
    ) -> None:
        """Report on a task. Never raises Unreachable: the update waits for the agent's return."""
        status = mesos.TaskStatus(
            task_id,
            state,
            message=message,
            source="SOURCE_EXECUTOR",
            data=data,
            executor_id=self._executor_id,
            timestamp=time.time(),
            uuid=(key := uuid.uuid4().bytes),
            healthy=healthy,
            labels=labels,
        )
        with self._lock:
            update = self._updates[key] = Call.Update(status)
            self._unsent.append(update)
            self._send_updates()

    def message(self, data: bytes) -> None:
        """Send bytes to the scheduler, with no promise that they arrive."""
        self._send(self._call("MESSAGE", message=Call.Message(data)))

    def close(self) -> None:
        self._transport.abort()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _next_event(self, on_disconnect: OnDisconnect | None) -> Event | None:
        try:
            return self._subscription.next_event(on_disconnect)
        except Unreachable as error:
            _log.warning("Shutting down without the agent: %s", error)
            return Event("SHUTDOWN")

    def _keep_track(self, event: Event) -> None:
        with self._lock:
            if event.subscribed:
                self._subscription.confirm(None)
                self._send_updates()
            elif event.launch:
                self._tasks[event.launch.task.task_id] = event.launch.task
            elif event.launch_group:
                self._tasks |= {task.task_id: task for task in event.launch_group.task_group.tasks}
            elif event.acknowledged:
                self._tasks.pop(event.acknowledged.task_id, None)
                self._updates.pop(event.acknowledged.uuid, None)

    def _subscribe_call(self) -> Call:
        with self._lock:
            self._unsent.clear()
            body = Call.Subscribe(tuple(self._tasks.values()), tuple(self._updates.values()))
        return self._call("SUBSCRIBE", subscribe=body)

    def _send_updates(self) -> None:
        with contextlib.suppress(Unreachable):
            while self._unsent:
                try:
                    self._send(self._call("UPDATE", update=self._unsent[0]))
                except Refused:  # Kept, it would spoil every later SUBSCRIBE.
                    del self._updates[self._unsent.pop(0).status.uuid or b""]
                    raise
                del self._unsent[0]

    def _send(self, call: Call) -> None:
        self._subscription.send(call, idempotent=call.type == "UPDATE")  # It has a uuid.

    def _call(
        self,
        kind: CallType,
        subscribe: Call.Subscribe | None = None,
        update: Call.Update | None = None,
        message: Call.Message | None = None,
    ) -> Call:
        return Call(self._executor_id, self._framework_id, kind, subscribe, update, message)


def _variable(name: str) -> str:
    if not (value := os.environ.get(name)):
        raise ClientError(f"{name} is not set: an executor must be started by an agent")
    return value


def _seconds(name: str, default: float) -> float:
    if (text := os.environ.get(name)) is None:
        return default
    try:
        return parse_duration(text)
    except ValueError:
        raise ClientError(f"{name} is {text!r}, not a duration such as 15mins") from None
