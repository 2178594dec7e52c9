"""Takes each container from its sandbox through the isolators and the supervisor, and back.

The core asks with effects, and is answered with events. In between, a container is one
`LaunchRecord` in one table, and moves through the stages of `LaunchStage`:

    start -> sandbox -> Pipeline.prepare -> supervisor -> ProcessStarted
    the supervisor's report -> children end -> Pipeline.destroy -> ProcessEnded

A failure or a kill before the program runs leads to `Pipeline.destroy` and `ProcessNotStarted`.
So every start is answered in the end, and a container's end comes after those of its children.
"""

import asyncio
import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from runrig._internal.agent.config import AgentConfig
from runrig._internal.agent.container_types import Limitation
from runrig._internal.agent.containerizer import leftovers
from runrig._internal.agent.containerizer.launches import (
    LaunchBuilder,
    LaunchRecord,
    LaunchStage,
    start_order,
)
from runrig._internal.agent.containerizer.supervisor_client import (
    SupervisorClient,
    container_ids,
    reports_on,
)
from runrig._internal.agent.core import events
from runrig._internal.agent.core.effects import StartProcess
from runrig._internal.agent.core.stored_state import parent_of
from runrig._internal.agent.host.users import UserError, account_for
from runrig._internal.agent.isolators.interface import LaunchError, is_machine_fault
from runrig._internal.agent.isolators.job_inputs import draft
from runrig._internal.agent.isolators.pipeline import Pipeline
from runrig._internal.agent.storage.sandboxes import Sandboxes
from runrig._internal.agent.storage.volumes import VolumeError, VolumeRefused, VolumeStorage
from runrig._internal.agent.task_cluster import TaskCluster
from runrig._internal.jobs import job_layout
from runrig._internal.resources import Resources
from runrig._internal.supervisor import messages
from runrig.wire import mesos

_End = events.ProcessEnded | events.ProcessNotStarted
_EXPIRED = Limitation(
    "REASON_AGENT_DISCONNECTED", "Ended because its agent was down for its whole --recovery_timeout"
)
_FAULT_REASONS: dict[str, mesos.TaskStatusReason] = {
    messages.LOG_FAULT: "REASON_CONTAINER_LIMITATION_DISK",
    messages.INPUT_FAULT: "REASON_IO_SWITCHBOARD_EXITED",
}


