"""Reading a task's inputs from the agents that have them, with the job client. All of it blocks."""

import contextlib
import http
from collections import deque
from collections.abc import Iterable, Iterator

from runrig._internal.agent.isolators.job_inputs.draft import Draft
from runrig._internal.jobs.client.queue import Document, QueueClient
from runrig._internal.jobs.client.reader import OutputPart, OutputReader, counted_attempt
from runrig._internal.jobs.constants import MAX_PAGE
from runrig._internal.jobs.output import frames
from runrig._internal.jobs.output.frames import Frame
from runrig._internal.net.errors import Refused, Unreachable
from runrig.wire import mesos


class SourceAway(Unreachable):
    """The agent that has some results cannot deliver them now."""

    def __init__(self, message: str, agent_id: str, *, has_left: bool = False) -> None:
        super().__init__(message)
        self.agent_id, self.has_left = agent_id, has_left


class Download:
    """The copying of one task's inputs, which are the results of tasks that have succeeded.

    After a failure it goes on with the results that it had reached.
    """

    def __init__(self, inputs: Iterable[mesos.JobInput], draft: Draft) -> None:
        self.copied = 0  # How many tasks' results.
        self.heard_from: set[str] = set()  # The ids of the agents that delivered them.
        self._draft = draft
        self._pending = deque(inputs)
        self._next_index = 0  # Of the first of `_pending`.

    def run(self, queue: QueueClient) -> None:
        """Copy all that is left. Raises Unreachable if another try may do better, or Refused."""
        while self._pending:
            wanted = self._pending[0]
            query = {"job": wanted.tasks, "state": "succeeded", "first": self._next_index}
            page = queue.read("/tasks", wait=0, timeout=0, limit=MAX_PAGE, **query)
            self._copy_page(queue, wanted, page)
            if len(page["tasks"]) >= page["total"]:
                self._pending.popleft()
                self._next_index = 0
        self._draft.finish()

    def _copy_page(self, queue: QueueClient, wanted: mesos.JobInput, page: Document) -> None:
        job, tasks = page["job"], page["tasks"]
        place = [wanted.directory] if wanted.directory else []
        if not (tasks or wanted.by_index):
            raise Refused(f"task {wanted.tasks} has not succeeded")
        if not tasks:
            self._draft.add(place, ())
        attempts = [_attempt_of(queue, job, task) for task in tasks]
        parts = (OutputPart(attempt, frames.RESULTS) for attempt in attempts if attempt)
        reader = OutputReader(queue.transport, job)
        with contextlib.closing(reader.read(parts, once=True)) as answers:
            for task, attempt in zip(tasks, attempts, strict=True):
                index = task["index"]
                path = [*place, str(index)] if wanted.by_index else place
                name = f"{job['id']}.{index}"
                self._draft.add(path, self._entries(name, *next(answers)) if attempt else ())
                self._next_index, self.copied = index + 1, self.copied + 1

    def _entries(self, task: str, part: OutputPart, source: Iterator[Frame]) -> Iterator[Frame]:
        """Yield the frames of a task's files, and raise unless they are all that it left."""
        agent_id, recorded = part.attempt["agent_id"], part.attempt["result_files"] or 0
        where = f"the results of task {task} on {part.attempt['host']}"
        for frame in source:
            if frame.kind == frames.AWAY:
                has_left = frame.number == http.HTTPStatus.NOT_FOUND
                raise SourceAway(f"{where}: {frame.text}", agent_id, has_left=has_left)
            if frame.kind == frames.PROBLEM and frame.number == frames.MAY_PASS:
                raise SourceAway(f"{where}: {frame.text}", agent_id)
            if frame.kind == frames.PROBLEM and frame.number == frames.NO_DATA:
                continue
            if frame.kind == frames.PROBLEM:
                raise Refused(f"{where}: {frame.text}")
            if frame.kind == frames.MISSING:
                raise Refused(f"{where} are gone")
            if frame.kind != frames.END:
                yield frame
            elif frame.number < recorded:
                left = f"only {frame.number} of its {recorded} files and directories are left"
                raise Refused(f"{where}: {left}")
        if not part.is_empty:
            self.heard_from.add(agent_id)


def _attempt_of(queue: QueueClient, job: Document, task: Document) -> Document | None:
    try:
        return counted_attempt(queue, job["id"], task)
    except Refused as error:
        raise Refused(f"task {job['id']}.{task['index']}: {error}", status=error.status) from None
