"""A machine's processes, and the supervisor that outlives its agent."""

import functools
import math
import signal
from collections.abc import Callable
from dataclasses import dataclass

from runrig._internal.agent.core import effects, events
from runrig._internal.simulation.faults.clock import Action, Clock
from runrig._internal.simulation.faults.oracle import Oracle, TaskFacts
from runrig.wire import mesos

Report = events.ProcessReport | events.ProcessPaused

_FAILURE = 1 << 8  # The wait status of `exit 1`.
_HEEDS_SIGTERM = 0.7  # The rest of the frameworks' tasks ignore it.
_REACTION_SECONDS = 1.0  # Every notice stands for longer than this.
_REACTIONS = ("ignore", "die", "exit 0", "exit 0", "exit 1", "be done", "be done and die")


@dataclass(eq=False)
class Process:
    """A simulated container, and its latest report."""

    order: effects.StartProcess
    task_id: str | None  # None for a group, which runs nothing.
    report: events.ProcessReport
    is_status_lost: bool = False
    exit: tuple[float, Action] | None = None  # How it is going to end, and when.
    paused_at: float | None = None
    was_terminated: bool = False
    noticed_at: float | None = None
    warned_until: float = 0.0
    is_done: bool = False  # It has created $RUNRIG_DONE.

    @property
    def is_running(self) -> bool:
        return isinstance(self.report, events.ProcessStarted)


