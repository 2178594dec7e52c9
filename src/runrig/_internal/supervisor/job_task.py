"""The processes of a job's task, which are warned, paused and ended with more care than others.

A plain container loses its other processes as soon as the first has ended. A job's task goes
through these steps instead, driven by `clear_up`:

1. Its command exits. The processes that outlive it are "late", and get a few seconds, or as long
   as they need if they are answering a notice or SIGTERM. Then come SIGTERM and SIGKILL.
2. The relay writes the last of its output.
3. Its end is reported, with what it had been sent, so that the agent can judge the exit.

All that the next supervisor would need goes into the journal as it happens.
"""

from __future__ import annotations

import os
import signal
import stat
import time
from contextlib import suppress

from runrig._internal.jobs import job_layout
from runrig._internal.supervisor import notices
from runrig._internal.supervisor.container import KILL_TIMEOUT_SECONDS, Container
from runrig._internal.supervisor.linux.markers import ProcessScan, markers_of_task
from runrig._internal.supervisor.linux.processes import (
    is_alive,
    open_file_of,
    process_tree,
    send_signal,
    session_of,
    start_time_of,
)
from runrig._internal.supervisor.messages import INPUT_FAULT, LOG_FAULT, ContainerEnded
from runrig._internal.supervisor.notices import has_handler
from runrig._internal.supervisor.output.relays import Logs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from runrig._internal.supervisor.helpers import Helpers
    from runrig._internal.supervisor.journal import Entry, Journal
    from runrig._internal.supervisor.messages import JobTaskSettings
    from runrig._internal.supervisor.output.relays import Relays

_LATE_SECONDS = 5.0  # For processes that outlive the command. Then they get SIGTERM.
_LATE_GRACE_SECONDS = 1.0
# A shell whose trap has run often exits at once, while the program beneath it saves its work.
_ANSWER_SECONDS, _LONGEST_SAVING_SECONDS = 120.0, 3600.0
_LOG_SECONDS = 10.0  # How long a task that was killed waits for a file system that hangs.
_INPUT_SECONDS = 10.0  # How long one whose input broke off may take to end, or to be cancelled.
_LOG_HANGS = "Its output may not be complete, as the file system that holds it does not answer"
_INPUT_BROKE = "Its input broke off before the end"


