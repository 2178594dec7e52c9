"""`runrig logs`"""

from collections.abc import Iterator

from runrig._cli.arguments import CommandError, checked
from runrig._cli.calling import add_json_option, master_of, note, print_json
from runrig._cli.jobs.following import Follower
from runrig._cli.jobs.phrases import title
from runrig._cli.jobs.printing import Printer
from runrig._cli.jobs.session import job_parser, queue_at
from runrig._cli.jobs.unread import Unread
from runrig.jobs._client.queue import UNFINISHED, Document, Queue, reference
from runrig.jobs._client.sandbox import STREAMS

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
        "--attempt", type=checked(_number), metavar="N", help="counted from 1; default: the latest"
    )
    add_json_option(parser)
    options = parser.parse_args(arguments)
    if options.follow and options.json:
        raise CommandError("--json is one document, so it cannot --follow")
    with queue_at(master_of(options)) as queue:
        found = queue.read("/wait", job=options.job)
        attempts = list(_attempts(queue, found, options.attempt))
        if options.attempt and not attempts:
            name = title(found["job"], found["index"])
            raise CommandError(f"{name} has no attempt {options.attempt} on record")
        if options.json:
            return _print_document(queue, attempts)
        if options.follow and found["state"] in UNFINISHED and _may_grow(attempts, options.attempt):
            return _follow(queue, found, attempts)
        return _print(queue, found, attempts)


def _number(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise ValueError("write a whole number from 1 up")
    return int(text)


def _attempts(queue: Queue, found: Document, number: int | None) -> Iterator[tuple[int, Document]]:
    """From the changes, which leave out the many tasks of an array that have not started."""
    tasks: dict[int, Document] = {}
    changes = {"cursor": 0, "more": True}
    while changes["more"]:
        changes = page = queue.changes(reference(found), changes["cursor"], 0)
        tasks |= {task["index"]: task for task in page["tasks"]}
    for index, task in sorted(tasks.items()):
        chosen = [each for each in task["attempts"] if number in (None, each["number"])]
        if chosen:
            yield index, chosen[-1]


def _may_grow(attempts: Attempts, number: int | None) -> bool:
    return number is None or any(attempt["ended_at"] is None for _, attempt in attempts)


def _follow(queue: Queue, found: Document, attempts: Attempts) -> int:
    earlier = {index: attempt["number"] - 1 for index, attempt in attempts}
    follower = Follower(queue, found["job"], found["index"], earlier)
    follower.follow()
    return follower.unread.exit_code


def _print(queue: Queue, found: Document, attempts: Attempts) -> int:
    job, unread = found["job"], Unread(queue)
    if not attempts:
        note(f"{title(job, found['index'])} has not run: it is {found['state']}")
    for index, attempt in attempts:
        printer = Printer(index, prefixed=found["index"] is None and job["tasks"] > 1)
        with unread.noted(index, attempt) as sandbox:
            printer.catch_up(sandbox)
        printer.finish()
        if attempt["outcome"] == "error":  # It could not start, so its logs explain nothing.
            note(f"runrig: task {job['id']}.{index}: {attempt['cause']}")
    return unread.exit_code


def _print_document(queue: Queue, attempts: Attempts) -> int:
    tasks, unread = [], Unread(queue)
    for index, attempt in attempts:
        with unread.noted(index, attempt) as sandbox:
            logs = {stream: sandbox.text(stream) for stream in STREAMS}
            tasks.append({"index": index, "attempt": attempt["number"], **logs})
    print_json({"tasks": tasks})
    return unread.exit_code
