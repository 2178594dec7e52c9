"""A task, from its launch until its last update is acknowledged."""

from __future__ import annotations

import functools
import logging
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from runrig._internal.agent.core.checkpoints import Records
from runrig._internal.agent.core.effects import SignalGroup
from runrig._internal.agent.core.process_tree import LOST, unrecorded
from runrig._internal.agent.core.statuses import KILLED, NO_SANDBOX, KillCause, UpdateStream
from runrig._internal.agent.core.stored_state import (
    PROGRESS,
    STATUS,
    TASK,
    SavedProgress,
    SavedTask,
)
from runrig._internal.agent.core.timers import Action
from runrig._internal.agent.core.volumes import volumes_in
from runrig._internal.auth.acls import QUEUE_PRINCIPAL
from runrig._internal.base.logs import Logger
from runrig._internal.net.link.messages import StatusUpdate
from runrig.wire import mesos
from runrig.wire.states import TERMINAL_TASK_STATES

if TYPE_CHECKING:
    from runrig._internal.agent.core.container import Executor
    from runrig._internal.agent.core.executors.checks import Checks
    from runrig._internal.agent.core.framework import Framework

_LONGEST_JOB_MESSAGE = 4096  # It may quote a huge path, and all must fit in one `Register`.
_log = Logger(__name__)


