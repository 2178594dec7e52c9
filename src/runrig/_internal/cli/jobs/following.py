"""Printing tasks' output on our own stdout and stderr, at once or as it comes.

Each attempt has a `LogPrinter`, and all of them write through one `Screen`, which keeps different
tasks' lines apart. A `LogFollower` makes the printers for a running job. It learns of starts
and ends from a long poll of the queue, and between polls it asks the agents for new output. An
attempt that has ended is read once more, to its end. So is a lost one, at the very last, since its
agent may have come back by then.
"""

import contextlib
import os
import select
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import IO

from runrig._internal.cli.arguments import CommandError
from runrig._internal.cli.connection import REFUSED, UNREACHABLE
from runrig._internal.cli.jobs.phrases import counts_text, ended_count, idle_text
from runrig._internal.cli.jobs.progress import ProgressBar
from runrig._internal.cli.output import note, warn
from runrig._internal.jobs.client.logs import AttemptLogs, catch_up
from runrig._internal.jobs.client.queue import LONG_POLL_SECONDS, Document, QueueClient
from runrig._internal.jobs.client.reader import OutputReader, attempt_of, failure_text
from runrig._internal.jobs.constants import UNFINISHED
from runrig._internal.net.errors import ClientError, Unreachable

# The queue pushes each end, but logs must be asked for: soon after news, and then ever more slowly.
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.03, 0.5
# A task whose reader has left is often about to end anyway, as in `run -- echo a | head -1`.
_SECONDS_AFTER_CLOSED_STDOUT = 1.0
_HOLD_SECONDS = 1.0  # How long half a line waits for its end, so that no other task's splits it.
_MOST_HELD_IN_MEMORY = 256 * 2**10
_DESCRIPTORS = {"stdout": 1, "stderr": 2}
_MOST_WARNINGS = 10


class Screen:
    """Our stdout and stderr, and whose line is unfinished on each."""

    def __init__(self, before_writing: Callable[[], None] = lambda: None) -> None:
        self._before_writing = before_writing
        is_shared = bool(sys.stdout and sys.stderr) and os.path.sameopenfile(1, 2)
        self._files = {"stdout": "stdout", "stderr": "stdout" if is_shared else "stderr"}
        self._terminals = {stream for stream, number in _DESCRIPTORS.items() if os.isatty(number)}
        self._unfinished: dict[str, tuple[bytes, str]] = {}  # By file: the prefix and the stream.

    @property
    def is_at_a_line_start(self) -> bool:
        """Whether stderr, where progress bars and warnings go, is at the start of a line."""
        return self._files["stderr"] not in self._unfinished

    def has_unfinished(self, prefix: bytes, stream: str) -> bool:
        """Return whether the last line of this stream's file is this task's, and has no end yet."""
        return self._unfinished.get(self._files[stream]) == (prefix, stream)

    def write_after(self, prefix: bytes, stream: str, data: bytes) -> None:
        """Write data with the prefix before each line, ending another task's line first."""
        if self.has_unfinished(prefix, stream):
            start = b""
        else:
            self.end_line(stream)
            start = prefix
        ends_line = data.endswith(b"\n")
        data = data.removesuffix(b"\n").replace(b"\n", b"\n" + prefix)
        if stream in self._terminals:  # Or a progress bar would write over its prefix.
            data = data.replace(b"\r", b"\r" + prefix)
        self.write(stream, b"".join([start, data, b"\n" if ends_line else b""]))
        if ends_line:
            self._unfinished.pop(self._files[stream], None)
        else:
            self._unfinished[self._files[stream]] = prefix, stream

    def end_line(self, stream: str) -> None:
        if unfinished := self._unfinished.get(self._files[stream]):
            self.write(unfinished[1], b"\n")
            del self._unfinished[self._files[stream]]

    def make_way(self) -> None:
        """Get stderr ready for a line of our own."""
        self._before_writing()
        self.end_line("stderr")

    def write(self, stream: str, data: bytes) -> None:
        """Write all of the data, straight to the descriptor.

        Python's own files lose bytes if they are unbuffered, or the descriptor never blocks.
        """
        if not getattr(sys, stream):
            return
        if self.is_at_a_line_start:
            self._before_writing()
        descriptor, rest = _DESCRIPTORS[stream], memoryview(data)
        while rest:
            try:
                rest = rest[os.write(descriptor, rest) :]
            except BlockingIOError:
                select.select([], [descriptor], [])
            except BrokenPipeError:
                raise
            except OSError as error:
                raise CommandError(f"cannot write {stream} ({error.strerror})") from None


