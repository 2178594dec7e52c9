"""The signals that make `run` cancel its job."""

import signal
from typing import Any, Self

from runrig._internal.jobs.client.queue import Queue


class Impatience(BaseException):
    """A second signal. The job is to be killed at once, and its output left unread."""


class Interruptions:
    """The first signal cancels the job, which is then followed to its end as usual.

    SIGHUP is how a lost connection to this machine shows, so it cancels only `by_hanging_up`.
    """

    def __init__(self, queue: Queue, *, by_hanging_up: bool) -> None:
        self.first: int | None = None
        self._queue = queue
        self._job: str | None = None
        self._count = 0
        self._numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT]
        if by_hanging_up and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # `nohup`
            self._numbers.append(signal.SIGHUP)
        self._usual: dict[int, Any] = {}

    def __enter__(self) -> Self:
        self._usual = {number: signal.signal(number, self._handle) for number in self._numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._usual.items():
            signal.signal(number, handler)

    def cancel_for(self, job: str) -> None:
        """A signal that came while the job was being submitted counts now."""
        self._job = job
        if self.first:
            self._queue.cancel([job])

    def _handle(self, number: int, _: object) -> None:
        self.first = self.first or number
        self._count += 1
        if self._count > (2 if self._job else 1):
            raise KeyboardInterrupt
        if self._count == 2:
            raise Impatience
        if self._job:
            self._queue.cancel([self._job])
