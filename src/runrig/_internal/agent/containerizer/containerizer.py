"""Takes each container from its sandbox through the isolators and the supervisor, and back."""

import asyncio
import contextlib
import dataclasses
import enum
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from runrig._internal.agent.config import AgentConfig
from runrig._internal.agent.containerizer.launches import Launches, order_for
from runrig._internal.agent.containerizer.supervisor_client import Processes
from runrig._internal.agent.containerizer.supervisor_link import Message
from runrig._internal.agent.core import events
from runrig._internal.agent.core.effects import StartProcess
from runrig._internal.agent.core.stored_state import parent_of
from runrig._internal.agent.host.users import UserError, account_for
from runrig._internal.agent.isolators.interface import (
    Launch,
    LaunchError,
    Limitation,
    is_machine_fault,
)
from runrig._internal.agent.isolators.pipeline import Pipeline
from runrig._internal.agent.storage.sandboxes import Sandboxes
from runrig._internal.agent.storage.volumes import VolumeError, VolumeRefused, VolumeStorage
from runrig._internal.jobs import job_layout
from runrig.wire import mesos

_End = events.ProcessEnded | events.ProcessNotStarted
_Stage = enum.Enum("_Stage", "WAITING PREPARING ORDERED RUNNING ENDING DESTROYING")
_EXPIRED = Limitation(
    "REASON_AGENT_DISCONNECTED", "Ended because its agent was down for its whole --recovery_timeout"
)
_FAULTS: dict[str, mesos.TaskStatusReason] = {
    "log": "REASON_CONTAINER_LIMITATION_DISK",
    "input": "REASON_IO_SWITCHBOARD_EXITED",
}


@dataclasses.dataclass(slots=True, eq=False)
class _Container:
    start: StartProcess
    launch: Launch
    parent: "_Container | None"
    stage: _Stage = _Stage.WAITING  # For its parent.
    children: dict[str, "_Container"] = dataclasses.field(default_factory=dict)
    end: _End | None = None