class LogPrinter(AttemptLogs):
    """A printer of one attempt's logs: as they are, or `prefixed` with the index on each line."""

    def __init__(self, screen: Screen, index: int, attempt: Document, *, prefixed: bool) -> None:
        super().__init__(index, attempt)
        self.is_last_read = False  # No more will come, so no line waits for its end.
        self._screen = screen
        self._prefix = f"{index}: ".encode() if prefixed else b""
        self._held: dict[str, _HalfLine] = {}

    def write(self, stream: str, data: bytes) -> None:
        if not self._prefix:
            self._screen.write(stream, data)
            return
        cut = data.rfind(b"\n") + 1
        if self.is_last_read or (not cut and self._screen.has_unfinished(self._prefix, stream)):
            cut = len(data)
        if cut:
            self._release(stream)
            self._screen.write_after(self._prefix, stream, data[:cut])
        if cut < len(data):
            self._held.setdefault(stream, _HalfLine()).add(data[cut:])

    def caught_up(self, stream: str) -> None:
        if self.is_last_read or (stream in self._held and self._held[stream].is_due):
            self._release(stream)
        if self.is_last_read and self._screen.has_unfinished(self._prefix, stream):
            self._screen.end_line(stream)

    def _release(self, stream: str) -> None:
        if held := self._held.pop(stream, None):
            for data in held.pieces():
                self._screen.write_after(self._prefix, stream, data)


class _HalfLine:
    """The start of a line, held back until its end comes or it is due.

    A very long one is data, and no prompt, so it waits in a file for as long as it grows.
    """

    def __init__(self) -> None:
        self._data = b""
        self._file: IO[bytes] | None = None
        self._since = time.monotonic()

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._since + _HOLD_SECONDS

    def add(self, data: bytes) -> None:
        self._data += data
        if self._file or len(self._data) > _MOST_HELD_IN_MEMORY:
            import tempfile

            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            self._file.write(self._data)
            self._data, self._since = b"", time.monotonic()

    def pieces(self) -> Iterator[bytes]:
        if self._file is None:
            yield self._data
            return
        with self._file as file:
            file.seek(0)
            yield from iter(lambda: file.read(_MOST_HELD_IN_MEMORY), b"")


class MissingOutput:
    """A tally of output that was written and could not be delivered.

    One task's missing output does not keep a command from the rest, but sets its exit code.
    """

    def __init__(self, make_way: Callable[[], None]) -> None:
        self.exit_code = 0
        self._make_way = make_way
        self._count = 0

    def note(self, index: int, attempt: Document | None, failures: Iterable[ClientError]) -> None:
        """Warn of these failures, up to a limit, and raise the exit code for them."""
        for failure in failures:
            code = UNREACHABLE if isinstance(failure, Unreachable) else REFUSED
            self.exit_code = max(self.exit_code, code)
            self._count += 1
            if self._count <= _MOST_WARNINGS + 1:
                self._make_way()
                is_last = self._count > _MOST_WARNINGS
                warn("more output is missing" if is_last else failure_text(index, attempt, failure))


