"""Reading attempts' output from their agents, through the master.

A caller lists the parts that it wants: an attempt's stdout, stderr or results. Each agent gets one
request for all of its parts in a batch, and answers with their frames in that order
(`jobs/output/frames.py`). So the parts are handed out in the caller's order while several answers
stay open, and nothing has to be buffered.

When an answer breaks, the agent is asked again for the parts that it still owes, and the caller
gets an AGAIN frame. An agent that stays away yields AWAY. If that part went to the user's own file
system, and is visible from this machine, it is then read from there.
"""

import contextlib
import json
import os
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator

from runrig._internal.base.backoff import Backoff
from runrig._internal.jobs.client.queue import Document, QueueClient, reference
from runrig._internal.jobs.client.transport import RETRY_SECONDS, Transport
from runrig._internal.jobs.output import frames
from runrig._internal.jobs.output.frames import Frame
from runrig._internal.net.errors import ClientError, Refused, Unreachable
from runrig._internal.net.http_client.protocol import quoted

_SILENT_AGENT_TIMEOUT_SECONDS = 5.0  # For one that has not answered this reader at all.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 0.5
_PARTS_AT_ONCE, _AGENTS_AT_ONCE = 500, 64
_END = Frame(frames.END)


class OutputPart:
    """An attempt's stdout, stderr or results. Whoever takes a log's frames sets its offsets."""

    def __init__(self, attempt: Document, name: str) -> None:
        self.attempt, self.name = attempt, name
        self.offset = 0
        self.start: int | None = None  # Of the log in the user's own file, once the agent has said.
        self.successors: list[OutputPart] = []  # Of later attempts, which append to that file.

    @property
    def most_bytes(self) -> int | None:
        """The length of this log up to where a later attempt's begins, if that is known.

        A lost attempt has recorded no end of its own.
        """
        starts = [later.start for later in self.successors if later.start is not None]
        return max(min(starts) - (self.start or 0), self.offset) if starts else None

    @property
    def user_path(self) -> str | None:
        """Where it is on the user's own file system, if the job sent it there."""
        path: str | None = self.attempt[f"{self.name}_path"]
        return path

    @property
    def is_empty(self) -> bool:
        """Whether the attempt's record says that it has nothing. Then there may be no sandbox."""
        attempt = self.attempt
        stdout_path = attempt["stdout_path"]
        if self.name == "stderr" and stdout_path and self.user_path in (None, stdout_path):
            return True  # Both streams are in one file.
        recorded = attempt["result_files" if self.name == frames.RESULTS else "log_bytes"]
        if self.user_path and attempt["started_at"] is not None:
            return self.user_path == os.devnull
        return bool(recorded == 0)


