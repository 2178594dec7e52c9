"""Printing a job's output as it comes."""

import contextlib
import select
import time
from collections.abc import Callable

from runrig._internal.cli.jobs.phrases import counts_text, ended_count
from runrig._internal.cli.jobs.printing import Printer, Screen
from runrig._internal.cli.jobs.progress import Bar
from runrig._internal.cli.jobs.unread import Unread
from runrig._internal.cli.output import note
from runrig._internal.jobs.client.attempts import attempt_of
from runrig._internal.jobs.client.logs import catch_up
from runrig._internal.jobs.client.queue import LONG_POLL_SECONDS, Document, Queue
from runrig._internal.jobs.client.reader import Reader
from runrig._internal.jobs.constants import UNFINISHED
from runrig._internal.net.discovery.errors import ClientError

# The queue pushes each end, but logs must be asked for: soon after news, and then ever more slowly.
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.03, 0.5
# A task whose reader has left is often about to end anyway, as in `run -- echo a | head -1`.
_SECONDS_AFTER_CLOSED_STDOUT = 1.0


class Follower:
    """Follows a job, or its task `index`. `earlier` maps indexes to the attempts to pass over."""

    def __init__(
        self,
        queue: Queue,
        job: Document,
        index: int | None = None,
        earlier: dict[int, int] | None = None,
        bar: Bar | None = None,
    ) -> None:
        self.job = job
        self.last_attempt: Document | None = None
        self.killed_processes = 0  # In the attempts that were printed.
        self._queue = queue
        self._reader = Reader(queue.transport, job, is_following=True)
        self._index = index
        self._reference = job["id"] if index is None else f"{job['id']}.{index}"
        self._prefixed = index is None and job["tasks"] > 1
        self._bar = bar or Bar(None)
        # A lone task may leave half a line, as its own progress bar does, so ours gives way.
        self._screen = Screen(self._bar.clear if self._prefixed else self._bar.close)
        self.unread = Unread(self._screen.make_way)
        self._seen = earlier or {}  # For each index, its latest attempt that has had a printer.
        self._running: dict[tuple[int, int], Printer] = {}  # By index and attempt.
        self._lost: dict[tuple[int, int], Printer] = {}  # Their agents may yet come back.
        self._cursor = 0
        self._pause = _SHORTEST_PAUSE_SECONDS
        self._next_read = time.monotonic() + self._pause
        self._stdout_closed_at: float | None = None

    def follow(self, each_round: Callable[[Document], None] = lambda job: None) -> None:
        """Until it has ended. Raises BrokenPipeError if nobody reads stdout any more."""
        while not self._take_changes():
            self._check_stdout()
            if time.monotonic() >= self._next_read:
                self._read_running()
            each_round(self.job)
            if self._screen.is_at_a_line_start:
                self._bar.show(ended_count(self.job), counts_text(self.job))
        self._finish([*self._lost.values(), *self._running.values()], set())

    def _take_changes(self) -> bool:
        """Whether those were the last."""
        task_has_ended = self._index is not None and (
            self._queue.poll("/wait", None, 0, job=self._reference)["state"] not in UNFINISHED
        )
        interval = 0 if task_has_ended else max(self._next_read - time.monotonic(), 0)
        changes = self._queue.changes(self._reference, self._cursor, interval)
        self.job, self._cursor = changes["job"], changes["cursor"]
        ended: list[Printer] = []
        rerun: set[Printer] = set()
        for task in changes["tasks"]:
            self._take(task, ended, rerun)
        self._finish(ended, rerun)
        return not changes["more"] and (task_has_ended or self.job["state"] not in UNFINISHED)

    def _take(self, task: Document, ended: list[Printer], rerun: set[Printer]) -> None:
        index, attempts = task["index"], task["attempts"]
        if not attempts:
            return
        seen = self._seen.get(index, 0)
        # It may have failed more often since the last look than its record lists.
        numbers = range(seen + ((index, seen) not in self._running), attempts[0]["number"])
        unlisted = (attempt_of(self._queue, self.job["id"], task, number) for number in numbers)
        for attempt in [*filter(None, unlisted), *attempts]:
            key, is_lost = (index, attempt["number"]), attempt["outcome"] == "lost"
            if attempt["number"] > seen:
                self._seen[index] = attempt["number"]
                self._running[key] = self._new_printer(index, attempt)
            elif key in self._lost and not is_lost:
                self._running[key] = self._lost.pop(key)
            if (printer := self._running.get(key)) is None:
                continue
            printer.attempt = self.last_attempt = attempt
            if attempt["ended_at"] is None:
                continue
            del self._running[key]
            if is_lost:
                self._lost[key] = printer
                printer.is_last_read = True
                self._read_once([printer])
            else:
                ended.append(printer)
            is_replaced = task["state"] == "waiting" or attempt is not attempts[-1]
            if is_replaced and is_lost:
                self._tell_of_rerun(printer)
            elif is_replaced and attempt["outcome"] != "succeeded":
                rerun.add(printer)

    def _new_printer(self, index: int, attempt: Document) -> Printer:
        self._pause = _SHORTEST_PAUSE_SECONDS
        self._next_read = min(self._next_read, time.monotonic() + self._pause)
        printer = Printer(self._screen, index, attempt, prefixed=self._prefixed)
        if self._lost:
            for number in range(1, attempt["number"]):
                if lost := self._lost.get((index, number)):
                    lost.precede(printer)
        return printer

    def _finish(self, printers: list[Printer], rerun: set[Printer]) -> None:
        for printer in printers:
            printer.is_last_read = True
        for printer, failures in catch_up(self._reader, printers):
            self.unread.note(printer.index, printer.attempt, failures)
            self.killed_processes += printer.attempt["killed_processes"]
            if printer in rerun:
                self._tell_of_rerun(printer)

    def _tell_of_rerun(self, printer: Printer) -> None:
        attempt = printer.attempt
        self._bar.clear()
        self._screen.end_line("stderr")
        note(
            f"runrig: task {self.job['id']}.{printer.index} runs again after attempt"
            f" {attempt['number']}: {attempt['cause'] or attempt['outcome']}"
        )

    def _read_running(self) -> None:
        began = time.monotonic()
        any_news = self._read_once(list(self._running.values()))
        slower = min(self._pause * 1.5, _LONGEST_PAUSE_SECONDS)
        self._pause = _SHORTEST_PAUSE_SECONDS if any_news else slower
        now = time.monotonic()
        rest = 0 if any_news else min(4 * (now - began), LONG_POLL_SECONDS)  # For many quiet tasks.
        self._next_read = now + max(self._pause, rest)

    def _read_once(self, printers: list[Printer]) -> bool:
        """Whether there was anything new."""
        before = [part.offset for printer in printers for part in printer.parts]
        with contextlib.suppress(ClientError):  # If it lasts, `_finish` says so.
            for printer, losses in catch_up(self._reader, printers, once=True):
                self.unread.note(printer.index, printer.attempt, losses)
        return before != [part.offset for printer in printers for part in printer.parts]

    def _check_stdout(self) -> None:
        poller = select.poll()
        poller.register(1, 0)
        if any(events & (select.POLLERR | select.POLLHUP) for _, events in poller.poll(0)):
            self._stdout_closed_at = self._stdout_closed_at or time.monotonic()
            if time.monotonic() > self._stdout_closed_at + _SECONDS_AFTER_CLOSED_STDOUT:
                raise BrokenPipeError
