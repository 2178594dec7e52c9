"""Copying a job's results to DIR/INDEX on this machine, and listing its tasks in DIR/tasks.csv.

`get` must never mix two jobs' results, or overwrite what a person has changed. So it first checks
every DIR/INDEX against the manifest of what it copied there before (`manifests.py`), and refuses
with nothing changed if any holds something else. Only then does it copy each task (`copies.py`).
Results that a task wrote straight to this DIR/INDEX, with `--results`, are left in place.
"""

import contextlib
import fcntl
import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from runrig._internal.jobs.client.queue import Document, QueueClient, reference
from runrig._internal.jobs.client.reader import OutputPart, OutputReader, counted_attempt
from runrig._internal.jobs.client.results.copies import ResultsCopy
from runrig._internal.jobs.client.results.manifests import (
    ManifestDirectory,
    digest_of_bytes,
    digest_on_disk,
)
from runrig._internal.jobs.output import frames
from runrig._internal.jobs.output.sources import results_job_key
from runrig._internal.jobs.output.trees import Cursor
from runrig._internal.net.errors import ClientError, Refused

TABLE_NAME = "tasks.csv"

_TABLE_RECORD = "table"
_OUTCOME_COLUMNS = ("state", "exit_code", "cause", "attempt", "host", "copied")
_NUMBER = re.compile(r"\s*[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?\s*")
_FORMULA = re.compile(r"\s*[-=+@]|[\t\r]")


@dataclass(frozen=True, slots=True)
class CollectedTask:
    """What was copied of one task."""

    index: int
    attempt: Document | None
    files: list[str]  # Beneath DIR/INDEX.
    failures: list[ClientError]  # Why those are not all.


def collect(
    queue: QueueClient,
    found: Document,
    directory: str,
    *,
    overwrite: bool,
    advance: Callable[[int], object] = lambda size: None,
) -> Iterator[CollectedTask]:
    """Copy the results of the job or task that `found` names, and yield each task as it is done.

    Raises Refused, with nothing changed, if they would mix with other files.
    """
    reader = OutputReader(queue.transport, found["job"])
    try:
        with contextlib.ExitStack() as stack:
            tasks = list(queue.tasks(reference(found)))
            _check_outside_results(tasks, directory)
            os.makedirs(directory, exist_ok=True)
            top = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, top)
            with contextlib.suppress(OSError):  # Not every file system can lock a directory.
                fcntl.flock(top, fcntl.LOCK_EX)
            records = stack.enter_context(contextlib.closing(ManifestDirectory(top)))
            collection = _Collection(queue, found["job"], directory, top, records, overwrite)
            collection.check(tasks)
            yield from collection.copy(tasks, reader, advance)
    except OSError as error:
        raise Refused(f"cannot write {directory} ({error.strerror})") from None


class _Collection:
    """One run of `get`. `top` is a descriptor of DIR, and `path` is how the user named it."""

    def __init__(
        self,
        queue: QueueClient,
        job: Document,
        path: str,
        top: int,
        records: ManifestDirectory,
        overwrite: bool,
    ) -> None:
        self._queue, self._job, self._path = queue, job, path
        self._top, self._records, self._overwrite = top, records, overwrite
        self._table = TaskTable(top, records, job["key"])
        self._in_place: set[int] = set()  # Those that wrote their results to this very DIR/INDEX.

    def check(self, tasks: list[Document]) -> None:
        """Raise Refused if a copy would replace the job's own files, or anything foreign."""
        real = os.path.realpath(self._path)
        self._in_place = {task["index"] for task in tasks if self._is_in_place(task)}
        copied = {task["index"] for task in tasks} - self._in_place
        for task in tasks:
            for path in map(os.path.realpath, _user_paths(task)):
                if not self._is_our_copy(path, task["index"]):
                    _check_apart(path, real, copied)
        if self._overwrite:
            return
        present = set(os.listdir(self._top))
        self._check_table()
        for index in sorted(copied):
            if str(index) in present and (foreign := self._copy_of(index).first_foreign_path()):
                raise self._foreign_error(foreign)

    def copy(
        self, tasks: list[Document], reader: OutputReader, advance: Callable[[int], object]
    ) -> Iterator[CollectedTask]:
        """Copy each task's results, and write the table last."""
        attempts: dict[int, Document | None] = {}
        unknown: dict[int, ClientError] = {}
        for task in tasks:
            try:
                attempts[task["index"]] = counted_attempt(self._queue, self._job["id"], task)
            except Refused as error:
                unknown[task["index"]] = error
        parts = (
            OutputPart(attempt, frames.RESULTS)
            for index, attempt in attempts.items()
            if attempt and index not in self._in_place
        )
        with contextlib.closing(reader.read(parts)) as answers:
            for task in tasks:
                index, attempt = task["index"], attempts.get(task["index"])
                files, failures = list[str](), list[ClientError]()
                if index in self._in_place:
                    files = self._files_in(index)
                elif index in unknown:
                    failures = [unknown[index]]
                elif attempt:
                    copy = self._copy_of(index)
                    failures = copy.receive(attempt, next(answers)[1], advance)
                    files = sorted(copy.files)
                elif self._overwrite:
                    self._copy_of(index).clear()
                self._table.set(task, attempt, is_whole=not failures)
                yield CollectedTask(index, attempt, files, failures)
        if not self._overwrite:
            self._check_table()
        self._table.write()

    def _copy_of(self, index: int) -> ResultsCopy:
        key = self._job["key"]
        return ResultsCopy(
            self._top, self._path, self._records, key, index, overwrite=self._overwrite
        )

    def _check_table(self) -> None:
        if self._table.is_foreign():
            raise self._foreign_error(os.path.join(self._path, TABLE_NAME))

    def _foreign_error(self, path: str) -> Refused:
        return Refused(
            f"{path} was not copied from job {self._job['id']}, or has been changed since;"
            " choose another directory, or replace it with --overwrite"
        )

    def _is_in_place(self, task: Document) -> bool:
        """Return whether the task wrote its results to this very DIR/INDEX.

        That holds also if the directory has been moved, or is mounted at another path here.
        """
        if not self._job["results"] or not task["attempts"]:
            return False
        path = os.path.join(self._path, str(task["index"]))
        counted = [each for each in task["attempts"] if each["number"] == task["attempt"]]
        written = (counted or task["attempts"])[-1]["results_path"]
        if not (written and os.path.isdir(path) and results_job_key(path) == self._job["key"]):
            return False
        return not os.path.exists(written) or os.path.samefile(written, path)

    def _is_our_copy(self, path: str, index: int) -> bool:
        """Return whether a path that the task wrote to is, on this machine, an earlier copy.

        The job's --results may name a directory of its agent that has a namesake here.
        """
        return (
            path == os.path.join(os.path.realpath(self._path), str(index))
            and results_job_key(path) is None
            and self._copy_of(index).manifest.attempt is not None
        )

    def _files_in(self, index: int) -> list[str]:
        with Cursor(self._top, b"%d/." % index) as cursor:
            steps = cursor.walk()
            return sorted(cursor.path_of(name) for step, name, _ in steps if step == "other")


