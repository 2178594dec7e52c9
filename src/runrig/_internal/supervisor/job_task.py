"""The processes of a job's task, which are warned, paused and ended with more care than others."""

from __future__ import annotations

import os
import signal
import stat
import time
from contextlib import suppress

from runrig._internal.jobs import job_layout
from runrig._internal.supervisor import notices
from runrig._internal.supervisor.container import PATIENCE_SECONDS, Container
from runrig._internal.supervisor.linux.markers import ProcessScan, markers_of_task
from runrig._internal.supervisor.linux.processes import (
    is_alive,
    open_file_of,
    process_tree,
    send_signal,
    session_of,
    start_time_of,
)
from runrig._internal.supervisor.notices import has_handler
from runrig._internal.supervisor.output.relays import Logs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from runrig._internal.supervisor.helpers import Helpers
    from runrig._internal.supervisor.journal import Journal
    from runrig._internal.supervisor.output.relays import Relays

_LATE_SECONDS = 5.0  # For processes that outlive the command. Then they get SIGTERM.
_LATE_GRACE_SECONDS = 1.0
# A shell whose trap has run often exits at once, while the program beneath it saves its work.
_ANSWER_SECONDS, _LONGEST_SAVING_SECONDS = 120.0, 3600.0
_LOG_SECONDS = 10.0  # How long a task that was killed waits for a file system that hangs.
_INPUT_SECONDS = 10.0  # How long one whose input broke off may take to end, or to be cancelled.
_LOG_HANGS = "Its output may not be complete, as the file system that holds it does not answer"
_INPUT_BROKE = "Its input broke off before the end"
_SIGNS = ("was_terminated", "noticed_at")  # That it was told to stop.


