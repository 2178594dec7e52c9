"""A task, from its launch until its last update is acknowledged."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from msgspec.structs import replace

from runrig.agent.core.effects import SignalGroup
from runrig.agent.core.placement import volumes_in
from runrig.agent.core.statuses import KILLED, Ending
from runrig.agent.core.updates import UpdateStream
from runrig.wire import mesos
from runrig.wire.states import TERMINAL_TASK_STATES

if TYPE_CHECKING:
    from runrig.agent.core.container import Container
    from runrig.agent.core.framework import Framework

_log = logging.getLogger(__name__)


class Task:
    def __init__(self, framework: Framework, info: mesos.TaskInfo) -> None:
        self.id = info.task_id.value
        self.info = info
        self.framework = framework
        self.volumes = volumes_in(info.resources)
        self.container: Container | None = None
        self.ending: Ending | None = None  # Set once it is being killed.
        self.updates = UpdateStream(framework.id, framework.context.timers, framework.send)
        self._history: dict[mesos.TaskState, mesos.TaskStatus] = {}
        self._notice_asked = self._notice_sent = False

    @property
    def state(self) -> mesos.TaskState:
        return self.updates.latest_state

    @property
    def ended(self) -> bool:
        return self.updates.ended

    def kill(self, policy: mesos.KillPolicy | None = None, ending: Ending = KILLED) -> None:
        if self.container and not self.ended:
            self.expect(ending)
            self.container.kill(self, policy)

    def give_notice(self) -> None:
        """Send its `notice_signal` once, as soon as it runs."""
        self._notice_asked = True
        number, container = self.info.notice_signal, self.container
        runs = self.state in ("TASK_RUNNING", "TASK_KILLING")
        if number and container and runs and not self._notice_sent:
            self._notice_sent = True
            container.context.emit(SignalGroup(container.id, number))

    def expect(self, ending: Ending) -> None:
        """The first reason that is given for a kill stands."""
        if not (self.ending and self.ending.reason):
            self.ending = ending

    def report(
        self,
        state: mesos.TaskState,
        reason: mesos.TaskStatusReason | None = None,
        message: str | None = None,
        source: mesos.TaskStatusSource = "SOURCE_AGENT",
    ) -> None:
        context = self.framework.context
        uuid = context.new_uuid().bytes
        self.forward(mesos.TaskStatus(self.info.task_id, state, message, source, reason, uuid=uuid))

    def forward(self, status: mesos.TaskStatus) -> None:
        """Complete a status and deliver it."""
        context, container = self.framework.context, self.container
        status = replace(
            self._with_cause_of_kill(status),
            agent_id=self.info.agent_id,
            executor_id=container.info.executor_id if container else None,
            timestamp=status.timestamp or context.unix_time,
            container_status=container.status_with(status.container_status) if container else None,
        )
        _log.debug("Task %r of framework %s is in %s", self.id, self.framework.id, status.state)
        self._history.pop(status.state, None)
        self._history[status.state] = status
        self.updates.add(status)
        if self._notice_asked:
            self.give_notice()
        if self.ended:
            context.counts[status.state] += 1
            if container:
                container.release(self)

    def record(self) -> mesos.Task:
        info, latest = self.info, self.updates.oldest or self._history.get(self.state)
        return mesos.Task(
            info.name,
            info.task_id,
            mesos.FrameworkID(self.framework.id),
            info.agent_id,
            self.state,
            executor_id=info.executor.executor_id if info.executor else None,
            resources=info.resources,
            statuses=tuple(self._history.values()),
            status_update_state=latest.state if latest else None,
            status_update_uuid=latest.uuid if latest else None,
            labels=info.labels,
            discovery=info.discovery,
            kill_policy=info.kill_policy,
            user=info.command.user if info.command else None,
            limits=info.limits,
        )

    def _with_cause_of_kill(self, status: mesos.TaskStatus) -> mesos.TaskStatus:
        ending = self.ending
        if not ending:
            return status
        # A preempted task must not be taken for one that failed, whatever its executor says.
        unfinished = status.state in TERMINAL_TASK_STATES - {"TASK_FINISHED"}
        if unfinished and ending.reason == "REASON_CONTAINER_PREEMPTED":
            status = replace(status, state="TASK_KILLED")
        if status.state not in ("TASK_KILLING", "TASK_KILLED"):
            return status
        return replace(
            status,
            state=ending.state if status.state == "TASK_KILLED" else status.state,
            reason=ending.reason or status.reason,
            message=ending.message or status.message,
        )