class JobTask(Container):
    """A container that runs a task of a job."""

    def __init__(
        self,
        container_id: str,
        durable: bool,
        settings: JobTaskSettings,
        journal: Journal,
        helpers: Helpers,
    ) -> None:
        super().__init__(container_id, durable)
        self.settings, self._journal, self._helpers = settings, journal, helpers
        self.logs = Logs(container_id, settings, lambda cause: self.fail(LOG_FAULT, cause))
        self.orphans: set[int] = set()  # Those that have fallen to the supervisor, or to init.
        self.paused_at: float | None = None
        self.input_due_by: float | None = None  # Its input broke off, so it fails at this time.
        self._input = "unused" if settings.has_input else "ended"  # Or "open", or "broken".
        self._notifier: int | None = None  # The pid of the helper that offers its notice.
        self._notice: tuple[int, float] | None = None  # Its signal, and when it came.
        self._exited_at = self._late_until = 0.0
        self._killed_at: float | None = None
        self._overdue: set[int] = set()  # The late processes that have been signalled.
        self._counts_late = True  # Not if the command itself was killed.
        self._has_exit_on_record = self._has_emptied = False

    def restore(self, entry: Entry, relays: Relays, scan: ProcessScan) -> None:
        """Take up what an earlier supervisor knew, once `adopted` is set."""
        self.paused_at = entry.get("paused")
        self.end = ContainerEnded.from_dict(self.end.to_dict() | entry.get("exit", {}) | entry)
        self._has_exit_on_record = "exit" in entry
        self.logs.inodes = entry["logs"]["pipes"]
        if not self.is_running:
            self._begin_to_end()
            self._find_orphans(scan)
        relays.take_over(self.logs, entry["logs"]["relay"], self._all_processes())
        if self.end.fault:
            self.kill()
        elif self._input != "ended" and not (entry.get("input_ended") or "exit" in entry):
            self.fail(INPUT_FAULT, f"{_INPUT_BROKE}, as the agent's supervisor was killed")

    def fail(self, kind: str, cause: str) -> None:
        """Kill it, and have it count as failed whatever its exit status. The first cause stands."""
        if not self.end.fault:
            self.end.fault = kind, cause
            self._journal.note(self.id, {"fault": self.end.fault})
        self.kill()

    # Signals

    def notify(self, number: int, seconds: float | None) -> None:
        """Offer a notice to its processes, in a helper. That replaces any earlier offer."""

        def processes() -> list[int]:
            return (
                self._without_runc(process_tree(self.pid))
                if start_time_of(self.pid) == self.start_time
                else []
            )

        self._helpers.kill(self._notifier)
        if self.is_running and not self.had_sigterm:
            self._notice = number, time.monotonic()
            self.end.noticed_at = time.time()
            self._journal.note(self.id, {"noticed_at": self.end.noticed_at})
            with suppress(OSError):  # The machine has no room for another process.
                self._notifier = self._helpers.start(
                    notices.TITLE, lambda: notices.offer(number, seconds, processes)
                )

    def terminate(self) -> None:
        """Send SIGTERM to its processes, except those that read from one which catches it."""
        if self.had_sigterm:
            return
        self._helpers.kill(self._notifier)
        if self.adopted:
            self.adopted.scan_descendants()
        processes = self._all_processes()
        if self.is_running and is_alive(self.pid):
            self.end.was_terminated = True
            self._journal.note(self.id, {"was_terminated": True})
        elif not self._is_in_grace(self._without_runc(processes)):
            return  # Its exit stands, so what it has left may finish, or is counted as killed.
        self.had_sigterm, self.in_grace = True, set(self._without_runc(processes))
        readers = _readers_of_survivors(self.in_grace)
        if self.is_running and not readers:
            self._terminate_each(set(processes))
        else:
            for pid in self._without_runc(processes):
                if pid not in readers:
                    send_signal(pid, signal.SIGTERM)

    def kill(self) -> None:
        self._helpers.kill(self._notifier)
        self._killed_at = self._killed_at or time.monotonic()
        self._counts_late &= not self.is_running
        if self.paused_at:
            if self.adopted:
                self.adopted.scan_descendants()
            # Children first: the kernel wakes a stopped group whose parent has gone.
            for pid in reversed(self._all_processes()):
                send_signal(pid, signal.SIGKILL)
        super().kill()

    @property
    def needs_lease(self) -> bool:
        """Whether it is to be paused without a lease.

        One that is about to end is left to, so that its success is not held up.
        """
        if self._killed_at or not self.settings.is_pausable:
            return False
        return self.is_running or self._is_in_grace(self._without_runc(self._all_processes()))

    def pause(self) -> float:
        """Stop all its processes, and return the Unix time since which it is paused.

        Parents go first, so that none sees a child stop. It looks again, for a fork under way.
        """
        if not self.paused_at:
            self.paused_at = time.time()
            self._journal.note(self.id, {"paused": self.paused_at})
        stopped: set[int] = set()
        while found := [pid for pid in self._all_processes() if pid not in stopped]:
            for pid in found:
                send_signal(pid, signal.SIGSTOP)
            stopped.update(found)
        return self.paused_at

    def resume(self) -> None:
        if self.paused_at and not self._killed_at:
            for pid in reversed(self._all_processes()):
                send_signal(pid, signal.SIGCONT)
            self.paused_at = None
            self._journal.note(self.id, {"paused": None})

    # Its input

    def write(self, data: bytes) -> bool:
        if self._input == "broken":
            return False
        if self._input != "ended":
            self._input = "open" if data else "ended"
            if not data:
                self._journal.note(self.id, {"input_ended": True})
        return super().write(data)

    def break_input(self, even_unused: bool) -> None:
        """Note that the rest of its input will never come, and set `input_due_by`.

        The pipe stays open, since the task would take its closing for the end of the input.
        """
        if self._input == "open" or (self._input == "unused" and even_unused):
            self._input, self.input_due_by = "broken", time.monotonic() + _INPUT_SECONDS

    def give_up_on_input(self) -> None:
        self.input_due_by = None
        if self.is_running and not self.had_sigterm:
            self.fail(INPUT_FAULT, _INPUT_BROKE)

    # Its end

    def on_exit(self) -> None:
        self.is_running = False
        self.end.exited_at = time.time()
        self._begin_to_end()

    def markers(self) -> set[int | str]:
        """Return what shows that an orphan comes from this task. See `linux.markers`."""
        # If it ended unseen, its number may since have been that of an unrelated session.
        was_seen = not self.adopted or self.adopted.was_found
        session = (
            self.pid if was_seen and start_time_of(self.pid) in (None, self.start_time) else None
        )
        return markers_of_task(session, self.id, self.settings.directory, self.logs.inodes.values())

    def clear_up(self, relays: Relays, scan: ProcessScan) -> bool:
        """Take the next step after its command's exit. Return whether the task has ended."""
        if self.adopted and not self._has_emptied:
            self._find_orphans(scan)
        if self.adopted and not self._has_exit_on_record:
            if self.adopted.awaits_reaping():
                return False
            self.end.wait_status = self.adopted.close()
        self._has_emptied = self._has_emptied or self._end_late_processes()
        if self._has_emptied and self._finish_logs(relays):
            self.end.is_done = _has_done_file(self.settings.directory)
            return True
        if not self._has_exit_on_record:
            self._has_exit_on_record = True
            self._journal.note(self.id, {"exit": self.end.to_dict()})
        return False

    def _begin_to_end(self) -> None:
        self._exited_at = time.monotonic()
        self._late_until = self._exited_at + _LATE_SECONDS

    def _find_orphans(self, scan: ProcessScan) -> None:
        """Search for what an adopted task has left, which falls to init and not to us."""
        assert self.adopted
        found = self.adopted.survivors() | scan.processes_with(self.markers())
        self.orphans = set(filter(is_alive, found))

    def _end_late_processes(self) -> bool:
        """Signal the late processes whose time is up. Return whether none is left to wait for."""
        if not self.orphans:
            return True
        now, processes = time.monotonic(), self._all_processes()
        late = list(filter(is_alive, self._without_runc(processes)))
        if not self._killed_at and self._is_in_grace(late):
            self._late_until = now + _LATE_SECONDS
        elif self._killed_at or now > self._late_until:
            for pid in set(late) - self._overdue:
                send_signal(pid, signal.SIGKILL if self._killed_at else signal.SIGTERM)
                self._overdue.add(pid)
            if self._counts_late:
                self.end.killed_processes = len(self._overdue)
            if now > self._late_until + _LATE_GRACE_SECONDS:
                self.kill()
        if self._killed_at:
            for pid in processes:
                send_signal(pid, signal.SIGKILL)
            return now > max(self._killed_at, self._exited_at) + KILL_TIMEOUT_SECONDS
        # The death of runc's process 1 takes all in its namespace, so look twice: a process can
        # hand over to a child between the listing and the look at it.
        if not late and not any(map(is_alive, self._without_runc(self._all_processes()))):
            for pid in set(processes).difference(self._without_runc(processes)):
                send_signal(pid, signal.SIGKILL)
        return not late and now > self._late_until

    def _is_in_grace(self, late: list[int]) -> bool:
        """Return whether any of these is still answering SIGTERM or a notice."""
        if self.in_grace.intersection(late):
            return True
        if not self._notice or self._overdue:
            return False
        number, given_at = self._notice
        is_answer = self._exited_at < given_at + _ANSWER_SECONDS
        is_timely = time.monotonic() < given_at + _LONGEST_SAVING_SECONDS
        return is_answer and is_timely and any(has_handler(pid, number) for pid in late)

    def _finish_logs(self, relays: Relays) -> bool:
        """Return whether all its output is in its files, or never will be."""
        if self.console and (self.logs.is_closed or self.console.pass_on_output()):
            self.console.close()
            self.console = None
        if not self.console and relays.finish(self.logs):
            return True
        is_overdue = self._killed_at and time.monotonic() > self._killed_at + _LOG_SECONDS
        if is_overdue and self.settings.has_user_files:
            self.fail(LOG_FAULT, _LOG_HANGS)
            relays.close(self.logs)
        return False

    def _all_processes(self) -> list[int]:
        """Return its processes, parents before their children."""
        roots = [self.pid] if self.is_running else sorted(self.orphans)
        return list(dict.fromkeys(pid for root in roots for pid in process_tree(root)))

    def _without_runc(self, processes: list[int]) -> list[int]:
        """Leave out those that only serve runc, which gives the command a session of its own."""
        if not self.settings.is_enclosed:
            return processes
        return [pid for pid in processes if session_of(pid) != self.pid]


def _readers_of_survivors(processes: set[int]) -> set[int]:
    """Return those that SIGTERM would end while a process that catches it still writes to them.

    That process would die of SIGPIPE in its grace, as in `train | tee log`. They end after it.
    """
    writers = {pid for pid in processes if has_handler(pid, signal.SIGTERM)}
    inputs = {pid: open_file_of(pid, 0) for pid in processes - writers} if writers else {}
    readers: set[int] = set()
    while writers:
        outputs = {open_file_of(pid, descriptor) for pid in writers for descriptor in (1, 2)}
        pipes = {name for name in outputs if name.startswith("pipe:")}
        writers = {pid for pid, name in inputs.items() if name in pipes} - readers
        readers |= writers
    return readers


def _has_done_file(sandbox: str) -> bool:
    with suppress(OSError):
        is_ours = stat.S_ISDIR(os.lstat(f"{sandbox}/{job_layout.METADATA}").st_mode)
        return is_ours and os.path.lexists(f"{sandbox}/{job_layout.DONE}")
    return False
