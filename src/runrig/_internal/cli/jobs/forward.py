"""`runrig forward`: joining a local port to a task's."""

import json

from runrig._internal.cli.arguments import CommandError, checked
from runrig._internal.cli.connection import master_of
from runrig._internal.cli.jobs.session import job_parser, queue_at
from runrig._internal.cli.output import add_json_option, note, printable
from runrig._internal.jobs.client.forward import ADDRESS, Forward


def main(arguments: list[str]) -> int:
    parser = job_parser(
        "forward",
        "Join a loopback port here to a port on which a running task listens, until Ctrl-C or the"
        " task's end. Only you can connect to it.",
        ["notebook 8888", "notebook 9000:http", "sweep.7 0:6006"],
    )
    parser.add_argument(
        "ports",
        type=checked(_ports),
        metavar="[LOCAL:]PORT",
        help="PORT is a number or a --port's name; LOCAL is by default the same number if that is"
        " free, and with 0 any free one",
    )
    add_json_option(parser)
    options = parser.parse_args(arguments)
    local_port, port = options.ports
    with queue_at(master_of(options)) as queue:
        try:
            forward = Forward(queue, options.job, port, local_port)
        except ValueError as error:
            raise CommandError(str(error)) from None
        with forward:
            print(_document(forward) if options.json else _sentence(forward), flush=True)
            forward.wait()
    note(f"runrig forward: task {forward.job_id}.{forward.index} has stopped running")
    return 0


def _ports(text: str) -> tuple[int | None, str]:
    local, colon, port = text.rpartition(":")
    if not port or (colon and not local.isdecimal()):
        raise ValueError("write PORT or LOCAL:PORT, as in 9000:http; LOCAL is always on loopback")
    return int(local) if colon else None, port


def _sentence(forward: Forward) -> str:
    task = f"task {forward.job_id}.{forward.index} on {forward.host}"
    return printable(f"Forwarding {ADDRESS}:{forward.local_port} to port {forward.port} of {task}")


def _document(forward: Forward) -> str:
    """Return JSON on one line, which a program can read while the command goes on."""
    local = {"local_address": ADDRESS, "local_port": forward.local_port}
    task = {"job": forward.job_id, "index": forward.index, "host": forward.host}
    return json.dumps(local | task | {"port": forward.port})
