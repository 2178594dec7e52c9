"""`runrig logs`"""

from runrig._internal.cli.arguments import CommandError, checked
from runrig._internal.cli.connection import master_of
from runrig._internal.cli.jobs.following import Follower
from runrig._internal.cli.jobs.phrases import killed_text, title
from runrig._internal.cli.jobs.printing import Printer, Screen
from runrig._internal.cli.jobs.session import job_parser, queue_at
from runrig._internal.cli.jobs.unread import Unread
from runrig._internal.cli.output import add_json_option, note, print_json
from runrig._internal.jobs.client.attempts import attempt_of, counted_attempt, tasks_that_ran
from runrig._internal.jobs.client.logs import Texts, catch_up
from runrig._internal.jobs.client.queue import Document, Queue
from runrig._internal.jobs.client.reader import Reader
from runrig._internal.jobs.constants import UNFINISHED
from runrig._internal.jobs.output.frames import LOGS
from runrig._internal.net.discovery.errors import Refused

Attempts = list[tuple[int, Document]]  # Each with its task's index.


def main(arguments: list[str]) -> int:
    parser = job_parser(
        "logs",
        "Print what a job's tasks wrote to stdout and stderr, each to its own."
        " The lines of several tasks start with their index.",
        ["train -f", "sweep.7", "sweep.7 --attempt 1", "sweep 2>&1 | grep Error"],
    )
    parser.add_argument("-f", "--follow", action="store_true", help="go on until it has ended")
    parser.add_argument(
        "--attempt",
        type=checked(_number),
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
        unread, reader = Unread(screen.make_way), Reader(queue.transport, found["job"])
        attempts = _attempts(queue, found, options.attempt, unread)
        if options.attempt and not attempts:
            raise CommandError(f"{name} has no attempt {options.attempt} on record")
        if options.json:
            _print_document(reader, attempts, unread)
            return unread.exit_code
        if options.follow and found["state"] in UNFINISHED and _may_grow(attempts, options.attempt):
            return max(_follow(queue, found, attempts), unread.exit_code)
        if not (attempts or unread.exit_code):
            note(f"{name} has not run: it is {found['state']}")
        prefixed = found["index"] is None and found["job"]["tasks"] > 1
        _print(reader, [Printer(screen, *each, prefixed=prefixed) for each in attempts], unread)
        if options.follow:
            _tell_of_killed(found, sum(attempt["killed_processes"] for _, attempt in attempts))
        return unread.exit_code


def _number(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise ValueError("write a whole number from 1 up")
    return int(text)


def _attempts(queue: Queue, found: Document, number: int | None, unread: Unread) -> Attempts:
    attempts, job = [], found["job"]["id"]
    for task in tasks_that_ran(queue, found):
        try:
            attempt = attempt_of(queue, job, task, number)
            if attempt is None and (number is None or task["record_missing"]):
                attempt = counted_attempt(queue, job, task)
            elif attempt is None and any(each["number"] > number for each in task["attempts"]):
                raise Refused(f"the record of its attempt {number} is missing")
        except Refused as error:
            unread.note(task["index"], None, [error])
            continue
        if attempt:
            attempts.append((task["index"], attempt))
    return attempts


def _may_grow(attempts: Attempts, number: int | None) -> bool:
    return number is None or any(attempt["ended_at"] is None for _, attempt in attempts)


def _follow(queue: Queue, found: Document, attempts: Attempts) -> int:
    earlier = {index: attempt["number"] - 1 for index, attempt in attempts}
    follower = Follower(queue, found["job"], found["index"], earlier)
    follower.follow()
    _tell_of_killed(found, follower.killed_processes)
    return follower.unread.exit_code


def _tell_of_killed(found: Document, count: int) -> None:
    if count:
        note(f"runrig logs: {title(found['job'], found['index'])}: {killed_text(count)}")


def _print(reader: Reader, printers: list[Printer], unread: Unread) -> None:
    for printer in printers:
        printer.is_last_read = True
    for printer, failures in catch_up(reader, printers):
        index, attempt = printer.index, printer.attempt
        unread.note(index, attempt, failures)
        if attempt["outcome"] == "error":  # It could not start, so its logs explain nothing.
            note(f"runrig: task {reader.job['id']}.{index}: {attempt['cause']}")


def _print_document(reader: Reader, attempts: Attempts, unread: Unread) -> None:
    """It leaves out a task of which nothing could be read, lest that be taken for a silent one."""
    tasks = []
    for texts, failures in catch_up(reader, [Texts(*each) for each in attempts]):
        unread.note(texts.index, texts.attempt, failures)
        logs = {stream: texts.text(stream) for stream in LOGS}
        if any(logs.values()) or not failures:
            tasks.append({"index": texts.index, "attempt": texts.attempt["number"], **logs})
    print_json({"tasks": tasks})
