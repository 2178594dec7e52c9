"""`runrig retry`"""

from runrig._cli.calling import add_json_option, master_of, note, print_json
from runrig._cli.jobs.phrases import summary
from runrig._cli.jobs.session import job_parser, queue_at
from runrig._cli.jobs.submitting import add_job_options, given_spec, uploaded
from runrig.jobs._client.options import RETRY_OPTIONS


def main(arguments: list[str]) -> int:
    parser = job_parser(
        "retry",
        "Run again the tasks that did not succeed, and the jobs that were skipped for them."
        " The job keeps its id, and the options that are not given here.",
        ["sweep", "sweep --mem 8G --time 4h", "sweep --send .", "sweep.7"],
    )
    add_json_option(parser)
    add_job_options(parser, RETRY_OPTIONS)
    options = parser.parse_args(arguments)
    with queue_at(master_of(options)) as queue:
        elsewhere = options.cwd is not None and queue.runs_elsewhere(options.job)
        changes = given_spec(options, runs_elsewhere=elsewhere)
        jobs = queue.retry(options.job, uploaded(queue, changes))
    if options.json:
        print_json({"jobs": jobs})
        return 0
    for job in jobs:
        note(summary(job))
    print(jobs[0]["id"])
    return 0
