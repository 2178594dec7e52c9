"""The table of containers: starting, signalling and reaping.

Each container's first process is made a subreaper, so whatever it starts stays beneath it, however
it detaches itself. When it ends, the rest falls to the supervisor. So any child that the supervisor
did not start is an orphan from a container that has ended. A job's orphans are given time to
finish, and all others are strays, which are killed. A container's end is reported only once they
have gone.

Containers that the journal has as running were started by a supervisor that was killed. They are
adopted: watched and signalled as usual, although they are no children of this process.
"""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress

from runrig._internal.base.backoff import backoff_delay
from runrig._internal.supervisor import messages
from runrig._internal.supervisor.console import Console
from runrig._internal.supervisor.container import (
    KILL_TIMEOUT_SECONDS,
    AdoptedProcess,
    Container,
    ExecContainer,
)
from runrig._internal.supervisor.helpers import Helpers
from runrig._internal.supervisor.job_task import JobTask
from runrig._internal.supervisor.lease import LeaseFile
from runrig._internal.supervisor.linux.markers import ProcessScan, markers_of
from runrig._internal.supervisor.linux.processes import (
    children,
    send_signal,
    session_of,
    start_time_of,
)
from runrig._internal.supervisor.output.relays import Relays
from runrig._internal.supervisor.protocol import decode
from runrig._internal.supervisor.start.spares import KEPT_SECONDS, Spares

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from runrig._internal.supervisor.journal import Entry, Journal
    from runrig._internal.supervisor.poller import Poller

_SCAN_SECONDS = 5.0  # Between looks at the descendants of adopted containers.
_QUICK_SECONDS = 0.1  # Between ticks while a container is ending.
_FIRST_REPAUSE_SECONDS, _LONGEST_REPAUSE_SECONDS = 0.01, 5.0


