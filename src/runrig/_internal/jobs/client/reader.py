"""Reading attempts' output through the master, with one request for all that an agent has."""

import contextlib
import json
import os
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator

from runrig._internal.jobs.client.queue import Document, QueueClient, reference
from runrig._internal.jobs.client.transport import RETRY_SECONDS, Transport
from runrig._internal.jobs.output import frames
from runrig._internal.jobs.output.frames import Frame
from runrig._internal.net.errors import ClientError, Refused, Unreachable
from runrig._internal.net.http_client.protocol import quoted

_SILENT_AGENTS_PATIENCE_SECONDS = 5.0  # For one that has not answered this reader at all.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 0.5
_PARTS_AT_ONCE, _AGENTS_AT_ONCE = 500, 64
_END = Frame(frames.END)


class OutputPart:
    """An attempt's stdout, stderr or results. Whoever takes a log's frames sets its offsets."""

    def __init__(self, attempt: Document, name: str) -> None:
        self.attempt, self.name = attempt, name
        self.offset = 0
        self.start: int | None = None  # Of the log in the user's own file, once the agent has said.
        self.successors: list[
            OutputPart
        ] = []  # Those of later attempts, which append to the same file.

    @property
    def most_bytes(self) -> int | None:
        """Up to where a later attempt began. A lost one has recorded no end of its own."""
        starts = [later.start for later in self.successors if later.start is not None]
        return max(min(starts) - (self.start or 0), self.offset) if starts else None

    @property
    def user_path(self) -> str | None:
        path: str | None = self.attempt[f"{self.name}_path"]
        return path

    @property
    def is_empty(self) -> bool:
        """Whether the record says so. Then there may be no sandbox."""
        attempt = self.attempt
        stdout_path = attempt["stdout_path"]
        if self.name == "stderr" and stdout_path and self.user_path in (None, stdout_path):
            return True  # Both streams are in one file.
        recorded = attempt["result_files" if self.name == frames.RESULTS else "log_bytes"]
        if self.user_path and attempt["started_at"] is not None:
            return self.user_path == os.devnull
        return bool(recorded == 0)


class OutputReader:
    """With `is_following`, agents were running the tasks just now, and are worth a long wait."""

    def __init__(self, transport: Transport, job: Document, *, is_following: bool = False) -> None:
        if "key" not in job:
            raise Refused("the master is of an earlier release than this client; upgrade it first")
        self.transport, self.job = transport, job
        self._is_following = is_following
        self._heard: set[str] = set()
        self._absent: set[str] = set()
        self._older: set[str] = set()
        self._first_silence: float | None = None

    def read(
        self, parts: Iterable[OutputPart], *, once: bool = False
    ) -> Generator[tuple[OutputPart, Iterator[Frame]], None, None]:
        """Each part with its frames, which must be read to their END before the next is taken.

        With `once`, an agent is not waited for, and the user's files are not looked for here.
        """
        for batch in _batches(parts):
            streams: dict[str, _AgentStream] = {}
            for part in batch:
                if not part.is_empty:
                    agent = part.attempt["agent_id"]
                    streams.setdefault(agent, _AgentStream()).parts.append(part)
            try:
                for part in batch:
                    if part.is_empty:
                        yield part, iter([_END])
                    else:
                        stream = streams[part.attempt["agent_id"]]
                        source = self._from_agent(stream, once)
                        yield part, source if once else self._or_from_here(part, source)
                        stream.parts.popleft()
            finally:
                for stream in streams.values():
                    stream.hang_up()

    def _or_from_here(self, part: OutputPart, source: Iterator[Frame]) -> Iterator[Frame]:
        """The user's own files outlive the machine that wrote them."""
        for frame in source:
            is_gone = frame.kind == frames.MISSING and may_have_left_output(part.attempt)
            if (is_gone or frame.kind == frames.AWAY) and self._is_here(part):
                from runrig._internal.jobs.output import sources

                deque(source, 0)
                yield Frame(frames.AGAIN)
                path, start = part.user_path or "", part.start or 0
                place = sources.ExternalOutput(
                    part.name, path, part.offset, start, key=self.job["key"]
                )
                yield from sources.read_external(place)
                return
            yield frame

    def _is_here(self, part: OutputPart) -> bool:
        if (path := part.user_path) is None:
            return False
        if part.name != frames.RESULTS:
            return os.path.isfile(path)
        from runrig._internal.jobs.output.sources import results_job_key

        return os.path.isdir(path) and results_job_key(path) == self.job["key"]

    def _from_agent(self, stream: "_AgentStream", once: bool) -> Iterator[Frame]:
        part = stream.parts[0]
        agent = part.attempt["agent_id"]
        failing_since, pause, furthest = None, _FIRST_PAUSE_SECONDS, 0
        while not stream.failure:
            count = 0
            try:
                stream.answer = stream.answer or self._ask(agent, list(stream.parts))
                for count, frame in enumerate(stream.answer, 1):
                    self._heard.add(agent)
                    self._absent.discard(agent)
                    if count > furthest or (frame.kind == frames.DATA and part.offset):
                        failing_since = None
                    if frame.kind == frames.END and len(stream.parts) == 1:
                        with contextlib.suppress(Unreachable):
                            next(stream.answer, None)  # This frees the connection for another.
                    yield frame
                    if frame.kind == frames.END:
                        return
                raise Unreachable("the agent's answer ended early", status=502)
            except Unreachable as error:
                stream.hang_up()
                failing_since, furthest = failing_since or time.monotonic(), max(furthest, count)
                if once or time.monotonic() >= self._deadline(part, error, failing_since):
                    stream.failure = Frame(frames.AWAY, str(error).encode())
                    self._absent.update(() if once else (agent,))
                    break
                if pause < _LONGEST_PAUSE_SECONDS <= pause * 2:
                    self.transport.on_trouble(error)
            yield Frame(frames.AGAIN)
            time.sleep(pause)
            pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)
        yield stream.failure
        yield _END

    def _deadline(self, part: OutputPart, error: Unreachable, failing_since: float) -> float:
        agent = part.attempt["agent_id"]
        if agent in self._absent or (part.attempt["outcome"] == "lost" and error.status):
            return 0
        if self._is_following or agent in self._heard or error.status is None:
            return failing_since + RETRY_SECONDS
        self._first_silence = self._first_silence or failing_since  # They all have had this long.
        return self._first_silence + _SILENT_AGENTS_PATIENCE_SECONDS

    def _ask(self, agent: str, parts: list[OutputPart]) -> Generator[Frame, None, None]:
        route = f"/agents/{quoted(agent)}"
        if agent not in self._older:
            order = {"key": self.job["key"], "parts": [self._wanted(part) for part in parts]}
            answer = self.transport.stream(route + frames.ROUTE, json.dumps(order).encode())
            try:
                with contextlib.closing(answer):
                    yield from frames.unpacked(answer)
                return
            except Refused as error:
                if error.status != 404:
                    raise
                if frames.ROUTE not in error.message:
                    raise Unreachable("its agent has left the cluster", status=404) from None
            self._older.add(agent)
        from runrig._internal.jobs.client.older_agents import OlderSandbox

        for part in parts:
            sandbox = OlderSandbox(self.transport, route, part.attempt["sandbox"])
            yield from sandbox.frames(part.name, part.offset)

    def _wanted(self, part: OutputPart) -> Document:
        sandbox = part.attempt["sandbox"]
        wanted = {"sandbox": sandbox, "name": part.name, "offset": part.offset}
        if part.user_path:
            return wanted | {"is_elsewhere": True}
        # Until jobs had sandboxes of their own, the cap held for all of them.
        is_capped = self.job["kind"] == "service" or not sandbox.startswith("/jobs/")
        return wanted | {"is_capped": True} if is_capped else wanted