class LogFollower:
    """A follower of the output of a job, or of its task `index`.

    `earlier` gives, by index, the number of the last attempt to pass over. The logs in
    `begun` are printed from their offsets on, and all others from their start.
    """

    def __init__(
        self,
        queue: QueueClient,
        job: Document,
        index: int | None = None,
        earlier: dict[int, int] | None = None,
        bar: ProgressBar | None = None,
        begun: Iterable[AttemptLogs] = (),
    ) -> None:
        self.job = job
        self.last_attempt: Document | None = None
        self.killed_processes = 0  # In the attempts that were printed.
        self._queue = queue
        self._reader = OutputReader(queue.transport, job, is_following=True)
        self._index = index
        self._reference = job["id"] if index is None else f"{job['id']}.{index}"
        self._prefixed = index is None and job["tasks"] > 1
        self._bar = bar or ProgressBar(None)
        # A lone task may leave half a line, as its own progress bar does, so ours gives way.
        self._screen = Screen(self._bar.clear if self._prefixed else self._bar.close)
        self.missing = MissingOutput(self._screen.make_way)
        self._seen = earlier or {}  # For each index, its latest attempt that has had a printer.
        self._running: dict[tuple[int, int], LogPrinter] = {}  # By index and attempt.
        self._lost: dict[tuple[int, int], LogPrinter] = {}  # Their agents may yet come back.
        self._idle_flags: dict[int, Document] = {}  # The last that was printed, by index.
        self._begun = {(logs.index, logs.attempt["number"]): logs for logs in begun}
        self._cursor = 0
        self._pause = _SHORTEST_PAUSE_SECONDS
        self._next_read = time.monotonic() + self._pause
        self._stdout_closed_at: float | None = None

    def follow(self, each_round: Callable[[Document], None] = lambda job: None) -> None:
        """Print output until the end. Raises BrokenPipeError if nobody reads stdout any more."""
        while not self._take_changes():
            self._check_stdout()
            if time.monotonic() >= self._next_read:
                self._read_running()
            each_round(self.job)
            if self._screen.is_at_a_line_start:
                self._bar.show(ended_count(self.job), counts_text(self.job))
        self._finish([*self._lost.values(), *self._running.values()], set())

    def _take_changes(self) -> bool:
        """Poll the queue once, and act on its changes. Return whether those were the last."""
        task_has_ended = self._index is not None and (
            self._queue.poll("/wait", None, 0, job=self._reference)["state"] not in UNFINISHED
        )
        interval = 0 if task_has_ended else max(self._next_read - time.monotonic(), 0)
        changes = self._queue.changes(self._reference, self._cursor, interval)
        self.job, self._cursor = changes["job"], changes["cursor"]
        ended: list[LogPrinter] = []
        rerun: set[LogPrinter] = set()
        for task in changes["tasks"]:
            self._take(task, ended, rerun)
        self._finish(ended, rerun)
        return not changes["more"] and (task_has_ended or self.job["state"] not in UNFINISHED)

    def _take(self, task: Document, ended: list[LogPrinter], rerun: set[LogPrinter]) -> None:
        """Give a changed task's new attempts their printers, and sort out those that have ended.

        The printers of ended attempts are added to `ended`, and also to `rerun` if another attempt
        follows.
        """
        index, attempts = task["index"], task["attempts"]
        if not attempts:
            return
        seen = self._seen.get(index, 0)
        # It may have failed more often since the last look than its record lists.
        first = seen if (index, seen) in self._running else seen + 1
        numbers = range(first, attempts[0]["number"])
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
            if (flag := attempt.get("idle_gpus")) and flag != self._idle_flags.get(index):
                self._idle_flags[index] = flag
                self._remark(index, f": {idle_text(flag)}")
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
                self._report_rerun(printer)
            elif is_replaced and attempt["outcome"] != "succeeded":
                rerun.add(printer)

    def _new_printer(self, index: int, attempt: Document) -> LogPrinter:
        self._pause = _SHORTEST_PAUSE_SECONDS
        self._next_read = min(self._next_read, time.monotonic() + self._pause)
        printer = LogPrinter(self._screen, index, attempt, prefixed=self._prefixed)
        if begun := self._begun.pop((index, attempt["number"]), None):
            printer.parts, printer.attempt = begun.parts, attempt
        if self._lost:
            for number in range(1, attempt["number"]):
                if lost := self._lost.get((index, number)):
                    lost.precede(printer)
        return printer

    def _finish(self, printers: list[LogPrinter], rerun: set[LogPrinter]) -> None:
        """Print the rest of these attempts' logs."""
        for printer in printers:
            printer.is_last_read = True
        for printer, failures in catch_up(self._reader, printers):
            self.missing.note(printer.index, printer.attempt, failures)
            self.killed_processes += printer.attempt["killed_processes"]
            if printer in rerun:
                self._report_rerun(printer)

    def _report_rerun(self, printer: LogPrinter) -> None:
        attempt = printer.attempt
        cause = attempt["cause"] or attempt["outcome"]
        self._remark(printer.index, f" runs again after attempt {attempt['number']}: {cause}")

    def _remark(self, index: int, text: str) -> None:
        """Print a line about a task, in which `text` follows its name."""
        self._bar.clear()
        self._screen.end_line("stderr")
        note(f"runrig: task {self.job['id']}.{index}{text}")

    def _read_running(self) -> None:
        """Print what the running attempts have written, and choose when to ask next."""
        began = time.monotonic()
        any_news = self._read_once(list(self._running.values()))
        slower = min(self._pause * 1.5, _LONGEST_PAUSE_SECONDS)
        self._pause = _SHORTEST_PAUSE_SECONDS if any_news else slower
        now = time.monotonic()
        rest = 0 if any_news else min(4 * (now - began), LONG_POLL_SECONDS)  # For many quiet tasks.
        self._next_read = now + max(self._pause, rest)

    def _read_once(self, printers: list[LogPrinter]) -> bool:
        """Read these logs without waiting for any agent. Return whether there was anything new."""
        before = [part.offset for printer in printers for part in printer.parts]
        with contextlib.suppress(ClientError):  # If it lasts, `_finish` says so.
            for printer, losses in catch_up(self._reader, printers, once=True):
                self.missing.note(printer.index, printer.attempt, losses)
        return before != [part.offset for printer in printers for part in printer.parts]

    def _check_stdout(self) -> None:
        """Raise BrokenPipeError once stdout has been without a reader for a while."""
        poller = select.poll()
        poller.register(1, 0)
        if any(events & (select.POLLERR | select.POLLHUP) for _, events in poller.poll(0)):
            self._stdout_closed_at = self._stdout_closed_at or time.monotonic()
            if time.monotonic() > self._stdout_closed_at + _SECONDS_AFTER_CLOSED_STDOUT:
                raise BrokenPipeError
