"""A framework on this agent, its executors and its tasks, which all refer to one another.

As in Mesos, every task has an executor, and an executor is a container. `executors/` has the kinds;
here is what they share. `launcher` makes them.

A task ends when it has a terminal status, and is complete when that has been acknowledged. An
executor is complete when it has exited and all its tasks are complete, and a framework with nothing
incomplete is idle and leaves the agent's table. Until then, all three are checkpointed if the
framework has asked for that, which is what `durable` means.
"""

from __future__ import annotations

import abc
import functools
import logging
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from runrig._internal.agent.core.checkpoints import Records
from runrig._internal.agent.core.container import (
    LOST,
    Container,
    agent_variables,
    command_variables,
    describe_exit,
    recovery_variables,
    unrecorded,
)
from runrig._internal.agent.core.context import Context
from runrig._internal.agent.core.effects import (
    Sandbox,
    SignalGroup,
    StartProcess,
    UnlinkVolumes,
    UpdateContainer,
)
from runrig._internal.agent.core.executor_resources import ExecutorResources
from runrig._internal.agent.core.kill_policy import capped_policy, seconds
from runrig._internal.agent.core.statuses import (
    IDLE_GPUS,
    KILLED,
    NO_SANDBOX,
    KillCause,
    UpdateStream,
    lost_or,
)
from runrig._internal.agent.core.stored_state import (
    FRAMEWORK,
    PROGRESS,
    STATUS,
    TASK,
    SavedContainer,
    SavedProgress,
    SavedTask,
    Termination,
)
from runrig._internal.agent.core.timers import Action
from runrig._internal.agent.core.use_meter import UseMeter
from runrig._internal.agent.core.volumes import volumes_in
from runrig._internal.auth.acls import QUEUE_PRINCIPAL
from runrig._internal.base.logs import Logger
from runrig._internal.base.units import duration_text
from runrig._internal.net.link import messages
from runrig._internal.net.link.held_spans import HeldSpan, times_of
from runrig._internal.net.link.messages import StatusUpdate
from runrig._internal.resources import ResourceKind
from runrig.wire import mesos
from runrig.wire.states import TERMINAL_TASK_STATES

MAX_COMPLETED_TASKS = 200
_SAME_MOMENT_SECONDS = 0.01
_LONGEST_JOB_MESSAGE = 4096  # It may quote a huge path, and all must fit in one `Register`.
_log = Logger(__name__)