class OutputReader:
    """A reader of one job's output, which remembers which agents have answered.

    With `is_following`, agents were running the tasks just now, and are worth a long wait.
    """

    def __init__(self, transport: Transport, job: Document, *, is_following: bool = False) -> None:
        if "key" not in job:
            raise Refused("the master is of an earlier release than this client; upgrade it first")
        if job.get("outline"):
            raise Refused(
                f"job {job['id']} belongs to {job['user']!r}; only they or an operator can read"
                " its output",
                status=403,
            )
        self.transport, self.job = transport, job
        self._is_following = is_following
        self._heard: set[str] = set()  # The agents that have answered.
        self._absent: set[str] = set()  # Those given up on, which get no second wait.
        self._older: set[str] = set()  # Those of a release without `frames.ROUTE`.
        self._first_silence: float | None = None

    def read(
        self, parts: Iterable[OutputPart], *, once: bool = False
    ) -> Generator[tuple[OutputPart, Iterator[Frame]], None, None]:
        """Yield each part with its frames, which must be read to their END before the next part.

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
        """Pass on an agent's frames, but read the user's own files here if it cannot give them."""
        for frame in source:
            is_gone = frame.kind == frames.MISSING and may_have_left_output(part.attempt)
            if (is_gone or frame.kind == frames.AWAY) and self._is_here(part):
                from runrig._internal.jobs.output import sources

                deque(source, 0)  # Drain it, so that the next part starts in step.
                yield Frame(frames.AGAIN)
                path, start = part.user_path or "", part.start or 0
                place = sources.ExternalOutput(
                    part.name, path, part.offset, start, key=self.job["key"]
                )
                yield from sources.read_external(place)
                return
            yield frame

    def _is_here(self, part: OutputPart) -> bool:
        """Return whether this machine can see the part, on the user's own file system."""
        if (path := part.user_path) is None:
            return False
        if part.name != frames.RESULTS:
            return os.path.isfile(path)
        from runrig._internal.jobs.output.sources import results_job_key

        return os.path.isdir(path) and results_job_key(path) == self.job["key"]

    def _from_agent(self, stream: "_AgentStream", once: bool) -> Iterator[Frame]:
        """Yield the frames of the stream's first part, asking again whenever the answer breaks."""
        part = stream.parts[0]
        agent = part.attempt["agent_id"]
        failing_since = None
        furthest = 0  # The most frames that any try has brought. More than that is progress.
        backoff, has_warned = Backoff(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS), False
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
                    stream.failure = Frame(frames.AWAY, str(error).encode(), error.status or 0)
                    if not once:
                        self._absent.add(agent)
                    break
                pause = backoff.next_delay()
                if backoff.delay == _LONGEST_PAUSE_SECONDS and not has_warned:
                    has_warned = True
                    self.transport.on_trouble(error)
            yield Frame(frames.AGAIN)
            time.sleep(pause)
        yield stream.failure
        yield _END

    def _deadline(self, part: OutputPart, error: Unreachable, failing_since: float) -> float:
        """Return the monotonic time at which to give up on the part's agent."""
        agent = part.attempt["agent_id"]
        if agent in self._absent or (part.attempt["outcome"] == "lost" and error.status):
            return 0
        if self._is_following or agent in self._heard or error.status is None:
            return failing_since + RETRY_SECONDS
        self._first_silence = self._first_silence or failing_since  # They all have had this long.
        return self._first_silence + _SILENT_AGENT_TIMEOUT_SECONDS

    def _ask(self, agent: str, parts: list[OutputPart]) -> Generator[Frame, None, None]:
        """Ask an agent for these parts, and yield their frames."""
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
            if not self._is_known(route):
                raise Unreachable("its agent has left the cluster", status=404)
            self._older.add(agent)
        from runrig._internal.jobs.client.older_agents import OlderSandbox

        for part in parts:
            sandbox = OlderSandbox(self.transport, route, part.attempt["sandbox"])
            yield from sandbox.frames(part.name, part.offset)

    def _is_known(self, agent_route: str) -> bool:
        """Return whether the master knows the agent.

        Its 404 for one that it does not know looks like an older agent's for `frames.ROUTE`. But
        agents of every release have /health.
        """
        try:
            self.transport.request(f"{agent_route}/health", timeout=0)
        except Refused as error:
            return error.status != 404
        return True

    def _wanted(self, part: OutputPart) -> Document:
        """Return a part as the request to its agent names it."""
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
    """Group parts so that neither they nor their agents are too many to have open at once."""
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
    """Return the error that a PROBLEM or AWAY frame stands for."""
    return (Unreachable if frame.kind == frames.AWAY else Refused)(frame.text)


def may_have_left_output(attempt: Document) -> bool:
    """Return whether a missing sandbox is a loss.

    That of a task which wrote nothing goes just before the task's end is reported.
    """
    return attempt["ended_at"] is not None and (
        attempt["started_at"] is not None or bool(attempt["log_bytes"] or attempt["result_files"])
    )


def failure_text(index: int, attempt: Document | None, failure: ClientError) -> str:
    where = f" on {attempt['host']}" if attempt else ""
    return f"cannot deliver all the output of task {index}{where}: {failure}"


def attempt_of(queue: QueueClient, job: str, task: Document, number: int | None) -> Document | None:
    """Return a task's attempt of this number, if it is on record.

    A task lists only its latest attempts, so the queue is asked for an earlier one.
    """
    if number is None:
        return None
    listed: list[Document] = task["attempts"]
    if listed and number < listed[0]["number"]:
        (task,) = queue.read("/tasks", job=f"{job}.{task['index']}", attempt=number)["tasks"]
        listed = task["attempts"]
    return next((each for each in listed if each["number"] == number), None)


def counted_attempt(queue: QueueClient, job: str, task: Document) -> Document | None:
    """Return the attempt whose output counts, or None if the task has not run.

    Raises Refused if that is unknown.
    """
    attempt = attempt_of(queue, job, task, task["attempt"])
    if task["record_missing"] or (attempt is None and task["attempt"] is not None):
        raise Refused("its record is missing, so its output cannot be found")
    return attempt


def tasks_that_ran(queue: QueueClient, found: Document) -> Iterator[Document]:
    """Return the tasks that ran, or may have, by index.

    The many waiting tasks of an array are never listed.
    """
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
