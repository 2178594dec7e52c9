"""The commands that fetch a job's output: `logs` and `get`."""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from runrig._internal.cli.arguments import CommandError, checked
from runrig._internal.cli.connection import master_of
from runrig._internal.cli.jobs.following import LogFollower, LogPrinter, MissingOutput, Screen
from runrig._internal.cli.jobs.phrases import count_text, killed_text, title
from runrig._internal.cli.jobs.progress import ProgressBar, progress
from runrig._internal.cli.jobs.session import job_parser, queue_at
from runrig._internal.cli.output import add_json_option, note, print_json, say, warn
from runrig._internal.jobs.client.logs import AttemptLogs, BufferedLogs, catch_up
from runrig._internal.jobs.client.queue import Document, QueueClient
from runrig._internal.jobs.client.reader import (
    OutputReader,
    attempt_of,
    counted_attempt,
    tasks_that_ran,
)
from runrig._internal.jobs.client.tails import skip_to_last_lines
from runrig._internal.jobs.constants import UNFINISHED
from runrig._internal.jobs.job_layout import LOGS
from runrig._internal.jobs.options.checks import whole_number
from runrig._internal.net.errors import Refused

Attempts = list[tuple[int, Document]]  # Each with its task's index.

_INT32 = 2**31 - 1


def logs(arguments: list[str]) -> int:
    parser = job_parser(
        "logs",
        "Print what a job's tasks wrote to stdout and stderr, each to its own."
        " The lines of several tasks start with their index.",
        [
            "train -f",
            "train --tail 20",
            "sweep.7",
            "sweep.7 --attempt 1",
            "sweep 2>&1 | grep Error",
        ],
    )
    parser.add_argument("-f", "--follow", action="store_true", help="go on until it has ended")
    parser.add_argument(
        "-n",
        "--tail",
        type=checked(partial(whole_number, least=0, most=_INT32)),
        metavar="N",
        help="begin with the last N lines of each task's stdout and of its stderr",
    )
    parser.add_argument(
        "--attempt",
        type=checked(_attempt_number),
        metavar="N",
        help="counted from 1; default: the one that succeeded, or else the latest",
    )
    add_json_option(parser)
    options = parser.parse_args(arguments)
    if options.follow and options.json:
        raise CommandError("--json is one document, so it cannot --follow")
    with queue_at(master_of(options)) as queue:
        found = queue.read("/wait", job=options.job)
        screen, name = Screen(), title(found["job"], found["index"])
        missing, reader = (
            MissingOutput(screen.make_way),
            OutputReader(queue.transport, found["job"]),
        )
        attempts = _attempts(queue, found, options.attempt, missing)
        if options.attempt and not attempts:
            raise CommandError(f"{name} has no attempt {options.attempt} on record")
        if options.json:
            texts = [BufferedLogs(*each) for each in attempts]
            _skip(reader, texts, options.tail)
            _print_document(reader, texts, missing)
            return missing.exit_code
        prefixed = found["index"] is None and found["job"]["tasks"] > 1
        printers = [LogPrinter(screen, *each, prefixed=prefixed) for each in attempts]
        _skip(reader, printers, options.tail)
        if options.follow and found["state"] in UNFINISHED and _may_grow(attempts, options.attempt):
            return max(_follow(queue, found, printers), missing.exit_code)
        if not (attempts or missing.exit_code):
            note(f"{name} has not run: it is {found['state']}")
        _print(reader, printers, missing)
        if options.follow:
            _tell_of_killed(found, sum(attempt["killed_processes"] for _, attempt in attempts))
        return missing.exit_code


