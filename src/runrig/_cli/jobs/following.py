"""Printing a job's output as it comes."""

import contextlib
import select
import time
from collections.abc import Callable

from runrig._cli.calling import note
from runrig._cli.jobs.phrases import counts_text, ended_count
from runrig._cli.jobs.printing import Printer
from runrig._cli.jobs.progress import Bar
from runrig._cli.jobs.unread import Unread
from runrig._discovery.errors import ClientError
from runrig.jobs._client.queue import LONG_POLL_SECONDS, UNFINISHED, Document, Queue
from runrig.jobs._client.sandbox import Sandbox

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
        self.unread = Unread(queue)
        self.last_attempt: Document | None = None
        self._queue = queue
        self._index = index
        self._reference = job["id"] if index is None else f"{job['id']}.{index}"
        self._prefixed = index is None and job["tasks"] > 1
        self._bar = bar or Bar(None)
        self._printed = earlier or {}  # For each index, its last attempt that is done with.
        self._open: dict[int, tuple[Document, Printer]] = {}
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
            self._bar.show(ended_count(self.job), counts_text(self.job))
        for index in list(self._open):
            self._finish(index)

    def _take_changes(self) -> bool:
        """Whether those were the last."""
        task_has_ended = self._index is not None and (
            self._queue.poll("/wait", None, 0, job=self._reference)["state"] not in UNFINISHED
        )
        interval = 0 if task_has_ended else max(self._next_read - time.monotonic(), 0)
        changes = self._queue.changes(self._reference, self._cursor, interval)
        self.job, self._cursor = changes["job"], changes["cursor"]
        for task in changes["tasks"]:
            self._take(task)
        return not changes["more"] and (task_has_ended or self.job["state"] not in UNFINISHED)

    def _take(self, task: Document) -> None:
        index = task["index"]
        for attempt in task["attempts"]:
            if attempt["number"] <= self._printed.get(index, 0):
                continue
            if index in self._open and self._open[index][0]["number"] != attempt["number"]:
                self._finish(index)
            printer = self._open[index][1] if index in self._open else self._new_printer(index)
            self._open[index], self.last_attempt = (attempt, printer), attempt
            if attempt["ended_at"] is not None:
                self._finish(index)
                if task["state"] == "waiting" or attempt is not task["attempts"][-1]:
                    self._tell_of_rerun(index, attempt)

    def _new_printer(self, index: int) -> Printer:
        self._pause = _SHORTEST_PAUSE_SECONDS
        self._next_read = min(self._next_read, time.monotonic() + self._pause)
        # A lone task may leave half a line, as its own progress bar does, so ours gives way.
        make_way = self._bar.clear if self._prefixed else self._bar.close
        return Printer(index, prefixed=self._prefixed, before_writing=make_way)

    def _finish(self, index: int) -> None:
        attempt, printer = self._open.pop(index)
        self._printed[index] = attempt["number"]
        with self.unread.noted(index, attempt) as sandbox:
            printer.catch_up(sandbox)
        printer.finish()

    def _tell_of_rerun(self, index: int, attempt: Document) -> None:
        self._bar.clear()
        note(
            f"runrig: task {self.job['id']}.{index} runs again after attempt {attempt['number']}:"
            f" {attempt['cause'] or attempt['outcome']}"
        )

    def _read_running(self) -> None:
        began, any_news = time.monotonic(), False
        for attempt, printer in self._open.values():
            with contextlib.suppress(ClientError):  # If it lasts, `_finish` says so.
                any_news |= printer.catch_up(Sandbox(self._queue.transport, attempt, patience=0))
        slower = min(self._pause * 1.5, _LONGEST_PAUSE_SECONDS)
        self._pause = _SHORTEST_PAUSE_SECONDS if any_news else slower
        now = time.monotonic()
        rest = 0 if any_news else min(4 * (now - began), LONG_POLL_SECONDS)  # For many quiet tasks.
        self._next_read = now + max(self._pause, rest)

    def _check_stdout(self) -> None:
        poller = select.poll()
        poller.register(1, 0)
        if any(events & (select.POLLERR | select.POLLHUP) for _, events in poller.poll(0)):
            self._stdout_closed_at = self._stdout_closed_at or time.monotonic()
            if time.monotonic() > self._stdout_closed_at + _SECONDS_AFTER_CLOSED_STDOUT:
                raise BrokenPipeError