class Containerizer:
    """The owner of every launch. `on_event` is where its events go."""

    def __init__(
        self,
        config: AgentConfig,
        work_dir: Path,
        sandboxes: Sandboxes,
        storage: VolumeStorage,
        pipeline: Pipeline,
        cluster: TaskCluster,
    ) -> None:
        self.supervisor = SupervisorClient(
            config, work_dir, self._supervised, self._on_report, self._on_adopted
        )
        self.pipeline = pipeline
        self.on_event: Callable[[events.Event], None] = lambda event: None
        self._work_dir, self._switch_user = work_dir, config.switch_user
        self._sandboxes = sandboxes
        self._builder = LaunchBuilder(config, sandboxes, storage, cluster)
        self._launches: dict[str, LaunchRecord] = {}
        self._orphans: set[str] = set()  # Found at recovery with no launch. The core kills them.
        self._sweeps: set[asyncio.Task[None]] = set()

    async def recover(self, stored: Mapping[str, StartProcess]) -> list[events.Event]:
        """Take up the containers that have survived, and return the core's first events.

        The core knows the `stored` containers, of which parents come first. The list that is
        returned goes on growing until `on_event` is set.
        """
        hellos = await self.supervisor.open(stored)
        found = set().union(*map(container_ids, hellos))
        outermost = {container_id.partition(".")[0] for container_id in found}
        first: list[events.Event] = []
        self.on_event = first.append
        for container_id, start in stored.items():
            if container_id in found or (start.kind == "group" and container_id in outermost):
                self._restore(start)
            elif start.job and start.job.inputs and draft.is_unfinished(start.sandbox.directory):
                self._drop(start)
        self._orphans = found - self._launches.keys()

        await self.pipeline.recover(
            self._launches.values(),
            lambda name, limitation: self.on_event(events.LimitExceeded(name, limitation)),
        )
        for launch in list(self._launches.values()):
            if launch.kind == "group":
                self._on_started(launch, None)
        reports: list[messages.Report] = []
        for hello in hellos:
            reports += hello.ended
            for running in hello.running:
                reports += reports_on(running)
        for report in sorted(reports, key=lambda each: each.id, reverse=True):  # Children first.
            self._on_report(report)
        while any(launch.stage is LaunchStage.DESTROYING for launch in self._launches.values()):
            await asyncio.sleep(0.005)

        latest = {e.container_id: e for e in first if isinstance(e, events.ProcessReport)}
        starting = frozenset(found - latest.keys())
        others = [event for event in first if not isinstance(event, events.ProcessReport)]
        first[:] = [events.ContainersRecovered(tuple(latest.values()), starting), *others]
        return first

    async def close(self) -> None:
        """Let go of the supervisor and the isolators. Containers that have not ended run on."""
        await self.supervisor.close(leave_running=bool(self._launches))
        await self.pipeline.close()
        for launch in self._launches.values():
            is_abandoned = launch.stage is LaunchStage.PREPARING
            if is_abandoned and launch.job and launch.job.inputs:
                with contextlib.suppress(OSError):
                    if not os.path.lexists(launch.sandbox):  # It went with the isolators' work.
                        self._sandboxes.create(launch.sandbox, None)
                        draft.leave_unfinished(launch.sandbox)

    def find(self, container_id: str) -> LaunchRecord | None:
        """Return a container's launch while the isolators have it, until they destroy it."""
        launch = self._launches.get(container_id)
        if launch and launch.stage not in (LaunchStage.WAITING, LaunchStage.DESTROYING):
            return launch
        return None

    def start(self, start: StartProcess) -> None:
        """Launch a container, as soon as its parent runs."""
        parent_id = parent_of(start.container_id)
        parent = self._launches.get(parent_id)
        try:
            if parent_id and (parent is None or parent.end):
                raise LaunchError("Its parent container has ended")
            account = account_for(start.sandbox.user, self._switch_user)
            self._builder.make_sandbox(start, account, parent)
        except (LaunchError, UserError, VolumeError, OSError) as error:
            self._refuse(start, error)
            return
        launch = self._add(self._builder.make_record(start, account, parent))
        if parent is None or parent.stage is LaunchStage.RUNNING:
            self._prepare(launch)

    def update(self, container_id: str, resources: Resources, limits: dict[str, float]) -> None:
        if launch := self.find(container_id):
            self.pipeline.update(launch, resources, limits)

    def kill(self, container_id: str, force: bool) -> None:
        """Send SIGTERM, or with `force` SIGKILL. A container with no process just ends."""
        order = (messages.KillContainer if force else messages.TerminateContainer)(container_id)
        if (launch := self._launches.get(container_id)) is None:
            if container_id in self._orphans:
                self.supervisor.send(order)
        elif launch.stage in (LaunchStage.WAITING, LaunchStage.PREPARING):
            cause = "Killed before it had started"
            end = events.ProcessNotStarted(container_id, cause, "REASON_TASK_KILLED_DURING_LAUNCH")
            self._end(launch, end)
        elif launch.kind == "group":
            self._end(launch, events.ProcessEnded(container_id, None))
        elif launch.is_supervised:
            launch.stop_order = order
            self.supervisor.send(order)

    async def write_input(self, container_id: str, data: bytes) -> None:
        """Write to a container's standard input, and wait for that. No data ends the input."""
        if (launch := self._launches.get(container_id)) and launch.is_supervised:
            launch.input_waiters.append(written := asyncio.get_running_loop().create_future())
            self.supervisor.send(messages.WriteInput(container_id, data))
            await written

    # Starting

    def _add(self, launch: LaunchRecord) -> LaunchRecord:
        self._launches[launch.id] = launch
        if launch.parent:
            launch.parent.children[launch.id] = launch
        return launch

    def _restore(self, start: StartProcess) -> None:
        """Make the record of a container that an earlier agent started."""
        parent, account = self._launches.get(parent_of(start.container_id)), None
        with contextlib.suppress(UserError):  # Removed since. It is not started again anyway.
            account = account_for(start.sandbox.user, self._switch_user)
        launch = self._add(self._builder.make_record(start, account, parent))
        launch.stage = LaunchStage.STARTING
        self._sandboxes.adopt(launch.sandbox, start.volumes)

    def _drop(self, start: StartProcess) -> None:
        """Report a task as never started, whose inputs an earlier agent was still copying."""
        cause = "Its agent restarted while it filled $RUNRIG_IN"
        output = self._discard_sandbox(start.sandbox.directory)
        self.on_event(
            events.ProcessNotStarted(
                start.container_id, cause, "REASON_AGENT_DISCONNECTED", output=output
            )
        )

    def _refuse(self, start: StartProcess, error: Exception) -> None:
        """Answer a start that has failed before it had a record."""
        is_refused = isinstance(error, VolumeRefused)
        self.on_event(
            events.ProcessNotStarted(
                start.container_id,
                f"Cannot make the sandbox: {error}" if isinstance(error, OSError) else str(error),
                "REASON_TASK_UNAUTHORIZED" if is_refused else "REASON_CONTAINER_LAUNCH_FAILED",
                output=self._discard_sandbox(start.sandbox.directory) if start.job else None,
                machine_fault=is_machine_fault(error),
                errno=error.errno if isinstance(error, OSError) else None,
            )
        )

    def _prepare(self, launch: LaunchRecord) -> None:
        launch.stage = LaunchStage.PREPARING
        self.pipeline.prepare(launch, lambda error: self._on_prepared(launch, error))

    def _on_prepared(self, launch: LaunchRecord, error: LaunchError | None) -> None:
        """Hand a container to the supervisor, unless an isolator has failed or it was killed."""
        if launch.end:
            return
        if error:
            end = events.ProcessNotStarted(
                launch.id,
                str(error),
                error.reason,
                machine_fault=error.machine_fault,
                errno=error.errno,
            )
            self._end(launch, end)
        elif launch.kind == "group":
            self._on_started(launch, None)
        else:
            launch.stage = LaunchStage.STARTING
            self.supervisor.start(start_order(launch))

    def _on_started(self, launch: LaunchRecord, pid: int | None) -> None:
        if launch.stage is LaunchStage.RUNNING:  # A new supervisor says so again.
            return
        launch.stage, launch.pid = LaunchStage.RUNNING, pid
        self.on_event(events.ProcessStarted(launch.id, pid, launch.networks))
        for child in list(launch.children.values()):
            if child.stage is LaunchStage.WAITING:
                self._prepare(child)

    # What the supervisor's client calls

    def _supervised(self) -> set[str]:
        return self._orphans | {each.id for each in self._launches.values() if each.is_supervised}

    def _on_report(self, report: messages.Report) -> None:
        """Handle a supervisor's report. One about a container that is not awaited is ignored."""
        launch = self._launches.get(report.id)
        if launch is None or not launch.is_supervised:
            if report.id in self._orphans:
                self._on_orphans_report(report)
            return
        match report:
            case messages.ContainerStarted():
                self._on_started(launch, report.pid)
            case messages.ContainerEnded():
                _release_input_waiters(launch)
                if report.adopted:
                    self._sweep_and_end(launch, _end_event(report))
                else:
                    self._end(launch, _end_event(report))
            case messages.ContainerPaused():
                self.on_event(events.ProcessPaused(launch.id, report.since))
            case messages.InputWritten():
                _release_input_waiters(launch)

    def _on_orphans_report(self, report: messages.Report) -> None:
        if isinstance(report, messages.ContainerEnded):
            self._orphans.remove(report.id)
            self.on_event(_end_event(report))
        elif isinstance(report, messages.ContainerStarted):
            self.on_event(events.ProcessStarted(report.id, None))

    def _on_adopted(self, container_id: str) -> None:
        """Make up for the orders and answers that a killed supervisor may have lost."""
        if container_id in self._orphans:
            self.supervisor.send(messages.KillContainer(container_id))
        elif launch := self._launches.get(container_id):
            _release_input_waiters(launch)
            if launch.stop_order:
                self.supervisor.send(launch.stop_order)

    # Ending

    def _sweep_and_end(self, launch: LaunchRecord, end: _End) -> None:
        """Kill what an adopted container has left, which does not fall to the supervisor."""

        async def sweep() -> None:
            if launch.kind != "inside":  # That has its parent's markers.
                where = self._work_dir, launch.id, launch.sandbox
                await asyncio.to_thread(leftovers.end_those_of, *where)
            self._end(launch, end)

        launch.stage = LaunchStage.DESTROYING
        self._sweeps.add(task := asyncio.create_task(sweep()))
        task.add_done_callback(self._sweeps.discard)

    def _end(self, launch: LaunchRecord, end: _End) -> None:
        """Record how a container has ended, end its children, and then destroy it."""
        if launch.end:
            return
        launch.end, launch.stage = end, LaunchStage.ENDING
        if isinstance(end, events.ProcessEnded):
            launch.wait_status = end.wait_status
            launch.largest_process_bytes = end.peak_memory
        for child in list(launch.children.values()):
            if child.stage is LaunchStage.WAITING and isinstance(end, events.ProcessNotStarted):
                self._end(child, dataclasses.replace(end, container_id=child.id))
            else:
                self.kill(child.id, force=True)
        self._destroy_if_childless(launch)

    def _destroy_if_childless(self, launch: LaunchRecord) -> None:
        if launch.stage is LaunchStage.ENDING and not launch.children:
            launch.stage = LaunchStage.DESTROYING
            self.pipeline.destroy(launch, lambda limitation: self._on_destroyed(launch, limitation))

    def _on_destroyed(self, launch: LaunchRecord, limitation: Limitation | None) -> None:
        """Drop the record, and tell the core of the end with what the isolators have found."""
        parent, end = launch.parent, launch.end
        assert end
        if isinstance(end, events.ProcessEnded):
            peak = launch.peak_memory_bytes or end.peak_memory
            end = dataclasses.replace(
                end, limitation=limitation or end.limitation, peak_memory=peak
            )
        elif launch.job and not launch.output:
            launch.output = self._discard_sandbox(launch.sandbox)
        if launch.output:
            end = dataclasses.replace(end, output=launch.output)
        del self._launches[launch.id]
        if parent:
            del parent.children[launch.id]
        self.on_event(end)
        if parent:
            self._destroy_if_childless(parent)

    def _discard_sandbox(self, directory: str) -> mesos.JobOutput:
        """Remove the sandbox of a job's task that failed before the isolators took charge of it."""
        self._sandboxes.unlink(directory, ())
        with contextlib.suppress(OSError):
            if not _holds_earlier_output(directory):
                self._sandboxes.remove(directory)
                os.rmdir(os.path.dirname(directory))
        return mesos.JobOutput(has_sandbox=False, kept_bytes=0, log_bytes=0, result_files=0)


