"""Picking up after a restart: first from the store, then from what the supervisor reports.

The constructor rebuilds the checkpointed frameworks, executors and tasks. `reconcile` then compares
them with the containers that really exist. One that runs is resumed, one that has ended meanwhile
is ended, and one of which nothing is found is lost. A container that runs but is not on record is
an orphan, and is killed before the agent registers and its resources are offered again.
"""

import itertools
from collections.abc import Callable

from runrig._internal.agent.core import events
from runrig._internal.agent.core.container import LOST, Container
from runrig._internal.agent.core.context import Context
from runrig._internal.agent.core.effects import ForgetProcess, SignalProcess
from runrig._internal.agent.core.exec_session import ExecSession
from runrig._internal.agent.core.executors.default import DefaultExecutor, GroupMember
from runrig._internal.agent.core.executors.job import JobExecutor
from runrig._internal.agent.core.framework import Executor, Framework, Task
from runrig._internal.agent.core.launcher import new_command_executor, new_named_executor
from runrig._internal.agent.core.operator_containers import OperatorContainers
from runrig._internal.agent.core.statuses import NO_SANDBOX
from runrig._internal.agent.core.stored_state import (
    CONTAINER,
    FRAMEWORK,
    SavedContainer,
    SavedWork,
    Termination,
    parent_of,
)
from runrig._internal.base.logs import Logger
from runrig.wire import mesos

_ORPHAN_TIMEOUT_SECONDS = 10.0  # For an orphan that SIGKILL does not end.
_log = Logger(__name__)


class Recovery:
    """The recovery of one start of the agent, which does not register until this is `done`."""

    def __init__(
        self,
        context: Context,
        containers: dict[str, Container],
        saved: SavedWork,
        open_framework: Callable[[mesos.FrameworkInfo], Framework],
        operator_containers: OperatorContainers,
    ) -> None:
        self._context, self._containers = context, containers
        self._has_reconciled = False
        self._orphans: set[str] = set()
        frameworks = {key: open_framework(info) for key, info in saved.frameworks.items()}
        tasks: dict[str | None, list[Task]] = {}
        for key, record in saved.tasks.items():
            task = Task(frameworks[record.framework_id], record.info, key, record.group)
            task.restore(saved.progress[key], saved.statuses.get(key, {}))
            task.framework.tasks[task.id] = task
            tasks.setdefault(record.container_id, []).append(task)
        self._restored: dict[str, Container] = {}
        for name, container in sorted(saved.containers.items()):  # Parents come first.
            if container.request:
                self._restored[name] = operator_containers.restore(name, container)
            else:
                framework = frameworks[str(container.framework_id)]
                self._restore(framework, name, container, tasks.get(name, []))
        for name, framework in frameworks.items():
            context.checkpoints.note_restored(framework, FRAMEWORK + name)
        for name, restored in self._restored.items():
            context.checkpoints.note_restored(restored, CONTAINER + name)
        for task in itertools.chain(*tasks.values()):
            context.checkpoints.note_restored(task)

    @property
    def done(self) -> bool:
        return self._has_reconciled and not self._orphans

    def reconcile(self, found: events.ContainersRecovered) -> None:
        """Bring the restored containers into line with what was found.

        A container is never started again, since it may have run already.
        """
        containers = self._containers
        self._has_reconciled = True
        for container in self._restored.values():
            container.set_clock()
            if isinstance(container, Executor) and container.exited and not container.tasks:
                container.note_change()
                container.framework.retire_if_complete(container)
        self._restored = {}
        reports = {report.container_id: report for report in found.reports}
        for name in sorted((reports.keys() | found.starting) - containers.keys()):
            self._end_orphan(name, reports.get(name))
        ends = {
            name: reports.get(name)
            for name in sorted(containers, reverse=True)  # Children come first.
            if name not in found.starting
            and not isinstance(reports.get(name), events.ProcessStarted)
        }
        for name, container in containers.items():
            if name not in ends:
                container.resume()
        # Those that finished go first, or the failure of a sibling would count them as killed.
        for name in sorted(ends, key=lambda name: (-name.count("."), not _is_success(ends[name]))):
            if report := ends[name]:
                self.on_report(report)
            else:
                containers[name].end(LOST)
        for name, report in reports.items():
            if name in containers:
                self.on_report(report)

    def on_report(self, report: events.ProcessReport) -> None:
        """Pass the news of a process on to its container, during recovery or at any later time."""
        container = self._containers.get(report.container_id)
        if isinstance(report, events.ProcessStarted):
            if container:
                container.on_started(report)
        elif container is None:
            self._forget_orphan(report.container_id)
        else:
            if isinstance(report, events.ProcessEnded):
                container.limitation = container.limitation or report.limitation
            container.end(_termination_of(report, isinstance(container, JobExecutor | ExecSession)))

    def _restore(
        self, framework: Framework, name: str, saved: SavedContainer, tasks: list[Task]
    ) -> None:
        """Rebuild an executor of the right kind, with its tasks."""
        container: Executor
        if saved.executor:
            container = new_named_executor(framework, saved.executor, name, saved.user)
        elif isinstance(group := self._restored.get(parent_of(name)), DefaultExecutor):
            container = GroupMember(group, tasks[0], name, saved.user)
        else:
            container = new_command_executor(tasks[0], name, saved.user)
        for task in tasks:
            container.adopt(task)
        container.restore(saved)
        if "." not in name:
            framework.add_executor(container)
        self._restored[name] = container

    def _end_orphan(self, name: str, report: events.ProcessReport | None) -> None:
        if report and not isinstance(report, events.ProcessStarted):
            self._forget_orphan(name)
            return
        _log.warning(
            "Ending container {container_id}, which no checkpointed task has", container_id=name
        )
        self._orphans.add(name)
        self._context.emit(SignalProcess(name, force=True))
        self._context.timers.after(_ORPHAN_TIMEOUT_SECONDS, self._give_up_on_orphans)

    def _forget_orphan(self, name: str) -> None:
        self._context.emit(ForgetProcess(name))
        self._orphans.discard(name)
        if not self._orphans:
            self._context.timers.cancel(self._give_up_on_orphans)

    def _give_up_on_orphans(self) -> None:
        _log.error("Cannot end the containers {}; going on", sorted(self._orphans))
        self._orphans.clear()


def _termination_of(
    report: events.ProcessEnded | events.ProcessNotStarted, is_job: bool
) -> Termination:
    """Return how a container ended, with a `JobTaskEnd` if it is a job's task or an exec in one."""
    if isinstance(report, events.ProcessNotStarted):
        output = report.output or NO_SANDBOX
        end = mesos.JobTaskEnd(
            start_failure=report.start_failure,
            output=output,
            machine_fault=report.machine_fault or None,
            errno=report.errno,
        )
        return Termination(None, report.reason, report.cause, job_end=end if is_job else None)
    if not is_job:
        return Termination(
            report.wait_status, peak_memory=report.peak_memory, cpu_seconds=report.cpu_seconds
        )
    killed = report.killed_processes or None
    return Termination(
        report.wait_status,
        peak_memory=report.peak_memory,
        cpu_seconds=report.cpu_seconds,
        exited_at=report.exited_at,
        is_done=report.is_done,
        was_terminated=report.was_terminated,
        noticed_at=report.noticed_at,
        job_end=mesos.JobTaskEnd(report.wait_status, killed_processes=killed, output=report.output),
    )


def _is_success(report: events.ProcessReport | None) -> bool:
    return isinstance(report, events.ProcessEnded) and report.wait_status == 0