class Containerizer:
    """Every start is answered in the end, and a container's end after those of its children."""

    def __init__(
        self,
        config: AgentConfig,
        work_dir: Path,
        sandboxes: Sandboxes,
        storage: VolumeStorage,
        pipeline: Pipeline,
    ) -> None:
        self.processes = Processes(config, work_dir, self._on_report)
        self.pipeline = pipeline
        self.on_event: Callable[[events.Event], None] = lambda event: None
        self._switch_user = config.switch_user
        self._sandboxes = sandboxes
        self._launches = Launches(config, sandboxes, storage)
        self._containers: dict[str, _Container] = {}
        self._sweeps: set[asyncio.Task[None]] = set()

    async def recover(self, stored: Mapping[str, StartProcess]) -> list[events.Event]:
        """What the core is to be told first, a list that grows until `on_event` is set.

        The core knows the `stored` containers, of which parents come first.
        """
        reports = {item["id"]: item for item in await self.processes.open(stored.__contains__)}
        within = {name.partition(".")[0] for name in reports}
        for name, start in stored.items():
            if name in reports or (start.kind == "group" and name in within):
                self._adopt(start)
        heard: list[events.Event] = []
        self.on_event = heard.append
        await self.pipeline.recover(
            [container.launch for container in self._containers.values()],
            lambda name, limitation: self.on_event(events.LimitExceeded(name, limitation)),
        )
        for container in list(self._containers.values()):
            if container.start.kind == "group":
                self._on_started(container, None)
        for report in sorted(reports.values(), key=lambda item: item["id"], reverse=True):
            if not report.get("starting"):
                self._on_report(report)
            elif report["id"] in self._containers:
                self._tell_if_paused(report)
        while any(item.stage is _Stage.DESTROYING for item in self._containers.values()):
            await asyncio.sleep(0.005)
        latest = {e.container_id: e for e in heard if isinstance(e, events.ProcessReport)}
        survey = events.ContainersRecovered(
            tuple(latest.values()), frozenset(reports.keys() - latest.keys())
        )
        heard[:] = [survey, *(e for e in heard if not isinstance(e, events.ProcessReport))]
        return heard

    async def close(self) -> None:
        """Containers that have not ended run on."""
        await self.processes.close(leave_running=bool(self._containers))
        await self.pipeline.close()

    def start(self, start: StartProcess) -> None:
        parent_id = parent_of(start.container_id)
        parent = self._containers.get(parent_id)
        try:
            if parent_id and (parent is None or parent.end):
                raise LaunchError("Its parent container has ended")
            account = account_for(start.sandbox.user, self._switch_user)
            outer = parent.launch if parent else None
            self._launches.make_sandbox(start, account, outer)
        except (LaunchError, UserError, VolumeError, OSError) as error:
            cause = f"Cannot make the sandbox: {error}" if isinstance(error, OSError) else error
            self.on_event(
                events.ProcessNotStarted(
                    start.container_id,
                    str(cause),
                    "REASON_TASK_UNAUTHORIZED"
                    if isinstance(error, VolumeRefused)
                    else "REASON_CONTAINER_LAUNCH_FAILED",
                    output=self._discard_sandbox(start) if start.job else None,
                    machine_fault=is_machine_fault(error),
                    errno=error.errno if isinstance(error, OSError) else None,
                )
            )
            return
        container = self._enter(start, self._launches.describe(start, account, outer), parent)
        if parent is None or parent.stage is _Stage.RUNNING:
            self._prepare(container)

    def kill(self, container_id: str, force: bool) -> None:
        container = self._containers.get(container_id)
        if container and container.stage in (_Stage.WAITING, _Stage.PREPARING):
            cause = "Killed before it had started"
            end = events.ProcessNotStarted(container_id, cause, "REASON_TASK_KILLED_DURING_LAUNCH")
            self._end(container, end)
        elif container and container.start.kind == "group":
            self._end(container, events.ProcessEnded(container_id, None))
        else:
            self.processes.kill(container_id, force)

    def notify(self, container_id: str, number: int, seconds: float | None = None) -> None:
        """`seconds` is how long the notice stands; None is for good."""
        self.processes.send({"id": container_id, "notice": number, "seconds": seconds})

    def renew_lease(self, until: float) -> None:
        self.processes.renew_lease(until)

    def resume(self, container_id: str) -> None:
        self.processes.send({"id": container_id, "resume": True})

    def _discard_sandbox(self, start: StartProcess) -> mesos.JobOutput:
        """Of a job's task that failed before the isolators could take charge of its files."""
        directory = start.sandbox.directory
        self._sandboxes.unlink(directory, ())
        with contextlib.suppress(OSError):
            if not _has_output(directory):  # A restored queue can give a task's id out again.
                self._sandboxes.remove(directory)
                os.rmdir(os.path.dirname(directory))
        return mesos.JobOutput(has_sandbox=False, kept_bytes=0, log_bytes=0, result_files=0)

    def _enter(self, start: StartProcess, launch: Launch, parent: _Container | None) -> _Container:
        container = self._containers[launch.id] = _Container(start, launch, parent)
        if parent:
            parent.children[launch.id] = container
        return container

    def _adopt(self, start: StartProcess) -> None:
        parent, account = self._containers.get(parent_of(start.container_id)), None
        with contextlib.suppress(UserError):  # Removed since. It is not started again anyway.
            account = account_for(start.sandbox.user, self._switch_user)
        launch = self._launches.describe(start, account, parent.launch if parent else None)
        self._enter(start, launch, parent).stage = _Stage.ORDERED
        self._sandboxes.adopt(launch.sandbox, start.volumes)

    def _prepare(self, container: _Container) -> None:
        def prepared(error: LaunchError | None) -> None:
            name = container.launch.id
            if container.end:
                return
            if error:
                end = events.ProcessNotStarted(
                    name, str(error), error.reason, machine_fault=error.machine_fault
                )
                self._end(container, end)
            elif container.start.kind == "group":
                self._on_started(container, None)
            else:
                container.stage = _Stage.ORDERED
                self.processes.start(order_for(container.start, container.launch))

        container.stage = _Stage.PREPARING
        self.pipeline.prepare(container.launch, prepared)

    def _on_report(self, report: Message) -> None:
        container = self._containers.get(name := report["id"])
        if container is None:  # An orphan.
            is_over = "wait_status" in report
            self.on_event(_end_in(report) if is_over else events.ProcessStarted(name, None))
        elif "wait_status" not in report:
            if "pid" in report:
                self._on_started(container, report["pid"])
            self._tell_if_paused(report)
        elif report.get("adopted"):
            container.stage = _Stage.DESTROYING
            self._sweeps.add(sweep := asyncio.create_task(self._sweep(container, _end_in(report))))
            sweep.add_done_callback(self._sweeps.discard)
        else:
            self._end(container, _end_in(report))

    def _tell_if_paused(self, report: Message) -> None:
        if since := report.get("paused"):
            self.on_event(events.ProcessPaused(report["id"], since))

    def _on_started(self, container: _Container, pid: int | None) -> None:
        if container.stage is _Stage.RUNNING:  # A new supervisor says so again.
            return
        container.stage, container.launch.pid = _Stage.RUNNING, pid
        self.on_event(events.ProcessStarted(container.launch.id, pid, container.launch.networks))
        for child in list(container.children.values()):
            if child.stage is _Stage.WAITING:
                self._prepare(child)

    async def _sweep(self, container: _Container, end: _End) -> None:
        """What an adopted container leaves does not fall to the supervisor."""
        if container.start.kind != "inside":  # That bears its parent's marks.
            await self.processes.sweep(container.launch.id, container.launch.sandbox)
        self._end(container, end)

    def _end(self, container: _Container, end: _End) -> None:
        if container.end:
            return
        container.end, container.stage = end, _Stage.ENDING
        if isinstance(end, events.ProcessEnded):
            container.launch.wait_status = end.wait_status
            container.launch.largest_process_bytes = end.peak_memory
        for name, child in list(container.children.items()):
            if child.stage is _Stage.WAITING and isinstance(end, events.ProcessNotStarted):
                self._end(child, dataclasses.replace(end, container_id=name))
            else:
                self.kill(name, force=True)
        self._destroy_if_alone(container)

    def _destroy_if_alone(self, container: _Container) -> None:
        if container.stage is _Stage.ENDING and not container.children:
            container.stage = _Stage.DESTROYING
            self.pipeline.destroy(container.launch.id, lambda cause: self._leave(container, cause))

    def _leave(self, container: _Container, limitation: Limitation | None) -> None:
        launch, parent, end = container.launch, container.parent, container.end
        assert end
        if isinstance(end, events.ProcessEnded):
            peak = launch.peak_memory_bytes or end.peak_memory
            end = dataclasses.replace(
                end, limitation=limitation or end.limitation, peak_memory=peak
            )
        elif launch.job and not launch.output:
            launch.output = self._discard_sandbox(container.start)
        if launch.output:
            end = dataclasses.replace(end, output=launch.output)
        del self._containers[launch.id]
        if parent:
            del parent.children[launch.id]
        self.on_event(end)
        if parent:
            self._destroy_if_alone(parent)


def _has_output(sandbox: str) -> bool:
    logs = (Path(sandbox, name) for name in job_layout.LOGS)
    others = (
        *Path(sandbox).glob(f"{job_layout.RESULTS}/*"),
        *Path(sandbox).glob(job_layout.PLACES),
    )
    return bool(others) or any(log.exists() and log.stat().st_size for log in logs)


def _end_in(report: Message) -> _End:
    if failure := report.get("failure"):
        code = report.get("start_failure")
        return events.ProcessNotStarted(report["id"], failure, start_failure=code)
    limitation = _EXPIRED if report.get("expired") else None
    if fault := report.get("fault"):
        limitation = Limitation(_FAULTS[fault[0]], fault[1])
    return events.ProcessEnded(
        report["id"],
        report["wait_status"],
        limitation,
        report.get("peak_memory"),
        exited_at=report.get("exited_at"),
        is_done=report.get("is_done", False),
        killed_processes=report.get("killed_processes", 0),
        was_terminated=report.get("was_terminated", False),
        noticed_at=report.get("noticed_at"),
    )