class Containers:
    """All containers whose end has not been reported yet. `report` sends to the agent."""

    def __init__(
        self, journal: Journal, poller: Poller, report: Callable[[messages.Report], None]
    ) -> None:
        self.by_id: dict[str, Container] = {}
        self._journal, self._poller, self._report = journal, poller, report
        self._spares, self._helpers = Spares(), Helpers()
        self._relays = Relays(self._helpers, poller, journal)
        self._children: dict[int, Container] = {}  # By the pid of a first process, until reaped.
        self._adopted: list[Container] = []  # Those whose first process still runs.
        self._ending: list[Container] = []  # Those whose first process has ended.
        self._strays: dict[int, float] = {}  # When each was killed.
        self._owners: dict[int, JobTask] = {}  # Of the orphans that are no strays.
        self._lost_a_process: set[Container] = set()  # Since the last `_clear_up`.
        self._without_input: list[JobTask] = []
        self._execs: dict[str, set[str]] = {}  # The ids of those that have not ended, by task.
        self._scan_at = time.monotonic() + _SCAN_SECONDS
        running = journal.running()
        self._lease = LeaseFile(has_tasks=bool(running))
        self._pauses = 0  # How often the tasks have been stopped since the lease ran out.
        self._repause_at = self._repause_seconds = 0.0
        scan = ProcessScan()
        for entry in running:
            self._adopt(entry, scan)

    @property
    def longest_wait(self) -> float | None:
        """The seconds until `tick` is due, or None if only an event can make it so."""
        left = self._lease.seconds_left
        waits = (
            _QUICK_SECONDS if self._ending or self._without_input else None,
            KEPT_SECONDS if self._spares.sockets else None,
            _SCAN_SECONDS if self._adopted else None,
            self._relays.longest_wait,
            min(left if left > 0 else self._repause_seconds, 3600) if self.by_id else None,
        )
        return min((wait for wait in waits if wait is not None), default=None)

    def running(self) -> list[messages.RunningContainer]:
        """Describe each container, for `Hello`."""
        described = []
        for container in self.by_id.values():
            is_starting = container.child_socket is not None
            item = messages.RunningContainer(container.id, container.pid, is_starting)
            if isinstance(container, JobTask):
                item.paused_at, item.job_sandbox = container.paused_at, container.settings.directory
            described.append(item)
        return described

    # Orders

    def start(self, order: messages.StartContainer) -> None:
        """Hand the order to a forked child, and record the container in the journal."""
        if order.id in self.by_id:
            return
        if order.exec:
            container: Container = self._new_exec(order.id, order.exec)
        else:
            container = self._new_container(order.id, order.durable, order.job)
        try:
            container.pid, container.child_socket = self._fork(container, order)
        except OSError as error:
            container.end.failure = f"Cannot start a process: {error.strerror}"
            container.end.errno = error.errno
            self._report_end(container.end)
            return
        self.by_id[order.id] = self._children[container.pid] = container
        container.start_time = start_time_of(container.pid)
        entry: Entry = {
            "pid": container.pid,
            "birth": container.start_time,
            "durable": container.durable,
        }
        if isinstance(container, JobTask):
            entry |= {"job": container.settings.to_dict(), "logs": container.logs.record}
        self._journal.note(order.id, entry)
        self._poller.watch(container.child_socket, lambda: self._read_start_result(container))
        if isinstance(container, JobTask) and self._lease.seconds_left <= 0:
            self._pause(container)

    def handle(self, order: messages.ContainerOrder) -> None:
        """Carry out an order for a container. One that does not apply to it is ignored."""
        if (container := self.by_id.get(order.id)) is None:
            return
        match order:
            case messages.KillContainer():
                container.kill()
            case messages.TerminateContainer():
                container.terminate()
            case messages.SignalContainer() if container.is_running:
                send_signal(-container.pid, order.number)
            case messages.ResizeTerminal() if container.console:
                container.console.resize(order.window)
            case messages.WriteInput():
                if not container.write(order.data):
                    self._report(messages.InputWritten(order.id))
            case messages.NotifyContainer() if isinstance(container, JobTask):
                container.notify(order.number, order.seconds)
            case messages.BreakInput() if isinstance(container, JobTask):
                self._break_input(container, even_unused=True)
            case messages.ResumeContainer() if isinstance(container, JobTask):
                self._resume(container)

    def forget(self, container_id: str) -> None:
        """Drop an ended container from the journal."""
        if container_id in self._journal.entries and container_id not in self.by_id:
            self._journal.note(container_id, {"forgotten": True})

    def renew_lease(self, until: float) -> None:
        """Extend the lease. One that ran out unseen, as on a frozen machine, first pauses tasks."""
        self._enforce_lease()
        self._lease.renew(until)
        self._pauses, self._repause_at, self._repause_seconds = 0, 0.0, 0.0

    # The event loop's other calls

    def on_agent_lost(self) -> None:
        """Kill the containers that are not durable, and break off the input of the others."""
        for container in self.by_id.values():
            if not container.durable:
                container.kill()
            elif isinstance(container, JobTask):
                self._break_input(container, even_unused=False)

    def tick(self) -> None:
        """Reap, report the ends that are complete, and do all else that is due."""
        self._reap()
        self._enforce_lease()
        self._spares.dismiss_if_idle()
        if self._ending:
            self._clear_up()
        self._relays.tick()
        while self._without_input and time.monotonic() > (self._without_input[0].input_due_by or 0):
            self._without_input.pop(0).give_up_on_input()
        if self._adopted and time.monotonic() > self._scan_at:
            for container in self._adopted:
                assert container.adopted
                container.adopted.scan_descendants()
            self._scan_at = time.monotonic() + _SCAN_SECONDS

    def close(self) -> None:
        """End the supervisor's own processes."""
        self._spares.dismiss()
        self._relays.dismiss()

    # The tasks of jobs

    def _break_input(self, task: JobTask, even_unused: bool) -> None:
        task.break_input(even_unused)
        if task.input_due_by and task not in self._without_input:
            self._without_input.append(task)

    def _enforce_lease(self) -> None:
        """Pause tasks if the lease has run out, and again ever more seldom for a missed process."""
        if self._lease.seconds_left > 0 or time.monotonic() < self._repause_at:
            return
        for container in self.by_id.values():
            if isinstance(container, JobTask):
                self._pause(container)
        self._pauses += 1
        self._repause_seconds = backoff_delay(
            self._pauses, _FIRST_REPAUSE_SECONDS, _LONGEST_REPAUSE_SECONDS
        )
        self._repause_at = time.monotonic() + self._repause_seconds

    def _pause(self, task: JobTask) -> None:
        if task.needs_lease:
            was_paused = task.paused_at
            since = task.pause()
            if not was_paused:
                self._report(messages.ContainerPaused(task.id, since))

    def _resume(self, task: JobTask) -> None:
        if self._lease.seconds_left > 0:
            task.resume()
        elif task.paused_at:
            self._report(messages.ContainerPaused(task.id, task.paused_at))

    # Starting and adopting

    def _new_container(
        self, container_id: str, durable: bool, job: messages.JobTaskSettings | None
    ) -> Container:
        if job:
            return JobTask(container_id, durable, job, self._journal, self._helpers)
        return Container(container_id, durable)

    def _new_exec(self, container_id: str, settings: messages.ExecSettings) -> Container:
        """Return the container of a `runrig exec`, and tell its child which task to join."""
        task = self.by_id.get(parent_id := container_id.rpartition(".")[0])
        settings.task_pid = task.pid if task and task.is_running else None
        self._execs.setdefault(parent_id, set()).add(container_id)
        return ExecContainer(container_id, durable=False)

    def _fork(self, container: Container, order: messages.StartContainer) -> tuple[int, int]:
        """Open the container's streams, and return what `Spares.start` does. Raises OSError."""
        logs = self._relays.open(container.logs) if isinstance(container, JobTask) else []
        try:
            if (order.terminal or order.has_stdin) and not order.exec:
                written = messages.InputWritten(container.id)
                container.console = Console(
                    order, logs, self._poller, lambda: self._report(written)
                )
            console = container.console.theirs if container.console else None
            return self._spares.start(order, console, logs)
        except OSError:
            if container.console:
                container.console.close()
            if isinstance(container, JobTask):
                self._relays.close(container.logs)
            raise
        finally:
            for write_end in logs:
                os.close(write_end)

    def _read_start_result(self, container: Container) -> None:
        """Report that a container's program runs, or note for its end why it does not."""
        if container.child_socket is None:
            return
        try:
            payload = os.read(container.child_socket, 8192)
        except ConnectionError:  # It was killed before it had read its order.
            payload = b""
        self._poller.unwatch(container.child_socket)
        os.close(container.child_socket)
        container.child_socket = None
        if payload:
            failed: messages.StartFailed = decode(payload)
            container.end.failure = failed.message
            container.end.start_failure = failed.exit_code
            container.end.errno = failed.errno
        else:
            self._report(messages.ContainerStarted(container.id, container.pid))

    def _adopt(self, entry: Entry, scan: ProcessScan) -> None:
        """Take over a container that the journal has as running."""
        job = messages.JobTaskSettings.from_dict(entry["job"]) if entry.get("job") else None
        container = self._new_container(entry["id"], entry.get("durable", False), job)
        container.pid, container.start_time = entry["pid"], entry["birth"]
        adopted = container.adopted = AdoptedProcess(container.pid, container.start_time)
        container.end.adopted = True
        self.by_id[container.id] = container
        if adopted.pidfd is None:
            container.is_running = False
            self._ending.append(container)
        else:
            self._adopted.append(container)
            self._poller.watch(adopted.pidfd, lambda: self._on_adopted_exit(container))
        if isinstance(container, JobTask):
            container.restore(entry, self._relays, scan)

    # Ending

    def _reap(self) -> None:
        """Collect every child that has exited, whatever it was."""
        with suppress(ChildProcessError):
            while (reaped := os.wait4(-1, os.WNOHANG))[0]:
                pid, wait_status, usage = reaped
                self._strays.pop(pid, None)
                self._spares.forget(pid)
                self._helpers.pids.discard(pid)
                if owner := self._owners.pop(pid, None):
                    owner.orphans.discard(pid)
                    self._lost_a_process.add(owner)
                if container := self._children.pop(pid, None):
                    self._read_start_result(container)
                    container.end.wait_status = wait_status
                    container.end.peak_memory = usage.ru_maxrss * 1024
                    container.end.cpu_seconds = round(usage.ru_utime + usage.ru_stime, 3)
                    self._on_exit(container)

    def _on_adopted_exit(self, container: Container) -> None:
        assert container.adopted and container.adopted.pidfd is not None
        self._poller.unwatch(container.adopted.pidfd)
        self._adopted.remove(container)
        self._on_exit(container)

    def _on_exit(self, container: Container) -> None:
        container.on_exit()
        for name in self._execs.get(container.id, ()):  # Or they might pass for its late processes.
            self.by_id[name].kill()
        container.report_by = time.monotonic() + KILL_TIMEOUT_SECONDS
        self._ending.append(container)
        self._lost_a_process.add(container)

    def _clear_up(self) -> None:
        """Kill the strays, and report a container's end once its processes are gone."""
        now = time.monotonic()
        orphans = set(children(os.getpid(), os.getpid())).difference(
            self._children, self._spares.sockets, self._helpers.pids, self._owners
        )
        if newcomers := orphans - self._strays.keys():
            self._assign_orphans(newcomers)
        self._lost_a_process.clear()
        settled = all(now > since + KILL_TIMEOUT_SECONDS for since in self._strays.values())
        scan = ProcessScan()
        for container in list(self._ending):
            if isinstance(container, JobTask):
                if container.clear_up(self._relays, scan):
                    self._finish(container)
            elif container.adopted:
                if _has_cleared_up(container, container.adopted):
                    container.end.wait_status = container.adopted.close()
                    self._finish(container)
            elif container.in_grace & orphans:
                container.report_by = now + KILL_TIMEOUT_SECONDS
            elif settled or now > container.report_by:
                self._finish(container)

    def _assign_orphans(self, orphans: set[int]) -> None:
        """Give each new orphan to the job's task that it comes from, or else kill it as a stray."""
        unreaped = []
        if _has_exited(os.P_ALL, 0):
            unreaped = [each for pid, each in self._children.items() if _has_exited(os.P_PID, pid)]
        suspects = [each for each in (*self._ending, *unreaped) if not each.adopted]
        spared = set().union(*(container.in_grace for container in self.by_id.values()))
        for pid, owner in _owners_of(
            orphans, suspects, self._lost_a_process.union(unreaped)
        ).items():
            if isinstance(owner, JobTask):
                self._owners[pid] = owner
                owner.orphans.add(pid)
            elif pid not in spared:
                self._strays[pid] = time.monotonic()
                send_signal(pid, signal.SIGKILL)

    def _finish(self, container: Container) -> None:
        self._ending.remove(container)
        del self.by_id[container.id]
        if container.console:
            container.console.close()
        self._report_end(container.end)

    def _report_end(self, end: messages.ContainerEnded) -> None:
        if execs := self._execs.get(task_id := end.id.rpartition(".")[0]):
            execs.discard(end.id)
            if not execs:
                del self._execs[task_id]
        self._journal.note(end.id, end.to_dict())
        self._report(end)


