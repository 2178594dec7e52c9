"""`runrig get`"""

import argparse
from pathlib import Path

from runrig._internal.cli.connection import master_of
from runrig._internal.cli.jobs.phrases import count_text, title
from runrig._internal.cli.jobs.progress import Bar, progress
from runrig._internal.cli.jobs.session import job_parser, queue_at
from runrig._internal.cli.jobs.unread import Unread
from runrig._internal.cli.output import add_json_option, print_json, say, warn
from runrig._internal.jobs.client.collecting import collect
from runrig._internal.jobs.client.queue import Document, Queue
from runrig._internal.jobs.constants import UNFINISHED


def main(arguments: list[str]) -> int:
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
            unread = Unread(bar.clear)
            copied = _copy(queue, found, options, unread, bar)
    if options.json:
        tasks = [{"index": index, "files": files} for index, files in copied.items()]
        print_json({"directory": str(options.directory.absolute()), "tasks": tasks})
    elif count := sum(map(len, copied.values())):
        of_tasks = count_text(len(copied), "task")
        say(f"copied {count_text(count, 'file')} of {of_tasks} to {options.directory}")
    elif not unread.exit_code:
        warn("nothing was copied; a task's results are what it writes under $RUNRIG_OUT")
    return unread.exit_code


def _copy(
    queue: Queue, found: Document, options: argparse.Namespace, unread: Unread, bar: Bar
) -> dict[int, list[str]]:
    copied: dict[int, list[str]] = {}
    done = size = 0

    def advance(more: int) -> None:
        nonlocal size
        size += more
        bar.show(done, f"{size / 2**20:.1f}M")

    directory, overwrite = str(options.directory), options.overwrite
    for task in collect(queue, found, directory, overwrite=overwrite, advance=advance):
        unread.note(task.index, task.attempt, task.failures)
        if task.attempt and (task.files or not task.failures):
            copied[task.index] = task.files
        done += 1
        advance(0)
    return copied
