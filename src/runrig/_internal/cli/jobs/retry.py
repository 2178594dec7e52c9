"""`runrig retry`"""

from collections.abc import Iterator

from runrig._internal.cli.connection import master_of
from runrig._internal.cli.jobs.phrases import count_text, summary, title
from runrig._internal.cli.jobs.session import job_parser, queue_at
from runrig._internal.cli.jobs.submitting import add_job_options, given_spec, uploaded
from runrig._internal.cli.output import add_json_option, note, print_json
from runrig._internal.jobs.client.queue import Document, reference

_RUN_AGAIN = ("failed", "cancelled", "skipped")


def main(arguments: list[str]) -> int:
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
        elsewhere = bool(before["job"]["sent"] or before["job"]["image"])
        changes = given_spec(options, runs_elsewhere=elsewhere)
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
    """What the retry did not do."""
    index, counts = before["index"], before["job"]["counts"]
    states = [state for state in counts if counts[state]] if index is None else [before["state"]]
    if not any(state in _RUN_AGAIN for state in states):
        changed = "; tasks that have yet to start take the new options" if has_changes else ""
        yield f"{title(job, index)} has nothing to run again{changed}"
    if has_changes and (running := min(counts["running"], job["counts"]["running"])):
        yield f"the old options stay in force for {count_text(running, 'running task')}"
