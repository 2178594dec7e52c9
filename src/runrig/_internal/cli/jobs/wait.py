"""`runrig wait`"""

import time
from collections.abc import Sequence

from runrig._internal.base.units import parse_duration
from runrig._internal.cli.arguments import CommandError, checked
from runrig._internal.cli.connection import master_of
from runrig._internal.cli.jobs.phrases import counts_text, ended_count, summary, title
from runrig._internal.cli.jobs.progress import progress
from runrig._internal.cli.jobs.session import NOT_SUCCEEDED, TIMED_OUT, job_parser, queue_at
from runrig._internal.cli.output import add_json_option, print_json, say
from runrig._internal.jobs.client.queue import LONG_POLL_SECONDS, Document, Queue, reference
from runrig._internal.jobs.constants import UNFINISHED

_BAR_SECONDS = 0.25


def main(arguments: list[str]) -> int:
    parser = job_parser(
        "wait",
        "Wait until these jobs have ended. Exit with 0 if all succeeded, and else with 1.",
        ["sweep", "41 42 --timeout 2h", "sweep.7"],
        nargs="+",
    )
    parser.add_argument(
        "--timeout",
        type=checked(parse_duration),
        metavar="TIME",
        help="exit with 124 after this long, and leave the jobs as they are",
    )
    add_json_option(parser)
    options = parser.parse_args(arguments)
    deadline = None if options.timeout is None else time.monotonic() + options.timeout
    with queue_at(master_of(options)) as queue:
        try:
            results = wait_for(queue, look_up(queue, options.job), deadline)
        except TimeoutError as error:
            raise CommandError(f"--timeout ran out: {error}", TIMED_OUT) from None
    report(results, as_json=options.json)
    if late := [reference(waited) for waited in results if waited["state"] in UNFINISHED]:
        raise CommandError(f"--timeout ran out before the end of {', '.join(late)}", TIMED_OUT)
    return 0 if all(waited["state"] == "succeeded" for waited in results) else NOT_SUCCEEDED


def look_up(queue: Queue, jobs: Sequence[str]) -> list[Document]:
    """How each stands now. One unknown name refuses them all."""
    return [queue.read("/wait", job=job) for job in jobs]


def wait_for(queue: Queue, found: list[Document], deadline: float | None = None) -> list[Document]:
    """How each stands once it has ended, or at the deadline."""
    return [
        _watch(queue, waited, deadline) if waited["state"] in UNFINISHED else waited
        for waited in found
    ]


def report(results: list[Document], *, as_json: bool) -> None:
    if as_json:
        print_json({"jobs": results})
        return
    for waited in results:
        job, index = waited["job"], waited["index"]
        say(summary(job) if index is None else f"{title(job, index)}: {waited['state']}")


def _watch(queue: Queue, first: Document, deadline: float | None) -> Document:
    job, index = first["job"], first["index"]
    total, done = (job["tasks"], ended_count(job)) if index is None else (1, 0)
    waited = first
    with progress(title(job, index), total, "task", done=done) as bar:
        interval = _BAR_SECONDS if bar.is_shown else LONG_POLL_SECONDS
        for waited in queue.wait(reference(first), deadline, interval):
            if index is None:
                bar.show(ended_count(waited["job"]), counts_text(waited["job"]))
            else:
                bar.show(0, waited["state"])
    return waited