class _AgentStream:
    """The parts that one agent has yet to give, and its answer so far."""

    def __init__(self) -> None:
        self.parts: deque[OutputPart] = deque()
        self.answer: Generator[Frame, None, None] | None = None
        self.failure: Frame | None = None

    def hang_up(self) -> None:
        if self.answer:
            self.answer.close()
        self.answer = None


def _batches(parts: Iterable[OutputPart]) -> Iterator[list[OutputPart]]:
    batch: list[OutputPart] = []
    agents: set[str] = set()
    for part in parts:
        batch.append(part)
        agents.add(part.attempt["agent_id"])
        if len(batch) == _PARTS_AT_ONCE or len(agents) == _AGENTS_AT_ONCE:
            yield batch
            batch, agents = [], set()
    yield batch


def failure_of(frame: Frame) -> ClientError:
    """Of a PROBLEM or AWAY."""
    return (Unreachable if frame.kind == frames.AWAY else Refused)(frame.text)


def may_have_left_output(attempt: Document) -> bool:
    """Whether a missing sandbox is a loss. A silent task's goes just before its end is told."""
    return attempt["ended_at"] is not None and (
        attempt["started_at"] is not None or bool(attempt["log_bytes"] or attempt["result_files"])
    )


def failure_text(index: int, attempt: Document | None, failure: ClientError) -> str:
    where = f" on {attempt['host']}" if attempt else ""
    return f"cannot deliver all the output of task {index}{where}: {failure}"


def attempt_of(queue: QueueClient, job: str, task: Document, number: int | None) -> Document | None:
    """A task's record lists only its latest attempts, so an earlier one is asked for."""
    if number is None:
        return None
    listed: list[Document] = task["attempts"]
    if listed and number < listed[0]["number"]:
        (task,) = queue.read("/tasks", job=f"{job}.{task['index']}", attempt=number)["tasks"]
        listed = task["attempts"]
    return next((each for each in listed if each["number"] == number), None)


def counted_attempt(queue: QueueClient, job: str, task: Document) -> Document | None:
    """The one whose output counts, or None if it has not run. Raises Refused if that is unknown."""
    attempt = attempt_of(queue, job, task, task["attempt"])
    if task["record_missing"] or (attempt is None and task["attempt"] is not None):
        raise Refused("its record is missing, so its output cannot be found")
    return attempt


def tasks_that_ran(queue: QueueClient, found: Document) -> Iterator[Document]:
    """By index, with those that may have. The many waiting tasks of an array are never listed."""
    tasks: dict[int, Document] = {}
    changes: Document = {"cursor": 0, "more": True}
    while changes["more"]:
        changes = queue.changes(reference(found), changes["cursor"], 0)
        tasks |= {task["index"]: task for task in changes["tasks"]}
    states = [task["state"] for task in tasks.values()]
    counts = changes["job"]["counts"] if found["index"] is None else {found["state"]: 1}
    for state in ("succeeded", "failed", "cancelled"):
        if states.count(state) < counts.get(state, 0):
            for task in queue.tasks(reference(found), state=state):
                if task["record_missing"]:
                    tasks[task["index"]] = task
                elif not task["attempts"]:  # The queue knows that those without records never ran.
                    break
    return (tasks[index] for index in sorted(tasks))
