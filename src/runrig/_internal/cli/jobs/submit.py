"""`runrig submit`"""

from runrig._internal.cli.arguments import ArgumentParser, CommandError
from runrig._internal.cli.connection import add_master_option, master_of
from runrig._internal.cli.jobs.session import queue_at
from runrig._internal.cli.jobs.submitting import (
    add_job_options,
    given_spec,
    parse_with_command,
    uploaded,
)
from runrig._internal.cli.output import add_json_option, print_json


def main(arguments: list[str]) -> int:
    options = parse_with_command(_parser(), arguments)
    if options.file and ("command" in options or "script" in options):
        raise CommandError("give a file with -f, or a script or a command, not both")
    spec = given_spec(options)
    with queue_at(master_of(options)) as queue:
        if options.file:
            from runrig._internal.cli.jobs.file import JobFile

            jobs = JobFile(options.file, spec).submit(queue)
        else:
            jobs = queue.submit([uploaded(queue, spec)])
    if options.json:
        print_json({"jobs": jobs})
    else:
        print(*(job["id"] for job in jobs), sep="\n")
    return 0


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="runrig submit",
        usage="runrig submit [OPTIONS] -- CMD [ARG]...\n"
        "       runrig submit [OPTIONS] SCRIPT [ARG]...\n"
        "       runrig submit [OPTIONS] -f FILE",
        description="Queue a job, and print its id once it is on disk. No shell reads CMD."
        " SCRIPT is stored as it is now; - reads it from stdin.",
        examples=[
            "--name fit --cpus 2 --mem 4G --time 2h -- python fit.py",
            "--time 12h --output logs/{job}.log job.sh input.dat",
            "--array 1-500 --parallel 50 -- python fit.py --seed {index}",
            "--grid lr=0.1,0.01 --grid depth=2,4 --send . -- python fit.py {lr} {depth}",
            "--each files.txt --after fit -- gzip {item}",
            "--nodes 4 --gpus 8 -- torchrun train.py",
            "-f jobs.toml",
        ],
    )
    parser.add_argument("-f", "--file", help="a TOML file of jobs; options given here apply to all")
    add_master_option(parser)
    add_json_option(parser)
    add_job_options(parser, "submit")
    return parser
