"""`runrig cancel`"""

from runrig._internal.cli.connection import master_of
from runrig._internal.cli.jobs.phrases import title
from runrig._internal.cli.jobs.session import job_parser, queue_at
from runrig._internal.cli.jobs.wait import report, wait_for
from runrig._internal.cli.output import add_json_option, note
from runrig._internal.jobs.client.queue import reference
from runrig._internal.jobs.constants import UNFINISHED


def main(arguments: list[str]) -> int:
    parser = job_parser(
        "cancel",
        "End these jobs, and return once their processes are gone. A name means the newest"
        " unfinished job of that name.",
        ["sweep", "41 42", "sweep.7"],
        nargs="+",
    )
    add_json_option(parser)
    options = parser.parse_args(arguments)
    with queue_at(master_of(options)) as queue:
        found = [queue.read("/wait", job=job, unfinished=1) for job in options.job]
        queue.cancel([reference(each) for each in found])
        results = wait_for(queue, found)
    named = {reference(each) for each in found}
    for before, after in zip(found, results, strict=True):
        after["namesakes"] = [job for job in before["namesakes"] if job not in named]
    report(results, as_json=options.json)
    for before, after in zip(found, results, strict=True):
        if before["state"] not in UNFINISHED:
            note(f"{title(before['job'], before['index'])} had already ended")
        if others := ", ".join(after["namesakes"]):
            note(f"other unfinished jobs named {before['job']['name']} go on: {others}")
    return 0