class Framework:
    """One framework's tasks and executors on this agent. `on_idle` is called when it has none."""

    def __init__(
        self,
        context: Context,
        live_containers: dict[str, Container],
        info: mesos.FrameworkInfo,
        on_idle: Callable[[Framework], None],
    ) -> None:
        assert info.id
        self.id = info.id.value
        self.info = info
        self.context = context
        self.live_containers = live_containers  # The agent's, for its executors to join.
        self.durable = bool(info.checkpoint)
        self.shutting_down = False
        self.tasks: dict[str, Task] = {}
        self.named_executors: dict[str, NamedExecutor] = {}  # Those that run, by executor id.
        self.executors: dict[str, Executor] = {}  # All that are not complete, by container id.
        self.completed_executors: deque[Executor] = deque(
            maxlen=context.settings.max_completed_executors
        )
        self._on_idle = on_idle

    @property
    def idle(self) -> bool:
        return not (self.tasks or self.executors)

    def records(self) -> Records:
        """Return what the store is to hold of it."""
        return {} if self.idle else {FRAMEWORK + self.id: self.info}

    def update(self, info: mesos.FrameworkInfo) -> None:
        self.info = info
        self._note_change()

    def send(self, message: messages.ToMaster) -> None:
        """Send a message to the master, unless the framework is being shut down."""
        if not self.shutting_down:
            self.context.send(message)

    def known_executors(self) -> Iterator[Executor]:
        """Yield every executor that is still on record, the members of groups too."""
        yield from (task.executor for task in self.tasks.values() if task.executor)
        yield from (*self.executors.values(), *self.completed_executors)

    def add_executor(self, executor: Executor) -> None:
        self.executors[executor.id] = executor
        if isinstance(executor, NamedExecutor) and not executor.exited:
            self.named_executors[executor.info.executor_id.value] = executor

    def acknowledge(self, task_id: str, uuid: bytes, resume: bool) -> None:
        """Take the acknowledgement of a status, and complete its task if that was the last."""
        if task := self.tasks.get(task_id):
            oldest = task.updates.oldest
            task.acknowledge(uuid)
            if task.executor and oldest and oldest.uuid == uuid:
                task.executor.on_acknowledged(oldest, resume)
            if task.updates.complete:
                self.complete(task)
                self.leave_if_idle()

    def repeat_updates(self) -> None:
        for task in self.tasks.values():
            task.updates.repeat()

    def shut_down(self) -> None:
        """End all its executors. No status of theirs will be sent or awaited."""
        self.shutting_down = True
        for executor in list(self.executors.values()):
            if not executor.exited:
                executor.shut_down()
        for task in [task for task in self.tasks.values() if task.ended]:
            self.complete(task)
        self.leave_if_idle()

    def shut_down_executor(self, executor_id: str) -> None:
        """End an executor. A command task's executor has the task's id."""
        if executor := self.named_executors.get(executor_id):
            executor.shut_down()
        elif (task := self.tasks.get(executor_id)) and not task.info.executor:
            task.kill()

    def executor_exited(self, executor_id: str, wait_status: int | None) -> None:
        """Tell the master that a named executor has ended, or will never start."""
        self.named_executors.pop(executor_id, None)
        if not self.shutting_down:
            self.context.send_reliably(messages.ExecutorExited(self.id, executor_id, wait_status))

    def on_executor_ended(self, executor: Executor) -> None:
        if isinstance(executor, NamedExecutor) and executor.termination:
            self.executor_exited(executor.info.executor_id.value, executor.termination.wait_status)
            if executor.termination != LOST and (span := executor.held_span()):
                self.context.remember(span)
        if self.shutting_down:
            for task in [task for task in executor.tasks.values() if task.ended]:
                self.complete(task)
        self.retire_if_complete(executor)
        self.leave_if_idle()

    def retire_if_complete(self, executor: Executor) -> None:
        if executor.exited and not executor.tasks and executor.id in self.executors:
            del self.executors[executor.id]
            self.completed_executors.append(executor)

    def complete(self, task: Task) -> None:
        """Drop an ended task, whose statuses are acknowledged or no longer wanted."""
        task.discard()
        del self.tasks[task.id]
        # A job's usage was stored with its end.
        if not task.info.job and (times := times_of(task.statuses)):
            began_at = min(times[0], task.began_at)
            self.context.remember(HeldSpan(self.id, task.info.resources, began_at, times[1]))
        if task.executor:
            task.executor.complete(task)

    def leave_if_idle(self) -> None:
        if self.idle:
            self._note_change()
            self._on_idle(self)

    def _note_change(self) -> None:
        if self.durable:
            self.context.checkpoints.note_change(self)


