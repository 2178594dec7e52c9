"""`runrig rm`"""

from runrig._internal.cli.arguments import CommandError
from runrig._internal.cli.connection import master_of
from runrig._internal.cli.jobs.phrases import count_text, size_text
from runrig._internal.cli.jobs.session import job_parser, queue_at
from runrig._internal.cli.output import add_json_option, print_json, say

_MOST_IDS_SHOWN = 20


def main(arguments: list[str]) -> int:
    parser = job_parser(
        "rm",
        "Remove ended jobs, with the logs and results that agents keep for them. Files written"
        " through --output, --error or --results stay.",
        ["sweep", "41 42", "--older-than 30d"],
        nargs="*",
        takes_tasks=False,
    )
    parser.add_argument(
        "--older-than", metavar="TIME", help="all of your own jobs that ended at least so long ago"
    )
    add_json_option(parser)
    options = parser.parse_args(arguments)
    if bool(options.job) == (options.older_than is not None):
        raise CommandError("name the jobs to remove, or give --older-than, but not both")
    with queue_at(master_of(options)) as queue:
        named = list(dict.fromkeys(map(queue.job_id, options.job)))
        removed = queue.remove(named, options.older_than)
    if options.json:
        print_json(removed)
        return 0
    if jobs := removed["jobs"]:
        say(f"removed {_jobs_text(jobs)}, with {size_text(removed['kept_mb'])} of output")
    elif not named:
        say("removed no jobs")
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
