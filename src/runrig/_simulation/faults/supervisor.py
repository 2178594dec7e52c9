"""A machine's processes, and the supervisor that outlives its agent."""

import functools
import signal
from collections.abc import Callable
from dataclasses import dataclass

from runrig._agent.core import effects, events
from runrig._simulation.faults.clock import Clock
from runrig._simulation.faults.promises import Promises, TaskStory

_FAILURE = 1 << 8  # The wait status of `exit 1`.


@dataclass(eq=False)
class Process:
    order: effects.StartProcess
    task_id: str | None  # None for a group, which runs nothing.
    report: events.ProcessReport
    is_status_lost: bool = False

    @property
    def is_running(self) -> bool:
        return isinstance(self.report, events.ProcessStarted)


class ModelSupervisor:
    def __init__(self, clock: Clock, host: str, promises: Promises) -> None:
        self.processes: dict[str, Process] = {}  # Until the agent says to forget them.
        self.on_report: Callable[[events.ProcessReport], None] = lambda _: None
        self.on_start: Callable[[], None] = lambda: None
        self._clock = clock
        self._host = host
        self._promises = promises

    def running(self) -> list[Process]:
        return [process for process in self.processes.values() if process.is_running]

    def survey(self) -> events.Surveyed:
        return events.Surveyed(tuple(process.report for process in self.processes.values()))

    def start(self, order: effects.StartProcess) -> None:
        clock, is_group = self._clock, order.kind == "group"
        task_id = None if is_group else order.task_id or order.environment["MESOS_EXECUTOR_ID"]
        started = events.ProcessStarted(order.container_id, None if is_group else clock.serial())
        process = self.processes[order.container_id] = Process(order, task_id, started)
        if task_id:
            clock.tell(self._host, "starts", task_id)
            self._promises.tasks[task_id].starts += 1
            seconds = clock.random.choice((0.01, 1, 5, 15)) * clock.random.random()
            clock.after(seconds, functools.partial(self._exit, process))
        self.on_start()
        self.on_report(started)

    def signal(self, container_id: str, force: bool) -> None:
        process, clock = self.processes.get(container_id), self._clock
        if process and (force or not process.task_id or clock.chance(0.7)):  # Some ignore SIGTERM.
            number = signal.SIGKILL if force else signal.SIGTERM
            clock.after(clock.random.uniform(0, 0.05), lambda: self._end(process, number))

    def forget(self, container_id: str) -> None:
        process = self.processes.pop(container_id, None)
        assert not (process and process.is_running), "the agent forgot a running process"

    def lose_agent(self) -> None:
        """It ends what was not to outlive the agent, unless it has just been killed itself."""
        for process in self.running():
            if not (process.order.durable or process.is_status_lost):
                self.signal(process.order.container_id, force=True)

    def be_killed(self) -> None:
        """Its tasks run on, but no one can learn how they end."""
        for process in self.running():
            process.is_status_lost = True

    def lose_everything(self) -> None:
        """As in a power cut."""
        for process in self.processes.values():
            process.report = events.ProcessEnded(process.order.container_id, None)
            if story := self._story(process):
                story.is_owed = False
        self.processes.clear()

    def _story(self, process: Process) -> TaskStory | None:
        return self._promises.tasks[process.task_id] if process.task_id else None

    def _exit(self, process: Process) -> None:
        if process.is_running and (story := self._story(process)):
            status = _FAILURE if self._clock.chance(0.15) else 0
            story.outcome = "TASK_FAILED" if status else "TASK_FINISHED"
            story.is_owed = process.order.durable and not process.is_status_lost
            self._end(process, status)

    def _end(self, process: Process, wait_status: int) -> None:
        if process.is_running:
            name = process.order.container_id
            for child in self.running():
                if child.order.container_id.startswith(f"{name}."):
                    self._end(child, signal.SIGKILL)
            self._clock.tell(self._host, process.task_id or "a group", "ends with", wait_status)
            process.report = events.ProcessEnded(
                name, None if process.is_status_lost else wait_status
            )
            self.on_report(process.report)