def _has_exited(kind: int, pid: int) -> bool:
    """Return whether such a child awaits reaping, and leave it so."""
    return os.waitid(kind, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def _owners_of(
    orphans: set[int], suspects: list[Container], lost_a_process: set[Container]
) -> dict[int, Container | None]:
    """Return which of the containers that are ending each orphan comes from.

    One that has shed every marker is put down to the last that began before it, of those that have
    just lost a process.
    """
    tasks = [suspect for suspect in suspects if isinstance(suspect, JobTask)]
    if len(suspects) == 1 or not tasks:
        return dict.fromkeys(orphans, tasks[0] if tasks else None)
    known = {pid: each for each in suspects for pid in (each.pid, *each.in_grace)}
    marked = {marker: task for task in tasks for marker in task.markers()}

    def owner_of(pid: int) -> Container | None:
        if owner := known.get(pid) or known.get(session_of(pid) or 0):
            return owner
        for marker in markers_of(pid) & marked.keys():
            return marked[marker]
        start_time = start_time_of(pid) or 0
        older = [suspect for suspect in suspects if (suspect.start_time or 0) <= start_time]
        return max(
            older, key=lambda each: (each in lost_a_process, each.start_time or 0), default=None
        )

    return {pid: owner_of(pid) for pid in orphans}


def _has_cleared_up(container: Container, adopted: AdoptedProcess) -> bool:
    """Kill what an adopted container has left, after its grace. Return whether it has ended."""
    survivors = adopted.survivors()
    if container.in_grace & survivors:
        return False
    for pid in survivors:
        send_signal(pid, signal.SIGKILL)
    return not adopted.awaits_reaping()
