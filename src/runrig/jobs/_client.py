"""The Python client of the job queue."""

import contextlib
import functools
import inspect
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self, TypeVar

from runrig._internal.base.units import parse_duration
from runrig._internal.jobs.client.logs import BufferedLogs, catch_up
from runrig._internal.jobs.client.queue import (
    LONG_POLL_SECONDS,
    Document,
    QueueClient,
    has_passed,
    runs_elsewhere,
)
from runrig._internal.jobs.client.reader import OutputReader, counted_attempt, failure_text
from runrig._internal.jobs.client.results.collection import collect
from runrig._internal.jobs.client.selection import (
    as_query,
    cancel_selected,
    change_selected,
    selection_of,
)
from runrig._internal.jobs.client.specs import OptionError, Spec, spec_of
from runrig._internal.jobs.client.tails import skip_to_last_lines
from runrig._internal.jobs.constants import UNFINISHED
from runrig._internal.jobs.options.readers import as_list, duration, text
from runrig._internal.jobs.options.table import JOBS, OPTIONS, Option, keywords, options_of
from runrig._internal.net.errors import ClientError, Refused, Unreachable

if TYPE_CHECKING:
    from datetime import timedelta

    from runrig._internal.jobs.client.forward import Forward

Timeout = str | float | None  # Such as "1h", or seconds.

_MOST_CAUSES = 5
_Method = TypeVar("_Method", bound=Callable[..., object])


def _lists(options: list[Option]) -> Callable[[_Method], _Method]:
    """Return a decorator that adds these options to a method's docstring, for `help`."""

    def decorate(method: _Method) -> _Method:
        lines = [f"    {o.name}={o.metavar or True}: {o.help}" for o in options]
        method.__doc__ = "\n".join([inspect.getdoc(method) or "", "", "Options:", *lines])
        return method

    return decorate


@dataclass(frozen=True)
class Task:
    """A task as it was when it was read. `exit_code` and `cause` are None until it has ended."""

    index: int
    state: str
    item: str | None
    exit_code: int | None
    cause: str | None
    parameters: dict[str, str] = field(hash=False)  # Its value for each key of `grid`, or column.
    _read: Callable[[str, int | None], str] = field(repr=False, compare=False)

    def stdout(self, tail: int | None = None) -> str:
        """Return all that it has printed, or the last `tail` lines, read now.

        That is the output of the attempt that succeeded, or else of the latest. Raises a
        ClientError if any of it is missing.
        """
        return self._read("stdout", tail)

    def stderr(self, tail: int | None = None) -> str:
        """Return all that it has written to stderr, as `stdout` does."""
        return self._read("stderr", tail)


@dataclass(frozen=True)
class ExecResult:
    """How a command of `Job.exec` ended. `cause` says why it could not run, or was killed."""

    exit_code: int
    stdout: bytes
    stderr: bytes
    cause: str | None