class JobTask(Container):
    """`plan` has its `directory`, `account`, `umask`, `logs` and `results`, and whether it
    `is_pausable`, `is_enclosed` by runc or `has_input`.
    """

    def __init__(
        self, name: str, durable: bool, plan: dict[str, Any], journal: Journal, helpers: Helpers
    ) -> None:
        super().__init__(name, durable)
        self.plan, self._journal, self._helpers = plan, journal, helpers
        self.logs = Logs(name, plan, lambda cause: self.fail("log", cause))
        self.orphans: set[int] = set()  # Those that have fallen to the supervisor, or to init.
        self.paused_at: float | None = None
        self.input_due_by: float | None = None
        self._input = "unused" if plan["has_input"] else "ended"  # Or "open", or "broken".
        self._notifier: int | None = None
        self._notice: tuple[int, float] | None = None  # Its signal, and when it came.
        self._exited_at = self._late_until = 0.0
        self._killed_at: float | None = None
        self._overdue: set[int] = set()
        self._counts_late = True
        self._has_exit_on_record = self._has_emptied = False

    def restore(self, entry: dict[str, Any], relays: Relays, census: ProcessScan) -> None:
        """Take up what an earlier supervisor knew, once `adoptee` is set."""
        self.paused_at = entry.get("paused")
        self.outcome.update(entry.get("exit", {}))
        self.outcome.update((key, entry[key]) for key in _SIGNS if key in entry)
        self._has_exit_on_record = "exit" in entry
        self.logs.inodes = entry["logs"]["pipes"]
        if not self.is_running:
            self._begin_to_end()
            self._find_orphans(census)
        relays.take_over(self.logs, entry["logs"]["relay"], self._everyone())
        if "fault" in entry:
            self.fail(*entry["fault"])
        elif self._input != "ended" and not (entry.get("input_ended") or "exit" in entry):
            self.fail("input", f"{_INPUT_BROKE}, as the agent's supervisor was killed")

    def fail(self, kind: str, cause: str) -> None:
        """End it, as no success whatever its exit status."""
        if "fault" not in self.outcome:
            self._note("fault", (kind, cause))
        self.kill()

    def _note(self, key: str, value: object) -> None:
        self.outcome[key] = value
        self._journal.note(self.name, {key: value})

    # Signals

    def notify(self, number: int, seconds: float | None) -> None:
        def processes() -> list[int]:
            return (
                self._own(process_tree(self.pid)) if start_time_of(self.pid) == self.birth else []
            )

        self._helpers.kill(self._notifier)
        if self.is_running and not self.had_sigterm:
            self._notice = number, time.monotonic()
            self._note("noticed_at", time.time())
            with suppress(OSError):  # The machine has no room for another process.
                self._notifier = self._helpers.start(
                    notices.TITLE, lambda: notices.offer(number, seconds, processes)
                )

    def terminate(self) -> None:
        if self.had_sigterm:
            return
        self._helpers.kill(self._notifier)
        if self.adoptee:
            self.adoptee.take_census()
        everyone = self._everyone()
        if self.is_running and is_alive(self.pid):
            self._note("was_terminated", True)
        elif not self._is_in_grace(self._own(everyone)):
            return  # Its exit stands, so what it has left may finish, or is counted as killed.
        self.had_sigterm, self.in_grace = True, set(self._own(everyone))
        readers = _readers_of_survivors(self.in_grace)
        if self.is_running and not readers:
            self._terminate_each(set(everyone))
        else:
            for pid in self._own(everyone):
                if pid not in readers:
                    send_signal(pid, signal.SIGTERM)

    def kill(self) -> None:
        self._helpers.kill(self._notifier)
        self._killed_at = self._killed_at or time.monotonic()
        self._counts_late &= not self.is_running
        if self.paused_at:
            if self.adoptee:
                self.adoptee.take_census()
            # Children first: the kernel wakes a stopped group whose parent has gone.
            for pid in reversed(self._everyone()):
                send_signal(pid, signal.SIGKILL)
        super().kill()

    @property
    def needs_lease(self) -> bool:
        """One that is about to end is left to, so that its success is not held up."""
        if self._killed_at or not self.plan["is_pausable"]:
            return False
        return self.is_running or self._is_in_grace(self._own(self._everyone()))

    def pause(self) -> None:
        """Parents first, so that none sees a child stop. It is repeated, for a fork under way."""
        if not self.paused_at:
            self.paused_at = time.time()
            self._journal.note(self.name, {"paused": self.paused_at})
        stopped: set[int] = set()
        while found := [pid for pid in self._everyone() if pid not in stopped]:
            for pid in found:
                send_signal(pid, signal.SIGSTOP)
            stopped.update(found)

    def resume(self) -> None:
        if self.paused_at and not self._killed_at:
            for pid in reversed(self._everyone()):
                send_signal(pid, signal.SIGCONT)
            self.paused_at = None
            self._journal.note(self.name, {"paused": None})

    # Its input

    def write(self, data: bytes) -> bool:
        if self._input == "broken":
            return False
        if self._input != "ended":
            self._input = "open" if data else "ended"
            if not data:
                self._journal.note(self.name, {"input_ended": True})
        return super().write(data)

    def break_input(self, even_unused: bool) -> None:
        """The pipe stays open, since the task would take its closing for the end of the input."""
        if self._input == "open" or (self._input == "unused" and even_unused):
            self._input, self.input_due_by = "broken", time.monotonic() + _INPUT_SECONDS

    def give_up_on_input(self) -> None:
        self.input_due_by = None
        if self.is_running and not self.had_sigterm:
            self.fail("input", _INPUT_BROKE)

    # Its end

    def on_exit(self) -> None:
        self.is_running = False
        self.outcome["exited_at"] = time.time()
        self._begin_to_end()

    def marks(self) -> set[int | str]:
        # If it ended unseen, its number may since have been that of a stranger's session.
        was_seen = not self.adoptee or self.adoptee.was_found
        session = self.pid if was_seen and start_time_of(self.pid) in (None, self.birth) else None
        return markers_of_task(
            session, self.name, self.plan["directory"], self.logs.inodes.values()
        )

    def clear_up(self, relays: Relays, census: ProcessScan) -> bool:
        """Whether its processes have gone and its logs are written, so that it has ended."""
        if self.adoptee and not self._has_emptied:
            self._find_orphans(census)
        if self.adoptee and "wait_status" not in self.outcome:
            if self.adoptee.awaits_reaping():
                return False
            self.outcome["wait_status"] = self.adoptee.close()
        self._has_emptied = self._has_emptied or self._end_late_processes()
        if self._has_emptied and self._finish_logs(relays):
            self.outcome["is_done"] = _has_said_done(self.plan["directory"])
            return True
        if not self._has_exit_on_record:
            self._has_exit_on_record = True
            self._journal.note(self.name, {"exit": dict(self.outcome)})
        return False

    def _begin_to_end(self) -> None:
        self._exited_at = time.monotonic()
        self._late_until = self._exited_at + _LATE_SECONDS

    def _find_orphans(self, census: ProcessScan) -> None:
        """Those of an adopted task fall to init."""
        assert self.adoptee
        found = self.adoptee.survivors() | census.bearers(self.marks())
        self.orphans = set(filter(is_alive, found))

    def _end_late_processes(self) -> bool:
        """Whether there is none left to wait for."""
        if not self.orphans:
            return True
        now, everyone = time.monotonic(), self._everyone()
        late = list(filter(is_alive, self._own(everyone)))
        if not self._killed_at and self._is_in_grace(late):
            self._late_until = now + _LATE_SECONDS
        elif self._killed_at or now > self._late_until:
            for pid in set(late) - self._overdue:
                send_signal(pid, signal.SIGKILL if self._killed_at else signal.SIGTERM)
                self._overdue.add(pid)
            if self._counts_late:
                self.outcome["killed_processes"] = len(self._overdue)
            if now > self._late_until + _LATE_GRACE_SECONDS:
                self.kill()
        if self._killed_at:
            for pid in everyone:
                send_signal(pid, signal.SIGKILL)
            return now > max(self._killed_at, self._exited_at) + PATIENCE_SECONDS
        # The death of runc's process 1 takes all in its namespace, so look twice: a process can
        # hand over to a child between the listing and the look at it.
        if not late and not any(map(is_alive, self._own(self._everyone()))):
            for pid in set(everyone).difference(self._own(everyone)):
                send_signal(pid, signal.SIGKILL)
        return not late and now > self._late_until

    def _is_in_grace(self, late: list[int]) -> bool:
        if self.in_grace.intersection(late):
            return True
        if not self._notice or self._overdue:
            return False
        number, given_at = self._notice
        is_answer = self._exited_at < given_at + _ANSWER_SECONDS
        is_timely = time.monotonic() < given_at + _LONGEST_SAVING_SECONDS
        return is_answer and is_timely and any(has_handler(pid, number) for pid in late)

    def _finish_logs(self, relays: Relays) -> bool:
        if self.console and (self.logs.is_closed or self.console.pass_on_output()):
            self.console.close()
            self.console = None
        if not self.console and relays.finish(self.logs):
            return True
        is_overdue = self._killed_at and time.monotonic() > self._killed_at + _LOG_SECONDS
        if is_overdue and self.logs.has_users_files:
            self.fail("log", _LOG_HANGS)
            relays.close(self.logs)
        return False

    def _everyone(self) -> list[int]:
        """Parents come before their children."""
        roots = [self.pid] if self.is_running else sorted(self.orphans)
        return list(dict.fromkeys(pid for root in roots for pid in process_tree(root)))

    def _own(self, processes: list[int]) -> list[int]:
        """Without those that only serve runc, which gives the command a session of its own."""
        if not self.plan["is_enclosed"]:
            return processes
        return [pid for pid in processes if session_of(pid) != self.pid]


def _readers_of_survivors(processes: set[int]) -> set[int]:
    """Those that SIGTERM would end while a process that catches it still writes to them.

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


def _has_said_done(sandbox: str) -> bool:
    with suppress(OSError):
        is_ours = stat.S_ISDIR(os.lstat(f"{sandbox}/{job_layout.OURS}").st_mode)
        return is_ours and os.path.lexists(f"{sandbox}/{job_layout.DONE}")
    return False
