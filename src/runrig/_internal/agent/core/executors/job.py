"""A task of a job: a command that is warned before it is stopped, and paused without a lease.

A job may answer a notice or SIGTERM by saving its work and exiting with 0, which is no success. So
what the task is told is checkpointed before the signal goes out, and `notices.classify_exit` judges
its exit by that, alike before and after a crash.

The supervisor pauses the task when the lease runs out. The agent then reports it as paused, again
and again, until the queue's acknowledgement says that it has not been replaced and may resume. Time
spent paused counts neither towards its time limit nor towards a notice's.

The queue may amend its time limit and its priority while it runs.
"""

from __future__ import annotations

import dataclasses

from msgspec.structs import replace

from runrig._internal.agent.core import events
from runrig._internal.agent.core.container import describe_exit
from runrig._internal.agent.core.effects import (
    NotifyProcesses,
    ResumeProcess,
    Sandbox,
    StartProcess,
)
from runrig._internal.agent.core.executors.command import (
    OUT_OF_TIME,
    CommandExecutor,
    usual_notice_lead,
)
from runrig._internal.agent.core.executors.notices import Notices, classify_exit
from runrig._internal.agent.core.framework import Framework, Task
from runrig._internal.agent.core.kill_policy import grace_of, policy_of, seconds
from runrig._internal.agent.core.statuses import DRAINED, KillCause, lost_or
from runrig._internal.agent.core.stored_state import (
    JobNotice,
    SavedContainer,
    SavedJob,
    Termination,
)
from runrig._internal.jobs import job_layout
from runrig._internal.net.link import messages
from runrig.wire import mesos
from runrig.wire.scheduler import TaskAmendment

_GRACE_AT_LIMIT_SECONDS = 10.0
_DRAIN_LEAD_SECONDS = 10.0  # From a drain's notice to its SIGTERM, if the job names no lead.
_LONGEST_DRAIN_LEAD_SECONDS = 60.0  # Unless the drain's `max_grace_period` allows more.
_REMINDER_SECONDS = 2.0
_CATCH_UP_SECONDS = 0.5  # For an agent that was down or frozen to hear the news.
_REGISTER_SECONDS = 3.0  # The longest that it first waits to be registered again.