def _release_input_waiters(launch: LaunchRecord) -> None:
    while launch.input_waiters:
        if not (waiter := launch.input_waiters.pop()).done():
            waiter.set_result(None)


def _holds_earlier_output(sandbox: str) -> bool:
    """Return whether a sandbox has output, as when a restored queue gave a task's id out again.

    Unlike `SandboxContents.has_output`, it does not count a missing log: the sandbox may be only
    half made.
    """
    logs = (Path(sandbox, name) for name in job_layout.LOGS)
    others = (
        *Path(sandbox).glob(f"{job_layout.RESULTS}/*"),
        *Path(sandbox).glob(job_layout.PLACES),
    )
    return bool(others) or any(log.exists() and log.stat().st_size for log in logs)


def _end_event(report: messages.ContainerEnded) -> _End:
    """Return the supervisor's report of an end as the core's event."""
    if report.failure:
        return events.ProcessNotStarted(
            report.id, report.failure, start_failure=report.start_failure, errno=report.errno
        )
    limitation = _EXPIRED if report.expired else None
    if report.fault:
        kind, cause = report.fault
        limitation = Limitation(_FAULT_REASONS[kind], cause)
    return events.ProcessEnded(
        report.id,
        report.wait_status,
        limitation,
        report.peak_memory,
        cpu_seconds=report.cpu_seconds,
        exited_at=report.exited_at,
        is_done=report.is_done,
        killed_processes=report.killed_processes or 0,
        was_terminated=report.was_terminated,
        noticed_at=report.noticed_at,
    )
