"""`runrig submit`, and the handling of job options that `run` and `retry` share with it."""

import argparse

from runrig._internal.cli.arguments import ArgumentParser, CommandError
from runrig._internal.cli.connection import add_master_option, master_of
from runrig._internal.cli.jobs.progress import progress
from runrig._internal.cli.jobs.session import queue_at
from runrig._internal.cli.output import add_json_option, print_json, warn
from runrig._internal.jobs.client.queue import QueueClient, UploadedArchive
from runrig._internal.jobs.client.specs import NotAScript, OptionError, Spec, spec_of
from runrig._internal.jobs.options.readers import STDIN
from runrig._internal.jobs.options.table import OPTIONS, flag_of, options_of

# As in Slurm. Its -e, -n and -p are left out, since they mean other things to Docker and to ssh.
_SHORT_FLAGS = {
    "name": "-J",
    "cpus": "-c",
    "time": "-t",
    "gpus": "-G",
    "array": "-a",
    "nodes": "-N",
    "hold": "-H",
    "output": "-o",
}


def main(arguments: list[str]) -> int:
    options = parse_with_command(_parser(), arguments)
    if options.file and ("command" in options or "script" in options):
        raise CommandError("give a file with -f, or a script or a command, not both")
    spec = given_spec(options)
    with queue_at(master_of(options)) as queue:
        queue.takes_defaults = not options.no_defaults
        if options.file:
            from runrig._internal.cli.jobs.job_file import JobFile

            jobs = JobFile(options.file, spec).submit(queue, upload)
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


def add_job_options(parser: ArgumentParser, command: str) -> None:
    """Add a flag for each job option that this command takes. One that is left out is None."""
    group = parser.add_argument_group("job options")
    for option in options_of(command):
        flags = filter(None, [_SHORT_FLAGS.get(option.name), option.flag])
        if option.metavar:
            action = "append" if option.type.repeats else "store"
            group.add_argument(*flags, action=action, metavar=option.metavar, help=option.help)
        else:
            group.add_argument(*flags, action="store_const", const=True, help=option.help)
    if command in ("submit", "run"):
        parser.add_argument(
            "--no-defaults", action="store_true", help="ignore [defaults] in config.toml"
        )


def parse_with_command(parser: ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    """Parse a command line that ends with what to run.

    The result has `script` and its `args`, which are all that follows it; or `command`, which
    follows `--`.
    """
    split = arguments.index("--") if "--" in arguments else len(arguments)
    parser.add_argument("rest", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments[:split])
    options.prog = parser.prog
    if options.rest:  # In which the parser has respelled what looks like its own options.
        options.script, *options.args = arguments[split - len(options.rest) :]
    elif command := arguments[split + 1 :]:
        options.command = command
    elif not getattr(options, "file", None):
        raise CommandError(
            f"name a script, or put the command after --, as in: {parser.prog} -- echo hello"
        )
    return options


def given_spec(
    options: argparse.Namespace, *, runs_elsewhere: bool = False, has_input: bool = False
) -> Spec:
    """Return the job options of a parsed command line, as `spec_of` reads them."""
    given = {name: getattr(options, name) for name in OPTIONS if name in options}
    try:
        return spec_of(
            given,
            known=OPTIONS.values(),
            runs_elsewhere=runs_elsewhere,
            has_input=has_input,
            warn=warn,
        )
    except OptionError as error:
        raise CommandError(_problem(error, options)) from None


def _problem(error: OptionError, options: argparse.Namespace) -> str:
    """Return the message for a malformed option, in the command line's terms."""
    if isinstance(error.__cause__, NotAScript) and options.script != STDIN:
        import shlex

        line = f"{options.prog} -- {shlex.join([options.script, *options.args])}"
        return f"{error.problem}; to run a program, put the command after --, as in: {line}"
    names = {"command": "the command", "script": "the script", "args": "the script's arguments"}
    return f"{names.get(error.option) or flag_of(error.option)}: {error.problem}"


def upload(queue: QueueClient, directory: str) -> UploadedArchive:
    """Pack a directory and upload it, behind progress bars."""
    from runrig._internal.jobs.client.archive import DirectoryArchive

    files = DirectoryArchive(directory)
    for problem in files.left_out:
        warn(problem)
    with progress("packing", files.size, "B") as bar:
        archive = files.pack(bar.advance)
    with progress("sending", len(archive), "B") as bar:
        return queue.upload(archive, bar.advance)


def uploaded(queue: QueueClient, spec: Spec) -> Spec:
    """Return the spec with its `send`, if it has one, uploaded."""
    return spec | {"send": upload(queue, spec["send"])} if "send" in spec else spec