def _attempt_number(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise ValueError("write a whole number from 1 up")
    return int(text)


def _attempts(
    queue: QueueClient, found: Document, number: int | None, missing: MissingOutput
) -> Attempts:
    """Return each task's attempt of this number, or else the one whose output counts."""
    attempts, job = [], found["job"]["id"]
    for task in tasks_that_ran(queue, found):
        try:
            attempt = attempt_of(queue, job, task, number)
            if attempt is None and (number is None or task["record_missing"]):
                attempt = counted_attempt(queue, job, task)
            elif attempt is None and any(each["number"] > number for each in task["attempts"]):
                raise Refused(f"the record of its attempt {number} is missing")
        except Refused as error:
            missing.note(task["index"], None, [error])
            continue
        if attempt:
            attempts.append((task["index"], attempt))
    return attempts


def _skip(reader: OutputReader, many: Sequence[AttemptLogs], tail: int | None) -> None:
    """Pass over all but the last `tail` lines of each log."""
    if tail is not None:
        skip_to_last_lines(reader, [part for logs in many for part in logs.parts], tail)


def _may_grow(attempts: Attempts, number: int | None) -> bool:
    """Return whether there can be more to follow. A chosen attempt that has ended has no more."""
    return number is None or any(attempt["ended_at"] is None for _, attempt in attempts)


def _follow(queue: QueueClient, found: Document, begun: Sequence[AttemptLogs]) -> int:
    """Print these attempts and all later ones until the job ends, and return the exit code."""
    earlier = {logs.index: logs.attempt["number"] - 1 for logs in begun}
    follower = LogFollower(queue, found["job"], found["index"], earlier, begun=begun)
    follower.follow()
    _tell_of_killed(found, follower.killed_processes)
    return follower.missing.exit_code


def _tell_of_killed(found: Document, count: int) -> None:
    if count:
        note(f"runrig logs: {title(found['job'], found['index'])}: {killed_text(count)}")


def _print(reader: OutputReader, printers: list[LogPrinter], missing: MissingOutput) -> None:
    for printer in printers:
        printer.is_last_read = True
    for printer, failures in catch_up(reader, printers):
        index, attempt = printer.index, printer.attempt
        missing.note(index, attempt, failures)
        if attempt["outcome"] in ("error", "no_inputs"):  # It never started, so has no logs.
            note(f"runrig: task {reader.job['id']}.{index}: {attempt['cause']}")


def _print_document(reader: OutputReader, many: list[BufferedLogs], missing: MissingOutput) -> None:
    """Print the logs as JSON.

    A task of which nothing could be read is left out, lest it be taken for a silent one.
    """
    tasks = []
    for texts, failures in catch_up(reader, many):
        missing.note(texts.index, texts.attempt, failures)
        streams = {stream: texts.text(stream) for stream in LOGS}
        if any(streams.values()) or not failures:
            tasks.append({"index": texts.index, "attempt": texts.attempt["number"], **streams})
    print_json({"tasks": tasks})


def get(arguments: list[str]) -> int:
    parser = job_parser(
        "get",
        "Copy what each task left in $RUNRIG_OUT to DIR/INDEX, and list the tasks with their"
        " parameters and outcomes in DIR/tasks.csv.",
        ["sweep results", "sweep.7 .", "sweep results --overwrite"],
    )
    parser.add_argument("directory", metavar="DIR", type=Path, help="is made if it is missing")
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace what is in DIR/INDEX and DIR/tasks.csv, even if it is not from this job, or"
        " has been changed",
    )
    add_json_option(parser)
    options = parser.parse_args(arguments)
    with queue_at(master_of(options)) as queue:
        found = queue.read("/wait", job=options.job)
        job = found["job"]
        name = title(job, found["index"])
        if found["state"] in UNFINISHED:
            warn(f"{name} has not ended, so there may be more to come")
        with progress(name, job["tasks"] if found["index"] is None else 1, "task") as bar:
            missing = MissingOutput(bar.clear)
            copied = _copy_results(queue, found, options, missing, bar)
    if options.json:
        tasks = [{"index": index, "files": files} for index, files in copied.items()]
        print_json({"directory": str(options.directory.absolute()), "tasks": tasks})
    elif count := sum(map(len, copied.values())):
        of_tasks = count_text(len(copied), "task")
        say(f"copied {count_text(count, 'file')} of {of_tasks} to {options.directory}")
    elif not missing.exit_code:
        warn("nothing was copied; a task's results are what it writes under $RUNRIG_OUT")
    return missing.exit_code


def _copy_results(
    queue: QueueClient,
    found: Document,
    options: argparse.Namespace,
    missing: MissingOutput,
    bar: ProgressBar,
) -> dict[int, list[str]]:
    """Copy the results, and return the files that were copied, by task index."""
    from runrig._internal.jobs.client.results.collection import collect  # `logs` needs none of it.

    copied: dict[int, list[str]] = {}
    done = size = 0

    def advance(more: int) -> None:
        nonlocal size
        size += more
        bar.show(done, f"{size / 2**20:.1f}M")

    directory, overwrite = str(options.directory), options.overwrite
    for task in collect(queue, found, directory, overwrite=overwrite, advance=advance):
        missing.note(task.index, task.attempt, task.failures)
        if task.attempt and (task.files or not task.failures):
            copied[task.index] = task.files
        done += 1
        advance(0)
    return copied
