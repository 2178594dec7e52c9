"""Output that cannot be read, because its agent is away or has removed it."""

import contextlib
from collections.abc import Iterator

from runrig._cli.calling import REFUSED, UNREACHABLE, warn
from runrig._discovery.errors import Refused, Unreachable
from runrig.jobs._client.queue import Document, Queue
from runrig.jobs._client.sandbox import Sandbox

_MOST_WARNINGS = 10


class Unread:
    """One task's missing output does not keep a command from the rest, but sets its exit code."""

    def __init__(self, queue: Queue) -> None:
        self.exit_code = 0
        self._queue = queue
        self._absent_agents: set[str] = set()
        self._count = 0

    @contextlib.contextmanager
    def noted(self, index: int, attempt: Document) -> Iterator[Sandbox]:
        sandbox = Sandbox(self._queue.transport, attempt)
        if attempt["agent_id"] in self._absent_agents or attempt["outcome"] == "lost":
            sandbox.patience = 0
        try:
            yield sandbox
        except Unreachable as error:
            self._absent_agents.add(attempt["agent_id"])
            self._warn(index, attempt, str(error), UNREACHABLE)
        except Refused as error:
            if error.status != 404:
                raise
            if attempt["started_at"] is not None:
                problem = "it is gone; an agent keeps output until its --gc_delay"
                self._warn(index, attempt, problem, REFUSED)

    def _warn(self, index: int, attempt: Document, problem: str, exit_code: int) -> None:
        self.exit_code = max(self.exit_code, exit_code)
        self._count += 1
        if self._count <= _MOST_WARNINGS:
            warn(f"cannot read the output of task {index} on {attempt['host']}: {problem}")
        elif self._count == _MOST_WARNINGS + 1:
            warn("cannot read the output of some more tasks")
