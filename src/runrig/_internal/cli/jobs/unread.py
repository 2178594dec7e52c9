"""Output that was written, and could not be delivered."""

from collections.abc import Callable, Iterable

from runrig._internal.cli.connection import REFUSED, UNREACHABLE
from runrig._internal.cli.output import warn
from runrig._internal.jobs.client.queue import Document
from runrig._internal.jobs.client.reader import failure_text
from runrig._internal.net.discovery.errors import ClientError, Unreachable

_MOST_WARNINGS = 10


class Unread:
    """One task's missing output does not keep a command from the rest, but sets its exit code."""

    def __init__(self, make_way: Callable[[], None]) -> None:
        self.exit_code = 0
        self._make_way = make_way
        self._count = 0

    def note(self, index: int, attempt: Document | None, failures: Iterable[ClientError]) -> None:
        for failure in failures:
            code = UNREACHABLE if isinstance(failure, Unreachable) else REFUSED
            self.exit_code = max(self.exit_code, code)
            self._count += 1
            if self._count <= _MOST_WARNINGS + 1:
                self._make_way()
                is_last = self._count > _MOST_WARNINGS
                warn("more output is missing" if is_last else failure_text(index, attempt, failure))
