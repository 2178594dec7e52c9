"""The commands that wait for jobs or change them: `wait`, `cancel`, `retry` and `rm`."""

import argparse
import time
from collections.abc import Iterator, Sequence

from runrig._internal.base.units import parse_duration
from runrig._internal.cli.arguments import CommandError, checked
from runrig._internal.cli.connection import master_of
from runrig._internal.cli.jobs.phrases import (
    count_text,
    counts_text,
    ended_count,
    size_text,
    summary,
    title,
)
from runrig._internal.cli.jobs.progress import progress
from runrig._internal.cli.jobs.selection import (
    add_filters,
    given_filters,
    given_selection,
    no_match_text,
)
from runrig._internal.cli.jobs.session import job_parser, queue_at
from runrig._internal.cli.jobs.submit import add_job_options, given_spec, uploaded
from runrig._internal.cli.output import add_json_option, note, print_json, say
from runrig._internal.jobs.client.queue import (
    LONG_POLL_SECONDS,
    Document,
    QueueClient,
    reference,
    runs_elsewhere,
)
from runrig._internal.jobs.client.selection import Selection, cancel_selected
from runrig._internal.jobs.constants import UNFINISHED

NOT_SUCCEEDED, TIMED_OUT = 1, 124  # The exit codes of `wait`.

_BAR_SECONDS = 0.25
_RUN_AGAIN = ("failed", "cancelled", "skipped")
_MOST_IDS_SHOWN = 20


def wait(arguments: list[str]) -> int:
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
            results = _wait_for(queue, _look_up(queue, options.job), deadline)
        except TimeoutError as error:
            raise CommandError(f"--timeout ran out: {error}", TIMED_OUT) from None
    _report(results, as_json=options.json)
    if late := [reference(waited) for waited in results if waited["state"] in UNFINISHED]:
        raise CommandError(f"--timeout ran out before the end of {', '.join(late)}", TIMED_OUT)
    return 0 if all(waited["state"] == "succeeded" for waited in results) else NOT_SUCCEEDED


def _look_up(queue: QueueClient, jobs: Sequence[str]) -> list[Document]:
    """Return how each job or task stands now. One unknown name refuses them all."""
    return [queue.read("/wait", job=job) for job in jobs]


def _wait_for(
    queue: QueueClient, found: list[Document], deadline: float | None = None
) -> list[Document]:
    """Return how each stands once it has ended, or at the deadline."""
    return [
        _watch(queue, waited, deadline) if waited["state"] in UNFINISHED else waited
        for waited in found
    ]


def _report(results: list[Document], *, as_json: bool) -> None:
    if as_json:
        print_json({"jobs": results})
        return
    for waited in results:
        job, index = waited["job"], waited["index"]
        say(summary(job) if index is None else f"{title(job, index)}: {waited['state']}")


def _watch(queue: QueueClient, first: Document, deadline: float | None) -> Document:
    """Wait for one job or task behind a progress bar, and return how it then stands."""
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


def cancel(arguments: list[str]) -> int:
    parser = job_parser(
        "cancel",
        "End these jobs, and return once their processes are gone. A name means the newest"
        " unfinished job of that name.",
        ["sweep", "41 42", "sweep.7", "--state waiting --name 'fit-*'", "--user ann"],
        nargs="*",
    )
    add_json_option(parser)
    add_filters(parser)
    options = parser.parse_args(arguments)
    if selection := given_selection(options):
        return _cancel_matches(options, selection)
    with queue_at(master_of(options)) as queue:
        found = [queue.read("/wait", job=job, unfinished=1) for job in options.job]
        queue.cancel([reference(each) for each in found])
        results = _wait_for(queue, found)
    named = {reference(each) for each in found}
    for before, after in zip(found, results, strict=True):
        after["namesakes"] = [job for job in before["namesakes"] if job not in named]
    _report(results, as_json=options.json)
    for before, after in zip(found, results, strict=True):
        if before["state"] not in UNFINISHED:
            note(f"{title(before['job'], before['index'])} had already ended")
        if others := ", ".join(after["namesakes"]):
            note(f"other unfinished jobs named {before['job']['name']} go on: {others}")
    return 0