class ModelSupervisor:
    """A model of the containerizer and the supervisor together, whose tasks end at random."""

    def __init__(self, clock: Clock, host: str, oracle: Oracle) -> None:
        self.processes: dict[str, Process] = {}  # Until the agent says to forget them.
        self.on_report: Callable[[Report], None] = lambda _: None
        self.on_start: Callable[[], None] = lambda: None
        # These take the id of a job's task. It runs when it is started, and when it is resumed.
        self.run_watchers: list[Callable[[str], None]] = []
        self.on_lapse: Callable[[str], None] = lambda _: None
        self._clock = clock
        self._host = host
        self._oracle = oracle
        self._lease_until = math.inf

    def running(self) -> list[Process]:
        return [process for process in self.processes.values() if process.is_running]

    def recovered(self) -> events.ContainersRecovered:
        """Return the first event for a new agent."""
        return events.ContainersRecovered(
            tuple(process.report for process in self.processes.values())
        )

    def pauses(self) -> list[events.ProcessPaused]:
        return [
            events.ProcessPaused(process.order.container_id, process.paused_at)
            for process in self.running()
            if process.paused_at is not None
        ]

    def start(self, order: effects.StartProcess) -> None:
        clock, is_group = self._clock, order.kind == "group"
        task_id = None if is_group else order.task_id or order.environment["MESOS_EXECUTOR_ID"]
        started = events.ProcessStarted(order.container_id, None if is_group else clock.serial())
        process = self.processes[order.container_id] = Process(order, task_id, started)
        if facts := self._facts(process):
            clock.log(self._host, "starts", task_id)
            facts.starts, facts.started_at, facts.is_running = facts.starts + 1, clock.now, True
            longest = clock.random.choice((0.01, 5, 15, 60) if order.job else (0.01, 1, 5, 15))
            work = functools.partial(self._finish_work, process)
            self._plan_exit(process, longest * clock.random.random(), work)
        self.on_start()
        self.on_report(started)
        if self._is_due_to_pause(process):
            self._pause(process)
        elif order.job and task_id:
            for watcher in self.run_watchers:
                watcher(task_id)

    def signal(self, container_id: str, force: bool) -> None:
        process, clock = self.processes.get(container_id), self._clock
        if process and process.order.job and not force:
            if process.is_running and not process.was_terminated:
                process.was_terminated = True
                self._react(process, signal.SIGTERM)
        elif process and (force or not process.task_id or clock.chance(_HEEDS_SIGTERM)):
            number = signal.SIGKILL if force else signal.SIGTERM
            clock.after(clock.random.uniform(0, 0.05), lambda: self._end(process, number))

    def notify(self, container_id: str, number: int) -> None:
        if (process := self.processes.get(container_id)) and process.is_running:
            self._clock.log(self._host, "warns", process.task_id)
            process.noticed_at = self._clock.now
            process.warned_until = self._clock.now + _REACTION_SECONDS
            self._react(process, number)

    def renew_lease(self, until: float) -> None:
        self._lease_until = until
        self._clock.at(until, self._check_lease)

    def resume(self, container_id: str) -> None:
        process, now = self.processes.get(container_id), self._clock.now
        if not (process and process.task_id and process.is_running and process.paused_at):
            return
        if now >= self._lease_until:
            self.on_report(events.ProcessPaused(container_id, process.paused_at))
            return
        self._clock.log(self._host, "resumes", process.task_id)
        assert process.exit
        (due, how), paused_at = process.exit, process.paused_at
        process.exit = process.paused_at = None
        self._oracle.tasks[process.task_id].is_paused = False
        self._plan_exit(process, due - paused_at, how)
        for watcher in self.run_watchers:
            watcher(process.task_id)

    def forget(self, container_id: str) -> None:
        process = self.processes.pop(container_id, None)
        assert not (process and process.is_running), "the agent forgot a running process"

    def lose_agent(self) -> None:
        """End what was not to outlive the agent, unless the supervisor has just been killed too."""
        for process in self.running():
            if not (process.order.durable or process.is_status_lost):
                self.signal(process.order.container_id, force=True)

    def be_killed(self) -> None:
        """Lose the exit statuses of the tasks that now run. They run on."""
        for process in self.running():
            process.is_status_lost = True

    def lose_everything(self) -> None:
        """End all processes and forget them, as in a power cut."""
        for process in self.processes.values():
            process.report = events.ProcessEnded(process.order.container_id, None)
            if facts := self._facts(process):
                facts.is_owed = facts.is_running = facts.is_paused = False
                facts.ended_at = min(facts.ended_at, self._clock.now)
        self.processes.clear()
        self._lease_until = math.inf

    def _facts(self, process: Process) -> TaskFacts | None:
        return self._oracle.tasks[process.task_id] if process.task_id else None

    # The lease

    def _is_due_to_pause(self, process: Process) -> bool:
        is_pausable = bool(process.order.job and process.order.job.pausable)
        return is_pausable and process.paused_at is None and self._clock.now >= self._lease_until

    def _check_lease(self) -> None:
        for process in self.running():
            if process.task_id and self._is_due_to_pause(process):
                self._pause(process)
                self.on_lapse(process.task_id)

    def _pause(self, process: Process) -> None:
        assert process.task_id
        self._clock.log(self._host, "pauses", process.task_id)
        process.paused_at = self._clock.now
        self._oracle.tasks[process.task_id].is_paused = True
        self.on_report(events.ProcessPaused(process.order.container_id, process.paused_at))

    # How processes end

    def _plan_exit(self, process: Process, seconds: float, how: Action) -> None:
        """Plan a process's exit.

        The earliest plan stands, and time stands still while the process is paused.
        """

        def carry_out() -> None:
            if process.exit is plan and process.is_running and process.paused_at is None:
                how()

        plan = ((process.paused_at or self._clock.now) + seconds, how)
        if process.exit is None or plan[0] < process.exit[0]:
            process.exit = plan
            self._clock.at(plan[0], carry_out)

    def _react(self, process: Process, number: int) -> None:
        """Choose at random how a job's task answers a signal."""
        reaction = self._clock.random.choice(_REACTIONS)
        status = {"exit 0": 0, "exit 1": _FAILURE, "be done": 0}.get(reaction, number)

        def leave() -> None:
            process.is_done = reaction.startswith("be done")
            if process.is_done:
                self._note_outcome(process, "TASK_FINISHED", is_certain=True)
            self._end(process, status)

        if reaction != "ignore":
            self._plan_exit(process, self._clock.random.uniform(0, _REACTION_SECONDS), leave)

    def _finish_work(self, process: Process) -> None:
        facts, now = self._facts(process), self._clock.now
        assert facts
        status = _FAILURE if self._clock.chance(0.15) else 0
        if not (process.was_terminated or now < process.warned_until):
            is_in_doubt = facts.was_told_to_end or now >= facts.started_at + facts.unwarned_seconds
            is_certain = not (process.order.job and is_in_doubt)
            self._note_outcome(process, "TASK_FAILED" if status else "TASK_FINISHED", is_certain)
        self._end(process, status)

    def _note_outcome(self, process: Process, outcome: mesos.TaskState, is_certain: bool) -> None:
        facts = self._facts(process)
        assert facts
        facts.outcome = outcome
        facts.is_owed = is_certain and process.order.durable and not process.is_status_lost

    def _end(self, process: Process, wait_status: int) -> None:
        if not process.is_running:
            return
        name = process.order.container_id
        for child in self.running():
            if child.order.container_id.startswith(f"{name}."):
                self._end(child, signal.SIGKILL)
        how = f"{wait_status}, done" if process.is_done else wait_status
        self._clock.log(self._host, process.task_id or "a group", "ends with", how)
        if facts := self._facts(process):
            facts.is_running = facts.is_paused = False
            facts.ended_at = self._clock.now
        process.report = events.ProcessEnded(
            name,
            None if process.is_status_lost else wait_status,
            exited_at=self._clock.now,
            is_done=process.is_done,
            was_terminated=process.was_terminated,
            noticed_at=process.noticed_at,
        )
        self.on_report(process.report)