class Task:
    """A checkpointed task sends no status until the store has it, and the last acknowledgement."""

    def __init__(
        self, framework: Framework, info: mesos.TaskInfo, key: str, group: str | None
    ) -> None:
        self.id = info.task_id.value
        self.info = info
        self.framework = framework
        self.group = group
        self.volumes = volumes_in(info.resources)
        self.container: Executor | None = None
        self.checks: Checks | None = None  # Those that the agent runs.
        self.queued = False  # For a custom executor.
        self.kill_cause: KillCause | None = None  # Set once it is being killed.
        self.updates = UpdateStream(framework.id, framework.context.timers, self._send)
        self._key = key
        self._durable = framework.durable
        self._acknowledged = 0
        # The latest status in each state, with its number among all the task's statuses.
        self._history: dict[mesos.TaskState, tuple[int, mesos.TaskStatus]] = {}
        self._notice_asked = self._notice_sent = False

    @property
    def statuses(self) -> tuple[mesos.TaskStatus, ...]:
        """The latest in each state, in order."""
        return tuple(status for _, status in self._history.values())

    @property
    def state(self) -> mesos.TaskState:
        return self.updates.latest_state

    @property
    def ended(self) -> bool:
        return self.updates.ended

    def kill(self, policy: mesos.KillPolicy | None = None, kill_cause: KillCause = KILLED) -> None:
        if self.container and not self.ended:
            self.expect(kill_cause)
            self.container.kill(self, policy)

    def give_notice(self) -> None:
        """Send its `notice_signal` once, as soon as it runs."""
        self._notice_asked = True
        self.note_change()
        number, container = self.info.notice_signal, self.container
        runs = self.state in ("TASK_RUNNING", "TASK_KILLING")
        if number and container and runs and not self._notice_sent:
            self._notice_sent = True
            container.context.emit(SignalGroup(container.id, number))

    def expect(self, kill_cause: KillCause) -> None:
        """The first reason that is given for a kill stands."""
        if not (self.kill_cause and self.kill_cause.reason):
            self.kill_cause = kill_cause
            self.note_change()

    def report(
        self,
        state: mesos.TaskState,
        reason: mesos.TaskStatusReason | None = None,
        message: str | None = None,
        source: mesos.TaskStatusSource = "SOURCE_AGENT",
        **fields: Any,
    ) -> None:
        fields["uuid"] = self.framework.context.new_uuid().bytes
        self.forward(mesos.TaskStatus(self.info.task_id, state, message, source, reason, **fields))

    def forward(self, status: mesos.TaskStatus) -> None:
        """Complete a status and deliver it."""
        context, container = self.framework.context, self.container
        if self.checks:
            status = self.checks.added_to(status)
        if self.info.job and len(text := status.message or "") > _LONGEST_JOB_MESSAGE:
            half = _LONGEST_JOB_MESSAGE // 2
            status = replace(status, message=f"{text[: half - 3]}...{text[-half:]}")
        status = replace(
            self._with_cause_of_kill(status),
            agent_id=self.info.agent_id,
            executor_id=container.info.executor_id if container else None,
            timestamp=status.timestamp or context.unix_time,
            container_status=container.status_with(status.container_status) if container else None,
            peak_memory_bytes=self._peak_memory(),
            job_end=self._job_end(status) if status.state in TERMINAL_TASK_STATES else None,
        )
        level = logging.INFO if status.state in TERMINAL_TASK_STATES else logging.DEBUG
        what = f"{status.state}: {status.message}" if status.message else status.state
        _log.log(
            level,
            "Task {task_id!r} of framework {framework_id} is in {}",
            what,
            task_id=self.id,
            framework_id=self.framework.id,
        )
        self._history.pop(status.state, None)
        self._history[status.state] = (self._acknowledged + len(self.updates.waiting), status)
        self.note_change()
        self.updates.add(status)
        if self._notice_asked:
            self.give_notice()
        if self.ended:
            context.counts[status.state] += 1
            if container:
                container.release(self)

    def acknowledge(self, uuid: bytes) -> None:
        if self.updates.is_oldest(uuid):
            self._acknowledged += 1
            self.note_change()
            self.updates.acknowledge(uuid)

    def discard(self) -> None:
        self.updates.discard()
        self.note_change()
        self._durable = False

    def record(self) -> mesos.Task:
        info, statuses = self.info, self.statuses
        latest = self.updates.oldest or (statuses[-1] if statuses else None)
        return mesos.Task(
            info.name,
            info.task_id,
            mesos.FrameworkID(self.framework.id),
            info.agent_id,
            self.state,
            executor_id=info.executor.executor_id if info.executor else None,
            resources=info.resources,
            statuses=statuses,
            status_update_state=latest.state if latest else None,
            status_update_uuid=latest.uuid if latest else None,
            labels=info.labels,
            discovery=info.discovery,
            kill_policy=info.kill_policy,
            container=info.container,
            health_check=info.health_check,
            user=info.command.user if info.command else None,
            limits=info.limits,
        )

    def _peak_memory(self) -> int | None:
        termination = self.container.termination if self.container else None
        return termination.peak_memory if termination and self.info.report_peak_memory else None

    def _job_end(self, status: mesos.TaskStatus) -> mesos.JobTaskEnd | None:
        container = self.container
        termination = container.termination if container else None
        if not self.info.job:
            # The first release's queue launched its tasks without a `JobInfo`.
            is_queues = self.framework.info.principal == QUEUE_PRINCIPAL
            if is_queues and termination and termination.wait_status is not None:
                return mesos.JobTaskEnd(termination.wait_status)
            return None
        end = status.job_end or (termination.job_end if termination else None)
        end = end or mesos.JobTaskEnd(output=None if termination == LOST else NO_SANDBOX)
        if container and container.limitation and container.limitation.machine_fault:
            return replace(end, machine_fault=True)
        return end

    def _with_cause_of_kill(self, status: mesos.TaskStatus) -> mesos.TaskStatus:
        kill_cause = self.kill_cause
        if not kill_cause:
            return status
        # A preempted task must not be taken for one that failed, whatever its executor says.
        unfinished = status.state in TERMINAL_TASK_STATES - {"TASK_FINISHED"}
        if unfinished and kill_cause.reason == "REASON_CONTAINER_PREEMPTED":
            status = replace(status, state="TASK_KILLED")
        if status.state not in ("TASK_KILLING", "TASK_KILLED"):
            return status
        return replace(
            status,
            state=kill_cause.state if status.state == "TASK_KILLED" else status.state,
            reason=kill_cause.reason or status.reason,
            message=kill_cause.message or status.message,
        )

    # Checkpoints

    def save_launch(self) -> None:
        if self._durable:
            self.note_change()
            self.framework.context.checkpoints.after_attempt(self._on_launch_saved)

    def note_change(self) -> None:
        if self._durable:
            self.framework.context.checkpoints.note_change(self)

    def when_saved(self, purpose: str, action: Action) -> None:
        if self._durable:
            self.framework.context.checkpoints.when_durable((self, purpose), action)
        else:
            action()

    def records(self) -> Records:
        if not self._durable:
            return {}
        key, container_id = self._key, self.container.id if self.container else None
        numbered = (*self._history.values(), *enumerate(self.updates.waiting, self._acknowledged))
        return {
            TASK + key: SavedTask(self.framework.id, self.info, container_id, self.group),
            PROGRESS + key: SavedProgress(
                self._acknowledged,
                self.queued,
                self.kill_cause,
                self._notice_asked,
                self._notice_sent,
            ),
            **{f"{STATUS}{key}/{number}": status for number, status in numbered},
        }

    def restore(self, progress: SavedProgress, statuses: dict[int, mesos.TaskStatus]) -> None:
        self._acknowledged, self.queued = progress.acknowledged, progress.queued
        self._notice_asked, self._notice_sent = progress.notice_asked, progress.notice_sent
        self.kill_cause = progress.kill_cause
        numbered = sorted(statuses.items())
        for number, status in numbered:
            self._history.pop(status.state, None)
            self._history[status.state] = (number, status)
        waiting = [status for number, status in numbered if number >= self._acknowledged]
        self.updates.restore(waiting, numbered[-1][1].state if numbered else "TASK_STAGING")

    def _send(self, update: StatusUpdate) -> None:
        if self._durable:
            self.when_saved("update", functools.partial(self._send_if_current, update))
        else:
            self.framework.send(update)

    def _send_if_current(self, update: StatusUpdate) -> None:
        if self._durable and self.updates.oldest is update.status:
            self.framework.send(update)

    def _on_launch_saved(self, failure: str | None) -> None:
        """A task that the store never had can say so without it."""
        if not (failure and self._durable):
            return
        self._durable = False
        if self.ended:
            del self.updates.waiting[:-1]
            self.updates.repeat()
        else:
            self.updates.discard()
            termination = unrecorded(failure)
            self.report(
                "TASK_FAILED", termination.reason, termination.cause, job_end=termination.job_end
            )