def _user_paths(task: Document) -> set[str]:
    """Return the paths on the user's file system that a task's attempts wrote to."""
    fields = ("stdout_path", "stderr_path", "results_path")
    return {path for each in task["attempts"] for field in fields if (path := each[field])}


def _check_outside_results(tasks: list[Document], directory: str) -> None:
    """Refuse a DIR within the job's results, where the copy would become part of what is copied."""
    real = os.path.realpath(directory)
    for task in tasks:
        for path in map(os.path.realpath, _user_paths(task)):
            if f"{real}/".startswith(f"{path}/") and os.path.exists(path):
                raise _overlap(path)


def _check_apart(written: str, directory: str, copied: set[int]) -> None:
    """Refuse a copy that would replace what the job wrote here, even with --overwrite."""
    first = os.path.relpath(written, directory).partition("/")[0]
    is_in_the_way = first == TABLE_NAME or (first.isdecimal() and int(first) in copied)
    if is_in_the_way and os.path.exists(written):
        raise _overlap(written)


def _overlap(path: str) -> Refused:
    return Refused(f"the copy would overlap {path}, which the job wrote; choose another DIR")


class TaskTable:
    """DIR/tasks.csv, which has each task's index, parameters and outcome.

    Its rows are also kept beside the manifests, so those of other tasks outlive an edit.
    """

    def __init__(self, top: int, records: ManifestDirectory, key: str) -> None:
        self._top, self._records, self._key = top, records, key
        self._rows: dict[int, str] = {}
        self._header = ""
        self._digests: list[str] = []  # Of the file, before and after it was last written.
        with contextlib.suppress(ValueError, TypeError, KeyError):
            kept = json.loads(records.read(_TABLE_RECORD))
            if kept["key"] == key:
                self._rows, self._digests = dict(kept["rows"]), list(kept["digests"])
                self._header = kept["header"]

    def is_foreign(self) -> bool:
        """Return whether the file is there, and is not as `get` left it for this job."""
        return self._digest_on_disk() not in (None, *self._digests)

    def set(self, task: Document, attempt: Document | None, *, is_whole: bool) -> None:
        """Set a task's row. `is_whole` says that all of its results were copied."""
        parameters = task["parameters"]
        taken = ("index", "item", *_OUTCOME_COLUMNS)
        keys = [f"grid:{key}" if key in taken else key for key in parameters]
        self._header = _line(["index", "item", *keys, *_OUTCOME_COLUMNS])
        where = (attempt["number"], attempt["host"]) if attempt else (None, None)
        outcome = task["state"], task["exit_code"], task["cause"]
        copied = "all" if is_whole else "not all"
        self._rows[task["index"]] = _line(
            [task["index"], task["item"], *parameters.values(), *outcome, *where, copied]
        )

    def write(self) -> None:
        rows = sorted(self._rows.items())
        data = "".join([self._header, *(row for _, row in rows)]).encode(errors="backslashreplace")
        digests = [digest_of_bytes(TABLE_NAME.encode(), data).decode()]
        digests += {self._digest_on_disk() or ""}.intersection(self._digests)
        kept = {"key": self._key, "digests": digests, "header": self._header, "rows": rows}
        self._records.write(_TABLE_RECORD, json.dumps(kept).encode())
        self._records.write(TABLE_NAME, data, self._top)

    def _digest_on_disk(self) -> str | None:
        try:
            return digest_on_disk(self._top, b"", TABLE_NAME.encode()).decode()
        except FileNotFoundError:
            return None
        except PermissionError:
            return "unreadable"


def _line(values: list[object]) -> str:
    return ",".join(map(_cell, values)) + "\n"


def _cell(value: object) -> str:
    """Return a value as a CSV cell. Text that a spreadsheet would run as a formula gets a `'`."""
    text = "" if value is None else str(value)
    if _FORMULA.match(text) and not _NUMBER.fullmatch(text):
        text = f"'{text}"
    return '"{}"'.format(text.replace('"', '""')) if re.search(r'[",;\t\r\n]', text) else text