class Executor(Container):
    """A container that runs tasks: a command task's, the DEFAULT executor, or a custom one."""

    def __init__(
        self, framework: Framework, info: mesos.ExecutorInfo, container_id: str, user: str
    ) -> None:
        context = framework.context
        directory = (
            f"{context.settings.work_dir}/slaves/{context.agent_id}/frameworks/{framework.id}"
            f"/executors/{info.executor_id.value}/runs/{container_id.replace('.', '/containers/')}"
        )
        sandbox = Sandbox(directory, user)
        super().__init__(
            context, framework.live_containers, container_id, sandbox, framework.durable
        )
        self.framework = framework
        self.info = info
        self.tasks: dict[str, Task] = {}
        self.completed_tasks: deque[mesos.Task] = deque(maxlen=MAX_COMPLETED_TASKS)
        self._own_volumes = volumes_in(info.resources)
        self._allocated = ExecutorResources(info.resources)

    @abc.abstractmethod
    def kill(self, task: Task, policy: mesos.KillPolicy | None) -> None:
        """Begin to kill one of its tasks, whose `kill_cause` is set."""

    @property
    def live_tasks(self) -> list[Task]:
        return [task for task in self.tasks.values() if not task.ended]

    @property
    def volumes(self) -> tuple[ResourceKind, ...]:
        """The persistent volumes that it and its live tasks are using."""
        if self.exited:
            return ()
        return (*self._own_volumes, *(kind for task in self.live_tasks for kind in task.volumes))

    @property
    def shutdown_grace(self) -> float:
        own = self.info.shutdown_grace_period
        return seconds(own) if own else self.context.settings.executor_shutdown_grace_period

    def start_effect(self) -> StartProcess:
        command = self.info.command or mesos.CommandInfo()
        variables = (
            agent_variables(self.context.settings)
            | command_variables(command, self.sandbox.directory)
            | self._identity_variables()
        )
        return StartProcess(
            self.id,
            self.kind,
            self.sandbox,
            command,
            self.info.container,
            variables,
            self._allocated.resources,
            self._allocated.limits,
            self.volumes,
            durable=self.durable,
        )

    def adopt(self, task: Task) -> None:
        """Become a task's executor."""
        task.executor = self
        self.hold(task)

    def hold(self, task: Task) -> None:
        """List a task and count its resources, as a group does for those of its members."""
        self.tasks[task.id] = task
        if not task.ended:
            self._allocated.add(task.info)

    def give_notice(self, task: Task, kill_cause: KillCause, for_seconds: float | None) -> None:
        """Warn a task that it may be killed within so many seconds, or at any time."""
        task.give_notice()

    def drain(self, task: Task, longest_grace: float | None, kill_cause: KillCause) -> None:
        """Warn and kill a task, because the agent is being drained."""
        task.give_notice()
        task.kill(capped_policy(task.info, longest_grace), kill_cause)

    def evict(self, task: Task, kill_cause: KillCause, longest_grace: float) -> None:
        """Kill a task against its framework's will, so that it ends whatever its executor does."""
        task.kill(capped_policy(task.info, longest_grace), kill_cause)

    def amend_status(self, status: mesos.TaskStatus) -> mesos.TaskStatus:
        """Return a status of one of its tasks, with whatever this kind of executor adds."""
        return status

    def on_acknowledged(self, status: mesos.TaskStatus, resume: bool) -> None:
        """React to the acknowledgement of a status. `resume` lets a paused task go on."""

    def release(self, task: Task) -> None:
        """Give up the resources and volumes of a task that has ended."""
        self._allocated.remove(task.info)
        if task.volumes:
            self.context.emit(UnlinkVolumes(self.sandbox, self.volumes))

    def complete(self, task: Task) -> None:
        """Move a task whose last update is acknowledged to the completed ones."""
        del self.tasks[task.id]
        self.completed_tasks.append(task.record())
        self.note_change()
        self.framework.retire_if_complete(self)

    def _resize(self) -> None:
        """Have the container's limits follow what it and its tasks now hold."""
        if not self.exited:
            held = self._allocated
            self._emit_after_saving(UpdateContainer(self.id, held.resources, held.limits))

    def _on_end(self, termination: Termination) -> None:
        if not self.parent:
            self.context.counts["executors_terminated"] += 1
        if self._own_volumes:
            self.context.emit(UnlinkVolumes(self.sandbox, ()))
        for task in self.live_tasks:
            if task.executor is self and not task.ended:
                self._report_end(task, termination)
        self.framework.on_executor_ended(self)

    def _report_end(self, task: Task, termination: Termination) -> None:
        """Give a task its last status, from how the container ended."""
        if limitation := self.limitation:
            exceeded = (
                mesos.TaskResourceLimitation(limitation.resources) if limitation.resources else None
            )
            task.report("TASK_FAILED", limitation.reason, limitation.message, limitation=exceeded)
        elif termination.reason is None:
            self._report_exit(task, termination.wait_status)
        elif task.kill_cause and termination.reason in (
            LOST.reason,
            "REASON_TASK_KILLED_DURING_LAUNCH",
        ):
            task.report("TASK_KILLED", termination.reason, termination.cause)
        elif termination.reason == LOST.reason:
            task.report(
                lost_or(self.framework.info, "TASK_GONE"), termination.reason, termination.cause
            )
        else:
            self.context.counts["launch_errors"] += 1
            task.report("TASK_FAILED", termination.reason, termination.cause)

    def _report_exit(self, task: Task, wait_status: int | None) -> None:
        """Give a task its last status, when the container's process ran and exceeded no limit."""
        state: mesos.TaskState = "TASK_KILLED" if task.kill_cause else "TASK_FAILED"
        task.report(state, "REASON_EXECUTOR_TERMINATED", f"Executor {describe_exit(wait_status)}")

    def _is_kept(self) -> bool:
        return not self.exited or bool(self.tasks)

    def _saved(self) -> SavedContainer:
        return replace(super()._saved(), framework_id=self.framework.id)

    def _identity_variables(self) -> dict[str, str]:
        """Return the variables that tell the process which executor it is, as Mesos sets them."""
        context, checkpoint = self.context, self.framework.durable
        return {
            "MESOS_AGENT_ENDPOINT": context.settings.endpoint,
            "MESOS_SLAVE_PID": f"slave(1)@{context.settings.endpoint}",
            "MESOS_SLAVE_ID": context.agent_id,
            "MESOS_FRAMEWORK_ID": self.framework.id,
            "MESOS_EXECUTOR_ID": self.info.executor_id.value,
            "MESOS_EXECUTOR_SHUTDOWN_GRACE_PERIOD": duration_text(self.shutdown_grace),
            "MESOS_CHECKPOINT": "1" if checkpoint else "0",
            **(recovery_variables(context.settings) if checkpoint else {}),
        }


