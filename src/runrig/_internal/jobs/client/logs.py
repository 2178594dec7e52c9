"""Delivering each byte of an attempt's logs once, and knowing whether that was all of them."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from runrig._internal.jobs.client.queue import Document
from runrig._internal.jobs.client.reader import (
    OutputPart,
    OutputReader,
    failure_of,
    may_have_left_output,
)
from runrig._internal.jobs.job_layout import LOGS
from runrig._internal.jobs.output import frames
from runrig._internal.jobs.output.frames import Frame
from runrig._internal.net.errors import ClientError, Refused

PAST_THE_END = 2**62  # A read from here gives only the size.


class AttemptLogs:
    """One attempt's stdout and stderr, and how far each is read. A subclass takes the bytes."""

    def __init__(self, index: int, attempt: Document, wanted: Sequence[str] = LOGS) -> None:
        self.index = index
        self.parts = [OutputPart(attempt, name) for name in LOGS]
        self._wanted = wanted
        for part in self.parts:
            part.offset = 0 if part.name in wanted else PAST_THE_END

    @property
    def attempt(self) -> Document:
        return self.parts[0].attempt

    @attempt.setter
    def attempt(self, attempt: Document) -> None:
        for part in self.parts:
            part.attempt = attempt

    def precede(self, later: "AttemptLogs") -> None:
        """Note a later attempt that appends to the same user's files, where these logs then end."""
        for part, successor in zip(self.parts, later.parts, strict=True):
            if part.user_path and part.user_path == successor.user_path:
                part.successors.append(successor)

    def write(self, stream: str, data: bytes) -> None:
        raise NotImplementedError

    def caught_up(self, stream: str) -> None:
        """Note that all that this log holds now has been written."""

    def take(
        self, answers: Iterator[tuple[OutputPart, Iterator[Frame]]], once: bool
    ) -> list[ClientError]:
        """Write out the next answer for each log, and return why they are not whole.

        With `once`, only the losses that no later read can make good are returned.
        """
        losses: list[ClientError] = []  # What no later read will make good.
        failures: dict[str, ClientError] = {}
        total, is_missing = 0, False
        for _ in self.parts:
            part, source = next(answers)
            found, size = self._take_part(part, source, losses)
            self.caught_up(part.name)
            total += size
            if part.name not in self._wanted:
                continue
            for frame in found:
                if frame.kind != frames.MISSING:
                    failures[frame.text] = failure_of(frame)
                elif part.offset or self._is_a_loss_if_missing(part):
                    is_missing = True
            if not found and size < part.offset:
                text = f"{part.name} has been cut from {part.offset} bytes to {size}"
                failures[text] = Refused(text)
        if once:
            return losses
        if not failures and total < (recorded := self.attempt["log_bytes"] or 0):
            return [*losses, Refused(f"only {total} of the {recorded} bytes of its logs are left")]
        return [*losses, *failures.values(), *[Refused("its logs are gone")] * is_missing]

    def _take_part(
        self, part: OutputPart, source: Iterator[Frame], losses: list[ClientError]
    ) -> tuple[list[Frame], int]:
        """Write out one log's data. Return the frames that tell of trouble, and the log's size."""
        trouble, size = [], 0
        for frame in source:
            if frame.kind == frames.DATA:
                data = frame.data
                if (most := part.most_bytes) is not None:
                    data = data[: max(most - frame.number, 0)]
                    if not data:
                        continue
                if dropped := frame.number - part.offset:
                    cause = "were dropped, past the agent's --max_log_size"
                    losses.append(Refused(f"{dropped} bytes of {part.name} {cause}"))
                part.offset = frame.number + len(data)
                size = part.offset
                self.write(part.name, data)
            elif frame.kind == frames.START:
                part.start = frame.number
            elif frame.kind == frames.END:
                size = max(size, frame.number)
            elif frame.kind != frames.AGAIN:
                trouble.append(frame)
        return trouble, size

    def _is_a_loss_if_missing(self, part: OutputPart) -> bool:
        """Return whether a log without a file means that output is lost.

        An empty log need not have a file, so where a size is on record, that decides instead.
        """
        attempt = self.attempt
        if attempt["log_bytes"] is not None and not part.user_path:
            return False
        return may_have_left_output(attempt)


class BufferedLogs(AttemptLogs):
    """An attempt's logs, kept in memory."""

    def __init__(self, index: int, attempt: Document, wanted: Sequence[str] = LOGS) -> None:
        super().__init__(index, attempt, wanted)
        self._data = {name: bytearray() for name in wanted}

    def write(self, stream: str, data: bytes) -> None:
        self._data[stream] += data

    def text(self, stream: str) -> str:
        return self._data[stream].decode(errors="replace")


_Logs = TypeVar("_Logs", bound=AttemptLogs)


def catch_up(
    reader: OutputReader, many: Iterable[_Logs], *, once: bool = False
) -> Iterator[tuple[_Logs, list[ClientError]]]:
    """Read each attempt's logs to their present end, and yield it with any reasons for a gap.

    `once` is for a caller who will ask again, and is told only of bytes that were passed over.
    """
    many = list(many)
    parts = (part for logs in many for part in logs.parts)
    with contextlib.closing(reader.read(parts, once=once)) as answers:
        for logs in many:
            yield logs, logs.take(answers, once)