class JobExecutor(CommandExecutor):
    """The container of one task of a job."""

    def __init__(self, framework: Framework, task: Task, container_id: str, user: str) -> None:
        super().__init__(framework, task, container_id, user)
        assert task.info.job
        self._job = task.info.job
        work_dir = self.context.settings.work_dir
        self.sandbox = Sandbox(job_layout.sandbox_of(work_dir, self._job.key, task.id), user)
        self._state = SavedJob()
        self._notices = Notices()
        self._may_be_killed = False  # A signal may have gone out since `_state.killed_at`.
        self._limit_due_at: float | None = None
        self._register_by = 0.0  # Until when a limit that has passed waits for the master.

    @property
    def paused(self) -> bool:
        return self._state.paused_at is not None

    def start_effect(self) -> StartProcess:
        return dataclasses.replace(super().start_effect(), job=self._job)

    def on_started(self, event: events.ProcessStarted) -> None:
        super().on_started(event)
        self._send_notices()

    # Notices and kills

    def give_notice(self, task: Task, kill_cause: KillCause, for_seconds: float | None) -> None:
        self._warn(kill_cause, for_seconds)

    def drain(self, task: Task, longest_grace: float | None, kill_cause: KillCause) -> None:
        """Kill the task for a drain.

        One that was not yet warned first gets time to act on a notice.
        """
        grace, lead = grace_of(task.info.kill_policy), 0.0
        can_act = self.started_at is not None and not (self.paused or self.terminating)
        if can_act and self._state.drain:
            _, due, grace = self._state.drain
            lead = max(due - self.context.unix_time, 0)
        elif can_act and self._warn(DRAINED, None):
            lead = seconds(self._job.notice_lead) if self._job.notice_lead else _DRAIN_LEAD_SECONDS
        if longest_grace is None:
            lead = min(lead, _LONGEST_DRAIN_LEAD_SECONDS)
        else:
            lead = min(lead, longest_grace - min(grace, longest_grace / 2))
            grace = min(grace, longest_grace - lead)
        if lead:
            self._change(drain=(kill_cause, self.context.unix_time + lead, grace))
            self.context.timers.after(lead, self._end_drain_lead)
        else:
            task.kill(policy_of(grace), kill_cause)

    def on_reactivated(self) -> None:
        """Let a drain's notice lapse. Not at once, since the task may be on its way out."""
        self._notices.shorten(DRAINED, self.context.unix_time + _LONGEST_DRAIN_LEAD_SECONDS)
        self.note_change()

    def kill(self, task: Task, policy: mesos.KillPolicy | None) -> None:
        if self._state.killed_at is None:
            self._change(killed_at=self.context.unix_time)
        super().kill(task, policy_of(0) if self.paused else policy)

    def _end_drain_lead(self) -> None:
        assert self._state.drain
        kill_cause, _, grace = self._state.drain
        self.task.kill(policy_of(grace), kill_cause)

    def _warn(self, kill_cause: KillCause, for_seconds: float | None) -> bool:
        """Give the task a notice, and return whether that is a new one."""
        if not self.task.info.notice_signal or self.terminating or self.exited:
            return False
        now = self.context.unix_time
        until = None if for_seconds is None else now + for_seconds
        is_new = self._notices.request(kill_cause, until, self._state.paused_at or now)
        self.note_change()
        self._send_notices()
        return is_new

    def _send_notices(self) -> None:
        """Checkpoint and then signal the notices that are wanted, if the task can take them now."""
        can_hear = self.started_at is not None and not (self.paused or self.terminating)
        if can_hear and self._notices.make_due(self.context.unix_time):
            self.note_change()
            self._after_saving(self._signal_notice)

    def _signal_notice(self) -> None:
        number, now = self.task.info.notice_signal, self.context.unix_time
        if number and (sent := self._notices.mark_sent(now)):
            ends = [until - now for until in map(self._end_of, sent) if until is not None]
            standing = max(ends) if len(ends) == len(sent) else None
            self.note_change()
            self.context.emit(NotifyProcesses(self.id, number, standing))

    def _end_of(self, notice: JobNotice) -> float | None:
        """Return until when processes are offered a notice. A time limit may yet be extended."""
        if notice.kill_cause == OUT_OF_TIME and (due := self._due_at()) is not None:
            return due + self.context.unix_offset
        return notice.until

    def _signal(self, force: bool) -> None:
        if self._state.killed_at is not None and not self._may_be_killed:
            self._may_be_killed = True
            self._change(killed_at=self.context.unix_time)
        if force or not self.paused:
            super()._signal(force)

    # The time limit

    def amend(self, amendment: TaskAmendment) -> None:
        """Take a new time limit and priority, and confirm what is in force once that is durable.

        A task that is being stopped keeps the limit that it has.
        """
        task, limit = self.task, amendment.max_completion_time
        job = replace(self._job, priority_by_operator=amendment.priority_by_operator or None)
        task.info = replace(task.info, priority=amendment.priority, job=job)
        if limit != task.info.max_completion_time and not (self.terminating or self.exited):
            if (due := self._due_at()) is not None:  # It may be answering a notice of that limit.
                self._notices.withdraw(OUT_OF_TIME, due + self.context.unix_offset)
                self.note_change()
            task.info = replace(task.info, max_completion_time=limit)
            self._watch_time()
        task.note_change()
        in_force = replace(amendment, max_completion_time=task.info.max_completion_time)
        confirmation = messages.TaskAmended(self.framework.id, in_force)
        task.when_saved("amendment", lambda: self.framework.send(confirmation))

    def _due_at(self) -> float | None:
        """Return when it reaches its time limit, on the core's clock, if it runs under one."""
        limit = self.task.info.max_completion_time
        if not limit or self.started_at is None:
            return None
        return self.started_at + self._state.paused_seconds + seconds(limit)

    def _watch_time(self) -> None:
        info, timers = self.task.info, self.context.timers
        if not info.max_completion_time or self.paused or (due := self._due_at()) is None:
            return
        self._limit_due_at = due
        timers.cancel(self._catch_up)
        timers.at(due, self._run_out_of_time)
        if info.notice_signal:
            given, limit = self._job.notice_lead, seconds(info.max_completion_time)
            lead = seconds(given) if given else usual_notice_lead(limit)
            timers.at(due - lead, self._near_limit)

    def _near_limit(self) -> None:
        if self._limit_due_at is not None and self.context.timers.now < self._limit_due_at:
            self._warn(OUT_OF_TIME, None)

    def _run_out_of_time(self) -> None:
        timers, due = self.context.timers, self._limit_due_at
        self._limit_due_at = None
        if due is not None and timers.now > due + _CATCH_UP_SECONDS:
            self._register_by = timers.now + _REGISTER_SECONDS
            self._catch_up()
        elif not self.task.ended:
            self.task.kill(policy_of(_GRACE_AT_LIMIT_SECONDS), OUT_OF_TIME)
            self.task.report("TASK_KILLING", source="SOURCE_EXECUTOR")  # Too late to extend it.

    def _catch_up(self) -> None:
        """Put off a limit that passed while the agent was down, in case it has been moved."""
        timers = self.context.timers
        if self.context.registered or timers.now >= self._register_by:
            timers.after(_CATCH_UP_SECONDS, self._run_out_of_time)
        else:
            timers.after(_CATCH_UP_SECONDS / 4, self._catch_up)

    def _stop_watching(self) -> None:
        super()._stop_watching()
        for action in (
            self._near_limit,
            self._catch_up,
            self._end_drain_lead,
            self.report_if_paused,
        ):
            self.context.timers.cancel(action)

    # Pauses

    def on_paused(self, since: float) -> None:
        if not self.paused:
            self._change(paused_at=max(since, self._state.resumed_at))
        if self.terminating:
            self.destroy_after(0)
            return
        for action in (self._near_limit, self._catch_up, self._run_out_of_time):
            self.context.timers.cancel(action)
        self._report_running()
        self.report_if_paused()

    def on_acknowledged(self, status: mesos.TaskStatus, resume: bool) -> None:
        """Resume a paused task if `resume` allows it, or else report the pause again soon.

        Leave to resume is used at once or never, since the queue may yet replace the task.
        """
        paused_at, context = self._state.paused_at, self.context
        if not status.paused or paused_at is None or self.terminating or self.exited:
            return
        if not resume:
            context.timers.after(_REMINDER_SECONDS, self.report_if_paused)
            return
        now = context.unix_time
        started_at = now if self.started_at is None else self.started_at + context.unix_offset
        lost = max(now - max(paused_at, started_at), 0)
        self._notices.prolong(paused_at, lost)
        total = self._state.paused_seconds + lost
        self._change(paused_at=None, resumed_at=now, paused_seconds=total)
        context.emit(ResumeProcess(self.id))
        self._report_pause("It has been resumed")
        self._watch_time()
        self._send_notices()

    def report_if_paused(self) -> None:
        """Report that the task is paused, unless such a status is on its way already."""
        is_reported = any(status.paused for status in self.task.updates.waiting)
        if self.paused and not (is_reported or self.terminating or self.exited):
            self._report_pause("It is paused, since its agent lost touch with the leading master")

    def _report_pause(self, message: str) -> None:
        healthy = self.task.statuses[-1].healthy if self.task.statuses else None
        self.task.report("TASK_RUNNING", None, message, healthy=healthy, paused=self.paused or None)

    # Its end

    def _report_end(self, task: Task, termination: Termination) -> None:
        """Give the task its last status. A limit that it exceeded outranks any kill or notice."""
        limitation, state = self.limitation, self._state
        kill = None
        if task.kill_cause and state.killed_at is not None and self._may_be_killed:
            kill = task.kill_cause, state.killed_at
        if limitation and limitation.reason == "REASON_AGENT_DISCONNECTED":  # --recovery_timeout
            gone = lost_or(self.framework.info, "TASK_GONE")
            kill = kill or (KillCause(gone, limitation.reason, limitation.message), 0.0)
        elif limitation:
            task.kill_cause = None
            super()._report_end(task, termination)
            return
        if termination.reason == "REASON_AGENT_DISCONNECTED":  # Its upload or inputs are away.
            task.report(
                lost_or(self.framework.info, "TASK_DROPPED"), termination.reason, termination.cause
            )
        elif termination.reason:
            super()._report_end(task, termination)
        else:
            self._report_classified_exit(task, termination, kill)

    def _report_classified_exit(
        self, task: Task, termination: Termination, kill: tuple[KillCause, float] | None
    ) -> None:
        """Give the task its last status. `kill` is the cause and the time of a kill, if any."""
        exited_at = termination.exited_at or self.context.unix_time
        task.kill_cause, is_success = classify_exit(
            termination, exited_at, kill, self._notices.given, task.info.notice_signal
        )
        if task.kill_cause is None and termination.wait_status is None:
            self._report_exit(task, None)
            return
        own: mesos.TaskState = "TASK_FINISHED" if is_success else "TASK_FAILED"
        state = "TASK_KILLED" if task.kill_cause else own  # Its kill cause replaces that.
        message = f"Command {describe_exit(termination.wait_status)}"
        task.report(state, None, message, "SOURCE_EXECUTOR", timestamp=exited_at)

    # Checkpoints

    def restore(self, saved: SavedContainer) -> None:
        super().restore(saved)
        self._state = saved.job or SavedJob()
        self._notices = Notices(self._state.notices)
        self._may_be_killed = self._state.killed_at is not None

    def resume(self) -> None:
        super().resume()
        if self._state.drain and not self.terminating:
            due = self._state.drain[1] - self.context.unix_offset
            self.context.timers.at(due, self._end_drain_lead)

    def _saved(self) -> SavedContainer:
        return replace(super()._saved(), job=replace(self._state, notices=tuple(self._notices.all)))

    def _change(self, **fields: object) -> None:
        """Change fields of its checkpointed state."""
        self._state = replace(self._state, **fields)
        self.note_change()
