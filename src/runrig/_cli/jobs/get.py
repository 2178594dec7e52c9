"""`runrig get`"""

from pathlib import Path

from runrig._cli.arguments import CommandError
from runrig._cli.calling import add_json_option, master_of, print_json, say, warn
from runrig._cli.jobs.phrases import title
from runrig._cli.jobs.progress import Bar, progress
from runrig._cli.jobs.session import job_parser, queue_at
from runrig._cli.jobs.unread import Unread
from runrig.jobs._client.collecting import collect
from runrig.jobs._client.queue import UNFINISHED, Document, Queue, reference
from runrig.jobs._client.sandbox import OutFile


def main(arguments: list[str]) -> int:
    parser = job_parser(
        "get",
        "Copy what each task left in $RUNRIG_OUT to DIR/INDEX.",
        ["sweep results", "sweep.7 ."],
    )
    parser.add_argument("directory", metavar="DIR", type=Path, help="is made if it is missing")
    add_json_option(parser)
    options = parser.parse_args(arguments)
    with queue_at(master_of(options)) as queue:
        found = queue.read("/wait", job=options.job)
        job, unread = found["job"], Unread(queue)
        name = title(job, found["index"])
        if found["state"] in UNFINISHED:
            warn(f"{name} has not ended, so there may be more to come")
        with progress(name, job["tasks"] if found["index"] is None else 1, "task") as bar:
            copied = _copy(queue, found, options.directory, unread, bar)
    _report(copied, options.directory, as_json=options.json)
    return unread.exit_code


def _copy(
    queue: Queue, found: Document, directory: Path, unread: Unread, bar: Bar
) -> dict[int, list[OutFile]]:
    copied: dict[int, list[OutFile]] = {}
    done = size = 0

    def advance(more: int) -> None:
        nonlocal size
        size += more
        bar.show(done, f"{size / 2**20:.1f}M")

    try:
        directory.mkdir(parents=True, exist_ok=True)
        for task in queue.tasks(reference(found)):
            index = task["index"]
            for attempt in task["attempts"][-1:]:
                with unread.noted(index, attempt) as sandbox:
                    copied[index], problems = collect(sandbox, directory / str(index), advance)
                    for problem in problems:
                        bar.clear()
                        warn(f"task {index}: {problem}")
            done += 1
            advance(0)
    except OSError as error:
        path = error.filename2 or error.filename or directory
        raise CommandError(f"cannot write {path} ({error.strerror})") from None
    return copied


def _report(copied: dict[int, list[OutFile]], directory: Path, *, as_json: bool) -> None:
    if as_json:
        tasks = [
            {"index": index, "files": [file.path for file in files]}
            for index, files in copied.items()
        ]
        print_json({"directory": str(directory.absolute()), "tasks": tasks})
    elif count := sum(map(len, copied.values())):
        say(f"copied {_counted(count, 'file')} of {_counted(len(copied), 'task')} to {directory}")
    else:
        warn("nothing was copied; a task's results are what it writes under $RUNRIG_OUT")


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