class Job:
    """A job, which outlives the client. `Client.submit` and `Client.job` give one."""

    def __init__(self, queue: QueueClient, job: Document) -> None:
        self._queue, self._job = queue, job
        self.id: str = job["id"]
        self.name: str = job["name"]

    def __repr__(self) -> str:
        return f"Job(id={self.id!r}, name={self.name!r})"

    @property
    def state(self) -> str:
        """Its state now: waiting, running, succeeded, failed, cancelled or skipped."""
        return str(self._queue.read("/wait", job=self.id)["state"])

    @property
    def estimated_start(self) -> float | None:
        """The Unix time at which time limits say that its next task will start, if they tell."""
        start: float | None = self._queue.read("/why", job=self.id)["job"].get("estimated_start")
        return start

    def why(self) -> str:
        """Return what it waits for, in a sentence or two."""
        return str(self._queue.read("/why", job=self.id)["text"])

    def tasks(self) -> list[Task]:
        """Return all of its tasks, by index."""
        return [self._task(task) for task in self._queue.tasks(self.id)]

    def failed(self) -> list[Task]:
        """Return its tasks that have failed, by index."""
        return [self._task(task) for task in self._queue.tasks(self.id, state="failed")]

    def wait(self, timeout: Timeout = None) -> str:
        """Wait for its end, and return its last state. After a TimeoutError the job goes on."""
        for waited in self._queue.wait(self.id, _deadline(timeout)):
            if waited["state"] not in UNFINISHED:
                return str(waited["state"])
        raise self._timeout_error(timeout)

    def as_completed(self, timeout: Timeout = None) -> Iterator[Task]:
        """Yield each task once, as soon as it has ended, whether or not it succeeded."""
        seen: set[int] = set()
        for task in self._ends(timeout, seen):
            if task["index"] not in seen:
                seen.add(task["index"])
                yield self._task(task)

    @_lists(options_of("retry"))
    def retry(self, **options: object) -> None:
        """Run again what did not succeed, and skipped dependents, with these options changed."""
        self._queue.retry(self.id, self._changes("retry", options))

    @_lists(options_of("update"))
    def update(self, index: int | None = None, **options: object) -> None:
        """Change its options, all or none, or the `time` or `priority` of one running task.

        Running tasks take only those two. A `time` such as "+12h" adds to the limit.
        """
        self._queue.update(self._reference(index), self._changes("update", options))
        self.name = str(options.get("name") or self.name)

    def hold(self, index: int | None = None) -> None:
        """Keep its tasks, or one of them, from starting until `release`. Those that run go on."""
        self._queue.change_named("hold", [self._reference(index)])

    def release(self, index: int | None = None) -> None:
        """Let its tasks, or one of them, start. Only an operator can lift an operator's hold."""
        self._queue.change_named("release", [self._reference(index)])

    def requeue(self, index: int | None = None) -> None:
        """Stop its running tasks, or one of them, and queue them again. That spends no retry."""
        self._queue.requeue([self._reference(index)])

    def cancel(self) -> None:
        """Cancel it, and return once its processes are gone."""
        self._queue.cancel([self.id])
        self.wait()

    def forward(
        self, port: int | str, local_port: int | None = None, *, index: int | None = None
    ) -> "Forward":
        """Open a loopback port that leads to a running task's `port`: a number, or a name.

        `local_port` 0 is any free one, and None prefers the task's own number. `index` says which
        task, if several run. Use the result in a `with` block.
        """
        from runrig._internal.jobs.client.forward import Forward

        return Forward(self._queue, self._reference(index), port, local_port)

    def exec(
        self,
        command: str | Sequence[object],
        *,
        index: int | None = None,
        input: bytes = b"",
        env: Mapping[str, object] | None = None,
        timeout: Timeout = None,
    ) -> ExecResult:
        """Run a command inside its running task, or the one of this `index`, and wait for its end.

        A `command` that is one string runs in `sh`, and `env` adds to the task's variables. A
        TimeoutError, like any other exception, kills the command.
        """
        from runrig._internal.jobs.client import tunnel
        from runrig._internal.jobs.client.exec_session import ExecSession

        words = ["/bin/sh", "-c", command] if isinstance(command, str) else list(map(str, command))
        deadline, stdout, stderr = _deadline(timeout), bytearray(), bytearray()
        task = tunnel.running_task(self._queue, self._reference(index))
        variables = {name: text(value) for name, value in (env or {}).items()}
        session = ExecSession(self._queue.transport, task, words, variables)
        with contextlib.closing(session):
            end = session.communicate([input], stdout.extend, stderr.extend, deadline)
        return ExecResult(end.code, bytes(stdout), bytes(stderr), end.cause)

    def remove(self) -> None:
        """Remove its output and its record. It must have ended."""
        _warn_of_stranded(self._queue.remove([self.id]))

    def get(self, directory: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Copy each task's $RUNRIG_OUT to `directory`/INDEX, and write `directory`/tasks.csv.

        Raises Refused, with nothing changed, if those hold what was not copied from this job or
        was changed since, unless `overwrite`. If some output is missing, it copies the rest and
        then raises a ClientError.
        """
        found = self._queue.read("/wait", job=self.id)
        _raise_any(
            [
                (task.index, task.attempt, failure)
                for task in collect(self._queue, found, os.fspath(directory), overwrite=overwrite)
                for failure in task.failures
            ]
        )

    def _reference(self, index: int | None) -> str:
        return self.id if index is None else f"{self.id}.{index}"

    def _changes(self, command: str, options: dict[str, object]) -> Spec:
        """Read the options of a retry or an update."""
        if fixed := sorted(options.keys() - {option.name for option in options_of(command)}):
            article = "an" if command == "update" else "a"
            raise OptionError(fixed[0], f"is not an option that {article} {command} can change")
        elsewhere = "cwd" in options and runs_elsewhere(
            self._queue.read("/wait", job=self.id)["job"]
        )
        return _prepared(self._queue, options, elsewhere=elsewhere)

    def _ends(self, timeout: Timeout, seen: set[int]) -> Iterator[Document]:
        """Yield tasks as they end, some twice. The caller puts their indexes in `seen`."""
        deadline, cursor = _deadline(timeout), 0
        while True:
            changes = self._queue.changes(
                self.id, cursor, LONG_POLL_SECONDS, deadline, only_ended=True
            )
            yield from changes["tasks"]
            cursor, job = changes["cursor"], changes["job"]
            if not changes["more"] and job["state"] not in UNFINISHED:
                break
            if not changes["more"] and has_passed(deadline):
                raise self._timeout_error(timeout)
        if len(seen) < job["tasks"]:  # The others never started.
            yield from self._queue.tasks(self.id)

    def _task(self, task: Document) -> Task:
        fields = ("index", "state", "item", "exit_code", "cause", "parameters")
        values = {name: task[name] for name in fields}
        return Task(**values, _read=functools.partial(self._log, task))

    def _log(self, task: Document, stream: str, tail: int | None) -> str:
        if tail is not None and tail < 0:
            raise ValueError("tail must be 0 or more")
        index, reader = task["index"], OutputReader(self._queue.transport, self._job)
        if task["state"] in UNFINISHED:  # Only a record of its end tells what must be there.
            (task,) = self._queue.tasks(f"{self.id}.{index}")
        if (attempt := counted_attempt(self._queue, self.id, task)) is None:
            return ""
        texts = BufferedLogs(index, attempt, [stream])
        if tail is not None:
            skip_to_last_lines(reader, texts.parts, tail)
        ((_, failures),) = catch_up(reader, [texts])
        _raise_any([(index, attempt, failure) for failure in failures])
        return texts.text(stream)

    def _timeout_error(self, timeout: Timeout) -> TimeoutError:
        return TimeoutError(f"job {self.id} did not end within the timeout of {timeout}")


class Client:
    """A client of a cluster's job queue. Threads may share one.

    `master` is as in `--master`, and by default RUNRIG_MASTER, or else that of `runrig login`.
    Calls raise ValueError for a malformed option, Refused if the queue says no, and Unreachable
    if there is no master, or it stays away.
    """

    def __init__(self, master: str | None = None) -> None:
        self._queue = QueueClient(master)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close its connections. Its jobs go on."""
        self._queue.close()

    @_lists(keywords())
    def submit(self, command: str | Sequence[object] | None = None, **options: object) -> Job:
        """Queue a job, and return it once it is on disk. The options are those of `runrig submit`.

        A `command` that is one string runs in `sh`. In place of a command, `script` names a file to
        store now, and `args` are its arguments.
        """
        for name, value in options.items():
            if name in OPTIONS and OPTIONS[name].type is JOBS:
                jobs = as_list(value or ())
                options[name] = [each.id if isinstance(each, Job) else each for each in jobs]
        (job,) = self._queue.submit([_prepared(self._queue, {"command": command, **options})])
        return Job(self._queue, job)

    def job(self, id_or_name: str | int) -> Job:
        """Return an earlier job. Of several with one name, your newest is meant."""
        found = self._queue.read("/wait", job=id_or_name)
        if found["index"] is not None:
            raise Refused(f"{id_or_name!r} is a task; ask for its job, {found['job']['id']}")
        return Job(self._queue, found["job"])

    def jobs(self, **filters: object) -> list[Job]:
        """Return the jobs that match, of any user, oldest first.

        The filters are those of `runrig status`: `user`, `role`, `state`, `name` and `since`.
        """
        return self._as_jobs(self._queue.jobs(**as_query(selection_of(filters))))

    def cancel(self, **filters: object) -> list[Job]:
        """Cancel the jobs that match, and return them once their processes are gone.

        The filters are those of `jobs`. Without `user` they mean your own jobs.
        """
        return self._as_jobs(cancel_selected(self._queue, selection_of(filters)))

    def hold(self, **filters: object) -> list[Job]:
        """Hold the jobs that match, as for `cancel`, and return them."""
        return self._as_jobs(change_selected(self._queue, "hold", selection_of(filters)))

    def release(self, **filters: object) -> list[Job]:
        """Release the held jobs that match, as for `cancel`, and return them.

        Those that only an operator can release are left out, with a warning.
        """
        jobs = change_selected(self._queue, "release", selection_of(filters))
        if kept := ", ".join(job["id"] for job in jobs if job["hold"] or job["held_tasks"]):
            warnings.warn(f"only an operator can release what one has held: {kept}", stacklevel=2)
        return self._as_jobs(job for job in jobs if not job["hold"])

    def remove(self, older_than: "str | timedelta | None" = None, **filters: object) -> list[str]:
        """Remove the ended jobs that match, as for `cancel`, and return their ids."""
        if not (selection := selection_of(filters)) and older_than is None:
            raise ValueError("give older_than, or at least one filter")
        age = None if older_than is None else duration(older_than)
        removed = self._queue.remove([], age, selection)
        _warn_of_stranded(removed)
        return list(removed["jobs"])

    def _as_jobs(self, jobs: Iterable[Document]) -> list[Job]:
        return [Job(self._queue, job) for job in jobs]


def _warn_of_stranded(removed: Document) -> None:
    if stranded := ", ".join(removed["stranded"]):
        message = f"these jobs read the removed results, and can no longer be retried: {stranded}"
        warnings.warn(message, stacklevel=3)


def _prepared(queue: QueueClient, options: dict[str, object], *, elsewhere: bool = False) -> Spec:
    """Read a job's options, and upload its `send` if it has one."""
    spec = spec_of(options, runs_elsewhere=elsewhere)
    if "send" in spec:
        from runrig._internal.jobs.client.archive import DirectoryArchive

        archive = DirectoryArchive(spec["send"])
        for problem in archive.left_out:
            warnings.warn(problem, stacklevel=3)
        spec["send"] = queue.upload(archive.pack(_ignore), _ignore)
    return spec


def _raise_any(failures: list[tuple[int, Document | None, ClientError]]) -> None:
    """Raise one error for these failures, each of which comes with its task's index and attempt."""
    if failures:
        texts = [failure_text(*each) for each in failures[:_MOST_CAUSES]]
        texts += [f"and {more} more"] if (more := len(failures) - len(texts)) else []
        is_away = any(isinstance(failure, Unreachable) for *_, failure in failures)
        raise (Unreachable if is_away else Refused)("; ".join(texts))


def _deadline(timeout: Timeout) -> float | None:
    if timeout is None:
        return None
    return time.monotonic() + (parse_duration(timeout) if isinstance(timeout, str) else timeout)


def _ignore(size: int) -> None:
    pass
