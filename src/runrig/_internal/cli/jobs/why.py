"""`runrig why`"""

from runrig._internal.cli.connection import master_of
from runrig._internal.cli.jobs.session import job_parser, queue_at
from runrig._internal.cli.output import add_json_option, print_json, say


def main(arguments: list[str]) -> int:
    parser = job_parser(
        "why", "Say what a job waits for, behind whom, and what would fit now.", ["train", "42"]
    )
    add_json_option(parser)
    options = parser.parse_args(arguments)
    with queue_at(master_of(options)) as queue:
        why = queue.read("/why", job=options.job)
    if options.json:
        print_json(why)
    else:
        say(why["text"])
    return 0