class NamedExecutor(Executor):
    """An executor that its framework has named. It is sent tasks for as long as it runs."""

    @abc.abstractmethod
    def add(self, tasks: list[Task]) -> None:
        """Take on one task or a group, and start if this is the first."""

    def held_span(self) -> HeldSpan | None:
        """Return what it holds apart from its tasks, and since when, if it has started."""
        if self.started_at is None or not self.info.resources:
            return None
        context = self.context
        began_at = self.started_at + context.unix_offset
        ended_at = context.unix_time if self.exited else None
        return HeldSpan(self.framework.id, self.info.resources, began_at, ended_at)

    def _saved(self) -> SavedContainer:
        return replace(super()._saved(), executor=self.info)


class Task:
    """A task, from its launch until its last update is acknowledged.

    A checkpointed task sends no status until the store has that, and the last acknowledgement.
    """

    def __init__(
        self, framework: Framework, info: mesos.TaskInfo, key: str, group: str | None
    ) -> None:
        self.id = info.task_id.value
        self.info = info
        self.framework = framework
        self.group = group
        self.volumes = volumes_in(info.resources)
        self.executor: Executor | None = None
        self.queued = False  # It has not been sent to its custom executor yet.
        self.kill_cause: KillCause | None = None  # Set once it is being killed.
        self.meter: UseMeter | None = None  # Once it has been measured.
        self.updates = UpdateStream(framework.id, framework.context.timers, self._send)
        self._key = key  # Of its records. Unlike its id, no other launch has it.
        self._durable = framework.durable
        self._acknowledged = 0  # How many of its statuses.
        # The latest status in each state, with its number among all the task's statuses.
        self._history: dict[mesos.TaskState, tuple[int, mesos.TaskStatus]] = {}
        # Its launch, or if an earlier agent took that, its first status since.
        self._first_seen_at = framework.context.unix_time
        self._notice_asked = self._notice_sent = False

    @property
    def statuses(self) -> tuple[mesos.TaskStatus, ...]:
        """Its latest status in each state, in order."""
        return tuple(status for _, status in self._history.values())

    @property
    def state(self) -> mesos.TaskState:
        return self.updates.latest_state

    @property
    def ended(self) -> bool:
        return self.updates.ended

    @property
    def began_at(self) -> float:
        """The Unix time of its first sign of life, or infinity."""
        executor = self.executor
        if not executor or executor.started_at is None or isinstance(executor, NamedExecutor):
            return self._first_seen_at
        return min(self._first_seen_at, executor.started_at + executor.context.unix_offset)

    def early_span(self) -> HeldSpan | None:
        """Return what it held before the first of `statuses`, or so far if it has none.

        A job's task has none while its image is fetched, and a repeated status replaces the first.
        """
        times, command, began_at = times_of(self.statuses), self.info.command, self.began_at
        ended_at = times[0] if times else None
        if began_at + _SAME_MOMENT_SECONDS >= (ended_at or math.inf):
            return None
        user = command.user if command else None
        return HeldSpan(self.framework.id, self.info.resources, began_at, ended_at, user)

    def kill(self, policy: mesos.KillPolicy | None = None, kill_cause: KillCause = KILLED) -> None:
        if self.executor and not self.ended:
            self.expect(kill_cause)
            self.executor.kill(self, policy)

    def give_notice(self) -> None:
        """Send its `notice_signal` once, as soon as it runs."""
        self._notice_asked = True
        self.note_change()
        number, executor = self.info.notice_signal, self.executor
        runs = self.state in ("TASK_RUNNING", "TASK_KILLING")
        if number and executor and runs and not self._notice_sent:
            self._notice_sent = True
            executor.context.emit(SignalGroup(executor.id, number))

    def expect(self, kill_cause: KillCause) -> None:
        """Note why it is about to be killed. The first cause that has a reason stands."""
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
        """Make a status of the agent's own, and deliver it."""
        fields["uuid"] = self.framework.context.new_uuid().bytes
        self.forward(mesos.TaskStatus(self.info.task_id, state, message, source, reason, **fields))

    def forward(self, status: mesos.TaskStatus) -> None:
        """Add what the agent knows to a status, and deliver it."""
        context, executor = self.framework.context, self.executor
        if executor:
            status = executor.amend_status(status)
        if self.info.job and len(text := status.message or "") > _LONGEST_JOB_MESSAGE:
            half = _LONGEST_JOB_MESSAGE // 2
            status = replace(status, message=f"{text[: half - 3]}...{text[-half:]}")
        status = replace(
            self._with_cause_of_kill(status),
            agent_id=self.info.agent_id,
            executor_id=executor.info.executor_id if executor else None,
            timestamp=status.timestamp or context.unix_time,
            container_status=executor.status_with(status.container_status) if executor else None,
            peak_memory_bytes=self._peak_memory(),
            use=self._final_use() if status.state in TERMINAL_TASK_STATES else None,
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
        self._first_seen_at = min(self._first_seen_at, status.timestamp or math.inf)
        self._history.pop(status.state, None)
        self._history[status.state] = (self._acknowledged + len(self.updates.waiting), status)
        self.note_change()
        self.updates.add(status)
        if self._notice_asked:
            self.give_notice()
        if self.ended:
            context.counts[status.state] += 1
            if executor:
                executor.release(self)

    def acknowledge(self, uuid: bytes) -> None:
        if self.updates.is_oldest(uuid):
            self._acknowledged += 1
            self.note_change()
            self.updates.acknowledge(uuid)

    def discard(self) -> None:
        """Drop its undelivered statuses, and its records in the store."""
        self.updates.discard()
        self.note_change()
        self._durable = False

    def record(self) -> mesos.Task:
        """Return it as Mesos's `Task` message."""
        info, statuses = self.info, self.statuses
        if statuses and statuses[-1].use and not info.job:  # Mesos's readers did not ask for it.
            statuses = (*statuses[:-1], replace(statuses[-1], use=None))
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
        termination = self.executor.termination if self.executor else None
        return termination.peak_memory if termination and self.info.report_peak_memory else None

    def _final_use(self) -> mesos.TaskUse | None:
        """Return all that it has used. A custom executor's CPU time is not one task's alone."""
        executor = self.executor
        termination = executor.termination if executor and executor.kind != "executor" else None
        cpu_seconds = termination.cpu_seconds if termination else None
        if self.meter:
            return self.meter.final(cpu_seconds)
        return None if cpu_seconds is None else mesos.TaskUse(cpu_seconds=cpu_seconds)

    def _job_end(self, status: mesos.TaskStatus) -> mesos.JobTaskEnd | None:
        """Return the facts of its end, which only the job queue is sent."""
        executor = self.executor
        termination = executor.termination if executor else None
        if not self.info.job:
            # The first release's queue launched its tasks without a `JobInfo`.
            is_queues = self.framework.info.principal == QUEUE_PRINCIPAL
            if is_queues and termination and termination.wait_status is not None:
                return mesos.JobTaskEnd(termination.wait_status)
            return None
        end = status.job_end or (termination.job_end if termination else None)
        end = end or mesos.JobTaskEnd(output=None if termination == LOST else NO_SANDBOX)
        if executor and executor.limitation and executor.limitation.machine_fault:
            return replace(end, machine_fault=True)
        return end

    def _with_cause_of_kill(self, status: mesos.TaskStatus) -> mesos.TaskStatus:
        """Return the status with the state and the reason of the `kill_cause`, if that applies."""
        kill_cause = self.kill_cause
        if not kill_cause:
            return status
        # A preempted task must not be taken for one that failed, whatever its executor says.
        unfinished = status.state in TERMINAL_TASK_STATES - {"TASK_FINISHED"}
        if unfinished and kill_cause.reason == "REASON_CONTAINER_PREEMPTED":
            status = replace(status, state="TASK_KILLED")
        if status.state not in ("TASK_KILLING", "TASK_KILLED"):
            return status
        if kill_cause == IDLE_GPUS:
            gpus = tuple(each for each in self.info.resources if each.name == "gpus")
            status = replace(status, limitation=mesos.TaskResourceLimitation(gpus))
        return replace(
            status,
            state=kill_cause.state if status.state == "TASK_KILLED" else status.state,
            reason=kill_cause.reason or status.reason,
            message=kill_cause.message or status.message,
        )

    # Checkpoints

    def save_launch(self) -> None:
        """Checkpoint a new task, and fail it if that cannot be done."""
        if self._durable:
            self.note_change()
            self.framework.context.checkpoints.after_attempt(self._on_launch_saved)

    def note_change(self) -> None:
        if self._durable:
            self.framework.context.checkpoints.note_change(self)

    def when_saved(self, purpose: str, action: Action) -> None:
        """Run an action once its changes are durable, in place of any of that purpose."""
        if self._durable:
            self.framework.context.checkpoints.when_durable((self, purpose), action)
        else:
            action()

    def records(self) -> Records:
        """Return what the store is to hold of it."""
        if not self._durable:
            return {}
        key, container_id = self._key, self.executor.id if self.executor else None
        numbered = (*self._history.values(), *enumerate(self.updates.waiting, self._acknowledged))
        return {
            TASK + key: SavedTask(self.framework.id, self.info, container_id, self.group),
            PROGRESS + key: SavedProgress(
                self._acknowledged,
                self.queued,
                self.kill_cause,
                self._notice_asked,
                self._notice_sent,
                self.meter.totals if self.meter else None,
            ),
            **{f"{STATUS}{key}/{number}": status for number, status in numbered},
        }

    def restore(self, progress: SavedProgress, statuses: dict[int, mesos.TaskStatus]) -> None:
        self._acknowledged, self.queued = progress.acknowledged, progress.queued
        self._notice_asked, self._notice_sent = progress.notice_asked, progress.notice_sent
        self.kill_cause, self._first_seen_at = progress.kill_cause, math.inf
        self.meter = UseMeter(progress.use) if progress.use else None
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
        """Fail a task that could not be checkpointed. Its status cannot wait for the store."""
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
