"""`runrig cancel`"""

from runrig._cli.calling import add_json_option, master_of
from runrig._cli.jobs.session import job_parser, queue_at
from runrig._cli.jobs.wait import look_up, report, wait_for
from runrig.jobs._client.queue import reference


def main(arguments: list[str]) -> int:
    parser = job_parser(
        "cancel",
        "End these jobs, and return once their processes are gone.",
        ["sweep", "41 42", "sweep.7"],
        nargs="+",
    )
    add_json_option(parser)
    options = parser.parse_args(arguments)
    with queue_at(master_of(options)) as queue:
        found = look_up(queue, options.job)
        queue.cancel([reference(each) for each in found])
        results = wait_for(queue, found)
    report(results, as_json=options.json)
    return 0