def _cancel_matches(options: argparse.Namespace, selection: Selection) -> int:
    with queue_at(master_of(options)) as queue:
        jobs = cancel_selected(queue, selection)
    if options.json:
        print_json({"jobs": [_as_waited(job) for job in jobs]})
    elif len(jobs) > _MOST_IDS_SHOWN:
        say(f"cancelled {_jobs_text([job['id'] for job in jobs])}")
    else:
        for job in jobs:
            say(summary(job))
    if not jobs:
        note(no_match_text(selection))
    return 0


def _as_waited(job: Document) -> Document:
    """Return an ended job as `cancel --json` gives one that was named."""
    outcome = {"state": job["state"], "exit_code": job["exit_code"]}
    return {"job": job, "index": None, **outcome, "namesakes": []}


def retry(arguments: list[str]) -> int:
    parser = job_parser(
        "retry",
        "Run again the tasks that did not succeed, and the jobs that were skipped for them."
        " The job keeps its id, and the options that are not given here.",
        ["sweep", "sweep --mem 8G --time 4h", "sweep --send .", "sweep.7"],
    )
    add_json_option(parser)
    add_job_options(parser, "retry")
    options = parser.parse_args(arguments)
    with queue_at(master_of(options)) as queue:
        before = queue.read("/wait", job=options.job)
        changes = given_spec(options, runs_elsewhere=runs_elsewhere(before["job"]))
        jobs = queue.retry(reference(before), uploaded(queue, changes))
    for remark in _remarks(before, jobs[0], has_changes=bool(changes.keys() - {"force"})):
        note(remark)
    if options.json:
        print_json({"jobs": jobs})
        return 0
    for job in jobs:
        note(summary(job))
    print(jobs[0]["id"])
    return 0


def _remarks(before: Document, job: Document, *, has_changes: bool) -> Iterator[str]:
    """Yield a remark on each thing that the retry did not do, and the user may have expected."""
    index, counts = before["index"], before["job"]["counts"]
    states = [state for state in counts if counts[state]] if index is None else [before["state"]]
    if not any(state in _RUN_AGAIN for state in states):
        changed = "; tasks that have yet to start take the new options" if has_changes else ""
        yield f"{title(job, index)} has nothing to run again{changed}"
    if index is None and (skipped := job["counts"]["skipped"]):
        yield f"{count_text(skipped, 'task')} will stay skipped until an earlier stage is retried"
    if has_changes and (running := min(counts["running"], job["counts"]["running"])):
        yield f"the old options stay in force for {count_text(running, 'running task')}"


def rm(arguments: list[str]) -> int:
    parser = job_parser(
        "rm",
        "Remove ended jobs, with the logs and results that agents keep for them. Files written"
        " through --output, --error or --results stay.",
        ["sweep", "41 42", "--older-than 30d", "--state failed --name 'fit-*'"],
        nargs="*",
        takes_tasks=False,
    )
    parser.add_argument(
        "--older-than", metavar="TIME", help="a filter: jobs that ended at least so long ago"
    )
    add_json_option(parser)
    add_filters(parser)
    options = parser.parse_args(arguments)
    selection = given_filters(options)
    if bool(options.job) == bool(selection or options.older_than is not None):
        raise CommandError(
            "name the jobs to remove, or give filters such as --older-than, but not both"
        )
    with queue_at(master_of(options)) as queue:
        named = list(dict.fromkeys(map(queue.job_id, options.job)))
        removed = queue.remove(named, options.older_than, selection)
    if stranded := removed["stranded"]:
        note(f"{_jobs_text(stranded)} can no longer be retried, for lack of these results")
    if options.json:
        print_json(removed)
        return 0
    if jobs := removed["jobs"]:
        say(f"removed {_jobs_text(jobs)}, with {size_text(removed['kept_mb'])} of output")
    elif not named:
        say("removed no jobs")
        if not removed["needed"]:
            note(no_match_text(selection, "ended"))
    if gone := [job for job in named if job not in jobs]:
        say(f"already removed: {_jobs_text(gone)}")
    if removed["needed"]:
        say(f"spared {_jobs_text(removed['needed'])}, which unfinished jobs need")
    return 0


def _jobs_text(ids: list[str]) -> str:
    if len(ids) == 1:
        return f"job {ids[0]}"
    rest = ", ..." if len(ids) > _MOST_IDS_SHOWN else ""
    return f"{count_text(len(ids), 'job')} ({', '.join(ids[:_MOST_IDS_SHOWN])}{rest})"
